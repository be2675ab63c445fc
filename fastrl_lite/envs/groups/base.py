"""The interface of a group of envs, and choosing the actions for one of its steps."""

import functools
from collections.abc import Sequence
from typing import Protocol

import gymnasium as gym
import numpy as np

from fastrl_lite.agents.driver import Driver
from fastrl_lite.data.columns import select
from fastrl_lite.data.tree import Tree, tree_map
from fastrl_lite.envs.fields import Spaces
from fastrl_lite.envs.groups.rollout import Rollout, Where, put


class EnvGroup(Protocol):
    """Envs that an agent acts in with one call. Each has a column in the rollout, as each agent of a game does."""

    size: int  # the number of columns
    spaces: Spaces
    action_spaces: list[gym.Space]  # one for all columns, or one for each if their bounds or choices differ
    resets_by_stepping: bool  # whether the call after an episode's end only resets that env, and is no row
    can_step_some: bool  # whether `step` heeds `count`
    rollout_type: type[Rollout] = Rollout
    game_of_seat: Sequence[int] = ()  # if the envs are games: for each column, its game's position
    agent_of_seat: Sequence[int] = ()

    def reset(self, rollout: Rollout, positions: list[int]) -> None:
        """Start new episodes in the envs of these handles, and put their states in the rollout's first call."""

    def draw_actions(self, rollout: Rollout, call: int, columns: Sequence[int]) -> list[np.ndarray]:
        """Random legal actions for these columns: an array for each leaf, with a row for each column."""

    def step(self, rollout: Rollout, call: int, actions: list[np.ndarray] | None, count: int) -> None:
        """Step the first `count` envs, at random if there are no actions, and reset those that end.

        `actions` has a row for each of `rollout.asked_columns(call, count)`. It fills in the results of `call`, and
        the states of the next.
        """


def ask_agent(driver: Driver, rollout: Rollout, call: int, count: int) -> list[np.ndarray]:
    """The actions of `rollout.asked_columns(call, count)`, as an array for each leaf. Extras go into the rollout."""
    columns = rollout.asked_columns(call, count) if rollout.has_agents or count < rollout.size else None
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


def store_actions(actions: list[np.ndarray], rollout: Rollout, call: int, count: int) -> None:
    """Put these in the rows of a finished call, in place of the actions that the envs got."""
    columns = rollout.asked_columns(call, count)
    put(rollout.actions, call if columns is None else (call, columns), actions)


def _context_of(rollout: Rollout, columns: np.ndarray) -> dict[str, Tree]:
    return tree_map(lambda values: select(values, columns), rollout.context())


def randomize(actions: list[np.ndarray], group: EnvGroup, rollout: Rollout, call: int, most: int) -> int:
    """Put random actions in place of the agent's, for at most so many of the call's rows. Returns their number."""
    asked = rollout.asked_columns(call, group.size)
    columns = (np.flatnonzero(~rollout.is_filler[call]) if asked is None else asked)[:most]
    if len(columns):
        rows = columns if asked is None else slice(len(columns))
        for array, drawn in zip(actions, group.draw_actions(rollout, call, columns.tolist())):
            array[rows] = drawn
    return len(columns)
