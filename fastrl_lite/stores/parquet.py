"""Rows in one Parquet file."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path

from fastrl_lite import _interrupts
from fastrl_lite._arguments import check_int
from fastrl_lite.data.batch import StepBatch
from fastrl_lite.data.convert import RowsLike, to_rows
from fastrl_lite.data.rows import Rows
from fastrl_lite.errors import StorageError
from fastrl_lite.places import Reach
from fastrl_lite.stores.base import Storage
from fastrl_lite.stores.parquet_columns import arrow
from fastrl_lite.stores.parquet_cursor import RowCursor
from fastrl_lite.stores.parquet_file import ParquetFile
from fastrl_lite.stores.parquet_writer import Draft, start_draft


class ParquetStorage(Storage[StepBatch]):
    """A Parquet file with a column for each array. Each handle reads it from the first row.

    Written rows appear all at once at `close()`, after those that the file has. A `with` block that raises stores none.
    """

    location: str
    shares_reads = False

    def __init__(self, path: str | os.PathLike[str], *, read_only: bool = False) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"path must be a Parquet file's path, not a {type(path).__name__}")
        if not os.fspath(path) or "://" in os.fspath(path):
            raise ValueError("path must be a Parquet file's path, not empty or a URL")
        arrow()
        self.location = os.path.abspath(os.path.expanduser(path))
        self.reach = Reach.MACHINE if read_only else Reach.PROCESS  # nobody would close a worker's copy
        self._read_only = read_only
        self._home = os.getpid()
        super().__init__()
        self._open_file()  # refuses now what could never be read

    def _start_in_this_process(self) -> None:
        super()._start_in_this_process()
        self._cursor = RowCursor(self._read_parts)
        self._draft: Draft | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial(type(self), read_only=self._read_only), (self.location,), {"_home": self._home}

    def count_rows(self) -> int:
        """Those in the file, so not the ones that wait for `close()`."""
        file = self._open_file()
        return 0 if file is None else len(file)

    def tell(self) -> int:
        """The number of rows that this handle has read."""
        return self._cursor.rows_taken

    def rewind(self) -> None:
        """Make this handle read from the first row again."""
        with self._lock:
            self._cursor = RowCursor(self._read_parts)

    def write(self, rows: RowsLike) -> None:
        """Add a batch, a step, a mapping of columns or a list of rows. All must have the fields of the first."""
        packed = to_rows(rows)
        with self._lock, _interrupts.never_forced():
            self._check_open()
            if self._read_only:
                raise StorageError(f"{self.location} was opened read-only")
            if os.getpid() != self._home:
                raise StorageError(f"this ParquetStorage writes only in the process that opened {self.location}")
            if packed is not None:
                self._draft = self._draft or start_draft(self._real_path(), packed.schema)
                self._draft.append(packed)

    def read(self, batch_size: int, timeout: float | None = 0) -> StepBatch:
        """The next `batch_size` rows, or the rest. With none left, it waits up to `timeout` seconds for more."""
        size = check_int("batch_size", batch_size)

        def attempt(_: bool) -> Rows | None:
            with self._lock:
                return self._cursor.take(size)

        return self._to_batch(self._poll(attempt, timeout))

    def scan(self, batch_size: int) -> Iterator[StepBatch]:
        """Every row from the first, up to `batch_size` at a time. Where `read` goes on is unchanged."""
        size = check_int("batch_size", batch_size)
        self._check_open()
        parts = self._read_parts()
        cursor = RowCursor(lambda: parts)
        return map(StepBatch.from_rows, iter(lambda: cursor.take(size), None))

    def close(self) -> None:
        """Put the written rows in the file, and refuse further use of this handle."""
        with self._lock, _interrupts.never_forced():
            if self.was_closed():
                return
            super().close()
            draft, self._draft = self._draft, None
            is_writer = not self._read_only and os.getpid() == self._home
            if draft is None and is_writer and self._open_file() is None:
                draft = Draft(self._real_path(), None)
            if draft is not None:
                draft.publish()

    def discard(self) -> None:
        """Close this handle, and leave the file as it was."""
        with self._lock:
            super().close()
            if self._draft is not None:
                self._draft.discard()
                self._draft = None

    def __exit__(self, *error: object) -> None:
        if error[0] is None:
            self.close()
        else:
            self.discard()

    def _real_path(self) -> Path:
        return Path(os.path.realpath(self.location))  # or a link would be replaced, and not its file

    def _open_file(self) -> ParquetFile | None:
        """None for a file that is yet to be written."""
        path = Path(self.location)
        is_unwritten = not path.exists() or (path.is_file() and not path.stat().st_size)
        return None if is_unwritten and not self._read_only else ParquetFile(self.location)

    def _read_parts(self) -> Iterator[Rows]:
        file = self._open_file()
        return iter(()) if file is None else file.rows()
