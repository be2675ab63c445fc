"""Rows in one Parquet file."""

import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from fastrl_lite import _interrupts
from fastrl_lite._finalizer import Finalizer
from fastrl_lite.data.convert import RowsLike
from fastrl_lite.data.rows import Rows, check_row_sizes
from fastrl_lite.data.schema import Schema
from fastrl_lite.errors import StorageError
from fastrl_lite.places import Reach
from fastrl_lite.stores.base import check_file_path
from fastrl_lite.stores.fields import pack
from fastrl_lite.stores.parquet.writer import Draft, start_draft
from fastrl_lite.stores.sequential import PartsStorage
from fastrl_lite.tables.arrow.columns import arrow
from fastrl_lite.tables.arrow.parquet import MAX_ROW_VALUES, ParquetFile, is_unwritten


class ParquetStorage(PartsStorage):
    """A Parquet file with a column for each array. Each handle reads it from the first row.

    Written rows appear all at once, after those that the file has: at `close()`, when the handle is dropped, or at
    exit. A `with` block stores them also on Ctrl-C, and discards them on any other exception.
    """

    def __init__(self, path: str | os.PathLike[str], *, read_only: bool = False) -> None:
        self.location = check_file_path(path)
        arrow()
        self.reach = Reach.MACHINE if read_only else Reach.PROCESS  # nobody would close a worker's copy
        self._read_only = read_only
        self._home = os.getpid()
        super().__init__()
        self._open_file()  # refuses now what could never be read

    def _start_in_this_process(self) -> None:
        super()._start_in_this_process()
        self._draft: Draft | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial(type(self), read_only=self._read_only), (self.location,), {"_home": self._home}

    def count_rows(self) -> int:
        """The number of rows in the file. Written rows count only after `close()`."""
        file = self._open_file()
        return 0 if file is None else len(file)

    @property
    def total_added(self) -> int:
        """The rows in the file, and those of this handle that wait for `close()`."""
        with self._lock:
            return self.count_rows() + (0 if self._draft is None else self._draft.row_count)

    def write(self, rows: RowsLike) -> None:
        """Add a batch, a step, a mapping of columns or a list of rows. All must have the fields of the first."""
        packed = pack(rows, self._stored_schema)
        with self._lock, _interrupts.never_forced():
            self._check_open()
            if self._read_only:
                raise StorageError(f"{self.location} was opened read-only")
            if os.getpid() != self._home:
                raise StorageError(f"this ParquetStorage writes only in the process that opened {self.location}")
            if packed is not None:
                check_row_sizes(packed, MAX_ROW_VALUES, "Parquet's limit here")
                if self._draft is None:
                    path = self._real_path()
                    self._draft = start_draft(path, packed)
                    self._finalizer = Finalizer(
                        self, ParquetStorage._publish_unclosed, path.parent, self._draft, self._lock, must_finish=True
                    )
                self._draft.append(packed)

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

    def _publish_unclosed(self) -> None:
        """Unlike `close`, it can be tried again if its wait for another publisher runs out."""
        with _interrupts.never_forced():
            if self._draft is not None:
                self._draft.publish()
            self.discard()

    def discard(self) -> None:
        """Close this handle, and leave the file as it was."""
        with self._lock:
            super().close()
            if self._draft is not None:
                self._draft.discard()
                self._draft = None

    def __exit__(self, *error: object) -> None:
        if error[1] is None or isinstance(error[1], KeyboardInterrupt):
            self.close()
        else:
            self.discard()

    def _stored_schema(self) -> Schema | None:
        holder = self._draft or self._open_file()
        return None if holder is None else holder.schema

    def _real_path(self) -> Path:
        return Path(os.path.realpath(self.location))  # or a link would be replaced, and not its file

    def _open_file(self) -> ParquetFile | None:
        return _open(self.location, self._read_only)

    def _parts_reader(self) -> Callable[[int], Iterator[Rows]]:
        return functools.partial(_read_parts, self.location, self._read_only)


def _open(path: str, must_exist: bool) -> ParquetFile | None:
    return None if is_unwritten(Path(path)) and not must_exist else ParquetFile(path)


def _read_parts(path: str, must_exist: bool, start: int) -> Iterator[Rows]:
    file = _open(path, must_exist)
    return iter(()) if file is None else file.rows(start)
