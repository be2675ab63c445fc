"""How loops are compiled, and the few primitives that deal in raw memory.

Kernels elsewhere are plain loops over typed arrays. Pointers exist only in here. No primitive checks its bounds.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic as _intrinsic
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., object])
Values = Sequence[ir.Value]
# What an intrinsic returns: its signature for the given types, and the function that writes its code.
Intrinsic = tuple[Signature, Callable[[BaseContext, ir.IRBuilder, Signature, Values], ir.Value | None]]

intrinsic: Callable[..., Callable[..., Any]] = _intrinsic  # callers leave out the first parameter

CACHE_LINE = 64
_ROWS_AHEAD = 16
_BYTES_AHEAD = 512  # of each row; the hardware fetches the rest of a wide one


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


def _pointer(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values, at: int) -> ir.Value:
    """A pointer into the array that is argument `at`, as many bytes in as the next argument says."""
    array = context.make_array(signature.args[at])(context, builder, values[at])
    return builder.gep(builder.bitcast(array.data, cgutils.voidptr_t), [values[at + 1]])


@intrinsic
def copy_span(
    context: Context,
    target: types.Array,
    target_start: types.Integer,
    source: types.Array,
    source_start: types.Integer,
    count: types.Integer,
) -> Intrinsic | None:
    """Copy `count` bytes between two contiguous arrays, at offsets in bytes. Nothing checks the bounds.

    Slice assignment costs several times more for a small row.
    """

    def build(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> None:
        target_pointer = _pointer(context, builder, signature, values, 0)
        source_pointer = _pointer(context, builder, signature, values, 2)
        cgutils.raw_memcpy(builder, target_pointer, source_pointer, values[4], 1)

    if target.layout != "C" or source.layout != "C":
        return None
    return types.void(target, types.int64, source, types.int64, types.int64), build


@intrinsic
def prefetch(context: Context, array: types.Array, start: types.Integer) -> Intrinsic:
    """Ask for the cache line `start` bytes into an array, without waiting for it. Past the end it does no harm."""

    def build(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> None:
        flags = [cgutils.int32_t(flag) for flag in (0, 3, 1)]  # for reading, keep it close, data
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] + [cgutils.int32_t] * len(flags))
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [_pointer(context, builder, signature, values, 0), *flags])

    return types.void(array, types.int64), build


@shared_with_kernels
def prefetch_span(array: np.ndarray, start: int, count: int) -> None:
    """Ask for every cache line that these bytes of an array touch."""
    for offset in range(0, count, CACHE_LINE):
        prefetch(array, start + offset)
    prefetch(array, start + count - 1)


def aligned_zeros(count: int) -> np.ndarray:
    """Float64 zeros that start on a cache line, which NumPy's own do not."""
    nbytes = count * np.dtype(np.float64).itemsize
    memory = np.zeros(nbytes + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + nbytes].view(np.float64)


@intrinsic
def _as_pointer(context: Context, address: types.Integer) -> Intrinsic:
    def build(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        return builder.inttoptr(values[0], cgutils.voidptr_t)

    return types.CPointer(types.uint8)(types.int64), build


@shared_with_kernels
def bytes_at(address: int, count: int) -> np.ndarray:
    """Within a kernel, the memory at `address` as an array. The caller must keep that memory alive.

    This is how a kernel sees any number of arrays, since handing it a list of them costs more than its work.
    """
    return numba.carray(_as_pointer(address), count)


@kernel
def gather(ring: np.ndarray, keys: np.ndarray, out: np.ndarray) -> None:
    """Copy row `key % len(ring)` for each key into `out`, or zeros for a negative key."""
    capacity, row_bytes = ring.shape
    starts = keys % capacity * row_bytes
    # Random rows miss the cache; asking early lets the misses overlap.
    early_bytes = min(row_bytes, _BYTES_AHEAD)
    for row in range(min(_ROWS_AHEAD, len(keys))):
        prefetch_span(ring, starts[row], early_bytes)
    for row in range(len(keys)):
        if row + _ROWS_AHEAD < len(keys):
            prefetch_span(ring, starts[row + _ROWS_AHEAD], early_bytes)
        if keys[row] < 0:
            out[row] = 0
        else:
            copy_span(out, row * row_bytes, ring, starts[row], row_bytes)
