"""The whole state of an ALE env.

`clone_state` leaves out the action that sticky actions would repeat, and ALE can neither read nor set it. It can be
set by pressing it for a while and going back, and recognised by what the next frames do.
"""

import math
import sys
from typing import Any

_NOOP = 0


def save(env: Any) -> tuple[dict[str, Any], Any, Any]:
    attributes = {name: value for name, value in vars(env).items() if name != "ale"}
    emulator = env.clone_state(include_rng=True)
    if not _sticky_frames(env):
        return attributes, emulator, None
    if env.continuous:
        raise ValueError("ALE does not tell the strength of a sticky continuous action")
    expected = _next_frames(env)
    for action in [*env._action_set, _NOOP]:
        _hold(env, emulator, action)
        matches = _next_frames(env) == expected
        _hold(env, emulator, action)
        if matches:
            return attributes, emulator, action
    raise ValueError("its sticky action is none of its own actions")


def restore(env: Any, saved: tuple[dict[str, Any], Any, Any]) -> None:
    attributes, emulator, action = saved
    sys.modules["ale_py.env"].AtariEnv.__init__(env, *attributes["_ezpickle_args"], **attributes["_ezpickle_kwargs"])
    vars(env).update(attributes)
    _hold(env, emulator, action)


def _sticky_frames(env: Any) -> int:
    """So many frames in a row repeat an action less than once in a billion times."""
    chance = env.ale.getFloat("repeat_action_probability")
    return math.ceil(math.log(1e-9) / math.log(chance)) if 0 < chance < 1 else 0


def _hold(env: Any, emulator: Any, action: Any) -> None:
    for _ in range(_sticky_frames(env)):
        env.ale.act(action)
    env.restore_state(emulator)


def _next_frames(env: Any) -> list[Any]:
    if env.ale.game_over():
        env.ale.reset_game()  # the held action outlasts it
    frames = []
    for _ in range(_sticky_frames(env)):
        env.ale.act(_NOOP)
        frames.append(env.clone_state().serialize())
    return frames
