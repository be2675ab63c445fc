"""Waiting for a lock by asking again and again. A call that blocks could neither time itself nor heed Ctrl-C."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from fastrl_lite import _interrupts

Result = TypeVar("Result")

_PAUSE_FRACTION = 1 / 16  # of the time waited so far, so that a short wait is not made much longer
_LONGEST_PAUSE_SECONDS = 0.02
_limit: ContextVar[float | None] = ContextVar("limit", default=None)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """For finalizers: a longer wait is a `TimeoutError`. None heeds Ctrl-C, which a finalizer would swallow."""
    token = _limit.set(seconds)
    try:
        yield
    finally:
        _limit.reset(token)


def check_wait(waited: float) -> None:
    """Raise if a wait of so many seconds must end."""
    limit = _limit.get()
    if limit is not None and waited > limit:
        raise TimeoutError(f"another writer kept its lock for {limit:g} seconds")
    if limit is None and waited > _interrupts.OVERDUE_SECONDS:
        _interrupts.check()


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
        check_wait(waited)
        if waited > long_wait_seconds and not is_long:
            is_long = True
            on_long_wait()
        time.sleep(min(waited * _PAUSE_FRACTION, _LONGEST_PAUSE_SECONDS))
