"""A policy in the loop: a small network acts, its rows are stored, and 256 are drawn for each call of it."""

import functools
from collections.abc import Iterator

import gymnasium as gym
import torch
from collecting import ENV, SB3, step_dummy_envs
from harness import OURS, Result, race, timed
from stable_baselines3.common.buffers import ReplayBuffer as SB3Buffer
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn

from fastrl_lite import ReplayBuffer, VectorStepper

CALLS, CAPACITY, BATCH = 1500, 100_000, 256

torch.manual_seed(0)
NETWORK = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2))


def policy(state: torch.Tensor) -> torch.Tensor:
    return NETWORK(state).argmax(-1)


def ours(envs: int) -> None:
    buffer = ReplayBuffer(CAPACITY)
    with VectorStepper([ENV] * envs, policy, seed=0, n=CALLS * envs, rollout_len=1) as stepper:
        draws = 0
        for batch in stepper.sink(buffer).replay(buffer, BATCH, samples_per_insert=BATCH / envs):
            _ = batch.state, batch.action, batch.reward, batch.next_state, batch.discount
            draws += 1
    assert draws == CALLS


def by_hand_for_one() -> None:
    env = gym.make(ENV)
    buffer = SB3Buffer(CAPACITY, env.observation_space, env.action_space, "cpu")
    state, _ = env.reset(seed=0)
    for _ in range(CALLS):
        with torch.no_grad():
            action = policy(torch.from_numpy(state)[None]).numpy()
        next_state, reward, terminated, truncated, _ = env.step(action[0])
        buffer.add(state, next_state, action, reward, terminated, [{}])
        state = env.reset()[0] if terminated or truncated else next_state
        buffer.sample(BATCH)


def by_hand_for_many(count: int) -> None:
    envs = DummyVecEnv([functools.partial(gym.make, ENV)] * count)
    buffer = SB3Buffer(CAPACITY, envs.observation_space, envs.action_space, "cpu", count)
    envs.seed(0)
    state = envs.reset()
    for _ in range(CALLS):
        with torch.no_grad():
            actions = policy(torch.from_numpy(state)).numpy()
        state = step_dummy_envs(envs, buffer, state, actions)
        buffer.sample(BATCH)


def in_the_loop() -> Iterator[Result]:
    for envs, by_hand in ((1, by_hand_for_one), (8, functools.partial(by_hand_for_many, 8))):
        rivals = {
            OURS: functools.partial(timed, functools.partial(ours, envs), CALLS),
            SB3: functools.partial(timed, by_hand, CALLS),
        }
        yield from race(f"act, store and draw 256, {envs} CartPole", "calls/s", rivals, {SB3: 1.4})
