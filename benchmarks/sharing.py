"""A writer of a directory, while four other processes sample it as fast as they can."""

import contextlib
import time
from collections.abc import Iterator

import numpy as np
from harness import OURS, Result, memmap, race
from processes import running

from fastrl_lite import ReplayBuffer

CAPACITY, ROWS_AN_APPEND, SAMPLERS, SECONDS = 100_000, 32, 4, 1.0


def rows(count: int) -> dict[str, np.ndarray]:
    return {"state": np.zeros((count, 17), np.float32), "reward": np.zeros(count, np.float32)}


def sample_for_ever(location: str) -> None:
    buffer = ReplayBuffer.open(location)
    while True:
        buffer.sample(256)


def appends_beside(buffer: ReplayBuffer, sampled: ReplayBuffer) -> float:
    batch = rows(ROWS_AN_APPEND)
    with contextlib.ExitStack() as samplers:
        for _ in range(SAMPLERS):
            samplers.enter_context(running(sample_for_ever, sampled.location))
        time.sleep(0.2)
        count, deadline = 0, time.perf_counter() + SECONDS
        while time.perf_counter() < deadline:
            buffer.extend(batch)
            count += 1
    return count / SECONDS


def writer() -> Iterator[Result]:
    # Samplers of another directory take as much of the processor, so that rate is the writer's fair share.
    with memmap(CAPACITY) as buffer, memmap(CAPACITY) as other:
        for each in (buffer, other):
            each.extend(rows(CAPACITY))
            each.sample(256)
        fair_share = "four samplers of another directory"
        rivals = {OURS: lambda: appends_beside(buffer, buffer), fair_share: lambda: appends_beside(buffer, other)}
        yield from race("append beside four samplers", "appends/s", rivals, {fair_share: 0.8}, rounds=5)
