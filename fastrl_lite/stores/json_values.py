"""Rows as JSON values, and back, bit for bit."""

import functools
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastrl_lite.data.packing import Packed, check_paths, pack_arrays
from fastrl_lite.data.schema import MAX_AXES, MAX_LEAVES, Leaf, Schema
from fastrl_lite.data.tree import FieldPath, flatten, label, unflatten
from fastrl_lite.data.values import cast, is_inexact

Values = dict[FieldPath, Any]  # a row's leaves, as JSON gave them
_PARTS = {"complex64": "float32", "complex128": "float64"}  # written as [real, imaginary]
_WORDS = ("NaN", "-NaN", "Infinity", "-Infinity")  # strings, since JSON has no such numbers


def to_objects(packed: Packed) -> Iterator[dict[str, Any]]:
    schema, rows = packed
    columns = [_to_lists(schema.view(rows, at).copy(), leaf.dtype) for at, leaf in enumerate(schema.leaves)]
    for values in zip(*columns):
        yield dict(zip(schema.fields, values)) if schema.flat else unflatten(zip(schema.positions, values))


def _to_lists(array: np.ndarray, dtype: str) -> list[Any]:
    if dtype in _PARTS:
        return _to_lists(array[..., None].view(_PARTS[dtype]), _PARTS[dtype])
    if not is_inexact(dtype):
        return array.tolist()
    with np.errstate(all="ignore"):
        floats = (array.astype(np.uint32) << 16).view(np.float32) if dtype == "bfloat16" else array
        numbers = floats.astype(np.float64)
        if dtype != "float64":  # 0.1 rather than 0.10000000149011612, wherever that reads back the same
            short = floats.astype(str).astype(np.float64)
            numbers = np.where(short.astype(floats.dtype) == floats, short, numbers)
    if (finite := np.isfinite(numbers)).all():
        return numbers.tolist()
    words = {bits: word for word, bits in _word_bits(dtype).items()}
    cells = numbers.astype(object)
    cells[~finite] = [words.get(bits, f"NaN:{bits:#x}") for bits in array.view(f"u{array.itemsize}")[~finite].tolist()]
    return cells.tolist()


@functools.cache
def _word_bits(dtype: str) -> dict[str, int]:
    if dtype == "bfloat16":
        return {word: bits >> 16 for word, bits in _word_bits("float32").items()}
    floats = np.array([float(word) for word in _WORDS]).astype(dtype)
    return dict(zip(_WORDS, floats.view(f"u{floats.itemsize}").tolist()))


def declared_values(row: dict[str, Any], schema: Schema) -> Values:
    """The leaves of a row that a header describes."""
    values = dict(_leaves(row, (), _tuple_paths(schema)))
    if values.keys() != schema.positions.keys():
        check_paths(values, schema.positions)
    return values


@functools.lru_cache(maxsize=64)
def _tuple_paths(schema: Schema) -> frozenset[FieldPath]:
    return frozenset(path[:at] for path in schema.positions for at, key in enumerate(path) if isinstance(key, int))


def _leaves(node: Any, path: FieldPath, tuples: frozenset[FieldPath]) -> Iterator[tuple[FieldPath, Any]]:
    for key, child in node.items() if type(node) is dict else enumerate(node):
        if (type(child) is dict and child) or (type(child) is list and (*path, key) in tuples):
            yield from _leaves(child, (*path, key), tuples)
        else:
            yield (*path, key), child


def from_values(rows: list[Values], schema: Schema) -> Packed:
    """Pack rows. A value that does not fit is a ValueError naming its field."""
    arrays = {leaf.path: (_to_array([row[leaf.path] for row in rows], leaf), leaf.dtype) for leaf in schema.leaves}
    return pack_arrays(arrays, schema)


def _to_array(column: list[Any], leaf: Leaf) -> np.ndarray:
    if leaf.dtype in _PARTS:
        return _to_array(column, Leaf(leaf.path, _PARTS[leaf.dtype], (*leaf.shape, 2))).view(leaf.dtype)[..., 0]
    cells, shape = _cells(column, leaf.shape, leaf.path), (len(column), *leaf.shape)
    kinds = set(map(type, cells))
    if not is_inexact(leaf.dtype):
        low, high = (0, 1) if leaf.dtype == "bool" else (np.iinfo(leaf.dtype).min, np.iinfo(leaf.dtype).max)
        if kinds - {int, bool} or min(cells, default=0) < low or max(cells, default=0) > high:
            for cell in cells:
                if type(cell) not in (int, bool, float) or not low <= cell <= high or cell % 1:
                    raise _misfit(leaf, cell)
        return np.array(cells, leaf.dtype).reshape(shape)
    words: dict[int, int] = {}
    for at, cell in enumerate(cells if kinds - {float} else ()):
        if type(cell) is str or cell is None:  # pandas and JavaScript write NaN as null
            words[at], cells[at] = _bits("NaN" if cell is None else cell, leaf), 0.0
        elif type(cell) is not float and (type(cell) not in (int, bool) or abs(cell) > 1e308 or float(cell) != cell):
            raise _misfit(leaf, cell)
    array = cast(np.array(cells, np.float64), "float64", leaf.dtype, leaf.path)
    if words:
        array.view(f"u{array.itemsize}")[list(words)] = np.array(list(words.values()), f"u{array.itemsize}")
    return array.reshape(shape)


def _bits(word: str, leaf: Leaf) -> int:
    known = _word_bits(leaf.dtype)
    if word in known:
        return known[word]
    bits = int(word[4:], 16) if re.fullmatch("NaN:0x[0-9a-f]{1,16}", word) else 0
    sign = known["-Infinity"] ^ known["Infinity"]
    if not known["Infinity"] < bits & ~sign < sign:
        raise _misfit(leaf, word)
    return bits


def _misfit(leaf: Leaf, cell: Any) -> ValueError:
    shown = "null" if cell is None else repr(cell)[:60]
    if type(cell) is str:
        return ValueError(f"field {leaf.name!r} holds the text {shown}; only numbers and booleans can be read")
    return ValueError(f"field {leaf.name!r} is {leaf.dtype}, which cannot hold {shown}")


def _cells(column: list[Any], shape: tuple[int, ...], path: FieldPath) -> list[Any]:
    for size in shape:
        if set(map(type, column)) - {list} or set(map(len, column)) - {size}:
            raise ValueError(f"field {label(path)!r} is ragged, or not of shape {list(shape)}")
        column = list(itertools.chain.from_iterable(column))
    return column


class Survey:
    """Chooses dtypes for rows that no header describes, from all values of each field."""

    def __init__(self) -> None:
        self._traits: dict[FieldPath, set[str]] = {}  # in the order that fields first appear

    def observe(self, row: dict[str, Any]) -> None:
        for path, value in flatten(row):
            if path not in self._traits and len(self._traits) >= MAX_LEAVES:
                raise ValueError(f"the file has more than {MAX_LEAVES} different fields")
            self._traits.setdefault(path, set()).update(map(_trait, _cells([value], _shape(value), path)))

    def describe(self, row: dict[str, Any]) -> tuple[Schema, Values]:
        values = dict(flatten(row))
        if not values.keys() <= self._traits.keys():
            self.observe(row)  # raises what stopped the survey
        leaves = (
            Leaf(path, _dtype(traits), _shape(values[path])) for path, traits in self._traits.items() if path in values
        )
        return Schema.of(leaves), values


def _shape(value: Any) -> tuple[int, ...]:
    shape: list[int] = []
    while type(value) is list and len(shape) <= MAX_AXES:
        shape.append(len(value))
        value = value[0] if value else None
    return tuple(shape)


def _trait(cell: Any) -> str:
    """What a value asks of its field's dtype. `wide` values would lose their last whole digits in float32."""
    if type(cell) is float:
        return "float" if abs(cell) <= 2**24 or not math.isfinite(cell) or _fits_float32(cell) else "wide float"
    if type(cell) is int:
        return "unsigned" if cell >= 2**63 else "int" if abs(cell) <= 2**24 or _fits_float32(cell) else "wide int"
    return "bool" if type(cell) is bool else "float" if cell in _WORDS else "other"


def _fits_float32(number: float) -> bool:
    return abs(number) < 3e38 and float(np.float32(number)) == number


def _dtype(traits: set[str]) -> str:
    if "float" in traits or "wide float" in traits or traits <= {"other"}:
        return "float64" if traits & {"wide float", "wide int", "unsigned"} else "float32"
    return "uint64" if "unsigned" in traits else "int64" if traits & {"int", "wide int"} else "bool"
