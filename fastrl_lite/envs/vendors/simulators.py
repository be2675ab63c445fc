"""Simulators that step many envs as tensors, seen as Gymnasium vector envs."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv

from fastrl_lite.data.tree import Tree, tree_map
from fastrl_lite.envs.kinds import is_simulator


def as_vector_env(env: object) -> VectorEnv | None:
    """The env as a `VectorEnv`, or None for a single env or a game."""
    if isinstance(env, VectorEnv):
        return env
    return Simulator(env) if is_simulator(env) else None


class Simulator(VectorEnv):
    """A stateless `VectorEnv` adapter. It moves actions to the env's device, and leaves closing to the env's owner."""

    def __init__(self, env: gym.Env) -> None:
        self._env = env
        self._device = getattr(env.unwrapped, "device", None)
        self.metadata = env.metadata
        self.num_envs = env.get_wrapper_attr("num_envs")
        self.single_observation_space = env.get_wrapper_attr("single_observation_space")
        self.single_action_space = env.get_wrapper_attr("single_action_space")

    def reset(self, *, seed: int | None = None, options: dict[str, object] | None = None) -> Tree:
        return self._env.reset(seed=seed, options=options)

    def step(self, actions: Tree) -> Tree:
        if self._device is not None:
            actions = tree_map(lambda part: torch.as_tensor(np.asarray(part), device=self._device), actions)
        return self._env.step(actions)

    def __repr__(self) -> str:
        return str(self._env)
