"""The `imitation` library's trajectories, each with one more observation than steps, and one `terminal` flag."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fastrl_lite.datasets.episode_tables import Episodes, lengths_from_ends
from fastrl_lite.datasets.layouts.base import Candidate, Layout
from fastrl_lite.tables.arrays import ArrayTable, Header, Sliceable
from fastrl_lite.tables.arrow.columns import arrow, from_arrow
from fastrl_lite.tables.arrow.table import ArrowTable, ParquetTable
from fastrl_lite.tables.base import DatasetError, Table, Unreadable

if TYPE_CHECKING:
    import pyarrow as pa

_LISTS = ("obs", "acts", "rews")


def _open_arrays(candidate: Candidate) -> Table | None:
    """`indices` has the first step of each episode after the first."""
    table = candidate.table
    if not isinstance(table, ArrayTable) or not {"acts", "indices", "terminal"} <= table.headers.keys():
        return None
    steps, starts = table.header("acts").shape[0], table.load("indices")
    ends = np.append(starts if len(starts) else np.empty(0, np.int64), steps) if starts.ndim == 1 else starts
    lengths = lengths_from_ends(table, "indices", ends)
    _check_length(table, "terminal", len(lengths), "one for each episode")
    for name in candidate.columns.expand("obs"):
        _check_length(table, name, steps + len(lengths), "one for each step and one more for each episode")
    return Episodes(table, lengths, {"terminal": table.load("terminal")})


def _check_length(table: ArrayTable, name: str, needed: int, rule: str) -> None:
    length = table.header(name).shape[0]
    if length != needed:
        where = f"{table.label}, row {min(length, needed)}"
        raise DatasetError(f"{where}: column {name!r} has {length:,} rows where {needed:,} are needed: {rule}")


def _open_lists(candidate: Candidate) -> Table | None:
    """As a Hugging Face dataset, with an episode a row."""
    table = candidate.table
    if not isinstance(table, ArrowTable | ParquetTable) or not {"obs", "acts", "terminal"} <= set(table.names):
        return None
    episodes = table.to_arrow()
    if not len(episodes) or not all(hasattr(episodes[name].type, "value_type") for name in ("obs", "acts")):
        return None
    if "rews" in table.names and not hasattr(episodes["rews"].type, "value_type"):
        return None
    sizes = {name: _sizes(episodes[name]) for name in _LISTS if name in table.names}
    for name, found in sizes.items():
        misfits = np.flatnonzero(found != sizes["acts"] + (name == "obs"))
        if len(misfits):
            counts = f"{found[misfits[0]]:,} items beside {sizes['acts'][misfits[0]]:,} of 'acts'"
            raise DatasetError(f"{table.label}, row {misfits[0]}: column {name!r} has {counts}")
    terminal = _values(episodes["terminal"], table.label, "terminal")
    return Episodes(_Unnested(table, episodes, sizes), sizes["acts"], {"terminal": terminal})


def _sizes(column: "pa.ChunkedArray") -> np.ndarray:
    return np.concatenate([chunk.value_lengths().fill_null(0).to_numpy() for chunk in column.chunks]).astype(np.int64)


def _values(column: "pa.ChunkedArray", label: str, name: str) -> np.ndarray:
    values = from_arrow(column.combine_chunks())
    if isinstance(values, Unreadable):
        raise DatasetError(f"{label}: column {name!r} {values.reason}")
    return values


@dataclass
class _Items:
    """Those of all lists of a column."""

    items: "pa.ChunkedArray"
    label: str
    name: str

    def __getitem__(self, rows: slice) -> np.ndarray:
        return _values(self.items[rows], self.label, self.name)


def _items_of(episodes: "pa.Table", label: str, name: str) -> _Items:
    column = episodes[name]
    return _Items(arrow().chunked_array([chunk.flatten() for chunk in column.chunks]), label, name)


class _Unnested(ArrayTable):
    def __init__(self, table: ArrowTable | ParquetTable, episodes: "pa.Table", sizes: dict[str, np.ndarray]) -> None:
        self._table = table
        headers: dict[str, Header | Unreadable] = dict.fromkeys(table.names, Unreadable("is not one value a step"))
        if "infos" in headers:
            headers["infos"] = Unreadable("is written by jsonpickle, and pickles are never loaded")
        for name, found in sizes.items():
            first = _items_of(episodes, table.label, name)[:1]
            headers[name] = Header((int(found.sum()), *first.shape[1:]), first.dtype)
        super().__init__(table.label, headers)

    @contextmanager
    def open_arrays(self, names: Sequence[str]) -> Iterator[Mapping[str, Sliceable]]:
        episodes = self._table.to_arrow() if names else None
        yield {name: _items_of(episodes, self.label, name) for name in names}


IMITATION = Layout("imitation", _open_arrays, {"done": "terminal"}, markers=("indices",), has_whole_episodes=True)
IMITATION_ARROW = IMITATION._replace(open=_open_lists)
