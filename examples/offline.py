"""Behaviour cloning from a file of demonstrations, in any layout that DatasetReader knows.

python examples/offline.py rollouts.npz --env CartPole-v1
python examples/offline.py log.csv --names '{"state": "feature_*", "action": "a", "episode_id": "run"}'
"""

import json
import math
import time
from typing import NamedTuple

import gymnasium as gym
import torch
from fastcore.script import call_parse
from torch import Tensor, nn
from tqdm.auto import trange

from fastrl_lite import DatasetReader, Normalizer, ReplayBuffer, StepBatch, evaluate

HIDDEN, LEARNING_RATE, BATCH_SIZE = 64, 3e-3, 256
HELD_OUT, EPISODES = 0.2, 20  # the share of episodes that is not trained on, and episodes in the evaluation

State = Tensor | dict[str, "State"] | tuple["State", ...]


class Report(NamedTuple):
    training_loss: float
    held_out_loss: float | None  # unless there is only one episode
    demonstrated_return: float | None  # unless there are no rewards
    cloned_return: float | None  # unless there is no env


def flat(state: State) -> Tensor:
    """Keys are sorted, since a file and an env may order them differently."""
    if isinstance(state, Tensor):
        return state.reshape(len(state), -1).float()
    parts = [state[key] for key in sorted(state)] if isinstance(state, dict) else state
    return torch.cat([flat(part) for part in parts], dim=1)


class Policy(nn.Module):
    """A classifier if the action is one integer, and otherwise a regression."""

    def __init__(self, states: int, actions: Tensor) -> None:
        super().__init__()
        self.is_discrete = actions.ndim == 1 and not actions.is_floating_point()
        self.lowest = int(actions.min()) if self.is_discrete else 0
        outputs = int(actions.max()) - self.lowest + 1 if self.is_discrete else actions[0].numel()
        self.normalize = Normalizer((states,))
        self.network = nn.Sequential(
            nn.Linear(states, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, outputs)
        )

    def forward(self, state: State) -> Tensor:
        return self.network(self.normalize(flat(state)))

    def loss(self, batch: StepBatch) -> Tensor:
        if self.is_discrete:
            return nn.functional.cross_entropy(self(batch.state), batch.action.long() - self.lowest)
        return nn.functional.mse_loss(self(batch.state), flat(batch.action))

    def act(self, state: State, space: gym.Space) -> Tensor:
        if self.is_discrete:
            return self(state).argmax(1) + self.lowest
        return self(state).view(-1, *space.shape).clamp(torch.tensor(space.low), torch.tensor(space.high))


@torch.no_grad()
def mean_loss(policy: Policy, rows: ReplayBuffer) -> float:
    return sum(policy.loss(batch).item() * len(batch) for batch in rows.scan(4096)) / len(rows)


def train(source: str, env: str | None = None, names: dict | None = None, updates: int = 3000, seed: int = 0) -> Report:
    torch.manual_seed(seed)
    # Cloning ignores how episodes end, so without an env's time limit, call every end a truncation.
    time_limit = "all" if env is None else gym.spec(env).max_episode_steps or math.inf
    reader = DatasetReader(source, names=names, time_limit=time_limit)
    buffer = ReplayBuffer(reader.rows_per_pass(), seed=seed)
    reader.sink(buffer).run()
    episodes = buffer.episodes()
    # By episode, since neighbouring rows are nearly alike.
    training, held_out = buffer.split(HELD_OUT, seed) if len(episodes) > 1 else (buffer, None)

    policy = Policy(flat(buffer[:1].state).shape[1], buffer["action"])
    for batch in training.scan(4096):
        policy.normalize.update(flat(batch.state))
    optimizer = torch.optim.Adam(policy.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    for _ in trange(updates, unit="update", disable=None):
        optimizer.zero_grad()
        policy.loss(training.sample(BATCH_SIZE)).backward()
        optimizer.step()
        schedule.step()

    cloned_return = None
    if env is not None:
        with gym.make(env) as probe:
            space = probe.action_space
        played = evaluate(env, lambda state: policy.act(state, space), EPISODES, seed=seed, num_envs=EPISODES)
        cloned_return = played["return"].mean()
    return Report(
        training_loss=mean_loss(policy, training),
        held_out_loss=mean_loss(policy, held_out) if held_out else None,
        demonstrated_return=episodes["return"].mean() if "reward" in buffer[:1] else None,
        cloned_return=cloned_return,
    )


@call_parse
def main(
    source: str,  # A file, or a folder of them
    env: str | None = None,  # The Gymnasium id to evaluate in (default: no evaluation)
    names: str | None = None,  # For a layout that is not known: our fields and their columns, as JSON
    updates: int = 3000,  # Gradient steps
    seed: int = 0,  # Seeds the network, the split, the sampler and the envs
) -> None:
    """Clone the behaviour in a dataset, and print the losses and the returns."""
    torch.set_num_threads(1)  # the network is too small to gain from more
    start = time.perf_counter()
    report = train(source, env, None if names is None else json.loads(names), updates, seed)
    for name, value in report._asdict().items():
        if value is not None:
            print(f"{name.replace('_', ' ').replace('held out', 'held-out'):20}{value:10.4f}")
    print(f"{time.perf_counter() - start:.1f} seconds")
