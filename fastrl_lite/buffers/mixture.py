"""Sampling several buffers as one."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from fastrl_lite._arguments import check_float, check_int
from fastrl_lite.buffers.access import SOURCE_SHIFT, as_keys
from fastrl_lite.buffers.replay_buffer import ReplayBuffer
from fastrl_lite.buffers.sampling import as_priorities
from fastrl_lite.data import StepBatch
from fastrl_lite.data.cells import varies
from fastrl_lite.data.columns import Column, concatenate, leaf_of, select
from fastrl_lite.data.merged import joint_gamma
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.tree import pick, unflatten
from fastrl_lite.data.values import TORCH_DTYPES, cast, common_dtype, is_inexact, to_array, to_tensor
from fastrl_lite.errors import NothingToSample
from fastrl_lite.places import Reach
from fastrl_lite.samplers import Sampler, SequenceSampler
from fastrl_lite.samplers.anchored import RowBuilder
from fastrl_lite.samplers.fields import Fields, check_all_found, check_fields, is_named, sample_of
from fastrl_lite.samplers.goal import GOAL
from fastrl_lite.samplers.ring_view import PADDING
from fastrl_lite.samplers.stored import BUILT_IN

_MOST_BUFFERS = 1 << 63 - SOURCE_SHIFT
# What a sampler's column is for the rows of a buffer whose sampler does not give it.
_NEUTRAL = {"sample_weight": 1.0, "sample_mask": True, "sample_relabelled": False}
_OWN_COLUMNS = {"sample_source", *_NEUTRAL}  # which a mixture can give though a buffer cannot


class Mixture:
    """Samples several buffers as one, in given proportions, as for demonstrations beside online experience.

    Each buffer's share of a batch is exact to a row, and rows are interleaved so that any slice is balanced. An empty
    buffer's share goes to the others. Batches have the fields that all buffers have, in the first buffer's float types.
    Buffers whose rows were merged with different gammas are refused.

    Args:
        buffers: Replay buffers or views. Each draws with its own sampler.
        weights: The relative share of each buffer.
    """

    def __init__(self, buffers: Iterable[ReplayBuffer], weights: Iterable[float]) -> None:
        self.buffers = () if isinstance(buffers, ReplayBuffer) else tuple(buffers)
        if not self.buffers or not all(isinstance(buffer, ReplayBuffer) for buffer in self.buffers):
            raise TypeError("buffers must be a list of ReplayBuffers or views, with at least one")
        if len(self.buffers) > _MOST_BUFFERS:
            raise ValueError(f"a mixture takes at most {_MOST_BUFFERS} buffers, not {len(self.buffers)}")
        self.weights = weights
        self._shared_leaves()
        joint_gamma((buffer.gamma for buffer in self.buffers), "a mixture")
        samplers = [buffer.sampler for buffer in self.buffers if type(buffer.sampler) in BUILT_IN.values()]
        _check_same_axes(
            (sampler.before + sampler.length,) if isinstance(sampler, SequenceSampler) else () for sampler in samplers
        )
        self._added_fields = _shared_added_fields(buffer.sampler for buffer in self.buffers)

    @property
    def weights(self) -> tuple[float, ...]:
        """The relative share of each buffer in a batch. It may be set at any time."""
        return self._weights

    @weights.setter
    def weights(self, values: Iterable[float]) -> None:
        listed = values.tolist() if isinstance(values, np.ndarray | torch.Tensor) else list(values)
        weights = tuple(check_float("each of weights", weight) for weight in listed)
        if len(weights) != len(self.buffers):
            raise ValueError(f"weights has {len(weights)} values for {len(self.buffers)} buffers")
        if not any(weights):
            raise ValueError("weights are all zero, so no buffer could be sampled")
        self._weights = weights

    @property
    def capacity(self) -> int:
        """The sum of the buffers' capacities."""
        return sum(buffer.capacity for buffer in self.buffers)

    @property
    def total_added(self) -> int:
        """The number of rows ever added to any of the buffers."""
        return sum(buffer.total_added for buffer in self.buffers)

    @property
    def reach(self) -> Reach:
        """Who can use a copy: only this machine if a buffer is in a directory, and otherwise any machine."""
        return Reach.MACHINE if any(buffer.reach is Reach.MACHINE for buffer in self.buffers) else Reach.NETWORK

    def __len__(self) -> int:
        return sum(map(len, self.buffers))

    def __repr__(self) -> str:
        return f"Mixture({len(self.buffers)} buffers, weights={list(self._weights)})"

    def sample(self, batch_size: int, fields: str | Iterable[str] | None = None) -> StepBatch:
        """A batch from all buffers. The field `sample_source` has the position of each row's buffer.

        `sample_key` holds that position too, from bit 56 up, so `update_priorities` takes it as it is.

        Args:
            batch_size: How many rows, runs or chunks.
            fields: Read only these fields, or dotted parts of fields such as `"state.pixels"`.
        """
        batch_size, names = check_int("batch_size", batch_size), check_fields(fields)
        self._shared_leaves()
        parts = self._draw_parts(batch_size, names and tuple(name for name in names if name not in _OWN_COLUMNS))
        sources = np.concatenate([np.full(len(batch), source) for source, batch in parts])
        batches = [batch for _, batch in parts]
        _check_same_axes(tuple(batch.sample_key.shape[1:]) for batch in batches)
        gamma = joint_gamma((batch.merged_gamma for batch in batches), "a mixture")
        device = batches[0].sample_key.device
        order = torch.from_numpy(_interleaved(sources)).to(device)

        def joined(columns: Iterable[Column]) -> Column:
            column = concatenate([part if isinstance(part, list | str) else part.to(device) for part in columns])
            return column[order] if isinstance(column, torch.Tensor) else select(column, order.numpy(force=True))

        stored = self._shared_leaves()  # again, since a buffer may just have had its first write
        shared = [leaf for leaf in stored if names is None or is_named(leaf.path, names)]
        shared += self._added_leaves(batches[0], stored)
        leaves = [
            _widened(leaf, (leaf_of(pick(batch, leaf.path), leaf.path).dtype for batch in batches)) for leaf in shared
        ]
        columns = unflatten((leaf.path, joined(_column(batch, leaf) for batch in batches)) for leaf in leaves)
        columns["sample_key"] = joined(_with_source(batch.sample_key, source) for source, batch in parts)
        for name, of_each in self._sampler_columns(batches).items():
            columns[name] = joined(of_each)
        columns["sample_source"] = torch.from_numpy(sources).to(device)[order]
        batch = StepBatch.from_tensors(columns, batch_size, gamma)
        return batch if names is None else check_all_found(Schema.of(stored), names, batch)

    def update_priorities(self, keys: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of sampled rows. Rows of a buffer that has no priorities are ignored.

        Args:
            keys: The `sample_key`s of this mixture's samples.
            priorities: A finite number of at least 0 for each key, or one for all.
        """
        if not self.has_priorities():
            raise TypeError("no buffer of this mixture has priorities; give one sampler=PrioritizedSampler()")
        key_array, values = np.atleast_1d(as_keys(keys)), as_priorities(priorities)
        values = values if values.ndim else np.full(len(key_array), values)
        if len(values) != len(key_array):
            raise ValueError(f"priorities has {len(values)} rows for {len(key_array)} rows of keys")
        is_real = key_array != PADDING
        counted = values.reshape(key_array.shape)[is_real] if values.size == key_array.size else values
        if not (np.isfinite(counted) & (counted >= 0)).all():  # here, or one buffer might be changed and not the next
            raise ValueError("priorities must be finite and not negative")
        run_axes = tuple(range(1, key_array.ndim))
        sources = key_array.max(axis=run_axes, initial=PADDING) >> SOURCE_SHIFT
        own_keys = np.where(is_real, key_array % (1 << SOURCE_SHIFT), PADDING)
        for source, buffer in enumerate(self.buffers):
            is_own = sources == source
            if is_own.any() and buffer.has_priorities():
                buffer.update_priorities(own_keys[is_own], values[is_own])

    # What a `SampleReader` asks of it

    def has_priorities(self) -> bool:
        """Whether any of the buffers accepts `update_priorities`."""
        return any(buffer.has_priorities() for buffer in self.buffers)

    def stamp_private_rows(self) -> object:
        """A value that changes with each write to any buffer in private memory."""
        return [buffer.stamp_private_rows() for buffer in self.buffers]

    def stamp_sampler(self) -> object:
        """A value that changes when weights, priorities or a sampler's settings are set."""
        return self._weights, [buffer.stamp_sampler() for buffer in self.buffers]

    def count_left_in_epoch(self) -> None:
        """None, since a mixture has no epochs."""
        return None

    def keep_share_of_draws(self, workers: int, worker: int, restart_count: int) -> None:
        """Reseed each buffer for `worker` of `workers`, which has been restarted `restart_count` times."""
        for buffer in self.buffers:
            buffer.keep_share_of_draws(workers, worker, restart_count)

    def save_draws(self) -> dict[str, Any]:
        """The weights and the state of each buffer's sampler, for a loader's checkpoint."""
        return {"weights": list(self._weights), "buffers": [buffer.save_draws() for buffer in self.buffers]}

    def load_draws(self, saved: dict[str, Any]) -> None:
        """Restore the weights and the samplers from `saved`, a result of `save_draws`."""
        self.weights = saved["weights"]
        for buffer, own in zip(self.buffers, saved["buffers"], strict=True):
            buffer.load_draws(own)

    def _draw_parts(self, batch_size: int, fields: Fields) -> list[tuple[int, StepBatch]]:
        """Samples, each with its buffer's position. One that has no sample yet, as of sequences, counts as empty."""
        weights = np.array(
            [weight if weight and len(buffer) else 0 for buffer, weight in zip(self.buffers, self.weights)]
        )
        parts, missing = [], batch_size
        while missing:
            if not weights.any():
                raise NothingToSample("cannot sample: no buffer of this mixture that has a weight has rows to give")
            for source, count in enumerate(self._shares(missing, weights)):
                if not count:
                    continue
                try:
                    parts.append((source, sample_of(self.buffers[source], count, fields)))
                    missing -= count
                except NothingToSample:
                    weights[source] = 0
        return parts

    def _shares(self, rows: int, weights: np.ndarray) -> list[int]:
        """Parts of a row are rounded at random, so that a small weight has its share over many batches."""
        scaled = np.cumsum(weights / weights.max())
        bounds = np.round(rows * scaled / scaled[-1], 9)
        if (bounds % 1).any():
            bounds = np.floor(bounds + min(self.buffers[0].draw_share(), 1 - 1e-9))
        return np.diff(bounds, prepend=0).astype(int).tolist()

    def _shared_leaves(self) -> list[Leaf]:
        schemas = [schema for buffer in self.buffers if (schema := buffer.row_schema()) is not None]
        if not schemas:
            return []
        leaves = [leaf for leaf in schemas[0].leaves if all(leaf.path in schema.positions for schema in schemas)]
        if not leaves:
            listed = "; ".join(", ".join(leaf.name for leaf in schema.leaves) for schema in schemas)
            raise ValueError(f"these buffers have no field in common: {listed}")
        shared = []
        for leaf in leaves:
            others = [schema.leaves[schema.positions[leaf.path]] for schema in schemas]
            for other in others:
                if other.shape != leaf.shape:
                    raise ValueError(f"field {leaf.name!r} is {leaf} in one buffer and {other} in another")
            shared.append(_widened(leaf, (other.dtype for other in others)))
        return shared

    def _added_leaves(self, batch: StepBatch, stored: list[Leaf]) -> list[Leaf]:
        """Those of a `ChunkSampler` or a `GoalSampler`. A goal has the parts and the dtypes of the shared `state`."""
        if not self._added_fields:
            return []
        added = {leaf.path: leaf for leaf in batch.list_leaves() if leaf.path[0] in self._added_fields}
        goals = [leaf._replace(path=(GOAL, *leaf.path[1:])) for leaf in stored if leaf.path[0] == "state"]
        return [goal for goal in goals if goal.path in added] + [
            leaf for leaf in added.values() if leaf.path[0] != GOAL
        ]

    def _sampler_columns(self, batches: Sequence[StepBatch]) -> dict[str, list[torch.Tensor]]:
        """A column that only some have is filled in for the others, or else left out."""
        names = dict.fromkeys(name for batch in batches for name in batch.fields if name.startswith("sample_"))
        if self.has_priorities():  # also while that buffer is empty
            names["sample_weight"] = None
        columns = {}
        for name in names:
            if name != "sample_key" and (name in _NEUTRAL or all(name in batch for batch in batches)):
                columns[name] = [batch[name] if name in batch else _neutral(name, batch) for batch in batches]
        return columns


def _interleaved(sources: np.ndarray) -> np.ndarray:
    """An order in which each source's rows are evenly spread."""
    places = np.empty(len(sources))
    for source in np.unique(sources):
        is_own = sources == source
        count = np.count_nonzero(is_own)
        places[is_own] = (np.arange(count) + 0.5) / count
    return np.argsort(places, kind="stable")


def _check_same_axes(shapes_of_one_key: Iterable[tuple[int, ...]]) -> None:
    shapes = set(shapes_of_one_key)
    if len(shapes) > 1:
        raise ValueError(f"the samplers of a mixture must give runs of one length, not of the shapes {sorted(shapes)}")


def _shared_added_fields(samplers: Iterable[Sampler]) -> dict[str, tuple[int, ...]]:
    first, *others = (sampler.list_added_fields() if isinstance(sampler, RowBuilder) else {} for sampler in samplers)
    for other in others:
        if other != first:
            raise ValueError(f"the samplers of a mixture must add the same fields and shapes, not {first} and {other}")
    return first


def _widened(leaf: Leaf, dtypes: Iterable[str]) -> Leaf:
    """In the first float type among its own and these, or else in an integer type that holds them all."""
    names = [leaf.dtype, *dtypes]
    if any(map(varies, names)):
        if len(set(names)) > 1:
            raise ValueError(f"field {leaf.name!r} must be alike in the buffers of a mixture, not {sorted(set(names))}")
        return leaf
    return leaf._replace(dtype=next(filter(is_inexact, names), None) or common_dtype(set(names)))


def _column(batch: StepBatch, leaf: Leaf) -> Column:
    """In the leaf's dtype. A float may round into another float, and any other change of value is an error."""
    column = pick(batch, leaf.path)
    if leaf.varies or column.dtype is TORCH_DTYPES[leaf.dtype]:
        return column
    array, dtype = to_array(column, leaf.path)
    return to_tensor(cast(array, dtype, leaf.dtype, leaf.path), leaf.dtype)


def _with_source(keys: torch.Tensor, source: int) -> torch.Tensor:
    return torch.where(keys == PADDING, keys, keys + (source << SOURCE_SHIFT))


def _neutral(name: str, batch: StepBatch) -> torch.Tensor:
    return torch.full(batch.sample_key.shape if name == "sample_mask" else (len(batch),), _NEUTRAL[name])
