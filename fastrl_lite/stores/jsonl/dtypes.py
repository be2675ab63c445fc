"""Dtypes for the JSON rows that no header describes."""

import math
from typing import Literal

import numpy as np

from fastrl_lite.data.cells import TEXT
from fastrl_lite.data.schema import MAX_AXES, MAX_LEAVES, Leaf, Schema
from fastrl_lite.data.tree import FieldPath, flatten
from fastrl_lite.stores.jsonl.entries import JsonObject
from fastrl_lite.stores.jsonl.values import FLOAT_WORDS, NAN_WITH_BITS, LeafValues, flat_elements

# What an element asks of its field's dtype. A wide number would lose its last whole digits in float32.
ElementKind = Literal["bool", "int", "wide int", "unsigned", "float", "wide float", "word", "text", "other"]

_FLOAT32_WHOLE_LIMIT = 2**24  # float32 holds every whole number up to here


class DtypeSurvey:
    """Chooses one dtype for each field, from all the values that it has observed."""

    def __init__(self) -> None:
        self._kinds: dict[FieldPath, set[ElementKind]] = {}  # in the order that fields first appear

    def observe(self, row: JsonObject) -> None:
        for path, value in flatten(row):
            if path not in self._kinds and len(self._kinds) >= MAX_LEAVES:
                raise ValueError(f"the file has more than {MAX_LEAVES} different fields")
            kinds = self._kinds.setdefault(path, set())
            kinds.update(map(_kind_of, flat_elements([value], _shape_of(value), path)))

    def describe(self, row: JsonObject) -> tuple[Schema, LeafValues]:
        values = dict(flatten(row))
        if not values.keys() <= self._kinds.keys():
            self.observe(row)  # raises what stopped the survey
        leaves = [_leaf_for(path, kinds, values[path]) for path, kinds in self._kinds.items() if path in values]
        return Schema.of(leaves), values


def _leaf_for(path: FieldPath, kinds: set[ElementKind], value: object) -> Leaf:
    """Strings among numbers are no text but a mistake, which is reported at their line."""
    shape = _shape_of(value)
    is_text = "text" in kinds and kinds <= {"text", "word", "other"} and 0 not in shape
    return Leaf(path, TEXT if is_text else _dtype_for(kinds), shape)


def _shape_of(value: object) -> tuple[int, ...]:
    shape: list[int] = []
    while type(value) is list and len(shape) <= MAX_AXES:
        shape.append(len(value))
        value = value[0] if value else None
    return tuple(shape)


def _kind_of(element: object) -> ElementKind:
    if type(element) is float:
        return "wide float" if _is_wide(element) and math.isfinite(element) else "float"
    if type(element) is bool:
        return "bool"
    if type(element) is int:
        if element >= 2**63:
            return "unsigned"
        return "wide int" if _is_wide(element) else "int"
    if type(element) is str:
        return "word" if element in FLOAT_WORDS or NAN_WITH_BITS.fullmatch(element) else "text"
    return "other"


def _is_wide(number: float) -> bool:
    if abs(number) <= _FLOAT32_WHOLE_LIMIT:
        return False
    return abs(number) >= 3e38 or float(np.float32(number)) != number


def _dtype_for(kinds: set[ElementKind]) -> str:
    has_floats = not kinds.isdisjoint(("float", "wide float", "word"))
    has_no_numbers = kinds <= {"other", "text"}  # as with only nulls or empty lists
    if has_floats or has_no_numbers:
        return "float64" if kinds & {"wide float", "wide int", "unsigned"} else "float32"
    if "unsigned" in kinds:
        return "uint64"
    return "int64" if kinds & {"int", "wide int"} else "bool"
