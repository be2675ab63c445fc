"""A fixed number of packed records, in memory or in a file. A block knows slots, and nothing of keys or locks."""

import abc
import mmap
import os
from pathlib import Path

import numpy as np

from fastrl_lite._files import File, check_memory, reported
from fastrl_lite.data.rows import Record
from fastrl_lite.errors import StorageError

CHUNK_BYTES = 8 << 20  # what is held at a time while streaming


def rows_in_chunk(row_bytes: int) -> int:
    return max(1, CHUNK_BYTES // max(1, row_bytes))


class RecordBlock(abc.ABC):
    def __init__(self, records: np.ndarray) -> None:
        self._records = records
        self._is_closed = False

    def view(self) -> np.ndarray:
        """All records in place, as `uint8[slots, row_bytes]`, for reading."""
        if self._is_closed:
            raise StorageError("this storage has been closed")
        return self._records

    @abc.abstractmethod
    def read(self, slot: int, into: np.ndarray) -> None:
        """Copy out successive records."""

    @abc.abstractmethod
    def write(self, slot: int, records: np.ndarray) -> None:
        """Write contiguous records that are known to fit."""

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
        super().__init__(np.zeros((slots, row_bytes), np.uint8))

    def read(self, slot: int, into: np.ndarray) -> None:
        into[...] = self._records[slot : slot + len(into)]

    def write(self, slot: int, records: np.ndarray) -> None:
        self._records[slot : slot + len(records)] = records

    def flush(self) -> None:
        pass


class FileBlock(RecordBlock):
    """Only `view` goes through the mapping.

    A mapped write would meet a full disk with SIGBUS, and streaming a large ring would make all of it resident.
    """

    def __init__(self, path: Path, slots: int, row_bytes: int, read_only: bool) -> None:
        self._file = File(path, os.O_RDONLY if read_only else os.O_RDWR)
        self._row_bytes = row_bytes
        self._has_holes = self._file.has_holes()  # as a snapshot's has, or a sparse copy
        access = mmap.ACCESS_READ if read_only else mmap.ACCESS_WRITE
        mapping = map_file(self._file, slots * row_bytes, access)
        super().__init__(np.ndarray((slots, row_bytes), np.uint8, mapping))

    def view(self) -> np.ndarray:
        records = super().view()
        check_size(self._file, records.nbytes)
        return records

    def read(self, slot: int, into: np.ndarray) -> None:
        if into.size:
            self._file.read(slot * self._row_bytes, into)

    def write(self, slot: int, records: np.ndarray) -> None:
        self._file.write(slot * self._row_bytes, records)

    def file_size(self) -> int:
        return self._file.size()

    def write_one(self, slot: int, record: Record) -> None:
        self._file.write(slot * self._row_bytes, record)

    def reserve(self, slot: int, count: int) -> None:
        if self._has_holes and count:
            self._file.reserve(slot * self._row_bytes, count * self._row_bytes)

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
