"""Seeing what the envs inside a `SyncVectorEnv` return, before it batches them.

It keeps a final observation by reference while it resets that env, casts observations to the space's dtype, and gives
each info key the type of the first env's value. None of that can be told from its results. So for the length of each
call, and no longer, its `envs` are proxies that check and copy observations and note the infos.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.spaces import space_leaves
from fastrl_lite.data.tree import Tree
from fastrl_lite.envs.fields import fitted, nested
from fastrl_lite.envs.info_keys import RawInfo

Numbers = dict[str, np.ndarray]


class _Proxy:
    def __init__(self, env: gym.Env, leaves: list[Leaf] | None, keys: tuple[str, ...]) -> None:
        self._env, self._leaves, self._keys = env, leaves, keys
        self.noted_at_step: Numbers = {}
        self.noted_at_reset: Numbers = {}

    def __getattr__(self, name: str) -> object:
        return getattr(self._env, name)

    def step(self, action: Tree) -> tuple[object, ...]:
        observation, reward, terminated, truncated, info = self._env.step(action)
        self.noted_at_step = self._numbers(info)
        return self._copied(observation), reward, terminated, truncated, info

    def reset(self, **arguments: Any) -> tuple[Tree, RawInfo]:
        observation, info = self._env.reset(**arguments)
        self.noted_at_reset = self._numbers(info)
        return self._copied(observation), info

    def _copied(self, observation: Tree) -> Tree:
        if self._leaves is None:
            return copy.deepcopy(observation)
        return nested([array.copy() for array in fitted(observation, self._leaves)], self._leaves)

    def _numbers(self, info: RawInfo) -> Numbers:
        numbers = (key for key in self._keys if isinstance(info.get(key), int | float | np.generic | np.ndarray))
        return {key: np.array(info[key]) for key in numbers}


class SubEnvs:
    """The envs of one `SyncVectorEnv`."""

    def __init__(self, vector: gym.vector.SyncVectorEnv, info_keys: tuple[str, ...]) -> None:
        self._vector, self._keys = vector, info_keys
        self._proxies: list[Any] = []
        self._leaves: list[Leaf] | None = None
        with contextlib.suppress(TypeError):  # a space that cannot be stored, which a wrapper turns into one that can
            self._leaves = space_leaves(vector.single_observation_space, ("state",))

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        envs = self._vector.envs
        self._proxies = [_Proxy(env, self._leaves, self._keys) for env in envs]
        try:
            self._vector.envs = self._proxies
            yield
        finally:
            self._vector.envs = envs

    def exact_info(self, env: int, info: RawInfo, is_reset: bool) -> RawInfo:
        """One env's part of the last call's info, with its own values in place of those that batching has cast."""
        if env >= len(self._proxies):  # a wrapper shows more envs than there are
            return info
        proxy = self._proxies[env]
        noted = proxy.noted_at_reset if is_reset else proxy.noted_at_step
        return {key: noted[key] if key in noted and _was_cast(noted[key], info[key]) else info[key] for key in info}


def _was_cast(own: np.ndarray, batched: object) -> bool:
    """False for a value that is unchanged, and for one that a wrapper has changed on purpose."""
    if not isinstance(batched, np.generic | np.ndarray) or batched.dtype == own.dtype or np.array_equal(own, batched):
        return False
    with np.errstate(all="ignore"):
        return np.array_equal(own.astype(batched.dtype), batched)
