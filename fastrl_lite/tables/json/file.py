"""How writers and readers share a JSON file.

Writers take turns under a `flock`. Readers take no lock, so a stopped one delays nobody. An append that fails is
undone, so they must not see one that is under way. Its writer therefore announces where it began, by locking the byte
at that offset in a region far past any data. Readers only ask the kernel about that lock, which ends with its holder.
Where there are no such locks, a reader takes a shared `flock` instead.
"""

import fcntl
import io
import os
import stat
import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple, TypeVar

from fastrl_lite._files import File, LockedFile
from fastrl_lite.errors import StorageError

Result = TypeVar("Result")

_ANNOUNCEMENTS = 1 << 62  # where that region begins
_RANGE_LOCK = struct.Struct("hhqqi4x")  # Linux's `struct flock`: type, whence, start, length, pid
_CLOCK_TICK_SECONDS = 0.02  # at the most, of the clock that stamps files


class Stamp(NamedTuple):
    """Changes whenever anyone writes to the file."""

    inode: int
    size: int
    modified_ns: int

    @staticmethod
    def of(file: File) -> "Stamp":
        status = os.fstat(file.descriptor)
        return Stamp(status.st_ino, status.st_size, status.st_mtime_ns)


class Content(NamedTuple):
    """The first `size` bytes of a file."""

    file: File
    size: int

    def read(self, offset: int, nbytes: int) -> bytes:
        return os.pread(self.file.descriptor, max(0, min(nbytes, self.size - offset)), offset)

    def open(self, offset: int) -> io.BufferedReader:
        return io.BufferedReader(_ContentStream(self, offset))


class _ContentStream(io.RawIOBase):
    def __init__(self, content: Content, offset: int) -> None:
        self._content = content
        self._offset = offset

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True  # or a text stream refuses to `tell`

    def tell(self) -> int:
        return self._offset

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._content.read(self._offset, len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


def read_settled(path: str, action: Callable[[Content], Result]) -> Result:
    """Call `action` with what the file holds, less any append that is under way. It may be called again."""
    with _opened(path, os.O_RDONLY, "read") as lock:
        file = lock.open()
        while True:
            stamp = Stamp.of(file)
            try:
                announced = _announced_offset(file)
            except NotImplementedError:
                return lock.hold(False, lambda file: action(Content(file, file.size())))
            if announced is not None:
                return action(Content(file, announced))
            content = Content(file, stamp.size)
            ends_in_newline = content.read(max(0, stamp.size - 1), 1) == b"\n"
            if Stamp.of(file) != stamp:
                continue  # that size may be from the middle of an append
            result = action(content)
            if ends_in_newline or Stamp.of(file) == stamp:  # a writer may replace a cut line, but no whole one
                return result


def as_only_writer(path: str, action: Callable[[File], Result]) -> Result:
    """Call `action(file)` while nobody else writes."""
    with _opened(path, os.O_RDWR | os.O_APPEND, "write to") as lock:
        return lock.hold(True, action)


@contextmanager
def _opened(path: str, access: int, verb: str) -> Iterator[LockedFile]:
    """Anew each time, since the file may have been replaced."""
    try:
        with closing(LockedFile(path, access | os.O_NONBLOCK)) as lock:  # opening a named pipe would block
            if not stat.S_ISREG(os.fstat(lock.open().descriptor).st_mode):
                raise StorageError(f"{path} is not a regular file")
            yield lock
    except OSError as error:
        raise StorageError(f"cannot {verb} {path}: {error.strerror or error}") from error


def replace_end(file: File, offset: int, data: bytes) -> None:
    """Put `data` in place of what follows `offset`. Readers see all of it or, on an error, the file as it was."""
    old_end = Content(file, file.size()).read(offset, sys.maxsize)
    try:
        _announce(file, offset, fcntl.F_RDLCK)
        if old_end:
            os.ftruncate(file.descriptor, offset)
        _append(file, data)
        if not os.path.samestat(os.fstat(file.descriptor), os.stat(file.path)):
            raise StorageError(f"{file.path} was replaced during this write, which stored nothing; try again")
    except BaseException:
        os.ftruncate(file.descriptor, offset)
        with suppress(OSError):
            _append(file, old_end)
        time.sleep(_CLOCK_TICK_SECONDS)  # so that the next append cannot have the stamp that this one had
        raise
    finally:
        _announce(file, offset, fcntl.F_UNLCK)


def _append(file: File, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        written = os.write(file.descriptor, rest)
        rest = rest[written:]


def _announce(file: File, offset: int, lock_type: int) -> None:
    if sys.platform == "linux":
        with suppress(OSError):  # readers then cannot ask either
            lock = _RANGE_LOCK.pack(lock_type, os.SEEK_SET, _ANNOUNCEMENTS + offset, 1, 0)
            fcntl.fcntl(file.descriptor, fcntl.F_OFD_SETLK, lock)


def _announced_offset(file: File) -> int | None:
    """Where the append that is under way began, if there is one. NotImplementedError if the system cannot say."""
    if sys.platform != "linux":
        raise NotImplementedError
    question = _RANGE_LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, _ANNOUNCEMENTS, 0, 0)
    try:
        lock_type, _, start, _, _ = _RANGE_LOCK.unpack(fcntl.fcntl(file.descriptor, fcntl.F_OFD_GETLK, question))
    except OSError as error:
        raise NotImplementedError from error
    if lock_type == fcntl.F_UNLCK:
        return None
    if start < _ANNOUNCEMENTS:  # NFS turns the writer's `flock` into a lock on every byte
        raise NotImplementedError
    return start - _ANNOUNCEMENTS
