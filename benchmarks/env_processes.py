"""16 envs in two processes under one policy. The rivals start a process for each env, and make no rows."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import gymnasium as gym
import numpy as np
from harness import OURS, Busy, Result, race, timed

from fastrl_lite import VectorStepper

ENVS, PROCESSES = 16, 2
ASYNC, SB3, ALONE = "AsyncVectorEnv", "Stable-Baselines3's SubprocVecEnv", "one process"


def policy(state) -> np.ndarray:
    return (np.asarray(state)[:, 2] > 0).astype(np.int64)


def ours(stack: contextlib.ExitStack, make: Callable[[], gym.Env], calls: int, processes: int) -> Callable[[], float]:
    stepper = stack.enter_context(VectorStepper([make] * ENVS, policy, seed=0, n=calls * ENVS, processes=processes))
    return lambda: timed(lambda: sum(map(len, stepper)), calls * ENVS)


def looping(step: Callable, state: np.ndarray, calls: int) -> Callable[[], float]:
    def work() -> None:
        nonlocal state
        for _ in range(calls):
            state = step(policy(state))[0]

    return lambda: timed(work, calls * ENVS)


def gymnasiums(stack: contextlib.ExitStack, make: Callable[[], gym.Env], calls: int) -> Callable[[], float]:
    envs = gym.vector.AsyncVectorEnv([make] * ENVS, autoreset_mode="SameStep")  # so that every step is a row
    stack.callback(envs.close)
    return looping(envs.step, envs.reset(seed=0)[0], calls)


def cartpoles() -> Iterator[Result]:
    from stable_baselines3.common.vec_env import SubprocVecEnv

    make, calls = functools.partial(gym.make, "CartPole-v1"), 400
    with contextlib.ExitStack() as stack:
        sb3 = stack.enter_context(contextlib.closing(SubprocVecEnv([make] * ENVS, "fork")))
        rivals = {
            OURS: ours(stack, make, 3 * calls, PROCESSES),
            ASYNC: gymnasiums(stack, make, calls),
            SB3: looping(sb3.step, sb3.reset(), calls),
        }
        yield from race("16 CartPoles in 2 processes", "rows/s", rivals, {ASYNC: 3, SB3: 3})


def slow_envs() -> Iterator[Result]:
    make, calls = functools.partial(Busy, 0.0002), 100
    with contextlib.ExitStack() as stack:
        rivals = {
            OURS: ours(stack, make, calls, PROCESSES),
            ASYNC: gymnasiums(stack, make, calls),
            ALONE: ours(stack, make, calls, 0),
        }
        yield from race("16 envs of 200 µs a step in 2 processes", "rows/s", rivals, {ASYNC: 1.5, ALONE: 1.6})
