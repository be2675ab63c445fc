"""Turning rows into records that refer to frames in a log, and back.

A reference is an offset into the whole log. There lie the length of a payload, as a little-endian uint32, and the
payload: the frame, compressed or not. No payload crosses from one segment into the next.

A write has three steps. `prepare` does the slow work and needs no lock. `write` appends the new frames, under the
ring's lock. `remember` offers them for reuse, once their rows are published: while a row that refers to a frame is in
the ring, nobody removes that frame.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np

from fastrl_lite._core.checksum import crc32c
from fastrl_lite._core.frames import find_distinct
from fastrl_lite._files import Bytes
from fastrl_lite._optional import require
from fastrl_lite.buffers.frames.layout import FrameLayout
from fastrl_lite.buffers.segments import Segments
from fastrl_lite.buffers.span import Span
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.data.tree import Tree, unflatten
from fastrl_lite.data.values import to_tensor
from fastrl_lite.errors import StorageError

FRAME_MODES = ("dedupe", "compress")
_RECENT_FRAMES = 16_384  # a handle remembers between this many frames and twice as many
_LENGTH_BYTES = 4
_NO_ROW = -1

KnownFrames = dict[int, tuple[int, int]]  # a payload's CRC -> its reference, and the key of a row that refers to it


class PreparedRows(NamedTuple):
    rows: Rows
    payloads: Sequence[Bytes]  # of the distinct frames
    crcs: list[int]  # of each payload
    indices: np.ndarray  # [row, frame] -> which payload that is


class WrittenRows(NamedTuple):
    rows: Rows  # with references in place of frames; only the newest, if the ring cannot hold all
    log_end: int
    frames: KnownFrames


class FrameStore:
    def __init__(self, schema: Schema, mode: str, capacity: int, make_segments: Callable[[int], Segments]) -> None:
        self.schema = schema
        self.layout = FrameLayout(schema)
        self._capacity = capacity
        self._lz4: ModuleType | None = require("lz4.block", "compress") if mode == "compress" else None
        self.segments = make_segments(self.layout.segment_bytes(capacity, is_compressed=self._lz4 is not None))
        self._leaves_to_read = [
            (at, leaf) for at, leaf in enumerate(schema.leaves) if leaf.path[0] in self.layout.fields
        ]
        self._recent: KnownFrames = {}
        self._older: KnownFrames = {}

    # Writing

    def prepare(self, rows: Rows) -> PreparedRows:
        """Find the distinct frames of these rows, and compress them."""
        rows, layout = rows.repack(self.schema), self.layout
        indices, found = find_distinct(rows.records, self.schema.row_bytes, layout.row_offsets, layout.sizes)
        starts, sizes, crcs = found.T.tolist()
        data = rows.records.reshape(-1).data
        payloads = [data[start : start + size] for start, size in zip(starts, sizes)]
        if self._lz4 is not None:
            payloads = [self._lz4.compress(frame, store_size=False) for frame in payloads]
            crcs = list(map(crc32c, payloads))
        return PreparedRows(rows, payloads, crcs, indices)

    def write(self, prepared: PreparedRows, span: Span) -> WrittenRows:
        """Append the frames that the log lacks, for rows that will come after `span`."""
        rows, indices = prepared.rows[-self._capacity :], prepared.indices[-self._capacity :]
        end = span.end + len(prepared.rows)
        last_keys = np.full(len(prepared.payloads), _NO_ROW)  # the newest row that refers to each frame
        last_keys[indices] = np.arange(end - len(rows), end)[:, None]

        appender = _LogAppender(self.segments, span.log_end)
        # Reusing one old frame keeps its whole segment from being removed, so look back only over the newest rows.
        bytes_a_lap = span.log_end * self._capacity // max(1, span.end)
        oldest_reusable = span.log_end - max(self.segments.segment_bytes, bytes_a_lap // 16)
        references = []
        known: KnownFrames = {}
        for crc, payload, last_key in zip(prepared.crcs, prepared.payloads, last_keys.tolist()):
            reference, user_key = self._recent.get(crc) or self._older.get(crc) or (0, _NO_ROW)
            if last_key != _NO_ROW:
                is_candidate = user_key >= span.first and oldest_reusable <= reference < span.log_end
                if not is_candidate or not self._holds(reference, payload):
                    reference = appender.add(payload)
            references.append(reference)
            known[crc] = reference, last_key
        appender.write()
        stored = self.with_references(rows, np.array(references)[indices], np.array(prepared.crcs)[indices])
        return WrittenRows(stored, appender.end, known)

    def remember(self, written: WrittenRows) -> None:
        if len(self._recent) > _RECENT_FRAMES:
            self._recent, self._older = {}, self._recent
        self._recent.update(written.frames)

    def with_references(self, rows: Rows, references: np.ndarray, crcs: np.ndarray) -> Rows:
        """`rows` as they are stored, given the reference and the CRC of each frame."""
        layout, arrays = self.layout, rows.arrays()
        for stack, frames, checksums in zip(layout.stacks.values(), layout.frames_of_stacks, layout.checksums(crcs).T):
            arrays[stack.path] = np.column_stack([references[:, frames], checksums]), "int64"
        return Rows.from_arrays(arrays, layout.stored_schema, rows.schema.gamma)

    def _holds(self, reference: int, payload: Bytes) -> bool:
        entry = len(payload).to_bytes(_LENGTH_BYTES, "little") + payload
        return self.segments.read_bytes(*divmod(reference, self.segments.segment_bytes), len(entry)) == entry

    # Reading

    def read(self, rows: Rows, keys: np.ndarray) -> dict[str, Tree]:
        """The fields that hold frames, for these stored rows. Where a key is negative, they are zeros."""
        frames = self._read_frames(rows.records.reshape(-1, rows.schema.row_bytes), keys.reshape(-1))
        columns = []
        start = 0
        for position, leaf in self._leaves_to_read:
            if position in self.layout.stacks:
                array = np.ndarray(keys.shape + leaf.shape, leaf.packed_dtype, frames, start)
                is_aligned, start = not start % array.itemsize, start + array.nbytes
                columns.append((leaf.path, to_tensor(array if is_aligned else array.copy(), leaf.dtype)))
            else:
                columns.append((leaf.path, rows.schema.leaf_column(rows.records, position, rows.cells)))
        return unflatten(columns)

    def references(self, records: np.ndarray) -> np.ndarray:
        """`int64[rows, frames]`."""
        return records.view(np.int64).take(self.layout.reference_words, axis=1)

    def crcs(self, references: np.ndarray) -> np.ndarray:
        """The CRC of each payload, or a negative number if it cannot be read."""
        distinct, indices = np.unique(references, return_inverse=True)
        numbers, offsets, sizes = self._locate(distinct)
        return np.where(sizes, self.segments.read(numbers, offsets, sizes), -1)[indices].reshape(references.shape)

    def find_damaged(self, records: np.ndarray, crcs: np.ndarray | None = None) -> np.ndarray:
        """`bool[rows, stacks]`: those whose frames are missing, or fail their checksum."""
        crcs = self.crcs(self.references(records)) if crcs is None else crcs
        return self.layout.checksums(crcs) != records.view(np.int64).take(self.layout.checksum_words, axis=1)

    def used_segments(self, chunks: Iterable[np.ndarray]) -> dict[int, int]:
        """For each segment that these stored records refer to, how many of its bytes they need. All must be there."""
        highest: dict[int, int] = {}
        for records in chunks:
            references = np.sort(self.references(records), axis=None)
            numbers = references // self.segments.segment_bytes
            for reference in references[np.diff(numbers, append=-1) != 0].tolist():
                number = reference // self.segments.segment_bytes
                highest[number] = max(reference, highest.get(number, reference))
        numbers, offsets, sizes = self._locate(np.array(sorted(highest.values()), np.int64))
        used, available = dict(zip(numbers.tolist(), (offsets + sizes).tolist())), self.segments.sizes()
        for (number, end), size in zip(used.items(), sizes):
            if not size or available.get(number, 0) < end:
                raise self.segments.damage(number)
        return used

    def _locate(self, references: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The segment, the offset and the size of each payload. The size is 0 if its length is damaged."""
        numbers, offsets = np.divmod(references, self.segments.segment_bytes)
        lengths = np.zeros(len(references), "<u4")
        starts = np.arange(0, lengths.nbytes, _LENGTH_BYTES)
        self.segments.read(numbers, offsets, np.full(len(lengths), _LENGTH_BYTES), lengths.view(np.uint8), starts)
        sizes = lengths.astype(np.int64)
        sizes[sizes > self.layout.largest_payload] = 0
        return numbers, offsets + _LENGTH_BYTES, sizes

    def _read_frames(self, records: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """The bytes of one stack's whole column after another. They are read row by row, since stacks share frames."""
        layout = self.layout
        starts, sizes = layout.places_in_columns(len(keys))
        is_padded = len(keys) > 0 and keys[keys.argmin()] < 0
        frames = (np.zeros if is_padded else np.empty)(len(keys) * layout.bytes_a_row, np.uint8)
        if is_padded:
            records, starts, sizes, keys = (array[keys >= 0] for array in (records, starts, sizes, keys))
        references = self.references(records).reshape(-1)
        if self._lz4 is None:
            numbers, offsets = np.divmod(references + _LENGTH_BYTES, self.segments.segment_bytes)
            self._check(records, keys, self.segments.read(numbers, offsets, sizes, frames, starts))
            return frames
        payloads: list[bytes] = []
        self._check(records, keys, self.segments.read(*self._locate(references), payloads))
        places = zip(references.tolist(), payloads, starts.ravel().tolist(), sizes.ravel().tolist())
        self._decompress(self._lz4, places, frames.data)
        return frames

    def _check(self, records: np.ndarray, keys: np.ndarray, crcs: np.ndarray) -> None:
        is_damaged = self.find_damaged(records, crcs.reshape(len(keys), len(self.layout.sizes)))
        if np.count_nonzero(is_damaged):
            row, stack = np.argwhere(is_damaged)[0]
            references = self.references(records)[row, self.layout.frames_of_stacks[stack]]
            names = " or ".join(map(self.segments.name, np.unique(references // self.segments.segment_bytes).tolist()))
            raise StorageError(f"the frames of row {keys[row]} are damaged, missing or cut short in {names}")

    def _decompress(self, lz4: ModuleType, places: Iterable[tuple[int, bytes, int, int]], out: memoryview) -> None:
        """Each frame goes to its start in `out` at once, while it is still in the cache."""
        done: dict[int, memoryview] = {}  # a frame that several refer to is decompressed once
        for reference, payload, start, size in places:
            target = out[start : start + size]
            try:
                target[:] = done.get(reference) or lz4.decompress(payload, size)
            except (lz4.LZ4BlockError, ValueError):  # the second for a frame of another size
                raise self.segments.damage(reference // self.segments.segment_bytes) from None
            done[reference] = target


class _LogAppender:
    """Gathers payloads for the end of a log, and writes them with one call for each segment."""

    def __init__(self, segments: Segments, end: int) -> None:
        self.end = self._old_end = end
        self._segments = segments
        self._parts: dict[int, list[Bytes]] = defaultdict(list)  # by segment

    def add(self, payload: Bytes) -> int:
        """Returns its reference."""
        segment_bytes = self._segments.segment_bytes
        room = segment_bytes - self.end % segment_bytes
        needed = _LENGTH_BYTES + len(payload)
        reference = self.end if needed <= room else self.end + room
        self._parts[reference // segment_bytes] += [len(payload).to_bytes(_LENGTH_BYTES, "little"), payload]
        self.end = reference + needed
        return reference

    def write(self) -> None:
        for number, parts in self._parts.items():
            start = max(0, self._old_end - number * self._segments.segment_bytes)
            self._segments.write(number, start, b"".join(parts))
