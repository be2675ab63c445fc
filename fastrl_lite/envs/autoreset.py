"""Finding out how a vector env resets its envs."""

import warnings
from typing import NamedTuple

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

from fastrl_lite._arguments import check_choice
from fastrl_lite.envs.kinds import is_simulator
from fastrl_lite.envs.simulators import Simulator

MODES = {"next_step": AutoresetMode.NEXT_STEP, "same_step": AutoresetMode.SAME_STEP, "disabled": AutoresetMode.DISABLED}
_NAMES = {mode: name for name, mode in MODES.items()}
_HOW_TO_SAY = "pass autoreset='next_step', 'same_step' or 'disabled'"


class Mode(NamedTuple):
    value: AutoresetMode
    is_declared: bool  # by the env. If not, the env is held to it more strictly.


def check_autoreset(autoreset: str | AutoresetMode | None, final_obs: str | None) -> str | None:
    name = _NAMES[autoreset] if isinstance(autoreset, AutoresetMode) else autoreset
    check_choice("autoreset", name, (*MODES, None))
    if check_choice("final_obs", final_obs, ("repeat", None)) and name not in ("same_step", None):
        raise ValueError(f"final_obs='repeat' is for same-step envs: with autoreset={name!r} the real one is known")
    return name


def choose_mode(env: gym.vector.VectorEnv, autoreset: str | None) -> Mode:
    """What the user says comes before what the env declares."""
    declared = _declared_mode(env)
    if autoreset is not None:
        mode = MODES[autoreset]
        if (real := _known_mode(env) or mode) is not mode:
            raise ValueError(f"autoreset is {autoreset!r}, but {env} was made to reset in {_NAMES[real]!r} mode")
        return Mode(mode, is_declared=declared in (mode, mode.value))
    if declared is not None:
        try:
            return Mode(AutoresetMode(declared), is_declared=True)
        except ValueError:
            raise ValueError(f"{env} declares the unknown autoreset mode {declared!r}: {_HOW_TO_SAY}") from None
    if _is_simulated(env):
        raise ValueError(f"{env} declares no metadata['autoreset_mode']: {_HOW_TO_SAY}")
    warnings.warn(
        f"{env} declares no metadata['autoreset_mode']; assuming next-step, which is Gymnasium's default. "
        f"To be sure of the ends of episodes, {_HOW_TO_SAY}.",
        stacklevel=2,
    )
    return Mode(AutoresetMode.NEXT_STEP, is_declared=False)


def _known_mode(env: gym.vector.VectorEnv) -> AutoresetMode | None:
    """Where no code but Gymnasium's or ALE's resets the envs, the mode is more than a declaration."""
    if type(env).__module__.partition(".")[0] not in ("gymnasium", "ale_py"):
        return None
    if isinstance(env, VectorWrapper):
        return _known_mode(env.env)
    mode = _declared_mode(env)
    return None if mode is None else AutoresetMode(mode)


def _is_simulated(env: gym.vector.VectorEnv) -> bool:
    return isinstance(env, Simulator) or is_simulator(env.unwrapped)


def _declared_mode(env: gym.vector.VectorEnv) -> object:
    """A wrapper's own mode if it declares one, and otherwise that of the env inside."""
    if _is_simulated(env) and (env.metadata is gym.vector.VectorEnv.metadata or env.metadata is gym.Env.metadata):
        return None  # any mode in there was left by another env, such as ALE's
    inner = env.unwrapped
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
