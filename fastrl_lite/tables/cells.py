"""Columns of Python values, as JSON, DataFrames and lists hold them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from fastrl_lite.data.tree import MAX_DEPTH
from fastrl_lite.tables.base import Unreadable, Values, with_gaps


def flatten_names(tree: Mapping[str, object], prefix: str = "", depth: int = 1) -> Iterator[tuple[str, object]]:
    """Each value of nested dicts and tuples, named as in `state.pixels`. An empty one holds none."""
    for key, value in tree.items():
        name = f"{prefix}{key}"
        if isinstance(value, tuple):
            value = {str(position): part for position, part in enumerate(value)}
        if not isinstance(value, Mapping):
            yield name, value
        elif depth < MAX_DEPTH:
            yield from flatten_names(value, f"{name}.", depth + 1)
        else:
            raise ValueError(f"column {name.partition('.')[0]!r} is nested more than {MAX_DEPTH} deep")


def split_dicts(name: str, cells: Sequence[object]) -> dict[str, Sequence[object]]:
    """The column, or if its cells are dicts a column for each key."""
    if not isinstance(next((cell for cell in cells if cell is not None), None), Mapping):
        return {name: cells}
    rows = [dict(flatten_names({name: {} if cell is None else cell})) for cell in cells]
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: [row.get(key) for row in rows] for key in keys}


def objects_of(cells: Sequence[object]) -> np.ndarray:
    return np.fromiter(cells, object, len(cells))


def array_of(cells: Sequence[object]) -> Values:
    """Numbers of one shape make an array of numbers. Lists of them that differ in length make an array of arrays."""
    kinds = set(map(type, cells))
    if type(None) in kinds:
        is_missing = np.array([cell is None for cell in cells])
        return with_gaps(is_missing, array_of([cell for cell in cells if cell is not None]))
    if any(issubclass(kind, str | bytes) for kind in kinds):  # NumPy would make text of the numbers too
        return objects_of(cells)
    if any(issubclass(kind, np.ndarray) for kind in kinds):
        cells = [_unboxed(cell) for cell in cells]
    try:
        array = np.array(cells)
    except ValueError:
        with suppress(ValueError):
            arrays = [np.array(cell) for cell in cells]
            if all(array.ndim and array.dtype.kind in "biufc" for array in arrays):
                return objects_of(arrays)
        return Unreadable("differs in shape from row to row, or is nested too deep", _first_misshapen(cells))
    if array.dtype.kind == "f" and array.size and array.max() >= 2.0**63:  # which NumPy makes of int64 with uint64
        numbers = np.array(cells, object)
        if all(isinstance(number, int) for number in numbers.flat):
            return numbers.astype(np.uint64) if array.min() >= 0 else objects_of(cells)
    return array if array.dtype.kind in "biufc" else objects_of(cells)


def _unboxed(cell: object) -> object:
    """pandas reads a cell of several axes from Parquet as an array of arrays."""
    if isinstance(cell, np.ndarray) and cell.dtype == object and cell.ndim:
        return [_unboxed(part) for part in cell]
    return cell


def _first_misshapen(cells: Sequence[object]) -> int:
    shapes = set()
    for row, cell in enumerate(cells):
        try:
            shapes.add(np.array(cell).shape)
        except ValueError:
            return row
        if len(shapes) > 1:
            return row
    return 0
