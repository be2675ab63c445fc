"""What every store offers."""

import math
import os
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import numpy as np

from fastrl_lite._arguments import check_float
from fastrl_lite._process import after_fork
from fastrl_lite.data import packing
from fastrl_lite.data.batch import StepBatch
from fastrl_lite.data.old_rows import is_single, pack_row, pack_rows
from fastrl_lite.data.packing import Packed
from fastrl_lite.data.schema import Schema
from fastrl_lite.data.values import cast
from fastrl_lite.errors import StoreClosed
from fastrl_lite.places import Reach

T = TypeVar("T")


def is_database_url(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is the URL of an SQL database."""
    return bool(re.match(r"(sqlite|postgres(ql)?|mysql|mariadb)(\+\w+)?://", os.fspath(path), re.IGNORECASE))


def is_json_file(path: str | os.PathLike[str]) -> bool:
    """Whether `path` names a JSON or JSON Lines file."""
    return os.fspath(path).lower().endswith((".json", ".jsonl", ".ndjson")) and "://" not in os.fspath(path)


class Storage(ABC):
    """A place that rows pass through. Its methods block, and are safe across threads."""

    location: str | None
    reach: Reach
    shares_reads = True  # whether a row that one handle has read is gone for the others
    ends_when_closed = False  # whether an empty read only means that the writers are behind

    def __init__(self) -> None:
        self._closed = False
        self._schema: Schema | None = None  # of the last rows read
        self._start_in_this_process()
        after_fork(self, type(self)._start_in_this_process)

    def _start_in_this_process(self) -> None:
        self._lock, self._users = threading.RLock(), 0

    @classmethod
    def get_wrapper(cls, *args: Any, actor_name: str, **kwargs: Any) -> Any:
        """Host this storage in the Ray actor `actor_name`, and return a proxy with the same methods."""
        from fastrl_lite.distributed.hosting import host

        return host(cls, args, kwargs, actor_name)

    @abstractmethod
    def write(self, rows: Any) -> None:
        """Store a batch, a step, a mapping of columns or a list of rows: all of it, or on an error none."""

    @abstractmethod
    def read(self, batch_size: int, timeout: float | None = 0) -> Any:
        """The next `batch_size` rows; fewer if that is all after `timeout` seconds, or if the fields then change."""

    @abstractmethod
    def scan(self, batch_size: int) -> Iterator[Any]:
        """Every row from the first, up to `batch_size` at a time. Nothing is marked or changed."""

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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.location!r})"

    def _check_open(self) -> None:
        if self._closed:
            raise StoreClosed(f"{self!r} is closed")

    def _poll(self, attempt: Callable[[bool], T | None], timeout: float | None) -> T | None:
        """Call `attempt(settle)` until it gives rows. `settle` says that time is up, so a short batch will do."""
        deadline, pause = deadline_of(timeout), 0.002
        while True:
            self._check_open()
            left = deadline - time.monotonic()
            if (result := attempt(left <= 0)) is not None or left <= 0:
                return result
            time.sleep(min(pause, left))
            pause = min(2 * pause, 0.05)

    def _batch(self, packed: Packed | None) -> StepBatch:
        if packed is None:
            return StepBatch._wrap((self._schema, self._schema.zeros(0))) if self._schema else StepBatch({})
        self._schema = packed[0]
        return StepBatch._wrap(packed)


def deadline_of(timeout: float | None) -> float:
    return math.inf if timeout is None or timeout == math.inf else time.monotonic() + check_float("timeout", timeout)


def pack(rows: Any) -> Packed | None:
    return pack_row(rows) if is_single(rows) else pack_rows(rows)


def numbers_of(packed: Packed, name: str) -> np.ndarray | None:
    """The real numbers of a top-level field, shaped [rows, numbers in a row]."""
    schema, rows = packed
    position = schema.positions.get((name,))
    if position is None or "complex" in (leaf := schema.leaves[position]).dtype or not leaf.nbytes:
        return None
    array = schema.view(rows, position).reshape(len(rows), math.prod(leaf.shape))
    return cast(array, leaf.dtype, "float32", leaf.path) if leaf.dtype == "bfloat16" else array


def lowest_version(packed: Packed) -> float:
    """The lowest `model_version` of these rows, or 0 without one."""
    versions = numbers_of(packed, "model_version")
    lowest = versions.min().item() if versions is not None and len(versions) else 0
    return lowest if math.isfinite(lowest) else 0


def joined(parts: list[Packed]) -> Packed | None:
    return packing.join(parts) if parts else None
