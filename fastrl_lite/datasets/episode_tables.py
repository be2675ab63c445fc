"""From arrays that are kept episode by episode, or that differ in length, to a table with one row a step.

An episode's final observation becomes a row of its own, which `FINAL` flags. Its other columns repeat the last step's.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from fastrl_lite.datasets.columns import ColumnNames, Names, Parts, columns_of
from fastrl_lite.tables.arrays import ArrayTable, Header, Sliceable
from fastrl_lite.tables.base import DatasetError, Table, Unreadable

EPISODE, FINAL = "(episode)", "(final observation)"  # columns that are added


class Renamed(ArrayTable):
    """A table's arrays, or some of them under new names. `sources` maps each new name to the old."""

    def __init__(self, table: ArrayTable, sources: Mapping[str, str] | None = None) -> None:
        sources = {name: name for name in table.names} if sources is None else sources
        super().__init__(table.label, {name: table.headers[source] for name, source in sources.items()})
        self.table = table
        self._sources = sources

    @contextmanager
    def open_arrays(self, names: Sequence[str]) -> Iterator[Mapping[str, Sliceable]]:
        with self.table.open_arrays([self._sources[name] for name in names]) as arrays:
            yield {name: arrays[self._sources[name]] for name in names}


class Episodes(Renamed):
    """Arrays that hold episodes of `lengths` steps end to end, some with one more row for each.

    `flags` has a value for each episode, which goes on its last step. It is read through `align_episodes`.
    """

    def __init__(self, table: ArrayTable, lengths: np.ndarray, flags: Mapping[str, np.ndarray] = {}) -> None:
        super().__init__(table)
        self.lengths = lengths
        self.flags = flags


class Realigned(ArrayTable):
    """A table with some columns reindexed, and others `added`.

    `moved` maps a column to the old row of each new row, and to the length that the column must have.
    """

    def __init__(
        self, table: ArrayTable, moved: Mapping[str, tuple[np.ndarray, int]], added: Mapping[str, np.ndarray]
    ) -> None:
        headers = dict(table.headers)
        for name, (rows, length) in moved.items():
            if isinstance(header := headers[name], Header):
                misfit = Unreadable(f"has {header.shape[0]:,} rows where {length:,} are needed")
                fits = header.shape[0] == length
                headers[name] = Header((len(rows), *header.shape[1:]), header.dtype) if fits else misfit
        headers |= {name: Header(values.shape, values.dtype) for name, values in added.items()}
        super().__init__(table.label, headers)
        self.lead, self.declared, self.gamma = table.lead, table.declared, table.gamma
        self._table, self._moved, self._added = table, moved, added

    @contextmanager
    def open_arrays(self, names: Sequence[str]) -> Iterator[Mapping[str, Sliceable]]:
        stored = [name for name in names if name not in self._added]
        with self._table.open_arrays(stored) as arrays:
            columns = {name: arrays[name] for name in stored}
            moved = {name: _Moved(columns[name], self._moved[name][0]) for name in stored if name in self._moved}
            yield {**columns, **moved, **self._added}


class _Moved(NamedTuple):
    array: Sliceable
    rows: np.ndarray  # which never fall

    def __getitem__(self, rows: slice) -> np.ndarray:  # type: ignore[override]
        wanted = self.rows[rows]
        return self.array[wanted[0] : wanted[-1] + 1].take(wanted - wanted[0], axis=0)


def align_episodes(table: Table, fields: dict[str, Parts]) -> Table:
    """The table with one row a step, and a `FINAL` row for each episode if states are one longer than actions."""
    if not isinstance(table, ArrayTable):
        return table
    is_divided = isinstance(table, Episodes)
    lengths = table.lengths if isinstance(table, Episodes) else np.array([table.header(table.lead).shape[0]])
    steps, observations = int(lengths.sum()), int(lengths.sum()) + len(lengths)
    counts = {name: header.shape[0] for name, header in table.headers.items() if isinstance(header, Header)}
    has_finals = steps > 0 and all(counts.get(name) == observations for name in columns_of(fields, "state"))
    if not is_divided and not has_finals:
        return table
    if table.header(table.lead).shape[0] != steps:
        raise DatasetError(f"{table.label}: column {table.lead!r} does not have the {steps:,} steps of its episodes")

    episodes = np.repeat(np.arange(len(lengths)), lengths + has_finals)
    rows, ends = np.arange(len(episodes)), (lengths + has_finals).cumsum() - 1
    added: dict[str, np.ndarray] = {EPISODE: episodes} if is_divided else {}
    longer = {name for name, count in counts.items() if count == observations}
    if has_finals:
        added[FINAL] = np.isin(rows, ends)
        moved = dict.fromkeys(counts.keys() - longer, (((~added[FINAL]).cumsum() - 1).clip(0), steps))
    else:
        moved = dict.fromkeys(longer, (rows + episodes, observations))
    for name, values in table.flags.items() if isinstance(table, Episodes) else ():
        added[name] = np.zeros((len(rows), *values.shape[1:]), values.dtype)
        added[name][(ends - has_finals)[lengths > 0]] = values[lengths > 0]
    return Realigned(table, moved, added)


def lengths_from_ends(table: Table, name: str, ends: np.ndarray) -> np.ndarray:
    if ends.ndim != 1 or ends.dtype.kind not in "iu":
        raise DatasetError(f"{table.label}, row 0: column {name!r} must hold one integer a row")
    lengths = np.diff(ends.astype(np.int64), prepend=0)
    if (lengths < 0).any():
        raise DatasetError(f"{table.label}, row {(lengths < 0).argmax()}: column {name!r} must rise to the last step")
    return lengths


def join_episodes(
    table: ArrayTable, episodes: Sequence[Mapping[str, str]], names: Names, flags: Collection[str] = ()
) -> Episodes | None:
    """Each episode maps its columns to the table's arrays. `flags` have one value each. None if there is no action."""
    columns = list(dict.fromkeys(name for episode in episodes for name in episode))
    lead = next(iter(ColumnNames(columns, nests_by_slash=True).of_field("action", names)), None)
    if lead is None:
        return None
    for name in (lead, *flags):
        if lacking := next((episode for episode in episodes if name not in episode), None):
            raise DatasetError(f"{table.label}: the episode of {next(iter(lacking.values()))!r} has no {name!r}")
    lengths = np.array([table.header(episode[lead]).shape[0] for episode in episodes])
    episodes = [episode for episode, length in zip(episodes, lengths) if length]
    lengths = lengths[lengths > 0]
    if not episodes:
        raise DatasetError(f"{table.label} has no rows")
    joined = _Joined(table, {name: [episode.get(name) for episode in episodes] for name in columns}, lengths)
    return Episodes(joined, lengths, {name: table.load_values([each[name] for each in episodes]) for name in flags})


class _Joined(ArrayTable):
    def __init__(self, table: ArrayTable, sources: Mapping[str, list[str | None]], lengths: np.ndarray) -> None:
        self._table = table
        self._parts: dict[str, tuple[list[str], np.ndarray]] = {}  # each column's arrays, and their bounds in it
        super().__init__(table.label, {name: self._join(name, parts, lengths) for name, parts in sources.items()})

    def _join(self, name: str, parts: list[str | None], lengths: np.ndarray) -> Header | Unreadable:
        sources: list[str] = []
        headers: list[Header] = []
        for source in parts:
            if source is None:
                return Unreadable("is not in every episode")
            if isinstance(header := self._table.headers[source], Unreadable):
                return header
            if headers and header.shape[1:] != headers[0].shape[1:]:
                return Unreadable(
                    f"has rows of shape {header.shape[1:]} in {source!r}, and {headers[0].shape[1:]} before"
                )
            sources.append(source)
            headers.append(header)
        counts = np.array([header.shape[0] for header in headers])
        misfits = np.flatnonzero(counts != lengths + (counts[0] == lengths[0] + 1))
        if len(misfits):
            at = misfits[0]
            return Unreadable(f"has {counts[at]:,} rows in {sources[at]!r}, an episode of {lengths[at]:,} steps")
        self._parts[name] = sources, np.append(0, counts.cumsum())
        return Header((int(counts.sum()), *headers[0].shape[1:]), np.result_type(*{part.dtype for part in headers}))

    @contextmanager
    def open_arrays(self, names: Sequence[str]) -> Iterator[Mapping[str, Sliceable]]:
        with self._table.open_arrays([source for name in names for source in self._parts[name][0]]) as arrays:
            yield {name: _Concatenated(arrays, *self._parts[name]) for name in names}


class _Concatenated:
    """Holds one part open, since reads go forward."""

    def __init__(self, arrays: Mapping[str, Sliceable], names: list[str], bounds: np.ndarray) -> None:
        self._arrays, self._names, self._bounds = arrays, names, bounds
        self._held: tuple[int, Sliceable] | None = None

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self._bounds[-1])
        first, last = np.searchsorted(self._bounds, [start, stop - 1], "right") - 1
        parts = []
        for at, offset in enumerate(self._bounds[first : last + 1].tolist(), first):
            if self._held is None or self._held[0] != at:
                self._held = at, self._arrays[self._names[at]]
            parts.append(self._held[1][max(0, start - offset) : stop - offset])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
