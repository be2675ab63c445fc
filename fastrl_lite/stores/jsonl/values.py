"""Rows as JSON values, and back, bit for bit.

JSON has no NaN or infinity, so those floats are written as the strings of `FLOAT_WORDS`, or as `"NaN:0x..."` with their
bits. A complex number is `[real, imaginary]`. Text is a string, and a ragged array a list like any other. An element
is one number of an array, or what stands in its place.
"""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fastrl_lite.data.arrays import Arrays, check_paths
from fastrl_lite.data.cells import TEXT, cell_values, checked_cells, item_of, varies
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.tree import FieldPath, label, unflatten
from fastrl_lite.data.values import cast, is_inexact, widen_bfloat16
from fastrl_lite.tables.json.entries import JsonObject

LeafValues = dict[FieldPath, object]  # a row's leaves, as JSON gave them

FLOAT_WORDS = ("NaN", "-NaN", "Infinity", "-Infinity")
_COMPLEX_PARTS = {"complex64": "float32", "complex128": "float64"}
_CONVERTED_BYTES = 1 << 18  # of rows at a time, since a number takes some forty times its size on the way to text
NAN_WITH_BITS = re.compile("NaN:(0x[0-9a-f]{1,16})")


def to_objects(rows: Rows) -> Iterator[JsonObject]:
    count = max(1, _CONVERTED_BYTES // rows.schema.likely_bytes)
    for start in range(0, len(rows), count):
        yield from _to_objects(rows[start : start + count])


def _to_objects(rows: Rows) -> Iterator[JsonObject]:
    schema = rows.schema
    columns = [_to_lists(rows.leaf(position).copy(), leaf.dtype) for position, leaf in enumerate(schema.leaves)]
    for values in zip(*columns):
        if schema.flat:
            yield dict(zip(schema.fields, values))
        else:
            yield unflatten(zip(schema.positions, values))


def _to_lists(array: np.ndarray, dtype: str) -> list[object]:
    if varies(dtype):
        values = cell_values(array, dtype)
        if dtype != TEXT:
            for position, value in np.ndenumerate(values):
                values[position] = _to_lists(value, item_of(dtype).dtype)
        return values.tolist()
    if dtype in _COMPLEX_PARTS:
        part_dtype = _COMPLEX_PARTS[dtype]
        return _to_lists(array[..., None].view(part_dtype), part_dtype)
    if not is_inexact(dtype):
        return array.tolist()
    numbers = _shortest_decimals(array, dtype)
    is_finite = np.isfinite(numbers)
    if is_finite.all():
        return numbers.tolist()
    words = {bits: word for word, bits in _bits_of_words(dtype).items()}
    elements = numbers.astype(object)
    elements[~is_finite] = [words.get(bits, f"NaN:{bits:#x}") for bits in _as_bits(array)[~is_finite].tolist()]
    return elements.tolist()


def _shortest_decimals(array: np.ndarray, dtype: str) -> np.ndarray:
    """Floats as float64: 0.1 rather than 0.10000000149011612, wherever that reads back the same."""
    if dtype == "float64":
        return array
    if dtype == "bfloat16":
        array = widen_bfloat16(array)
    with np.errstate(all="ignore"):
        short = array.astype(str).astype(np.float64)
        return np.where(short.astype(array.dtype) == array, short, array.astype(np.float64))


def _as_bits(floats: np.ndarray) -> np.ndarray:
    return floats.view(f"u{floats.itemsize}")


@functools.cache
def _bits_of_words(dtype: str) -> dict[str, int]:
    if dtype == "bfloat16":
        return {word: bits >> 16 for word, bits in _bits_of_words("float32").items()}
    floats = np.array([float(word) for word in FLOAT_WORDS]).astype(dtype)
    return dict(zip(FLOAT_WORDS, _as_bits(floats).tolist()))


def declared_values(row: JsonObject, schema: Schema) -> LeafValues:
    """The leaves of a row that a header describes."""
    values = dict(_leaves(row.items(), (), _tuple_paths(schema)))
    if values.keys() != schema.positions.keys():
        check_paths(values, schema.positions)
    return values


@functools.lru_cache(maxsize=64)
def _tuple_paths(schema: Schema) -> frozenset[FieldPath]:
    """Where a JSON list is a Tuple field, and not an array."""
    return frozenset(
        path[:depth] for path in schema.positions for depth, key in enumerate(path) if isinstance(key, int)
    )


def _leaves(
    children: Iterable[tuple[str | int, object]], parent: FieldPath, tuple_paths: frozenset[FieldPath]
) -> Iterator[tuple[FieldPath, object]]:
    for key, child in children:
        path = (*parent, key)
        if type(child) is dict and child:
            yield from _leaves(child.items(), path, tuple_paths)
        elif type(child) is list and path in tuple_paths:
            yield from _leaves(enumerate(child), path, tuple_paths)
        else:
            yield path, child


def from_values(rows: list[LeafValues], schema: Schema) -> Rows:
    """Pack rows. A value that does not fit is a ValueError naming its field."""
    arrays: Arrays = {}
    for leaf in schema.leaves:
        column = [row[leaf.path] for row in rows]
        arrays[leaf.path] = _to_array(column, leaf), leaf.dtype
    return Rows.from_arrays(arrays, schema)


def packed_size(row: LeafValues, schema: Schema) -> int:
    """The bytes of a row's record and cells. A value that does not fit counts for nothing, and fails when packed."""
    if not schema.cell_count:
        return schema.row_bytes
    cell_sizes = (_cells_size(row[leaf.path], leaf.dtype, len(leaf.shape)) for leaf in schema.leaves if leaf.varies)
    return schema.row_bytes + sum(cell_sizes)


def _cells_size(value: object, dtype: str, axes: int) -> int:
    if axes:
        return sum(_cells_size(part, dtype, axes - 1) for part in value) if isinstance(value, list) else 0
    if dtype == TEXT:
        return len(value.encode(errors="replace")) if isinstance(value, str) else 0
    return len(value) * item_of(dtype).nbytes if isinstance(value, list) else 0


def flat_elements(column: list[Any], shape: tuple[int, ...], path: FieldPath) -> list[Any]:
    """All elements of a column whose values are nested lists of this shape. Their types are not checked."""
    for size in shape:
        are_lists = set(map(type, column)) <= {list}
        if not are_lists or not set(map(len, column)) <= {size}:
            raise ValueError(f"field {label(path)!r} is ragged, or not of shape {list(shape)}")
        column = list(itertools.chain.from_iterable(column))
    return column


def _to_array(column: list[object], leaf: Leaf) -> np.ndarray:
    if leaf.varies:
        values = flat_elements(column, leaf.shape, leaf.path)
        return checked_cells([_to_cell(value, leaf) for value in values], (len(column), *leaf.shape), leaf.path)
    if leaf.dtype in _COMPLEX_PARTS:
        pairs = _to_array(column, Leaf(leaf.path, _COMPLEX_PARTS[leaf.dtype], (*leaf.shape, 2)))
        return pairs.view(leaf.dtype)[..., 0]
    elements = flat_elements(column, leaf.shape, leaf.path)
    array = _to_floats(elements, leaf) if is_inexact(leaf.dtype) else _to_integers(elements, leaf)
    return array.reshape(len(column), *leaf.shape)


def _to_cell(value: object, leaf: Leaf) -> bytes:
    if leaf.dtype == TEXT and isinstance(value, str):
        try:
            return value.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"field {leaf.name!r} is not whole text: character {error.start} is a surrogate") from None
    if leaf.dtype == TEXT or not isinstance(value, list):
        raise _misfit(leaf, value)
    item = item_of(leaf.dtype)
    return _to_array(list(value), Leaf(leaf.path, item.dtype, item.shape)).tobytes()


def _to_integers(elements: list[Any], leaf: Leaf) -> np.ndarray:
    if leaf.dtype == "bool":
        low, high = 0, 1
    else:
        low, high = np.iinfo(leaf.dtype).min, np.iinfo(leaf.dtype).max
    are_integers = set(map(type, elements)) <= {int, bool}
    all_fit = are_integers and low <= min(elements, default=0) and max(elements, default=0) <= high
    if not all_fit:
        for element in elements:
            if not isinstance(element, int | float) or not low <= element <= high or element % 1:
                raise _misfit(leaf, element)
    return np.array(elements, leaf.dtype)


def _to_floats(elements: list[object], leaf: Leaf) -> np.ndarray:
    # Words get their bits after the cast, which might change those of a NaN.
    word_bits: dict[int, int] = {}
    if set(map(type, elements)) != {float}:
        for index, element in enumerate(elements):
            if element is None:  # pandas and JavaScript write NaN as null
                element = "NaN"
            if isinstance(element, str):
                word_bits[index] = _parse_word(element, leaf)
                elements[index] = 0.0
            elif not _is_exact_float(element):
                raise _misfit(leaf, element)
    array = cast(np.array(elements, np.float64), "float64", leaf.dtype, leaf.path)
    if word_bits:
        bits = _as_bits(array)
        bits[list(word_bits)] = np.array(list(word_bits.values()), bits.dtype)
    return array


def _is_exact_float(element: object) -> bool:
    if isinstance(element, int):
        return abs(element) <= 1e308 and float(element) == element
    return isinstance(element, float)


def _parse_word(word: str, leaf: Leaf) -> int:
    """The bits of the float that a string stands for."""
    known = _bits_of_words(leaf.dtype)
    if word in known:
        return known[word]
    match = NAN_WITH_BITS.fullmatch(word)
    if match is None:
        raise _misfit(leaf, word)
    bits = int(match[1], 16)
    sign_bit = known["-Infinity"] ^ known["Infinity"]
    is_nan = known["Infinity"] < bits & ~sign_bit < sign_bit
    if not is_nan:
        raise _misfit(leaf, word)
    return bits


def _misfit(leaf: Leaf, element: object) -> ValueError:
    shown = "null" if element is None else repr(element)[:60]
    if isinstance(element, str):
        return ValueError(f"field {leaf.name!r} holds the text {shown}, where numbers are needed")
    if isinstance(element, dict):  # as the messages of a chat are
        return ValueError(
            f"field {leaf.name!r} has an object, {shown}, which a row's arrays cannot hold. "
            "Store it as JSON text, or as a task in an SQLTaskStorage"
        )
    return ValueError(f"field {leaf.name!r} is {leaf.dtype}, which cannot hold {shown}")
