"""How loops are compiled. Kernels are plain loops over typed arrays; `raw_memory.py` has the copies that they use."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., object])


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, and cache the result where there is a place to write it.

    Returning an array to Python costs microseconds, so hot kernels fill one that they are given. None returns a tuple
    of arrays, since Ctrl-C at that moment would become a SystemError.
    """
    try:
        return numba.njit(cache=True, nogil=True)(function)
    except RuntimeError:
        return numba.njit(nogil=True)(function)


def shared_with_kernels(function: Function) -> Function:
    """Leave `function` as plain Python, and let kernels call it too."""
    return register_jitable(function)
