"""The few primitives that deal in raw memory. Addresses exist only in here, and nothing checks its bounds."""

import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic as _intrinsic

from fastrl_lite.data.kernels import kernel, shared_with_kernels

Values = Sequence[ir.Value]
# What an intrinsic returns: its signature for the given types, and the function that writes its code.
Intrinsic = tuple[Signature, Callable[[BaseContext, ir.IRBuilder, Signature, Values], ir.Value | None]]

intrinsic: Callable[..., Callable[..., Any]] = _intrinsic  # callers leave out the first parameter

CACHE_LINE = 64
NO_KEY = 2**63 - 1  # the lowest of none
_BYTES_A_PROBE = 512  # what one call takes on any system
_PIPE_BYTES = 1 << 16
_ROWS_AHEAD = 256
_BYTES_AHEAD = 512  # of each row; the hardware fetches the rest of a wide one

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value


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
def clear_span(context: Context, target: types.Array, start: types.Integer, count: types.Integer) -> Intrinsic | None:
    """Zero `count` bytes of a contiguous array, from an offset in bytes. Nothing checks the bounds."""

    def build(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> None:
        cgutils.memset(builder, _pointer(context, builder, signature, values, 0), values[2], 0)

    if target.layout != "C":
        return None
    return types.void(target, types.int64, types.int64), build


@intrinsic
def load_word(context: Context, array: types.Array, start: types.Integer) -> Intrinsic | None:
    """The int64 that lies `start` bytes into a contiguous array, aligned or not. Nothing checks the bounds."""

    def build(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        pointer = _pointer(context, builder, signature, values, 0)
        return builder.load(builder.bitcast(pointer, ir.IntType(64).as_pointer()), align=1)

    if array.layout != "C":
        return None
    return types.int64(array, types.int64), build


def _prefetch_line(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    flags = [cgutils.int32_t(flag) for flag in (0, 3, 1)]  # for reading, keep it close, data
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] + [cgutils.int32_t] * len(flags))
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [pointer, *flags])


@intrinsic
def prefetch(context: Context, array: types.Array, start: types.Integer) -> Intrinsic:
    """Ask for the cache line `start` bytes into an array, without waiting for it. Past the end it does no harm."""

    def build(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> None:
        _prefetch_line(builder, _pointer(context, builder, signature, values, 0))

    return types.void(array, types.int64), build


@intrinsic
def prefetch_span(context: Context, array: types.Array, start: types.Integer, count: types.Integer) -> Intrinsic:
    """Ask for every cache line that these bytes of an array touch."""

    def build(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> None:
        first_byte, count = _pointer(context, builder, signature, values, 0), values[2]
        with cgutils.for_range_slice(builder, count.type(0), count, count.type(CACHE_LINE)) as (offset, _):
            _prefetch_line(builder, builder.gep(first_byte, [offset]))
        _prefetch_line(builder, builder.gep(first_byte, [builder.sub(count, count.type(1))]))

    return types.void(array, types.int64, types.int64), build


def aligned_zeros(count: int) -> np.ndarray:
    """Float64 zeros that start on a cache line, which NumPy's own do not."""
    nbytes = count * np.dtype(np.float64).itemsize
    memory = np.zeros(nbytes + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + nbytes].view(np.float64)


def table_of(arrays: Sequence[memoryview]) -> np.ndarray:
    """Any number of byte arrays in a form that a kernel can take, since handing it a list costs more than its work.

    The caller must keep the arrays alive.
    """
    places = [(np.frombuffer(array, np.uint8).ctypes.data, len(array)) for array in arrays]
    return np.array(places, np.int64).reshape(-1, 2)


@intrinsic
def array_in(context: Context, table: types.Array, index: types.Integer) -> Intrinsic:
    """Within a kernel, one of the arrays that `table_of` was given."""
    byte_array = types.Array(types.uint8, 1, "C")

    def build(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        places = context.make_array(table)(context, builder, values[0])
        address, length = (
            builder.load(cgutils.get_item_pointer(context, builder, table, places, [values[1], cgutils.intp_t(column)]))
            for column in (0, 1)
        )
        array = context.make_array(byte_array)(context, builder)
        data, one_byte = builder.inttoptr(address, cgutils.voidptr_t), cgutils.intp_t(1)
        context.populate_array(array, data=data, shape=[length], strides=[one_byte], itemsize=one_byte, meminfo=None)
        return array._getvalue()  # noqa: SLF001 - numba has no other name for it

    return byte_array(table, types.int64), build


def map_ahead(descriptor: int, size: int) -> memoryview:
    """`size` bytes of a file, mapped for as long as a view of them lives. Only those that the file has may be read.

    Python's own `mmap` keeps a descriptor for each mapping, and cannot map what a file has yet to grow into.
    """
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == _MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    mapping = (ctypes.c_ubyte * size).from_address(address)
    unmap = weakref.finalize(mapping, _libc.munmap, address, size)
    unmap.atexit = False  # other threads may still be reading then
    return memoryview(mapping).cast("B")


def can_be_read(single_bytes: Sequence[memoryview]) -> bool:
    """Whether touching these bytes of mapped files is safe. Past the end of a file, it would be a bus error.

    The kernel is asked to copy them into a pipe, and there the same fault is only an error.
    """
    if len(single_bytes) > _BYTES_A_PROBE:
        starts = range(0, len(single_bytes), _BYTES_A_PROBE)
        return all(can_be_read(single_bytes[start : start + _BYTES_A_PROBE]) for start in starts)
    outlet, inlet = _probe_pipe()
    while True:
        try:
            return not single_bytes or os.writev(inlet, single_bytes) == len(single_bytes)
        except BlockingIOError:  # the pipe is full, and took none of them
            with suppress(BlockingIOError):  # threads and forked children share the pipe, and empty it too
                os.read(outlet, _PIPE_BYTES)
        except OSError:
            return False


@functools.cache
def _probe_pipe() -> tuple[int, int]:
    outlet, inlet = os.pipe()
    os.set_blocking(outlet, False)
    os.set_blocking(inlet, False)
    return outlet, inlet


@kernel
def gather(ring: np.ndarray, keys: np.ndarray, out: np.ndarray) -> int:
    """Copy row `key % len(ring)` for each key into `out`, or zeros for a negative key. Returns the lowest other key."""
    capacity, row_bytes = ring.shape
    early_bytes = row_bytes if row_bytes < _BYTES_AHEAD else _BYTES_AHEAD
    lowest = NO_KEY
    for at in range(len(keys)):
        if 0 <= keys[at] < lowest:
            lowest = keys[at]
    lap_start = lowest - lowest % capacity
    for ahead in range(len(keys) + _ROWS_AHEAD):
        # Random rows miss the cache; asking early lets the misses overlap.
        if ahead < len(keys) and keys[ahead] >= 0:
            prefetch_span(ring, _slot(keys[ahead] - lap_start, capacity) * row_bytes, early_bytes)
        row = ahead - _ROWS_AHEAD
        if row < 0:
            continue
        if keys[row] < 0:
            clear_span(out, row * row_bytes, row_bytes)
        else:
            copy_span(out, row * row_bytes, ring, _slot(keys[row] - lap_start, capacity) * row_bytes, row_bytes)
    return lowest


@shared_with_kernels
def _slot(offset: int, capacity: int) -> int:
    """`offset % capacity`. The keys of one ring lie within two laps, so they are spared a slow division."""
    return offset - capacity * (offset >= capacity) if offset < 2 * capacity else offset % capacity
