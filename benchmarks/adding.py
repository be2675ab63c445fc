"""One row at a time, as a dict of five fields, into a new buffer and into a full one."""

from collections.abc import Iterator

import cpprb
import gymnasium as gym
import numpy as np
from harness import OURS, Result, memmap, race, timed
from stable_baselines3.common.buffers import ReplayBuffer as SB3Buffer

from fastrl_lite import ReplayBuffer

ROWS, SB3 = 40_000, "Stable-Baselines3"
CAPACITY = ROWS // 2  # so half of the rows evict another
STATE = np.ones(4, np.float32)


def add_to(buffer: ReplayBuffer) -> float:
    def work() -> None:
        for _ in range(ROWS):
            buffer.add({"state": STATE, "action": 1, "reward": 1.0, "next_state": STATE, "terminated": False})

    return timed(work, ROWS)


def add_to_directory() -> float:
    with memmap(CAPACITY) as buffer:
        return add_to(buffer)


def add_to_sb3() -> float:
    env = gym.make("CartPole-v1")
    buffer = SB3Buffer(CAPACITY, env.observation_space, env.action_space, "cpu")
    state, action, reward, done, infos = STATE[None], np.ones(1, np.int64), np.ones(1), np.zeros(1, bool), [{}]

    def work() -> None:
        for _ in range(ROWS):
            buffer.add(state, state, action, reward, done, infos)

    return timed(work, ROWS)


def add_to_cpprb() -> float:
    shapes = {"state": {"shape": 4}, "action": {"dtype": np.int64}, "reward": {}, "next_state": {"shape": 4}}
    buffer = cpprb.ReplayBuffer(CAPACITY, shapes | {"terminated": {"dtype": np.bool_}})

    def work() -> None:
        for _ in range(ROWS):
            buffer.add(state=STATE, action=1, reward=1.0, next_state=STATE, terminated=False)

    return timed(work, ROWS)


def rows() -> Iterator[Result]:
    peers = {SB3: add_to_sb3, "cpprb": add_to_cpprb}
    yield from race("add a row, in memory", "rows/s", {OURS: lambda: add_to(ReplayBuffer(CAPACITY)), **peers}, {SB3: 4})
    yield from race("add a row, to a directory", "rows/s", {OURS: add_to_directory, **peers}, {SB3: 1.2})
