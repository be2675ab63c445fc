"""Checking values against a schema, and packing them into its records."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.tree import FieldPath, flatten, label
from fastrl_lite.data.values import cast, stack, to_array

Packed = tuple[Schema, np.ndarray]
Arrays = dict[FieldPath, tuple[np.ndarray, str]]  # path -> (array with a leading row axis, dtype name)


def pack_arrays(arrays: Arrays, schema: Schema | None = None) -> Packed:
    """Pack columns as `schema` says, or as they are. An error names the field that does not fit."""
    count = row_count({path: array.shape for path, (array, _) in arrays.items()})
    if schema is None:
        schema = Schema.of(Leaf(path, dtype, array.shape[1:]) for path, (array, dtype) in arrays.items())
    check_paths(arrays, schema.positions)
    rows = schema.zeros(count)
    for position, leaf in enumerate(schema.leaves):
        array, dtype = arrays[leaf.path]
        if array.shape[1:] != leaf.shape:
            raise ValueError(f"field {leaf.name!r} has shape {array.shape[1:]} in a row, where {leaf.shape} is needed")
        schema.view(rows, position)[...] = array if dtype == leaf.dtype else cast(array, dtype, leaf.dtype, leaf.path)
    return schema, rows


def column_arrays(columns: Mapping[str, Any], schema: Schema | None = None) -> Arrays:
    return {path: to_array(value, path, _stored_dtype(schema, path)) for path, value in flatten(columns)}


def row_arrays(rows: Sequence[Mapping[str, Any]], schema: Schema | None = None) -> Arrays:
    flat = [dict(flatten(row)) for row in rows]
    for other in flat[1:]:
        check_paths(other, flat[0])
    return {path: stack([row[path] for row in flat], path, _stored_dtype(schema, path)) for path in flat[0]}


def packed_arrays(schema: Schema, rows: np.ndarray) -> Arrays:
    return overlaid((schema, rows), {})


def overlaid(packed: Packed | None, columns: Mapping[str, Any], omit: Collection[str] = ()) -> Arrays:
    """Every leaf of packed rows, in place, with `columns` added or standing in for fields of the same names."""
    arrays: Arrays = {}
    for name in {**packed[0].fields, **columns} if packed else columns:
        if name in columns and name not in omit:
            arrays |= column_arrays({name: columns[name]})
        elif packed and name not in omit:
            schema, rows = packed
            for at in schema.fields[name]:
                arrays[schema.leaves[at].path] = schema.view(rows, at), schema.leaves[at].dtype
    return arrays


def repack(packed: Packed, schema: Schema) -> np.ndarray:
    """Packed rows in the layout of `schema`."""
    return packed[1] if packed[0] == schema else pack_arrays(packed_arrays(*packed), schema)[1]


def join(parts: list[Packed]) -> Packed:
    """Concatenate packed rows of like fields."""
    schema = parts[0][0]
    for other, _ in parts[1:]:
        check_alike(other.leaves, schema.leaves)
    return parts[0] if len(parts) == 1 else (schema, np.concatenate([repack(part, schema) for part in parts]))


def check_alike(given: tuple[Leaf, ...], expected: tuple[Leaf, ...]) -> None:
    if given == expected:
        return
    by_path = {leaf.path: leaf for leaf in expected}
    check_paths([leaf.path for leaf in given], by_path)
    for leaf in given:
        if leaf != by_path[leaf.path]:
            raise ValueError(f"field {leaf.name!r} is {leaf} in some rows and {by_path[leaf.path]} in others")


def check_paths(given: Collection[FieldPath], expected: Collection[FieldPath]) -> None:
    problems = [f"field {label(path)!r} is missing" for path in expected if path not in given]
    problems += [f"field {label(path)!r} is not in the other rows" for path in given if path not in expected]
    if problems:
        raise ValueError("; ".join(problems))


def row_count(shapes: Mapping[FieldPath, tuple[int, ...]]) -> int:
    """The length that all columns share."""
    if not shapes:
        raise ValueError("rows need at least one field")
    first, first_shape = next(iter(shapes.items()))
    for path, shape in shapes.items():
        if not shape:
            raise ValueError(f"field {label(path)!r} is a scalar; a column needs one entry a row")
        if shape[0] != first_shape[0]:
            raise ValueError(f"field {label(path)!r} has {shape[0]} rows, but {label(first)!r} has {first_shape[0]}")
    return first_shape[0]


def _stored_dtype(schema: Schema | None, path: FieldPath) -> str | None:
    # Known early, so that a Python float reaches a float64 field without passing through float32.
    return schema.leaves[schema.positions[path]].dtype if schema and path in schema.positions else None
