"""What a `Stage` was built with.

An argument that still has the value that it started with is a setting, which a chain must share to load a state. One
that the stage has changed in place, such as a list that it logs to or a generator that it draws from, is state.
"""

import hashlib
import inspect
import random
from collections.abc import Mapping

import numpy as np
import torch

from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.runtime import plain
from fastrl_lite.runtime.held import CONTAINERS
from fastrl_lite.runtime.node import Setting

_LONGEST_TEXT = 200  # of a fingerprint that people can read; a longer one is hashed


class Arguments:
    def __init__(self, cls: type, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self._values = _by_name(cls, args, kwargs)
        self._at_start: dict[str, Setting] | None = None
        self._settings: set[str] = set()

    def start(self, source: object, attributes: Mapping[str, object]) -> None:
        """Call it once the stage is built, and before it runs. Later calls only forget what it has let go of."""
        if self._at_start is None:
            given = {name: value for name, value in self._values.items() if value is not source}
            self._at_start = {name: fingerprint(value) for name, value in given.items()}
            self._settings = {name for name, value in given.items() if plain.is_data(value)}
        # Only what the stage keeps can change, or be pickled for a worker.
        kept = set(map(id, attributes.values()))
        self._values = {
            name: value for name, value in self._values.items() if name in self._at_start and id(value) in kept
        }

    def settings(self) -> dict[str, Setting]:
        at_start = self._at_start or {}
        changed = {name for name, value in self._values.items() if self.was_changed(value)}
        return {name: value for name, value in at_start.items() if name in self._settings and name not in changed}

    def was_handed(self, value: object) -> bool:
        """Whether this is the caller's own object. Numbers and text are nobody's."""
        return not plain.settings_among({"": value}) and any(value is given for given in self._values.values())

    def was_changed(self, value: object) -> bool:
        at_start = self._at_start or {}
        return any(
            value is given and repr(fingerprint(value)) != repr(at_start[name]) for name, given in self._values.items()
        )


def fingerprint(value: object) -> Setting:
    """Equal for equal data, in any process. Of any other object, it covers the attributes that are data."""
    as_setting = plain.settings_among({"": value})
    if as_setting:
        return as_setting[""]
    if not plain.is_data(value):
        value = {name: part for name, part in getattr(value, "__dict__", {}).items() if plain.is_data(part)}
    text = _text(value)
    return text if len(text) <= _LONGEST_TEXT else _digest(text.encode())


def _text(value: object) -> str:
    if isinstance(value, SimpleStep | StepBatch):
        return _digest(plain.dumps(value))
    if isinstance(value, torch.Generator):
        return _text(value.get_state())
    if isinstance(value, np.random.Generator):
        return _text(value.bit_generator.state)
    if isinstance(value, random.Random | np.random.RandomState):
        return _text(value.getstate() if isinstance(value, random.Random) else value.get_state())
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.dtype is torch.bfloat16 else value).numpy()
    if isinstance(value, np.ndarray):
        is_readable = value.size <= _LONGEST_TEXT or value.dtype == object
        return repr(value.tolist()) if is_readable else _digest(value.tobytes())
    if isinstance(value, dict):
        return "{" + ", ".join(sorted(f"{_text(key)}: {_text(part)}" for key, part in value.items())) + "}"
    if isinstance(value, CONTAINERS):
        parts = list(map(_text, value))
        return "[" + ", ".join(sorted(parts) if isinstance(value, set | frozenset) else parts) + "]"
    return repr(value)


def _digest(data: bytes) -> str:
    return f"data with the SHA-256 {hashlib.sha256(data).hexdigest()[:16]}"


def _by_name(cls: type, args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, object]:
    signature = inspect.signature(cls.__init__)  # type: ignore[misc]
    try:
        bound = signature.bind(None, *args, **kwargs)
    except TypeError:  # the stage is being unpickled, or `__init__` is about to report the mistake
        return {}
    bound.apply_defaults()
    named: dict[str, object] = {}
    for name, value in list(bound.arguments.items())[1:]:
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            named |= value
        elif kind is inspect.Parameter.VAR_POSITIONAL:
            named |= {f"{name}[{position}]": part for position, part in enumerate(value)}
        else:
            named[name] = value
    return named
