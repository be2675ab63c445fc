"""Rows and tasks as the values of SQL columns. `data` is the truth; the others are copies for people to query."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from fastrl_lite.data import codec
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.tree import MAX_DEPTH
from fastrl_lite.stores.fields import real_numbers

_COPIED_FIELDS: dict[str, type] = {
    "episode_id": int,
    "env_id": int,
    "step_n": int,
    "model_version": int,
    "reward": float,
    "terminated": bool,
    "truncated": bool,
}
EXPERIENCE_COLUMNS: dict[str, type] = {**_COPIED_FIELDS, "data": bytes}
TASK_COLUMNS: dict[str, type] = {"model_version": int, "data": str}


class Part(NamedTuple):
    """One or more rows that share a layout, ready to insert. A column that is left out is NULL."""

    rows: Rows | None  # None for tasks
    columns: Mapping[str, Sequence[object]]


def experience_part(rows: Rows) -> Part:
    columns: dict[str, Sequence[object]] = {}
    for name, kind in _COPIED_FIELDS.items():
        numbers = _one_number_a_row(rows, name)
        if numbers is not None:
            columns[name] = _to_cells(numbers, kind)
    columns["data"] = codec.seal(rows)
    return Part(rows, columns)


def _one_number_a_row(rows: Rows, name: str) -> np.ndarray | None:
    numbers = real_numbers(rows, name)
    if numbers is None:
        return None
    if numbers.shape[1] == 1:
        return numbers[:, 0]
    if name == "model_version":  # a window of steps is as old as its oldest
        return numbers.min(axis=1)
    return None


def _to_cells(numbers: np.ndarray, kind: type) -> list[object]:
    """Numbers as Python values of a kind, with None for NaN and for what a 64-bit integer cannot hold."""
    with np.errstate(all="ignore"):
        cells: list[object] = numbers.astype(kind).tolist()
        is_null = np.isnan(numbers)
        if kind is int and numbers.dtype.kind == "u":
            is_null |= numbers >= np.uint64(2**63)
        elif kind is int and numbers.dtype.kind == "f":
            is_null |= np.abs(numbers) >= np.float64(2**63)
    for index in np.flatnonzero(is_null):
        cells[index] = None
    return cells


def task_part(tasks: Iterable[object]) -> Part:
    versions: list[int | None] = []
    texts: list[str] = []
    for task in tasks:
        if not isinstance(task, Mapping):
            raise TypeError(f"a task must be a mapping, such as {{'id': 'CartPole-v1'}}, not a {type(task).__name__}")
        plain = _plain_mapping(task, "task", depth=0)
        text = json.dumps(plain)
        if len(text) > codec.MAX_HEADER_BYTES:
            raise ValueError(f"a task as JSON is past the limit of {codec.MAX_HEADER_BYTES:,} bytes")
        versions.append(_as_version(plain.get("model_version")))
        texts.append(text)
    return Part(None, {"model_version": versions, "data": texts})


def _as_version(value: object) -> int | None:
    if isinstance(value, int | float) and abs(value) < 2**63:
        return int(value)
    return None


def _plain_mapping(mapping: Mapping[str, object], where: str, depth: int) -> dict[str, object]:
    if not all(isinstance(key, str) for key in mapping):
        raise TypeError(f"the keys of {where} must be strings, which is all that JSON has")
    return {key: _plain(child, f"{where}[{key!r}]", depth + 1) for key, child in mapping.items()}


def _plain(value: object, where: str, depth: int) -> object:
    """A value as JSON can hold it. `where` names it in errors."""
    if depth > MAX_DEPTH:
        raise ValueError(f"{where} is nested more than {MAX_DEPTH} deep")
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        value = value.tolist()
    if isinstance(value, Mapping):
        return _plain_mapping(value, where, depth)
    if isinstance(value, list | tuple):
        return [_plain(child, f"{where}[{index}]", depth + 1) for index, child in enumerate(value)]
    if not isinstance(value, str | int | float | None):
        raise TypeError(f"{where} is a {type(value).__name__}, which JSON cannot hold")
    return value
