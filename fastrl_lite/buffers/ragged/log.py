"""The cells of a ring: in memory, or in a directory's log of files that only grow and go once no row refers to them.

In a directory, a record is followed by an int64 reference for each cell, and then by the cells' joint checksum. A
reference has the number of a segment in its upper half, and an offset into that file in its lower. An empty cell has
the reference 0, and segments count from 1.

Cells are written before the rows that refer to them, and are never overwritten. So whatever a kill leaves at the end
of a segment is only dead bytes, and a reader finds a value whole or finds its file gone.
"""

import itertools
import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from fastrl_lite._core.checksum import crc32c
from fastrl_lite._files import File
from fastrl_lite.buffers.segments import SegmentFiles, checksum_weights
from fastrl_lite.data.cells import cell_array, sizes_in
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.errors import StorageError

SEGMENT_SHIFT = 32
OFFSET_MASK = (1 << SEGMENT_SHIFT) - 1
SEGMENTS = 32  # about so many hold the cells of a full ring
_FEWEST_SEGMENTS = 4
SMALLEST_SEGMENT, LARGEST_SEGMENT = 4096, 1 << 30


def bytes_with_references(schema: Schema) -> int:
    """The size of a record in a directory."""
    return schema.row_bytes + (8 * (schema.cell_count + 1) if schema.cell_count else 0)


class RaggedMemory:
    """The very `bytes` that came in, by their row's key. So a draw copies none, and evicted ones are freed at once."""

    def __init__(self, cell_count: int) -> None:
        self._padding = (b"",) * cell_count
        self._by_key: dict[int, tuple[bytes, ...]] = {}
        self._first: int | None = None  # no lower key is held

    def put(self, keys: np.ndarray, rows: Rows) -> np.ndarray:
        assert rows.cells is not None
        if self._first is None:
            self._first = int(keys[0])
        self._by_key.update(zip(keys.tolist(), map(tuple, rows.cells.tolist())))
        return rows.records

    def get(self, keys: np.ndarray, records: np.ndarray) -> np.ndarray:
        rows = map(self._by_key.get, keys.tolist(), itertools.repeat(self._padding))
        shape = len(keys), len(self._padding)
        return np.fromiter(itertools.chain.from_iterable(rows), object, shape[0] * shape[1]).reshape(shape)

    def release_before(self, first: int) -> None:
        if self._first is not None:
            for key in range(self._first, first):
                self._by_key.pop(key, None)
            self._first = max(self._first, first)


class RaggedLog:
    """`records` are those of a directory, with their references. Only the holder of the writers' lock may write."""

    def __init__(self, prefix: Path, schema: Schema, capacity: int) -> None:
        self.segments = SegmentFiles(prefix)
        # As last counted, and those that this handle has written since. Were it to start at 0, every new handle would
        # take the newest segment to be full, and begin another.
        self.live_bytes = sum(self.segments.file_sizes().values())
        self.bytes_written = 0  # by this handle
        self._schema = schema
        self._capacity = capacity
        self._filled = 1.0  # the share of the ring that had been written, at this handle's last append
        self._newest = 0  # the segment that this handle last wrote to
        self._last_written: list[int] = []  # the segments of its last append

    @property
    def segment_bytes(self) -> int:
        """The size at which this handle takes a segment to be full. Every flush syncs each, so they should be few."""
        count = max(_FEWEST_SEGMENTS, int(SEGMENTS * self._filled))
        return min(max(SMALLEST_SEGMENT, self.live_bytes // count), LARGEST_SEGMENT)

    def references(self, records: np.ndarray) -> np.ndarray:
        """`int64[rows, cells]`, in place."""
        return records[:, self._schema.row_bytes :].view(np.int64)[:, :-1]

    def sizes(self, records: np.ndarray) -> np.ndarray:
        return sizes_in(self._schema.stubs(records))

    # Writing

    def put(self, keys: np.ndarray, rows: Rows) -> np.ndarray:
        """Store the cells of new rows, and return their records."""
        assert rows.cells is not None
        self._filled = min(1, int(keys[-1] + 1) / self._capacity)
        return self.with_references(rows, self.append(rows.cells.ravel().tolist()).reshape(rows.cells.shape))

    @staticmethod
    def with_references(rows: Rows, references: np.ndarray) -> np.ndarray:
        assert rows.cells is not None
        crcs = np.fromiter(map(crc32c, rows.cells.flat), np.int64, rows.cells.size).reshape(rows.cells.shape)
        words = np.concatenate([references, (crcs @ checksum_weights(rows.schema.cell_count))[:, None]], axis=1)
        return np.concatenate([rows.records, words.view(np.uint8)], axis=1)

    def append(self, cells: list[bytes]) -> np.ndarray:
        """Returns their references."""
        sizes = np.fromiter(map(len, cells), np.int64, len(cells))
        starts = sizes.cumsum() - sizes
        total = int(sizes.sum())
        self.live_bytes += total
        references = np.zeros(len(cells), np.int64)
        self._last_written = []
        done = 0
        while done < len(cells) and starts[done] < total:
            with self._open_unfilled() as file:
                offset = file.size()
                end = int(np.searchsorted(starts, starts[done] + self.segment_bytes - offset))
                file.write(offset, b"".join(cells[done:end]))
            references[done:end] = (self._newest << SEGMENT_SHIFT) + offset + starts[done:end] - starts[done]
            self._last_written.append(self._newest)
            done = end
        self.bytes_written += total
        return np.where(sizes, references, 0)

    def sync_last_append(self) -> None:
        self.segments.sync(self._last_written)

    def start_segment(self) -> None:
        """The newest segment is never removed, so that no number is used twice."""
        self._newest = max(self.segments.numbers(), default=0) + 1
        self.segments.write(self._newest, 0, b"")

    def _open_unfilled(self) -> File:
        if not self._has_room(self._newest) or os.path.exists(self.segments.name(self._newest + 1)):
            self._newest = max(self.segments.numbers(), default=0)
            if not self._has_room(self._newest):
                self.start_segment()
        return File(self.segments.name(self._newest), os.O_WRONLY)

    def _has_room(self, number: int) -> bool:
        with suppress(FileNotFoundError):
            return os.path.getsize(self.segments.name(number)) < self.segment_bytes
        return False

    # Reading

    def get(self, keys: np.ndarray, records: np.ndarray) -> np.ndarray:
        """`object[rows, cells]`. A record of zeros has empty cells."""
        cells, crcs = self.read(self.references(records), self.sizes(records))
        is_damaged = self.find_damaged(records, crcs)
        if is_damaged.any():
            row = is_damaged.argmax()
            numbers = np.unique(self.references(records)[row] >> SEGMENT_SHIFT)
            names = " or ".join(map(self.segments.name, numbers[numbers > 0].tolist()))
            raise StorageError(f"a text or ragged value of row {keys[row]} is damaged, missing or cut short in {names}")
        return cells

    def read(self, references: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cells, unchecked, and their CRCs."""
        cells: list[bytes] = []
        crcs = self.segments.read(*_split(references), sizes.ravel(), cells)
        return cell_array(cells, references.shape), crcs.reshape(references.shape)

    def find_damaged(self, records: np.ndarray, crcs: np.ndarray | None = None) -> np.ndarray:
        """A mask of the rows with a cell that is missing, or fails its checksum."""
        if crcs is None:
            sizes = self.sizes(records)
            crcs = self.segments.read(*_split(self.references(records)), sizes.ravel()).reshape(sizes.shape)
        return crcs @ checksum_weights(crcs.shape[1]) != records.view(np.int64)[:, -1]

    def check_present(self, records: np.ndarray) -> None:
        """Raise if a file of these cells is missing or too short."""
        numbers, offsets = _split(self.references(records))
        ends, available = offsets + self.sizes(records).ravel(), self.segments.file_sizes()
        for number in np.unique(numbers[numbers != 0]).tolist():
            if available.get(number, 0) < ends[numbers == number].max():
                raise self.segments.damage(number)


def _split(references: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The segment and the offset of each."""
    flat = references.ravel()
    return flat >> SEGMENT_SHIFT, flat & OFFSET_MASK
