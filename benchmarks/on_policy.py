"""Advantages of 256 CartPoles with a trivial critic, returns to go, recurrent PPO's data, and the PPO example."""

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
BY_HAND = "a loop over [steps, envs] tensors"
RECURRENT_ENVS, HIDDEN, EPOCHS, MINIBATCHES = 32, 128, 4, 4  # as in CleanRL's recurrent PPO, with more envs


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


class Recurrent(torch.nn.Module):
    """An untrained policy with a GRU. Its CartPoles fall after about 20 steps."""

    def __init__(self) -> None:
        super().__init__()
        self.cell, self.head = torch.nn.GRUCell(4, HIDDEN), torch.nn.Linear(HIDDEN, 3)

    def forward(self, state: torch.Tensor, memory: torch.Tensor) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        memory = self.cell(state, memory)
        log_probs = self.head(memory)[:, :2].log_softmax(1)
        action = torch.multinomial(log_probs.exp(), 1)
        return action[:, 0], {"log_prob": log_probs.gather(1, action)[:, 0], "next_memory": memory}

    def value(self, state: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
        return self.head(self.cell(state, memory))[:, 2]


def recurrent_with_ours(agent: Recurrent) -> Iterator[tuple[torch.Tensor, ...]]:
    """What the learner reads of each minibatch, without end."""
    steps = VectorStepper([ENV] * RECURRENT_ENVS, agent, seed=0, memory=torch.zeros(HIDDEN))
    for rollout in steps.rollouts(RECURRENT_ENVS * CALLS).gae(agent.value):
        for runs in rollout.minibatches(count=MINIBATCHES, epochs=EPOCHS, length=CALLS, cross_episodes=True):
            inputs = runs.memory[:, 0], runs.state, runs.sample_first
            yield *inputs, runs.action, runs.log_prob, runs.advantage, runs.value_target


def recurrent_by_hand(agent: Recurrent) -> Iterator[tuple[torch.Tensor, ...]]:
    """The same as CleanRL writes it. It stores only a rollout's first memory, and takes a time limit for an end."""
    envs = gym.make_vec(ENV, RECURRENT_ENVS, "sync", {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP})
    state, memory = torch.from_numpy(envs.reset(seed=0)[0]), torch.zeros(RECURRENT_ENVS, HIDDEN)
    done = torch.zeros(RECURRENT_ENVS)
    states, actions = torch.zeros(CALLS, *state.shape), torch.zeros(CALLS, RECURRENT_ENVS, dtype=torch.int64)
    log_probs, rewards, dones, values, advantages = torch.zeros(5, CALLS, RECURRENT_ENVS)
    while True:
        first_memory = memory
        with torch.no_grad():
            for step in range(CALLS):
                states[step], dones[step] = state, done
                action, extras = agent(state, memory * (1 - done[:, None]))
                memory = extras["next_memory"]
                actions[step], log_probs[step], values[step] = action, extras["log_prob"], agent.head(memory)[:, 2]
                observation, reward, terminated, truncated, _ = envs.step(action.numpy())
                state, done = torch.from_numpy(observation), torch.from_numpy(terminated | truncated).float()
                rewards[step] = torch.from_numpy(reward)
            next_value, goes_on, advantage = agent.value(state, memory), 1 - done, 0
        for step in reversed(range(CALLS)):
            error = rewards[step] + 0.99 * goes_on * next_value - values[step]
            advantages[step] = advantage = error + 0.99 * 0.95 * goes_on * advantage
            next_value, goes_on = values[step], 1 - dones[step]
        grids = states, dones, actions, log_probs, advantages, advantages + values
        for _ in range(EPOCHS):
            for chosen in torch.randperm(RECURRENT_ENVS).chunk(MINIBATCHES):
                yield first_memory[chosen], *(grid[:, chosen] for grid in grids)


def recurrent() -> Iterator[Result]:
    """Collection, advantages and minibatches, with no gradient step to hide their cost behind."""
    torch.manual_seed(0)
    agent, rows = Recurrent(), RECURRENT_ENVS * CALLS

    def rival(minibatches: Iterator[tuple[torch.Tensor, ...]]):
        def work() -> None:
            given = sum(next(minibatches)[-1].numel() for _ in range(EPOCHS * MINIBATCHES))
            assert given == EPOCHS * rows, "no row is padding"

        return lambda: timed(work, rows)

    rivals = {OURS: rival(recurrent_with_ours(agent)), BY_HAND: rival(recurrent_by_hand(agent))}
    yield from race("recurrent PPO's data path", "steps/s", rivals, {BY_HAND: 0.9}, rounds=31)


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
            batch_size=ppo.ROLLOUT // ppo.MINIBATCHES,
            n_epochs=ppo.EPOCHS,
            gamma=0.98,
            policy_kwargs={"optimizer_kwargs": {"eps": 1e-5, "fused": True}},
            seed=0,
            device="cpu",
        ).learn(steps)

    rivals = {OURS: lambda: timed(lambda: ppo.train(envs, steps), steps), SB3: lambda: timed(theirs, steps)}
    yield from race("PPO on CartPole, end to end", "steps/s", rivals, {SB3: 1}, rounds=5)
