"""Tic-tac-toe by self-play: one double DQN plays both seats, and then meets a random player.

python examples/self_play.py --seed 0
"""

import copy
import time
from collections.abc import Callable

import torch
from fastcore.script import call_parse
from pettingzoo.classic.tictactoe import tictactoe
from torch import nn
from tqdm.auto import tqdm

from fastrl_lite import (
    AgentBase,
    AgentHead,
    ArgMaxer,
    EpsilonSelector,
    ReplayBuffer,
    SimpleModelRunner,
    StepBatch,
    StepFieldSelector,
    VectorStepper,
    evaluate,
)

NUM_GAMES, ROLLOUT_LEN = 32, 4
GAMMA, LEARNING_RATE = 0.95, 2e-3
EPSILON = 0.5  # high, so that it meets the boards that a poor player leaves
CAPACITY, WARMUP, BATCH_SIZE, SAMPLES_PER_INSERT = 20_000, 1_000, 256, 16
TARGET_EVERY = 100  # updates

State = dict[str, torch.Tensor]  # a board as its mover sees it, and an `action_mask`


class Q(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(18, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 9))

    def forward(self, state: State) -> torch.Tensor:
        return self.layers(state["observation"].flatten(1).float())


def best_legal(values: torch.Tensor, state: State) -> torch.Tensor:
    return values.masked_fill(state["action_mask"] == 0, -torch.inf).argmax(1, keepdim=True)


def learn(batch: StepBatch, q: Q, target_q: Q, optimizer: torch.optim.Optimizer) -> None:
    """A row runs to the same player's next turn, so this is the target of a single env, with no change of sign."""
    with torch.no_grad():
        best = best_legal(q(batch.next_state), batch.next_state)
        td_target = batch.reward + GAMMA * batch.discount * target_q(batch.next_state).gather(1, best).squeeze(1)
    loss = nn.functional.mse_loss(q(batch.state).gather(1, batch.action[:, None]).squeeze(1), td_target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(seed: int, updates: int) -> Q:
    torch.manual_seed(seed)
    q = Q()
    target_q = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, updates)

    # `ArgMaxer` and `EpsilonSelector` obey the observation's `action_mask`.
    agent = AgentHead(EpsilonSelector(ArgMaxer(SimpleModelRunner(StepFieldSelector(AgentBase(q)))), epsilon=EPSILON))
    buffer = ReplayBuffer(CAPACITY, seed=seed)
    with VectorStepper(tictactoe.env, agent, num_envs=NUM_GAMES, seed=seed, rollout_len=ROLLOUT_LEN) as steps:
        batches = steps.sink(buffer).replay(buffer, BATCH_SIZE, SAMPLES_PER_INSERT, WARMUP).header(updates)
        for update, batch in enumerate(tqdm(batches, total=updates, unit="update", disable=None), 1):
            learn(batch, q, target_q, optimizer)
            schedule.step()
            if update % TARGET_EVERY == 0:
                target_q.load_state_dict(q.state_dict())
    return q


def play_random(q: Callable[[State], torch.Tensor], seat: int, games: int) -> tuple[float, float]:
    """The shares of its games that the greedy policy wins and loses from one seat, against a random player."""

    def players(state: State, step: StepBatch) -> torch.Tensor:
        values = q(state)
        return best_legal(values.where(step["agent_id"][:, None] == seat, torch.rand_like(values)), state).squeeze(1)

    episodes = evaluate(tictactoe.env, players, 2 * games, num_envs=10)  # one for each player of each game
    returns = episodes["return"][episodes["agent_id"] == seat]
    return float((returns > 0).mean()), float((returns < 0).mean())


@call_parse
def main(
    seed: int = 0,  # Seeds the network, the exploration, the sampler and the random player
    updates: int = 3_000,  # Gradient steps, each of which takes 16 new moves
    games: int = 500,  # Against the random player, from each seat
) -> None:
    """Learn tic-tac-toe by self-play."""
    torch.set_num_threads(1)  # the network is too small to gain from more
    start = time.perf_counter()
    q = train(seed, updates)
    for seat, name in enumerate(("first", "second")):
        won, lost = play_random(q, seat, games)
        print(f"moving {name}: won {won:.1%} and lost {lost:.1%} of {games} games against a random player")
    print(f"{time.perf_counter() - start:.1f} seconds")
