"""The reading half of a store whose rows come in parts of any size: a Parquet file, or a dataset."""

from abc import abstractmethod
from collections.abc import Callable, Iterator

from fastrl_lite._arguments import check_int, check_optional_int
from fastrl_lite.data.batch import StepBatch
from fastrl_lite.data.rows import Rows
from fastrl_lite.stores.base import Storage


class _Cursor:
    """After an error it is where it was, and opens the parts again from there."""

    def __init__(self, read_parts: Callable[[int], Iterator[Rows]]) -> None:
        self.rows_taken = 0
        self._read_parts = read_parts
        self._parts: Iterator[Rows] | None = None
        self._rest: Rows | None = None

    def take(self, size: int, max_bytes: int | None = None) -> Rows | None:
        """The next `size` rows, or as many as there are or fit. At the end, the next call looks for more."""
        parts, self._parts = self._parts or self._read_parts(self.rows_taken), None
        rest, self._rest = self._rest, None
        taken: list[Rows] = []
        count = nbytes = 0
        while count < size and (part := rest or next(parts, None)) is not None:
            used = min(len(part), size - count)
            if max_bytes is not None:
                sizes = part[:used].row_sizes()
                fitting = int(sizes.cumsum().searchsorted(max_bytes - nbytes, "right"))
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


class PartsStorage(Storage[StepBatch]):
    """Each handle reads from the first row."""

    location: str
    shares_reads = False

    def _start_in_this_process(self) -> None:
        super()._start_in_this_process()
        self._cursor: _Cursor | None = None

    @abstractmethod
    def _parts_reader(self) -> Callable[[int], Iterator[Rows]]:
        """A function that gives the rows from a position on. It must not refer to this handle, or that would linger."""

    @abstractmethod
    def count_rows(self) -> int:
        """The rows that a scan gives."""

    @property
    def total_added(self) -> int:
        """The number of rows that it has been given."""
        return self.count_rows()

    def tell(self) -> int:
        """The number of rows that this handle has read."""
        return 0 if self._cursor is None else self._cursor.rows_taken

    def rewind(self) -> None:
        """Make this handle read from the first row again."""
        with self._lock:
            self._cursor = None

    def read(self, batch_size: int, timeout: float | None = 0) -> StepBatch:
        """The next `batch_size` rows, or the rest. With none left, it waits up to `timeout` seconds for more."""
        size = check_int("batch_size", batch_size)

        def attempt(_: bool) -> Rows | None:
            with self._lock:
                self._cursor = self._cursor or _Cursor(self._parts_reader())
                return self._cursor.take(size)

        return self._to_batch(self._poll(attempt, timeout))

    def scan(self, batch_size: int, *, max_bytes: int | None = None) -> Iterator[StepBatch]:
        """Every row from the first, up to `batch_size` at a time. Where `read` goes on is unchanged.

        With `max_bytes`, a batch of more than one row is no larger than that.
        """
        size = check_int("batch_size", batch_size)
        max_bytes = check_optional_int("max_bytes", max_bytes)
        self._check_open()
        cursor = _Cursor(self._parts_reader())
        return map(StepBatch.from_rows, iter(lambda: cursor.take(size, max_bytes), None))

    def close(self) -> None:
        """Refuse further use of this handle."""
        super().close()
        self._cursor = None
