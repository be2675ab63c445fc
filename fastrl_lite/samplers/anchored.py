"""Samplers that build something around the rows that a base sampler chose."""

import copy
from collections.abc import Mapping
from typing import Self

import numpy as np
import torch

from fastrl_lite.data import StepBatch
from fastrl_lite.data.values import as_tensor
from fastrl_lite.episodes.index import EpisodeIndex, episode_index
from fastrl_lite.samplers.base import Sampler, UniformSampler
from fastrl_lite.samplers.epoch import EpochSampler
from fastrl_lite.samplers.fields import Fields
from fastrl_lite.samplers.prioritized import PrioritizedSampler
from fastrl_lite.samplers.ring_view import RingView, check_keys

BASES = (UniformSampler, PrioritizedSampler, EpochSampler)  # ours, whose keys are trusted

Anchors = tuple[np.ndarray, dict[str, np.ndarray]]  # keys, and the base's columns for them


class AnchoredSampler(Sampler):
    """A sampler whose `base` chooses an anchor row for each sample. All of its state is the base's."""

    _has_changed = False

    def __init__(self, base: Sampler | None) -> None:
        if not isinstance(base, Sampler | None) or isinstance(base, AnchoredSampler):
            raise TypeError(f"base must be a sampler of single rows, such as PrioritizedSampler(), not {base!r}")
        self.base = UniformSampler() if base is None else base
        self._has_base = base is not None

    @property
    def changed(self) -> bool:
        return self._has_changed or self.base.changed

    @changed.setter
    def changed(self, value: bool) -> None:
        self._has_changed = value
        if not value:
            self.base.changed = False

    def start(self, capacity: int) -> None:
        self.base.start(capacity)

    def update_priorities(self, rows: RingView, keys: np.ndarray, priorities: np.ndarray) -> None:
        if not has_priorities(self):
            raise TypeError(f"this {type(self).__name__} has no priorities; give it base=PrioritizedSampler()")
        self.base.update_priorities(rows, keys, priorities)

    def settings(self) -> dict[str, object]:
        if not self._has_base:
            return {}
        return {"base": {"kind": type(self.base).__name__, "settings": self.base.settings()}}

    def state_dict(self) -> dict[str, np.ndarray]:
        return self.base.state_dict()

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        self.base.load_state_dict(state)

    def __copy__(self) -> Self:
        """For a second buffer, which needs a base of its own too."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), base=copy.copy(self.base))
        return twin

    def __repr__(self) -> str:
        settings = dict(self.settings()) | ({"base": self.base} if self._has_base else {})
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in settings.items())})"


class RowBuilder(AnchoredSampler):
    """An anchored sampler that makes new rows out of the stored ones."""

    def build(self, rows: RingView, batch_size: int, rng: np.random.Generator, fields: Fields = None) -> StepBatch:
        """A whole sample, in place of `draw`. Of the stored fields, it has only those in `fields`."""
        index = episode_index(rows)
        self._check_rows(rows, index)
        anchors, columns = draw_anchors(self.base, rows, batch_size, rng)
        batch = self._build_around(rows, index, anchors, rng, fields)
        for name, column in {"sample_key": anchors, **columns}.items():
            batch.unpacked_fields[name] = torch.from_numpy(column)
        return batch

    def list_added_fields(self) -> dict[str, tuple[int, ...]]:
        """The fields that it adds, except `sample_*`, each with the shape of its axis of steps, or () for none."""
        return {}

    def _check_rows(self, rows: RingView, index: EpisodeIndex) -> None:
        """Raise before the base has drawn, which would change its state."""
        raise NotImplementedError

    def _build_around(
        self, rows: RingView, index: EpisodeIndex, anchors: np.ndarray, rng: np.random.Generator, fields: Fields
    ) -> StepBatch:
        raise NotImplementedError


def base_of(sampler: Sampler) -> Sampler:
    """The sampler that chooses the rows, and so has the state."""
    return sampler.base if isinstance(sampler, AnchoredSampler) else sampler


def has_priorities(sampler: Sampler) -> bool:
    """Whether it or its base has an `update_priorities` of its own, where ours only refuse or pass them on."""
    inherited = Sampler.update_priorities, AnchoredSampler.update_priorities
    return any(type(part).update_priorities not in inherited for part in (sampler, base_of(sampler)))


def refuse_merged_rows(rows: RingView, index: EpisodeIndex, needed_by: str) -> None:
    index.check_spans_are_known(rows, needed_by)
    if index.links.newest_merged >= rows.first:
        raise ValueError(
            f"{needed_by} needs single steps, but the next_step_n of row {index.links.newest_merged} is not "
            "its step_n + 1. Store the steps as they come, without firstlast or nskip"
        )


def draw_anchors(base: Sampler, rows: RingView, count: int, rng: np.random.Generator) -> Anchors:
    drawn = base.draw(rows, count, rng)
    keys, columns = drawn if isinstance(drawn, tuple) else (drawn, {})
    if type(base) in BASES:
        return keys, dict(columns)
    keys = check_keys(keys, rows).copy()
    if keys.shape != (count,):
        raise ValueError(f"a base must give one key for each of {count} anchors, not keys of shape {keys.shape}")
    return keys, _checked_columns(columns, count)


def _checked_columns(columns: Mapping[str, object], count: int) -> dict[str, np.ndarray]:
    arrays = {name: as_tensor(column, (name,)).numpy(force=True).copy() for name, column in columns.items()}
    for name, array in arrays.items():
        if array.shape[:1] != (count,):
            raise ValueError(f"the base's {name!r} has shape {array.shape}, not a row for each of {count} anchors")
    return arrays
