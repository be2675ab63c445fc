"""Attributes that need another treatment than pickle's when a pipe is copied to a worker."""

import pickle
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
