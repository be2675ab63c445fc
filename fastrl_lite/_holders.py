"""Attributes that need another treatment than pickle's when a pipe is copied to a worker, and what a function holds."""

import contextlib
import pickle
import types
from collections.abc import Callable
from typing import Generic, TypeVar

import cloudpickle

Value = TypeVar("Value")


class Local(Generic[Value]):
    """Holds a value that stays in this process: a pickled copy starts from `make()` again."""

    def __init__(self, make: Callable[[], Value]) -> None:
        self._make = make
        self.value = make()

    def __reduce__(self) -> tuple[object, ...]:
        return Local, (self._make,)


class Portable(Generic[Value]):
    """Holds a value that reaches a spawned worker even if it is a lambda or was defined in a notebook."""

    def __init__(self, value: Value) -> None:
        self.value = value

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(self.value)

    def __setstate__(self, pickled: bytes) -> None:
        self.value = pickle.loads(pickled)


def held_by_function(function: types.FunctionType) -> list[object]:
    """Its defaults, its closure, and the globals that it names."""
    held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    held += map(function.__globals__.get, names_in(function))
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is not assigned yet
            held.append(cell.cell_contents)
    return held


def names_in(function: object) -> list[str]:
    """The globals and attributes that its code names, if it is written in Python."""
    code = getattr(function, "__code__", function)
    if not isinstance(code, types.CodeType):
        return []
    return [*code.co_names, *(name for part in code.co_consts for name in names_in(part))]
