"""What `batch.reward = x` and `step.reward = x` say."""

from collections.abc import Callable
from typing import Any


def set_attribute(rows: Any, noun: str, name: str, value: object) -> None:
    """The `__setattr__` of a step and of a batch. Python's own error would deny that there is such a field."""
    try:
        object.__setattr__(rows, name, value)
    except AttributeError:
        if name in rows.unpacked_fields and rows.unpacked_fields[name] is value:
            return  # `rows.reward *= 2` has changed the tensor itself
        raise AttributeError(
            f"a {noun}'s fields cannot be assigned to: write {noun} = {noun}.replace({name}=...)"
        ) from None


def slot_setters(cls: type, *names: str) -> list[Callable[[object, object], None]]:
    """Functions that set these slots and spare the call of `__setattr__`."""
    return [vars(cls)[name].__set__ for name in names]
