"""Arrays shaped `[episodes, steps, ...]`, known by rewards that have both axes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from fastrl_lite.datasets.episode_tables import Episodes, Renamed, find_column
from fastrl_lite.datasets.layouts.base import Candidate, Layout
from fastrl_lite.tables.arrays import ArrayTable, Header, Sliceable
from fastrl_lite.tables.base import Table, Unreadable


def _open(candidate: Candidate) -> Table | None:
    table = candidate.table
    if not isinstance(table, ArrayTable):
        return None
    columns = (find_column(candidate.columns, field, candidate.names) for field in ("reward", "action"))
    reward, action = (table.headers.get(name or "") for name in columns)
    if not isinstance(reward, Header) or not isinstance(action, Header) or len(reward.shape) < 2:
        return None
    episodes, steps, *others = reward.shape
    if steps < 2 or math.prod(others) != 1 or action.shape[:2] != (episodes, steps):
        return None
    return Episodes(_Flattened(table, episodes, steps), np.full(episodes, steps))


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
