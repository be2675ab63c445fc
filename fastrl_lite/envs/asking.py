"""The actions for one call of a rollout."""

import functools

import numpy as np

from fastrl_lite.agents.driver import Driver
from fastrl_lite.data.columns import select
from fastrl_lite.data.tree import Tree, tree_map
from fastrl_lite.envs.groups import EnvGroup
from fastrl_lite.envs.rollout import Rollout, Where


def ask_agent(driver: Driver, rollout: Rollout, call: int) -> list[np.ndarray]:
    """An array for each leaf, with a row for each of `rollout.asked_columns(call)`. The extras go into the rollout."""
    columns = rollout.asked_columns(call) if rollout.has_agents else None
    where: Where = call
    context, memories = rollout.context, rollout.memories
    if columns is not None:
        where, memories = (call, columns), [array[columns] for array in memories]
        context = functools.partial(_context_of, rollout, columns)
    observation = [array[where] for array in rollout.states]
    actions, extras = driver.act(rollout.spaces.state, observation, context, memories)
    for leaf in driver.extras or ():
        rollout.put_extra(leaf, where, extras[leaf.path][0])
    return actions


def _context_of(rollout: Rollout, columns: np.ndarray) -> dict[str, Tree]:
    return tree_map(lambda values: select(values, columns), rollout.context())


def randomize(actions: list[np.ndarray], group: EnvGroup, rollout: Rollout, call: int, most: int) -> int:
    """Put random actions in place of the agent's, for at most so many of the call's rows. Returns their number."""
    columns = np.flatnonzero(~rollout.is_filler[call])[:most]
    if len(columns):
        are_all_asked = rollout.asked_columns(call) is None
        rows = columns if are_all_asked else slice(len(columns))
        for array, drawn in zip(actions, group.draw_actions(columns.tolist())):
            array[rows] = drawn
    return len(columns)
