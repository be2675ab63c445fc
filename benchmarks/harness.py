"""Timing rivals in turn, so that the machine's noise falls on all of them alike."""

import gc
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym

from fastrl_lite import ReplayBuffer

OURS = "fastrl_lite"
ROUNDS = 9
Rival = Callable[[], float]  # does one round of work, and returns its rate
Result = dict[str, Any]


class Busy(gym.Wrapper):
    """CartPole that burns `seconds` of processor time a step. A sleep would leave room to hide overheads in."""

    def __init__(self, seconds: float = 0.0005) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self.seconds = seconds

    def step(self, action: Any) -> Any:
        until = time.thread_time() + self.seconds
        while time.thread_time() < until:
            pass
        return super().step(action)


def timed(work: Callable[[], Any], units: int) -> float:
    """Units a second."""
    gc.collect()
    start = time.perf_counter()
    work()
    return units / (time.perf_counter() - start)


def repeating(call: Callable[[], Any], times: int) -> Rival:
    def work() -> None:
        for _ in range(times):
            call()

    return lambda: timed(work, times)


def race(
    work: str, unit: str, rivals: dict[str, Rival], targets: dict[str, float], rounds: int = ROUNDS
) -> list[Result]:
    """The median ratio of the first rival's rate to each other's, after one round to warm up."""
    rates: dict[str, list[float]] = {name: [] for name in rivals}
    for number in range(rounds + 1):
        for name in list(rivals)[:: 1 if number % 2 else -1]:
            rates[name].append(rivals[name]())
        if not number:
            gc.collect()
            gc.freeze()  # or each later collection would spend a quarter of a second on imported modules
    ours, *others = ((name, found[1:]) for name, found in rates.items())
    return [
        result(work, name, statistics.median(a / b for a, b in zip(ours[1], found)), at_least=targets.get(name))
        | {"ours": round(statistics.median(ours[1])), "theirs": round(statistics.median(found)), "unit": unit}
        for name, found in others
    ]


def result(
    work: str, against: str, value: float, at_least: float | None = None, at_most: float | None = None
) -> Result:
    return {"work": work, "against": against, "value": round(value, 2), "at_least": at_least, "at_most": at_most}


@contextmanager
def memmap(capacity: int, **options: Any) -> Iterator[ReplayBuffer]:
    with tempfile.TemporaryDirectory() as directory:
        buffer = ReplayBuffer(capacity, directory, **options)
        try:
            yield buffer
        finally:
            buffer.delete()  # unlike closing, it does not wait for the disk
