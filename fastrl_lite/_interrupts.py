"""Holding Ctrl-C back until it loses nothing.

Python raises `KeyboardInterrupt` between any two instructions: while a row is between two pipes, or inside a finalizer,
which swallows it. Within `with deferred:`, and while a chain of pipes makes an item, a Ctrl-C is only noted. It is
raised at the first of these:

- the end of the outermost such block, or when the item is made;
- a call of `check()`, which a long loop makes wherever it can stop safely;
- `FORCE_SECONDS` later, wherever the code then is, unless that is in a stage or in `never_forced`;
- a second Ctrl-C, so that nothing can hang.

Only the main thread hears of signals. In any other, all of this does nothing.
"""

import _thread
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TypeVar

from fastrl_lite._core.chain import Gate

OVERDUE_SECONDS = 0.2
FORCE_SECONDS = 1.0

Result = TypeVar("Result")


class _Deferral(Gate):
    def __init__(self) -> None:
        self._is_forcing = False  # the next signal is our own, not a second Ctrl-C
        self._has_been_raised = False
        self.may_force, self.main_thread = True, threading.main_thread().ident or 0
        os.register_at_fork(after_in_child=self._leave_in_child)

    def note_press(self, usual_handler: Callable[[int, FrameType | None], object], frame: FrameType | None) -> None:
        if self.pressed_at is None:
            self.pressed_at = time.monotonic()
            self._is_forcing = self._has_been_raised = False
            _thread.start_new_thread(self._force_later, (self.pressed_at,))  # `threading` takes locks to start one
            return
        is_forced, self._is_forcing = self._is_forcing, False
        if is_forced and not self.may_force:
            return
        self._has_been_raised = True
        usual_handler(signal.SIGINT, frame)
        # Reached only if that handler raises nothing. If it does, and a finalizer swallows it, it is raised again.
        self.pressed_at = None

    def check_overdue(self) -> None:
        """As `check`, but only for a Ctrl-C that `is_overdue`. Sources call it wherever they wait."""
        if self.pressed_at is not None and is_overdue():
            self.deliver()

    def _force_later(self, pressed_at: float) -> None:
        time.sleep(FORCE_SECONDS)
        while self.pressed_at == pressed_at and self.depth and not self._has_been_raised:
            self._is_forcing = True
            signal.pthread_kill(self.main_thread, signal.SIGINT)
            time.sleep(OVERDUE_SECONDS)

    def _leave_in_child(self) -> None:
        """A forked worker never reaches the end of the block that it was started in."""
        self.pressed_at, self.depth, self.may_force, self.main_thread = None, 0, True, _thread.get_ident()
        self.restore()


deferred = _Deferral()
check_overdue = deferred.check_overdue


def check() -> None:
    """Raise the Ctrl-C that is waiting, if there is one."""
    if deferred.pressed_at is not None:
        deferred.deliver()


def is_overdue() -> bool:
    """Whether a Ctrl-C has waited so long that the item in the making should be cut short or given up."""
    pressed_at = deferred.pressed_at
    if pressed_at is None or not deferred.in_main_thread():
        return False
    return deferred.may_force and time.monotonic() - pressed_at > OVERDUE_SECONDS


@contextmanager
def never_forced() -> Iterator[None]:
    """As `deferred`, for slow work that cannot be left half done. Only a second Ctrl-C gets through."""
    with deferred:
        before = deferred.may_force and deferred.in_main_thread()
        if before:
            deferred.may_force = False
        try:
            yield
        finally:
            if before:
                deferred.may_force = True


def call_unforced(function: Callable[..., Result], *arguments: object) -> Result:
    """As `never_forced`, at a fraction of its cost, for code that already runs within `deferred`."""
    if not (deferred.may_force and deferred.in_main_thread()):
        return function(*arguments)
    deferred.may_force = False
    try:
        return function(*arguments)
    finally:
        deferred.may_force = True
