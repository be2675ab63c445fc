"""What a same-step env says in its info of the episodes that it has just reset.

Gymnasium has `final_obs`, an entry for each env, and `final_info`, batched like an info. ALE and Isaac Lab batch
`final_obs` like an observation. Gymnasium before 1.0 and ManiSkill call it `final_observation`.
"""

from collections.abc import Mapping

import numpy as np
import torch

from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.tree import Tree
from fastrl_lite.envs.fields import fitted, nested, on_host, parts
from fastrl_lite.envs.info_keys import RawInfo

_FINAL_KEYS = ("final_obs", "final_observation")


def final_observations(info: RawInfo, envs: np.ndarray, leaves: list[Leaf]) -> dict[int, list[np.ndarray]]:
    """For each of these envs that has one."""
    key = next((key for key in _FINAL_KEYS if key in info), None)
    if key is None or not len(envs):
        return {}
    if f"_{key}" in info:
        envs = envs[on_host(info[f"_{key}"])[envs].astype(bool)]
    finals = info[key]
    if isinstance(finals, np.ndarray | list):
        return {env: fitted(finals[env], leaves) for env in envs.tolist() if finals[env] is not None}
    return observations_of(finals, envs, leaves)


def observations_of(batched: Tree, envs: np.ndarray, leaves: list[Leaf]) -> dict[int, list[np.ndarray]]:
    """Those of some envs. The others' are not looked at, since they may hold anything."""
    columns = [on_host(part) if isinstance(part, torch.Tensor) else part for part in parts(batched, leaves)]
    return {env: fitted(nested((column[env] for column in columns), leaves), leaves) for env in envs.tolist()}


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
