"""Merging a window into one row, for single steps and for batches. The two forms must agree to the bit."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.data.kernels import address, copy_bytes, kernel
from fastrl_lite.data.packing import repack
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.tree import tree_map
from fastrl_lite.pipes.windows import WindowBatch

_FOLDED = ("reward", "discount")


def merge(window: Any, gamma: float) -> SimpleStep | StepBatch:
    return _merge_batch(window, gamma) if isinstance(window, WindowBatch) else _merge_steps(window, gamma)


def own_copy(values: dict[str, Any], schema: Schema | None) -> SimpleStep:
    """A step whose reader cannot change the steps that its values came from."""
    if schema is None:
        values = tree_map(lambda value: value.clone() if isinstance(value, torch.Tensor) else value, values)
    return SimpleStep._wrap(values, schema)


@functools.lru_cache(maxsize=64)
def _from_last(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in _FOLDED:
        if name not in names:
            raise ValueError(f"merging steps needs the field {name!r}, which these rows lack")
    return tuple(n for n in names if n.startswith("next_") or n in ("terminated", "truncated", "total_reward"))


def _merge_steps(window: Sequence[SimpleStep], gamma: float) -> SimpleStep:
    first, last = window[0], window[-1]
    merged, from_last = dict(first._values), last._values
    for name in _from_last(tuple(merged)):
        merged[name] = from_last[name]
    reward, discount = merged["reward"], merged["discount"]
    schema = first._schema if type(reward) is type(discount) is np.float32 else None
    number = float if schema else _number
    reward, discount = number(reward), number(discount)
    for step in window[1:]:
        if step._schema is not schema:
            schema, number = None, _number
        discount *= gamma
        reward += discount * number(step._values["reward"])
        discount *= number(step._values["discount"])
    merged["reward"], merged["discount"] = np.float32(reward), np.float32(discount)
    return own_copy(merged, schema)


def _number(value: Any) -> float:
    if getattr(value, "ndim", 0) or isinstance(value, dict | tuple):
        raise ValueError("merging steps needs 'reward' and 'discount' to be one number a row")
    return float(np.float32(value.item() if isinstance(value, torch.Tensor) else value))


def _merge_batch(windows: WindowBatch, gamma: float) -> StepBatch:
    schema, spans, offsets = _layout(windows._packed[0])
    rows = repack(windows._packed, schema)
    merged = np.empty((len(windows), schema.row_bytes), np.uint8)
    _fold(rows, windows._following, windows._firsts, windows._lengths, spans, *offsets, gamma, merged)
    return StepBatch._wrap((schema, merged))


@functools.lru_cache(maxsize=64)
def _layout(given: Schema) -> tuple[Schema, np.ndarray, list[int]]:
    """The merged schema; its spans of bytes as (start, size, from the last step); and the offsets of `_FOLDED`."""
    from_last = _from_last(tuple(given.fields))
    if any(leaf.shape or len(leaf.path) > 1 for leaf in given.leaves if leaf.path[0] in _FOLDED):
        raise ValueError("merging steps needs 'reward' and 'discount' to be one number a row")
    schema = Schema.of(Leaf(leaf.path, "float32") if leaf.path[0] in _FOLDED else leaf for leaf in given.leaves)
    spans: list[list[int]] = []
    for offset, leaf in sorted(zip(schema.offsets, schema.leaves), key=lambda pair: (pair[0], pair[1].nbytes)):
        if spans and (leaf.path[0] in _FOLDED or spans[-1][2] == (leaf.path[0] in from_last)):
            spans[-1][1] += leaf.nbytes
        else:
            spans.append([offset, leaf.nbytes, leaf.path[0] in from_last])
    spans[-1][1] = schema.row_bytes - spans[-1][0]
    return schema, np.array(spans, np.int64), [schema.offsets[schema.positions[name,]] for name in _FOLDED]


@kernel
def _fold(
    rows: np.ndarray,
    following: np.ndarray,
    firsts: np.ndarray,
    lengths: np.ndarray,
    spans: np.ndarray,
    reward_offset: int,
    discount_offset: int,
    gamma: float,
    merged: np.ndarray,
) -> None:
    floats, merged_floats = rows.view(np.float32), merged.view(np.float32)
    source, target, width = address(rows), address(merged), rows.shape[1]
    at_reward, at_discount = reward_offset // 4, discount_offset // 4
    for window in range(len(firsts)):
        first = last = firsts[window]
        reward, discount = np.float64(floats[first, at_reward]), np.float64(floats[first, at_discount])
        for _ in range(lengths[window] - 1):
            last = following[last]
            discount *= gamma
            reward += discount * floats[last, at_reward]
            discount *= floats[last, at_discount]
        for span in range(len(spans)):
            start, row = spans[span, 0], last if spans[span, 2] else first
            copy_bytes(target + window * width + start, source + row * width + start, spans[span, 1])
        merged_floats[window, at_reward], merged_floats[window, at_discount] = reward, discount
