"""Choosing the group that steps some open envs."""

from typing import NamedTuple

from fastrl_lite.envs.groups.base import EnvGroup
from fastrl_lite.envs.groups.games import GameGroup
from fastrl_lite.envs.groups.list import ListGroup
from fastrl_lite.envs.groups.turns import TurnGroup
from fastrl_lite.envs.groups.vector import VectorGroup
from fastrl_lite.envs.handle import EnvHandle
from fastrl_lite.envs.info_keys import InfoKeys
from fastrl_lite.envs.kinds import is_game, is_turn_based
from fastrl_lite.envs.spaces import StateFormat
from fastrl_lite.envs.vendors.simulators import as_vector_env


class GroupOptions(NamedTuple):
    state_format: StateFormat
    autoreset: str | None
    repeats_final: bool
    has_global_state: bool


def make_group(handles: list[EnvHandle], info_keys: InfoKeys, options: GroupOptions) -> EnvGroup:
    state_format, autoreset, repeats_final, has_global_state = options
    first = handles[0].env
    games = sum(is_game(handle.env) for handle in handles)
    if games not in (0, len(handles)):
        raise TypeError("envs holds both games and single envs: give each kind a stepper of its own")
    if has_global_state and not games:
        raise ValueError(f"global_state=True is for PettingZoo games, and {first} is none")
    if (vector := as_vector_env(first)) is not None:
        return VectorGroup(handles[0], vector, info_keys, state_format, autoreset, repeats_final)
    if autoreset is not None:
        raise ValueError(f"autoreset says how a vector env resets, but {first} is none: leave it out")
    if games:
        if any(is_turn_based(handle.env) != is_turn_based(first) for handle in handles):
            raise TypeError("envs holds both turn-based and parallel games: give each kind a stepper of its own")
        return (TurnGroup if is_turn_based(first) else GameGroup)(
            handles, state_format, has_global_state, repeats_final
        )
    return ListGroup(handles, state_format)
