"""Dtypes for the JSON rows that no header describes."""

from typing import Literal

from fastrl_lite.data.cells import TEXT
from fastrl_lite.data.schema import MAX_AXES, MAX_LEAVES, Leaf, Schema
from fastrl_lite.data.tree import FieldPath, flatten
from fastrl_lite.stores.jsonl.values import FLOAT_WORDS, NAN_WITH_BITS, LeafValues, flat_elements
from fastrl_lite.tables.inference import Kind, join_kinds, kind_of_number
from fastrl_lite.tables.json.entries import JsonObject

ElementKind = Kind | Literal["word", "text", "other"]  # a word stands for a float, as "NaN" does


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
    if isinstance(element, int | float):
        return kind_of_number(element)
    if type(element) is str:
        return "word" if element in FLOAT_WORDS or NAN_WITH_BITS.fullmatch(element) else "text"
    return "other"


def _dtype_for(kinds: set[ElementKind]) -> str:
    """With no numbers, as with only nulls or empty lists, it is that of a float."""
    numbers = [kind for kind in kinds if isinstance(kind, Kind)]
    joint = numbers[0] if numbers and "word" not in kinds else kind_of_number(0.0)
    for kind in numbers:
        if isinstance(joined := join_kinds(joint, kind), Kind):
            joint = joined
    return joint.untyped_dtype
