"""The ring beneath the memory, shared-memory and directory back ends.

Only the cursor says which slots hold rows. An append first retires the rows whose slots it needs, then writes, and then
publishes the new ones. So a kill at any point leaves no torn row within the span.
"""

import abc
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fastrl_lite._core.cursor import Cursor
from fastrl_lite._core.ring import Appender, Projection, Slots
from fastrl_lite._files import Result
from fastrl_lite.buffers.blocks import CHUNK_BYTES
from fastrl_lite.buffers.frames import FrameStore, PreparedRows
from fastrl_lite.buffers.ragged import RaggedLog, RaggedMemory
from fastrl_lite.buffers.rings.base import Evicted, LogPiece, Ring
from fastrl_lite.buffers.span import UPDATE_EDITS, Span
from fastrl_lite.data import StepBatch
from fastrl_lite.data.cells import STUB
from fastrl_lite.data.convert import Row
from fastrl_lite.data.merged import joint_gamma
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.errors import StorageError
from fastrl_lite.samplers.fields import leaves_to_read

PiecesFor = Callable[[Iterable[np.ndarray]], Iterable[LogPiece]]  # as `Ring.log_pieces`
_SWEEPS_A_LAP = 64  # how often the space of evicted frames is given back


class Fetched(NamedTuple):
    """What lay in some slots."""

    records: np.ndarray
    trusted_from: int  # if rows were evicted meanwhile, the lowest key whose record can be trusted; otherwise 0
    is_damaged: np.ndarray | None  # a flat mask of the rows that failed a checksum, evicted or not


class LocalRing(Ring):
    # These are set together with `schema`.
    _slots: Slots
    _layout: Schema  # `schema` with no gamma
    _stored_schema: Schema  # of the records, which hold references in place of frames
    _frame_store: FrameStore | None = None
    _cell_store: RaggedLog | RaggedMemory | None = None
    _appender: Appender | None = None  # unless rows have frames or cells, which Python must store first

    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self._is_closed = False
        self._seen_span: Span | None = None
        self._swept_at = 0  # the first key at the time of the last sweep
        self._projections: dict[frozenset[str], tuple[Schema, Projection] | None] = {}
        self._partial_frame_stores: dict[Schema, FrameStore | None] = {}
        super().__init__()

    @abc.abstractmethod
    def _create(self, schema: Schema, reserve: bool = True) -> None:
        """Make room for rows of `schema`, and `_attach` it."""

    def _attach(self, schema: Schema, slots: Slots, frame_store: FrameStore | None) -> None:
        self._slots, self._layout, self._frame_store = slots, schema, frame_store
        self._stored_schema = schema if frame_store is None else frame_store.layout.stored_schema
        self.schema = schema
        self._on_cursor_change(self.cursor.read())

    def _on_cursor_change(self, span: Span) -> None:
        """Remember the span, and give the schema the gamma of the rows that it holds."""
        self._seen_span = span
        gamma = self.cursor.gamma if span.first < span.end else None
        if self.schema is not None and self.schema.gamma != gamma:
            self._stored_schema = self.stored_schema.with_gamma(gamma)
            self.schema = self.schema.with_gamma(gamma)

    @property
    def stored_schema(self) -> Schema:
        return self._stored_schema

    def count_regroupings(self, edits: int) -> int:
        return (edits + edits % 2) % UPDATE_EDITS  # one that is under way counts, since readers see all of it

    # Writing

    def add(self, row: Row) -> None:
        with self._lock:
            if self._appender is not None and self._appender.add(row):
                return
        super().add(row)

    def append(self, rows: Rows) -> None:
        schema, frame_store = rows.schema, self._frame_store
        prepared = None if frame_store is None else frame_store.prepare(rows)  # slow, so not locked
        with self._lock:
            appender = self._appender
            if not (appender and schema.plain is self._layout and appender.add_records(rows.records, schema.gamma)):
                self.hold(lambda span: self._append(rows, prepared, span), write=True)

    def _append(self, rows: Rows, prepared: PreparedRows | None, span: Span) -> None:
        if self.schema is None:
            self._create(rows.schema.plain)
        count, gamma, log_end, written = len(rows), rows.schema.gamma, span.log_end, None
        joint_gamma([self.stored_schema.gamma, gamma], self.name)
        if self._frame_store is None:
            rows = rows.repack(self._layout)[-self.capacity :]
        else:
            written = self._frame_store.write(prepared or self._frame_store.prepare(rows), span)
            rows, log_end = written.rows, written.log_end
        records = self._store_cells(np.arange(span.end + count - len(rows), span.end + count), rows)
        self._prepare_slots(span, count)
        self._slots.append(self.cursor, records, count, log_end, gamma)
        if self._frame_store is not None and written is not None:
            self._frame_store.remember(written)
        self._free_space(self.cursor.read())

    def _store_cells(self, keys: np.ndarray, rows: Rows) -> np.ndarray:
        """Returns the records for the slots."""
        return rows.records if self._cell_store is None else self._cell_store.put(keys, rows)

    def _prepare_slots(self, span: Span, count: int) -> None:
        """Called before the slots of the next `count` keys are given up or written."""

    def _overwrite(self, keys: np.ndarray, records: np.ndarray) -> None:
        breaks = (np.flatnonzero(np.diff(keys) != 1) + 1).tolist()
        for start, stop in zip([0, *breaks], [*breaks, len(keys)]) if len(keys) else ():
            self._slots.overwrite(int(keys[start]), records[start:stop])

    def clear(self) -> None:
        def evict(span: Span) -> None:
            self._prepare_slots(span, self.capacity)
            self.cursor.write(first=span.end)
            self._free_space(self.cursor.read())

        self.hold(evict, write=True)

    def restore(self, schema: Schema, span: Span, chunks: Iterable[Rows], pieces_for: PiecesFor) -> None:
        """Fill a new ring that nobody else can see yet, with chunks of stored rows and their frames."""
        self._create(schema.plain, reserve=False)
        key = span.first
        for rows in filter(len, chunks):
            keys = np.arange(key, key + len(rows))
            self._overwrite(keys, self._store_cells(keys, rows))
            key += len(rows)
        edits = span.edits + span.edits % 2  # these rows have taken in an assignment that was under way
        self.cursor.write(*span._replace(edits=edits), gamma=schema.gamma)
        self._on_cursor_change(self.cursor.read())
        if self._frame_store is not None:
            for piece in pieces_for(self._stored_records(span)):
                self._frame_store.segments.write(piece.segment, piece.start, piece.data.data)
            self._frame_store.used_segments(self._stored_records(span))  # raises if any are missing

    def _free_space(self, span: Span) -> None:
        """Now and then, remove the frames that no row refers to any more. For a writer."""
        frame_store = self._frame_store
        if frame_store is not None and self._is_time_to_sweep(span):
            segments = frame_store.segments
            with suppress(StorageError):  # the rows are in already, and whoever reads damaged ones hears of it
                unused = segments.sizes().keys() - frame_store.used_segments(self._stored_records(span))
                # One that a failed append began stays: made again, it would not be the file that readers have mapped.
                segments.remove(number for number in unused if number < span.log_end // segments.segment_bytes)

    def _is_time_to_sweep(self, span: Span) -> bool:
        if abs(span.first - self._swept_at) <= self.capacity // _SWEEPS_A_LAP:
            return False
        self._swept_at = span.first
        return True

    # Reading

    def fetch(self, keys: np.ndarray) -> Fetched:
        records, lowest, is_damaged = self._slots.gather(keys)
        first = self.cursor.read().first
        return Fetched(records, first if lowest < first else 0, is_damaged)

    def stored_rows(self, keys: np.ndarray) -> Rows:
        if self._cell_store is None:
            records = self._gather_undisturbed(keys, None)
            if records is not None:
                return Rows(self._stored_schema, records)
        return super().stored_rows(keys)

    def read_fields(self, keys: np.ndarray, fields: Collection[str]) -> Rows:
        """Just these fields or dotted parts of fields, or whole rows if a writer has come between in this `hold`."""
        names = frozenset(fields)
        if names not in self._projections:
            self._projections[names] = self._project(names)
        if projection := self._projections[names]:
            schema, records = projection[0], self._gather_undisturbed(keys, projection[1])
            cells = self._gather_cells(keys, schema) if schema.cell_count else None
            if records is not None and (cells is not None or not schema.cell_count):
                return Rows(schema.with_gamma(self.stored_schema.gamma), records, cells)
        return self.stored_rows(keys)

    def _gather_cells(self, keys: np.ndarray, part: Schema) -> np.ndarray | None:
        """The cells of `part`, without reading the arrays that lie between a record's stubs and its references."""
        assert self._cell_store is not None
        stored, width = self.stored_schema, self._slots.row_bytes
        head, tail = stored.cell_count * STUB.itemsize, width - stored.row_bytes
        spans = [(0, 0, head), (stored.row_bytes, head, tail)]
        ends = self._gather_undisturbed(keys.reshape(-1), Projection(self._slots, head + tail, spans))
        if ends is None:
            return None
        records = np.empty((keys.size, width), np.uint8)
        records[:, :head], records[:, stored.row_bytes :] = ends[:, :head], ends[:, head:]
        try:
            cells = self._cell_store.get(keys.reshape(-1), records)
        except StorageError:  # they may have been moved or evicted
            return None
        wanted = [cells[:, stored.cell_span(stored.positions[leaf.path])] for leaf in part.leaves if leaf.varies]
        return np.concatenate(wanted, axis=1).reshape(*keys.shape, part.cell_count)

    def _gather_undisturbed(self, keys: np.ndarray, part: Projection | None) -> np.ndarray | None:
        """None if a writer came between or a row is damaged, which `fetch_rows` sorts out."""
        before = self._seen_span
        if before is None or before.edits % 2 or self._oldest is not None:
            return None
        records, lowest, is_damaged = self._slots.gather(keys, part)
        span = self.cursor.read()
        return records if is_damaged is None and span.edits == before.edits and lowest >= span.first else None

    def _project(self, names: frozenset[str]) -> tuple[Schema, Projection] | None:
        stored = self.stored_schema
        leaves = leaves_to_read(stored, names)
        if not leaves:
            return None
        schema = Schema.of(leaves)
        spans: list[tuple[int, int, int]] = []
        for position in schema.record_order:
            leaf = schema.leaves[position]
            source, target, size = stored.offsets[stored.positions[leaf.path]], schema.offsets[position], leaf.nbytes
            if spans and spans[-1][0] + spans[-1][2] == source:
                source, target, before = spans.pop()
                size += before
            spans.append((source, target, size))
        return schema, Projection(self._slots, schema.row_bytes, spans)

    def fetch_rows(self, keys: np.ndarray) -> tuple[Rows, int]:
        def with_cells(fetched: Fetched) -> tuple[Rows, int]:
            records, trusted_from, is_damaged = fetched
            if is_damaged is not None and (damaged := keys[is_damaged & (keys >= trusted_from)]).size:
                raise self._damage(int(damaged[0]))
            cells = None if self._cell_store is None else self._cell_store.get(keys, records)
            schema = self.stored_schema
            return Rows(schema, np.ascontiguousarray(records[:, : schema.row_bytes]), cells), trusted_from

        return self.with_fetched(keys, with_cells)

    def with_fetched(self, keys: np.ndarray, action: Callable[[Fetched], Result]) -> Result:
        """Call `action`, with zeros for evicted rows. It is called again if it fails because a writer came between."""
        before = None
        while True:
            fetched = self.fetch(keys)
            fetched.records[keys < fetched.trusted_from] = 0
            try:
                return action(fetched)
            except StorageError:
                if before is not None and np.array_equal(fetched.records, before):
                    raise
                before = fetched.records

    def _damage(self, key: int) -> StorageError:
        return StorageError(f"row {key} of {self.name} is damaged: it does not match its checksum")

    def scan_records(self, first: int, end: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Keys and their records as the slots hold them, less any rows that are damaged or evicted."""
        for keys in self.chunks(first, end, self._slots.slot_bytes):
            yield sound_part(keys, self.fetch(keys))

    def find_unsound(self, keys: np.ndarray) -> np.ndarray:
        """Those of these keys, still in the ring, whose record, frames or cells fail a checksum."""
        sound_keys, records = sound_part(keys, self.fetch(keys))
        is_sound = np.ones(len(sound_keys), bool)
        if self._frame_store is not None:
            is_sound &= ~self._frame_store.find_damaged(records).any(axis=1)
        if isinstance(self._cell_store, RaggedLog):
            is_sound &= ~self._cell_store.find_damaged(records)
        unsound = keys[:0] if is_sound.sum() == len(keys) else np.setdiff1d(keys, sound_keys[is_sound])
        return unsound[unsound >= self.cursor.read().first]

    def check_logs(self, span: Span) -> None:
        """Raise if a file of these rows' frames or cells is missing or too short."""

        def check(keys: np.ndarray, fetched: Fetched) -> None:
            _, records = sound_part(keys, fetched)
            if self._frame_store is not None:
                self._frame_store.used_segments([records])
            if isinstance(self._cell_store, RaggedLog):
                self._cell_store.check_present(records)

        if self._frame_store is not None or self._cell_store is not None:
            for keys in self.chunks(span.first, span.end, self._slots.slot_bytes):
                self.with_fetched(keys, functools.partial(check, keys))

    def _stored_records(self, span: Span) -> Iterator[np.ndarray]:
        return (records for _, records in self.scan_records(span.first, span.end))

    def read(self, keys: np.ndarray, fields: Collection[str] | None = None) -> StepBatch:
        frame_store = self._frame_store
        if frame_store is None or (fields is not None and frame_store.layout.fields.isdisjoint(fields)):
            return StepBatch.from_rows(self.stored_rows(keys) if fields is None else self.read_fields(keys, fields))
        return self.unpack(self.stored_rows(keys), keys)

    def unpack(self, rows: Rows, keys: np.ndarray) -> StepBatch:
        frame_store = self._frame_store
        if frame_store is None:
            return StepBatch.from_rows(rows)
        as_stored = rows
        if rows.schema.plain is not self.stored_schema.plain:  # a part of each record, or merged rows
            frame_store = self._frame_store_for(rows.schema.plain, frame_store)
            if frame_store is None:
                return StepBatch.from_rows(rows)
            stored = frame_store.layout.stored_schema
            if rows.schema.plain is not stored:
                as_stored = Rows.from_arrays(rows.arrays(omit=rows.schema.fields.keys() - stored.fields), stored)
        try:
            return StepBatch.from_rows(rows, frame_store.read(as_stored, keys))
        except StorageError:
            if ((keys >= 0) & (keys < self.cursor.read().first)).any():  # and their frames went with them
                raise Evicted from None
            raise

    def _frame_store_for(self, part: Schema, whole: FrameStore) -> FrameStore | None:
        """A reader of the same log for only the stacks that these leaves refer to, if there are any."""
        if part not in self._partial_frame_stores:
            fields = {stack.path[0] for stack in whole.layout.stacks.values() if stack.path in part.positions}
            leaves = [leaf for leaf in self._layout.leaves if leaf.path[0] in fields and leaf.path in part.positions]
            store = None
            if leaves and self.frames:
                store = FrameStore(Schema.of(leaves), self.frames, self.capacity, lambda size: whole.segments)
            self._partial_frame_stores[part] = store
        return self._partial_frame_stores[part]

    def log_pieces(self, chunks: Iterable[np.ndarray]) -> Iterator[LogPiece]:
        frame_store = self._frame_store
        if frame_store is None:
            return
        for number, length in frame_store.used_segments(chunks).items():
            for start in range(0, length, CHUNK_BYTES):
                yield LogPiece(
                    number, start, frame_store.segments.stream(number, start, min(length - start, CHUNK_BYTES))
                )

    def _check_open(self) -> None:
        if self._is_closed:
            raise StorageError(f"{self.name} has been closed")

    def _detach(self) -> None:
        self._is_closed = True
        self._frame_store = self._cell_store = self._appender = None
        self._partial_frame_stores.clear()
        vars(self).pop("_slots", None)


def sound_part(keys: np.ndarray, fetched: Fetched) -> tuple[np.ndarray, np.ndarray]:
    """The keys and the records of the rows that are neither evicted nor damaged."""
    records, trusted_from, is_damaged = fetched
    if is_damaged is None and not trusted_from:
        return keys, records
    is_sound = keys >= trusted_from if is_damaged is None else (keys >= trusted_from) & ~is_damaged
    return keys[is_sound], records[is_sound]
