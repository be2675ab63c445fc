"""Rows in a JSON Lines file.

A header line, `{"fastrl_lite": 3, "fields": [...]}`, gives the dtypes and shapes of the rows below it, and their
`gamma` if they were merged. A line that a crash cut short becomes `{"fastrl_lite": 3, "cut": "..."}` at the next
append. Every other line is a row.
"""

import functools
import math
import os
from pathlib import Path

from fastrl_lite._files import sync_path
from fastrl_lite._finalizer import Finalizer
from fastrl_lite.data.convert import RowsLike
from fastrl_lite.errors import StorageError
from fastrl_lite.places import Reach
from fastrl_lite.stores.base import check_file_path
from fastrl_lite.stores.fields import pack
from fastrl_lite.stores.jsonl.reader import JsonReader, RowCounter
from fastrl_lite.stores.jsonl.writer import JsonWriter
from fastrl_lite.stores.sequential import SequentialStorage
from fastrl_lite.tables.json.file import read_settled


class FileStorage(SequentialStorage):
    """A JSON Lines file that any number of processes append to. Each handle reads it from the first row.

    Rows are synced to the disk by `flush` and `close`, when the handle is dropped, and at exit.
    """

    reach = Reach.MACHINE

    def __init__(self, path: str | os.PathLike[str], *, read_only: bool = False) -> None:
        self.location = check_file_path(path)
        self._read_only = read_only
        super().__init__()
        if not read_only and not os.path.exists(self.location):
            _create(self.location)
        self._synced_size = self._settled_size()  # which refuses now what could never be read
        if not read_only:
            self._finalizer = Finalizer(self, FileStorage.flush, self.location)

    def _start_in_this_process(self) -> None:
        super()._start_in_this_process()
        self._counter = RowCounter(self.location)
        self._writer = JsonWriter(self.location)

    @property
    def total_added(self) -> int:
        """The number of rows in the file. After the first call, only new lines are read."""
        with self._lock:
            try:
                return self._counter.count()
            except StorageError:  # the file may have been replaced
                self._counter = RowCounter(self.location)
                return self._counter.count()

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial(type(self), read_only=self._read_only), (self.location,)

    def write(self, rows: RowsLike) -> None:
        """Append a batch, a step, a mapping of columns or a list of rows: all of it, or on an error none."""
        self._check_open()
        if self._read_only:
            raise StorageError(f"{self.location} was opened read-only")
        packed = pack(rows, self._writer.latest_schema)
        if packed is not None:
            self._writer.append(packed)
            self._synced_size = -1

    def _open_cursor(self, is_scan: bool = False, max_bytes: int | None = None) -> JsonReader:
        return JsonReader(self.location, self._settled_size() if is_scan else math.inf, max_bytes)

    def flush(self) -> None:
        """Put the file's rows on the disk, so that they outlast a power cut. Those of other writers go too."""
        self._check_open()
        path = Path(self.location)
        if not self._read_only and path.is_file() and (size := path.stat().st_size) != self._synced_size:
            sync_path(path)
            sync_path(path.resolve().parent)
            self._synced_size = size

    def close(self) -> None:
        """Flush, and refuse further use of this handle."""
        try:
            if not self.was_closed():
                self.flush()
        finally:
            super().close()

    def _settled_size(self) -> int:
        return read_settled(self.location, lambda content: content.size)


def _create(path: str) -> None:
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o666))
    except OSError as error:
        raise StorageError(f"cannot create {path}: {error}") from error
