"""How loops are compiled. Kernels are plain loops over typed arrays; `raw_memory.py` has the copies that they use.

A user's first run waits for the compiler, so a kernel cannot allocate, and fills the arrays that it is given. Each of
`min`, `max`, `int`, a NumPy function, an array expression and a slice assignment is one more function to compile, and
some take seconds. A conditional, `np.int64(...)` or a loop costs nothing.
"""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numba
from numba.core import caching, serialize
from numba.core.compiler import CompileResult
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., object])

# No code is made to allocate or count references, for calls from C, or to raise on a division by zero.
_OPTIONS: dict[str, Any] = {"_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy"}


class _ChecksummedResult(caching.CompileResultCacheImpl):
    """Machine code with a flipped byte would load without an error, and then crash or compute something else."""

    def reduce(self, result: CompileResult) -> tuple[bytes, bytes]:
        data = serialize.dumps(super().reduce(result))
        return hashlib.sha256(data).digest(), data

    def rebuild(self, target_context: object, payload: tuple[bytes, bytes]) -> CompileResult:
        digest, data = payload
        if hashlib.sha256(data).digest() != digest:
            raise ValueError("the cached kernel is damaged")
        return super().rebuild(target_context, pickle.loads(data))  # as numba does with its own cache


class _ExpendableCache(caching.FunctionCache):
    """numba's cache on the disk, where a file that cannot be read or written costs only a compilation."""

    _impl_class = _ChecksummedResult

    def load_overload(self, signature: object, target_context: object) -> CompileResult | None:
        try:
            return super().load_overload(signature, target_context)
        except Exception:  # unpickling damaged bytes can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: object, result: CompileResult) -> None:
        with suppress(Exception):  # a full disk, or a damaged index that could not be replaced
            super().save_overload(signature, result)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, and cache the result where there is a place to write it."""
    compiled: Any = numba.njit(nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # there is no such place
        compiled._cache = _ExpendableCache(function)  # noqa: SLF001 - what `cache=True` sets, to a class of numba's choice
    return compiled


def shared_with_kernels(function: Function) -> Function:
    """Leave `function` as plain Python, and let kernels call it too. It compiles sooner than a kernel would."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)
