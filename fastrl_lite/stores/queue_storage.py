"""A queue between threads."""

import dataclasses
import os
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from fastrl_lite._arguments import check_int
from fastrl_lite.data.batch import StepBatch
from fastrl_lite.data.packing import Packed
from fastrl_lite.errors import StorageError, StoreClosed
from fastrl_lite.places import Reach
from fastrl_lite.stores.base import Storage, deadline_of, is_database_url, is_json_file, joined, pack
from fastrl_lite.stores.file import FileStorage
from fastrl_lite.stores.queues import QueueBuffer
from fastrl_lite.stores.ranking import Item
from fastrl_lite.stores.sql import SQLExperienceStorage

_STAYS_HERE = (
    "a QueueStorage lives in the process that made it, and rows put into a copy would be lost. "
    "Fill it from that process, or share one through Ray with QueueStorage.get_wrapper(..., actor_name=...)"
)


class QueueStorage(Storage):
    """Holds up to `capacity` batches: first in, first out, or ranked by `priority_fn`.

    With `path`, a JSON Lines file or a database URL, every write is also recorded there.
    """

    location = None
    reach = Reach.PROCESS
    ends_when_closed = True

    def __init__(
        self,
        capacity: int,
        path: str | os.PathLike[str] | None = None,
        priority_fn: Any = None,
        priority_fn_args: Mapping[str, Any] | None = None,
        reuse_cooldown_time: float | None = None,
    ) -> None:
        super().__init__()
        self._queue = QueueBuffer.get_queue(capacity, priority_fn, priority_fn_args, reuse_cooldown_time)
        self._record = None if path is None else _open_record(path)
        self._pid = os.getpid()
        self._one_writer = threading.RLock()  # keeps the record in the queue's order; readers never take it
        self._recording = False

    def put_batch(self, rows: Any) -> None:
        """Add rows as one batch. A first-in, first-out queue waits for room."""
        queue = self._own_queue()
        item = queue._new_item(pack(rows))
        with self._one_writer:
            with queue._changed:
                queue._changed.wait_for(lambda: queue._accepts(item))
                queue._return_cooled()
                if self._record is None or item is None:
                    return queue._insert(item)
                self._recording = True
            recorded = None
            try:
                self._record.write(StepBatch._wrap(item.packed))
                recorded = item
            finally:
                with queue._changed:
                    self._recording = False
                    queue._insert(recorded)
                    queue._wake()

    def get_batch(self, batch_size: int, timeout: float | None, min_model_version: int = 0) -> StepBatch:
        """Up to `batch_size` rows, waiting `timeout` seconds for that many. Older batches are discarded."""
        wanted, deadline = check_int("batch_size", batch_size), deadline_of(timeout)
        oldest = check_int("min_model_version", min_model_version, least=-(2**63))
        queue, taken = self._own_queue(), list[Item]()
        with queue._changed:
            try:
                parts = self._gather(wanted, deadline, oldest, taken)
            except BaseException:  # Ctrl-C while waiting loses no rows
                for item in taken:
                    queue._ranking.add(dataclasses.replace(item, reusable=False))
                queue._wake()
                raise
        return self._batch(joined(parts))

    def _gather(self, wanted: int, deadline: float, oldest: int, taken: list[Item]) -> list[Packed]:
        # Whole batches leave the queue at once, so that a read larger than the queue can still be filled.
        queue, parts = self._queue, list[Packed]()
        while wanted:
            queue._return_cooled()
            queue._discard_older(oldest)
            if queue._ranking:
                item = queue._ranking.best()
                schema, rows = item.packed
                if parts and not schema.same_fields(parts[0][0]):
                    break
                part = rows[item.start : item.start + wanted]
                if item.start + len(part) < len(rows):
                    item.start += len(part)
                else:
                    queue._finish(item)
                    taken.append(item)
                parts.append((schema, part))
                wanted -= len(part)
            elif queue._closed and not self._recording:
                if not parts:
                    raise StoreClosed("the queue is closed, and all of it has been read")
                break
            elif (left := deadline - time.monotonic()) > 0:
                queue._changed.wait(min(left, queue._longest_sleep()))
            else:
                break
        return parts

    def write(self, rows: Any) -> None:
        """The same as `put_batch`."""
        self.put_batch(rows)

    def read(self, batch_size: int, timeout: float | None = 0, min_model_version: int = 0) -> StepBatch:
        """The same as `get_batch`."""
        return self.get_batch(batch_size, timeout, min_model_version)

    def scan(self, batch_size: int) -> Iterator[StepBatch]:
        """The rows that are queued now, in the order that reads would give them. They stay queued."""
        size, queue = check_int("batch_size", batch_size), self._own_queue()
        with queue._changed:
            queue._return_cooled()
            parts = [(item.packed[0], item.packed[1][item.start :]) for item in queue._ranking.best_first()]
        return map(StepBatch._wrap, _recut(parts, size))

    def length(self) -> int:
        """The number of batches queued, counting one that is partly read."""
        return self._own_queue().qsize()

    @property
    def dropped(self) -> int:
        """The number of batches that were discarded."""
        return self._queue.dropped

    def drop_counts(self) -> dict[str, int]:
        """Discarded batches by cause: the queue was `full`, they were `stale`, or `refused` by `priority_fn`."""
        return self._queue.drop_counts()

    def close(self) -> None:
        """Refuse more batches and wake all waiters. What is queued can still be read."""
        super().close()
        if os.getpid() == self._pid:
            self._queue.close()
            if self._record is not None:
                with self._one_writer:
                    self._record.close()

    def __repr__(self) -> str:
        return f"QueueStorage({self._queue!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(_STAYS_HERE)

    def _own_queue(self) -> QueueBuffer:
        if os.getpid() != self._pid:
            raise StorageError(_STAYS_HERE)
        return self._queue


def _open_record(path: str | os.PathLike[str]) -> Storage:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file's path or a database URL, not a {type(path).__name__}")
    if is_database_url(path) or os.fspath(path).lower().endswith((".db", ".sqlite", ".sqlite3")):
        return SQLExperienceStorage(path)
    if is_json_file(path):
        return FileStorage(path)
    raise ValueError("path must be a .jsonl or .json file, an SQLite .db file, or a sqlite:// or postgresql:// URL")


def _recut(parts: list[Packed], size: int) -> Iterator[Packed | None]:
    held, count = list[Packed](), 0
    for schema, rows in parts:
        while len(rows):
            if held and (count == size or not schema.same_fields(held[0][0])):
                yield joined(held)
                held, count = [], 0
            part, rows = rows[: size - count], rows[size - count :]
            held.append((schema, part))
            count += len(part)
    if held:
        yield joined(held)
