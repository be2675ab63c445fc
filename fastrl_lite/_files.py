"""Files that several processes share, and that must outlast a kill."""

import errno
import fcntl
import mmap
import os
import shutil
import stat
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

import numpy as np

from fastrl_lite._process import after_fork
from fastrl_lite._waiting import retry_while_busy
from fastrl_lite.data.display import size_text
from fastrl_lite.errors import StorageError

Result = TypeVar("Result")
Bytes = bytes | bytearray | memoryview  # a view has one axis, and items of one byte

LONG_WAIT_SECONDS = 5.0  # for a lock, after which a warning says so
_EXCLUSIVE, _SHARED = fcntl.LOCK_EX | fcntl.LOCK_NB, fcntl.LOCK_SH | fcntl.LOCK_NB
_LARGEST_TRANSFER = 1 << 30  # macOS refuses to read or write 2 GiB in one call
_new_mode: ContextVar[int | None] = ContextVar("new_mode", default=None)


@contextmanager
def reported(path: Path | str) -> Iterator[None]:
    """Turn the system's errors into a `StorageError` that names the file."""
    try:
        yield
    except OSError as error:
        raise failure(path, error) from error


def failure(path: Path | str, error: OSError) -> StorageError:
    if error.errno == errno.ENOENT:
        return StorageError(f"{error.filename or path} is missing")
    message = f"cannot use {path}: {error.strerror or error}"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        message += " (the disk is full)"
    return StorageError(message)


class File:
    """An open file. Its errors are `StorageError`s that name it."""

    descriptor = -1

    def __init__(self, path: Path | str, flags: int, directory: "File | None" = None, mode: int | None = None) -> None:
        """With its open `directory`, it is found wherever that has moved to. A new file gets any `mode` given."""
        self.path = Path(path)
        if mode is None and flags & os.O_CREAT:
            mode = _new_mode.get()
        name, parent = (path, None) if directory is None else (self.path.name, directory.descriptor)
        with reported(path):
            self.descriptor = os.open(name, flags, 0o666 if mode is None else mode, dir_fd=parent)
        if mode is not None:
            with suppress(OSError):  # the umask may have narrowed it, and some file systems have no modes
                os.fchmod(self.descriptor, mode)

    def size(self) -> int:
        try:
            return os.lseek(self.descriptor, 0, os.SEEK_END)
        except OSError as error:
            raise failure(self.path, error) from error

    def check_size(self, nbytes: int) -> None:
        size = self.size()
        if size < nbytes:
            raise StorageError(f"{self.path} is cut short: it has {size:,} of {nbytes:,} bytes")

    def read(self, offset: int, into: bytearray | np.ndarray) -> None:
        """Fill all of `into`."""
        unfilled = as_bytes(into) if isinstance(into, np.ndarray) else memoryview(into)
        with reported(self.path):
            while unfilled:
                count = os.preadv(self.descriptor, [unfilled[:_LARGEST_TRANSFER]], offset)
                if not count:
                    raise StorageError(f"{self.path} is cut short")
                unfilled = unfilled[count:]
                offset += count

    def write(self, offset: int, data: Bytes) -> None:
        size = len(data)
        try:  # not `reported`, which would cost as much as a small write
            written = os.pwrite(self.descriptor, data, offset) if size <= _LARGEST_TRANSFER else 0
            while written < size:
                piece = memoryview(data)[written : written + _LARGEST_TRANSFER]
                written += os.pwrite(self.descriptor, piece, offset + written)
        except OSError as error:
            raise failure(self.path, error) from error

    def grow(self, size: int, reserve: bool = True) -> None:
        """Make the file at least `size` bytes long. With `reserve`, the disk must have room for all of them."""
        old_size = self.size()
        if old_size >= size:
            return
        with reported(self.path):
            if reserve:
                check_disk(self.path, size - old_size)
                try:
                    self.reserve(old_size, size - old_size)
                except StorageError:
                    os.ftruncate(self.descriptor, old_size)  # gives back what it did get
                    raise
            os.ftruncate(self.descriptor, size)

    def reserve(self, offset: int, nbytes: int) -> None:
        """Claim the disk for these bytes, where the system can."""
        if not hasattr(os, "posix_fallocate"):  # macOS
            return
        try:
            os.posix_fallocate(self.descriptor, offset, nbytes)
        except OSError as error:
            is_unsupported = error.errno in (errno.EOPNOTSUPP, errno.EINVAL)
            if not is_unsupported:
                raise failure(self.path, error) from error

    def has_holes(self) -> bool:
        status = os.fstat(self.descriptor)
        return status.st_blocks * 512 < status.st_size

    def is_gone(self) -> bool:
        """Whether it has been removed, or another file has taken its path. One that was only moved is not."""
        with reported(self.path):
            own = os.fstat(self.descriptor)
            with suppress(FileNotFoundError, NotADirectoryError):
                return not os.path.samestat(own, os.stat(self.path))
        return own.st_nlink == 0

    def sync(self) -> None:
        with reported(self.path):
            os.fsync(self.descriptor)
        if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync stops at the drive's cache
            with suppress(OSError, ValueError), mmap.mmap(self.descriptor, 0) as mapping:
                mapping.flush()  # nor is it promised to cover what was written through mappings
            with suppress(OSError):
                fcntl.fcntl(self.descriptor, fcntl.F_FULLFSYNC)

    def close(self) -> None:
        descriptor = self.descriptor
        self.descriptor = -1  # first, so that an interruption cannot lead to closing it twice
        if descriptor >= 0:
            os.close(descriptor)

    def __enter__(self) -> "File":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __del__(self) -> None:
        if os is not None:  # it may be gone as the interpreter ends
            self.close()


def mode_of(*paths: Path) -> int | None:
    """The permissions that all of these files give. None if none of them exists."""
    shared = None
    for path in paths:
        with suppress(OSError):
            shared = stat.S_IMODE(path.stat().st_mode) & (0o777 if shared is None else shared)
    return shared


@contextmanager
def creating_with(mode: int | None) -> Iterator[None]:
    """New `File`s get these permissions from the start, and stay writable by their owner."""
    token = _new_mode.set(None if mode is None else mode | 0o600)
    try:
        yield
    finally:
        _new_mode.reset(token)


def as_bytes(array: np.ndarray) -> memoryview:
    """A contiguous array, in place."""
    return array.data.cast("B") if array.size else memoryview(b"")


class LockedFile:
    """A file that processes take turns on. The kernel frees the lock when its holder dies.

    Threads take turns too if each has its own `LockedFile`. Those that share one need a lock of their own around it.
    """

    def __init__(self, path: Path | str, flags: int) -> None:
        self.path = Path(path)
        self._flags = flags
        self.file: File | None = None  # the one that is locked, while it is open
        self._start_afresh()
        after_fork(self, LockedFile._start_afresh)

    def _start_afresh(self) -> None:
        # A forked child shares the lock of an inherited descriptor, and would keep it alive for a killed parent.
        self.close()
        self._is_held = False

    def open(self) -> File:
        """The file that is locked. A forked child opens its own."""
        self.file = self.file or File(self.path, self._flags)
        return self.file

    def hold(self, exclusive: bool, action: Callable[[File], Result]) -> Result:
        """Call `action(file)` under the lock. With a context manager, Ctrl-C could slip past the release."""
        file = self.open()
        if self._is_held:  # further up the stack
            return action(file)
        try:
            self._is_held = True
            operation = _EXCLUSIVE if exclusive else _SHARED
            try:
                fcntl.flock(file.descriptor, operation)
            except BlockingIOError:
                _wait_for_lock(file, operation)
            return action(file)
        finally:
            self._is_held = False
            if file.descriptor >= 0:
                fcntl.flock(file.descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        if self.file is not None:
            self.file.close()
        self.file = None


def _wait_for_lock(file: File, operation: int) -> None:
    message = f"still waiting for the process that is writing {file.path}: is it stopped?"
    retry_while_busy(
        lambda: fcntl.flock(file.descriptor, operation),
        is_busy=lambda error: isinstance(error, BlockingIOError),
        long_wait_seconds=LONG_WAIT_SECONDS,
        on_long_wait=lambda: warnings.warn(message, stacklevel=2),
    )


@contextmanager
def replacing(path: Path, sync: bool = True) -> Iterator[File]:
    """A file that takes the place and the mode of `path` in one step, once it is whole. Callers must not overlap."""
    draft = path.with_name(path.name + ".new")
    try:
        with suppress(OSError):
            draft.unlink()  # left by a kill, and perhaps read-only
        with File(draft, os.O_RDWR | os.O_CREAT | os.O_TRUNC, mode=mode_of(path)) as file:
            yield file
            if sync:
                file.sync()
        with reported(path):
            os.replace(draft, path)
    finally:
        with suppress(OSError):
            draft.unlink()
    if sync:
        sync_path(path.parent)


def sync_path(path: Path) -> None:
    with File(path, os.O_RDONLY) as file:
        file.sync()


def check_disk(path: Path, nbytes: int) -> None:
    existing = next(place for place in (path, *path.absolute().parents) if place.exists())
    free = shutil.disk_usage(existing).free
    if nbytes > free:
        raise StorageError(
            f"{path} needs {size_text(nbytes)} for its capacity, but the disk has only {size_text(free)} of free space"
        )


def _free_memory() -> int:
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, IndexError):
        kibibytes = Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]
        free = int(kibibytes) * 1024
    with suppress(OSError, ValueError):
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))  # a container's limit
    return free


def check_memory(nbytes: int) -> None:
    free = _free_memory()
    if nbytes > free:
        raise StorageError(
            f"this capacity needs {size_text(nbytes)} of memory, but only {size_text(free)} is free; "
            "lower it, or keep the rows in a directory"
        )
