"""A fixed number of packed records, in memory or in a file. A block knows slots, and nothing of keys or locks."""

import abc
import functools
import mmap
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fastrl_lite._files import Bytes, File, as_bytes, check_memory, reported
from fastrl_lite.errors import StorageError

CHUNK_BYTES = 8 << 20  # what is held at a time while streaming


def rows_in_chunk(row_bytes: int) -> int:
    return max(1, CHUNK_BYTES // max(1, row_bytes))


class RecordBlock(abc.ABC):
    """Successive slots go round: after the last comes the first."""

    def __init__(self, records: np.ndarray, write_at: Callable[[int, Bytes], None], has_holes: bool) -> None:
        self.has_holes = has_holes  # so that a write may find no room
        self._records = records
        self._write_at = write_at  # takes an offset in bytes
        self._slots, self.row_bytes = records.shape
        self._is_closed = False

    def view(self) -> np.ndarray:
        """All records in place, as `uint8[slots, row_bytes]`, for reading."""
        if self._is_closed:
            raise StorageError("this storage has been closed")
        return self._records

    @abc.abstractmethod
    def read(self, slot: int, into: np.ndarray) -> None:
        """Copy out successive records, up to the last slot at most."""

    def write(self, slot: int, records: Bytes) -> None:
        """Write successive records, no more than there are slots."""
        room = (self._slots - slot) * self.row_bytes
        if len(records) > room:
            self._write_at(0, records[room:])
            records = records[:room]
        self._write_at(slot * self.row_bytes, records)

    def reserve(self, slot: int, count: int) -> None:  # noqa: B027
        """Raise now if there will be no room to write these slots."""

    def is_gone(self) -> bool:
        """Whether what is written here can no longer be found."""
        return False

    @abc.abstractmethod
    def flush(self) -> None: ...

    def close(self) -> None:
        self._is_closed = True
        self._records = np.empty(0)


class MemoryBlock(RecordBlock):
    def __init__(self, slots: int, row_bytes: int) -> None:
        check_memory(slots * row_bytes)
        records = np.zeros((slots, row_bytes), np.uint8)
        super().__init__(records, functools.partial(_copy_into, as_bytes(records)), has_holes=False)

    def read(self, slot: int, into: np.ndarray) -> None:
        into[...] = self._records[slot : slot + len(into)]

    def flush(self) -> None:
        pass

    def close(self) -> None:
        self._write_at = functools.partial(_copy_into, memoryview(b""))  # which lets go of the memory
        super().close()


def _copy_into(memory: memoryview, offset: int, data: Bytes) -> None:
    memory[offset : offset + len(data)] = data


class FileBlock(RecordBlock):
    """Only `view` goes through the mapping.

    A mapped write would meet a full disk with SIGBUS, and streaming a large ring would make all of it resident.
    """

    def __init__(self, path: Path, slots: int, row_bytes: int, read_only: bool) -> None:
        self._file = File(path, os.O_RDONLY if read_only else os.O_RDWR)
        has_holes = self._file.has_holes()  # as a snapshot's has, or a sparse copy
        access = mmap.ACCESS_READ if read_only else mmap.ACCESS_WRITE
        mapping = map_file(self._file, slots * row_bytes, access)
        super().__init__(np.ndarray((slots, row_bytes), np.uint8, mapping), self._file.write, has_holes)

    def view(self) -> np.ndarray:
        records = super().view()
        check_size(self._file, records.nbytes)
        return records

    def read(self, slot: int, into: np.ndarray) -> None:
        if into.size:
            self._file.read(slot * self.row_bytes, into)

    def file_size(self) -> int:
        return self._file.size()

    def reserve(self, slot: int, count: int) -> None:
        if not self.has_holes or not count:
            return
        room = self._slots - slot
        self._file.reserve(slot * self.row_bytes, min(room, count) * self.row_bytes)
        if count > room:
            self._file.reserve(0, (count - room) * self.row_bytes)

    def is_gone(self) -> bool:
        return self._file.is_gone()

    def flush(self) -> None:
        check_size(self._file, self._records.nbytes)
        self._file.sync()

    def close(self) -> None:
        self._file.close()
        super().close()


def map_file(file: File, nbytes: int, access: int) -> mmap.mmap | None:
    """The start of a file. No bytes give None, since a mapping cannot be empty."""
    check_size(file, nbytes)
    if not nbytes:
        return None
    with reported(file.path):
        return mmap.mmap(file.descriptor, nbytes, access=access)


def check_size(file: File, nbytes: int) -> None:
    """Touching a mapping past the end of its file would be a bus error."""
    size = file.size()
    if size < nbytes:
        raise StorageError(f"{file.path} is cut short: it has {size:,} of {nbytes:,} bytes")
