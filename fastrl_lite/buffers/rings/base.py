"""What every back end of a buffer provides, and how it is read while others write.

Readers take no lock that a writer needs. Keys only grow, so a reader copies its rows and then checks that none has been
evicted meanwhile. If one has, it tries again, and first sets aside a copy of the oldest rows, which are the next to go.
That copy grows until the writers no longer get past it. Only writers that replace the whole ring faster than it can be
copied are held off, since there is then no other way to read it.
"""

import abc
import enum
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastrl_lite._files import Result, check_memory
from fastrl_lite._process import after_fork
from fastrl_lite.buffers.blocks import rows_in_chunk
from fastrl_lite.buffers.span import UPDATE_EDITS, Span
from fastrl_lite.data import StepBatch
from fastrl_lite.data.convert import Row, to_rows
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.errors import StorageError
from fastrl_lite.places import Reach
from fastrl_lite.samplers.ring_view import PADDING

# A reader is outrun once copies of the whole ring have failed so often, and for so long.
_OUTRUN_TRIES, _OUTRUN_SECONDS = 10, 2.0


class Wait(enum.Enum):
    """How long a read waits for an append that has taken old rows out of the span, and not yet added the new."""

    NEVER = enum.auto()
    IF_EMPTY = enum.auto()  # any rows will do for a sample
    BRIEFLY = enum.auto()
    FULLY = enum.auto()  # for a copy of the ring


class LogPiece(NamedTuple):
    """Some bytes of a frame log."""

    segment: int
    start: int
    data: np.ndarray


class Evicted(StorageError):
    """A row went between choosing and reading it."""


class _Oldest(NamedTuple):
    """A copy of the rows from key `first` on."""

    first: int
    rows: Rows
    edits: int


class Ring(abc.ABC):
    """Packed rows under keys that only grow. Rows are read and assigned only within `at_one_moment`."""

    capacity: int
    reach: Reach
    name: str  # for messages
    schema: Schema | None = None  # with the gamma of its merged rows; None until this handle has seen the first write
    frames: str | None = None
    rewinds = 0  # how often this handle has found the ring put back to an earlier time, so that keys name other rows
    episode_index: object = None  # for the samplers to keep

    def __init__(self) -> None:
        self._start_in_this_process()
        after_fork(self, type(self)._start_in_this_process)  # noqa: SLF001

    def _start_in_this_process(self) -> None:
        """Set up what a forked child must not inherit."""
        self._lock = threading.RLock()  # for the threads that share this handle
        self._oldest: _Oldest | None = None
        self._wait = Wait.NEVER  # of the read under way

    @abc.abstractmethod
    def hold(self, action: Callable[[Span], Result], write: bool = False) -> Result:
        """Call `action` once, which may `read`. With `write` it may also `assign`, and other writers wait."""

    @abc.abstractmethod
    def append(self, rows: Rows) -> None:
        """Add all of these rows or none. The first call fixes the fields. Merged rows of another gamma are refused."""

    def add(self, row: Row) -> None:
        """Append one step or mapping."""
        rows = to_rows(row, self.load_schema(), single=True)
        assert rows is not None
        self.append(rows)

    def load_schema(self) -> Schema | None:
        """Another handle may have made the first write."""
        return self.schema or self.at_one_moment(lambda span: self.schema, wait=Wait.NEVER)

    @abc.abstractmethod
    def fetch_rows(self, keys: np.ndarray) -> tuple[Rows, int]:
        """The stored row of each key, or zeros for a negative one. The keys have one axis.

        If some were evicted meanwhile, the number is the lowest key whose row can be trusted. Otherwise it is 0.
        """

    @abc.abstractmethod
    def assign(self, keys: np.ndarray, rows: Rows, regroups: bool = True) -> None:
        """Replace stored rows. Unless it `regroups` rows, the count of edits rises by `UPDATE_EDITS`."""

    @abc.abstractmethod
    def clear(self) -> None:
        """Evict every row."""

    @abc.abstractmethod
    def read_notes(self) -> dict[str, Any]:
        """A small JSON object that is kept with the rows."""

    @abc.abstractmethod
    def write_notes(self, changes: Mapping[str, object]) -> None:
        """Set these keys of the notes, and keep the others."""

    @abc.abstractmethod
    def load_sampler(self) -> bytes | None: ...

    @abc.abstractmethod
    def save_sampler(self, state: bytes) -> None: ...

    @abc.abstractmethod
    def flush(self) -> None: ...

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def delete(self) -> None:
        """Remove the stored rows, and nothing else."""

    @property
    def thread_lock(self) -> "threading.RLock":
        return self._lock

    @property
    def stored_schema(self) -> Schema:
        """The schema of the stored records, in which frames are references. Only once there is a `schema`."""
        assert self.schema is not None
        return self.schema

    def count_regroupings(self, edits: int) -> int:
        """A number that changes with the count of edits only when rows may have moved between episodes."""
        return edits % UPDATE_EDITS

    @property
    def identity(self) -> str:
        """Equal for handles of the same stored ring, however its location was spelled."""
        return os.path.realpath(self.name)

    @property
    def sampler_place(self) -> str:
        """Where the sampler's state is stored, for error messages."""
        return f"the sampler state of {self.name}"

    def at_one_moment(self, action: Callable[[Span], Result], write: bool = False, wait: Wait = Wait.BRIEFLY) -> Result:
        """Run `action` on a consistent span, as `hold` does, and retry while writers evict the rows that it reads."""
        with self._lock:
            outer, self._wait = self._wait, wait
            try:
                try:
                    return self.hold(action, write)
                except Evicted:
                    pass
                return self._outrun_writers(action, write)
            finally:
                self._wait = outer

    def _hold_writers_off(self, action: Callable[[Span], Result]) -> Result:
        return self.hold(action, write=True)

    def _outrun_writers(self, action: Callable[[Span], Result], write: bool) -> Result:
        count, failures, deadline = 16, 0, math.inf
        while failures < _OUTRUN_TRIES or time.monotonic() < deadline:
            outer = self._oldest
            try:
                self._oldest = self.hold(functools.partial(self._copy_oldest, count=count))
                return self.hold(functools.partial(self._run_on_copy, action, is_whole=count >= self.capacity), write)
            except Evicted:
                if count >= self.capacity:
                    failures += 1
                    deadline = min(deadline, time.monotonic() + _OUTRUN_SECONDS)
                count = min(8 * count, self.capacity)
            finally:
                self._oldest = outer
        return self._hold_writers_off(action)

    def _copy_oldest(self, span: Span, count: int) -> _Oldest:
        """Up to `count` rows, less any that go before they have been copied."""
        self.keep_frames()
        first, end = span.first, min(span.end, span.first + count)
        parts: list[Rows] = []
        for keys in self.chunks(first, end):
            rows, trusted_from = self.fetch_rows(keys)
            if trusted_from:
                first, parts = min(trusted_from, int(keys[-1]) + 1), []
                rows = rows[first - keys[0] :]
            parts.append(rows)
            if len(parts) == 2:
                check_memory(3 * (end - first) * rows.schema.row_bytes)  # the parts get joined, and perhaps extended
        return _Oldest(first, Rows.join(parts) if parts else Rows.empty(self.stored_schema), span.edits)

    def _run_on_copy(self, action: Callable[[Span], Result], span: Span, is_whole: bool) -> Result:
        assert self._oldest is not None
        first, rows, edits = self._oldest
        if is_whole:  # even the newest rows may go too soon, so those that have come since are copied too
            self.keep_frames()
            start = max(first + len(rows), span.first)
            newer = [self.stored_rows(keys) for keys in self.chunks(start, span.end)]
            kept = rows[max(0, span.first - first) :]
            self._oldest = _Oldest(start - len(kept), Rows.join([kept, *newer]), edits)
        return action(span._replace(edits=edits))  # the copy may lack later assignments

    def stored_rows(self, keys: np.ndarray) -> Rows:
        """A copy of the stored row of each key, or zeros for a negative one. The keys may have two axes."""
        rows, trusted_from = self._fetch_beside_copy(keys.reshape(-1))
        if trusted_from:
            raise Evicted(f"writers evicted rows of {self.name} while they were being read")
        return rows.reshape(keys.shape) if keys.ndim > 1 else rows

    def _fetch_beside_copy(self, keys: np.ndarray) -> tuple[Rows, int]:
        oldest = self._oldest
        if oldest is None:
            return self.fetch_rows(keys)
        positions = keys - oldest.first
        is_copied = (positions >= 0) & (positions < len(oldest.rows))
        rows, trusted_from = self.fetch_rows(np.where(is_copied, PADDING, keys))
        rows.fill_rows(is_copied, oldest.rows[positions[is_copied]])
        return rows, trusted_from

    def read(self, keys: np.ndarray, fields: Collection[str] | None = None) -> StepBatch:
        """The rows of `keys`, which may have two axes. With `fields`, others may be left out."""
        return StepBatch.from_rows(self.stored_rows(keys))

    def read_fields(self, keys: np.ndarray, fields: Collection[str]) -> Rows:
        """Stored rows with at least these fields. Wide arrays that are not named may be left out of their schema."""
        return self.stored_rows(keys)

    def unpack(self, rows: Rows, keys: np.ndarray) -> StepBatch:
        """Records that were made from those of `keys` and of later rows, with any frames that they refer to."""
        return StepBatch.from_rows(rows)

    def columns(self, keys: np.ndarray, fields: Collection[str]) -> StepBatch:
        """Only these fields, which must exist."""
        batch = self.read(keys, fields)
        return StepBatch.from_tensors({name: batch[name] for name in fields}, len(keys), batch.merged_gamma)

    def outer_keys(self, keys: np.ndarray) -> np.ndarray:
        """These keys as a user knows them. Only a view has others of its own."""
        return keys

    def keep_frames(self) -> None:  # noqa: B027
        """Keep all frames within reach for the rest of this `hold`, even if writers evict the rows."""

    def log_pieces(self, chunks: Iterable[np.ndarray]) -> Iterator[LogPiece]:
        """The frames that these stored records refer to."""
        return iter(())

    def chunks(self, first: int, end: int, row_bytes: int | None = None) -> Iterator[np.ndarray]:
        """The keys of a range, few enough at a time to bound the memory of whole rows, or of `row_bytes` for each."""
        size = rows_in_chunk(row_bytes or (1 if self.schema is None else self.schema.likely_bytes))
        return (np.arange(start, min(end, start + size)) for start in range(first, end, size))
