"""Pickling an env with all of its state, or not at all."""

import io
import sys
import threading
from typing import Any

import cloudpickle
import gymnasium as gym

from fastrl_lite.envs import atari
from fastrl_lite.envs.factory import LIVE

_STATELESS = (type(threading.Lock()), type(threading.RLock()), io.IOBase)


def capture(value: Any) -> bytes:
    """Pickle `value`, raising if an env in it would lose state."""
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        kind = f"{type(obj).__module__}.{type(obj).__name__}"
        if kind == "pygame.surface.Surface":
            return _surface, (sys.modules["pygame"].image.tobytes(obj, "RGBA"), obj.get_size())
        if kind == "pygame.time.Clock":
            return type(obj), ()
        if kind.endswith("mujoco_rendering.MujocoRenderer"):  # its viewers hold GL contexts, and are made on demand
            return _blank, (type(obj),), vars(obj) | {"viewer": None, "_viewers": {}}
        if isinstance(obj, getattr(sys.modules.get("ale_py.env"), "AtariEnv", ())):
            return _blank, (type(obj),), atari.save(obj), None, None, atari.restore
        if isinstance(obj, LIVE) and not _pickles_whole(obj):
            # Such an env, like any EzPickle, would come back as new without an error. Take its attributes instead.
            _blank(type(obj))  # raises for a class whose state is in compiled code
            return _blank, (type(obj),), object.__getstate__(obj), None, None, _set_attributes
        return super().reducer_override(obj)


def _pickles_whole(env: Any) -> bool:
    """Whether the env's own `__getstate__` leaves out nothing but locks and files."""
    kind = type(env)
    if kind.__reduce__ is not object.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__:
        return False
    if kind.__getstate__ is object.__getstate__ or isinstance(env, gym.utils.EzPickle):
        return False
    state = env.__getstate__()
    return isinstance(state, dict) and all(
        state.get(name) is value or isinstance(value, _STATELESS) for name, value in vars(env).items()
    )


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _set_attributes(env: Any, state: Any) -> None:
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    vars(env).update(attributes or {})
    for name, value in slots.items():
        setattr(env, name, value)


def _surface(pixels: bytes, size: tuple[int, int]) -> Any:
    import pygame

    pygame.font.init()
    return pygame.image.frombytes(pixels, size, "RGBA")
