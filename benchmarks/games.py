"""Collecting from 8 games of simple_spread and of Connect Four, against loops that step them and keep nothing."""

import functools
from collections.abc import Iterator

import numpy as np
import torch
from harness import OURS, Result, memmap, race, timed
from mpe2.simple_spread.simple_spread import parallel_env
from pettingzoo.classic.connect_four import connect_four

from fastrl_lite import VectorStepper

GAMES, AGENTS, TURNS = 8, 3, 100
ROWS = GAMES * AGENTS * TURNS
BARE = "the bare PettingZoo loop"


def ours(games: list, policy=None) -> float:
    with memmap(ROWS) as buffer:
        rate = timed(VectorStepper(games, policy, seed=0, n=ROWS).nstep(3).firstlast(0.99).sink(buffer).run, ROWS)
        assert buffer.total_added == ROWS
    return rate


def bare_loop(games: list) -> float:
    def work() -> None:
        for game in games:
            game.reset(seed=0)
        for _ in range(TURNS):
            for game in games:
                game.step({agent: game.action_space(agent).sample() for agent in game.agents})
                if not game.agents:
                    game.reset()

    return timed(work, ROWS)


def bare_loop_with_policy(games: list, policy) -> float:
    """One call of the policy for all agents of all games, as ours makes."""

    @torch.no_grad()
    def work() -> None:
        seen = [game.reset(seed=0)[0] for game in games]
        for _ in range(TURNS):
            states = np.stack([observations[agent] for game, observations in zip(games, seen) for agent in game.agents])
            actions = iter(policy(torch.from_numpy(states)).tolist())
            for number, game in enumerate(games):
                seen[number] = game.step({agent: next(actions) for agent in game.agents})[0]
                if not game.agents:
                    seen[number] = game.reset()[0]

    return timed(work, ROWS)


def bare_turns(games: list, policy=None) -> float:
    """Each game moves in turn: at random, or by one call of the policy for all, as ours makes."""
    generator = np.random.default_rng(0)

    def next_turn(game) -> dict:
        while True:
            if not game.agents:
                game.reset()
            observation, _, terminated, truncated, _ = game.last()
            if not (terminated or truncated):
                return observation
            game.step(None)

    def draw(mask: np.ndarray) -> int:
        (legal,) = mask.nonzero()  # several times as quick as `action_space.sample(mask)`
        return legal[int(generator.random() * len(legal))]

    @torch.no_grad()
    def work() -> None:
        for game in games:
            game.reset(seed=0)
        for _ in range(ROWS // GAMES):
            seen = [next_turn(game) for game in games]
            if policy is None:
                actions = [draw(observation["action_mask"]) for observation in seen]
            else:
                actions = policy(
                    {key: torch.from_numpy(np.stack([one[key] for one in seen])) for key in seen[0]}
                ).tolist()
            for game, action in zip(games, actions):
                game.step(action)

    return timed(work, ROWS)


def taking_turns() -> Iterator[Result]:
    games = [connect_four.env() for _ in range(GAMES)]
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(84, 64), torch.nn.Tanh(), torch.nn.Linear(64, 7))

    def policy(state: dict[str, torch.Tensor]) -> torch.Tensor:
        return network(state["observation"].float()).masked_fill(state["action_mask"] == 0, -torch.inf).argmax(1)

    for agent, name in ((None, "8 Connect Four games"), (policy, "8 Connect Four games and an MLP")):
        rivals = {OURS: functools.partial(ours, games, agent), BARE: functools.partial(bare_turns, games, agent)}
        yield from race(f"{name}, 3-step rows", "rows/s", rivals, {BARE: 0.85})


def collecting() -> Iterator[Result]:
    games = [parallel_env() for _ in range(GAMES)]
    rivals = {OURS: functools.partial(ours, games), BARE: functools.partial(bare_loop, games)}
    yield from race("8 simple_spread games, 3-step rows", "rows/s", rivals, {BARE: 0.85}, rounds=21)

    network = torch.nn.Sequential(torch.nn.Linear(18, 64), torch.nn.Tanh(), torch.nn.Linear(64, 5))

    def policy(state: torch.Tensor) -> torch.Tensor:
        return network(state).argmax(1)

    rivals = {OURS: lambda: ours(games, policy), BARE: lambda: bare_loop_with_policy(games, policy)}
    yield from race("8 simple_spread games and an MLP, 3-step rows", "rows/s", rivals, {BARE: 0.85}, rounds=21)
