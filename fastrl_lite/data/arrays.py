"""Rows as one array for each leaf: the form in which values are checked before they are packed."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np

from fastrl_lite.data import cells
from fastrl_lite.data.columns import concatenate, one_row
from fastrl_lite.data.ragged import Ragged, is_marked, mark_ragged, row_of
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.texts import holds_text
from fastrl_lite.data.tree import FieldPath, Tree, flatten, label
from fastrl_lite.data.values import IF_RAGGED, cast, stack, to_array, to_tensor, widen_bfloat16

# path -> (array with a leading row axis, dtype name). For text and ragged leaves it is an array of cells.
Arrays = dict[FieldPath, tuple[np.ndarray, str]]


def column_arrays(columns: Mapping[str, object], schema: Schema | None = None) -> Arrays:
    return {path: column_array(value, path, _stored_dtype(schema, path)) for path, value in flatten(columns)}


def row_arrays(rows: Sequence[Mapping[str, object]], schema: Schema | None = None) -> Arrays:
    flat = [dict(flatten(row)) for row in rows]
    for other in flat[1:]:
        check_paths(other, flat[0])
    return {path: _stack_rows([row[path] for row in flat], path, _stored_dtype(schema, path)) for path in flat[0]}


def check_alike(given: tuple[Leaf, ...], expected: tuple[Leaf, ...]) -> None:
    if given == expected:
        return
    by_path = {leaf.path: leaf for leaf in expected}
    check_paths([leaf.path for leaf in given], by_path)
    for leaf in given:
        if leaf != by_path[leaf.path]:
            raise ValueError(f"field {leaf.name!r} is {leaf} in some rows and {by_path[leaf.path]} in others")


def joint_leaves(parts: Sequence[tuple[Leaf, ...]], is_empty: Callable[[int, Leaf], bool]) -> tuple[Leaf, ...]:
    """The leaves of these parts once they are joined, if they are alike.

    `Ragged([[]])` cannot know its dtype. So a ragged leaf that `is_empty` in a part takes that of the other parts.
    """
    if parts.count(parts[0]) == len(parts):
        return parts[0]
    ragged = [(at, leaf) for at, leaves in enumerate(parts) for leaf in leaves if leaf.is_ragged]
    empty = {(at, leaf) for at, leaf in ragged if is_empty(at, leaf)}
    dtypes: dict[FieldPath, str] = {}
    for _, leaf in sorted(ragged, key=empty.__contains__):
        dtypes.setdefault(leaf.path, leaf.dtype)
    first, *others = (
        tuple(leaf._replace(dtype=dtypes[leaf.path]) if (at, leaf) in empty else leaf for leaf in leaves)
        for at, leaves in enumerate(parts)
    )
    for other in others:
        check_alike(other, first)
    return first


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
    if (name,) in arrays and arrays[name,][0].ndim == 1 and not cells.varies(arrays[name,][1]):
        column, stored_dtype = arrays[name,]
        return (widen_bfloat16(column) if stored_dtype == "bfloat16" else column).astype(dtype, copy=False)
    for path, (array, found) in arrays.items():
        if path[0] == name:
            problem = f"is {found}" if cells.varies(found) else f"has shape {array.shape}"
            raise ValueError(f"field {name!r} must be one number a row, but {label(path)!r} {problem}")
    any_column, _ = next(iter(arrays.values()))
    return np.zeros(len(any_column), dtype)


def fit_leaf(array: np.ndarray, dtype: str, leaf: Leaf) -> np.ndarray:
    """A column in the dtype of `leaf`. An error says why it does not fit."""
    if leaf.varies or cells.varies(dtype):
        array = array if dtype == leaf.dtype else _fit_cells(array, dtype, leaf)
    elif array.shape[1:] == leaf.shape and dtype != leaf.dtype:
        array = cast(array, dtype, leaf.dtype, leaf.path)
    if array.shape[1:] != leaf.shape:
        shape = array.shape[1:]
        could_be_ragged = not leaf.varies and len(shape) == len(leaf.shape) and shape[1:] == leaf.shape[1:]
        hint = f". {IF_RAGGED}" if could_be_ragged else ""
        raise ValueError(f"field {leaf.name!r} has shape {shape} in a row, but earlier rows have {leaf.shape}{hint}")
    return array


def _fit_cells(array: np.ndarray, dtype: str, leaf: Leaf) -> np.ndarray:
    """Dense rows are ragged rows that happen to be as long, and empty arrays have no dtype worth keeping."""
    if not leaf.varies or cells.TEXT in (dtype, leaf.dtype):
        raise ValueError(f"{row_of(leaf.path, 0)} is {Leaf(leaf.path, dtype, array.shape[1:])}, where {leaf} is needed")
    if not cells.varies(dtype):
        return cells.array_cells(list(to_tensor(array.copy(), dtype)), leaf.path, leaf.dtype)[0]
    filled = np.argwhere(array != b"")
    if len(filled):
        raise ValueError(f"{row_of(leaf.path, filled[0, 0])} is {dtype}, where {leaf.dtype} is needed")
    return array


def column_array(value: Tree, path: FieldPath, dtype: str | None) -> tuple[np.ndarray, str]:
    if isinstance(value, Ragged):
        return cells.ragged_cells(value, path)
    if dtype == cells.TEXT or (dtype is None and holds_text(value)):
        return cells.text_cells(value, path), cells.TEXT
    if dtype is None or not cells.varies(dtype):
        return to_array(value, path, dtype)
    if isinstance(value, list) or np.ndim(value):
        return cells.array_cells(value, path, dtype)
    return to_array(value, path)  # a scalar, which the caller refuses as a column


def _stack_rows(values: list[Tree], path: FieldPath, dtype: str | None) -> tuple[np.ndarray, str]:
    """A row says that its array is ragged by giving it as a `Ragged` of one row, or by having come from a step."""
    if dtype == cells.TEXT or (dtype is None and holds_text(values[0])):
        return cells.text_cells(values, path), cells.TEXT
    if all(isinstance(value, Ragged) and value.lengths.shape != (1,) for value in values):  # steps of sequences
        return column_array(concatenate(list(map(one_row, values))), path, dtype)
    if cells.varies(dtype) if dtype else any(isinstance(value, Ragged) or is_marked(value) for value in values):
        return cells.array_cells(list(map(only_row, values)), path, dtype)
    return stack(list(map(only_row, values)), path, dtype)


def only_row(value: object) -> object:
    """The array of a `Ragged` that has one row. Anything else is left as it is."""
    return mark_ragged(value[0]) if isinstance(value, Ragged) and value.lengths.shape == (1,) else value


def _stored_dtype(schema: Schema | None, path: FieldPath) -> str | None:
    # Known early, so that a Python float reaches a float64 field without passing through float32.
    if schema is None or path not in schema.positions:
        return None
    return schema.leaves[schema.positions[path]].dtype
