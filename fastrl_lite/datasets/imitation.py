"""The `imitation` library's trajectories, which have one more observation than steps, as one row a step."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from fastrl_lite.datasets.tables.arrays import ArrayTable, Header, Sliceable
from fastrl_lite.datasets.tables.base import DatasetError, Table, Unreadable


def split_trajectories(table: Table) -> Table:
    if not isinstance(table, ArrayTable) or not {"acts", "indices", "terminal"} <= set(table.names):
        raise DatasetError(f"{table.label}: imitation's layout is read from arrays named obs, acts, indices, terminal")
    return _Trajectories(table)


class _Trajectories(ArrayTable):
    """`indices` becomes each step's episode, `terminal` its flag, and `next obs` is added."""

    def __init__(self, table: ArrayTable) -> None:
        self._table = table
        steps = table.header("acts").shape[0]
        self._ends = _episode_ends(table, steps)
        self._terminal = table.load("terminal")
        _check_length(table, "terminal", len(self._ends), "one for each episode")
        headers: dict[str, Header | Unreadable] = dict(table.headers)
        headers["indices"] = Header((steps,), np.dtype(np.int64))
        headers["terminal"] = Header((steps, *self._terminal.shape[1:]), self._terminal.dtype)
        for name in filter(_is_observation, table.names):
            _check_length(table, name, steps + len(self._ends), "one for each step and one more for each episode")
            shape, dtype = table.header(name)
            headers[name] = headers[f"next {name}"] = Header((steps, *shape[1:]), dtype)
        super().__init__(table.label, headers)

    @contextmanager
    def open_arrays(self, names: Sequence[str]) -> Iterator[Mapping[str, Sliceable]]:
        lengths = np.diff(self._ends, prepend=0)
        episodes = np.repeat(np.arange(len(lengths)), lengths)
        terminal = np.zeros(self.header("terminal").shape, self._terminal.dtype)
        terminal[self._ends[lengths > 0] - 1] = self._terminal[lengths > 0]
        stored = {name: name.removeprefix("next ") for name in names if name not in ("indices", "terminal")}
        with self._table.open_arrays(list(set(stored.values()))) as arrays:
            columns: dict[str, Sliceable] = {"indices": episodes, "terminal": terminal}
            for name, source in stored.items():
                shifts = episodes + (name != source)
                columns[name] = _Shifted(arrays[source], shifts) if _is_observation(source) else arrays[source]
            yield columns


class _Shifted(NamedTuple):
    """Row `i` is the array's row `i + shifts[i]`."""

    array: Sliceable
    shifts: np.ndarray

    def __getitem__(self, rows: slice) -> np.ndarray:  # type: ignore[override]
        positions = np.arange(*rows.indices(len(self.shifts))) + self.shifts[rows]
        return self.array[positions[0] : positions[-1] + 1][positions - positions[0]]


def _is_observation(name: str) -> bool:
    return name == "obs" or name.startswith(("obs.", "obs/"))


def _episode_ends(table: ArrayTable, steps: int) -> np.ndarray:
    """`indices` has the first step of each episode after the first."""
    starts = table.load("indices")
    if starts.ndim != 1 or (len(starts) and starts.dtype.kind not in "iu"):
        raise DatasetError(f"{table.label}, row 0: column 'indices' must hold one integer a row")
    ends = np.append(starts.astype(np.int64), steps)
    falls = np.flatnonzero(np.diff(ends, prepend=0) < 0)
    if len(falls):
        row = min(falls[0], len(starts) - 1)
        raise DatasetError(f"{table.label}, row {row}: column 'indices' must rise from 0 to the {steps:,} of 'acts'")
    return ends


def _check_length(table: ArrayTable, name: str, needed: int, rule: str) -> None:
    length = table.header(name).shape[0]
    if length != needed:
        where = f"{table.label}, row {min(length, needed)}"
        raise DatasetError(f"{where}: column {name!r} has {length:,} rows where {needed:,} are needed: {rule}")
