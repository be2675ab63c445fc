"""Files that several processes share, and that must outlast a kill."""

import errno
import fcntl
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from fastrl_lite._process import after_fork
from fastrl_lite.data.display import size_text
from fastrl_lite.errors import StorageError

Result = TypeVar("Result")


@contextmanager
def reported(path: Any) -> Iterator[None]:
    """Turn the system's errors into a `StorageError` that names the file."""
    try:
        yield
    except OSError as error:
        raise failure(path, error) from error


def failure(path: Any, error: OSError) -> StorageError:
    if error.errno == errno.ENOENT:
        return StorageError(f"{error.filename or path} is missing")
    full = " (the disk is full)" if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
    return StorageError(f"cannot use {path}: {error.strerror or error}{full}")


class File:
    """An open file. Writes go through `pwrite`, which reports a full disk where a mapping would raise SIGBUS."""

    descriptor = -1

    def __init__(self, path: Path | str, flags: int) -> None:
        self.path = Path(path)
        with reported(path):
            self.descriptor = os.open(path, flags, 0o666)

    def size(self) -> int:
        return os.lseek(self.descriptor, 0, os.SEEK_END)

    def read(self, offset: int, into: Any) -> None:
        view = memoryview(into).cast("B")
        with reported(self.path):
            while view:
                if not (count := os.preadv(self.descriptor, [view], offset)):
                    raise StorageError(f"{self.path} is cut short")
                view, offset = view[count:], offset + count

    def write(self, offset: int, data: Any) -> None:
        """Write bytes or a contiguous array."""
        try:
            written = os.pwrite(self.descriptor, data, offset)
            while written < (len(data) if type(data) is bytes else data.nbytes):
                written += os.pwrite(self.descriptor, memoryview(data).cast("B")[written:], offset + written)
        except OSError as error:
            raise failure(self.path, error) from error

    def grow(self, size: int, reserve: bool = True) -> None:
        """Make the file at least `size` bytes long. With `reserve`, the disk must have room for all of them."""
        if (before := self.size()) >= size:
            return
        if reserve:
            check_disk(self.path, size - before)
        with reported(self.path):
            try:
                if reserve and hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(self.descriptor, before, size - before)
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                    os.ftruncate(self.descriptor, before)
                    raise
            os.ftruncate(self.descriptor, size)

    def sync(self) -> None:
        with reported(self.path):
            os.fsync(self.descriptor)
        if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync stops at the drive's cache
            with suppress(OSError):
                fcntl.fcntl(self.descriptor, fcntl.F_FULLFSYNC)

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def __enter__(self) -> "File":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __del__(self) -> None:
        if os is not None:  # it may be gone as the interpreter ends
            self.close()


class LockedFile:
    """A file that threads and processes take turns on. The kernel frees the lock when its holder dies."""

    def __init__(self, path: Path | str, flags: int) -> None:
        self.path, self._flags = Path(path), flags
        self._file: File | None = None
        self._start_afresh()
        after_fork(self, LockedFile._start_afresh)

    def _start_afresh(self) -> None:
        # A forked child shares the lock of an inherited descriptor, and would keep it alive for a killed parent.
        self.close()
        self._threads, self._held = threading.RLock(), False

    def hold(self, exclusive: bool, action: Callable[..., Result], *arguments: Any) -> Result:
        """Call `action(file, *arguments)` under the lock.

        A context manager would cost more than the lock does, and Ctrl-C could slip past its exit.
        """
        with self._threads:
            file = self._file = self._file or File(self.path, self._flags)
            if self._held:
                return action(file, *arguments)
            try:
                self._held = True
                fcntl.flock(file.descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
                return action(file, *arguments)
            finally:
                self._held = False
                if file.descriptor >= 0:
                    fcntl.flock(file.descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None


@contextmanager
def replacing(path: Path, sync: bool = True) -> Iterator[File]:
    """A file that takes the place of `path` in one step, once it is whole. Callers must not overlap."""
    draft = path.with_name(path.name + ".new")
    try:
        with File(draft, os.O_RDWR | os.O_CREAT | os.O_TRUNC) as file:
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
    if nbytes > (free := shutil.disk_usage(existing).free):
        raise StorageError(
            f"{path} needs {size_text(nbytes)} for its capacity, but the disk has only {size_text(free)} of free space"
        )


def check_memory(nbytes: int) -> None:
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, IndexError):
        free = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024
    with suppress(OSError, ValueError):
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))  # a container's limit
    if nbytes > free:
        raise StorageError(
            f"this capacity needs {size_text(nbytes)} of memory, but only {size_text(free)} is free; "
            "lower it, or keep the rows in a directory"
        )
