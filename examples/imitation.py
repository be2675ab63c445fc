"""Imitation with action chunks: from its last two observations, a policy predicts its next few actions.

python examples/imitation.py demonstrations.hdf5 buffer/ --env ID

The dataset is copied into a directory buffer once, and later runs train from that. Actions must be continuous.
"""

import time
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from fastcore.script import call_parse
from torch import Tensor, nn
from tqdm.auto import trange

from fastrl_lite import ChunkSampler, DatasetReader, Normalizer, ReplayBuffer, StepBatch

OBSERVED, PREDICTED, EXECUTED = 2, 8, 4  # observations that go in, actions that come out, and those that are played
HIDDEN, LEARNING_RATE, BATCH_SIZE = 128, 3e-3, 128
HELD_OUT, EPISODES = 0.1, 20  # the share of episodes that is not trained on, and episodes in the evaluation
FIELDS = ["state", "action"]  # so that `next_state` is never read

State = Tensor | np.ndarray | dict[str, "State"] | tuple["State", ...]


class Report(NamedTuple):
    training_loss: float
    held_out_loss: float | None  # unless there are too few episodes
    demonstrated_return: float | None  # unless there are no rewards
    cloned_return: float | None  # unless there is no env


def flat(state: State, axes: int) -> Tensor:
    """One vector after the first `axes` axes. Keys are sorted, since a file and an env may order them differently."""
    if not isinstance(state, dict | tuple):
        return torch.as_tensor(state).reshape(*state.shape[:axes], -1).float()
    parts = [state[key] for key in sorted(state)] if isinstance(state, dict) else state
    return torch.cat([flat(part, axes) for part in parts], dim=-1)


class ChunkPolicy(nn.Module):
    """From `[batch, OBSERVED, states]` to `[batch, PREDICTED, actions]`."""

    def __init__(self, states: int, actions: int) -> None:
        super().__init__()
        self.normalize = Normalizer((states,))
        self.network = nn.Sequential(
            nn.Linear(OBSERVED * states, HIDDEN),
            nn.ReLU(),
            nn.Linear(HIDDEN, HIDDEN),
            nn.ReLU(),
            nn.Linear(HIDDEN, PREDICTED * actions),
        )

    def forward(self, states: Tensor) -> Tensor:
        return self.network(self.normalize(states).flatten(1)).unflatten(1, (PREDICTED, -1))

    def loss(self, batch: StepBatch) -> Tensor:
        """The L1 loss, as in ACT, over the actions that lie within their episode."""
        errors = (self(flat(batch.state, 2)) - flat(batch.action, 2)).abs()
        return errors[~batch.action_is_pad].mean()


def open_buffer(source: str, directory: str, seed: int) -> ReplayBuffer:
    if not ReplayBuffer.exists(directory):
        reader = DatasetReader(source, time_limit="all")  # cloning ignores how episodes end
        with ReplayBuffer(reader.rows_per_pass(), directory) as buffer:
            reader.sink(buffer).run()
    sampler = ChunkSampler({"state": range(1 - OBSERVED, 1), "action": range(PREDICTED)})
    buffer = ReplayBuffer.open(directory, sampler=sampler, seed=seed)
    if len(buffer) < buffer.capacity:
        raise SystemExit(f"{directory} holds only a part of a dataset; remove it, and run this again")
    return buffer


@torch.no_grad()
def mean_loss(policy: ChunkPolicy, rows: ReplayBuffer) -> float:
    return float(np.mean([policy.loss(rows.sample(BATCH_SIZE, FIELDS)).item() for _ in range(20)]))


@torch.no_grad()
def play(policy: ChunkPolicy, env: gym.Env, seed: int) -> float:
    """One episode's return. The first observation stands for those before it, as it does in the sampler's padding."""
    state, _ = env.reset(seed=seed)
    seen, total, space = [flat(state, 0)] * OBSERVED, 0.0, env.action_space
    while True:
        for action in policy(torch.stack(seen)[None])[0, :EXECUTED].numpy():
            state, reward, terminated, truncated, _ = env.step(action.reshape(space.shape).clip(space.low, space.high))
            seen, total = [*seen[1:], flat(state, 0)], total + float(reward)
            if terminated or truncated:
                return total


def train(source: str, directory: str, env: str | None = None, updates: int = 5000, seed: int = 0) -> Report:
    torch.manual_seed(seed)
    with open_buffer(source, directory, seed) as buffer:
        # By episode, since neighbouring rows are nearly alike. Both views sample chunks.
        training, held_out = buffer.split(HELD_OUT, seed)
        policy = ChunkPolicy(flat(buffer[:1].state, 1).shape[1], flat(buffer[:1].action, 1).shape[1])
        for batch in training.scan(fields=["state"]):
            policy.normalize.update(flat(batch.state, 1))
        optimizer = torch.optim.Adam(policy.parameters(), LEARNING_RATE, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
        for _ in trange(updates, unit="update", disable=None):
            optimizer.zero_grad()
            policy.loss(training.sample(BATCH_SIZE, FIELDS)).backward()
            optimizer.step()
            schedule.step()

        cloned_return = None
        if env is not None:
            with gym.make(env) as world:
                cloned_return = float(np.mean([play(policy, world, seed + episode) for episode in range(EPISODES)]))
        return Report(
            training_loss=mean_loss(policy, training),
            held_out_loss=mean_loss(policy, held_out) if len(held_out) else None,
            demonstrated_return=buffer.episodes()["return"].mean() if "reward" in buffer.fields else None,
            cloned_return=cloned_return,
        )


@call_parse
def main(
    source: str,  # A file or a folder of demonstrations, in any layout that DatasetReader knows
    directory: str,  # Where the buffer is kept. One that is there already is used in place of the source
    env: str | None = None,  # The Gymnasium id to evaluate in (default: no evaluation)
    updates: int = 5000,  # Gradient steps
    seed: int = 0,  # Seeds the network, the split, the sampler and the env
) -> None:
    """Train a policy that predicts action chunks, and print the losses and the returns."""
    torch.set_num_threads(1)  # the network is too small to gain from more
    start = time.perf_counter()
    for name, value in train(source, directory, env, updates, seed)._asdict().items():
        if value is not None:
            print(f"{name.replace('_', ' ').replace('held out', 'held-out'):20}{value:10.4f}")
    print(f"{time.perf_counter() - start:.1f} seconds")
