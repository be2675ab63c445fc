"""Packing rows for a store, and reading the few fields that stores use, such as `model_version`."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fastrl_lite._arguments import check_int
from fastrl_lite.data.convert import RowsLike, to_rows
from fastrl_lite.data.merged import NEXT_STEP_N
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.data.step import SimpleStep
from fastrl_lite.data.tree import flatten, unflatten
from fastrl_lite.data.values import cast, first_element, to_array

INT64_MIN = -(2**63)
INT64_MAX = 2**63 - 1


def pack(rows: RowsLike, find_schema: Callable[[], Schema | None]) -> Rows | None:
    """As `to_rows`. Python's floats have no dtype of their own, so they take that of the store's latest rows."""
    find_schema = functools.cache(find_schema)

    def with_stored_floats(row: Any) -> Any:
        if not _is_untyped_mapping(row):
            return row
        leaves = dict(flatten(row))
        for path, value in leaves.items():
            if type(first_element(value, path)) is float and (schema := find_schema()) and path in schema.positions:
                dtype = schema.leaves[schema.positions[path]].dtype
                if dtype in ("float32", "float64"):
                    leaves[path] = to_array(value, path, dtype)[0]
        return unflatten(leaves.items())

    if isinstance(rows, list | tuple | Iterator):
        return to_rows(list(map(with_stored_floats, rows)))
    return to_rows(with_stored_floats(rows))


def has_python_floats(rows: RowsLike) -> bool:
    """Whether `pack` needs the store's schema for these rows. An iterator must have been made a list."""
    mappings = filter(_is_untyped_mapping, rows if isinstance(rows, list | tuple) else [rows])
    return any(type(first_element(value, path)) is float for row in mappings for path, value in flatten(row))


def _is_untyped_mapping(row: Any) -> bool:
    return isinstance(row, Mapping) and not isinstance(row, SimpleStep)


def real_numbers(rows: Rows, name: str) -> np.ndarray | None:
    """A top-level field, shaped [rows, numbers in a row]. None if it is missing, nested, empty or not such."""
    position = rows.schema.positions.get((name,))
    if position is None:
        return None
    leaf = rows.schema.leaves[position]
    if leaf.varies or "complex" in leaf.dtype or 0 in leaf.shape:
        return None
    array = rows.schema.view(rows.records, position).reshape(len(rows.records), math.prod(leaf.shape))
    if leaf.dtype == "bfloat16":
        return cast(array, leaf.dtype, "float32", leaf.path)
    return array


def lowest_version(rows: Rows) -> float:
    """The lowest `model_version` of these rows, or 0 without one."""
    versions = real_numbers(rows, "model_version")
    if versions is None or not len(versions):
        return 0
    lowest = versions.min().item()
    return lowest if math.isfinite(lowest) else 0


def fit_next_step_n(rows: Rows, stored: Schema | None) -> Rows:
    """If the rows have the fields of those before them but for `next_step_n`, add it or leave it out to match."""
    own = rows.schema
    if stored is None or (NEXT_STEP_N in own.fields) == (NEXT_STEP_N in stored.fields) or "step_n" not in own.fields:
        return rows
    if own.positions.keys() ^ stored.positions.keys() != {(NEXT_STEP_N,)}:
        return rows
    leaves = {leaf.path: leaf for leaf in own.leaves}  # they keep their own dtypes and shapes
    return rows.repack(Schema.of(leaves.get(leaf.path, leaf) for leaf in stored.leaves))


def gammas_differ(one: float | None, other: float | None) -> bool:
    """Whether rows with these gammas cannot share a batch. Single steps have none, and go with any."""
    return one is not None and other is not None and one != other


def check_min_version(min_model_version: object) -> int:
    return check_int("min_model_version", min_model_version, least=INT64_MIN)
