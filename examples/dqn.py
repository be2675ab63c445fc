"""Double DQN with n-step prioritized replay, on CartPole.

python examples/dqn.py --seed 0
python examples/dqn.py --workers 2 --checkpoint runs/dqn    # kill it, then run the same line to resume
"""

import copy
import os
import time
from pathlib import Path
from typing import Any, cast

import torch
from fastcore.script import CliError, call_parse
from torch import nn
from tqdm.auto import tqdm

from fastrl_lite import PrioritizedSampler, ReplayBuffer, StepBatch, SyncedPolicy, VectorStepper, data_loader, evaluate

ENV, OBSERVATIONS, ACTIONS = "CartPole-v1", 4, 2
NUM_ENVS, ROLLOUT_LEN = 8, 16
GAMMA, N_STEP = 0.997, 10  # far-sighted, since a cart takes hundreds of steps to drift off the track
CAPACITY, WARMUP, BATCH_SIZE, SAMPLES_PER_INSERT = 10_000, 1_000, 128, 16
LEARNING_RATE = 2e-3
EXPLORE_STEPS, ANNEAL_STEPS = 10_000, 30_000  # env steps over which epsilon falls, and beta rises
PUBLISH_EVERY, TARGET_EVERY, EVALUATE_EVERY = 16, 64, 256  # updates
EPISODES = 100  # in each evaluation


class Actor(nn.Module):
    """Epsilon-greedy on a Q network. Epsilon is a buffer, so it reaches the workers along with the weights."""

    def __init__(self) -> None:
        super().__init__()
        self.q = nn.Sequential(
            nn.Linear(OBSERVATIONS, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, ACTIONS)
        )
        self.epsilon = nn.Buffer(torch.tensor(1.0))

    def forward(self, state: torch.Tensor) -> torch.Tensor:
        greedy = self.q(state).argmax(-1)
        return torch.where(torch.rand(len(state)) < self.epsilon, torch.randint_like(greedy, ACTIONS), greedy)


def ramp(start: float, end: float, fraction: float) -> float:
    return start + (end - start) * min(fraction, 1.0)


def learn(batch: StepBatch, q: nn.Module, target_q: nn.Module, optimizer: torch.optim.Optimizer) -> torch.Tensor:
    """Take one gradient step, and return each row's new priority."""
    with torch.no_grad():
        best = q(batch.next_state).argmax(-1, keepdim=True)
        # `discount` holds the rest of gamma^n, and is zero where the pole fell.
        td_target = batch.reward + GAMMA * batch.discount * target_q(batch.next_state).gather(1, best).squeeze(1)
    value = q(batch.state).gather(1, batch.action[:, None]).squeeze(1)
    loss = (batch.sample_weight * (td_target - value) ** 2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return (td_target - value.detach()).abs() + 1e-3  # a row of priority zero would never be drawn again


def score(q: nn.Module, seed: int) -> float:
    """The mean return of the greedy policy."""
    episodes = evaluate(ENV, lambda state: q(state).argmax(-1), EPISODES, seed=seed, num_envs=EPISODES)
    return float(episodes["return"].mean())


def save(directory: Path, state: dict[str, Any]) -> None:
    """Replace the checkpoint atomically, so that a kill leaves either the old one or the new."""
    with open(directory / "checkpoint.partial", "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, directory / "checkpoint.pt")


def load(directory: Path, flags: str) -> dict[str, Any] | None:
    """The last checkpoint, if there is one. The loader's part holds pickled envs, so resume only your own runs."""
    directory.mkdir(parents=True, exist_ok=True)
    if not (path := directory / "checkpoint.pt").exists():
        return None
    saved = torch.load(path)
    if saved["flags"] != flags:
        raise CliError(f"{path} is from a run with {saved['flags']}, not {flags}")
    return saved


def train(
    seed: int = 0, workers: int = 0, checkpoint: Path | None = None, target: float = 495, max_steps: int = 200_000
) -> tuple[nn.Module, list[tuple[int, float]]]:
    """The Q network, and the env steps and mean greedy return at each evaluation."""
    torch.manual_seed(seed)
    actor = Actor()
    target_q = copy.deepcopy(actor.q)
    optimizer = torch.optim.Adam(actor.parameters(), LEARNING_RATE, fused=True)
    policy = SyncedPolicy(actor)

    flags = f"--seed {seed} --workers {workers}"
    saved = load(checkpoint, flags) if checkpoint else None
    if saved:
        buffer = ReplayBuffer.from_state_dict(saved["buffer"])  # with its priorities, beta and random state
    else:
        buffer = ReplayBuffer(CAPACITY, sampler=PrioritizedSampler(alpha=0.6, beta=0.4), seed=seed)
    sampler = cast(PrioritizedSampler, buffer.sampler)

    # The sink comes after the workers, so no row is added while a checkpoint is taken.
    steps = VectorStepper(ENV, policy, num_envs=NUM_ENVS, seed=seed, rollout_len=ROLLOUT_LEN)
    rows = data_loader(steps.nstep(N_STEP).firstlast(GAMMA), num_workers=workers)
    stored = rows.on_episode(lambda episode: bar.set_postfix(last_return=episode["return"], refresh=False)).sink(buffer)
    batches = data_loader(stored.replay(buffer, BATCH_SIZE, SAMPLES_PER_INSERT, WARMUP))

    parts = {"actor": actor, "target_q": target_q, "optimizer": optimizer, "policy": policy, "loader": batches}
    curve: list[tuple[int, float]] = []
    if saved:
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        curve = saved["curve"]
        print(f"resuming at {buffer.total_added} steps, policy version {policy.model_version}", flush=True)

    with tqdm(total=max_steps, initial=buffer.total_added, unit="step", unit_scale=True, disable=None) as bar:
        stream = iter(batches)
        while not curve or (curve[-1][1] < target and buffer.total_added < max_steps):
            for update in range(1, EVALUATE_EVERY + 1):
                batch = next(stream)
                buffer.update_priorities(batch.sample_key, learn(batch, actor.q, target_q, optimizer))
                if update % TARGET_EVERY == 0:
                    target_q.load_state_dict(actor.q.state_dict())
                if update % PUBLISH_EVERY == 0:
                    sampler.beta = ramp(0.4, 1.0, buffer.total_added / ANNEAL_STEPS)
                    actor.epsilon.fill_(ramp(1.0, 0.05, buffer.total_added / EXPLORE_STEPS))
                    policy.publish()
                    bar.update(buffer.total_added - bar.n)
            curve.append((buffer.total_added, score(actor.q, seed + 1 + len(curve))))
            bar.set_description(f"greedy return {curve[-1][1]:.0f}")
            if checkpoint:
                state = {name: part.state_dict() for name, part in parts.items()}
                save(checkpoint, state | {"buffer": buffer.state_dict(), "curve": curve, "flags": flags})
    rows.close()
    return actor.q, curve


@call_parse
def main(
    seed: int = 0,  # Seeds the networks, the envs and the sampler
    workers: int = 0,  # Processes that step the envs; with 0, this one does
    checkpoint: Path | None = None,  # A directory to save in after each evaluation, and to resume from
    target: float = 495,  # Stop at this mean greedy return, which leaves a margin over CartPole's 475
    max_steps: int = 200_000,  # Or at the first evaluation after this many env steps
) -> None:
    """Train a double DQN on CartPole-v1."""
    torch.set_num_threads(1)  # the network is too small to gain from more
    start = time.perf_counter()
    q, curve = train(seed, workers, checkpoint, target, max_steps)
    # The evaluation that stopped the run may have been lucky, so report one on a seed that it never used.
    mean = score(q, seed + 1 + len(curve))
    seconds = time.perf_counter() - start
    print(f"mean greedy return {mean:.1f} over {EPISODES} fresh episodes, {curve[-1][0]} steps, {seconds:.1f} seconds")
