"""The file that holds the span of a ring in a directory: four int64, and their CRC-32 as a fifth.

It is small enough that a kill cannot split a write of it. A read with no lock can meet one half done, which the
checksum shows. One more byte is added as it is removed, so that those who still have it open stop writing.
"""

import os
import struct
import time
import zlib
from contextlib import suppress
from pathlib import Path

from fastrl_lite._files import File, failure, replacing, reported
from fastrl_lite.buffers.span import Span
from fastrl_lite.errors import StorageError

_SPAN = struct.Struct("<4q")
_CRC = struct.Struct("<q")
SIZE = _SPAN.size + _CRC.size
_RETIRED = b"\0"
_RETIRED_SIZE = SIZE + len(_RETIRED)
_PAUSES = (0, 0, 0.001, 0.01, 0.05)  # in seconds, before reading again what seemed damaged
_APPEND_SECONDS = 0.25


class Cursor:
    """An open cursor file."""

    def __init__(self, path: Path, capacity: int, read_only: bool) -> None:
        self.file = File(path, os.O_RDONLY if read_only else os.O_RDWR)
        self.span = Span()  # as last seen
        self.is_retired = False
        self.rewinds = 0
        self._capacity = capacity
        self._data = encode(self.span)  # which spares decoding the same bytes again
        self._settled_first = self._awaited_first = 0

    def read(self) -> Span:
        try:
            data = os.pread(self.file.descriptor, _RETIRED_SIZE, 0)
        except OSError as error:
            raise failure(self.file.path, error) from error
        if data != self._data:
            self._take_up(data)
        return self.span

    def is_between_appends(self) -> bool:
        """An append first takes the rows that it replaces out of the span, which stays short if its writer dies."""
        first, end, _, _ = self.span
        return end - first == self._capacity or first == self._settled_first

    def await_append(self) -> bool:
        """Give the append under way a moment. False if none was seen to end. Each span is waited on only once."""
        started, first = time.monotonic(), self.span.first
        while not self.is_between_appends():
            waited = time.monotonic() - started
            if waited > _APPEND_SECONDS or first == self._awaited_first:
                self._awaited_first = first
                return False
            time.sleep(min(waited / 4, 0.001))
            self.read()
        return True

    def read_settled(self) -> Span:
        """For the holder of a lock, who can meet no append but its own."""
        self._settled_first = self.read().first
        return self.span

    def read_locked(self) -> Span:
        """As `read_settled`, for a writer."""
        span = self.read()
        if self.is_retired:
            raise StorageError(f"the buffer at {self.file.path.parent} has been removed or replaced; open it again")
        self._settled_first = span.first
        return span

    def write(self, span: Span) -> None:
        data = encode(span)
        try:
            os.pwrite(self.file.descriptor, data, 0)  # within one page, so it is never cut short
        except OSError as error:
            raise failure(self.file.path, error) from error
        self._data, self.span = data, span

    def narrow(self, span: Span) -> None:
        """Read the present bytes as this span, for as long as nobody changes them."""
        self.span, self._settled_first = span, span.first

    def _take_up(self, data: bytes) -> None:
        span = decode(data, self._capacity)
        for pause in _PAUSES:
            if span is None:
                time.sleep(pause)
                with reported(self.file.path):
                    data = os.pread(self.file.descriptor, _RETIRED_SIZE, 0)
                span = decode(data, self._capacity)
        if span is None:
            raise StorageError(f"{self.file.path} is damaged or cut short")
        if span.end < self.span.end:
            self.rewinds += 1
        self.is_retired = len(data) > SIZE
        self._data, self.span = data, span


def encode(span: Span) -> bytes:
    first, end, edits, log_end = span  # `*span` would copy it
    packed = _SPAN.pack(first, end, edits, log_end)
    return packed + _CRC.pack(zlib.crc32(packed))


def decode(data: bytes, capacity: int) -> Span | None:
    if len(data) < SIZE or data[SIZE:] not in (b"", _RETIRED):
        return None
    span = Span(*_SPAN.unpack_from(data))
    is_valid = data[:SIZE] == encode(span) and 0 <= span.first <= span.end <= span.first + capacity
    return span if is_valid else None


def create(path: Path, sync: bool) -> None:
    with replacing(path, sync) as file:
        file.write(0, encode(Span()))


def retire(path: Path) -> None:
    with suppress(StorageError), File(path, os.O_WRONLY) as file:
        file.write(SIZE, _RETIRED)
