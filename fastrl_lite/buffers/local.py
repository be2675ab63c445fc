"""The ring beneath the memory, shared-memory and directory back ends."""

import abc
import functools
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from fastrl_lite._files import Result, check_memory
from fastrl_lite._process import after_fork
from fastrl_lite.buffers.frame_log import FrameLog
from fastrl_lite.buffers.frames import Frames
from fastrl_lite.buffers.ring import Piece, Ring, Span
from fastrl_lite.buffers.tensor_storage import CHUNK_BYTES, PytorchTensorStorage
from fastrl_lite.data import StepBatch
from fastrl_lite.data.kernels import gather
from fastrl_lite.data.packing import Packed, repack
from fastrl_lite.data.schema import ALIGNMENT, Schema
from fastrl_lite.data.tree import unflatten
from fastrl_lite.data.values import to_tensor
from fastrl_lite.places import Reach

_SWEEPS_A_LAP = 64  # how often the space of evicted frames is given back


class LocalRing(Ring):
    _rows: PytorchTensorStorage
    _stored: Schema  # of the records, which hold references in place of frames
    _frames: Frames | None = None

    @abc.abstractmethod
    def _publish(self, span: Span) -> None:
        """Move the cursor, in one step."""

    @abc.abstractmethod
    def _create(self, schema: Schema, reserve: bool = True) -> None:
        """Make room for rows of `schema`, and `_attach` it."""

    def _attach(self, schema: Schema, rows: PytorchTensorStorage, frames: Frames | None) -> None:
        self._rows, self._frames, self._stored = rows, frames, frames.stored if frames else schema
        self._swept = 0
        self.schema = schema

    def append(self, packed: Packed) -> None:
        prepared = self._frames and self._frames.prepare(repack(packed, self._frames.schema))  # slow, so not locked
        self.hold(functools.partial(self._append, packed, prepared), True)

    def _append(self, packed: Packed, prepared: Any, span: Span) -> None:
        if self.schema is None:
            self._create(packed[0])
        assert self.schema is not None
        old_first, old_end, edits, log_end = span
        end = old_end + len(packed[1])
        first = max(old_first, end - self.capacity)
        if self._frames is None:
            records = packed[1] if packed[0] is self.schema else repack(packed, self.schema)
        else:
            prepared = prepared or self._frames.prepare(repack(packed, self.schema))
            records, log_end, remember = self._frames.store(prepared, span)
        # Retire, write, publish: a kill at any point leaves no torn row within the span.
        if first > old_first:
            self._publish(Span(min(first, old_end), old_end, edits, span.log_end))
        self._put(max(first, old_end), records if len(records) <= self.capacity else records[-self.capacity :])
        self._publish(span := Span(first, end, edits, log_end))
        if self._frames is not None:
            remember()
            self._sweep(span, remove=True)

    def _put(self, key: int, records: np.ndarray) -> None:
        slot = key % self.capacity
        if slot + len(records) > self.capacity:
            self._rows._write(0, records[self.capacity - slot :])
            records = records[: self.capacity - slot]
        self._rows._write(slot, records)

    def records(self, keys: np.ndarray) -> np.ndarray:
        self._rows._check_open()
        records = np.empty((keys.size, self._stored.row_bytes), np.uint8)
        if keys.ndim == 1 and len(keys) > 1 and keys.item(-1) - keys.item(0) == len(keys) - 1 and _is_range(keys):
            # Read, not mapped, so that streaming a large ring does not make all of it resident.
            slot = int(keys[0]) % self.capacity
            self._rows._read(slot, records[: self.capacity - slot])
            self._rows._read(0, records[self.capacity - slot :])
        else:
            gather(self._rows._array, keys if keys.ndim == 1 else keys.reshape(-1), records)
        return records if keys.ndim == 1 else records.reshape(*keys.shape, self._stored.row_bytes)

    def read(self, keys: np.ndarray, fields: Collection[str] | None = None) -> StepBatch:
        records = self.records(keys)
        if self._frames is None or (fields is not None and self._frames.fields.isdisjoint(fields)):
            return StepBatch._wrap((self._stored, records))
        return StepBatch._wrap((self._stored, records), self._frames.restore(records, keys))

    def columns(self, keys: np.ndarray, fields: Collection[str]) -> StepBatch:
        if self._frames is not None and not self._frames.fields.isdisjoint(fields):
            return super().columns(keys, fields)
        self._rows._check_open()
        stored, ring, slots = self._stored, self._rows._array, keys % self.capacity
        wanted = [(at, stored.leaves[at]) for name in fields for at in stored.fields[name]]
        columns = [(leaf.path, to_tensor(stored.view(ring, at)[slots], leaf.dtype)) for at, leaf in wanted]
        return StepBatch._wrap(None, unflatten(columns), len(keys))

    def assign(self, keys: np.ndarray, rows: np.ndarray) -> None:
        self.hold(lambda span: self._publish(span._replace(edits=span.edits + 1)), write=True)
        starts = [0, *np.flatnonzero(np.diff(keys) != 1) + 1]
        for start, stop in zip(starts, [*starts[1:], len(keys)]):
            self._put(int(keys[start]), rows[start:stop])

    def segments(self, span: Span) -> Iterator[Piece]:
        for number, length in self._used_segments(span).items():
            assert self._frames is not None
            for start in range(0, length, CHUNK_BYTES):
                yield number, start, self._frames.log.read(number, start, min(length, start + CHUNK_BYTES))

    def restore(self, schema: Schema, span: Span, records: Iterable[np.ndarray], segments: Iterable[Piece]) -> None:
        """Fill a new ring that nobody else can see yet."""
        self._create(schema, reserve=False)
        key = span.first
        for chunk in records:
            self._put(key, chunk)
            key += len(chunk)
        for number, start, data in segments:
            assert self._frames is not None
            self._frames.log.write(number, start, data)
        self._publish(span)
        self._used_segments(span)

    def _used_segments(self, span: Span) -> dict[int, int]:
        """How much of each segment the rows in `span` refer to. A missing or cut one raises."""
        if self._frames is None:
            return {}
        self._rows._check_open()
        return self._frames.used_segments(self._rows._array, span)

    def _sweep(self, span: Span, remove: bool) -> None:
        """Now and then, let go of the segments that no row refers to any more."""
        if self._frames is not None and span.first - self._swept > self.capacity // _SWEEPS_A_LAP:
            self._swept, log = span.first, self._frames.log
            log.remove_all_but(
                [*self._used_segments(span), span.log_end // log.size]
            ) if remove else log.forget_removed()


def _is_range(keys: np.ndarray) -> bool:
    return bool(keys[0] >= 0 and (np.diff(keys) == 1).all())


def record_space(schema: Schema) -> spaces.Box:
    return spaces.Box(0, 255, (schema.row_bytes,), np.uint8)


class MemoryRing(LocalRing):
    reach = Reach.PROCESS
    name = "this buffer"

    def __init__(self, capacity: int, frames: str | None) -> None:
        check_memory(capacity * ALIGNMENT)
        self.capacity, self.frames = capacity, frames
        self._span = Span()
        self._notes: dict[str, Any] = {}
        self._make_lock()
        after_fork(self, MemoryRing._make_lock)

    def _make_lock(self) -> None:
        self._lock = threading.RLock()

    def hold(self, action: Callable[[Span], Result], write: bool = False, firm: bool = False) -> Result:
        with self._lock:
            return action(self._span)

    def _publish(self, span: Span) -> None:
        self._span = span

    def _create(self, schema: Schema, reserve: bool = True) -> None:
        frames = Frames(schema, self.frames, self.capacity, FrameLog) if self.frames else None
        space = record_space(frames.stored if frames else schema)
        self._attach(schema, PytorchTensorStorage.create(space, capacity=self.capacity, is_memmap=False), frames)

    def notes(self, **changes: Any) -> dict[str, Any]:
        self._notes |= changes
        return dict(self._notes)

    def load_sampler(self) -> None:
        return None

    def save_sampler(self, state: bytes) -> None:
        pass

    def flush(self) -> None:
        pass

    def close(self) -> None:
        with self._lock:
            if self.schema is not None:
                self._rows._release()
            self._frames = None

    def delete(self) -> None:
        self.close()
