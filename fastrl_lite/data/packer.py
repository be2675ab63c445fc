"""The fast paths from one row to its record, and from a packed batch to its records.

It packs only what it can pack exactly as `convert.to_rows` would: arrays of the stored dtype and shape, and numbers
that need no more checks than `struct` makes. For anything else it gives None, and `to_rows` then packs the row or says
what is wrong with it. So no error is worded twice.
"""

import functools
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from fastrl_lite.data.batch import StepBatch
from fastrl_lite.data.rows import Record
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.step import SimpleStep
from fastrl_lite.data.tree import Tree, unflatten
from fastrl_lite.data.values import NUMPY_DTYPES

_INTEGERS = {int, bool, *(dtype.type for dtype in NUMPY_DTYPES.values() if dtype.kind in "iu")}
_DOUBLES = {float, np.float64}
_EXACT_IN_FLOAT32 = 2**24
_MOST_PLANS = 256


def pack_quickly(row: object, schema: Schema) -> Record | None:
    if schema.cell_count:
        return None
    if type(row) is dict:
        return _packer_of(schema).pack(row)
    if type(row) is SimpleStep and not row.unpacked_fields and not row.is_collated:
        own_schema, record = SimpleStep.to_record(row)  # methods are slow to look up on a step
        return record if own_schema is schema else None
    return None


def packed_already(batch: object, schema: Schema | None) -> np.ndarray | None:
    """The records of a batch that is nothing but one or more rows in `schema`."""
    if type(batch) is not StepBatch or batch.unpacked_fields:
        return None
    rows = batch.packed_rows
    if rows is None or rows.schema is not schema or rows.cells is not None:
        return None
    records = rows.records
    return records if records.ndim == 2 and len(records) else None


class _Plan(NamedTuple):
    """How to pack the values of a row, when they are of certain types. Positions count them as a record holds them."""

    tensors: list[int]
    arrays: list[tuple[int, np.dtype, tuple[int, ...]]]  # the tensors too
    bounded: list[int]  # numbers that are sure to reach a float field unchanged only if they are small, and not NaN
    pack: Callable[..., bytes]


class _Packer:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._field_count = len(schema.fields)
        self._plans: dict[tuple[type, ...], _Plan | None] = {}
        self._last: tuple[list[type], _Plan | None] = [], None  # the types of the last row, and their plan
        places = {schema.leaves[at].path: position for position, at in enumerate(schema.record_order)}
        self._values_of: Callable[[Tree], Sequence[Tree]] = self._nested_values
        if schema.flat and self._field_count > 1:
            self._values_of = operator.itemgetter(*(name for (name,) in places))
        self._positions = unflatten((leaf.path, places[leaf.path]) for leaf in schema.leaves)

    def pack(self, row: dict[str, Tree]) -> bytes | None:
        if len(row) != self._field_count:
            return None
        try:
            values = [*self._values_of(row)]
            types = [*map(type, values)]
            last_types, plan = self._last
            if types != last_types:
                plan = self._find_plan(tuple(types))
                self._last = types, plan
            if plan is None:
                return None
            tensors, arrays, bounded, pack = plan
            for position in tensors:
                values[position] = values[position].numpy()
            for position, dtype, shape in arrays:
                array = values[position]
                if array.dtype is not dtype or array.shape != shape:
                    return None
                values[position] = array.tobytes()
            for position in bounded:
                if not -_EXACT_IN_FLOAT32 <= float(values[position]) <= _EXACT_IN_FLOAT32:
                    return None
            return pack(*values)
        except (KeyError, OverflowError, struct.error, RuntimeError, TypeError):  # the last two are torch's
            return None

    def _nested_values(self, row: Tree) -> list[Tree]:
        return [value for _, value in sorted(_paired(self._positions, row), key=operator.itemgetter(0))]

    def _find_plan(self, types: tuple[type, ...]) -> _Plan | None:
        if types not in self._plans and len(self._plans) < _MOST_PLANS:
            self._plans[types] = _make_plan(self._schema, types)
        return self._plans.get(types)


_packer_of = functools.lru_cache(maxsize=64)(_Packer)


def _paired(positions: Tree, values: Tree) -> Iterator[tuple[int, Tree]]:
    """Each leaf's position and value. A KeyError means that the two trees differ."""
    if type(positions) is int:
        yield positions, values
        return
    if type(values) is not type(positions) or len(values) != len(positions):
        raise KeyError
    for key in positions if type(positions) is dict else range(len(positions)):
        yield from _paired(positions[key], values[key])


def _make_plan(schema: Schema, types: tuple[type, ...]) -> _Plan | None:
    tensors, arrays, bounded, numbers = [], [], [], []
    for position, (at, kind) in enumerate(zip(schema.record_order, types)):
        leaf = schema.leaves[at]
        if kind in (np.ndarray, torch.Tensor) and leaf.dtype != "bfloat16":
            arrays.append((position, NUMPY_DTYPES[leaf.dtype], leaf.shape))
            if kind is torch.Tensor:
                tensors.append(position)
        elif _takes_number(leaf, kind):
            numbers.append(at)
            if "float" in leaf.dtype and kind not in _DOUBLES:
                bounded.append(position)
        else:
            return None
    return _Plan(tensors, arrays, bounded, schema.layout(numbers).pack)


def _takes_number(leaf: Leaf, kind: type) -> bool:
    if leaf.shape:
        return False
    if leaf.dtype == "bool":
        return kind in (bool, np.bool_)
    if leaf.dtype in ("float32", "float64"):
        return kind in _DOUBLES or kind in _INTEGERS or kind is np.float32
    return "int" in leaf.dtype and kind in _INTEGERS
