"""Compiled loops over packed rows, and the primitives that they are built from."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic as _intrinsic
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., object])

intrinsic: Callable[..., Callable[..., Any]] = _intrinsic  # callers leave out the first parameter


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


@intrinsic
def copy_span(context: Any, target: Any, target_start: Any, source: Any, source_start: Any, count: Any) -> Any:
    """Copy `count` bytes between two contiguous arrays, at offsets in bytes. Nothing checks the bounds.

    Slice assignment costs several times more for a small row.
    """

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def pointer(position: int) -> Any:
            array = context.make_array(signature.args[position])(context, builder, arguments[position])
            return builder.gep(builder.bitcast(array.data, cgutils.voidptr_t), [arguments[position + 1]])

        cgutils.raw_memcpy(builder, pointer(0), pointer(2), arguments[4], 1)

    if target.layout != "C" or source.layout != "C":
        return None
    return types.void(target, types.int64, source, types.int64, types.int64), build


@intrinsic
def copy_bytes(context: Any, target: Any, source: Any, count: Any) -> Any:
    """`memcpy` between two addresses; slice assignment costs several times more for a small row."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memcpy(builder, target, source, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), build


def _loader(kind: Any) -> Callable[..., Any]:
    """A function that reads one value at an address, aligned or not."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], context.get_value_type(kind).as_pointer()), align=1)

    return intrinsic(lambda context, address: (kind(types.int64), build))


load_word, load_uint32 = _loader(types.int64), _loader(types.uint32)
load_float, load_double = _loader(types.float32), _loader(types.float64)


@intrinsic
def prefetch(context: Any, address: Any) -> Any:
    """Ask for a cache line without waiting for it."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        flags = [cgutils.int32_t(flag) for flag in (0, 3, 1)]  # for reading, keep it close, data
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] + [cgutils.int32_t] * 3)
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], cgutils.voidptr_t), *flags])

    return types.void(types.int64), build


@kernel
def address(array: np.ndarray) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


@kernel
def gather(ring: np.ndarray, keys: np.ndarray, out: np.ndarray) -> None:
    """Copy row `key % len(ring)` for each key into `out`, or zeros for a negative key."""
    capacity, width = ring.shape
    source, target, ahead = address(ring), address(out), 16
    places = source + keys % capacity * width
    for at in range(-ahead, len(keys)):
        if at + ahead < len(keys):
            # Random rows miss the cache; asking early lets the misses overlap.
            for line in range(places[at + ahead] & -64, places[at + ahead] + min(width, 512), 64):
                prefetch(line)
        if at >= 0 and keys[at] < 0:
            out[at] = 0
        elif at >= 0:
            copy_bytes(target + at * width, places[at], width)
