"""A vector env's autoreset mode, and the final observations and infos that it gives in same-step mode.

Gymnasium has `final_obs`, an entry for each env, and `final_info`, batched like an info. ALE and Isaac Lab batch
`final_obs` like an observation. Gymnasium before 1.0 and ManiSkill call it `final_observation`.
"""

from collections.abc import Mapping
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

from fastrl_lite._arguments import check_choice
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.tree import Tree
from fastrl_lite.envs.fields import checked_leaves, nested, parts, to_numpy
from fastrl_lite.envs.info_keys import RawInfo
from fastrl_lite.envs.kinds import list_wrappers

MODES = {"next_step": AutoresetMode.NEXT_STEP, "same_step": AutoresetMode.SAME_STEP, "disabled": AutoresetMode.DISABLED}
_NAMES = {mode: name for name, mode in MODES.items()}
_SAME_STEP = (AutoresetMode.SAME_STEP, AutoresetMode.SAME_STEP.value)
_HOW_TO_SAY = "pass autoreset='next_step', 'same_step' or 'disabled'"


class Mode(NamedTuple):
    value: AutoresetMode
    is_declared: bool  # by the env itself. A mode that only the user states is checked at every episode's end.


def check_autoreset(autoreset: str | AutoresetMode | None, final_obs: str | None) -> str | None:
    name = _NAMES[autoreset] if isinstance(autoreset, AutoresetMode) else autoreset
    check_choice("autoreset", name, (*MODES, None))
    if check_choice("final_obs", final_obs, ("repeat", None)) and name not in ("same_step", None):
        raise ValueError(f"final_obs='repeat' is for same-step envs: with autoreset={name!r} the real one is known")
    return name


def choose_mode(env: gym.vector.VectorEnv, autoreset: str | None) -> Mode:
    """The user's `autoreset` if there is one, and otherwise the mode that the env declares."""
    declared = _declared_mode(env)
    if autoreset is not None:
        mode = MODES[autoreset]
        if (real := _known_mode(env) or mode) is not mode:
            raise ValueError(f"autoreset is {autoreset!r}, but {env} was made to reset in {_NAMES[real]!r} mode")
        return Mode(mode, is_declared=declared in (mode, mode.value))
    if declared is None:
        raise ValueError(f"{env} declares no metadata['autoreset_mode'] of its own: {_HOW_TO_SAY}")
    try:
        mode = AutoresetMode(declared)
    except ValueError:
        raise ValueError(f"{env} declares the unknown autoreset mode {declared!r}: {_HOW_TO_SAY}") from None
    for wrapper in list_wrappers(env):
        if not _keeps_finals(wrapper) and _declared_mode(wrapper.env) in _SAME_STEP:
            raise ValueError(
                f"{type(wrapper).__name__} wraps a same-step env, whose final observations and infos it may not treat "
                "like the others. Pass autoreset='same_step' if it does, or make the env in next-step mode."
            )
    return Mode(mode, is_declared=True)


def _keeps_finals(wrapper: VectorWrapper) -> bool:
    """Whether it is known to leave observations alone, or to transform the final ones too."""
    step = type(wrapper).step
    if isinstance(wrapper, gym.vector.VectorObservationWrapper):
        return step is not gym.vector.VectorObservationWrapper.step and type(wrapper).__module__.startswith(
            "gymnasium."
        )
    return step.__module__.startswith("gymnasium.")


def _known_mode(env: gym.vector.VectorEnv) -> AutoresetMode | None:
    """Where no code but Gymnasium's or ALE's resets the envs, the mode is more than a declaration."""
    if type(env).__module__.partition(".")[0] not in ("gymnasium", "ale_py"):
        return None
    if isinstance(env, VectorWrapper):
        return _known_mode(env.env)
    mode = _declared_mode(env)
    return None if mode is None else AutoresetMode(mode)


def _declared_mode(env: gym.vector.VectorEnv) -> object:
    """A wrapper's own mode if it declares one, and otherwise that of the env inside."""
    inner = env.unwrapped
    if env.metadata is gym.vector.VectorEnv.metadata or env.metadata is gym.Env.metadata:
        return getattr(inner, "autoreset_mode", None)  # a mode in that dict may be another env's, such as ALE's
    mode = env.metadata.get("autoreset_mode")
    may_be_overwritten = mode == inner.metadata.get("autoreset_mode") and (env is inner or _shares_metadata(inner))
    if mode is None or may_be_overwritten:
        mode = getattr(inner, "autoreset_mode", None) or mode
    return mode


def _shares_metadata(env: gym.vector.VectorEnv) -> bool:
    """ALE and Gymnasium 1.1 write their mode into a class's metadata, where the next env overwrites it."""
    if isinstance(env, SyncVectorEnv):
        return env.metadata is env.envs[0].metadata
    return isinstance(env, AsyncVectorEnv) or env.metadata is type(env).metadata


_FINAL_KEYS = ("final_obs", "final_observation")


def final_observations(info: RawInfo, envs: np.ndarray, leaves: list[Leaf]) -> dict[int, list[np.ndarray]]:
    """The final observation of each of these envs that has one."""
    key = next((key for key in _FINAL_KEYS if key in info), None)
    if key is None or not len(envs):
        return {}
    if f"_{key}" in info:
        envs = envs[to_numpy(info[f"_{key}"])[envs].astype(bool)]
    finals = info[key]
    if isinstance(finals, np.ndarray | list):
        return {env: checked_leaves(finals[env], leaves) for env in envs.tolist() if finals[env] is not None}
    return observations_of(finals, envs, leaves)


def observations_of(batched: Tree, envs: np.ndarray, leaves: list[Leaf]) -> dict[int, list[np.ndarray]]:
    """Take some envs' observations out of a batch. The others are not checked, since they may hold anything."""
    columns = [to_numpy(part) if isinstance(part, torch.Tensor) else part for part in parts(batched, leaves)]
    return {env: checked_leaves(nested((column[env] for column in columns), leaves), leaves) for env in envs.tolist()}


def info_before_reset(info: RawInfo, observation: Tree, leaves: list[Leaf]) -> RawInfo:
    """What the step said of the envs that went on, if the info is a reset's. That is so for ManiSkill.

    It returns the info of its reset of some envs, and keeps that of the step, for all envs, as `final_info`.
    """
    has_its_names = "final_observation" in info and isinstance(info.get("final_info"), Mapping)
    return info["final_info"] if has_its_names and is_of_tensors(observation, leaves) else {}


def with_final_statistics(info: RawInfo) -> RawInfo:
    """Gymnasium's vector `RecordEpisodeStatistics` tells of an episode beside the reset's info, not in `final_info`."""
    if not isinstance(info.get("final_info"), Mapping):
        return info
    names = [name for name, value in info.items() if isinstance(value, Mapping) and value.keys() == {"r", "l", "t"}]
    moved = {key: info[key] for name in names for key in (name, f"_{name}") if key in info}
    return {key: info[key] for key in info.keys() - moved.keys()} | {"final_info": {**info["final_info"], **moved}}


def is_of_tensors(observation: Tree, leaves: list[Leaf]) -> bool:
    return isinstance(parts(observation, leaves)[0], torch.Tensor)
