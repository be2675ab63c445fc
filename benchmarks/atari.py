"""Breakout, 4x84x84, as 3-step rows from 8 envs of ALE's vector env on one thread."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import ale_py
import cpprb
import gymnasium as gym
import numpy as np
import torch
from collecting import real_rows, seeded
from harness import OURS, Result, memmap, race, repeating, result, timed
from sampling import read

from fastrl_lite import VectorStepper

gym.register_envs(ale_py)
make_envs = functools.partial(gym.make_vec, "ALE/Breakout-v5", 8, num_threads=1)
MODES = ("dedupe", "compress")


def collecting() -> Iterator[Result]:
    calls, envs = 256, make_envs()
    rows = real_rows(envs, calls)

    def bare():
        seeded(envs)
        return timed(lambda: [envs.step(envs.action_space.sample()) and None for _ in range(calls)], rows)

    def ours(frames):
        stepper = VectorStepper(envs, seed=0, n=8)
        list(stepper)  # resets the envs, which the bare loop does not time either
        stepper.n = rows
        with memmap(100_000, frames=frames) as buffer:
            return timed(stepper.nstep(3).firstlast().sink(buffer).run, rows)

    for frames in MODES:
        rivals = {OURS: functools.partial(ours, frames), "the bare env loop": bare}
        yield from race(f'collect Breakout, "{frames}"', "rows/s", rivals, {"the bare env loop": 0.85}, rounds=7)


def storing() -> Iterator[Result]:
    capacity = 20_000
    # cpprb wants the stack last, and one env's steps in order; it cannot share the frames of n-step rows.
    fields = {"state": {"shape": (84, 84, 4), "dtype": np.uint8}, "action": {}, "reward": {}, "discount": {}}
    theirs = cpprb.ReplayBuffer(capacity, fields, next_of="state", stack_compress="state")

    def to_cpprb(rows):
        for step in rows[rows.env_id == 0]:
            one_env.append({name: step[name].numpy() for name in (*fields, "next_state")})
        return rows

    def with_cpprb():
        return [torch.from_numpy(column) for column in theirs.sample(32).values()]

    with ExitStack() as stack:
        buffers, one_env = [stack.enter_context(memmap(capacity, frames=frames)) for frames in MODES], []
        steps = VectorStepper(make_envs, seed=0, n=capacity * 3 // 2).map(to_cpprb)
        steps.nstep(3).firstlast().sink(buffers[0]).sink(buffers[1]).run()
        for at in range(capacity):
            step = one_env[at % len(one_env)]
            theirs.add(**step | {name: np.moveaxis(step[name], 0, -1) for name in ("state", "next_state")})
            if not step["discount"] or (at + 1) % len(one_env) == 0:
                theirs.on_episode_end()
        for buffer, most, target in zip(buffers, (8000, 1000), (1, 0.25)):
            buffer.flush()
            on_disk = sum(
                max(path.stat().st_size, path.stat().st_blocks * 512) for path in Path(buffer.location).iterdir()
            )
            yield result(
                f'store Breakout, "{buffer.frames}"', "bytes a row", round(on_disk / len(buffer)), at_most=most
            )
            rivals = {
                OURS: repeating(lambda buffer=buffer: read(buffer.sample(32)), 100),
                "cpprb": repeating(with_cpprb, 100),
            }
            yield from race(
                f'sample 32 of Breakout, "{buffer.frames}"', "samples/s", rivals, {"cpprb": target}, rounds=21
            )
