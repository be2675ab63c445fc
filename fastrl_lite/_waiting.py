"""Waiting for a lock by asking again and again. A call that blocks could neither time itself nor heed Ctrl-C."""

import time
from collections.abc import Callable
from typing import TypeVar

from fastrl_lite import _interrupts

Result = TypeVar("Result")

_PAUSE_FRACTION = 1 / 16  # of the time waited so far, so that a short wait is not made much longer
_LONGEST_PAUSE_SECONDS = 0.02


def retry_while_busy(
    attempt: Callable[[], Result],
    is_busy: Callable[[Exception], bool],
    long_wait_seconds: float,
    on_long_wait: Callable[[], None],
) -> Result:
    """Repeat `attempt` for as long as its error `is_busy`. `on_long_wait` is called once, and may raise to give up."""
    started = time.monotonic()
    is_long = False
    while True:
        try:
            return attempt()
        except Exception as error:
            if not is_busy(error):
                raise
        waited = time.monotonic() - started
        if waited > long_wait_seconds and not is_long:
            is_long = True
            on_long_wait()
        if waited > _interrupts.OVERDUE_SECONDS:
            _interrupts.check()
        time.sleep(min(waited * _PAUSE_FRACTION, _LONGEST_PAUSE_SECONDS))
