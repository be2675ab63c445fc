"""Rows from a Minari dataset that others wrote. The standard fields that it lacks are derived."""

import itertools
import secrets
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from fastrl_lite import _interrupts
from fastrl_lite.data import StepBatch
from fastrl_lite.data.convert import SAMPLER_FIELDS
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.tree import FieldPath, Tree, label, pick
from fastrl_lite.data.values import NUMPY_DTYPES, to_array
from fastrl_lite.interop.minari.episodes import Episode, read_episodes
from fastrl_lite.interop.minari.layout import COUNTERS, OUTCOMES
from fastrl_lite.interop.reading import NumpyLeaves, next_path, rows_in_piece

if TYPE_CHECKING:
    from minari import MinariDataset

_TAKEN_NAMES = {"state", "action", "reward", *COUNTERS, *OUTCOMES, *SAMPLER_FIELDS}


class ForeignReader:
    """Gives each episode in one batch or more. `space_leaves` are the leaves of `state` and `action`."""

    def __init__(self, dataset: "MinariDataset", space_leaves: list[Leaf], location: str) -> None:
        self._dataset = dataset
        self._space_leaves = space_leaves
        self._location = location
        self._info_leaves: list[Leaf] | None = None  # known after a pass over the dataset
        self._first_episode_id = secrets.randbits(62)  # so that two datasets share no id

    def batches(self) -> Iterator[StepBatch]:
        if self._info_leaves is None:
            self._info_leaves = self._choose_infos()
        row_bytes = 2 * sum(leaf.nbytes for leaf in [*self._space_leaves, *self._info_leaves])  # each with its `next_`
        size = rows_in_piece(max(1, row_bytes))
        for number, episode in enumerate(read_episodes(self._dataset)):
            derived = _derived_fields(episode, episode_n=number + 1, episode_id=self._first_episode_id + number)
            for start in range(0, len(episode.rewards), size):
                _interrupts.check()
                steps = slice(start, min(start + size, len(episode.rewards)))
                leaves = _space_fields(episode, self._space_leaves, steps)
                leaves |= {path: column[steps] for path, column in derived.items()}
                leaves |= _info_fields(episode, self._info_leaves, steps)
                arrays = {path: to_array(array, path) for path, array in leaves.items()}
                yield StepBatch.from_rows(Rows.from_arrays(arrays))

    def _choose_infos(self) -> list[Leaf]:
        """The infos that can be fields: numbers of one shape, at every step of every episode, under a free name."""
        episodes = read_episodes(self._dataset)
        first = next(episodes, None)
        if first is None or not first.infos:
            return []
        chosen = _usable_infos(first)
        seen: set[FieldPath] = set()
        for episode in itertools.chain([first], episodes):
            seen.update(path for path, _ in _flatten_infos(episode.infos))
            chosen = _common_leaves(chosen, _usable_infos(episode))
        left_out = sorted(map(label, seen.difference(chosen)))
        if left_out:
            reason = "they are not numbers of one shape at every step, or their names are taken"
            warnings.warn(f"left out the infos {', '.join(left_out)} of {self._location}: {reason}", stacklevel=2)
        return list(chosen.values())


def _space_fields(episode: Episode, space_leaves: list[Leaf], steps: slice) -> NumpyLeaves:
    """`state`, `action` and `next_state`, in the dtypes and shapes of their spaces."""
    fields: NumpyLeaves = {}
    next_state: NumpyLeaves = {}
    for leaf in space_leaves:
        is_state = leaf.path[0] == "state"
        stored = pick(episode.observations if is_state else episode.actions, leaf.path[1:])
        after_last = 1 if is_state else 0  # there is one more observation than steps
        if len(stored) != len(episode.rewards) + after_last:
            raise ValueError(f"an episode of {len(episode.rewards):,} steps has {len(stored):,} of {leaf.name!r}")
        given = stored[steps.start : steps.stop + after_last]
        array, _ = to_array(np.asarray(given), leaf.path, leaf.dtype)
        array = array.reshape(len(given), *leaf.shape)
        if is_state:
            fields[leaf.path] = array[:-1]
            next_state[next_path(leaf.path)] = array[1:]
        else:
            fields[leaf.path] = array
    return fields | next_state


def _derived_fields(episode: Episode, episode_n: int, episode_id: int) -> NumpyLeaves:
    steps = len(episode.rewards)
    rewards = np.asarray(episode.rewards, np.float64).reshape(steps)
    columns = {
        "reward": rewards.astype(np.float32),
        "total_reward": rewards.cumsum().astype(np.float32),
        "terminated": np.asarray(episode.terminations, bool),
        "truncated": np.asarray(episode.truncations, bool),
        "discount": np.logical_not(episode.terminations).astype(np.float32),
        "env_id": np.zeros(steps, np.int64),
        "proc_id": np.zeros(steps, np.int64),
        "step_n": np.arange(1, steps + 1, dtype=np.int64),
        "next_step_n": np.arange(2, steps + 2, dtype=np.int64),
        "episode_n": np.full(steps, episode_n, np.int64),
        "episode_id": np.full(steps, episode_id, np.int64),
    }
    return {(name,): column for name, column in columns.items()}


def _info_fields(episode: Episode, info_leaves: list[Leaf], steps: slice) -> NumpyLeaves:
    """Each info before the step, and as `next_...` after it."""
    fields: NumpyLeaves = {}
    for leaf in info_leaves:
        values = np.zeros((steps.stop - steps.start + 1, *leaf.shape), leaf.dtype)  # zero where a reset gave none
        stored = pick(episode.infos, leaf.path)
        missing = len(episode.rewards) + 1 - len(stored)
        given = stored[max(0, steps.start - missing) : steps.stop + 1 - missing]
        values[-len(given) :] = given
        fields[leaf.path] = values[:-1]
        fields[next_path(leaf.path)] = values[1:]
    return fields


def _flatten_infos(infos: Mapping[str, object], path: FieldPath = ()) -> Iterator[tuple[FieldPath, Tree]]:
    """Unlike `flatten`, this refuses nothing, and takes a tuple for one value."""
    for key, value in infos.items():
        if isinstance(value, Mapping):
            yield from _flatten_infos(value, (*path, key))
        else:
            yield (*path, key), value


def _usable_infos(episode: Episode) -> dict[FieldPath, Leaf]:
    """The infos that could be fields, were this the only episode."""
    steps = len(episode.rewards)
    usable = {}
    for path, values in _flatten_infos(episode.infos):
        if path[0] in _TAKEN_NAMES or str(path[0]).startswith("next_"):
            continue
        if not hasattr(values, "dtype") or values.dtype.name not in NUMPY_DTYPES:
            continue
        if values.ndim and len(values) in (steps, steps + 1):
            usable[path] = Leaf(path, values.dtype.name, values.shape[1:])
    return usable


def _common_leaves(these: dict[FieldPath, Leaf], those: dict[FieldPath, Leaf]) -> dict[FieldPath, Leaf]:
    """The leaves that have one shape in both, in a dtype that holds both."""
    common = {}
    for path, leaf in these.items():
        other = those.get(path)
        if other is not None and other.shape == leaf.shape:
            common[path] = Leaf(path, np.result_type(leaf.dtype, other.dtype).name, leaf.shape)
    return common
