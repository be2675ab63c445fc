"""Keeping Ctrl-C for a moment at which it loses nothing.

Python raises `KeyboardInterrupt` between any two instructions: while a row is between two pipes, or inside a finalizer,
which swallows it. Within `with deferred:`, a Ctrl-C is only noted. It is raised at the first of these:

- the end of the outermost such block;
- a call of `check()`, which a long loop makes wherever it can stop safely;
- `FORCE_SECONDS` later, wherever the code then is, unless it has turned `permission.may_force` off;
- a second Ctrl-C, so that nothing can hang.

Only the main thread hears of signals. In any other, all of this does nothing.
"""

import _signal  # `signal` itself converts each handler to an enum, which costs more than writing a row
import _thread
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TypeVar

OVERDUE_SECONDS = 0.2
FORCE_SECONDS = 1.0

Handler = Callable[[int, FrameType | None], object]
Result = TypeVar("Result")


class _Permission(threading.local):
    may_force = True


permission = _Permission()  # each thread has its own, and only the main thread's counts


class _Deferral:
    def __init__(self) -> None:
        self.pressed_at: float | None = None  # of the Ctrl-C that is waiting
        self._is_forcing = False  # the next signal is our own, not a second Ctrl-C
        self._has_been_raised = False
        self._depth = 0
        self._usual: Handler = _signal.default_int_handler
        self._own: Handler = self._note
        self._is_installed = False
        self._main_thread = threading.main_thread().ident or 0
        os.register_at_fork(after_in_child=self._leave_in_child)

    def __enter__(self) -> None:
        if _thread.get_ident() != self._main_thread:
            return
        if not self._depth:
            self.pressed_at = None
            usual = _signal.getsignal(_signal.SIGINT)
            self._is_installed = callable(usual)  # or else Ctrl-C is ignored, or ends the process
            if callable(usual) and usual is not self._own:
                self._usual = usual
                _signal.signal(_signal.SIGINT, self._own)
        self._depth += 1

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if _thread.get_ident() != self._main_thread or not self._depth:
            return
        self._depth -= 1
        if self._depth or not self._is_installed:
            return
        found = _signal.signal(_signal.SIGINT, self._usual)
        if found is not self._own:  # code in the block has set a handler of its own
            _signal.signal(_signal.SIGINT, found)
        if kind is KeyboardInterrupt:
            self.pressed_at = None
        elif self.pressed_at is not None:
            self.deliver()

    def is_active(self) -> bool:
        """Whether a block is open in the main thread. Another inside it would change nothing."""
        return self._depth > 0

    def deliver(self) -> None:
        if _thread.get_ident() == self._main_thread:
            self.pressed_at = None
            self._usual(_signal.SIGINT, None)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.pressed_at is None and self._depth:
            self.pressed_at = time.monotonic()
            self._is_forcing = self._has_been_raised = False
            _thread.start_new_thread(self._force_later, (self.pressed_at,))  # `threading` takes locks to start one
            return
        is_forced, self._is_forcing = self._is_forcing, False
        if is_forced and not permission.may_force:
            return
        self._has_been_raised = True
        self._usual(number, frame)
        # Reached only if that handler raises nothing. If it does, and a finalizer swallows it, it is raised again.
        self.pressed_at = None

    def _force_later(self, pressed_at: float) -> None:
        time.sleep(FORCE_SECONDS)
        while self.pressed_at == pressed_at and self._depth and not self._has_been_raised:
            self._is_forcing = True
            _signal.pthread_kill(self._main_thread, _signal.SIGINT)
            time.sleep(OVERDUE_SECONDS)

    def _leave_in_child(self) -> None:
        """A forked worker never reaches the end of the block that it was started in."""
        if _signal.getsignal(_signal.SIGINT) is self._own:
            _signal.signal(_signal.SIGINT, self._usual)
        self.pressed_at, self._depth, permission.may_force = None, 0, True
        self._main_thread = _thread.get_ident()


deferred = _Deferral()


def check() -> None:
    """Raise the Ctrl-C that is waiting, if there is one."""
    if deferred.pressed_at is not None:
        deferred.deliver()


def is_overdue() -> bool:
    """Whether a Ctrl-C has waited so long that the item in the making should be cut short or given up."""
    pressed_at = deferred.pressed_at
    if pressed_at is None or threading.current_thread() is not threading.main_thread():
        return False
    return permission.may_force and time.monotonic() - pressed_at > OVERDUE_SECONDS


def check_overdue() -> None:
    """As `check`, at the start of a pipeline: the exception passes through every pipe, though none of ours minds."""
    if deferred.pressed_at is not None and is_overdue():
        deferred.deliver()


@contextmanager
def never_forced() -> Iterator[None]:
    """As `deferred`, for slow work that cannot be left half done. Only a second Ctrl-C gets through."""
    with deferred:
        before, permission.may_force = permission.may_force, False
        try:
            yield
        finally:
            permission.may_force = before


def call_unforced(function: Callable[..., Result], *arguments: object) -> Result:
    """As `never_forced`, at a fraction of its cost, for code that already runs within `deferred`."""
    before, permission.may_force = permission.may_force, False
    try:
        return function(*arguments)
    finally:
        permission.may_force = before
