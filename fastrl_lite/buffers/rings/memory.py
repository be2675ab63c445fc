"""A ring in the memory of one process."""

from collections.abc import Callable, Mapping

import numpy as np

from fastrl_lite._core.cursor import Cursor
from fastrl_lite._core.ring import Appender, Slots
from fastrl_lite._files import Result, check_memory
from fastrl_lite.buffers.frames import FrameStore
from fastrl_lite.buffers.ragged import RaggedMemory
from fastrl_lite.buffers.rings.local import LocalRing
from fastrl_lite.buffers.segments import Segments
from fastrl_lite.buffers.span import UPDATE_EDITS, Span
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import ALIGNMENT, Schema
from fastrl_lite.places import Reach


class MemoryRing(LocalRing):
    reach = Reach.PROCESS
    name = "this buffer"
    _cell_store: RaggedMemory | None = None

    def __init__(self, capacity: int, frames: str | None) -> None:
        check_memory(capacity * ALIGNMENT)  # no row is smaller
        self.capacity = capacity
        self.frames = frames
        self._notes: dict[str, object] = {}
        super().__init__(Cursor(Span, capacity))

    def hold(self, action: Callable[[Span], Result], write: bool = False) -> Result:
        with self._lock:
            if self._is_closed:
                self._check_open()
            span = self.cursor.read()
            if span is not self._seen_span:
                self._on_cursor_change(span)
            return action(span)

    def assign(self, keys: np.ndarray, rows: Rows, regroups: bool = True) -> None:
        edits = self.cursor.read().edits + (2 if regroups else UPDATE_EDITS)  # an odd count means one under way
        self.cursor.write(
            edits=edits, gamma=self.stored_schema.gamma if rows.schema.gamma is None else rows.schema.gamma
        )
        try:
            self._overwrite(keys, self._store_cells(keys, rows))
        except KeyboardInterrupt:  # no record may be left beside the cells of another
            self._overwrite(keys, self._store_cells(keys, rows))
            raise

    def _free_space(self, span: Span) -> None:
        super()._free_space(span)
        if self._cell_store is not None:
            self._cell_store.release_before(span.first)

    def _create(self, schema: Schema, reserve: bool = True) -> None:
        frame_store = FrameStore(schema, self.frames, self.capacity, Segments) if self.frames else None
        row_bytes = (schema if frame_store is None else frame_store.layout.stored_schema).row_bytes
        check_memory(self.capacity * row_bytes)
        slots = Slots(self.capacity, row_bytes)
        self._cell_store = RaggedMemory(schema.cell_count) if schema.cell_count else None
        self._attach(schema, slots, frame_store)
        if frame_store is None and self._cell_store is None:
            self._appender = Appender(slots, self.cursor, schema.packer, schema)
            self._appender.enable()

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
