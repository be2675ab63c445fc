"""Random numbers for exploration.

Each env, or each agent of a game, has a generator of its own. So its actions depend neither on which worker has it nor
on the envs beside it, and no two workers draw the same numbers.
"""

import numpy as np

from fastrl_lite.data import StepBatch
from fastrl_lite.runtime.pipe import State

Actor = int | tuple[int, int]  # an env_id, or in a game an env_id and an agent_id


def list_actors(step: StepBatch | None, rows: int) -> list[Actor]:
    """The env or agent of each row of an agent's input. Rows that do not say are taken for envs 0, 1 and so on."""
    if step is None or "env_id" not in step:
        return list(range(rows if step is None else len(step)))
    if "agent_id" in step:
        return list(zip(step.env_id.tolist(), step["agent_id"].tolist()))
    return step.env_id.tolist()


def new_generator(seed: int | None, actor: Actor, purpose: tuple[int, ...] = ()) -> np.random.Generator:
    """`purpose` tells apart the generators that several pipes make for one actor from one seed."""
    key = actor if isinstance(actor, tuple) else (actor,)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(*purpose, *key)))


def save_generator(generator: np.random.Generator) -> State:
    return dict(generator.bit_generator.state)


def load_generator(state: State) -> np.random.Generator:
    generator = np.random.default_rng()
    generator.bit_generator.state = state
    return generator
