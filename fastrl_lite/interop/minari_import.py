"""Reading a local Minari dataset as rows."""

import itertools
import secrets
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np

from fastrl_lite._arguments import check_int
from fastrl_lite._optional import require
from fastrl_lite.data import StepBatch, codec
from fastrl_lite.data.old_rows import SAMPLER_FIELDS
from fastrl_lite.data.packing import pack_arrays
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.spaces import space_leaves
from fastrl_lite.data.tree import FieldPath, label, pick
from fastrl_lite.data.values import NUMPY_DTYPES, to_array
from fastrl_lite.errors import StorageError
from fastrl_lite.interop.minari_layout import COUNTERS, DATA_FILE, KEY, OUTCOMES, VERSION, Layout, dataset_path
from fastrl_lite.interop.reading import pieces, rows_in_piece, spooled

_TAKEN = {"state", "action", "reward", *COUNTERS, *OUTCOMES, *SAMPLER_FIELDS}


class MinariSource:
    """The rows of a dataset on this machine; nothing is downloaded. One that we wrote comes back as it was."""

    def __init__(self, dataset_id: str) -> None:
        self.location, self._data = f"minari:{dataset_id}", dataset_path(dataset_id) / "data"
        if not self._data.is_dir():
            raise StorageError(f"no Minari dataset {dataset_id} at {self._data.parent}; see `minari list local`")
        with self._reading():
            self._dataset = dataset = require("minari", "minari").MinariDataset(self._data)
            self.spaces = dataset.observation_space, dataset.action_space, dataset.env_spec
            own = dataset.storage.metadata.get(KEY)
            if own is not None:
                codec.check_version(own["version"], VERSION, self.location)
            # Once Minari has added episodes to it, it is like any other.
            self._layout = Layout(Schema.from_json(own["fields"])) if own and own["rows"] == len(self) else None
            self.notes: dict[str, Any] = dict(own["notes"]) if self._layout else _env_notes(dataset.env_spec)
            self.frames: str | None = own["frames"] if self._layout else None
            self._interleaved = bool(self._layout and own["interleaved"])
        self._leaves = [*space_leaves(self.spaces[0], ("state",)), *space_leaves(self.spaces[1], ("action",))]
        self._infos: list[Leaf] | None = None
        self._first_id = secrets.randbits(62)

    def __len__(self) -> int:
        return int(self._dataset.total_steps)

    def __repr__(self) -> str:
        return f"MinariSource({self.location!r})"

    def close(self) -> None:
        """Nothing stays open between scans."""

    def scan(self, batch_size: int) -> Iterator[StepBatch]:
        """Every row from the first, up to `batch_size` at a time."""
        size, rows = check_int("batch_size", batch_size), 0
        with self._reading():
            for batch in self._own(self._layout) if self._layout else self._foreign():
                yield from (batch[start : start + size] for start in range(0, len(batch), size))
                rows += len(batch)
            if rows != len(self):
                raise ValueError(f"it holds {rows:,} steps, and its metadata says {len(self):,}")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with codec.damaged(self.location):
                yield
        except (OSError, AssertionError, RuntimeError) as error:  # the ways in which h5py and Minari refuse a file
            raise StorageError(f"{self.location} cannot be read: {error!r}") from error

    def _own(self, layout: Layout) -> Iterator[StepBatch]:
        positions: list[np.ndarray] = []
        if not self._interleaved:
            yield from self._own_by_episode(layout, positions)
            return
        with spooled(self._own_by_episode(layout, positions), len(self), self.frames) as spool:
            yield from pieces(spool, np.argsort(np.concatenate(positions)))

    def _own_by_episode(self, layout: Layout, positions: list[np.ndarray]) -> Iterator[StepBatch]:
        schema, size = layout.schema, rows_in_piece(layout.schema.row_bytes)
        with require("h5py", "minari").File(self._data / DATA_FILE, "r") as file:
            for number in range(self._dataset.total_episodes):
                group = file[f"episode_{number}"]
                stored = {name: group[name] for name in {KEY, *layout.arrays.values()}}
                for start in range(0, len(stored[KEY]), size):
                    records = codec.decode_records(
                        layout.record, stored[KEY][start : start + size].tobytes(), self.location
                    )
                    *recorded, position = (layout.record.view(records, at) for at in range(len(layout.recorded)))
                    found = {leaf.path: (array, leaf.dtype) for leaf, array in zip(layout.recorded, recorded)}
                    for path, name in layout.arrays.items():
                        first = start + (path[0] == "next_state")
                        array = stored[name][first : first + len(records)]
                        if schema.leaves[schema.positions[path]].dtype == "bfloat16":
                            found[path] = (array.view(np.uint32) >> 16).astype(np.uint16), "bfloat16"
                        else:
                            found[path] = to_array(array, path)
                    positions.append(position.copy())
                    yield StepBatch._wrap(pack_arrays(found, schema))

    def _foreign(self) -> Iterator[StepBatch]:
        if self._infos is None:
            self._infos = self._steady_infos()
        for number, episode in enumerate(self._episodes()):
            steps = len(episode.rewards)
            found = {leaf.path: _array(episode, leaf) for leaf in self._leaves}
            after = {("next_state", *path[1:]): found[path][1:] for path in found if path[0] == "state"}
            found = {path: array[:-1] if path[0] == "state" else array for path, array in found.items()} | after
            rewards, terminated = np.asarray(episode.rewards, np.float64).reshape(steps), episode.terminations
            columns = {
                "reward": rewards.astype(np.float32),
                "total_reward": rewards.cumsum().astype(np.float32),
                "terminated": np.asarray(terminated, bool),
                "truncated": np.asarray(episode.truncations, bool),
                "discount": np.logical_not(terminated).astype(np.float32),
            }
            counters = 0, 0, np.arange(1, steps + 1), number + 1, self._first_id + number
            columns |= {name: np.full(steps, value, np.int64) for name, value in zip(COUNTERS, counters)}
            found |= {(name,): column for name, column in columns.items()}
            for leaf in self._infos:
                values = np.zeros((steps + 1, *leaf.shape), leaf.dtype)  # zero where a reset gave none
                given = pick(episode.infos, leaf.path)
                values[-len(given) :] = given
                found[leaf.path], found[f"next_{leaf.path[0]}", *leaf.path[1:]] = values[:-1], values[1:]
            yield StepBatch._wrap(pack_arrays({path: to_array(array, path) for path, array in found.items()}))

    def _episodes(self) -> Iterator[Any]:
        return (episode for episode in self._dataset.iterate_episodes() if len(episode.rewards))

    def _steady_infos(self) -> list[Leaf]:
        """The infos that can be fields: numbers of one shape, at every step of every episode, under a free name."""
        episodes = self._episodes()
        if (first := next(episodes, None)) is None or not first.infos:
            return []
        steady: dict[FieldPath, Leaf] | None = None
        seen: set[FieldPath] = set()
        for episode in itertools.chain([first], episodes):
            infos, steps = dict(_info_arrays(episode.infos or {}, ())), len(episode.rewards)
            seen.update(infos)
            here = {
                path: Leaf(path, array.dtype.name, array.shape[1:])
                for path, array in infos.items()
                if array.dtype.name in NUMPY_DTYPES and array.shape[:1] in ((steps,), (steps + 1,))
            }
            steady = {
                path: leaf._replace(dtype=np.result_type(leaf.dtype, here[path].dtype).name)
                for path, leaf in (here if steady is None else steady).items()
                if path in here and here[path].shape == leaf.shape
                if path[0] not in _TAKEN and not str(path[0]).startswith("next_")
            }
        assert steady is not None
        if left_out := sorted(map(label, seen - set(steady))):
            reason = "they are not numbers of one shape at every step, or their names are taken"
            warnings.warn(f"left out the infos {', '.join(left_out)} of {self.location}: {reason}", stacklevel=2)
        return list(steady.values())


def _array(episode: Any, leaf: Leaf) -> np.ndarray:
    values = pick(episode.observations if leaf.path[0] == "state" else episode.actions, leaf.path[1:])
    return to_array(np.asarray(values), leaf.path, leaf.dtype)[0].reshape(len(values), *leaf.shape)


def _info_arrays(infos: Mapping[str, Any], path: FieldPath) -> Iterator[tuple[FieldPath, np.ndarray]]:
    for key, value in infos.items():
        if isinstance(value, Mapping):
            yield from _info_arrays(value, (*path, key))
        else:
            yield (*path, key), value if isinstance(value, np.ndarray) else np.empty((), object)


def _env_notes(spec: Any) -> dict[str, Any]:
    """The env's id, if that alone makes the same env. A later export takes its spaces from there."""
    known = gym.registry.get(spec.id) if spec else None
    parts = ("kwargs", "max_episode_steps", "additional_wrappers")
    return {"env": spec.id} if known and all(getattr(spec, part) == getattr(known, part) for part in parts) else {}
