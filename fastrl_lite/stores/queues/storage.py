"""A queue between threads."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import NoReturn

from fastrl_lite._arguments import check_int
from fastrl_lite.data.batch import StepBatch
from fastrl_lite.data.convert import RowsLike
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.errors import StorageError
from fastrl_lite.locations import Backend, backend_of_scheme, backend_of_suffix
from fastrl_lite.places import Reach
from fastrl_lite.stores.base import Storage, deadline_of
from fastrl_lite.stores.fields import check_min_version, pack
from fastrl_lite.stores.jsonl.storage import FileStorage
from fastrl_lite.stores.queues.core import PriorityPolicy, QueueCore, refuse_priority_options
from fastrl_lite.stores.queues.priority import PriorityLike
from fastrl_lite.stores.sql.storage import SQLExperienceStorage

_STAYS_HERE = (
    "a QueueStorage lives in the process that made it, and rows put into a copy would be lost. "
    "Fill it from that process, or share one through Ray with QueueStorage.get_wrapper(..., actor_name=...)"
)


class QueueStorage(Storage[StepBatch]):
    """A queue of batches between threads: first in, first out, or ranked by `priority_fn`.

    Args:
        capacity: The most batches queued. When full, a plain queue blocks its writer, and a ranked one drops its
            lowest batch.
        path: A JSON Lines file, an SQLite file or a database URL, where every write is also recorded.
        priority_fn: `"linear_decay"`, `"decay_limit_randomization"`, a `PriorityFunction` class, or a callable
            `(batch, use_count) -> (priority, put_into_queue)`. The highest priority is read first.
        priority_fn_args: Keywords for a `priority_fn` that is given by name or class.
        reuse_cooldown_time: Seconds after which a batch that was read is queued again, for as long as `priority_fn`
            keeps it. By default a batch is read once.
    """

    location = None
    reach = Reach.PROCESS
    ends_when_closed = True

    def __init__(
        self,
        capacity: int,
        path: str | os.PathLike[str] | None = None,
        priority_fn: PriorityLike | None = None,
        priority_fn_args: Mapping[str, object] | None = None,
        reuse_cooldown_time: float | None = None,
    ) -> None:
        super().__init__()
        if priority_fn is None:
            refuse_priority_options(priority_fn_args, reuse_cooldown_time)
            policy = None
        else:
            policy = PriorityPolicy.from_arguments(priority_fn, priority_fn_args, reuse_cooldown_time)
        self._core = QueueCore(capacity, policy)
        self._record = None if path is None else _open_record(path)
        self._latest_schema: Schema | None = None
        self._total_added = 0
        self._pid = os.getpid()
        self._one_writer = threading.RLock()  # keeps the record in the queue's order; readers never take it

    def put_batch(self, rows: RowsLike) -> None:
        """Add rows as one batch. A first-in, first-out queue waits for room."""
        self._check_process()
        packed = pack(rows, lambda: self._latest_schema)
        item = self._core.new_item(packed)
        record = None if self._record is None else self._record.write
        with self._one_writer:
            self._core.put(item, record)
            if packed is not None:
                self._latest_schema, self._total_added = packed.schema, self._total_added + len(packed)

    def get_batch(self, batch_size: int, timeout: float | None, min_model_version: int = 0) -> StepBatch:
        """Up to `batch_size` rows, waiting `timeout` seconds for that many. Older batches are discarded."""
        size = check_int("batch_size", batch_size)
        deadline = deadline_of(timeout)
        min_version = check_min_version(min_model_version)
        self._check_process()
        return self._to_batch(self._core.take_rows(size, deadline, min_version))

    def write(self, rows: RowsLike) -> None:
        """Add rows as one batch, as `put_batch` does."""
        self.put_batch(rows)

    def read(self, batch_size: int, timeout: float | None = 0, min_model_version: int = 0) -> StepBatch:
        """Up to `batch_size` rows, as `get_batch` gives them, but by default with no wait."""
        return self.get_batch(batch_size, timeout, min_model_version)

    def scan(self, batch_size: int) -> Iterator[StepBatch]:
        """The rows that are queued now, in the order that reads would give them. They stay queued."""
        size = check_int("batch_size", batch_size)
        self._check_process()
        queued = [rows for _, rows in self._core.snapshot()]
        return map(StepBatch.from_rows, _rebatch(queued, size))

    def length(self) -> int:
        """The number of batches queued, counting one that is partly read."""
        self._check_process()
        return self._core.size()

    @property
    def total_added(self) -> int:
        """The number of rows that have been put, those that were then dropped included."""
        return self._total_added

    @property
    def dropped(self) -> int:
        """The number of batches that were discarded."""
        return sum(self.drop_counts().values())

    def drop_counts(self) -> dict[str, int]:
        """Discarded batches by cause: the queue was `full`, they were `stale`, or `refused` by `priority_fn`."""
        return self._core.drop_counts()

    def close(self) -> None:
        """Refuse more batches and wake all waiters. What is queued can still be read."""
        super().close()
        if os.getpid() != self._pid:
            return  # the queue and its record are the parent's
        self._core.close()
        if self._record is not None:
            with self._one_writer:
                self._record.close()

    def __repr__(self) -> str:
        kind = "AsyncQueue" if self._core.policy is None else "AsyncPriorityQueue"
        return f"QueueStorage({kind}({self._core.summary()}))"

    def __reduce__(self) -> NoReturn:
        raise TypeError(_STAYS_HERE)

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise StorageError(_STAYS_HERE)


def _open_record(path: str | os.PathLike[str]) -> Storage[StepBatch]:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file's path or a database URL, not a {type(path).__name__}")
    text = os.fspath(path)
    backend = backend_of_scheme(text) or backend_of_suffix(text)
    if backend is Backend.SQL:
        return SQLExperienceStorage(path)
    if backend is Backend.JSON:
        return FileStorage(path)
    raise ValueError("path must be a .jsonl or .json file, an SQLite .db file, or a sqlite:// or postgresql:// URL")


def _rebatch(parts: Iterable[Rows], size: int) -> Iterator[Rows]:
    """The same rows, `size` at a time, or fewer where the fields change."""
    held: list[Rows] = []
    room = size
    for rows in parts:
        while len(rows):
            if held and (not room or not rows.schema.same_fields(held[0].schema)):
                yield Rows.join(held)
                held, room = [], size
            part, rows = rows[:room], rows[room:]
            held.append(part)
            room -= len(part)
    if held:
        yield Rows.join(held)
