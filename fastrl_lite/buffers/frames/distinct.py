"""Finding the distinct frames among some rows. A fingerprint only finds candidates; their bytes decide."""

from typing import NamedTuple

import numpy as np

from fastrl_lite.buffers.frames.layout import FrameLayout
from fastrl_lite.data.kernels import kernel

_ODD_MULTIPLIER = 0x2545F4914F6CDD1D
_WORD_BYTES = 8
_LANES = 4


class DistinctFrames(NamedTuple):
    frames: list[memoryview]  # in place
    fingerprints: list[int]
    indices: np.ndarray  # [row, frame] -> which of `frames` that is


def find_distinct(records: np.ndarray, layout: FrameLayout) -> DistinctFrames:
    indices = np.empty((len(records), len(layout.sizes)), np.int64)
    found = np.empty((3, indices.size), np.int64)
    count = _find_distinct(records, layout.row_offsets, layout.sizes, indices, found)
    starts, sizes, fingerprints = found[:, :count].tolist()
    data = records.reshape(-1).data
    frames = [data[start : start + size] for start, size in zip(starts, sizes)]
    return DistinctFrames(frames, fingerprints, indices)


@kernel
def _find_distinct(
    records: np.ndarray, row_offsets: np.ndarray, frame_sizes: np.ndarray, indices: np.ndarray, found: np.ndarray
) -> int:
    """Fill `indices`, and `found` with the start, size and fingerprint of each distinct frame. Returns their count."""
    data = records.reshape(-1)
    starts, sizes, fingerprints = found[0], found[1], found[2]
    table_size = 2
    while table_size < 2 * indices.size:
        table_size *= 2
    table = np.full(table_size, -1)  # a hash table of indices into `found`, probed linearly
    count = 0
    for row in range(len(records)):
        for frame in range(len(frame_sizes)):
            start = row * records.shape[1] + row_offsets[frame]
            size = frame_sizes[frame]
            fingerprint = _fingerprint(data[start : start + size])
            slot = fingerprint & (table_size - 1)
            while table[slot] >= 0:
                seen = table[slot]
                is_candidate = fingerprints[seen] == fingerprint and sizes[seen] == size
                if is_candidate and _equal(data[starts[seen] : starts[seen] + size], data[start : start + size]):
                    break
                slot = (slot + 1) & (table_size - 1)
            if table[slot] < 0:
                table[slot] = count
                starts[count], sizes[count], fingerprints[count] = start, size, fingerprint
                count += 1
            indices[row, frame] = table[slot]
    return count


@kernel
def _words(frame: np.ndarray) -> np.ndarray:
    """A frame as int64, less the bytes that are left over."""
    return frame[: len(frame) // _WORD_BYTES * _WORD_BYTES].view(np.int64)


@kernel
def _mix(state: int, value: int) -> int:
    return (state ^ (state >> 29) ^ value) * _ODD_MULTIPLIER


@kernel
def _fingerprint(frame: np.ndarray) -> int:
    words = _words(frame)
    rounds = len(words) // _LANES
    a = b = c = d = len(frame)  # four lanes, so that the multiplications overlap
    for turn in range(rounds):
        a = _mix(a, words[_LANES * turn])
        b = _mix(b, words[_LANES * turn + 1])
        c = _mix(c, words[_LANES * turn + 2])
        d = _mix(d, words[_LANES * turn + 3])
    for at in range(rounds * _LANES * _WORD_BYTES, len(frame)):
        a = _mix(a, np.int64(frame[at]))
    for lane in (b, c, d, 0):
        a = _mix(a, 0) + lane
    return a ^ (a >> 32)


@kernel
def _equal(one: np.ndarray, other: np.ndarray) -> bool:
    """Of two frames of one size. It never stops early, so that the loop is vectorized."""
    one_words, other_words = _words(one), _words(other)
    difference = 0
    for at in range(len(one_words)):
        difference |= one_words[at] ^ other_words[at]
    for at in range(len(one_words) * _WORD_BYTES, len(one)):
        difference |= one[at] ^ other[at]
    return difference == 0
