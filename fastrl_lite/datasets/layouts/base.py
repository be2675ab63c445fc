"""What a layout says of a table."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastrl_lite.datasets.columns import SPELLINGS, ColumnNames, Names, Parts
from fastrl_lite.tables.arrays import ArrayTable, Header
from fastrl_lite.tables.base import Table
from fastrl_lite.tables.inference import numbers_in


class Candidate(NamedTuple):
    """A table whose layout is to be found."""

    table: Table
    columns: ColumnNames  # less those in `drop`
    names: Names
    shared: dict[object, Any]  # a cache for all tables of one source

    def has(self, *wanted: str) -> bool:
        """Whether there is a column, a group or a numbered vector for each of these names."""
        return all(self.columns.find(name) or self.columns.find_numbered(name) for name in wanted)

    def has_any(self, *fields: str) -> bool:
        """Whether one of these fields is there, under a usual spelling or by `names`."""
        return any(field in self.names or any(map(self.has, SPELLINGS.get(field, [field]))) for field in fields)

    def find(self, field: str) -> list[str]:
        return self.columns.of_field(field, self.names)

    def with_dropped(self) -> "Candidate":
        """This candidate with its dropped columns too, since dropping one does not change the file's layout."""
        return self._replace(columns=ColumnNames(self.table.names, self.table.nests_by_slash))

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of a column that is an array of numbers, or () for any other."""
        header = self.table.headers[name] if isinstance(self.table, ArrayTable) else None
        return header.shape if isinstance(header, Header) and header.dtype.kind in "biuf" else ()

    def load_flags(self, name: str) -> np.ndarray | None:
        """Where a column is not 0. None unless it has one number a row."""
        if isinstance(self.table, ArrayTable):
            shape = self.shape(name)
            return self.table.load(name).ravel() != 0 if set(shape[1:]) <= {1} and shape else None
        parts = [np.zeros(0, bool)]
        for chunk in self.table.read([name]):
            values = numbers_in(chunk.columns[name], is_needed=True)
            if not isinstance(values, np.ndarray) or values.size != chunk.size:
                return None
            parts.append(values.ravel() != 0)
        return np.concatenate(parts)


class Layout(NamedTuple):
    """How one library stores its episodes.

    A column's name may also be that of a group of columns, and `a|b` is the first of the two that is there.
    """

    name: str
    open: Callable[[Candidate], Table | None]  # the table that the rest speaks of, or None if it has another layout
    columns: Mapping[str, str | None] = {}  # by our field, before its usual spellings. With None it has no column
    align: Callable[[Table, dict[str, Parts]], Table] | None = None  # to one row a step, once the fields are known
    not_steps: tuple[str, ...] = ()  # columns that do not have a value for each step, whatever their length
    markers: tuple[str, ...] = ()  # columns that only name the format, and are not worth a warning
    not_observed: tuple[str, ...] | None = None  # if given, a state with no usual name is all columns but these
    records_ends: bool = False  # whether an end that it does not flag as terminal is known to be a truncation
    has_whole_episodes: bool = False  # whether a file or an id is one episode, and only its last row's flags count
    is_one_episode: bool = False  # whether a file is one episode, though nothing in it says so
    has_bgr_pictures: bool = False  # whether red and blue are swapped in its JPEG files
    has_encoded_states: bool = False  # whether text in place of a state stands for something else
    needs_next_state: bool = False  # also with no reward
    note: str = ""  # for the reader's warning: what `open` leaves out


def known_by(*signature: str) -> Callable[[Candidate], Table | None]:
    return lambda candidate: candidate.table if candidate.has(*signature) else None
