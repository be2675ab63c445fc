"""ALE's Atari envs: saving an emulator's whole state, raw scores, and episodes that end at a lost life.

`clone_state` leaves out the action that sticky actions would repeat, and ALE can neither read nor set it. It can be
set by pressing it for a while and going back, and recognised by what the next frames do.
"""

import functools
import math
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from fastrl_lite.envs.info_keys import RawInfo
from fastrl_lite.envs.kinds import list_wrappers

if TYPE_CHECKING:
    from ale_py import Action, ALEState, AtariEnv

Saved = tuple[dict[str, Any], "ALEState", "Action | int | None"]  # attributes, the emulator, and the sticky action

_NOOP = 0
_CLIPS = "stepper_clips_rewards"
_SEED_LIMIT = 2**31


def is_atari(env: object) -> bool:
    module = sys.modules.get("ale_py.env")  # if it was never imported, there is no such env
    return module is not None and isinstance(env, module.AtariEnv)


def is_atari_vector(env: Any) -> bool:
    module = sys.modules.get("ale_py.vector_env")
    return module is not None and isinstance(env, module.AtariVectorEnv)


def seed_array(seeds: list[int]) -> np.ndarray:
    """The seeds of its sub-envs, as ALE's vector env takes them."""
    if max(seeds) >= _SEED_LIMIT:
        raise ValueError(f"seed must be at most {_SEED_LIMIT - 1} for ALE's vector env, not {max(seeds)}")
    return np.array(seeds)


def make_vector(make: Callable[..., gym.vector.VectorEnv], options: Mapping[str, Any]) -> gym.vector.VectorEnv:
    """ALE's vector env with raw rewards. If `options` would clip them, the stepper does, after it has summed them."""
    env = make(**{**options, "reward_clipping": False})
    vars(env.unwrapped)[_CLIPS] = options.get("reward_clipping", True)
    return env


def with_raw_rewards(env: Any) -> Any:
    """What a factory returned, made again by `make_vector` if it is a bare vector env whose spec shows clipping."""
    if not is_atari_vector(env) or env.spec is None or not env.spec.kwargs.get("reward_clipping", True):
        return env
    return make_vector(functools.partial(gym.make_vec, env.spec), env.spec.kwargs)


def needs_clipping(env: gym.vector.VectorEnv) -> bool:
    """Whether `make_vector` has left the clipping of this env's rewards to the stepper."""
    return bool(vars(env.unwrapped).get(_CLIPS))


def why_not_game_scores(env: Any) -> str | None:
    """The option by which an Atari env's returns are not the scores of whole games, if there is one."""
    if is_atari_vector(inner := getattr(env, "unwrapped", env)):
        options = {} if inner.spec is None else inner.spec.kwargs
        if options.get("reward_clipping", True):
            return "reward_clipping, unless gym.make_vec was told otherwise"
        return next((name for name in ("episodic_life", "life_loss_info") if options.get(name)), None)
    layers = list_wrappers(env)
    if any(isinstance(layer, gym.wrappers.AtariPreprocessing) and layer.terminal_on_life_loss for layer in layers):
        return "terminal_on_life_loss"
    return None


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
