"""The ring beneath the memory, shared-memory and directory back ends.

Only the span says which slots hold rows, and it changes in one step. An append first retires the rows whose slots it
needs, then writes, and then publishes the new span. So a kill at any point leaves no torn row within the span.
"""

import abc
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress

import numpy as np

from fastrl_lite._files import Bytes, as_bytes
from fastrl_lite.buffers.blocks import CHUNK_BYTES, RecordBlock
from fastrl_lite.buffers.frames import FrameStore, PreparedRows
from fastrl_lite.buffers.ragged import CellStore
from fastrl_lite.buffers.rings.base import Evicted, LogPiece, Ring
from fastrl_lite.buffers.span import UPDATE_EDITS, Span, make_span
from fastrl_lite.data import StepBatch
from fastrl_lite.data.raw_memory import gather
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.data.tree import unflatten
from fastrl_lite.data.values import to_tensor
from fastrl_lite.errors import StorageError

PiecesFor = Callable[[Iterable[np.ndarray], Span], Iterable[LogPiece]]  # as `Ring.log_pieces`

_STREAMED_BYTES = 4096  # fewer are not worth the test for a range
_SWEEPS_A_LAP = 64  # how often the space of evicted frames is given back


class LocalRing(Ring):
    # These are set together with `schema`.
    _block: RecordBlock
    _stored_schema: Schema  # of the records, which hold references in place of frames
    _slot_bytes: int  # a record, and anything that the cell store adds to it
    _frame_store: FrameStore | None = None
    _cell_store: CellStore | None = None
    _swept_at = 0  # the first key at the time of the last sweep

    def __init__(self) -> None:
        self._is_closed = False
        super().__init__()

    @abc.abstractmethod
    def _read_span(self) -> Span:
        """The span at this very moment."""

    @abc.abstractmethod
    def _publish(self, span: Span) -> None:
        """Make this the span, in one step."""

    @abc.abstractmethod
    def _create(self, schema: Schema, reserve: bool = True) -> None:
        """Make room for rows of `schema`, and `_attach` it."""

    def _attach(self, schema: Schema, block: RecordBlock, frame_store: FrameStore | None) -> None:
        self._block = block
        self._slot_bytes = block.row_bytes
        self._frame_store = frame_store
        self._stored_schema = schema if frame_store is None else frame_store.stored_schema
        self.schema = schema

    @property
    def stored_schema(self) -> Schema:
        return self._stored_schema

    def count_regroupings(self, edits: int) -> int:
        return (edits + edits % 2) % UPDATE_EDITS  # one that is under way counts, since readers see all of it

    def clear(self) -> None:
        def evict(span: Span) -> None:
            emptied = span._replace(first=span.end)
            self._publish(emptied)
            self._sweep(emptied, remove=True)
            self._release_cells(emptied)

        self.hold(evict, write=True)

    def append(self, rows: Rows) -> None:
        frame_store = self._frame_store
        prepared = None if frame_store is None else frame_store.prepare(rows)  # slow, so not locked
        self.hold(lambda span: self._append(rows, prepared, span), True)

    def _append(self, rows: Rows, prepared: PreparedRows | None, span: Span) -> None:
        if self.schema is None:
            self._create(rows.schema)
        frame_store = self._frame_store
        if frame_store is None:
            if rows.schema is not self.schema:
                rows = rows.repack(self.schema)
            self._commit_rows(rows, len(rows.records), span.log_end, span)
            return
        written = frame_store.write(prepared or frame_store.prepare(rows), span)
        published = self._commit_rows(written.rows, len(rows), written.log_end, span)
        frame_store.remember(written)
        self._sweep(published, remove=True)

    def _commit_rows(self, rows: Rows, count: int, log_end: int, span: Span) -> Span:
        """As `_commit`, after storing any cells."""
        if self._cell_store is None:
            return self._commit(as_bytes(rows.records), count, log_end, span)
        kept, end = rows[-self.capacity :], span.end + count
        slots = self._cell_store.put(np.arange(end - len(kept), end), kept)
        published = self._commit(as_bytes(slots), count, log_end, span)
        self._release_cells(published)
        return published

    @abc.abstractmethod
    def _release_cells(self, span: Span) -> None:
        """Give back the space of any cells that the rows of `span` no longer need. For a writer."""

    def _commit(self, records: Bytes, count: int, log_end: int, span: Span) -> Span:
        """Retire, write and publish `count` rows, of which `records` has at least those that fit. Returns the new span.

        Every append to a file comes through here, so it works on plain bytes and makes few calls.
        """
        first, start, edits, old_log_end = span
        block, capacity = self._block, self.capacity
        end = start + count
        if end - first <= capacity:
            published = make_span((first, end, edits, log_end))
            block.write(start % capacity, records)
            self._publish(published)
            return published

        first_kept = end - capacity
        first_written, oldest_left = start, first_kept
        if count > capacity:  # no old row is left, and the oldest of the new ones are evicted too
            first_written, oldest_left = first_kept, start
            records = records[-capacity * self._slot_bytes :]
        slot = first_written % capacity
        if block.has_holes:
            block.reserve(slot, end - first_written)
        free_slots = capacity - (start - first)
        if free_slots:  # they may be the first to find the disk full, so they are tried before any row goes
            block.write(start % capacity, records[: free_slots * self._slot_bytes])

        retired = make_span((oldest_left, start, edits, old_log_end))
        published = make_span((first_kept, end, edits, log_end))
        try:
            self._publish(retired)
            block.write(slot, records)
            self._publish(published)
        except KeyboardInterrupt:
            if self._read_span() == retired:  # the old rows are gone, so the new ones must come
                block.write(slot, records)
                self._publish(published)
            raise
        return published

    def _write_records(self, key: int, records: np.ndarray) -> None:
        self._block.write(key % self.capacity, as_bytes(records))

    def _write_scattered(self, keys: np.ndarray, records: np.ndarray) -> None:
        for run in successive_runs(keys):
            self._write_records(int(keys[run.start]), records[run])

    def restore(self, schema: Schema, span: Span, chunks: Iterable[Rows], pieces_for: PiecesFor) -> None:
        """Fill a new ring that nobody else can see yet, with chunks of stored rows and their frames."""
        self._create(schema, reserve=False)
        key = span.first
        for rows in filter(len, chunks):
            keys = np.arange(key, key + len(rows))
            self._write_records(key, rows.records if self._cell_store is None else self._cell_store.put(keys, rows))
            key += len(rows)
        if self._frame_store is not None:
            for piece in pieces_for(self.slots_in_place(span), span):
                self._frame_store.log.write(piece.segment, piece.start, piece.data.data)
            self._frame_store.used_segments(self.slots_in_place(span), span.log_end)  # raises if any are missing
        self._publish(span)

    def _copy_records(self, keys: np.ndarray) -> tuple[np.ndarray, int]:
        """Whatever lies in the slots of these keys, and the lowest key that is not negative."""
        row_bytes = self._slot_bytes
        ring = self._block.view()
        records = np.empty((keys.size, row_bytes), np.uint8)
        if keys.ndim > 1:
            lowest = gather(ring, keys.reshape(-1), records)
            return records.reshape(*keys.shape, row_bytes), lowest
        if records.nbytes < _STREAMED_BYTES or not _is_range(keys):
            return records, gather(ring, keys, records)
        slot = int(keys[0]) % self.capacity
        room = self.capacity - slot
        self._block.read(slot, records[:room])
        self._block.read(0, records[room:])
        return records, int(keys[0])

    def slots_in_place(self, span: Span) -> list[np.ndarray]:
        """The records of `span` in two parts, for one who knows that nobody else is writing."""
        ring = self._block.view()
        older = ring[span.first % self.capacity :][: span.end - span.first]
        return [older, ring[: span.end - span.first - len(older)]]

    def fetch_rows(self, keys: np.ndarray) -> tuple[Rows, int]:
        if self._cell_store is None:
            return super().fetch_rows(keys)
        slots, trusted_from = self._fetch_trusted(keys)
        while True:
            try:
                cells = self._cell_store.get(keys, slots)
                break
            except StorageError:
                # It is damage, unless a writer has meanwhile evicted these rows or given them other cells.
                before = slots
                slots, trusted_from = self._fetch_trusted(keys)
                if np.array_equal(slots, before):
                    raise
        schema = self._stored_schema
        return Rows(schema, np.ascontiguousarray(slots[:, : schema.row_bytes]), cells), trusted_from

    def _fetch_trusted(self, keys: np.ndarray) -> tuple[np.ndarray, int]:
        """The slot of an evicted row may be torn, so it must not be followed to any cell."""
        slots, trusted_from = self.fetch(keys)
        if trusted_from:
            slots[keys < trusted_from] = 0
        return slots, trusted_from

    def read(self, keys: np.ndarray, fields: Collection[str] | None = None) -> StepBatch:
        rows = self.stored_rows(keys)
        frame_store = self._frame_store
        if frame_store is None or (fields is not None and frame_store.fields.isdisjoint(fields)):
            return StepBatch.from_rows(rows)
        return self.unpack(rows, keys)

    def unpack(self, rows: Rows, keys: np.ndarray) -> StepBatch:
        frame_store = self._frame_store
        if frame_store is None:
            return StepBatch.from_rows(rows)
        as_stored = rows
        if rows.schema is not self._stored_schema:  # merging has made its reward float32
            stored = self._stored_schema
            references = {path: leaf for path, leaf in rows.arrays().items() if path[0] in frame_store.fields}
            as_stored = Rows.from_arrays(Rows.zeros(stored, len(rows)).arrays() | references, stored)
        try:
            return StepBatch.from_rows(rows, frame_store.read(as_stored, keys))
        except StorageError:
            if self._has_evicted(keys):  # and their frames went with them
                raise Evicted from None
            raise

    def columns(self, keys: np.ndarray, fields: Collection[str]) -> StepBatch:
        if self._frame_store is not None and not self._frame_store.fields.isdisjoint(fields):
            return super().columns(keys, fields)
        # Straight from the ring, so that the other fields of wide rows are never copied.
        schema = self._stored_schema
        if schema.cell_count and any(leaf.varies and leaf.path[0] in fields for leaf in schema.leaves):
            return super().columns(keys, fields)
        edits = self._read_span().edits
        ring = self._block.view()
        slots = keys % self.capacity
        columns = []
        for name in fields:
            for position in schema.fields[name]:
                leaf = schema.leaves[position]
                columns.append((leaf.path, to_tensor(schema.view(ring, position)[slots], leaf.dtype)))
        if edits % 2 or self._read_span().edits != edits or self._has_evicted(keys):
            return super().columns(keys, fields)
        return StepBatch.from_tensors(unflatten(columns), len(keys))

    def _has_evicted(self, keys: np.ndarray) -> bool:
        return bool(((keys >= 0) & (keys < self._read_span().first)).any())

    def keep_frames(self, span: Span) -> None:
        if self._frame_store is not None:
            self._frame_store.log.keep_up_to(span.log_end)

    def log_pieces(self, chunks: Iterable[np.ndarray], span: Span) -> Iterator[LogPiece]:
        frame_store = self._frame_store
        if frame_store is None:
            return
        for number, length in frame_store.used_segments(chunks, span.log_end).items():
            for start in range(0, length, CHUNK_BYTES):
                yield LogPiece(number, start, frame_store.log.read(number, start, min(length, start + CHUNK_BYTES)))

    def _sweep(self, span: Span, remove: bool) -> None:
        """Now and then, let go of the segments that no row refers to any more. Only a writer may `remove` them."""
        frame_store = self._frame_store
        if frame_store is None or abs(span.first - self._swept_at) <= self.capacity // _SWEEPS_A_LAP:
            return
        self._swept_at = span.first
        log = frame_store.log
        with suppress(StorageError):  # the rows are in already, and whoever reads damaged ones hears of it
            if remove:
                being_written = span.log_end // log.segment_bytes
                kept = {*frame_store.used_segments(self.slots_in_place(span), span.log_end), being_written}
                if not kept.issuperset(log.numbers_at_hand()):
                    self._prepare_to_remove_frames(span)
                    log.remove_all_but(kept)
            else:
                log.forget_removed()

    def _prepare_to_remove_frames(self, span: Span) -> None:
        pass

    def _check_open(self) -> None:
        if self._is_closed:
            raise StorageError(f"{self.name} has been closed")

    def _detach(self) -> None:
        self._is_closed = True
        if self.schema is not None:
            self._block.close()
        self._frame_store = self._cell_store = None


def successive_runs(keys: np.ndarray) -> list[slice]:
    """Where the runs of successive keys lie."""
    breaks = (np.flatnonzero(np.diff(keys) != 1) + 1).tolist()
    return list(map(slice, [0, *breaks], [*breaks, len(keys)])) if len(keys) else []


def _is_range(keys: np.ndarray) -> bool:
    """Whether these are several successive keys. The first test is the one that a random draw fails."""
    if len(keys) < 2 or keys.item(-1) - keys.item(0) != len(keys) - 1:
        return False
    return bool(keys[0] >= 0 and (np.diff(keys) == 1).all())
