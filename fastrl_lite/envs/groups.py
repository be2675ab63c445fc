"""What `VectorStepper` needs of the envs that it steps into a rollout: a list, a vector env, or games."""

from collections.abc import Sequence
from typing import Protocol

import gymnasium as gym
import numpy as np

from fastrl_lite.envs.fields import Spaces
from fastrl_lite.envs.rollout import Rollout


class EnvGroup(Protocol):
    """Envs that an agent acts in with one call. Each has a column in the rollout, as each agent of a game does."""

    size: int  # the number of columns
    spaces: Spaces
    action_spaces: list[gym.Space]  # one for all columns, or one for each if their bounds or choices differ
    resets_by_stepping: bool  # whether the call after an episode's end only resets that env, and is no row
    can_step_some: bool  # whether `step` heeds `count`

    def reset(self, rollout: Rollout, positions: list[int]) -> None:
        """Start new episodes in the envs of these handles, and put their states in the rollout's first call."""

    def draw_actions(self, columns: Sequence[int]) -> list[np.ndarray]:
        """Random actions for these columns: an array for each leaf, with a row for each column."""

    def step(self, rollout: Rollout, call: int, actions: list[np.ndarray] | None, count: int) -> None:
        """Step the first `count` envs, at random if there are no actions, and reset those that end.

        `actions` has a row for each of `rollout.asked_columns(call)`. It fills in the results of `call`, and the
        states of the next.
        """
