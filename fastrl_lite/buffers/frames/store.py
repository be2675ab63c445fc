"""Turning rows into records that refer to frames in a log, and back.

A write has three steps. `prepare` does the slow work and needs no lock. `write` appends the new frames, under the
ring's lock. `remember` offers them for reuse, once their rows are published: while a row that refers to a frame is in
the ring, nobody removes that frame.
"""

from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np

from fastrl_lite._optional import require
from fastrl_lite.buffers.frames.distinct import find_distinct
from fastrl_lite.buffers.frames.layout import REFERENCE_BYTES, FrameLayout
from fastrl_lite.buffers.frames.log import NO_FRAME, FrameLog, LogAppender, segment_index
from fastrl_lite.buffers.span import Span
from fastrl_lite.data.kernels import kernel
from fastrl_lite.data.raw_memory import load_word
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.tree import Tree, unflatten
from fastrl_lite.data.values import to_tensor
from fastrl_lite.errors import StorageError

FRAME_MODES = ("dedupe", "compress")
_RECENT_FRAMES = 16_384  # a handle remembers between this many frames and twice as many
_NO_ROW = -1

KnownFrames = dict[int, tuple[int, int]]  # fingerprint -> its reference, and the key of a row that refers to it


class PreparedRows(NamedTuple):
    rows: Rows
    payloads: Sequence[bytes | memoryview]  # the distinct frames, as the log would hold them
    fingerprints: list[int]
    indices: np.ndarray  # [row, frame] -> which payload that is


class WrittenRows(NamedTuple):
    rows: Rows  # with references in place of frames; only the newest, if the ring cannot hold all
    log_end: int
    frames: KnownFrames


class _LeafToRead(NamedTuple):
    position: int
    leaf: Leaf
    dtype: np.dtype
    is_stack: bool


class FrameStore:
    def __init__(self, schema: Schema, mode: str, capacity: int, make_log: Callable[[int], FrameLog]) -> None:
        self._layout = FrameLayout(schema)
        self._capacity = capacity
        self._lz4: ModuleType | None = require("lz4.block", "compress") if mode == "compress" else None
        self.schema = schema
        self.stored_schema = self._layout.stored_schema
        self.fields = self._layout.fields  # those with a stack among their leaves
        self.log = make_log(_segment_bytes(self._layout, capacity, is_compressed=self._lz4 is not None))
        self._leaves_of_fields = [
            _LeafToRead(position, leaf, leaf.packed_dtype, position in self._layout.stacks)
            for position, leaf in enumerate(schema.leaves)
            if leaf.path[0] in self.fields
        ]
        self._recent: KnownFrames = {}
        self._older: KnownFrames = {}

    def prepare(self, rows: Rows) -> PreparedRows:
        """Find the distinct frames of these rows, and compress them."""
        rows = rows.repack(self.schema)
        frames, fingerprints, indices = find_distinct(rows.records, self._layout)
        if self._lz4 is not None:
            frames = [self._lz4.compress(frame, store_size=False) for frame in frames]
        return PreparedRows(rows, frames, fingerprints, indices)

    def write(self, prepared: PreparedRows, span: Span) -> WrittenRows:
        """Append the frames that the log lacks, for rows that will come after `span`."""
        rows = prepared.rows[-self._capacity :]
        indices = prepared.indices[-self._capacity :]
        end = span.end + len(prepared.rows)
        last_keys = np.full(len(prepared.payloads), _NO_ROW)  # the newest row that refers to each frame
        last_keys[indices] = np.arange(end - len(rows), end)[:, None]

        self.log.forget_cut()
        appender = LogAppender(self.log, span.log_end)
        oldest_reusable = self._oldest_reusable(span)
        references = []
        known: KnownFrames = {}
        for fingerprint, payload, last_key in zip(prepared.fingerprints, prepared.payloads, last_keys.tolist()):
            reference, user_key = self._recent.get(fingerprint) or self._older.get(fingerprint) or (0, _NO_ROW)
            if last_key != _NO_ROW:
                is_candidate = user_key >= span.first and oldest_reusable <= reference < span.log_end
                if not is_candidate or bytes(self.log.frame(reference)) != bytes(payload):
                    reference = appender.add(payload)
            references.append(reference)
            known[fingerprint] = reference, last_key
        appender.write()
        return WrittenRows(self._with_references(rows, np.array(references)[indices]), appender.end, known)

    def remember(self, written: WrittenRows) -> None:
        if len(self._recent) > _RECENT_FRAMES:
            self._recent, self._older = {}, self._recent
        self._recent.update(written.frames)

    def read(self, rows: Rows, keys: np.ndarray) -> dict[str, Tree]:
        """The fields that hold frames, for these stored rows. Where a key is negative, they are zeros."""
        frames = self.read_frames(rows.records, keys)
        columns = []
        start = 0
        for position, (path, dtype_name, shape), dtype, is_stack in self._leaves_of_fields:
            if is_stack:
                array = np.ndarray(keys.shape + shape, dtype, frames, start)
                if start % dtype.itemsize:  # torch needs it aligned
                    array = array.copy()
                start += array.nbytes
                columns.append((path, to_tensor(array, dtype_name)))
            else:
                columns.append((path, rows.schema.leaf_column(rows.records, position, rows.cells)))
        if self.schema.flat:  # the usual case, which sampling is timed by
            return {str(path[0]): column for path, column in columns}
        return unflatten(columns)

    def used_segments(self, chunks: Iterable[np.ndarray], log_end: int) -> dict[int, int]:
        """For each segment that these stored records refer to, how many of its bytes they need."""
        segment_bytes = self.log.segment_bytes
        log_starts = np.array(self.log.numbers_at_hand(), np.int64) * segment_bytes
        highest = np.full(len(log_starts), NO_FRAME)
        for records in chunks:
            words = records.view(np.int64), self._layout.reference_words
            found_all, stray = _find_highest_references(*words, log_starts, segment_bytes, highest)
            if not found_all:
                raise StorageError(f"{self.log.segment_name(stray // segment_bytes)} is missing")
        used = highest[highest != NO_FRAME].tolist()
        if used and used[-1] >= log_end:
            raise self.log.damage(used[-1])
        self.log.forget_cut()
        return {reference // segment_bytes: self.log.end_in_segment(reference) for reference in used}

    def reference_bounds(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest reference of each stored record."""
        references = records.view(np.int64)[:, self._layout.reference_words]
        return references.min(axis=1), references.max(axis=1)

    def _oldest_reusable(self, span: Span) -> int:
        """Reusing one old frame keeps its whole segment from being removed, so look back only over the newest rows."""
        bytes_a_lap = span.log_end * self._capacity // max(1, span.end)
        return span.log_end - max(self.log.segment_bytes, bytes_a_lap // 16)

    def _with_references(self, rows: Rows, references: np.ndarray) -> Rows:
        arrays = rows.arrays()
        start = 0
        for stack in self._layout.stacks.values():
            end = start + stack.shape[0]
            arrays[stack.path] = references[:, start:end], "int64"
            start = end
        return Rows.from_arrays(arrays, self.stored_schema)

    def read_frames(self, records: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """The bytes of one stack's whole column after another."""
        self.log.forget_cut()
        layout = self._layout
        if keys.ndim > 1:
            records, keys = records.reshape(-1, self.stored_schema.row_bytes), keys.reshape(-1)
        count = len(keys) * len(layout.sizes)
        references, starts, sizes = np.empty(count, np.int64), np.empty(count, np.int64), np.empty(count, np.int64)
        _list_frames(records, keys, layout.reference_words, layout.sizes, layout.depths, references, starts, sizes)
        frames = np.empty(len(keys) * layout.bytes_a_row, np.uint8)
        if self._lz4 is None:
            self.log.copy_frames(references, starts, sizes, frames)
        else:
            self._decompress(self._lz4, references, starts, sizes, frames.data)
        return frames

    def _decompress(
        self, lz4: ModuleType, references: np.ndarray, starts: np.ndarray, sizes: np.ndarray, out: memoryview
    ) -> None:
        """Each frame goes to its start in `out` at once, while it is still in the cache."""
        payloads, bounds = self.log.join_frames(references)
        places = zip(references.tolist(), starts.tolist(), sizes.tolist(), bounds, bounds[1:])
        done: dict[int, memoryview] = {}  # a frame that several refer to is decompressed once
        for reference, start, size, payload_start, payload_end in places:
            target = out[start : start + size]
            try:
                if reference == NO_FRAME:
                    target[:] = bytes(size)
                else:
                    target[:] = done.get(reference) or lz4.decompress(payloads[payload_start:payload_end], size)
            except (lz4.LZ4BlockError, ValueError):  # the second for a frame of another size
                raise self.log.damage(reference) from None
            done[reference] = target


def _segment_bytes(layout: FrameLayout, capacity: int, is_compressed: bool) -> int:
    """A full ring of ordinary rows comes to about 64 segments. References depend on this, so it is format."""
    largest_frame = int(layout.sizes.max())
    new_bytes_a_row = max(largest_frame, layout.bytes_a_row // 8)
    share = capacity * new_bytes_a_row // (512 if is_compressed else 64)
    room_for_any_frame = largest_frame + largest_frame // 128 + 64  # compression can make one larger
    return max(min(share, 1 << 30), 4096, room_for_any_frame)


@kernel
def _list_frames(
    records: np.ndarray,
    keys: np.ndarray,
    reference_words: np.ndarray,
    frame_sizes: np.ndarray,
    depths: np.ndarray,
    references: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
) -> None:
    """Fill in each frame's reference, its start in the columns that are being read, and its size.

    The list goes row by row, so that a frame of both `state` and `next_state` is still in the cache the second time.
    """
    at = 0
    for row in range(len(keys)):
        frame = 0
        column_start = 0
        for depth in depths:
            size = frame_sizes[frame]
            for level in range(depth):
                offset = row * records.shape[1] + reference_words[frame] * REFERENCE_BYTES
                references[at] = load_word(records, offset) if keys[row] >= 0 else NO_FRAME
                starts[at] = column_start + (row * depth + level) * size
                sizes[at] = size
                frame += 1
                at += 1
            column_start += len(keys) * depth * size


@kernel
def _find_highest_references(
    words: np.ndarray,
    reference_words: np.ndarray,
    log_starts: np.ndarray,
    segment_bytes: int,
    highest: np.ndarray,
) -> tuple[bool, int]:
    """Fill `highest` for the segments at `log_starts`. Returns false and the reference if one lies in none of them."""
    index = -1
    for row in range(len(words)):
        for word in reference_words:
            reference = words[row, word]
            # Successive frames mostly share a segment.
            if index < 0 or not 0 <= reference - log_starts[index] < segment_bytes:
                index = segment_index(log_starts, reference)
                if index < 0 or reference - log_starts[index] >= segment_bytes:
                    return False, reference
            if reference > highest[index]:
                highest[index] = reference
    return True, 0
