"""Between NumPy arrays and Arrow columns, both ways.

An array's axes are nested lists of fixed size. Parquet has no bfloat16, which goes as the float32 that holds it
exactly, and no complex numbers, which go as pairs. Text is a string, and a ragged array a list of any size.
"""

import math
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from fastrl_lite._optional import require
from fastrl_lite.data.cells import TEXT, blank, checked_cells, item_of, split_cells, text_cells, varies
from fastrl_lite.data.schema import MAX_AXES, Leaf
from fastrl_lite.data.tree import MAX_DEPTH
from fastrl_lite.data.values import NUMPY_DTYPES, narrow_bfloat16, widen_bfloat16
from fastrl_lite.tables.base import Gaps, Unreadable, Values, with_gaps

if TYPE_CHECKING:
    import pyarrow as pa

_PARTS = {"complex64": np.float32, "complex128": np.float64}


def arrow() -> ModuleType:
    return require("pyarrow", "parquet")


def to_arrow(array: np.ndarray, dtype: str) -> "pa.Array":
    pa = arrow()
    if varies(dtype):
        column = _cells_to_arrow(array.ravel().tolist(), dtype)
    else:
        array = _contiguous(array)
        if dtype == "bfloat16":
            array = widen_bfloat16(array)
        elif dtype in _PARTS:
            array = array[..., None].view(_PARTS[dtype])
        column = pa.array(array.reshape(-1))
    for axis in reversed(range(1, array.ndim)):
        if array.shape[axis]:
            column = pa.FixedSizeListArray.from_arrays(column, array.shape[axis])
        else:  # Arrow has no list of fixed size 0
            offsets = np.zeros(math.prod(array.shape[:axis]) + 1, np.int32)
            column = pa.ListArray.from_arrays(offsets, column)
    return column


def _cells_to_arrow(cells: list[bytes], dtype: str) -> "pa.Array":
    pa = arrow()
    if dtype == TEXT:
        return pa.array(cells, pa.string())
    item = item_of(dtype)
    values = np.frombuffer(b"".join(cells), NUMPY_DTYPES[item.dtype]).reshape(-1, *item.shape)
    offsets = np.cumsum([0, *map(len, cells)]) // item.nbytes
    return pa.ListArray.from_arrays(offsets.astype(np.int32), to_arrow(values, item.dtype))


def cells_from_arrow(column: "pa.Array", leaf: Leaf) -> np.ndarray:
    """What `to_arrow` was given for a text or ragged leaf. A ValueError says what is wrong."""
    shape = len(column), *leaf.shape
    for _ in leaf.shape:
        column = column.flatten()
    if column.null_count or len(column) != math.prod(shape):
        raise ValueError(f"column {leaf.name!r} lacks a value")
    if leaf.dtype == TEXT:
        return text_cells(column.to_pylist(), leaf.path).reshape(shape)
    item, values = item_of(leaf.dtype), from_arrow(column.flatten())
    if isinstance(values, Unreadable):
        raise ValueError(f"column {leaf.name!r} {values.reason}")
    data = restore(values, Leaf(leaf.path, item.dtype, item.shape)).tobytes()
    sizes = column.value_lengths().to_numpy().astype(np.int64) * item.nbytes
    return checked_cells(split_cells(data, sizes), shape, leaf.path)


def _contiguous(array: np.ndarray) -> np.ndarray:
    """A leaf of packed rows is copied sooner if each row's array is taken for one value."""
    if array.flags.c_contiguous or array.ndim == 1 or not array[0].flags.c_contiguous:
        return np.ascontiguousarray(array)
    rows = array.reshape(len(array), -1).view(f"V{array[0].nbytes}")
    return rows.copy().view(array.dtype).reshape(array.shape)


def column_type(leaf: Leaf) -> "pa.DataType":
    return to_arrow(blank((0, *leaf.shape), leaf.dtype), leaf.dtype).type


def from_arrow(column: "pa.Array") -> Values:
    """The values, not to be changed. Text, lists that differ in length and the like come as objects."""
    pa = arrow()
    shape = [len(column)]
    while True:
        if isinstance(column, pa.ExtensionArray):
            return _from_extension(column, shape)
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if column.null_count:
            return _with_nulls(column, shape)
        if not _is_list(column.type):
            break
        if len(shape) > MAX_AXES + 1:
            return Unreadable(f"is past the limit of {MAX_AXES} axes")
        size = _list_size(column, shape)
        if isinstance(size, Unreadable):
            return _from_ragged(column) if len(shape) == 1 else size
        shape.append(size)
        column = column.flatten()
    if pa.types.is_nested(column.type):
        return Unreadable(f"holds values of type {column.type}")
    if pa.types.is_decimal(column.type) or pa.types.is_null(column.type):  # the latter of lists that are all empty
        column = column.cast(pa.float64())
    return column.to_numpy(zero_copy_only=False).reshape(shape)


def restore(array: np.ndarray, leaf: Leaf) -> np.ndarray:
    """What `to_arrow` was given for this leaf, from what `from_arrow` gives back."""
    if leaf.dtype == "bfloat16":
        array = narrow_bfloat16(array)
    elif leaf.dtype in _PARTS:
        return array.reshape(-1).view(leaf.dtype).reshape(len(array), *leaf.shape)
    return array.reshape(len(array), *leaf.shape)


def split_structs(batch: "pa.RecordBatch") -> dict[str, "pa.Array"]:
    """Its columns, with each struct as its members, named as in `state.pixels`."""
    columns = {}
    for name, column in zip(batch.schema.names, batch.columns):
        for full_name, member in _members(name, column, depth=1):
            if full_name in columns:
                raise ValueError(f"several columns are named {full_name!r}")
            columns[full_name] = member
    return columns


def _members(name: str, column: "pa.Array", depth: int) -> Iterator[tuple[str, "pa.Array"]]:
    if not arrow().types.is_struct(column.type) or not column.type.num_fields:
        yield name, column
        return
    if depth >= MAX_DEPTH:
        raise ValueError(f"column {name.partition('.')[0]!r} is nested more than {MAX_DEPTH} deep")
    for field, member in zip(column.type, column.flatten()):
        yield from _members(f"{name}.{field.name}", member, depth + 1)


def _is_list(data_type: "pa.DataType") -> bool:
    types = arrow().types
    return bool(types.is_fixed_size_list(data_type) or types.is_list(data_type) or types.is_large_list(data_type))


def _list_size(column: "pa.Array", shape: list[int]) -> int | Unreadable:
    if arrow().types.is_fixed_size_list(column.type):
        return int(column.type.list_size)
    sizes = np.diff(column.offsets.to_numpy()) if len(column) else np.zeros(1, int)
    others = np.flatnonzero(sizes != sizes[0])
    if len(others):
        return Unreadable("differs in length from row to row", _row_of(others[0], shape))
    return int(sizes[0])


def _from_ragged(column: "pa.Array") -> np.ndarray | Unreadable:
    ends = column.value_lengths().to_numpy().cumsum()
    values = from_arrow(column.flatten())
    if isinstance(values, Unreadable):
        return Unreadable(values.reason, int(np.searchsorted(ends, values.row or 0, "right")))
    return np.fromiter(np.split(values, ends[:-1]), object, len(column))


def _from_extension(column: "pa.ExtensionArray", shape: list[int]) -> np.ndarray | Unreadable:
    is_tensor = isinstance(column.type, arrow().FixedShapeTensorType) and not column.null_count and len(column)
    values = column.to_numpy_ndarray() if is_tensor else from_arrow(column.storage)
    return values if isinstance(values, Unreadable) else values.reshape(*shape, *values.shape[1:])


def _with_nulls(column: "pa.Array", shape: list[int]) -> Unreadable:
    types = arrow().types
    is_missing = column.is_null().to_numpy(zero_copy_only=False)
    if len(shape) == 1:
        return with_gaps(is_missing, from_arrow(column.drop_null()))
    gaps = None
    if types.is_boolean(column.type) or types.is_null(column.type):
        column = column.cast(arrow().float64())
    if types.is_floating(column.type) or types.is_integer(column.type):
        gaps = Gaps(np.zeros(shape[0], bool), column.to_numpy(zero_copy_only=False).reshape(shape))
    return Unreadable("has no value", _row_of(is_missing.argmax(), shape), gaps)


def _row_of(position: int, shape: list[int]) -> int:
    return int(position) // math.prod(shape[1:])
