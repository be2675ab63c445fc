"""The file that holds the span of a ring in a directory: four int64, and their CRC-32 as a fifth.

It is small enough that a kill cannot split a write of it. One more byte is added as it is removed, so that those who
still have it open stop writing.
"""

import os
import struct
import zlib
from contextlib import suppress
from pathlib import Path

from fastrl_lite._files import File, replacing
from fastrl_lite.buffers.span import Span
from fastrl_lite.errors import StorageError

_SPAN = struct.Struct("<4q")
_CRC_BYTES = 8
_SIZE = _SPAN.size + _CRC_BYTES
_RETIRED = b"\0"
MAX_SIZE = _SIZE + len(_RETIRED)


def encode(span: Span) -> bytes:
    packed = _SPAN.pack(*span)
    return packed + zlib.crc32(packed).to_bytes(_CRC_BYTES, "little")


def decode(data: bytes, capacity: int, path: Path) -> Span:
    if is_retired(data):
        data = data[:_SIZE]
    if len(data) == _SIZE:
        span = Span(*_SPAN.unpack_from(data))
        if data == encode(span) and 0 <= span.first <= span.end <= span.first + capacity:
            return span
    raise StorageError(f"{path} is damaged or cut short")


def is_retired(data: bytes) -> bool:
    return data[_SIZE:] == _RETIRED


def create(path: Path, sync: bool) -> None:
    with replacing(path, sync) as file:
        file.write(0, encode(Span()))


def retire(path: Path) -> None:
    with suppress(StorageError), File(path, os.O_WRONLY) as file:
        file.write(_SIZE, _RETIRED)
