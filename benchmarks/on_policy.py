"""Advantages of 256 CartPoles with a trivial critic, returns to go, and the PPO example from end to end."""

import functools
import runpy
import tracemalloc
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from harness import OURS, Result, race, repeating, result, timed

from fastrl_lite import GAE, ReturnsToGo, StepBatch, VectorStepper

ENV, SB3 = "CartPole-v1", "Stable-Baselines3"
ENVS, CALLS = 256, 128


def critic(state: torch.Tensor) -> torch.Tensor:
    return state[:, 0]


def collect(calls: int) -> StepBatch:
    """From a list of envs, whose rows fill the grid that the others need."""
    (rows,) = VectorStepper([ENV] * ENVS, seed=0).rollouts(ENVS * calls, count=1)
    return rows


def with_ours(rows: StepBatch, times: int):
    """One pass over a list of so many batches. It returns the last advantages."""
    pipe = GAE([rows] * times, critic)

    def work() -> torch.Tensor:
        for rollout in pipe:
            advantages = rollout.advantage
        return advantages

    return work


def with_sb3(rows: StepBatch):
    from stable_baselines3.common.buffers import RolloutBuffer

    env = gym.make(ENV)
    buffer = RolloutBuffer(CALLS, env.observation_space, env.action_space, "cpu", 0.95, 0.99, ENVS)
    buffer.rewards[:] = rows.reward.view(CALLS, ENVS)
    buffer.values[:] = critic(rows.state).view(CALLS, ENVS)
    buffer.episode_starts[:] = (rows.step_n == 1).view(CALLS, ENVS)
    last_values, dones = critic(rows.next_state[-ENVS:]), rows.terminated[-ENVS:].numpy()
    buffer.compute_returns_and_advantage(last_values, dones)
    np.testing.assert_allclose(buffer.advantages.reshape(-1), with_ours(rows, 1)(), atol=1e-4)
    return lambda: buffer.compute_returns_and_advantage(last_values, dones)


def with_torchrl(rows: StepBatch):
    from torchrl.objectives.value.functional import vec_generalized_advantage_estimate

    columns = critic(rows.state), critic(rows.next_state), rows.reward, rows.terminated | rows.truncated
    grids = [column.view(CALLS, ENVS).T.contiguous()[..., None] for column in (*columns, rows.terminated)]
    return lambda: vec_generalized_advantage_estimate(0.99, 0.95, *grids)


def peak_bytes(call) -> int:
    tracemalloc.start()  # NumPy reports to it, and the tensors here are made on NumPy's memory
    call()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def advantages() -> Iterator[Result]:
    rows = collect(CALLS)
    twenty, few, many = with_ours(rows, 20), with_ours(rows, 1), with_ours(collect(10 * CALLS), 1)
    rivals = {
        OURS: lambda: timed(twenty, 20),
        SB3: repeating(with_sb3(rows.replace()), 20),
        "TorchRL": repeating(with_torchrl(rows.replace()), 5),
    }
    yield from race("GAE of 32,768 rows", "batches/s", rivals, {SB3: 1, "TorchRL": 5}, rounds=21)
    (speed,) = race("", "", {"few": repeating(few, 10), "many": repeating(many, 1)}, {}, rounds=21)
    yield result("GAE of ten times the rows", "time for a row of 32,768", speed["value"] / 10)
    yield result("GAE of ten times the rows", "memory for a row of 32,768", peak_bytes(many) / peak_bytes(few) / 10)


def returns() -> Iterator[Result]:
    """The same number of rows, in episodes of 200 steps and batches of 1,024."""

    def rival(envs: int):
        steps = VectorStepper("MountainCar-v0", num_envs=envs, seed=0, n=200 * 1024)
        batches = list(steps.batch_steps(1024))
        return lambda: timed(lambda: list(ReturnsToGo(batches, unfinished="partial")), 200 * 1024)

    (speed,) = race("", "", {"few": rival(16), "many": rival(1024)}, {}, rounds=5)
    yield result("returns to go of 1,024 envs", "time for a row of 16", speed["value"])


def training() -> Iterator[Result]:
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    ppo = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / "ppo.py")))
    envs, steps = functools.partial(ppo.make_env, ENV, False), 5 * ppo.ROLLOUT

    def theirs() -> None:
        PPO(
            "MlpPolicy",
            VecNormalize(DummyVecEnv([envs] * ppo.NUM_ENVS), gamma=0.98),
            learning_rate=lambda left: ppo.LEARNING_RATE * left,
            n_steps=ppo.ROLLOUT // ppo.NUM_ENVS,
            batch_size=ppo.MINIBATCH,
            n_epochs=ppo.EPOCHS,
            gamma=0.98,
            policy_kwargs={"optimizer_kwargs": {"eps": 1e-5, "fused": True}},
            seed=0,
            device="cpu",
        ).learn(steps)

    rivals = {OURS: lambda: timed(lambda: ppo.train(envs, steps), steps), SB3: lambda: timed(theirs, steps)}
    yield from race("PPO on CartPole, end to end", "steps/s", rivals, {SB3: 1}, rounds=5)
