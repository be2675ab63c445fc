"""Stores that each handle reads from the first row: a JSON file, a Parquet file, or a dataset."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Protocol

from fastrl_lite._arguments import check_int, check_optional_int
from fastrl_lite.data.batch import StepBatch
from fastrl_lite.data.rows import Rows
from fastrl_lite.stores.base import Storage


class Cursor(Protocol):
    """A position in a store. An error leaves it where it was."""

    rows_taken: int

    def take(self, size: int, allow_short: bool) -> Rows | None:
        """The next `size` rows, or as many as fit. At the store's end, fewer only if `allow_short`."""


class SequentialStorage(Storage[StepBatch]):
    """Each handle reads from the first row, and reading marks nothing."""

    location: str
    shares_reads = False

    def _start_in_this_process(self) -> None:
        super()._start_in_this_process()
        self._cursor: Cursor | None = None

    @abstractmethod
    def _open_cursor(self, is_scan: bool = False, max_bytes: int | None = None) -> Cursor:
        """A new cursor at the first row. It must not refer to this handle, which would then outlive its last use."""

    def tell(self) -> int:
        """The number of rows that this handle has read."""
        return 0 if self._cursor is None else self._cursor.rows_taken

    def rewind(self) -> None:
        """Make this handle read from the first row again."""
        with self._lock:
            self._cursor = None

    def read(self, batch_size: int, timeout: float | None = 0) -> StepBatch:
        """The next rows after this handle's position. A batch is short at the store's end, and where fields change.

        Args:
            batch_size: The most rows to return.
            timeout: Seconds to wait for rows, or None for no limit. A JSON file waits for a full batch, and a Parquet
                file only for its first row. The batch is empty if none came.
        """
        size = check_int("batch_size", batch_size)

        def attempt(allow_short: bool) -> Rows | None:
            with self._lock:
                self._cursor = self._cursor or self._open_cursor()
                return self._cursor.take(size, allow_short)

        return self._to_batch(self._poll(attempt, timeout))

    def scan(self, batch_size: int, *, max_bytes: int | None = None) -> Iterator[StepBatch]:
        """Iterate over every row from the first. It does not move `read`'s position.

        Args:
            batch_size: The most rows in a batch.
            max_bytes: The largest size of a batch. A single row may exceed it.
        """
        size = check_int("batch_size", batch_size)
        max_bytes = check_optional_int("max_bytes", max_bytes)
        self._check_open()
        cursor = self._open_cursor(True, max_bytes)
        return map(StepBatch.from_rows, iter(lambda: cursor.take(size, allow_short=True), None))


class _PartsCursor:
    """Cuts and joins parts into batches. After an error, it opens the parts again from its position."""

    def __init__(self, read_parts: Callable[[int], Iterator[Rows]], max_bytes: int | None) -> None:
        self._max_bytes = max_bytes
        self.rows_taken = 0
        self._read_parts = read_parts
        self._parts: Iterator[Rows] | None = None
        self._rest: Rows | None = None

    def take(self, size: int, allow_short: bool) -> Rows | None:
        """These stores grow only by whole files, so a short batch is never held back."""
        parts, self._parts = self._parts or self._read_parts(self.rows_taken), None
        rest, self._rest = self._rest, None
        taken: list[Rows] = []
        count = nbytes = 0
        while count < size and (part := rest or next(parts, None)) is not None:
            used = min(len(part), size - count)
            if self._max_bytes is not None:
                sizes = part[:used].row_sizes()
                fitting = int(sizes.cumsum().searchsorted(self._max_bytes - nbytes, "right"))
                used = min(used, fitting if count else max(1, fitting))
                nbytes += int(sizes[:used].sum())
            taken.append(part[:used])
            count += used
            rest = part[used:]
            if rest:
                break
        if not count:
            return None
        rows = Rows.join(taken)
        self.rows_taken += count
        self._parts, self._rest = parts, rest
        return rows


class PartsStorage(SequentialStorage):
    """A store whose rows come in parts of any size, such as the row groups of a Parquet file."""

    def _open_cursor(self, is_scan: bool = False, max_bytes: int | None = None) -> Cursor:
        return _PartsCursor(self._parts_reader(), max_bytes)

    @abstractmethod
    def _parts_reader(self) -> Callable[[int], Iterator[Rows]]:
        """A function that gives the rows from a position on. It must not refer to this handle."""

    @abstractmethod
    def count_rows(self) -> int:
        """The number of rows that a scan gives."""

    @property
    def total_added(self) -> int:
        """The number of rows in the store."""
        return self.count_rows()

    def close(self) -> None:
        """Refuse further use of this handle."""
        super().close()
        self._cursor = None  # which has a file open
