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
        _check_no_padding(candidate, table, episodes, steps)
        is_marked = _check_marks(candidate, table, episodes, steps)
        _check_states(candidate, table, episodes, steps, is_marked)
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
    """If it has one number a step."""
    shape = candidate.shape(name)
    fits = shape[:2] == (episodes, steps) and math.prod(shape[2:]) == 1
    return table.load(name).reshape(episodes, steps) if fits else None


def _check_no_padding(candidate: Candidate, table: ArrayTable, episodes: int, steps: int) -> None:
    for name in candidate.columns.names:
        is_padded = False
        if LENGTHS.fullmatch(name) and candidate.shape(name) in ((episodes,), (episodes, 1)):
            is_padded = bool((table.load(name) < steps).any())
        elif _PADDING.fullmatch(name) and (grid := _load_grid(candidate, table, name, episodes, steps)) is not None:
            grid = grid[:, :-1] if name.lower() == "masks" else grid  # which may be 0 on a terminal step
            is_padded = bool((grid != grid[0, 0]).any())
        if is_padded:
            raise DatasetError(
                f"{table.label}: column {name!r} seems to end episodes before step {steps:,}. {_IF_PADDED}. "
                "If it means something else, drop= it"
            )


def _check_marks(candidate: Candidate, table: ArrayTable, episodes: int, steps: int) -> bool:
    """Whether they show that each index of the first axis is an episode."""
    is_marked, has_ended = False, np.zeros(episodes, bool)
    for field in ("terminated", "truncated", "done", "episode_start", "episode_id"):
        for name in candidate.find(field):
            if (grid := _load_grid(candidate, table, name, episodes, steps)) is None:
                continue
            if field == "episode_id":
                inner, is_marked = grid != grid[:, :1], True
            else:
                inner, edge = (grid[:, 1:], grid[:, 0]) if field == "episode_start" else (grid[:, :-1], grid[:, -1])
                has_ended |= edge != 0
            if inner.any():
                raise DatasetError(
                    f"{table.label}: by column {name!r}, its arrays are not {episodes:,} episodes of {steps:,} steps. "
                    f"{_IF_BY_TIME}. {_IF_PADDED}. If it marks no episodes, drop= it"
                )
    return is_marked or bool(has_ended.all())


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
    elif states and episodes > 1 and not is_marked:
        changes = [[np.abs(np.diff(grid, axis=axis)).mean() for axis in (0, 1)] for grid in map(load_start, states)]
        if any(0 < 2 * first < second for first, second in changes):
            raise DatasetError(
                f"{table.label}: states change less along the first axis than along the second. {_IF_BY_TIME}. "
                "If they are [episodes, steps], give names= an 'episode_id' with both axes"
            )


class _Flattened(Renamed):
    def __init__(self, table: ArrayTable, episodes: int, steps: int) -> None:
        super().__init__(table, {name: name for name in table.names})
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
