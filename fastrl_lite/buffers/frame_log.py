"""Where frames lie: a log that only grows, in segments that are removed once no row refers to them.

A reference is an offset into the whole log. There lie the frame's length, as a little-endian uint32, and its bytes.
No frame crosses from one segment into the next.
"""

import ctypes
import mmap
import os
import weakref
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fastrl_lite._files import File, failure, reported, sync_path
from fastrl_lite.data.kernels import kernel, load_uint32, prefetch
from fastrl_lite.errors import StorageError

LENGTH_BYTES = 4


class FrameLog:
    """A log in memory."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._segments: dict[int, memoryview] = {}  # each as far as it is known to be written
        self._table: np.ndarray | None = None  # the same for a kernel: each one's start in the log, address and length

    def frame(self, reference: int) -> memoryview:
        number, start = divmod(reference, self.size)
        body = start + LENGTH_BYTES
        segment = self._segments.get(number)
        if segment is None or len(segment) < body:
            segment = self._reach(number, body)
        end = body + int.from_bytes(segment[start:body], "little")
        return (segment if end <= len(segment) else self._reach(number, end))[body:end]

    def locate(self, references: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The address and the length of each frame, good until the log is next used. Padding, -1, has neither."""
        addresses, lengths = np.zeros((2, len(references)), np.int64)
        while True:
            if self._table is None:
                known = [(number, np.frombuffer(self._segments[number], np.uint8)) for number in sorted(self._segments)]
                rows = [(number * self.size, part.ctypes.data, len(part)) for number, part in known]
                self._table = np.array(rows, np.int64).reshape(-1, 3).T.copy()
            if (unknown := _locate(references, self._table, addresses, lengths)) < 0:
                return addresses, lengths
            self.frame(int(references[unknown]))  # which finds it in a segment that is new or has grown, or raises

    def read(self, number: int, start: int, end: int) -> np.ndarray:
        return np.array(self._reach(number, end)[start:end], np.uint8)

    def write(self, number: int, start: int, data: Any) -> None:
        if number not in self._segments:
            self._segments[number], self._table = np.zeros(self.size, np.uint8).data, None
        self._segments[number][start : start + len(data)] = data

    def numbers(self) -> list[int]:
        return sorted(self._segments)

    def remove_all_but(self, kept: Collection[int]) -> None:
        for number in set(self._segments).difference(kept):
            self._table = None
            del self._segments[number]

    def forget_removed(self) -> None:
        """Let go of segments that another process has removed."""

    def flush(self) -> None:
        pass

    def place(self, number: int) -> str:
        return f"segment {number} of the frames"

    def _reach(self, number: int, end: int) -> memoryview:
        if len(segment := self._segments.get(number, memoryview(b""))) < end:
            raise StorageError(f"{self.place(number)} is missing, damaged or cut short")
        return segment


class FileFrameLog(FrameLog):
    """A log with a file for each segment."""

    def __init__(self, prefix: Path, size: int) -> None:
        super().__init__(size)
        self._prefix = prefix

    def place(self, number: int) -> str:
        return f"{self._prefix}{number}"

    def read(self, number: int, start: int, end: int) -> np.ndarray:
        with File(self.place(number), os.O_RDONLY) as file:
            file.read(start, data := np.empty(end - start, np.uint8))
        return data

    def write(self, number: int, start: int, data: Any) -> None:
        with File(self.place(number), os.O_WRONLY | os.O_CREAT) as file:
            file.write(start, data)

    def numbers(self) -> list[int]:
        with reported(self._prefix.parent):
            names = [name for name in os.listdir(self._prefix.parent) if name.startswith(self._prefix.name)]
        return sorted(int(end) for name in names if (end := name.removeprefix(self._prefix.name)).isdecimal())

    def remove_all_but(self, kept: Collection[int]) -> None:
        for number in set(self.numbers()).difference(kept):
            with suppress(OSError):  # the rows are in already, and the next sweep tries again
                os.unlink(self.place(number))
        super().remove_all_but(kept)

    def forget_removed(self) -> None:
        super().remove_all_but(self.numbers())

    def flush(self) -> None:
        for number in self.numbers():
            try:
                sync_path(Path(self.place(number)))
            except StorageError:
                if os.path.exists(self.place(number)):  # or else another writer has just evicted it
                    raise

    def _reach(self, number: int, end: int) -> memoryview:
        with File(self.place(number), os.O_RDONLY) as file:
            known = self._segments.get(number)
            whole = _map(file, self.size) if known is None else known.obj
            self._table = None
            self._segments[number] = memoryview(whole).cast("B")[: file.size()]
        return super()._reach(number, end)


@kernel
def _locate(references: np.ndarray, table: np.ndarray, addresses: np.ndarray, lengths: np.ndarray) -> int:
    """Returns the position of the first reference that lies outside the known segments, or -1."""
    segment = -1
    for at in range(len(references)):
        if references[at] != -1:
            if segment < 0 or not 0 <= references[at] - table[0, segment] < table[2, segment]:
                segment = int(np.searchsorted(table[0], references[at], side="right")) - 1
            room = table[2, segment] - (references[at] - table[0, segment]) - LENGTH_BYTES if segment >= 0 else -1
            if room < 0:
                return at
            addresses[at] = table[1, segment] + references[at] - table[0, segment] + LENGTH_BYTES
            lengths[at] = room
            prefetch(addresses[at] - LENGTH_BYTES)
    for at in range(len(addresses)):
        room, lengths[at] = lengths[at], load_uint32(addresses[at] - LENGTH_BYTES) if addresses[at] else 0
        if lengths[at] > room:
            return at
    return -1


_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def _map(file: File, size: int) -> Any:
    # Python's own mmap keeps a descriptor for each mapping, and cannot map what a file has yet to grow into.
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise failure(file.path, OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno())))
    mapping = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(mapping, _libc.munmap, address, size).atexit = False
    return mapping
