"""Pickling an env with all of its state, or not at all.

Every env and wrapper is written as "a blank object of this class, then these attributes". So a restore can put the
attributes into the user's own objects, and whatever refers to them inside the env stays right.
"""

import io
import os
import pickle
import sys
import threading
import types
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from fastrl_lite.envs.kinds import AnyEnv, is_env
from fastrl_lite.envs.random_actions import RandomActions
from fastrl_lite.envs.vendors import ale
from fastrl_lite.runtime import trust

_OLD_MODULE = "fastrl_lite.envs.random_actions"
_STATELESS = (type(threading.Lock()), type(threading.RLock()), io.IOBase)
_PLAIN_NAMES = (("pygame.time", "Clock"), ("builtins", "iter"), ("functools", "partial"))
# Modules whose classes are plain data, and which a new env does not name yet. MiniGrid builds its world at a reset.
_PLAIN_MODULES = (
    "gymnasium.spaces.",
    "minigrid.core.world_object",
    "minigrid.core.roomgrid",
    "minigrid.envs.babyai.core.verifier",
    "pettingzoo.utils.agent_selector",
)


def capture(env: AnyEnv, actions: RandomActions) -> bytes:
    """Pickle an env and its random actions. Raises if any of its state would be lost."""
    file = io.BytesIO()
    _Pickler(file).dump((env, actions.space, np.array(actions.drawn)))
    return file.getvalue()


def restore(captured: bytes, into: AnyEnv | None, own: trust.OwnClasses | None = None) -> tuple[AnyEnv, RandomActions]:
    """The inverse of `capture`. The objects of a live env, `into`, get the state and are the result.

    With `own`, it refuses all but plain data and those classes.
    """
    match _Unpickler(captured, into, own).load():
        case env, space, drawn:
            return env, RandomActions(space, drawn)
        case env, actions:  # from a loader's state of version 1
            return env, RandomActions(actions.space, vars(actions)["_drawn"])
    raise pickle.UnpicklingError("this is not a captured env")


def dumps_with_envs(value: object) -> bytes:
    """`cloudpickle.dumps`, but an `EzPickle` env keeps its attributes, and is not made anew from its arguments."""
    file = io.BytesIO()
    _ProcessPickler(file).dump(value)
    return file.getvalue()


class _ProcessPickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> object:
        return (_load_whole, (_dump_whole(obj),)) if _is_rebuilt_by_pickle(obj) else super().reducer_override(obj)


class PortableEnvs:
    """Holds envs and factories, which reach a spawned process with all their attributes."""

    def __init__(self, sources: list[Any]) -> None:
        self.sources = sources

    def __getstate__(self) -> bytes:
        return _dump_whole(self.sources)

    def __setstate__(self, pickled: bytes) -> None:
        self.sources = _load_whole(pickled)


def _dump_whole(envs: object) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file).dump(envs)
    except Exception as error:
        raise TypeError(
            f"a live env cannot be copied to another process with all its attributes ({error}). "
            "Pass envs as ids, or as factories that make a new env at each call."
        ) from error
    return file.getvalue()


def _load_whole(pickled: bytes) -> Any:
    return _Unpickler(pickled, None, None).load()


def _is_rebuilt_by_pickle(value: object) -> bool:
    return isinstance(value, gym.utils.EzPickle) and is_env(value)


def copy_loses_changes(value: object) -> bool:
    """Whether this is an env that `copy.deepcopy` would make anew, without the changes since it was made."""
    return is_env(value) and any(map(_is_rebuilt_by_pickle, list_layers(value)))


def classes_in(envs: Iterable[object]) -> trust.OwnClasses:
    return trust.OwnClasses(envs, _Pickler)


def admit(captured: bytes, own: trust.OwnClasses | None) -> bytes:
    """A capture in today's form, which this process wrote unless it is trusted: then `own` is None."""
    is_old = _OLD_MODULE.encode() in captured  # from a loader's state of version 1
    return capture(*restore(captured, None, own)) if is_old or own is not None else captured


def _blank(kind: type) -> object:
    return object.__new__(kind)


def _set_attributes(env: object, state: dict[str, object] | tuple[dict[str, object] | None, dict[str, object]]) -> None:
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    vars(env).update(attributes or {})
    for name, value in slots.items():
        setattr(env, name, value)


def _surface(pixels: bytes, size: tuple[int, int], is_compressed: bool = False) -> object:
    import pygame

    pygame.font.init()
    return pygame.image.frombytes(zlib.decompress(pixels) if is_compressed else pixels, size, "RGBA")


def _font(path: str, size: float) -> object:
    import pygame.freetype

    pygame.freetype.init()
    return pygame.freetype.Font(path if os.path.exists(path) else None, size)  # it only labels renders


# A pickle calls these by the names on the left, which are format. Version 1 used a module and the same name.
_FUNCTIONS: dict[str, Callable[..., object]] = {
    "_blank": _blank,
    "_set_attributes": _set_attributes,
    "_surface": _surface,
    "_font": _font,
    "restore": ale.restore,
}
_NAMES = {function: name for name, function in _FUNCTIONS.items()}


class _Pickler(trust.Pickler):
    def persistent_id(self, value: object) -> object:
        return (type(value) is types.FunctionType and _NAMES.get(value)) or super().persistent_id(value)

    def reducer_override(self, obj: Any) -> object:
        kind = type(obj)
        name = f"{kind.__module__}.{kind.__name__}"
        if name == "pygame.surface.Surface":
            pixels = sys.modules["pygame"].image.tobytes(obj, "RGBA")
            return _surface, (zlib.compress(pixels, 1), obj.get_size(), True)  # a game's blank screen is megabytes
        if name in ("pygame.freetype.Font", "pygame._freetype.Font"):
            return _font, (obj.path, obj.size)
        if name == "pygame.time.Clock":
            return kind, ()
        if name.endswith("mujoco_rendering.MujocoRenderer"):  # its viewers hold GL contexts, and are made on demand
            return _blank, (kind,), vars(obj) | {"viewer": None, "_viewers": {}}
        if kind is gym.vector.SyncVectorEnv:  # its factories are code, and have done their work
            kept = {name: value for name, value in vars(obj).items() if name != "env_fns"}
            return _blank, (kind,), kept, None, None, _set_attributes
        if kind is types.GeneratorType and obj.gi_frame is None:  # spent, as the `env_fns` of a subclass may be
            return iter, ((),)
        if ale.is_atari(obj):
            return _blank, (kind,), ale.save(obj), None, None, ale.restore
        if _is_layer(obj):
            if _has_compiled_state(kind):
                raise TypeError(f"the state of {kind.__name__} is in compiled code")
            if _pickles_whole(obj):
                return _blank, (kind,), obj.__getstate__()
            # Such an env, like any EzPickle, would come back as new without an error. Take its attributes instead.
            return _blank, (kind,), object.__getstate__(obj), None, None, _set_attributes
        return super().reducer_override(obj)


class _Unpickler(trust.Unpickler):
    def __init__(self, captured: bytes, into: AnyEnv | None, own: trust.OwnClasses | None) -> None:
        super().__init__(captured, own)
        live = [] if into is None else list(list_layers(into))

        def blank(kind: type) -> object:
            # Objects are made in the order of `list_layers`, so the first of this class is the one that was captured.
            position = next((at for at, layer in enumerate(live) if type(layer) is kind), None)
            return _blank(kind) if position is None else live.pop(position)

        self._functions = _FUNCTIONS | {"_blank": blank}

    def persistent_load(self, tagged: object) -> object:
        return self._functions[tagged] if isinstance(tagged, str) else super().persistent_load(tagged)

    def is_plain(self, module: str, name: str) -> bool:
        if name.endswith("._gen_mission"):  # a static method of a MiniGrid env, which only formats text
            return module in sys.modules
        if module.startswith(_PLAIN_MODULES):
            found = getattr(sys.modules.get(module), name, None)
            return isinstance(found, type) and found.__module__ == module
        return (module, name) in _PLAIN_NAMES or super().is_plain(module, name)

    def find_class(self, module: str, name: str) -> object:
        if module in ("fastrl_lite.envs.capture", "fastrl_lite.envs.atari"):
            return self._functions[name]
        if module == _OLD_MODULE:
            return types.SimpleNamespace
        return super().find_class(module, name)


def _is_layer(value: object) -> bool:
    return is_env(value) or isinstance(value, RunningMeanStd)


def list_layers(part: object, seen: set[int] | None = None) -> Iterator[object]:
    """An env, the envs inside it and their running statistics, in the order that pickle meets them."""
    seen = set() if seen is None else seen
    if id(part) in seen:
        return
    seen.add(id(part))
    yield part
    for value in vars(part).values():
        for inner in value if type(value) is list else (value,):
            if _is_layer(inner):
                yield from list_layers(inner, seen)


def _has_compiled_state(kind: type) -> bool:
    return any(isinstance(vars(base).get("__new__"), types.BuiltinFunctionType) for base in kind.__mro__[:-1])


def _pickles_whole(env: object) -> bool:
    """Whether the env has its own `__getstate__`, and that leaves out nothing but locks and files."""
    kind = type(env)
    if kind.__reduce__ is not object.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__:
        return False
    if kind.__getstate__ is object.__getstate__ or isinstance(env, gym.utils.EzPickle):
        return False
    state = env.__getstate__()
    return isinstance(state, dict) and all(
        state.get(name) is value or isinstance(value, _STATELESS) for name, value in vars(env).items()
    )
