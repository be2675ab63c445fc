"""The cells of a ring in a directory: files that only grow, and are removed once no row refers to them.

A slot is the record, and then an int64 reference for each cell: the number of a segment file in its upper half, and
an offset into that file in its lower. An empty cell has the reference 0, and segments count from 1.

Cells are written before the slots that refer to them, and are never overwritten. So whatever a kill leaves at the end
of a segment is only dead bytes, and a reader finds a value whole or finds its file gone.
"""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np

from fastrl_lite._files import File, reported, sync_path
from fastrl_lite.buffers.cut_watch import CutWatch
from fastrl_lite.buffers.ragged.store import CellStore
from fastrl_lite.buffers.segments import SegmentFiles
from fastrl_lite.data.cells import cell_array, sizes_in
from fastrl_lite.data.raw_memory import map_ahead
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.errors import StorageError

REFERENCE_BYTES = 8
SEGMENT_SHIFT = 32
OFFSET_MASK = (1 << SEGMENT_SHIFT) - 1
SEGMENTS = 32  # about so many hold the cells of a full ring
_FEWEST_SEGMENTS = 4  # a reader maps the newest again whenever it has grown, so it must not hold most cells
SMALLEST_SEGMENT, LARGEST_SEGMENT = 4096, 1 << 30


def slot_bytes(schema: Schema) -> int:
    return schema.row_bytes + REFERENCE_BYTES * schema.cell_count


class CellLog(CellStore):
    """Only the holder of the writers' lock may write or remove."""

    def __init__(self, prefix: Path, schema: Schema, capacity: int) -> None:
        self.files = SegmentFiles(prefix)
        # As last counted, and those that this handle has written since. Were it to start at 0, every new handle would
        # take the newest segment to be full, and begin another.
        self.live_bytes = sum(self.files.sizes().values())
        self.bytes_written = 0  # by this handle
        self._schema = schema
        self._capacity = capacity
        self._filled = 1.0  # the share of the ring that had been written, at this handle's last append
        self._newest = 0  # the segment that this handle last wrote to
        self._mapped: dict[int, memoryview] = {}  # each as far as it was written when it was mapped
        self._cut_watch = CutWatch()

    @property
    def segment_bytes(self) -> int:
        """The size at which this handle takes a segment to be full. Every flush syncs each, so they should be few."""
        count = max(_FEWEST_SEGMENTS, int(SEGMENTS * self._filled))
        return min(max(SMALLEST_SEGMENT, self.live_bytes // count), LARGEST_SEGMENT)

    def references(self, slots: np.ndarray) -> np.ndarray:
        """`int64[rows, cells]`, in place."""
        return slots[:, self._schema.row_bytes :].view(np.int64)

    def sizes(self, slots: np.ndarray) -> np.ndarray:
        return sizes_in(self._schema.stubs(slots))

    # Writing

    def put(self, keys: np.ndarray, rows: Rows) -> np.ndarray:
        assert rows.cells is not None
        self._filled = min(1, int(keys[-1] + 1) / self._capacity)
        return self.make_slots(rows, self.append(rows.cells.ravel().tolist()).reshape(rows.cells.shape))

    @staticmethod
    def make_slots(rows: Rows, references: np.ndarray) -> np.ndarray:
        return np.concatenate([rows.records, references.view(np.uint8)], axis=1)

    def append(self, cells: list[bytes], sync: bool = False) -> np.ndarray:
        """Returns their references."""
        sizes = np.fromiter(map(len, cells), np.int64, len(cells))
        starts = sizes.cumsum() - sizes
        total = int(sizes.sum())
        self.live_bytes += total
        references = np.zeros(len(cells), np.int64)
        done = 0
        while done < len(cells) and starts[done] < total:
            with self._open_unfilled() as file:
                offset = file.size()
                end = int(np.searchsorted(starts, starts[done] + self.segment_bytes - offset))
                file.write(offset, b"".join(cells[done:end]))
                if sync:
                    file.sync()
                    sync_path(Path(file.path).parent)
            references[done:end] = (self._newest << SEGMENT_SHIFT) + offset + starts[done:end] - starts[done]
            done = end
        self.bytes_written += total
        return np.where(sizes, references, 0)

    def start_segment(self) -> None:
        """The newest segment is never removed, so that no number is used twice."""
        self._newest = max(self.files.numbers(), default=0) + 1
        File(self.files.name(self._newest), os.O_WRONLY | os.O_CREAT).close()

    def remove(self, numbers: Collection[int]) -> None:
        self.files.remove(numbers)
        self.forget_removed()

    def _open_unfilled(self) -> File:
        if not self._has_room(self._newest) or os.path.exists(self.files.name(self._newest + 1)):
            self._newest = max(self.files.numbers(), default=0)
            if not self._has_room(self._newest):
                self.start_segment()
        return File(self.files.name(self._newest), os.O_WRONLY)

    def _has_room(self, number: int) -> bool:
        with suppress(FileNotFoundError):
            return os.path.getsize(self.files.name(number)) < self.segment_bytes
        return False

    # Reading

    def get(self, keys: np.ndarray, slots: np.ndarray) -> np.ndarray:
        self._unmap(self._cut_watch.find_cut())
        references, sizes = self.references(slots), self.sizes(slots)
        starts = references.ravel() & OFFSET_MASK
        places = (references.ravel() >> SEGMENT_SHIFT).tolist(), starts.tolist(), (starts + sizes.ravel()).tolist()
        cells = self._copy_mapped(*places)
        if sum(map(len, cells)) != sizes.sum():  # some segment is new to this handle, or has grown
            self._map_what_is_needed(*places)
            cells = self._copy_mapped(*places)
        return cell_array(cells, references.shape)

    def map_all(self) -> None:
        """Have every segment at hand, so that an open snapshot stays readable when a newer one replaces it."""
        for number, size in self.files.sizes().items():
            with suppress(StorageError):  # a writer has just removed it
                if size:
                    self._map(number, size)

    def forget_removed(self) -> None:
        """A mapping keeps a removed file on the disk."""
        self._unmap(set(self._mapped).difference(self.files.numbers()))

    def _copy_mapped(self, numbers: list[int], starts: list[int], ends: list[int]) -> list[bytes]:
        segment, nothing = self._mapped.get, memoryview(b"")
        return [segment(number, nothing)[start:end].tobytes() for number, start, end in zip(numbers, starts, ends)]

    def _map_what_is_needed(self, numbers: list[int], starts: list[int], ends: list[int]) -> None:
        needed = dict(sorted(zip(numbers, ends)))  # the furthest end in each
        if any(number and number not in self._mapped for number in needed):
            self.forget_removed()
        for number, end in needed.items():
            if len(self._mapped.get(number, b"")) < end:
                self._map(number, end)

    def _map(self, number: int, end: int) -> None:
        with File(self.files.name(number), os.O_RDONLY) as file, reported(file.path):
            size = file.size()
            if size < end:
                raise StorageError(f"{file.path} is cut short: it has {size:,} of {end:,} bytes")
            self._mapped[number] = map_ahead(file.descriptor, size)
            self._cut_watch.watch(number, file, self._mapped[number])

    def _unmap(self, numbers: Collection[int]) -> None:
        if numbers:
            self._mapped = {number: segment for number, segment in self._mapped.items() if number not in numbers}
            self._cut_watch.keep_only(self._mapped)
