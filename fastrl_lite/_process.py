"""What an object needs to know about the process that it finds itself in."""

import os
import shutil
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

Owner = TypeVar("Owner")

_fork_handlers: "weakref.WeakKeyDictionary[object, Callable[[Any], None]]" = weakref.WeakKeyDictionary()


def after_fork(owner: Owner, handler: Callable[[Owner], None]) -> None:
    """Call `handler(owner)` in each forked child, for as long as `owner` lives."""
    _fork_handlers[owner] = handler


def _run_fork_handlers() -> None:
    for owner, handler in list(_fork_handlers.items()):
        handler(owner)


os.register_at_fork(after_in_child=_run_fork_handlers)


class _Janitor:
    """A shell that removes this process's scratch root once the process has ended, even by kill -9.

    It waits on a pipe whose other end, the lifeline, only this process holds. The kernel closes that however we end.
    """

    def __init__(self) -> None:
        self._lifeline: int | None = None
        self._start_afresh()
        after_fork(self, _Janitor._start_afresh)

    def _start_afresh(self) -> None:
        if self._lifeline is not None:
            os.close(self._lifeline)  # a child that kept it would keep its parent's files alive
        self._lifeline = None
        self._root = ""
        self._lock = threading.Lock()

    def root(self) -> str:
        with self._lock:
            if self._lifeline is None:
                self._start_shell()
            os.makedirs(self._root, mode=0o700, exist_ok=True)
            return self._root

    def _start_shell(self) -> None:
        in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        self._root = tempfile.mkdtemp(prefix="fastrl_lite-", dir=in_memory)
        watched, self._lifeline = os.pipe()
        # A background job loses its standard input, so the pipe is kept as descriptor 3.
        script = 'exec 3<&0; (read line <&3; rm -rf -- "$1") &'
        subprocess.run(
            ["/bin/sh", "-c", script, "janitor", self._root],
            stdin=watched,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath},
            start_new_session=True,
            check=True,
        )
        os.close(watched)


_janitor = _Janitor()


def scratch_directory(owner: object) -> tuple[Path, Callable[[], object]]:
    """A directory in shared memory that lasts as long as `owner` and this process, and a call to remove it sooner."""
    path = Path(tempfile.mkdtemp(dir=_janitor.root()))
    return path, weakref.finalize(owner, _remove_if_creator, path, os.getpid())


def _remove_if_creator(path: Path, creator: int) -> None:
    if os.getpid() == creator:
        shutil.rmtree(path, ignore_errors=True)
