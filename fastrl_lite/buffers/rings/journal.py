"""The file that makes an assignment to a directory's rows whole or absent.

A writer puts the new records here, makes the cursor's count of edits odd, writes them into their slots, and makes the
count even again. While it is odd, readers take those rows from here. If the writer dies, the next one finishes it.

The file holds the count of edits that it belongs to, the number of rows, and the CRC-32 of the rest, as int64. Then
come the keys, rising, and their records.
"""

import functools
import os
import struct
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastrl_lite._files import File, as_bytes, mode_of, reported

_HEADER = struct.Struct("<3q")
_KEY_BYTES = 8


class Journal(NamedTuple):
    keys: np.ndarray
    records: np.ndarray

    @staticmethod
    def of(keys: np.ndarray, records: np.ndarray) -> "Journal":
        """Of a key that is given twice, the last record counts."""
        if (np.diff(keys) > 0).all():
            return Journal(keys, records)
        rising, from_the_end = np.unique(keys[::-1], return_index=True)
        return Journal(rising, records[::-1][from_the_end])

    def apply_to(self, keys: np.ndarray, records: np.ndarray) -> np.ndarray:
        """Replace those of `records` that the journal has, and return a mask of them."""
        positions = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        is_assigned = self.keys[positions] == keys
        records[is_assigned] = self.records[positions[is_assigned]]
        return is_assigned


class JournalFile:
    """It is found through its directory's descriptor, so that handles agree on it also after a move."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._directory = File(path.parent, os.O_RDONLY)
        self._last: tuple[int, Journal | None] = 0, None  # the count of edits last asked for, and its journal

    def write(self, journal: Journal, edits: int, sync: bool = False) -> None:
        keys, records = journal
        header = _HEADER.pack(edits, len(keys), zlib.crc32(records.data, zlib.crc32(keys.data)))
        mode = mode_of(self._path.with_suffix(".rows.memmap"))
        try:
            with File(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, self._directory, mode) as file:
                file.write(0, header + keys.tobytes())
                file.write(_HEADER.size + keys.nbytes, as_bytes(records))
                if sync:
                    file.sync()
                    self._directory.sync()
        except BaseException:
            self.remove()
            raise

    def read(self, edits: int, row_bytes: int) -> Journal | None:
        """None unless it is whole and of this count. A power cut can leave an odd count with none."""
        if self._last[0] != edits:
            self._last = edits, _parse(self._read_bytes(), edits, row_bytes) if edits % 2 else None
        return self._last[1]

    def remove(self) -> None:
        with suppress(OSError):  # one that is left belongs to no count that will come again
            os.unlink(self._path.name, dir_fd=self._directory.descriptor)

    def close(self) -> None:
        self._directory.close()

    def _read_bytes(self) -> bytes:
        opener = functools.partial(os.open, dir_fd=self._directory.descriptor)
        with reported(self._path), suppress(FileNotFoundError), open(self._path.name, "rb", opener=opener) as file:
            return file.read()
        return b""


def _parse(data: bytes, edits: int, row_bytes: int) -> Journal | None:
    if len(data) < _HEADER.size:
        return None
    found_edits, count, checksum = _HEADER.unpack_from(data)
    body = np.frombuffer(data, np.uint8, offset=_HEADER.size)
    if found_edits != edits or len(body) != count * (_KEY_BYTES + row_bytes) or zlib.crc32(body.data) != checksum:
        return None
    keys, records = np.split(body, [count * _KEY_BYTES])
    return Journal(keys.view(np.int64), records.reshape(count, row_bytes)) if count else None
