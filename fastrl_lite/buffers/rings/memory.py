"""A ring in the memory of one process."""

import threading
from collections.abc import Callable, Mapping

from fastrl_lite._files import Result, check_memory
from fastrl_lite._process import after_fork
from fastrl_lite.buffers.blocks import MemoryBlock
from fastrl_lite.buffers.frames import FrameLog, FrameStore
from fastrl_lite.buffers.rings.local import LocalRing
from fastrl_lite.buffers.span import Span
from fastrl_lite.data.schema import ALIGNMENT, Schema
from fastrl_lite.places import Reach


class MemoryRing(LocalRing):
    reach = Reach.PROCESS
    name = "this buffer"

    def __init__(self, capacity: int, frames: str | None) -> None:
        check_memory(capacity * ALIGNMENT)  # no row is smaller
        self.capacity = capacity
        self.frames = frames
        self._span = Span()
        self._notes: dict[str, object] = {}
        self._make_lock()
        after_fork(self, MemoryRing._make_lock)

    def _make_lock(self) -> None:
        self._lock = threading.RLock()

    def hold(self, action: Callable[[Span], Result], write: bool = False, exclusive: bool = False) -> Result:
        with self._lock:
            return action(self._span)

    def _publish(self, span: Span) -> None:
        self._span = span

    def _create(self, schema: Schema, reserve: bool = True) -> None:
        frame_store = FrameStore(schema, self.frames, self.capacity, FrameLog) if self.frames else None
        stored_schema = schema if frame_store is None else frame_store.stored_schema
        self._attach(schema, MemoryBlock(self.capacity, stored_schema.row_bytes), frame_store)

    def read_notes(self) -> dict[str, object]:
        return dict(self._notes)

    def write_notes(self, changes: Mapping[str, object]) -> None:
        self._notes.update(changes)

    def load_sampler(self) -> None:
        return None

    def save_sampler(self, state: bytes) -> None:
        pass

    def flush(self) -> None:
        pass

    def close(self) -> None:
        with self._lock:
            self._detach()

    def delete(self) -> None:
        self.close()
