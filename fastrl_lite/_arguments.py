"""Checks on arguments, with errors that name the argument."""

import inspect
import math
import numbers
import sys
from collections.abc import Callable
from typing import TypeVar

Choice = TypeVar("Choice")


def check_int(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def check_optional_int(name: str, value: object, least: int = 1) -> int | None:
    return None if value is None else check_int(name, value, least)


def check_float(name: str, value: object, least: float = 0.0, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not (math.isfinite(value) and least <= float(value) <= most):
        raise ValueError(f"{name} must be a finite number from {least:g} to {most:g}, not {value}")
    return float(value)


def check_choice(name: str, value: Choice, choices: tuple[Choice, ...]) -> Choice:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def signature_of(function: Callable[..., object]) -> inspect.Signature:
    """Its annotations are not evaluated, since they may use names that are imported only for type checking."""
    if sys.version_info < (3, 14):
        return inspect.signature(function)
    import annotationlib

    return inspect.signature(function, annotation_format=annotationlib.Format.STRING)
