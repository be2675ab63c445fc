"""Splitting a vector env's info by env, and checking what a `SyncVectorEnv`'s sub-envs return before it is batched.

`SyncVectorEnv` keeps a final observation by reference while it resets that env, casts observations to the space's
dtype, and gives each info key the type of the first env's value. None of that shows in its results. So for the length
of each call its `envs` are proxies that check and copy observations and record the infos.

A user's code must never meet a proxy. So a subclass of `SyncVectorEnv` is not watched, nor one inside a wrapper that
may run such code, and the real envs are put back while any of them runs.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv
from gymnasium.wrappers import vector as wrappers

from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.spaces import space_leaves
from fastrl_lite.data.tree import Tree
from fastrl_lite.envs.fields import checked_leaves, nested
from fastrl_lite.envs.groups.rollout import Rollout
from fastrl_lite.envs.info_keys import InfoKeys, RawInfo
from fastrl_lite.envs.spaces import StateFormat, keep_parts
from fastrl_lite.envs.vendors.simulators import Simulator

Numbers = dict[str, np.ndarray]

# Those of Gymnasium's wrappers that take no function of the user's.
_PLAIN_WRAPPERS = (
    wrappers.ClipAction,
    wrappers.ClipReward,
    wrappers.DtypeObservation,
    wrappers.FilterObservation,
    wrappers.FlattenObservation,
    wrappers.GrayscaleObservation,
    wrappers.NormalizeObservation,
    wrappers.NormalizeReward,
    wrappers.RecordEpisodeStatistics,
    wrappers.RescaleAction,
    wrappers.RescaleObservation,
    wrappers.ReshapeObservation,
    wrappers.ResizeObservation,
)


def can_be_watched(env: VectorEnv) -> bool:
    """Whether this is a `SyncVectorEnv`, and only Gymnasium's code lies between its caller and its envs."""
    if isinstance(env, _PLAIN_WRAPPERS):
        return type(env) in _PLAIN_WRAPPERS and can_be_watched(env.env)
    return type(env) is SyncVectorEnv


class _Proxy:
    def __init__(
        self,
        env: gym.Env,
        leaves: list[Leaf] | None,
        keeps_all: bool,
        keys: InfoKeys,
        unwatched: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._env, self._leaves, self._keys, self._unwatched = env, leaves, keys, unwatched
        self._keeps_all = keeps_all  # whether the leaves are the whole observation, in the form that it has
        self.noted_at_step: Numbers = {}
        self.noted_at_reset: Numbers = {}

    def __getattr__(self, name: str) -> object:
        return getattr(self._env, name)

    def step(self, action: Tree) -> tuple[object, ...]:
        with self._unwatched():
            observation, reward, terminated, truncated, info = self._env.step(action)
        self.noted_at_step = self._numbers(info)
        return self._copied(observation), reward, terminated, truncated, info

    def reset(self, **arguments: Any) -> tuple[Tree, RawInfo]:
        with self._unwatched():
            observation, info = self._env.reset(**arguments)
        self.noted_at_reset = self._numbers(info)
        return self._copied(observation), info

    def _copied(self, observation: Tree) -> Tree:
        if self._leaves is not None:
            checked = checked_leaves(observation, self._leaves)
            if self._keeps_all:
                return nested([array.copy() for array in checked], self._leaves)
        return copy.deepcopy(observation)

    def _numbers(self, info: RawInfo) -> Numbers:
        info = self._keys.flattened(info)
        numbers = (key for key in self._keys.keys if isinstance(info.get(key), int | float | np.generic | np.ndarray))
        return {key: np.array(info[key]) for key in numbers}


class SubEnvs:
    """Puts checking proxies around the sub-envs of a vector env that `can_be_watched`."""

    def __init__(self, env: VectorEnv, info_keys: InfoKeys, state_format: StateFormat) -> None:
        self._vector, self._keys = cast(SyncVectorEnv, env.unwrapped), info_keys
        self._proxies: list[Any] = []
        self._leaves: list[Leaf] | None = None
        self._keeps_all = False
        # It may be a space that cannot be stored, which a wrapper turns into one that can.
        with contextlib.suppress(TypeError):
            kept = keep_parts(self._vector.single_observation_space, state_format.keys)
            self._leaves = space_leaves(kept, ("state",))
            self._keeps_all = state_format.keys is None and not any(leaf.varies for leaf in self._leaves)

    def watched(self) -> AbstractContextManager[None]:
        envs = self._vector.envs
        unwatched = functools.partial(self._holding, envs)
        self._proxies = [_Proxy(env, self._leaves, self._keeps_all, self._keys, unwatched) for env in envs]
        return self._holding(self._proxies)

    @contextlib.contextmanager
    def _holding(self, envs: list[gym.Env]) -> Iterator[None]:
        before = self._vector.envs
        try:
            self._vector.envs = envs
            yield
        finally:
            self._vector.envs = before

    def exact_info(self, env: int, info: RawInfo, is_reset: bool) -> RawInfo:
        """One env's part of the last call's info, with its own values in place of those that batching has cast."""
        proxy = self._proxies[env]
        noted = proxy.noted_at_reset if is_reset else proxy.noted_at_step
        return {key: noted[key] if key in noted and _was_cast(noted[key], info[key]) else info[key] for key in info}


def _was_cast(own: np.ndarray, batched: object) -> bool:
    """Whether batching has changed the value, and not only its type."""
    if not isinstance(batched, np.generic | np.ndarray) or batched.dtype == own.dtype or np.array_equal(own, batched):
        return False
    with np.errstate(all="ignore"):
        return np.array_equal(own.astype(batched.dtype), batched)


class VectorInfos:
    """Records each env's part of a vector env's info in the rollout. Without `info_keys` it does nothing."""

    def __init__(self, env: VectorEnv, keys: InfoKeys, sub_envs: SubEnvs | None, repeats_final: bool) -> None:
        self._env, self._keys, self._sub_envs = env, keys, sub_envs
        # An env that hides its resets, as Isaac Lab does, has one info for the whole call.
        self._has_one_info = repeats_final or isinstance(env, Simulator)

    def note_steps(
        self, rollout: Rollout, call: int, envs: Iterable[int], info: RawInfo, fallback: RawInfo | None = None
    ) -> None:
        if not self._keys.keys:
            return
        infos = self._split(info, envs, is_reset=False)
        if fallback:
            infos = {env: {**more, **infos[env]} for env, more in self._split(fallback, infos, is_reset=False).items()}
        for env, own in infos.items():
            rollout.put_info(call, env, own)

    def note_last_steps(self, rollout: Rollout, call: int, ended: np.ndarray, info: RawInfo) -> None:
        """Record the final infos of envs that were reset in the same call."""
        if not self._keys.keys:
            return
        final_info = info.get("final_info", info if self._has_one_info else None)
        if final_info is None:
            raise ValueError(f"{self._env} gives no 'final_info', so info_keys need it in next-step autoreset mode")
        if isinstance(final_info, np.ndarray | list):  # an info for each env, as before Gymnasium 1.0
            for env in ended.tolist():
                rollout.put_info(call, env, final_info[env])
        else:
            self.note_steps(rollout, call, ended, final_info)

    def note_resets(self, rollout: Rollout, envs: Iterable[int], info: RawInfo) -> None:
        if not self._keys.keys:
            return
        for env, own in self._split(info, envs, is_reset=True).items():
            rollout.infos[env] = self._keys.copy(own)

    def _split(self, info: RawInfo, envs: Iterable[int], is_reset: bool) -> dict[int, RawInfo]:
        if not isinstance(info, Mapping):
            raise TypeError(f"info_keys need one dict as the info of {self._env}: take away any DictInfoToList")
        envs = list(map(int, envs))
        infos: dict[int, RawInfo] = dict(zip(envs, self._keys.split(info, envs)))
        if self._sub_envs is None:
            return infos
        return {env: self._sub_envs.exact_info(env, own, is_reset) for env, own in infos.items()}
