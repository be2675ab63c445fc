"""The file that makes an assignment to a directory's rows whole or absent.

A writer puts the new records here, makes the cursor's count of edits odd, writes them into their slots, and makes the
count even again. While it is odd, readers take those rows from here. If the writer dies, the next one finishes it.

The file holds the count of edits that it belongs to, the number of rows, and the CRC-32 of the rest, as int64. Then
come the keys, rising, and their records.
"""

import os
import struct
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastrl_lite._files import File, reported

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

    def write(self, path: Path, edits: int) -> None:
        checksum = zlib.crc32(self.records.data, zlib.crc32(self.keys.data))
        try:
            with File(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as file:
                file.write(0, _HEADER.pack(edits, len(self.keys), checksum) + self.keys.tobytes())
                file.write(_HEADER.size + self.keys.nbytes, self.records)
        except BaseException:
            remove_journal(path)
            raise

    @staticmethod
    def read(path: Path, edits: int, row_bytes: int) -> "Journal | None":
        """None unless it is whole and of this count. Release 0.1.0 left odd counts with no journal."""
        data = b""
        with reported(path), suppress(FileNotFoundError):
            data = path.read_bytes()
        if len(data) < _HEADER.size:
            return None
        found_edits, count, checksum = _HEADER.unpack_from(data)
        body = np.frombuffer(data, np.uint8, offset=_HEADER.size)
        if found_edits != edits or len(body) != count * (_KEY_BYTES + row_bytes) or zlib.crc32(body.data) != checksum:
            return None
        keys, records = np.split(body, [count * _KEY_BYTES])
        return Journal(keys.view(np.int64), records.reshape(count, row_bytes)) if count else None

    def apply_to(self, keys: np.ndarray, records: np.ndarray) -> None:
        """Replace those of `records` that the journal has."""
        positions = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        is_assigned = self.keys[positions] == keys
        records[is_assigned] = self.records[positions[is_assigned]]


def remove_journal(path: Path) -> None:
    with suppress(OSError):  # one that is left belongs to no count that will come again
        path.unlink()
