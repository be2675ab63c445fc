"""The columns of a pandas DataFrame as fields: the inverse of `to_pandas`."""

import sys
from typing import TYPE_CHECKING, TypeGuard

import numpy as np
import torch

from fastrl_lite.data.merged import GAMMA_MARK, NEXT_STEP_N, discounts_fit, mark_gamma, stored_gamma
from fastrl_lite.data.schema import Schema
from fastrl_lite.data.tree import FieldPath, Tree, label, unflatten

if TYPE_CHECKING:
    import pandas as pd


def is_dataframe(value: object) -> "TypeGuard[pd.DataFrame]":
    pandas = sys.modules.get("pandas")  # slow to import, and nobody has a DataFrame without it
    return pandas is not None and isinstance(value, pandas.DataFrame)


def dataframe_columns(frame: "pd.DataFrame", schema: Schema | None) -> dict[str, Tree]:
    """The index is left out. A name such as `state.pixels` is a nested field, unless `schema` has it as a plain one."""
    names = list(frame.columns)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"a DataFrame's columns must be named by strings, not {name!r}")
        if names.count(name) > 1:
            raise ValueError(f"this DataFrame has several columns named {name!r}: rename them")
    paths = _guess_paths(names)
    if schema is not None:
        paths |= {leaf.name: leaf.path for leaf in schema.leaves}
    columns = unflatten((paths[name], _values(frame[name])) for name in names)
    if (gamma := dataframe_gamma(frame)) is not None:
        columns[NEXT_STEP_N] = mark_gamma(torch.tensor(np.array(columns[NEXT_STEP_N])), gamma)
    return columns


def dataframe_gamma(frame: "pd.DataFrame") -> float | None:
    """The gamma that `to_pandas` recorded for merged rows, unless an edit has given them the discounts of another."""
    gamma = stored_gamma(frame.attrs.get(GAMMA_MARK)) if NEXT_STEP_N in frame else None
    return gamma if gamma is not None and discounts_fit(frame, gamma) else None


def _values(column: "pd.Series") -> object:
    values = column.to_numpy()
    return values.tolist() if values.dtype == object else values  # a cell may be an array


def _guess_paths(names: list[str]) -> dict[str, FieldPath]:
    """Dots nest, and keys that count from 0 make a tuple. A name that would nest inside another column stays whole."""
    split = {name: tuple(name.split(".")) for name in names}
    for name, keys in split.items():
        if "" in keys or any(label(keys[:depth]) in split for depth in range(1, len(keys))):
            split[name] = (name,)
    children: dict[tuple[str, ...], set[str]] = {}
    for keys in split.values():
        for depth in range(1, len(keys)):
            children.setdefault(keys[:depth], set()).add(keys[depth])
    tuples = {parent for parent, keys in children.items() if keys == set(map(str, range(len(keys))))}
    return {
        name: tuple(int(key) if keys[:depth] in tuples else key for depth, key in enumerate(keys))
        for name, keys in split.items()
    }
