"""State as plain data: bytes that name no class or function of ours, so that renaming one breaks no checkpoint.

It is a pickle, since users' pipes may hold anything. Our own kinds of item are written as a tag and the codec's bytes.
"""

import enum
import io
import numbers
import pickle
import random
from collections import deque
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import cloudpickle
import numpy as np
import torch

from fastrl_lite.data import SimpleStep, StepBatch, codec
from fastrl_lite.data.columns import device_of
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.tree import MAX_DEPTH
from fastrl_lite.episodes.windows import WindowBatch
from fastrl_lite.runtime.held import CONTAINERS
from fastrl_lite.runtime.node import Setting

_VALUES = (type(None), numbers.Number, str, bytes, range, enum.Enum, PurePath)
_ARRAYS = (np.generic, np.ndarray, np.dtype, torch.Tensor, torch.dtype, torch.device)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


def is_data(value: object, depth: int = MAX_DEPTH) -> bool:
    """Whether a copy of `value` is as good as the value. That of a parameter is not: an optimizer holds it too."""
    if isinstance(value, (*_VALUES, *_ARRAYS, *_GENERATORS, SimpleStep, StepBatch, WindowBatch)):
        return not (isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf)
    if not isinstance(value, CONTAINERS) or not depth:
        return False
    parts = value.items() if isinstance(value, dict) else value
    return all(is_data(part, depth - 1) for part in parts)


def copy_into(target: object, value: Any) -> bool:
    """Give `target` the contents of `value`, if it is data that can be changed in place."""
    is_alike = type(target) is type(value) or (isinstance(target, dict) and isinstance(value, dict))
    if not is_alike:
        return False
    if isinstance(target, dict | set):
        target.clear()
        target.update(value)
    elif isinstance(target, list | deque):
        target.clear()
        target.extend(value)
    elif isinstance(target, np.ndarray | torch.Tensor) and target.shape == value.shape:
        target[...] = value
    elif isinstance(target, np.random.Generator):
        target.bit_generator.state = value.bit_generator.state
    elif isinstance(target, random.Random):
        target.setstate(value.getstate())
    elif isinstance(target, np.random.RandomState | torch.Generator):
        target.set_state(value.get_state())
    else:
        return False
    return True


def settings_among(values: Mapping[str, object]) -> dict[str, Setting]:
    """Those that are numbers, text or None, or tuples of them, as Python's own types."""
    settings: dict[str, Setting] = {}
    for name, value in values.items():
        parts = [part.item() if isinstance(part, np.generic) else part for part in _as_tuple(value)]
        plain: list[Setting] = [part for part in parts if type(part) in (type(None), bool, int, float, str)]  # type: ignore[misc]
        if len(plain) == len(parts):
            settings[name] = plain if isinstance(value, tuple) else plain[0]
    return settings


def _as_tuple(value: object) -> tuple[object, ...]:
    return value if isinstance(value, tuple) else (value,)


class _Pickler(cloudpickle.Pickler):
    def persistent_id(self, value: object) -> tuple[object, ...] | None:
        if type(value) is SimpleStep and len(value):
            return "step", codec.encode(value.to_rows()), device_of(value.unpacked_fields), value.is_collated
        if type(value) is StepBatch and value.fields:
            return "batch", codec.encode(value.to_rows()), device_of(value.unpacked_fields)
        if type(value) is WindowBatch:
            return "windows", list(map(codec.encode, value.parts)), value.following, value.firsts, value.lengths
        if type(value) is SimpleStep or type(value) is StepBatch:
            return ("empty step" if type(value) is SimpleStep else "empty batch",)
        return None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, tagged: Any) -> object:
        match tagged:
            case "step", data, device, is_collated:
                rows = _decode(data)
                step = SimpleStep.from_record(rows.schema, rows.to_records()[0])
                step.is_collated = is_collated
                return step if device == "cpu" else step.to(device)
            case "batch", data, device:
                batch = StepBatch.from_rows(_decode(data))
                return batch if device == "cpu" else batch.to(device)
            case "windows", parts, following, firsts, lengths:
                return WindowBatch(list(map(_decode, parts)), following, firsts, lengths)
            case ("empty step",):
                return SimpleStep()
            case ("empty batch",):
                return StepBatch({})
        raise pickle.UnpicklingError("it holds an unknown kind of item")


def _decode(data: bytes) -> Rows:
    return codec.decode(data, "a state dict")
