"""Where frames lie: a log that only grows, in segments that are removed once no row refers to them.

A reference is an offset into the whole log. There lie the frame's length, as a little-endian uint32, and its bytes.
No frame crosses from one segment into the next. The reference -1 is padding, and reads as zeros.
"""

import os
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np

from fastrl_lite._files import File, reported
from fastrl_lite.buffers.cut_watch import CutWatch
from fastrl_lite.buffers.segments import SegmentFiles
from fastrl_lite.data.kernels import kernel, shared_with_kernels
from fastrl_lite.data.raw_memory import array_in, clear_span, copy_span, map_ahead, prefetch, prefetch_span, table_of
from fastrl_lite.errors import StorageError

NO_FRAME = -1
_HEADER_BYTES = 4
_PIECE_BYTES = 512
_SEGMENT, _START, _LENGTH = range(3)  # the columns of located frames: which segment of the table, and where in it


class FrameLog:
    """A log in memory."""

    def __init__(self, segment_bytes: int) -> None:
        self.segment_bytes = segment_bytes
        self._segments: dict[int, memoryview] = {}  # by number, each as far as it is known to be written
        self._table: np.ndarray | None = None  # the same for kernels; None whenever `_segments` has changed
        self._log_starts = np.empty(0, np.int64)  # of each segment in the table

    def frame(self, reference: int) -> memoryview:
        number, header = divmod(reference, self.segment_bytes)
        start = header + _HEADER_BYTES
        segment = self._segments.get(number)
        if segment is None or len(segment) < start:
            segment = self._load_segment(number, start)
        end = start + int.from_bytes(segment[header:start], "little")
        if len(segment) < end:
            segment = self._load_segment(number, end)
        return segment[start:end]

    def end_in_segment(self, reference: int) -> int:
        """How much of its segment a frame needs to be there."""
        return reference % self.segment_bytes + _HEADER_BYTES + len(self.frame(reference))

    def copy_frames(self, references: np.ndarray, starts: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> None:
        """Copy each frame to its start in `out`. One that is not of its size is damage."""
        table, located = self._locate(references)
        wrong = _copy_frames(table, located, starts, sizes, out)
        if wrong >= 0:
            raise self.damage(references[wrong])

    def join_frames(self, references: np.ndarray) -> tuple[bytes, list[int]]:
        """Frames of any length one after another, and the bounds between them, from 0 to the end."""
        table, located = self._locate(references)
        lengths = located[:, _LENGTH].copy()
        bounds = np.zeros(len(lengths) + 1, np.int64)
        lengths.cumsum(out=bounds[1:])
        joined = np.empty(bounds[-1], np.uint8)
        _copy_frames(table, located, bounds, lengths, joined)
        return joined.tobytes(), bounds.tolist()

    def read(self, number: int, start: int, end: int) -> np.ndarray:
        return np.array(self._load_segment(number, end)[start:end], np.uint8)

    def write(self, number: int, start: int, data: bytes | memoryview) -> None:
        if number not in self._segments:
            self._table = None
            self._segments[number] = np.zeros(self.segment_bytes, np.uint8).data
        self._segments[number][start : start + len(data)] = data

    def segment_numbers(self) -> list[int]:
        return sorted(self._segments)

    def remove_all_but(self, kept: Collection[int]) -> None:
        for number in set(self._segments).difference(kept):
            self._table = None
            del self._segments[number]

    def forget_removed(self) -> None:
        """Let go of segments that another process has removed."""

    def keep_up_to(self, end: int) -> None:
        """Have the log's first `end` bytes at hand, so that they outlast their removal by another process."""

    def forget_cut(self) -> None:
        """Let go of segments that somebody has cut short. Call it before reading."""

    def reaches_past(self, end: int) -> bool:
        """Whether anything has been written past the log's first `end` bytes."""
        return False

    def numbers_at_hand(self) -> list[int]:
        """Of the segments that can be read, which may include some that have been removed."""
        return sorted({*self.segment_numbers(), *self._segments})

    def flush(self) -> None:
        pass

    def segment_name(self, number: int) -> str:
        return f"segment {number} of the frames"

    def damage(self, reference: int) -> StorageError:
        return StorageError(f"{self.segment_name(reference // self.segment_bytes)} is damaged")

    def _load_segment(self, number: int, end: int) -> memoryview:
        """A segment, which must have at least `end` bytes."""
        segment = self._segments.get(number, memoryview(b""))
        if len(segment) < end:
            raise StorageError(f"{self.segment_name(number)} is missing, damaged or cut short")
        return segment

    def _locate(self, references: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The table of segments and each frame's place in it, good until the log is next used."""
        located = np.empty((len(references), 3), np.int64)
        while True:
            if self._table is None:
                numbers = sorted(self._segments)
                self._log_starts = np.array(numbers, np.int64) * self.segment_bytes
                self._table = table_of([self._segments[number] for number in numbers])
            table = self._table
            unknown = _locate(table, self._log_starts, references, located)
            if unknown < 0:
                return table, located
            self.frame(int(references[unknown]))  # which finds it in a segment that is new or has grown, or raises


class FileFrameLog(FrameLog):
    """A log with a file for each segment."""

    def __init__(self, prefix: Path, segment_bytes: int) -> None:
        super().__init__(segment_bytes)
        self._files = SegmentFiles(prefix)
        self._mappings: dict[int, memoryview] = {}  # whole, also where the files have yet to grow
        self._cut_watch = CutWatch()

    def read(self, number: int, start: int, end: int) -> np.ndarray:
        data = np.empty(end - start, np.uint8)
        try:
            with File(self.segment_name(number), os.O_RDONLY) as file:  # which keeps a large log from becoming resident
                file.read(start, data)
        except StorageError:
            self.forget_cut()
            if len(self._segments.get(number, b"")) < end:
                raise
            data[:] = self._segments[number][start:end]
        return data

    def write(self, number: int, start: int, data: bytes | memoryview) -> None:
        with File(self.segment_name(number), os.O_WRONLY | os.O_CREAT) as file:
            file.write(start, data)

    def segment_numbers(self) -> list[int]:
        return self._files.numbers()

    def remove_all_but(self, kept: Collection[int]) -> None:
        self._files.remove(set(self.segment_numbers()).difference(kept))
        self._unmap_all_but(kept)

    def forget_removed(self) -> None:
        self._unmap_all_but(self.segment_numbers())

    def keep_up_to(self, end: int) -> None:
        for number in self.segment_numbers():
            if number * self.segment_bytes < end:
                with suppress(StorageError):  # it has just been removed
                    self._load_segment(number, 0)

    def forget_cut(self) -> None:
        cut = self._cut_watch.find_cut()
        if cut:
            self._unmap_all_but(set(self._segments).difference(cut))

    def reaches_past(self, end: int) -> bool:
        number, size = divmod(end, self.segment_bytes)
        with suppress(OSError):
            if os.path.getsize(self.segment_name(number)) > size:
                return True
        return max(self.segment_numbers(), default=0) > number

    def flush(self) -> None:
        self._files.sync()

    def segment_name(self, number: int) -> str:
        return self._files.name(number)

    def _load_segment(self, number: int, end: int) -> memoryview:
        with File(self.segment_name(number), os.O_RDONLY) as file:
            if number not in self._mappings:
                with reported(file.path):
                    self._mappings[number] = map_ahead(file.descriptor, self.segment_bytes)
            self._table = None
            segment = self._mappings[number][: file.size()]
            self._cut_watch.watch(number, file, segment)
            self._segments[number] = segment
        return super()._load_segment(number, end)

    def _unmap_all_but(self, kept: Collection[int]) -> None:
        super().remove_all_but(kept)
        self._mappings = {number: self._mappings[number] for number in self._segments}
        self._cut_watch.keep_only(self._segments)


class LogAppender:
    """Gathers frames for the end of a log, and writes them with one call for each segment."""

    def __init__(self, log: FrameLog, end: int) -> None:
        self.end = end
        self._log = log
        self._old_end = end
        self._parts: dict[int, list[bytes | memoryview]] = defaultdict(list)  # by segment

    def add(self, frame: bytes | memoryview) -> int:
        """Returns the frame's reference."""
        segment_bytes = self._log.segment_bytes
        room = segment_bytes - self.end % segment_bytes
        needed = _HEADER_BYTES + len(frame)
        reference = self.end if needed <= room else self.end + room
        self._parts[reference // segment_bytes] += [len(frame).to_bytes(_HEADER_BYTES, "little"), frame]
        self.end = reference + needed
        return reference

    def write(self) -> None:
        for number, parts in self._parts.items():
            start = max(0, self._old_end - number * self._log.segment_bytes)
            self._log.write(number, start, b"".join(parts))


@shared_with_kernels
def segment_index(log_starts: np.ndarray, reference: int) -> int:
    """The index of the last of these rising starts that is not past `reference`, or -1."""
    low, high = 0, len(log_starts)
    while low < high:
        middle = (low + high) // 2
        if log_starts[middle] <= reference:
            low = middle + 1
        else:
            high = middle
    return low - 1


@kernel
def _locate(table: np.ndarray, log_starts: np.ndarray, references: np.ndarray, located: np.ndarray) -> int:
    """Fill `located`. Returns the position of the first frame that is not wholly in a known segment, or -1."""
    index = -1
    for at in range(len(references)):
        reference = references[at]
        if reference == NO_FRAME:
            located[at, _SEGMENT] = NO_FRAME
            located[at, _LENGTH] = 0
            continue
        # The frames of a row mostly share a segment.
        if index < 0 or not 0 <= reference - log_starts[index] < len(array_in(table, index)):
            index = segment_index(log_starts, reference)
        if index < 0:
            return at
        header = reference - log_starts[index]
        if header > len(array_in(table, index)) - _HEADER_BYTES:
            return at
        located[at, _SEGMENT] = index
        located[at, _START] = header + _HEADER_BYTES
        prefetch(array_in(table, index), header)
    # The lengths in a second loop, so that their cache misses overlap.
    for at in range(len(references)):
        if located[at, _SEGMENT] == NO_FRAME:
            continue
        segment = array_in(table, located[at, _SEGMENT])
        start = located[at, _START]
        length = np.int64(0)
        for byte in range(_HEADER_BYTES):
            length |= np.int64(segment[start - _HEADER_BYTES + byte]) << (8 * byte)
        if start + length > len(segment):
            return at
        located[at, _LENGTH] = length
    return -1


@kernel
def _copy_frames(table: np.ndarray, located: np.ndarray, starts: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> int:
    """Returns the position of the first frame that is not of its size, or -1."""
    for at in range(len(located)):
        size = sizes[at]
        if located[at, _SEGMENT] == NO_FRAME:
            clear_span(out, starts[at], size)
            continue
        if located[at, _LENGTH] != size:
            return at
        has_next = at + 1 < len(located) and located[at + 1, _SEGMENT] != NO_FRAME
        following = at + 1 if has_next else at
        segment, next_segment = array_in(table, located[at, _SEGMENT]), array_in(table, located[following, _SEGMENT])
        # Piece by piece, so that the next frame is on its way from memory all the while.
        for offset in range(0, size, _PIECE_BYTES):
            count = size - offset if size - offset < _PIECE_BYTES else _PIECE_BYTES
            prefetch_span(next_segment, located[following, _START] + offset, count)
            copy_span(out, starts[at] + offset, segment, located[at, _START] + offset, count)
    return -1
