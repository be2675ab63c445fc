"""Finding the rows whose cells did not reach the disk before a power cut. See `rings/power_cut.py`."""

from collections.abc import Iterable

import numpy as np

from fastrl_lite.buffers.ragged.log import OFFSET_MASK, SEGMENT_SHIFT, CellLog
from fastrl_lite.data.cells import stubs_of
from fastrl_lite.data.schema import Schema

Chunks = Iterable[tuple[np.ndarray, np.ndarray]]  # keys, and their slots


def missing_cells(log: CellLog, chunks: Chunks) -> dict[int, int]:
    """For each row with a cell that lies beyond its file, or in none: its key, and the reference of the first such."""
    file_sizes = {0: 0, **log.files.sizes()}
    numbers, sizes = np.array(list(file_sizes)), np.array(list(file_sizes.values()))
    missing: dict[int, int] = {}
    for keys, slots in chunks:
        references = log.references(slots)
        segments = np.searchsorted(numbers, references >> SEGMENT_SHIFT).clip(max=len(numbers) - 1)
        ends = (references & OFFSET_MASK) + log.sizes(slots)
        has_no_file = numbers[segments] != references >> SEGMENT_SHIFT
        missing |= _first_in_each_row(keys, references, has_no_file | (ends > sizes[segments]))
    return missing


def garbled_cells(log: CellLog, schema: Schema, chunks: Chunks) -> dict[int, int]:
    """The same for cells that are there, but do not match their checksums. It reads them all."""
    garbled: dict[int, int] = {}
    for keys, slots in chunks:
        is_garbled = stubs_of(log.get(keys, slots)) != schema.stubs(slots)
        garbled |= _first_in_each_row(keys, log.references(slots), is_garbled)
    return garbled


def _first_in_each_row(keys: np.ndarray, references: np.ndarray, is_bad: np.ndarray) -> dict[int, int]:
    rows = np.flatnonzero(is_bad.any(axis=1))
    return dict(zip(keys[rows].tolist(), references[rows, is_bad[rows].argmax(axis=1)].tolist()))
