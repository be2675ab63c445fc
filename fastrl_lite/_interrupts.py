"""Keeping Ctrl-C out of the few steps that it would leave half done."""

import _signal  # `signal` itself converts each handler to an enum, which costs more than writing a row
from collections.abc import Callable
from typing import Any

_WAITS = ("select", "wait")  # the standard library's functions that block, and have changed nothing yet


def uninterrupted(action: Callable[[], Any], may_wait: bool = True) -> None:
    """Call `action`, and hold a Ctrl-C back until it has returned.

    A second Ctrl-C gets through at once; with `may_wait`, so does one that finds `action` merely waiting.
    """
    usual: Any = _signal.getsignal(_signal.SIGINT)
    held: list[Any] = []

    def hold_back(number: int, frame: Any) -> None:
        if held or (may_wait and frame is not None and frame.f_code.co_name in _WAITS):
            held.clear()
            usual(number, frame)
        else:
            held.append(frame)

    try:
        holding = callable(usual) and _signal.signal(_signal.SIGINT, hold_back)
    except ValueError:  # only the main thread hears of signals
        holding = False
    try:
        action()
    finally:
        if holding:
            _signal.signal(_signal.SIGINT, usual)
        if held:
            usual(_signal.SIGINT, held[0])
