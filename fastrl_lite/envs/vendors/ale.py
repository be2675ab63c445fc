"""What is peculiar to ALE: an env's whole state, the seeds that it takes, and episodes that end with no reset.

`clone_state` leaves out the action that sticky actions would repeat, and ALE can neither read nor set it. It can be
set by pressing it for a while and going back, and recognised by what the next frames do.
"""

import math
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from fastrl_lite.envs.info_keys import RawInfo

if TYPE_CHECKING:
    from ale_py import Action, ALEState, AtariEnv

Saved = tuple[dict[str, Any], "ALEState", "Action | int | None"]  # attributes, the emulator, and the sticky action

_NOOP = 0
_SEED_LIMIT = 2**31


def is_atari(env: object) -> bool:
    module = sys.modules.get("ale_py.env")  # if it was never imported, there is no such env
    return module is not None and isinstance(env, module.AtariEnv)


def is_atari_vector(env: object) -> bool:
    module = sys.modules.get("ale_py.vector_env")
    return module is not None and isinstance(env, module.AtariVectorEnv)


def check_seed(env: Any, seed: int) -> None:
    """ALE's vector env adds each env's position to the seed, and needs an int32."""
    if is_atari_vector(env.unwrapped) and seed + env.num_envs > _SEED_LIMIT:
        largest = _SEED_LIMIT - env.num_envs
        raise ValueError(f"seed must be at most {largest} for ALE's vector env of {env.num_envs} env(s), not {seed}")


def save(env: "AtariEnv") -> Saved:
    attributes = {name: value for name, value in vars(env).items() if name != "ale"}
    emulator = env.clone_state(include_rng=True)
    if not _sticky_frames(env):
        return attributes, emulator, None
    if env.continuous:
        raise ValueError("ALE does not tell the strength of a sticky continuous action")
    expected = _next_frames(env)
    for action in [*env._action_set, _NOOP]:  # noqa: SLF001
        _hold(env, emulator, action)
        matches = _next_frames(env) == expected
        _hold(env, emulator, action)
        if matches:
            return attributes, emulator, action
    raise ValueError("its sticky action is none of its own actions")


def restore(env: "AtariEnv", saved: Saved) -> None:
    from ale_py import AtariEnv

    attributes, emulator, action = saved
    AtariEnv.__init__(env, *attributes["_ezpickle_args"], **attributes["_ezpickle_kwargs"])
    env.__dict__.update(attributes)
    _hold(env, emulator, action)


def _sticky_frames(env: "AtariEnv") -> int:
    """So many frames in a row repeat an action less than once in a billion times."""
    chance = env.ale.getFloat("repeat_action_probability")
    return math.ceil(math.log(1e-9) / math.log(chance)) if 0 < chance < 1 else 0


def _hold(env: "AtariEnv", emulator: "ALEState", action: "Action | int | None") -> None:
    if action is not None:
        for _ in range(_sticky_frames(env)):
            env.ale.act(action)
    env.restore_state(emulator)


def _next_frames(env: "AtariEnv") -> list[object]:
    if env.ale.game_over():
        env.ale.reset_game()  # the held action outlasts it
    frames: list[object] = []
    for _ in range(_sticky_frames(env)):
        env.ale.act(_NOOP)
        frames.append(env.clone_state().serialize())
    return frames


class LifeWatcher:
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
