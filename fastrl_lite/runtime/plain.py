"""State as plain data: bytes that name no class or function of ours, so that renaming one breaks no checkpoint.

It is a pickle, since users' pipes may hold anything. Our own kinds of item are written as a tag and the codec's bytes.
"""

import enum
import hashlib
import io
import numbers
import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch

from fastrl_lite.data import SimpleStep, StepBatch, codec
from fastrl_lite.data.columns import device_of
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.tree import MAX_DEPTH
from fastrl_lite.episodes.windows import WindowBatch
from fastrl_lite.runtime import trust

State = dict[str, Any]  # plain data, and rows
Setting = bool | int | float | str | None | list["Setting"]

CONTAINERS = (list, tuple, deque, set, frozenset, dict)
_LONGEST_TEXT = 200  # of a fingerprint that people can read; a longer one is hashed
_VALUES = (type(None), numbers.Number, str, bytes, range, enum.Enum, PurePath)
_ARRAYS = (np.generic, np.ndarray, np.dtype, torch.Tensor, torch.dtype, torch.device)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State, /) -> object: ...


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def loads(data: bytes, own: trust.OwnClasses | None = None) -> Any:
    """With `own`, it refuses all but plain data and those classes."""
    return _Unpickler(data, own).load()


def classes_in(examples: Iterable[object]) -> trust.OwnClasses:
    return trust.OwnClasses(examples, _Pickler)


def is_data(value: object, depth: int = MAX_DEPTH) -> bool:
    """Whether a copy of `value` is as good as the value. That of a parameter is not: an optimizer holds it too."""
    if isinstance(value, (*_VALUES, *_ARRAYS, *_GENERATORS, SimpleStep, StepBatch, WindowBatch)):
        return not (isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf)
    if not isinstance(value, CONTAINERS) or not depth:
        return False
    parts = value.items() if isinstance(value, dict) else value
    return all(is_data(part, depth - 1) for part in parts)


def find_rows(value: object, depth: int = MAX_DEPTH) -> Iterator[SimpleStep | StepBatch | WindowBatch]:
    """The steps, batches and windows in plain containers."""
    if isinstance(value, SimpleStep | StepBatch | WindowBatch):
        yield value
    elif isinstance(value, CONTAINERS) and depth:
        for part in value.values() if isinstance(value, dict) else value:
            yield from find_rows(part, depth - 1)


def count_steps(items: Iterable[object]) -> int:
    """How many env steps these items stand for. Windows overlap, so each counts as the step that it starts from."""
    count = 0
    for item in items:
        if isinstance(item, StepBatch | WindowBatch):
            count += len(item)
        else:
            count += count_steps(item) if isinstance(item, list) else 1
    return count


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


def fingerprint(value: object) -> Setting:
    """Equal for equal data, in any process. Of any other object, it covers the attributes that are data."""
    as_setting = settings_among({"": value})
    if as_setting:
        return as_setting[""]
    if not is_data(value):
        value = {name: part for name, part in getattr(value, "__dict__", {}).items() if is_data(part)}
    text = _text(value)
    return text if len(text) <= _LONGEST_TEXT else _digest(text.encode())


def _text(value: object) -> str:
    if isinstance(value, SimpleStep | StepBatch):
        return _digest(dumps(value))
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


def _as_tuple(value: object) -> tuple[object, ...]:
    return value if isinstance(value, tuple) else (value,)


class _Pickler(trust.Pickler):
    def persistent_id(self, value: object) -> object:
        if type(value) is SimpleStep and len(value):
            return "step", codec.encode(value.to_rows()), device_of(value.unpacked_fields), value.is_collated
        if type(value) is StepBatch and value.fields:
            return "batch", codec.encode(value.to_rows()), device_of(value.unpacked_fields)
        if type(value) is WindowBatch:
            return "windows", list(map(codec.encode, value.parts)), value.following, value.firsts, value.lengths
        if type(value) is SimpleStep or type(value) is StepBatch:
            return ("empty step" if type(value) is SimpleStep else "empty batch",)
        return super().persistent_id(value)


class _Unpickler(trust.Unpickler):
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
        return super().persistent_load(tagged)


def _decode(data: bytes) -> Rows:
    return codec.decode(data, "a state dict")
