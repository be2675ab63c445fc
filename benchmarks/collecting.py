"""Random actions, 3-step rows, into a new memmap buffer. The rivals fill new buffers in memory."""

import contextlib
import functools
import itertools
import multiprocessing
import statistics
from collections.abc import Iterator
from pathlib import Path

import gymnasium as gym
import numpy as np
from harness import OURS, Busy, Result, memmap, race, result, timed

import fastrl_lite.datapipes as dp
from fastrl_lite import (
    GymStepper,
    GymTransformBlock,
    GymTypeTransform,
    Stage,
    TypeTransformer,
    VectorStepper,
    data_loader,
)

ENV, SB3 = "CartPole-v1", "Stable-Baselines3"


class PassingOn(Stage):
    def push(self, item):
        return [item]


def drain(pipe) -> None:
    for _ in pipe:
        pass


def ours(make_stepper, rows: int, after=lambda stepper: stepper, **options) -> float:
    with memmap(rows, **options) as buffer, make_stepper() as stepper:
        rate = timed(functools.partial(drain, after(stepper).nstep(3).firstlast(0.99).sink(buffer)), rows)
        assert buffer.total_added == rows
    return rate


def seeded(envs: gym.vector.VectorEnv):
    envs.action_space.seed(0)
    return envs, envs.reset(seed=0)[0]


def real_rows(envs: gym.vector.VectorEnv, calls: int) -> int:
    """The rows in so many seeded calls. Reset filler counts for nobody."""
    envs, _ = seeded(envs)
    ends = [np.logical_or(*envs.step(envs.action_space.sample())[2:4]).sum() for _ in range(calls - 1)]
    return int(calls * envs.num_envs - sum(ends))


def bare_loop(make_envs, calls: int, rows: int) -> float:
    def work():
        envs, _ = seeded(make_envs())
        for _ in range(calls):
            envs.step(envs.action_space.sample())

    return timed(work, rows)


def sb3_buffer(rows: int, envs: int):
    from stable_baselines3.common.buffers import NStepReplayBuffer

    env = gym.make(ENV)
    return NStepReplayBuffer(rows, env.observation_space, env.action_space, "cpu", envs, n_steps=3, gamma=0.99)


def step_dummy_envs(envs, buffer, state: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """One call of a `DummyVecEnv` into a buffer of Stable-Baselines3. Returns the next states."""
    next_state, reward, done, infos = envs.step(actions)
    final = next_state.copy()
    for env in np.flatnonzero(done):
        final[env] = infos[env]["terminal_observation"]
    buffer.add(state, final, actions, reward, done, infos)
    return next_state


def native() -> Iterator[Result]:
    make_envs, calls = functools.partial(gym.make_vec, ENV, 256), 4000
    rows = real_rows(make_envs(), calls)

    def feed_sb3():
        (envs, state), buffer, infos = seeded(make_envs()), sb3_buffer(calls * 256, 256), [{}] * 256
        for _ in range(calls):
            actions = envs.action_space.sample()
            next_state, reward, terminated, truncated, _ = envs.step(actions)
            buffer.add(state, next_state, actions, reward, terminated | truncated, infos)
            state = next_state

    rivals = {
        OURS: lambda: ours(lambda: VectorStepper(ENV, num_envs=256, seed=0, n=rows), rows),
        "the bare env loop": lambda: bare_loop(make_envs, calls, rows),
        SB3: lambda: timed(feed_sb3, rows),
    }
    yield from race("collect, 256 native CartPole", "rows/s", rivals, {"the bare env loop": 0.8, SB3: 1.05})


def listed() -> Iterator[Result]:
    import ptan
    from stable_baselines3.common.vec_env import DummyVecEnv
    from torchrl.collectors import Collector
    from torchrl.data import LazyTensorStorage, ReplayBuffer
    from torchrl.envs import GymWrapper, MultiStepTransform

    rows, make = 16_000, functools.partial(gym.make, ENV)

    def sb3():
        envs, buffer, rng = DummyVecEnv([make] * 8), sb3_buffer(rows, 8), np.random.default_rng(0)
        state = envs.reset()
        for _ in range(rows // 8):
            state = step_dummy_envs(envs, buffer, state, rng.integers(2, size=8))

    class RandomAgent(ptan.agent.BaseAgent):
        rng = np.random.default_rng(0)

        def __call__(self, states, agent_states):
            return self.rng.integers(2, size=len(states)), agent_states

    def with_ptan():
        source = ptan.experience.ExperienceSourceFirstLast([make() for _ in range(8)], RandomAgent(), 0.99, 3)
        ptan.experience.ExperienceReplayBuffer(source, rows).populate(rows)

    def torchrl():
        envs = GymWrapper(
            gym.vector.SyncVectorEnv([make] * 8, autoreset_mode="SameStep"), categorical_action_encoding=True
        )
        buffer = ReplayBuffer(storage=LazyTensorStorage(rows, ndim=2), transform=MultiStepTransform(3, 0.99))
        collector = Collector(envs, frames_per_batch=256, total_frames=1024, auto_register_policy_transforms=True)
        return timed(lambda: [buffer.extend(batch) for batch in collector], 1024)

    def step_by_step():
        envs = dp.iter.MapToIterConverter(TypeTransformer([ENV] * 8, [GymTypeTransform])).in_memory_cache()
        return GymStepper(envs.cycle(rows // 8), seed=0, seed_mode="distinct")

    def block():
        for batch in GymTransformBlock(None, seed=0, nsteps=3, bs=64, n=rows)([ENV] * 8):
            _ = batch.state, batch.action, batch.reward, batch.next_state, batch.discount

    rivals = {
        OURS: lambda: ours(lambda: VectorStepper([ENV] * 8, seed=0, n=rows), rows),
        SB3: lambda: timed(sb3, rows),
        "ptan": lambda: timed(with_ptan, rows),
        "TorchRL": torchrl,
    }
    yield from race("collect, a list of 8 CartPole", "rows/s", rivals, {SB3: 1.5, "ptan": 1.1})
    rivals = {OURS: lambda: ours(step_by_step, rows), SB3: rivals[SB3]}
    yield from race("collect, the same 8 step by step", "rows/s", rivals, {SB3: 1.0})
    staged = {OURS: lambda: ours(step_by_step, rows, PassingOn), "the same with none": rivals[OURS]}
    yield from race("collect, the same 8 with a user's Stage", "rows/s", staged, {"the same with none": 0.9})
    rivals = {OURS: lambda: timed(block, rows), SB3: rivals[SB3]}
    yield from race("collect, the same 8 through the block", "rows/s", rivals, {SB3: 1.25})


def workers() -> Iterator[Result]:
    rows = 4096
    with memmap(100_000) as buffer:
        pipes = (VectorStepper([Busy] * 8, seed=0, n=rows).nstep(3).firstlast().sink(buffer) for _ in range(2))
        two, one = map(data_loader, pipes, (2, 0))
        rivals = {OURS: lambda: timed(lambda: list(two), rows), "one process": lambda: timed(lambda: list(one), rows)}
        yield from race("collect in two workers, 0.5 ms a step", "rows/s", rivals, {"one process": 1.7}, rounds=5)
        two.close()


def _private_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1024


def _scaled_runs(rows: int, runs: int) -> tuple[float, float]:
    """The seconds a row of so many runs, and the most memory that they held outside the buffer."""
    ours(lambda: VectorStepper(ENV, num_envs=256, n=50_000), 50_000)
    seconds, held = [], []
    # All buffers are kept to the end. Pages that were just freed come several times sooner than new ones.
    with contextlib.ExitStack() as buffers:
        for _ in range(runs):
            buffer = buffers.enter_context(memmap(rows))
            pipe = VectorStepper(ENV, num_envs=256, seed=0, n=rows).nstep(3).firstlast().sink(buffer)
            samples = (_private_megabytes() for _ in itertools.islice(pipe, 0, None, 16))
            seconds.append(1 / timed(functools.partial(held.extend, samples), rows))
    return statistics.mean(seconds), max(held)


def scaling() -> Iterator[Result]:
    # Ten small runs against one large, so that both are as long, and as exposed to the machine's noise.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rounds = [pool.starmap(_scaled_runs, [(10**6, 10), (10**7, 1)], chunksize=1) for _ in range(3)]
    time, memory = (statistics.median(large[at] / small[at] for small, large in rounds) for at in (0, 1))
    yield result("collect 10M rows, against 1M", "time a row", time, 0.8, 1.2)
    yield result("collect 10M rows, against 1M", "memory outside the buffer", memory, at_most=1.0)
