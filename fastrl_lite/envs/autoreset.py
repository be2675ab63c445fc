"""Finding out how a vector env resets its envs."""

import warnings

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from fastrl_lite.envs.info_keys import RawInfo


def declared_mode(env: gym.vector.VectorEnv) -> AutoresetMode:
    """A wrapper's own mode if it declares one, and otherwise that of the env inside."""
    inner = env.unwrapped
    mode = env.metadata.get("autoreset_mode")
    may_be_overwritten = mode == inner.metadata.get("autoreset_mode") and (env is inner or _shares_metadata(inner))
    if mode is None or may_be_overwritten:
        mode = getattr(inner, "autoreset_mode", None) or mode
    if mode is None:
        warnings.warn(f"{env} declares no metadata['autoreset_mode']; assuming next-step", stacklevel=2)
    return AutoresetMode(mode or AutoresetMode.NEXT_STEP)


def _shares_metadata(env: gym.vector.VectorEnv) -> bool:
    """ALE and Gymnasium 1.1 write their mode into a class's metadata, where the next env overwrites it."""
    if isinstance(env, SyncVectorEnv):
        return env.metadata is env.envs[0].metadata
    return isinstance(env, AsyncVectorEnv) or env.metadata is type(env).metadata


class AtariGames:
    """With `life_loss_info`, ALE ends an episode at a lost life and resets nothing. Only its frame counts show that."""

    def __init__(self) -> None:
        self._first_frames: np.ndarray | None = None

    def have_gone_on(self, info: RawInfo) -> np.ndarray | bool:
        """For each env, whether it is in the same game as in the info before this one."""
        if "frame_number" not in info or "episode_frame_number" not in info:
            return False
        before = self._first_frames
        self._first_frames = np.asarray(info["frame_number"]) - np.asarray(info["episode_frame_number"])
        return False if before is None else before == self._first_frames
