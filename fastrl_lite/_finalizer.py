"""Flushing a handle that nobody closed: when it is dropped, or when its process exits."""

import atexit
import contextvars
import logging
import math
import multiprocessing.util
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from fastrl_lite._waiting import time_limit

Handle = TypeVar("Handle")

WAIT_SECONDS = 5.0  # for a lock, whose holder may be stopped, or be the very code that the collector interrupted
_NOT_FLUSHED = "%s was not closed, and could not be flushed: %s"

_pending: "dict[Finalizer, object]" = {}
_exit_hook: multiprocessing.util.Finalize | None = None
_log = logging.getLogger("fastrl_lite")


class Finalizer:
    """Calls `flush(handle)` once, only in this process: from the handle's `__del__`, which must `run` it, or at exit.

    Unlike `weakref.finalize` it holds nothing of the handle but `resources`, so a sampler that refers to its own buffer
    keeps nothing alive. `resources` has the open files, which the collector could otherwise close before the flush.
    A failure is logged in one line, since nobody could catch it, unless `path` or its directory has been removed.

    The collector may run while this very thread holds the lock through another handle. So a dropped handle that cannot
    get its lock goes on waiting in a thread. At exit a wait is bounded, unless the flush `must_finish`.
    """

    def __init__(
        self,
        handle: Handle,
        flush: Callable[[Handle], object],
        path: str | os.PathLike[str] | None,
        resources: object = None,
        lock: "threading.RLock | None" = None,
        must_finish: bool = False,
    ) -> None:
        self._handle: Callable[[], Any] = weakref.ref(handle)
        self._flush: Callable[[Any], object] | None = flush
        self._path, self._lock, self.process = path, lock or threading.RLock(), os.getpid()
        self._directory, self._must_finish = _directory_of(path), must_finish
        self._retry: threading.Thread | None = None
        _pending[self] = resources
        _hook_exit()

    def run(self, dropped: object = None) -> None:
        """Flush the `dropped` handle. With none, the process is exiting: flush the live handle, or await a retry."""
        flush, self._flush = self._flush, None
        handle = self._handle() if dropped is None else dropped
        if os.getpid() != self.process:
            self.cancel()
        elif flush is not None and handle is not None:
            seconds = math.inf if self._must_finish and dropped is None else WAIT_SECONDS
            # Python 3.11 may collect garbage inside `ContextVar.set`, as in `np.errstate`, and crashes if a finalizer
            # then sets a variable of the same context. A flush sets some, so it gets a copy.
            contextvars.copy_context().run(self._try, flush, handle, seconds, may_retry=dropped is not None)
        elif self._retry is not None and dropped is None:
            self._retry.join(None if self._must_finish else WAIT_SECONDS)
            if self._retry.is_alive():
                _log.error(_NOT_FLUSHED, self._retry.name, "another writer keeps its lock")
            self.cancel()  # or each exit hook would wait again

    def cancel(self) -> None:
        self._flush = None
        _pending.pop(self, None)

    def _try(self, flush: Callable[[Any], object], handle: object, seconds: float, may_retry: bool = False) -> None:
        name = f"a {type(handle).__name__}"
        try:
            self._flush_in_time(flush, handle, seconds)
        except Exception as error:
            if may_retry and TimeoutError in (type(error), type(error.__cause__)):
                self._retry = threading.Thread(None, self._try, name, (flush, handle, math.inf), daemon=True)
                self._retry.start()
                return
            if _directory_of(self._path) == self._directory:
                _log.error(_NOT_FLUSHED, name, error)
        self.cancel()

    def _flush_in_time(self, flush: Callable[[Any], object], handle: object, seconds: float) -> None:
        is_retry = threading.current_thread() is self._retry
        if not self._lock.acquire(timeout=-1 if is_retry else WAIT_SECONDS):
            raise TimeoutError("another thread is still using it")
        try:
            with time_limit(seconds):
                flush(handle)
        finally:
            self._lock.release()


def _directory_of(path: str | os.PathLike[str] | None) -> int | None:
    """The inode of the directory that has `path`, or None if there is no such path."""
    with suppress(OSError):
        if path is not None and os.path.exists(path):
            return os.stat(os.path.dirname(path)).st_ino
    return None


def _hook_exit() -> None:
    """Late, so that it runs before the exit handlers that remove drafts and temporary directories."""
    global _exit_hook
    if _exit_hook is None or not _exit_hook.still_active():  # a child drops it, after it has unpickled its arguments
        _exit_hook = multiprocessing.util.Finalize(None, _run_all, exitpriority=0)  # a forked child skips `atexit`
        weakref.finalize(_run_all, int)  # makes `weakref` register its own handler first
        atexit.register(_run_all)


def _run_all() -> None:
    for finalizer in list(_pending):
        finalizer.run()
