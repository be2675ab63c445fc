"""What every store offers."""

import math
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Generic, Self, TypeVar

from fastrl_lite._arguments import check_float
from fastrl_lite._finalizer import Finalizer
from fastrl_lite._process import after_fork
from fastrl_lite.data.batch import StepBatch
from fastrl_lite.data.convert import RowsLike
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.errors import StoreClosed
from fastrl_lite.locations import check_is_path
from fastrl_lite.places import Reach, Tasks

Batch = TypeVar("Batch", StepBatch, Tasks)  # what a store's reads give
Result = TypeVar("Result")

_COUNTED_ROWS = 256  # at a time
_FIRST_POLL_SECONDS = 0.002
_LONGEST_POLL_SECONDS = 0.05


class Storage(ABC, Generic[Batch]):
    """A place that rows pass through. Its methods block, and are safe across threads."""

    location: str | None
    reach: Reach
    shares_reads = True  # whether a row that one handle has read is gone for the others
    ends_when_closed = False  # whether an empty read only means that the writers are behind
    _finalizer: Finalizer | None = None  # of a store that has something to flush

    def __init__(self) -> None:
        self._closed = False
        self._last_schema: Schema | None = None
        self._start_in_this_process()
        after_fork(self, type(self)._start_in_this_process)  # noqa: SLF001

    def _start_in_this_process(self) -> None:
        """Set up what a forked child must not inherit."""
        self._lock = threading.RLock()
        self._users = 0

    @classmethod
    def get_wrapper(cls, *args: object, actor_name: str, **kwargs: object) -> Any:
        """Host this storage in the Ray actor `actor_name`, and return a proxy with the same methods."""
        from fastrl_lite.distributed.hosting import host

        return host(cls, args, kwargs, actor_name)

    @abstractmethod
    def write(self, rows: RowsLike) -> None:
        """Store a batch, a step, a mapping of columns or a list of rows: all of it, or on an error none."""

    @abstractmethod
    def read(self, batch_size: int, timeout: float | None = 0) -> Batch:
        """The next `batch_size` rows; fewer if that is all after `timeout` seconds, or if the fields then change."""

    @abstractmethod
    def scan(self, batch_size: int) -> Iterator[Batch]:
        """Every row from the first, up to `batch_size` at a time. Nothing is marked or changed."""

    @property
    def total_added(self) -> int:
        """The number of rows that it has been given, by any handle, read or not."""
        return sum(map(len, self.scan(_COUNTED_ROWS)))

    def acquire(self) -> int:
        """Count one more user, and return the count."""
        with self._lock:
            self._check_open()
            self._users += 1
            return self._users

    def release(self) -> int:
        """Count one user less, and return the count. The last release closes the store."""
        with self._lock:
            self._users = max(0, self._users - 1)
            if not self._users:
                self.close()
            return self._users

    def close(self) -> None:
        """Refuse further use of this handle, and wake whoever waits on it."""
        self._closed = True
        if self._finalizer is not None:
            self._finalizer.cancel()

    def __del__(self) -> None:
        if self._finalizer is not None:
            self._finalizer.run(self)

    def was_closed(self) -> bool:
        """Whether this handle has been closed."""
        return self._closed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.location!r})"

    def _check_open(self) -> None:
        if self._closed:
            raise StoreClosed(f"{self!r} is closed")

    def _poll(self, attempt: Callable[[bool], Result | None], timeout: float | None) -> Result | None:
        """Call `attempt(allow_short)` until it gives rows. The last call, when time is up, allows a short batch."""
        deadline = deadline_of(timeout)
        pause = _FIRST_POLL_SECONDS
        while True:
            self._check_open()
            seconds_left = deadline - time.monotonic()
            is_last = seconds_left <= 0
            result = attempt(is_last)
            if result is not None or is_last:
                return result
            time.sleep(min(pause, seconds_left))
            pause = min(2 * pause, _LONGEST_POLL_SECONDS)

    def _to_batch(self, rows: Rows | None) -> StepBatch:
        """The result of a read. An empty one has the fields of the last rows that this handle gave."""
        if rows is not None:
            self._last_schema = rows.schema
            return StepBatch.from_rows(rows)
        if self._last_schema is None:
            return StepBatch({})
        return StepBatch.from_rows(Rows.empty(self._last_schema))


def check_file_path(path: str | os.PathLike[str]) -> str:
    """The absolute path of a store's file."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file's path, not a {type(path).__name__}")
    if not os.fspath(path) or "://" in os.fspath(path):
        raise ValueError("path must be a file's path, not empty or a URL")
    check_is_path(path, "path")
    return os.path.abspath(os.path.expanduser(path))


def deadline_of(timeout: float | None) -> float:
    """The `time.monotonic()` at which a wait of `timeout` seconds ends."""
    if timeout is None or timeout == math.inf:
        return math.inf
    return time.monotonic() + check_float("timeout", timeout)
