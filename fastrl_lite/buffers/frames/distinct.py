"""Finding the distinct frames among some rows. A fingerprint only finds candidates; their bytes decide."""

from typing import NamedTuple

import numpy as np

from fastrl_lite.buffers.frames.layout import FrameLayout
from fastrl_lite.data.kernels import kernel, shared_with_kernels
from fastrl_lite.data.raw_memory import load_word

_ODD_MULTIPLIER = 0x2545F4914F6CDD1D
_WORD_BYTES = 8
_ROUND_BYTES = 4 * _WORD_BYTES


class DistinctFrames(NamedTuple):
    frames: list[memoryview]  # in place
    fingerprints: list[int]
    indices: np.ndarray  # [row, frame] -> which of `frames` that is


def find_distinct(records: np.ndarray, layout: FrameLayout) -> DistinctFrames:
    indices = np.empty((len(records), len(layout.sizes)), np.int64)
    found = np.empty((3, indices.size), np.int64)
    table = np.full(2 << indices.size.bit_length(), -1)  # a hash table of indices into `found`, probed linearly
    data = records.reshape(-1)
    count = _find_distinct(data, records.shape[1], layout.row_offsets, layout.sizes, table, indices, found)
    starts, sizes, fingerprints = found[:, :count].tolist()
    in_place = data.data
    frames = [in_place[start : start + size] for start, size in zip(starts, sizes)]
    return DistinctFrames(frames, fingerprints, indices)


@kernel
def _find_distinct(
    data: np.ndarray,
    row_bytes: int,
    row_offsets: np.ndarray,
    frame_sizes: np.ndarray,
    table: np.ndarray,
    indices: np.ndarray,
    found: np.ndarray,
) -> int:
    """Fill `indices`, and `found` with the start, size and fingerprint of each distinct frame. Returns their count."""
    starts, sizes, fingerprints = found[0], found[1], found[2]
    slot_mask = len(table) - 1
    count = 0
    for row in range(len(indices)):
        for frame in range(len(frame_sizes)):
            start = row * row_bytes + row_offsets[frame]
            size = frame_sizes[frame]
            fingerprint = _fingerprint(data, start, size)
            slot = fingerprint & slot_mask
            while table[slot] >= 0:
                seen = table[slot]
                is_candidate = fingerprints[seen] == fingerprint and sizes[seen] == size
                if is_candidate and _equal(data, starts[seen], start, size):
                    break
                slot = (slot + 1) & slot_mask
            if table[slot] < 0:
                table[slot] = count
                starts[count], sizes[count], fingerprints[count] = start, size, fingerprint
                count += 1
            indices[row, frame] = table[slot]
    return count


@shared_with_kernels
def _mix(state: int, value: int) -> int:
    return (state ^ (state >> 29) ^ value) * _ODD_MULTIPLIER


@shared_with_kernels
def _fingerprint(data: np.ndarray, start: int, size: int) -> int:
    rounds = size // _ROUND_BYTES
    a = b = c = d = size  # four lanes, so that the multiplications overlap
    for turn in range(rounds):
        at = start + turn * _ROUND_BYTES
        a = _mix(a, load_word(data, at))
        b = _mix(b, load_word(data, at + _WORD_BYTES))
        c = _mix(c, load_word(data, at + 2 * _WORD_BYTES))
        d = _mix(d, load_word(data, at + 3 * _WORD_BYTES))
    for at in range(start + rounds * _ROUND_BYTES, start + size):
        a = _mix(a, data[at])
    for lane in (b, c, d, size):
        a = _mix(a, size) + lane
    return a ^ (a >> 32)


@shared_with_kernels
def _equal(data: np.ndarray, one: int, other: int, size: int) -> bool:
    """Of the frames at two starts. It never stops early, so that the loop is vectorized."""
    words = size // _WORD_BYTES
    difference = 0
    for word in range(words):
        difference |= load_word(data, one + word * _WORD_BYTES) ^ load_word(data, other + word * _WORD_BYTES)
    for at in range(words * _WORD_BYTES, size):
        difference |= data[one + at] ^ data[other + at]
    return difference == 0
