"""What every container is read as: named columns, a chunk of rows at a time."""

import gzip
import os
import stat
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from fastrl_lite._files import reported
from fastrl_lite.errors import StorageError

MAX_COLUMNS = 100_000
MAX_ROW_BYTES = 256 << 20
CHUNK_BYTES = 8 << 20

_LFS_POINTER = b"version https://git-lfs"
_LFS_POINTER_BYTES = 1024


class Gaps(NamedTuple):
    """A column in which some rows have no value."""

    is_missing: np.ndarray
    present: np.ndarray  # the values of the other rows

    def with_nans(self) -> np.ndarray | None:
        """The column with NaN in its gaps. None if whole vectors, or values that are no numbers, are missing."""
        if not self.is_missing.any():
            return self.present
        if len(self.present) and (self.present.ndim > 1 or self.present.dtype.kind not in "biuf"):
            return None
        values = np.full(len(self.is_missing), np.nan, self.present.dtype if self.present.dtype.kind == "f" else float)
        values[~self.is_missing] = self.present.reshape(-1)
        return values

    def cut(self, rows: slice) -> "Gaps":
        first, count = (int((~part).sum()) for part in (self.is_missing[: rows.start], self.is_missing[rows]))
        return Gaps(self.is_missing[rows], self.present[first : first + count])


class Unreadable(NamedTuple):
    """Takes the place of a column's values if they cannot be made into an array, and says why."""

    reason: str  # completes the sentence "column 'x' ..."
    row: int | None = None  # the first that shows it
    gaps: Gaps | None = None  # if all that is wrong is that some values are missing


Values = np.ndarray | Unreadable  # an array has a leading row axis; text, ragged arrays and the like are objects in it


def with_gaps(is_missing: np.ndarray, present: Values) -> Unreadable:
    gaps = Gaps(is_missing, present) if isinstance(present, np.ndarray) else None
    return Unreadable("has no value", int(is_missing.argmax()), gaps)


def cut_values(values: Values, rows: slice) -> Values:
    if isinstance(values, np.ndarray):
        return values[rows]
    return values if values.gaps is None else values._replace(gaps=values.gaps.cut(rows))


class DatasetError(StorageError, ValueError):
    """A dataset cannot be read. The cause may be the file or the arguments, so it is both kinds of error."""


class Chunk(NamedTuple):
    start: int  # its first row in the table
    size: int
    columns: dict[str, Values]
    lines: Sequence[int] | None = None  # of each row, in a text file

    def split(self, size: int) -> Iterator["Chunk"]:
        for first in range(0, self.size, size):
            rows = slice(first, first + size)
            columns = {name: cut_values(values, rows) for name, values in self.columns.items()}
            lines = None if self.lines is None else self.lines[rows]
            yield Chunk(self.start + first, min(size, self.size - first), columns, lines)


class Table(ABC):
    """Named columns. It keeps no file open between reads, so a copy works in any process."""

    is_text = False  # so it has no dtypes, and only all rows together show them
    keeps_numbers_as_written = False  # whether they can still be read as `texts`, should their column be text
    nests_by_slash = False
    has_batches = False  # whether each chunk is one JSON object of lists
    gamma: float | None = None  # that its rows were merged with, if it is ours and says so

    def __init__(self, label: str, names: Sequence[str]) -> None:
        self.label = label
        self.names = list(names)
        self.declared: dict[str, str] = {}  # the dtypes of the columns that are known to be text or ragged
        self.lead = ""  # the column that counts the rows, where columns may differ in length

    @abstractmethod
    def read(self, names: Sequence[str], start: int = 0, texts: Collection[str] = ()) -> Iterator[Chunk]:
        """These columns from row `start` on, or from a little earlier. Those in `texts` stay as they are written."""

    def is_uniform(self, name: str) -> bool:
        """Whether the first row shows that all of this column can be read."""
        return False

    def peek(self, names: Sequence[str]) -> Chunk | None:
        """At least the first row, if there is one."""
        return next(self.read(names), None)

    def error(self, chunk: Chunk, name: str, fault: Unreadable) -> DatasetError:
        row = fault.row or 0
        line = "" if chunk.lines is None else f" (line {chunk.lines[min(row, chunk.size - 1)]})"
        return DatasetError(f"{self.label}, row {chunk.start + row}{line}: column {name!r} {fault.reason}")

    def checked(self, chunk: Chunk, name: str, values: Values) -> np.ndarray:
        """The values of a column that is needed, or an error that says where they are unreadable."""
        if isinstance(values, Unreadable):
            raise self.error(chunk, name, values)
        return values


class DerivedTable(Table):
    """Another table, of which a subclass changes or adds some columns."""

    def __init__(self, table: Table, names: Sequence[str]) -> None:
        super().__init__(table.label, names)
        self.table = table
        self.is_text, self.keeps_numbers_as_written = table.is_text, table.keeps_numbers_as_written
        self.nests_by_slash, self.has_batches = table.nests_by_slash, table.has_batches
        self.gamma, self.declared = table.gamma, dict(table.declared)

    def is_uniform(self, name: str) -> bool:
        return self.table.is_uniform(name)


class StampedFile:
    """A file that is read more than once, and has to be the same each time."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._stamp = self._read_stamp()
        if self._stamp[0] < _LFS_POINTER_BYTES:
            with reported(path), open(path, "rb") as file:
                if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                    raise DatasetError(f"{path} is a Git LFS pointer, not the data. Fetch that with: git lfs pull")

    def checked_path(self) -> str:
        if self._read_stamp() != self._stamp:
            raise DatasetError(f"{self.path} has changed since it was opened: open it again")
        return self.path

    def _read_stamp(self) -> tuple[int, int]:
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            raise DatasetError(f"{self.path} is missing") from None
        except OSError as error:
            raise DatasetError(f"cannot read {self.path}: {error.strerror}") from error
        if not stat.S_ISREG(status.st_mode):
            raise DatasetError(f"{self.path} is not a regular file")
        return status.st_size, status.st_mtime_ns


def is_gzipped(path: str) -> bool:
    return path.lower().endswith(".gz")


def read_lines(path: str, max_length: int) -> Iterator[str]:
    """The lines of a text file, which may be gzipped, with their line ends."""
    opener = gzip.open if is_gzipped(path) else open
    number = 0
    try:
        with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            while line := file.readline(max_length + 1):
                number += 1
                if len(line) > max_length:
                    raise DatasetError(f"{path}, line {number}: it is past the limit of {max_length:,} characters")
                yield line
    except UnicodeDecodeError as error:
        raise DatasetError(f"{path} is not UTF-8 text ({error.reason}): save it as UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise DatasetError(f"{path} cannot be read past line {number}, and may be cut short: {error}") from error


@contextmanager
def reading_as(path: str, kind: str, damage: tuple[type[Exception], ...]) -> Iterator[None]:
    """Report the errors that a library raises for a damaged file as a `DatasetError` that names it."""
    try:
        yield
    except DatasetError:
        raise
    except damage as error:
        raise DatasetError(f"{path} cannot be read as {kind}, and may be cut short: {error}") from error


def check_column_count(label: str, count: int) -> None:
    if count > MAX_COLUMNS:
        raise DatasetError(f"{label} is past the limit of {MAX_COLUMNS:,} columns")


def unequal_length(length: int, lead: str, lead_length: int) -> Unreadable:
    return Unreadable(f"has {length:,} rows, but {lead!r} has {lead_length:,}", min(length, lead_length))
