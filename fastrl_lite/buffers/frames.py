"""Storing each frame of a stacked observation once.

Frames are matched by their bytes and never by their place in an episode, so rows come back exact whatever was written.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastrl_lite._optional import require
from fastrl_lite.buffers.frame_log import LENGTH_BYTES, FrameLog
from fastrl_lite.buffers.ring import Span
from fastrl_lite.data.kernels import address, copy_bytes, kernel, load_word, prefetch
from fastrl_lite.data.packing import pack_arrays, packed_arrays
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.tree import unflatten
from fastrl_lite.data.values import NUMPY_DTYPES, to_tensor
from fastrl_lite.errors import StorageError

FRAME_MODES = ("dedupe", "compress")
_SMALLEST_FRAME = 64  # bytes; a smaller one saves little beside its reference
_RECENT = 16_384  # a handle remembers between this many frames and twice as many


def _framed(schema: Schema) -> list[int]:
    """The positions of the leaves that are stored as frames."""
    sizes = {
        at: leaf.nbytes // leaf.shape[0]
        for at, leaf in enumerate(schema.leaves)
        if leaf.path[0] in ("state", "next_state") and leaf.shape and leaf.nbytes
    }
    if not sizes:
        raise ValueError("frames needs rows whose 'state' is a stack, with the frames on its first axis")
    return [at for at, size in sizes.items() if size >= min(_SMALLEST_FRAME, max(sizes.values()))]


def stored_schema(schema: Schema) -> Schema:
    framed = _framed(schema)
    return Schema.of(
        Leaf(leaf.path, "int64", leaf.shape[:1]) if at in framed else leaf for at, leaf in enumerate(schema.leaves)
    )


class Prepared(NamedTuple):
    rows: np.ndarray
    which: np.ndarray  # [row, frame] -> an index into the next two
    fingerprints: list[int]
    payloads: list[Any]


class Frames:
    """Turns rows into records that refer to frames in a log, and back."""

    def __init__(self, schema: Schema, mode: str, capacity: int, make_log: Callable[[int], FrameLog]) -> None:
        self.schema, self.stored, self._capacity = schema, stored_schema(schema), capacity
        self._lz4: Any = require("lz4.block", "compress") if mode == "compress" else None
        self._leaves = {at: schema.leaves[at] for at in _framed(schema)}
        self.fields = {leaf.path[0] for leaf in self._leaves.values()}
        stacks = [
            (schema.offsets[at], leaf.shape[0], leaf.nbytes // leaf.shape[0]) for at, leaf in self._leaves.items()
        ]
        self._places = np.array([(start + k * size, size) for start, depth, size in stacks for k in range(depth)])
        depths = [(self.stored.offsets[at] // 8, leaf.shape[0]) for at, leaf in self._leaves.items()]
        self._words = np.array([word + k for word, depth in depths for k in range(depth)])  # where references lie
        self._stacks, self._stack_bytes = np.array(stacks)[:, 1:].copy(), int(self._places[:, 1].sum())
        self._in_fields = [(at, leaf) for at, leaf in enumerate(schema.leaves) if leaf.path[0] in self.fields]
        # A full ring of ordinary rows comes to about 64 segments. References depend on this, so it is format.
        largest = int(self._places[:, 1].max())
        new_bytes_a_row = max(largest, self._stack_bytes // 8)
        size = min(1 << 30, capacity * new_bytes_a_row // (512 if self._lz4 else 64))
        self.log = make_log(max(size, 4096, largest + largest // 128 + 64))
        self._recent: dict[int, tuple[int, int]] = {}  # fingerprint -> (reference, a key that refers to it)
        self._older: dict[int, tuple[int, int]] = {}

    def prepare(self, rows: np.ndarray) -> Prepared:
        """Find the distinct frames of these rows, and compress them."""
        which = np.empty((len(rows), len(self._places)), np.int64)
        starts, sizes, fingerprints = _distinct(rows, self._places, which)
        flat = rows.reshape(-1).data
        payloads: list[Any] = [flat[start : start + size] for start, size in zip(starts.tolist(), sizes.tolist())]
        if self._lz4:
            payloads = [self._lz4.compress(frame, store_size=False) for frame in payloads]
        return Prepared(rows, which, fingerprints.tolist(), payloads)

    def store(self, prepared: Prepared, span: Span) -> tuple[np.ndarray, int, Callable[[], None]]:
        """Write the frames that are new. Returns the records, the log's new end, and a call for once they are in."""
        rows, which = prepared.rows[-self._capacity :], prepared.which[-self._capacity :]
        last_key = np.full(len(prepared.payloads), -1)
        last_key[which] = np.arange(span.end + len(prepared.rows) - len(rows), span.end + len(prepared.rows))[:, None]
        log, end, references = self.log, span.log_end, []
        # Reusing one old frame keeps its whole segment from being removed, so look back only over the newest rows.
        reach = max(log.size, span.log_end * self._capacity // max(1, span.end) // 16)
        pieces: dict[int, list[Any]] = defaultdict(list)
        for fingerprint, payload, key in zip(prepared.fingerprints, prepared.payloads, last_key.tolist()):
            reference, user = self._recent.get(fingerprint) or self._older.get(fingerprint) or (0, -1)
            # While a row that refers to a frame is in the ring, nobody removes the frame.
            usable = user >= span.first and reference >= span.log_end - reach
            if key >= 0 and not (usable and bytes(log.frame(reference)) == bytes(payload)):
                if end % log.size + LENGTH_BYTES + len(payload) > log.size:
                    end += log.size - end % log.size
                pieces[end // log.size] += [len(payload).to_bytes(LENGTH_BYTES, "little"), payload]
                reference, end = end, end + LENGTH_BYTES + len(payload)
            references.append(reference)
        for number, parts in pieces.items():
            log.write(number, max(0, span.log_end - number * log.size), b"".join(parts))
        arrays, by_frame, column = packed_arrays(self.schema, rows), np.array(references)[which], 0
        for leaf in self._leaves.values():
            arrays[leaf.path] = by_frame[:, column : (column := column + leaf.shape[0])], "int64"

        def remember() -> None:
            if len(self._recent) > _RECENT:
                self._recent, self._older = {}, self._recent
            self._recent.update(zip(prepared.fingerprints, zip(references, last_key.tolist())))

        return pack_arrays(arrays, self.stored)[1], end, remember

    def restore(self, records: np.ndarray, keys: np.ndarray) -> dict[str, Any]:
        """The columns that hold frames. Where a key is negative, they are zeros."""
        references = np.full(keys.size * len(self._words), -1)
        _read_references(records.reshape(-1, self.stored.row_bytes), keys.reshape(-1), self._words, references)
        addresses, lengths = self.log.locate(references)
        if self._lz4:
            frames: Any = self._decompress(references, addresses, lengths)
        else:
            frames = np.empty(keys.size * self._stack_bytes, np.uint8)
            if (wrong := _copy_frames(addresses, lengths, self._stacks, frames)) >= 0:
                raise self._damage(references[wrong])
        columns, start = [], 0
        for at, leaf in self._in_fields:
            if at in self._leaves:  # `frames` holds one whole column after another
                array = np.ndarray(keys.shape + leaf.shape, NUMPY_DTYPES[leaf.dtype], frames, start)
                array = array if array.flags.aligned else array.copy()
                start += array.nbytes
            else:
                array = self.stored.view(records, at).copy()
            columns.append((leaf.path, to_tensor(array, leaf.dtype)))
        return {str(path[0]): column for path, column in columns} if self.schema.flat else unflatten(columns)

    def _decompress(self, references: np.ndarray, addresses: np.ndarray, lengths: np.ndarray) -> bytearray:
        """The frames, laid out as by `_copy_frames`. One that several refer to is decompressed once."""
        sizes = self._places[:, 1].tolist() * (len(references) // len(self._places))
        payloads, ends = _joined(addresses, lengths).tobytes(), [0, *lengths.cumsum().tolist()]
        wanted = list(zip(references.tolist(), sizes))
        frames, decompress = {}, self._lz4.decompress
        for (reference, size), (start, end) in dict(zip(wanted, itertools.pairwise(ends))).items():
            try:
                frame = frames[reference, size] = (
                    decompress(payloads[start:end], size) if reference != -1 else bytes(size)
                )
            except self._lz4.LZ4BlockError:
                raise self._damage(reference) from None
            if len(frame) != size:
                raise self._damage(reference)
        by_leaf = np.split(np.arange(len(wanted)).reshape(-1, len(self._words)), self._stacks[:-1, 0].cumsum(), axis=1)
        return bytearray().join([frames[wanted[at]] for order in by_leaf for at in order.reshape(-1).tolist()])

    def _damage(self, reference: int) -> StorageError:
        return StorageError(f"{self.log.place(reference // self.log.size)} is damaged")

    def used_segments(self, ring: np.ndarray, span: Span) -> dict[int, int]:
        """For each segment that the rows in `span` refer to, how many of its bytes they need."""
        numbers, size = np.array(self.log.numbers(), np.int64), self.log.size
        highest = np.full(len(numbers), -1)
        found, stray = _highest_references(
            ring.view(np.int64), self._words, span.first, span.end, numbers * size, size, highest
        )
        if not found:
            raise StorageError(f"{self.log.place(stray // size)} is missing")
        used = [reference for reference in highest.tolist() if reference >= 0]
        return {last // size: last % size + LENGTH_BYTES + len(self.log.frame(last)) for last in used}


@kernel
def _read_references(records: np.ndarray, keys: np.ndarray, words: np.ndarray, out: np.ndarray) -> None:
    """The references of each record in turn, but for those whose key is negative."""
    values = records.view(np.int64)
    for row in range(len(keys)):
        for frame in range(len(words) if keys[row] >= 0 else 0):
            out[row * len(words) + frame] = values[row, words[frame]]


@kernel
def _joined(addresses: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The bytes at these addresses, one after another."""
    joined, start = np.empty(lengths.sum(), np.uint8), 0
    for at in range(len(addresses)):
        copy_bytes(address(joined) + start, addresses[at], lengths[at])
        start += lengths[at]
    return joined


@kernel
def _copy_frames(addresses: np.ndarray, lengths: np.ndarray, stacks: np.ndarray, out: np.ndarray) -> int:
    """Fill a column for each (depth, frame size) of `stacks`. Returns the position of a wrong length, or -1."""
    rows, at = len(addresses) // stacks[:, 0].sum(), 0
    for row in range(rows):  # row by row, so that a frame of both state and next_state is still in the cache
        column = 0
        for leaf in range(len(stacks)):
            depth, size = stacks[leaf, 0], stacks[leaf, 1]
            for start in range(column + row * depth * size, column + (row + 1) * depth * size, size):
                for offset in range(0, size, 512):  # the hardware's own prefetching stops at each page
                    prefetch(addresses[min(at + 1, len(addresses) - 1)] + offset)
                if not addresses[at]:
                    out[start : start + size] = 0
                elif lengths[at] != size:
                    return at
                else:
                    copy_bytes(address(out) + start, addresses[at], size)
                at += 1
            column += rows * depth * size
    return -1


@kernel
def _highest_references(
    ring: np.ndarray, words: np.ndarray, first: int, end: int, starts: np.ndarray, size: int, highest: np.ndarray
) -> tuple[bool, int]:
    """Fill `highest` for the segments at `starts`. Returns false and the reference if one lies in none of them."""
    at = -1
    for key in range(first, end):
        slot = key % len(ring)
        for word in words:
            reference = ring[slot, word]
            if at < 0 or not 0 <= reference - starts[at] < size:
                at = int(np.searchsorted(starts, reference, side="right")) - 1
                if at < 0 or reference - starts[at] >= size:
                    return False, reference
            highest[at] = max(highest[at], reference)
    return True, 0


@kernel
def _fingerprint(flat: np.ndarray, start: int, size: int) -> int:
    """A quick hash. It only finds candidates; their bytes decide."""
    base, odd = address(flat) + start, 0x2545F4914F6CDD1D
    a = b = c = d = size
    for at in range(base, base + size - 31, 32):  # four lanes, so that the multiplications overlap
        a, b = (a ^ a >> 29 ^ load_word(at)) * odd, (b ^ b >> 29 ^ load_word(at + 8)) * odd
        c, d = (c ^ c >> 29 ^ load_word(at + 16)) * odd, (d ^ d >> 29 ^ load_word(at + 24)) * odd
    for at in range(start + size // 32 * 32, start + size):
        a = (a ^ a >> 29 ^ flat[at]) * odd
    for lane in (b, c, d, 0):
        a = (a ^ a >> 29) * odd + lane
    return a ^ a >> 32


@kernel
def _same(flat: np.ndarray, one: int, other: int, size: int) -> bool:
    base, difference = address(flat), 0
    for word in range(size // 8):
        difference |= load_word(base + one + 8 * word) ^ load_word(base + other + 8 * word)
    for at in range(size // 8 * 8, size):
        difference |= flat[one + at] ^ flat[other + at]
    return difference == 0


@kernel
def _distinct(rows: np.ndarray, places: np.ndarray, which: np.ndarray) -> np.ndarray:
    """The starts, sizes and fingerprints of the distinct frames. `which` gets each frame's index among them."""
    flat, total, slots, count = rows.reshape(-1), len(rows) * len(places), 2, 0
    while slots < 2 * total:
        slots *= 2
    table, found = np.full(slots, -1), np.empty((3, total), np.int64)
    starts, sizes, fingerprints = found
    for row in range(len(rows)):
        for frame in range(len(places)):
            start, size = row * rows.shape[1] + places[frame, 0], places[frame, 1]
            fingerprint = _fingerprint(flat, start, size)
            slot = fingerprint & (slots - 1)
            while table[slot] >= 0:
                seen = table[slot]
                if fingerprints[seen] == fingerprint and sizes[seen] == size and _same(flat, starts[seen], start, size):
                    break
                slot = (slot + 1) & (slots - 1)
            if table[slot] < 0:
                table[slot], starts[count], sizes[count], fingerprints[count] = count, start, size, fingerprint
                count += 1
            which[row, frame] = table[slot]
    return found[:, :count]
