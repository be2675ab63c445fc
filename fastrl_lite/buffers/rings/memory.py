"""A ring in the memory of one process."""

from collections.abc import Callable, Mapping

import numpy as np

from fastrl_lite._files import Bytes, Result, as_bytes, check_memory
from fastrl_lite.buffers.blocks import MemoryBlock
from fastrl_lite.buffers.frames import FrameLog, FrameStore
from fastrl_lite.buffers.ragged import MemoryCells
from fastrl_lite.buffers.rings.local import LocalRing
from fastrl_lite.buffers.span import UPDATE_EDITS, Span, make_span
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import ALIGNMENT, Schema
from fastrl_lite.places import Reach


class MemoryRing(LocalRing):
    reach = Reach.PROCESS
    name = "this buffer"
    _cell_store: MemoryCells | None = None

    def __init__(self, capacity: int, frames: str | None) -> None:
        check_memory(capacity * ALIGNMENT)  # no row is smaller
        self.capacity = capacity
        self.frames = frames
        self._span = Span()
        self._bytes = memoryview(b"")  # of all records
        self._notes: dict[str, object] = {}
        super().__init__()

    def hold(self, action: Callable[[Span], Result], write: bool = False) -> Result:
        with self._lock:
            if self._is_closed:
                self._check_open()
            return action(self._span)

    def append_records(self, records: Bytes) -> None:
        """The fast path for rows that end by the last slot.

        Nobody can look between its two assignments, so no row need be retired first.
        """
        with self._lock:
            first, start, edits, log_end = self._span
            capacity, row_bytes = self.capacity, self._stored_schema.row_bytes
            end = start + len(records) // row_bytes
            offset = start % capacity * row_bytes
            end_offset = offset + len(records)
            if end_offset > capacity * row_bytes or self._is_closed or self.frames:
                super().append_records(records)
                return
            span = make_span((first if end - first <= capacity else end - capacity, end, edits, log_end))
            self._bytes[offset:end_offset] = records
            self._span = span

    def fetch(self, keys: np.ndarray) -> tuple[np.ndarray, int]:
        return self._copy_records(keys)[0], 0

    def assign(self, keys: np.ndarray, rows: Rows, regroups: bool = True) -> None:
        edits = 2 if regroups else UPDATE_EDITS  # an odd count means one under way
        self._publish(self._span._replace(edits=self._span.edits + edits))
        try:
            self._write_rows(keys, rows)
        except KeyboardInterrupt:  # no record may be left beside the cells of another
            self._write_rows(keys, rows)
            raise

    def _write_rows(self, keys: np.ndarray, rows: Rows) -> None:
        self._write_scattered(keys, rows.records if self._cell_store is None else self._cell_store.put(keys, rows))

    def _release_cells(self, span: Span) -> None:
        if self._cell_store is not None:
            self._cell_store.release(span)

    def _read_span(self) -> Span:
        return self._span

    def _publish(self, span: Span) -> None:
        self._span = span

    def _create(self, schema: Schema, reserve: bool = True) -> None:
        frame_store = FrameStore(schema, self.frames, self.capacity, FrameLog) if self.frames else None
        stored_schema = schema if frame_store is None else frame_store.stored_schema
        block = MemoryBlock(self.capacity, stored_schema.row_bytes)
        self._bytes = as_bytes(block.view())
        self._cell_store = MemoryCells(schema.cell_count) if schema.cell_count else None
        self._attach(schema, block, frame_store)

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
            self._bytes = memoryview(b"")

    def delete(self) -> None:
        self.close()
