"""An object in a child process, whose methods the parent calls. The child cannot outlive its parent."""

import contextlib
import fcntl
import multiprocessing
import multiprocessing.util
import os
import pickle
import select
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import cloudpickle

from fastrl_lite._process import after_fork

_CLOSE_SECONDS = 5.0  # for the object's `close`, before its process is killed
_NOTHING = pickle.dumps((None, None))  # the reply with no result and no error
_CHECK_MILLISECONDS = 200  # between checks that it is alive: its own children may keep its socket open


class Child:
    """Serves `make(*arguments)`, which is closed when this is stopped or dropped. `label` names the process in errors.

    The process is no daemon, so it may start others.
    """

    def __init__(self, label: str, make: Callable[..., Any], *arguments: object) -> None:
        self.label, self.is_running, self.is_busy = label, True, False
        self._connection, connection = multiprocessing.Pipe()
        lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
        after_fork(self, Child._disown)
        self._process = multiprocessing.Process(target=_serve, args=(connection, lifeline, make, arguments))
        with connection, lifeline:
            self._process.start()
        parts = self._process, self._connection, self._lifeline
        self._finalize = multiprocessing.util.Finalize(self, _stop, parts, exitpriority=0)
        self._readable = select.poll()
        self._readable.register(self._connection, select.POLLIN)

    def _disown(self) -> None:
        """Runs in a fork of the parent, whose copies of these connections would keep the child alive."""
        self.is_running = False
        self._connection.close()
        self._lifeline.close()

    def send(self, request: tuple[object, ...]) -> None:
        self.is_busy = True
        with contextlib.suppress(ConnectionError):  # `receive` reports it
            self._connection.send_bytes(pickle.dumps(request))

    def receive(self) -> tuple[Any, BaseException | None]:
        """The result of the last request, or its error."""
        while not (is_ready := self.is_ready(_CHECK_MILLISECONDS)) and self._process.is_alive():
            pass
        try:
            reply = self._connection.recv_bytes() if is_ready else None
        except (EOFError, OSError):
            reply = None
        self.is_busy = False
        if reply is not None:
            return pickle.loads(reply)
        self.stop()
        code = self._process.exitcode or 0
        cause = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
        return None, RuntimeError(f"{self.label} {cause}. Iterate again to start a new one, with new episodes.")

    def is_ready(self, milliseconds: int = 0) -> bool:
        return bool(self._readable.poll(milliseconds))

    def stop(self) -> None:
        if self.is_running and self.is_busy:
            self._process.kill()
        self.is_running = self.is_busy = False
        self._finalize()


def call_all(children: Sequence[Child], requests: Sequence[tuple[object, ...]]) -> list[Any]:
    """Have each child run `(method, *arguments)`, all at once, and return the results or raise the first error.

    At a Ctrl-C, those that have not answered are killed, since they may never.
    """
    child, replies = None, []
    try:
        for child, request in zip(children, requests):
            child.send(request)
        for child in children:
            replies.append(child.receive())
    except BaseException:
        for other in children:
            if other.is_busy and other is not child and other.is_ready():
                other.receive()
            elif other.is_busy:
                other.stop()
        raise
    for _, error in replies:
        if error is not None:
            raise error
    return [result for result, _ in replies]


def _stop(process: BaseProcess, connection: Connection, lifeline: Connection) -> None:
    try:
        connection.close()
        process.join(_CLOSE_SECONDS)
    finally:
        lifeline.close()
        process.kill()
        process.join()


def _serve(
    connection: Connection, lifeline: Connection, make: Callable[..., Any], arguments: tuple[object, ...]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _die_with_parent(lifeline)
    with contextlib.closing(make(*arguments)) as served, contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, *given = pickle.loads(connection.recv_bytes())
            try:
                result = getattr(served, method)(*given)
                reply = _NOTHING if result is None else cloudpickle.dumps((result, None))
            except BaseException as error:
                reply = _pickle_error(error)
            connection.send_bytes(reply)


def _die_with_parent(lifeline: Connection) -> None:
    """Have this process and its own children killed once the lifeline closes, as it does however the parent ends."""
    os.setpgid(0, 0)
    if sys.platform == "linux":  # the kernel does it then, even while compiled code hangs and holds the GIL
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        lifeline.poll(None)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _pickle_error(error: BaseException) -> bytes:
    """With its traceback as a note. One that would not survive pickling arrives as a `RuntimeError`."""
    note = f"It was raised in an env's process:\n{''.join(traceback.format_exception(error))}"
    try:
        copy = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(note)
    return cloudpickle.dumps((None, copy))
