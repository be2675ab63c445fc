"""Rows as one array for each leaf: the form in which values are checked before they are packed."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.tree import FieldPath, flatten, label
from fastrl_lite.data.values import stack, to_array, widen_bfloat16

Arrays = dict[FieldPath, tuple[np.ndarray, str]]  # path -> (array with a leading row axis, dtype name)


def column_arrays(columns: Mapping[str, object], schema: Schema | None = None) -> Arrays:
    return {path: to_array(value, path, _stored_dtype(schema, path)) for path, value in flatten(columns)}


def row_arrays(rows: Sequence[Mapping[str, object]], schema: Schema | None = None) -> Arrays:
    flat = [dict(flatten(row)) for row in rows]
    for other in flat[1:]:
        check_paths(other, flat[0])
    return {path: stack([row[path] for row in flat], path, _stored_dtype(schema, path)) for path in flat[0]}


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


def require_fields(arrays: Arrays, names: Iterable[str], needed_by: str) -> None:
    present = dict.fromkeys(str(path[0]) for path in arrays)
    missing = [repr(name) for name in names if name not in present]
    if missing:
        raise ValueError(
            f"{needed_by} needs {' and '.join(missing)}, which these rows lack. They have {', '.join(present)}"
        )


def number_column(arrays: Arrays, name: str, dtype: type[np.generic]) -> np.ndarray:
    """A field of one number a row, not to be changed; zeros if the rows lack it."""
    if (name,) in arrays and arrays[name,][0].ndim == 1:
        column, stored_dtype = arrays[name,]
        return (widen_bfloat16(column) if stored_dtype == "bfloat16" else column).astype(dtype, copy=False)
    for path, (array, _) in arrays.items():
        if path[0] == name:
            raise ValueError(f"field {name!r} must be one number a row, but {label(path)!r} has shape {array.shape}")
    any_column, _ = next(iter(arrays.values()))
    return np.zeros(len(any_column), dtype)


def take_rows(arrays: Arrays, name: str, positions: np.ndarray) -> Arrays:
    """One field of some of the rows."""
    return {path: (array[positions], dtype) for path, (array, dtype) in arrays.items() if path[0] == name}


def _stored_dtype(schema: Schema | None, path: FieldPath) -> str | None:
    # Known early, so that a Python float reaches a float64 field without passing through float32.
    if schema is None or path not in schema.positions:
        return None
    return schema.leaves[schema.positions[path]].dtype
