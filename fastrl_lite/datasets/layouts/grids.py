"""Arrays shaped `[episodes, steps, ...]`, known by rewards that have both axes.

A vector env's `[steps, envs, ...]` and padded episodes have such shapes too, and are refused.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from fastrl_lite.datasets.episode_tables import Episodes, Renamed
from fastrl_lite.datasets.layouts.base import Candidate, Layout
from fastrl_lite.datasets.layouts.flat import LENGTHS, has_marks
from fastrl_lite.datasets.padding import find_padded_episode
from fastrl_lite.tables.arrays import ArrayTable, Header, Sliceable
from fastrl_lite.tables.base import CHUNK_BYTES, DatasetError, Table, Unreadable

_PADDING = re.compile(r"(.*_)?(masks?|valids?|filled|pad|padded|padding)", re.IGNORECASE)
_IF_BY_TIME = "If the axes are [steps, envs], flatten both into one, and give names= a column for 'env_id'"
_IF_PADDED = "If episodes are padded, keep only their steps, end to end, and give names= a column for 'episode_id'"


def _open(candidate: Candidate) -> Table | None:
    table = candidate.table
    if not isinstance(table, ArrayTable):
        return None
    reward, action = _first_shape(candidate, "reward"), _first_shape(candidate, "action")
    if not reward and not has_marks(candidate):
        reward = _first_shape(candidate.with_dropped(), "reward")
    if not reward:
        _check_without_rewards(candidate, action)
    if len(reward) < 2:
        return None
    episodes, steps, *others = reward
    if steps < 2 or math.prod(others) != 1 or action[:2] != (episodes, steps):
        return None
    if episodes:
        has_mask = _check_masks(candidate, table, episodes, steps)
        is_marked, has_ended = _check_marks(candidate, table, episodes, steps)
        _check_states(candidate, table, episodes, steps, is_marked)
        if not has_mask and "episode_id" not in candidate.names:
            _check_last_steps(candidate, table, episodes, steps, has_ended)
    return Episodes(_Flattened(table, episodes, steps), np.full(episodes, steps))


def _first_shape(candidate: Candidate, field: str) -> tuple[int, ...]:
    return next(map(candidate.shape, candidate.find(field)), ())


def _check_without_rewards(candidate: Candidate, action: tuple[int, ...]) -> None:
    if len(action) < 2 or action[1] < 2 or has_marks(candidate):
        return
    assert isinstance(candidate.table, ArrayTable)
    states = list(map(candidate.shape, candidate.find("state")))
    if not states or not all(shape[:2] in (action[:2], (action[0], action[1] + 1)) for shape in states):
        return
    is_discrete = candidate.table.header(candidate.find("action")[0]).dtype.kind in "iu"
    if len(action) > 2 or (is_discrete and all(len(shape) > 2 for shape in states)):
        raise DatasetError(
            f"{candidate.table.label}: actions of shape {action} may be {action[0]:,} episodes or {action[0]:,} steps. "
            "For episodes, give names= a 'reward' with both axes, even of zeros. For steps, give it an 'episode_id'"
        )


def _load_grid(candidate: Candidate, table: ArrayTable, name: str, episodes: int, steps: int) -> np.ndarray | None:
    """A column as `[episodes, steps]`, or None unless it has one number a step."""
    shape = candidate.shape(name)
    fits = shape[:2] == (episodes, steps) and math.prod(shape[2:]) == 1
    return table.load(name).reshape(episodes, steps) if fits else None


def _check_masks(candidate: Candidate, table: ArrayTable, episodes: int, steps: int) -> bool:
    """Whether there are lengths or a padding mask. They must show that no episode is padded."""
    has_mask = False
    for name in candidate.columns.names:
        if LENGTHS.fullmatch(name) and candidate.shape(name) in ((episodes,), (episodes, 1)):
            is_padded = bool((table.load(name) < steps).any())
        elif _PADDING.fullmatch(name) and (grid := _load_grid(candidate, table, name, episodes, steps)) is not None:
            grid = grid[:, :-1] if name.lower() == "masks" else grid  # which may be 0 on a terminal step
            is_padded = bool((grid != grid[0, 0]).any())
        else:
            continue
        has_mask |= name.lower() != "masks"
        if is_padded:
            raise DatasetError(
                f"{table.label}: column {name!r} seems to end episodes before step {steps:,}. {_IF_PADDED}. "
                "If it means something else, drop= it"
            )
    return has_mask


def _check_last_steps(candidate: Candidate, table: ArrayTable, episodes: int, steps: int, is_whole: np.ndarray) -> None:
    shapes = (episodes, steps), (episodes, steps + 1)
    states = [name for name in candidate.find("state") if candidate.shape(name)[:2] in shapes]
    actions = table.load(candidate.find("action")[0])
    rewards = table.load((candidate.find("reward") or candidate.with_dropped().find("reward"))[0])
    episode = find_padded_episode(table, states, actions, rewards.reshape(episodes, steps), is_whole)
    if episode is not None:
        raise DatasetError(
            f"{table.label}: episode {episode} ends in fill values, or in copies of a step. {_IF_PADDED}. If those are "
            "real steps, give names= an 'episode_id' with both axes"
        )


def _check_marks(candidate: Candidate, table: ArrayTable, episodes: int, steps: int) -> tuple[bool, np.ndarray]:
    """Whether ids or flags show that the first axis counts episodes, and which of those have an end flag."""
    is_marked, has_ended = False, np.zeros(episodes, bool)
    for field in ("terminated", "truncated", "done", "episode_start", "episode_id"):
        for name in candidate.find(field):
            if (grid := _load_grid(candidate, table, name, episodes, steps)) is None:
                continue
            if field == "episode_id":
                inner, is_marked = grid != grid[:, :1], True
            elif field == "episode_start":
                inner, is_marked = grid[:, 1:], is_marked or bool(grid[:, 0].all())
            else:
                inner, has_ended = grid[:, :-1], has_ended | (grid[:, -1] != 0)
            if inner.any():
                raise DatasetError(
                    f"{table.label}: by column {name!r}, its arrays are not {episodes:,} episodes of {steps:,} steps. "
                    f"{_IF_BY_TIME}. {_IF_PADDED}. If it marks no episodes, drop= it"
                )
    return is_marked or bool(has_ended.all()), has_ended


def _check_states(candidate: Candidate, table: ArrayTable, episodes: int, steps: int, is_marked: bool) -> None:
    """Steps must follow each other along the second axis. The first few episodes show it."""
    states, next_states = (
        sorted(name for name in candidate.find(field) if candidate.shape(name)[:2] == (episodes, steps))
        for field in ("state", "next_state")
    )

    def load_start(name: str) -> np.ndarray:
        with table.open_arrays([name]) as arrays:
            return arrays[name][: max(2, CHUNK_BYTES // max(1, table.header(name).row_bytes))].astype(np.float32)

    if states and list(map(candidate.shape, states)) == list(map(candidate.shape, next_states)):
        for name, next_name in zip(states, next_states):
            if not np.allclose(load_start(name)[:, 1:], load_start(next_name)[:, :-1], atol=1e-6, equal_nan=True):
                raise DatasetError(
                    f"{table.label}: {next_name!r} is not the next {name!r} along the second axis, so its arrays are "
                    f"not {episodes:,} episodes of {steps:,} steps. {_IF_BY_TIME}. {_IF_PADDED}"
                )
    elif episodes > 1 and not is_marked and any(map(_runs_along_first_axis, map(load_start, states))):
        raise DatasetError(
            f"{table.label}: by its states, time runs along the first axis. {_IF_BY_TIME}. "
            "If they are [episodes, steps], give names= an 'episode_id' with both axes"
        )


def _runs_along_first_axis(states: np.ndarray) -> bool:
    """Whether time does: states change less along that axis, or all begin alike there, as envs do at a reset."""
    states = states.reshape(*states.shape[:2], -1)
    episodes, steps, width = states.shape
    first, second = (np.abs(np.diff(states, axis=axis)).mean(axis=(0, 1)) for axis in (0, 1))
    varies = (first > 0) & (second > 0)
    if not varies.any():
        return False
    # Each number of a state has an equal say, whatever its scale, and the margin is for chance.
    log_ratio = np.log(second[varies] / first[varies]).mean()
    margin = np.clip(4 / math.sqrt((episodes - 1) * (steps - 1)), 0.1, math.log(2))
    spreads = states.std(axis=1).sum(axis=1)
    begins_alike = steps * width >= 8 and 4 * spreads[0] < np.median(spreads[1:])
    return bool(log_ratio > (-margin if begins_alike else margin) or 2 * first.sum() < second.sum())


class _Flattened(Renamed):
    def __init__(self, table: ArrayTable, episodes: int, steps: int) -> None:
        super().__init__(table)
        for name, header in table.headers.items():
            if isinstance(header, Header):
                fits = header.shape[:2] in ((episodes, steps), (episodes, steps + 1))
                self.headers[name] = (
                    Header((math.prod(header.shape[:2]), *header.shape[2:]), header.dtype)
                    if fits
                    else Unreadable(f"has shape {header.shape}, which is not {episodes:,} episodes of {steps:,} steps")
                )

    @contextmanager
    def open_arrays(self, names: Sequence[str]) -> Iterator[Mapping[str, Sliceable]]:
        with self.table.open_arrays(names) as arrays:
            yield {name: _Steps(arrays[name], *self.table.header(name).shape[:2]) for name in names}


class _Steps(NamedTuple):
    array: Sliceable
    episodes: int
    steps: int

    def __getitem__(self, rows: slice) -> np.ndarray:  # type: ignore[override]
        start, stop, _ = rows.indices(self.episodes * self.steps)
        block = self.array[start // self.steps : -(-stop // self.steps)]
        return block.reshape(len(block) * self.steps, *block.shape[2:])[start % self.steps :][: stop - start]


GRIDS = Layout("episodes by steps", _open)
