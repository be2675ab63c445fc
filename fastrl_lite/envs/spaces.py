"""Finding one env's spaces, for a single env, a vector env or a game, and applying `state_keys` and `dtype`."""

from collections.abc import Iterable
from typing import NamedTuple, cast

import gymnasium as gym
import numpy as np
import torch

from fastrl_lite.data.spaces import space_leaves
from fastrl_lite.envs.kinds import AnyEnv, Game, is_game, list_agents
from fastrl_lite.envs.vendors.simulators import as_vector_env

_FLOATS = {torch.float16: "float16", torch.float32: "float32", torch.float64: "float64"}  # those that a space can have


class EnvSpaces(NamedTuple):
    observation: gym.Space  # as `StateFormat` leaves it
    action: gym.Space


class StateFormat(NamedTuple):
    """Which parts of an observation the agent and the rows get, and the dtype of its floats. None changes nothing."""

    keys: tuple[str, ...] | None
    dtype: str | None

    def apply(self, space: gym.Space) -> gym.Space:
        kept = keep_parts(space, self.keys)
        return kept if self.dtype is None else _with_floats(kept, self.dtype)


def check_state_format(state_keys: Iterable[str] | None, dtype: torch.dtype | None) -> StateFormat:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype in _FLOATS):
        raise TypeError(f"dtype must be torch.float16, torch.float32 or torch.float64, not {dtype!r}")
    return StateFormat(_check_state_keys(state_keys), None if dtype is None else _FLOATS[dtype])


def _check_state_keys(state_keys: Iterable[str] | None) -> tuple[str, ...] | None:
    if state_keys is None:
        return None
    keys = tuple(state_keys) if isinstance(state_keys, Iterable) and not isinstance(state_keys, str) else (state_keys,)
    if not all(isinstance(key, str) for key in keys):
        raise TypeError(f"state_keys must be strings, not {state_keys!r}")
    if not keys:
        raise ValueError("state_keys is empty: name at least one part of the observation, or pass None for all")
    return keys


def spaces_of(env: AnyEnv, state_format: StateFormat) -> EnvSpaces:
    if is_game(env):
        return _shared_spaces(env, state_format)
    vector = as_vector_env(env)
    if vector is not None:
        return EnvSpaces(state_format.apply(vector.single_observation_space), vector.single_action_space)
    single = cast(gym.Env, env)
    return EnvSpaces(state_format.apply(single.observation_space), single.action_space)


def _with_floats(space: gym.Space, dtype: str) -> gym.Space:
    if isinstance(space, gym.spaces.Dict):
        return gym.spaces.Dict([(name, _with_floats(part, dtype)) for name, part in space.spaces.items()])
    if isinstance(space, gym.spaces.Tuple):
        return gym.spaces.Tuple(_with_floats(part, dtype) for part in space.spaces)
    if isinstance(space, gym.spaces.Sequence):
        return gym.spaces.Sequence(_with_floats(space.feature_space, dtype), stack=space.stack)
    if not (isinstance(space, gym.spaces.Box) and space.low.dtype.kind == "f"):
        return space
    with np.errstate(over="ignore"):  # a bound that is too large becomes infinite
        return gym.spaces.Box(space.low.astype(dtype), space.high.astype(dtype), dtype=np.dtype(dtype).type)


def keep_parts(space: gym.Space, keys: tuple[str, ...] | None, within: str = "") -> gym.Space:
    """Select `keys` from a Dict space. A dotted key names a part of a nested Dict."""
    if keys is None:
        return space
    where = f"the observation's {within[:-1]!r}" if within else "the observation"
    if not isinstance(space, gym.spaces.Dict):
        raise TypeError(f"state_keys names {within + keys[0]!r}, but {where} is a {type(space).__name__}, not a Dict")
    inner_keys: dict[str, list[str]] = {}
    for key in (key for key in keys if key not in space.spaces):
        outer, _, inner = key.partition(".")
        if outer not in space.spaces:
            raise ValueError(f"state_keys names {within + key!r}, but {where} has only the keys {list(space.spaces)}")
        inner_keys.setdefault(outer, []).append(inner)
    parts = {name: keep_parts(space[name], tuple(inner), f"{within}{name}.") for name, inner in inner_keys.items()}
    parts |= {name: space[name] for name in keys if name in space.spaces}
    return gym.spaces.Dict([(name, parts[name]) for name in space.spaces if name in parts])


def _shared_spaces(game: Game, state_format: StateFormat) -> EnvSpaces:
    """The spaces that all agents share. Action spaces must be equal: `Discrete(3)` and `Discrete(5)` have one shape."""
    agents = list_agents(game)
    found = [EnvSpaces(state_format.apply(game.observation_space(agent)), game.action_space(agent)) for agent in agents]
    first = found[0]
    leaves = space_leaves(first.observation, ("state",))
    for agent, spaces in zip(agents[1:], found[1:]):
        unlike = []
        if space_leaves(spaces.observation, ("state",)) != leaves:
            unlike.append((f"observe {first.observation} and {spaces.observation}", "supersuit.pad_observations_v0"))
        if spaces.action != first.action:
            unlike.append((f"act in {first.action} and {spaces.action}", "supersuit.pad_action_space_v0"))
        if unlike:
            differences, wrappers = (" and ".join(texts) for texts in zip(*unlike))
            raise ValueError(
                f"the agents of {game} must have like spaces, but {agents[0]!r} and {agent!r} {differences}. "
                f"Wrap the game with {wrappers}."
            )
    return first
