"""Flushing a handle that nobody closed: when it is dropped, or when its process exits."""

import atexit
import logging
import multiprocessing.util
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from fastrl_lite._waiting import time_limit

Handle = TypeVar("Handle")

WAIT_SECONDS = 5.0  # for a lock, whose holder may be stopped, or be the very code that the collector interrupted

_pending: "dict[Finalizer, object]" = {}
_hooked_process = 0


class Finalizer:
    """Calls `flush(handle)` once, only in this process: from the handle's `__del__`, which must `run` it, or at exit.

    Unlike `weakref.finalize` it holds nothing of the handle but `resources`, so a sampler that refers to its own buffer
    keeps nothing alive. `resources` has the open files, which the collector could otherwise close before the flush.
    A failure is logged in one line, since nobody could catch it, unless `path` has been removed.
    """

    def __init__(
        self,
        handle: Handle,
        flush: Callable[[Handle], object],
        path: str | os.PathLike[str] | None,
        resources: object = None,
        lock: "threading.RLock | None" = None,
    ) -> None:
        self._handle: weakref.ref[Any] = weakref.ref(handle)
        self._flush: Callable[[Any], object] | None = flush
        self._path, self._lock, self._process = path, lock or threading.RLock(), os.getpid()
        _pending[self] = resources
        _hook_exit()

    def run(self, handle: object = None) -> None:
        flush, self._flush = self._flush, None
        if flush is None:
            return
        handle = self._handle() if handle is None else handle
        try:
            if handle is not None and os.getpid() == self._process:
                self._flush_in_time(flush, handle)
        except Exception as error:
            if self._path is None or os.path.exists(self._path):
                logging.getLogger("fastrl_lite").error(
                    "a %s was not closed, and could not be flushed: %s", type(handle).__name__, error
                )
        finally:
            self.cancel()

    def cancel(self) -> None:
        self._flush = None
        _pending.pop(self, None)

    def _flush_in_time(self, flush: Callable[[Any], object], handle: object) -> None:
        if not self._lock.acquire(timeout=WAIT_SECONDS):
            raise TimeoutError("another thread is still using it")
        try:
            with time_limit(WAIT_SECONDS):
                flush(handle)
        finally:
            self._lock.release()


def _hook_exit() -> None:
    """Late, so that it runs before the exit handlers that remove drafts and temporary directories."""
    global _hooked_process
    if _hooked_process != os.getpid():
        _hooked_process = os.getpid()
        weakref.finalize(_run_all, int)  # makes `weakref` register its own handler first
        atexit.register(_run_all)
        multiprocessing.util.Finalize(None, _run_all, exitpriority=0)  # a forked child skips `atexit`


def _run_all() -> None:
    for finalizer in list(_pending):
        finalizer.run()
