"""The numbered segments of a log of frames or ragged values, in memory or as files in a buffer's directory."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from fastrl_lite._core.mapping import Mapping, read_extents
from fastrl_lite._files import Bytes, File, mode_of, reported, sync_path
from fastrl_lite.errors import StorageError


class Segments:
    """Segments of `segment_bytes` each, in private memory."""

    def __init__(self, segment_bytes: int) -> None:
        self.segment_bytes = segment_bytes
        self._mapped: dict[int, Mapping] = {}

    def name(self, number: int) -> str:
        return f"segment {number} of the frames"

    def damage(self, number: int) -> StorageError:
        return StorageError(f"{self.name(number)} is missing, damaged or cut short")

    def sizes(self) -> dict[int, int]:
        """The size of each readable segment, by number."""
        return {number: segment.size for number, segment in self._mapped.items()}

    def read(
        self,
        numbers: np.ndarray,
        offsets: np.ndarray,
        sizes: np.ndarray,
        out: np.ndarray | list[bytes] | None = None,
        starts: np.ndarray | None = None,
    ) -> np.ndarray:
        """The CRC-32C of each extent, or -1 if it cannot be read. For `out`, see `read_extents`."""
        return read_extents(self._mapped, numbers, offsets, sizes, out, starts)

    def read_bytes(self, number: int, offset: int, size: int) -> bytes | None:
        segment = self._mapped.get(number)
        return None if segment is None else segment.read(offset, size)

    def stream(self, number: int, offset: int, size: int) -> np.ndarray:
        """Read a large piece, and raise if it is missing."""
        data = self.read_bytes(number, offset, size)
        if data is None:
            raise self.damage(number)
        return np.frombuffer(bytearray(data), np.uint8)

    def write(self, number: int, offset: int, data: Bytes) -> None:
        if number not in self._mapped:
            self._mapped[number] = Mapping(self.segment_bytes)
        self._mapped[number].write(offset, data)

    def remove(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._mapped.pop(number, None)


class SegmentFiles(Segments):
    """A file for each segment, mapped when it is first read. Another process may remove any of them at any time.

    Mappings reach past the end of their files, to `segment_bytes` at least, so that a file can grow under a reader.
    """

    def __init__(self, prefix: Path, segment_bytes: int = 1) -> None:
        super().__init__(segment_bytes)
        self._prefix = prefix

    def name(self, number: int) -> str:
        return f"{self._prefix}{number}"

    def numbers(self) -> list[int]:
        """The numbers of the segment files, in rising order."""
        with reported(self._prefix.parent):
            names = os.listdir(self._prefix.parent)
        prefix = self._prefix.name
        endings = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
        return sorted(int(ending) for ending in endings if ending.isdecimal() and len(ending) < 19)

    def file_sizes(self) -> dict[int, int]:
        sizes = {}
        for number in self.numbers():
            with reported(self.name(number)), suppress(FileNotFoundError):
                sizes[number] = os.path.getsize(self.name(number))
        return sizes

    def sizes(self) -> dict[int, int]:
        return super().sizes() | self.file_sizes()

    def read(
        self,
        numbers: np.ndarray,
        offsets: np.ndarray,
        sizes: np.ndarray,
        out: np.ndarray | list[bytes] | None = None,
        starts: np.ndarray | None = None,
    ) -> np.ndarray:
        crcs = super().read(numbers, offsets, sizes, out, starts)
        if not len(crcs) or crcs[crcs.argmin()] >= 0:  # quicker than `min`
            return crcs
        furthest_ends = dict(sorted(zip(numbers[crcs < 0].tolist(), (offsets + sizes.ravel())[crcs < 0].tolist())))
        for number, end in furthest_ends.items():
            self._map(number, end)
        return super().read(numbers, offsets, sizes, out, starts)

    def read_bytes(self, number: int, offset: int, size: int) -> bytes | None:
        self._map(number, offset + size)
        return super().read_bytes(number, offset, size)

    def stream(self, number: int, offset: int, size: int) -> np.ndarray:
        data = np.empty(size, np.uint8)
        try:
            with File(self.name(number), os.O_RDONLY) as file:  # which keeps a large log from becoming resident
                file.read(offset, data)
        except StorageError:
            if os.path.exists(self.name(number)):
                raise
            return super().stream(number, offset, size)
        return data

    def write(self, number: int, offset: int, data: Bytes) -> None:
        mode = None if offset else mode_of(self._prefix.with_suffix(".rows.memmap"))  # as private as the rows
        with File(self.name(number), os.O_WRONLY | os.O_CREAT, mode=mode) as file:
            file.write(offset, data)

    def remove(self, numbers: Iterable[int]) -> None:
        for number in sorted(numbers):
            self._mapped.pop(number, None)
            with suppress(OSError):  # the rows are in already, and the next sweep tries again
                os.unlink(self.name(number))

    def map_all(self) -> None:
        """Keep every segment readable, even after another process has removed it."""
        for number, size in self.file_sizes().items():
            self._map(number, size)

    def unmap_removed(self) -> None:
        """A mapping keeps a removed file on the disk."""
        super().remove(set(self._mapped).difference(self.numbers()))

    def sync(self, numbers: Iterable[int] | None = None) -> None:
        for number in self.numbers() if numbers is None else numbers:
            path = Path(self.name(number))
            try:
                sync_path(path)
            except StorageError:
                if path.exists():  # or else another writer has just evicted it
                    raise

    def _map(self, number: int, end: int) -> None:
        """A file that is missing stays unmapped, for its reader to report."""
        if number in self._mapped and self._mapped[number].size >= end:
            return
        path = self.name(number)
        with reported(path), suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            self._mapped[number] = Mapping(max(self.segment_bytes, 2 * size), file.fileno())


def checksum_weights(count: int) -> np.ndarray:
    """The joint checksum of several values is the sum of their CRCs times these odd numbers."""
    return np.arange(1, 2 * count, 2)
