"""Dtypes for the JSON rows that no header describes."""

import math
from typing import Literal

import numpy as np

from fastrl_lite.data.schema import MAX_AXES, MAX_LEAVES, Leaf, Schema
from fastrl_lite.data.tree import FieldPath, flatten
from fastrl_lite.stores.json_entries import JsonObject
from fastrl_lite.stores.json_values import FLOAT_WORDS, LeafValues, flat_cells

# What a cell asks of its field's dtype. A wide number would lose its last whole digits in float32.
CellKind = Literal["bool", "int", "wide int", "unsigned", "float", "wide float", "other"]

_FLOAT32_WHOLE_LIMIT = 2**24  # float32 holds every whole number up to here


class DtypeSurvey:
    """Chooses one dtype for each field, from all the values that it has observed."""

    def __init__(self) -> None:
        self._kinds: dict[FieldPath, set[CellKind]] = {}  # in the order that fields first appear

    def observe(self, row: JsonObject) -> None:
        for path, value in flatten(row):
            if path not in self._kinds and len(self._kinds) >= MAX_LEAVES:
                raise ValueError(f"the file has more than {MAX_LEAVES} different fields")
            kinds = self._kinds.setdefault(path, set())
            kinds.update(map(_kind_of, flat_cells([value], _shape_of(value), path)))

    def describe(self, row: JsonObject) -> tuple[Schema, LeafValues]:
        values = dict(flatten(row))
        if not values.keys() <= self._kinds.keys():
            self.observe(row)  # raises what stopped the survey
        leaves = [
            Leaf(path, _dtype_for(kinds), _shape_of(values[path]))
            for path, kinds in self._kinds.items()
            if path in values
        ]
        return Schema.of(leaves), values


def _shape_of(value: object) -> tuple[int, ...]:
    shape: list[int] = []
    while type(value) is list and len(shape) <= MAX_AXES:
        shape.append(len(value))
        value = value[0] if value else None
    return tuple(shape)


def _kind_of(cell: object) -> CellKind:
    if type(cell) is float:
        return "wide float" if _is_wide(cell) and math.isfinite(cell) else "float"
    if type(cell) is bool:
        return "bool"
    if type(cell) is int:
        if cell >= 2**63:
            return "unsigned"
        return "wide int" if _is_wide(cell) else "int"
    return "float" if cell in FLOAT_WORDS else "other"


def _is_wide(number: float) -> bool:
    if abs(number) <= _FLOAT32_WHOLE_LIMIT:
        return False
    return abs(number) >= 3e38 or float(np.float32(number)) != number


def _dtype_for(kinds: set[CellKind]) -> str:
    has_floats = "float" in kinds or "wide float" in kinds
    has_no_numbers = kinds <= {"other"}  # only nulls or empty lists
    if has_floats or has_no_numbers:
        return "float64" if kinds & {"wide float", "wide int", "unsigned"} else "float32"
    if "unsigned" in kinds:
        return "uint64"
    return "int64" if kinds & {"int", "wide int"} else "bool"
