"""Rows in a JSON Lines file.

A header line, `{"fastrl_lite": 3, "fields": [...]}`, gives the dtypes and shapes of the rows below it, and their
`gamma` if they were merged. A line that a crash cut short becomes `{"fastrl_lite": 3, "cut": "..."}` at the next
append. Every other line is a row.
"""

import functools
import os
from collections.abc import Iterator
from pathlib import Path

from fastrl_lite._arguments import check_int, check_optional_int
from fastrl_lite._files import sync_path
from fastrl_lite._finalizer import Finalizer
from fastrl_lite.data.batch import StepBatch
from fastrl_lite.data.convert import RowsLike
from fastrl_lite.data.rows import Rows
from fastrl_lite.errors import StorageError
from fastrl_lite.places import Reach
from fastrl_lite.stores.base import Storage, check_file_path
from fastrl_lite.stores.fields import pack
from fastrl_lite.stores.jsonl.reader import JsonReader, RowCounter
from fastrl_lite.stores.jsonl.writer import JsonWriter
from fastrl_lite.tables.json.file import read_settled


class FileStorage(Storage[StepBatch]):
    """A JSON Lines file that any number of processes append to. Each handle reads it from the first row.

    Rows are synced to the disk by `flush` and `close`, when the handle is dropped, and at exit.
    """

    location: str
    reach = Reach.MACHINE
    shares_reads = False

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
        self._reader = JsonReader(self.location)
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

    def tell(self) -> int:
        """The number of rows that this handle has read."""
        return self._reader.rows_taken

    def rewind(self) -> None:
        """Make this handle read from the first row again."""
        with self._lock:
            self._reader = JsonReader(self.location)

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

    def read(self, batch_size: int, timeout: float | None = 0) -> StepBatch:
        """The next `batch_size` rows; fewer if that is all after `timeout` seconds, or if the fields then change."""
        size = check_int("batch_size", batch_size)

        def attempt(allow_short: bool) -> Rows | None:
            with self._lock:
                return self._reader.take(size, allow_short)

        return self._to_batch(self._poll(attempt, timeout))

    def scan(self, batch_size: int, *, max_bytes: int | None = None) -> Iterator[StepBatch]:
        """Every row from the first, up to `batch_size` at a time. Where `read` goes on is unchanged.

        With `max_bytes`, a batch of more than one row is no larger than that.
        """
        size = check_int("batch_size", batch_size)
        max_bytes = check_optional_int("max_bytes", max_bytes)
        self._check_open()
        reader = JsonReader(self.location, stop_offset=self._settled_size(), max_bytes=max_bytes)
        batches = iter(lambda: reader.take(size, allow_short=True), None)
        return map(StepBatch.from_rows, batches)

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
