"""Merging a window into one row, for single steps and for batches. The two forms must agree to the bit."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.data.kernels import address, copy_bytes, kernel, load_float
from fastrl_lite.data.packing import repack
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.pipes.windows import WindowBatch, row_addresses

_FOLDED = ("reward", "discount")
_FROM_LAST = ("terminated", "truncated", "total_reward")  # and every next_*
_FLOAT = struct.Struct("f")


def merge(window: Any, gamma: float) -> SimpleStep | StepBatch:
    return _merge_batch(window, gamma) if type(window) is WindowBatch else _merge_steps(window, gamma)


class _Layout:
    """Where the bytes of a merged record come from."""

    def __init__(self, given: Schema) -> None:
        for name in _FOLDED:
            if name not in given.fields:
                raise ValueError(f"merging steps needs the field {name!r}, which these rows lack")
        leaves = (Leaf(leaf.path, "float32", leaf.shape) if leaf.path[0] in _FOLDED else leaf for leaf in given.leaves)
        self.schema = schema = Schema.of(leaves)
        self.read_folded = schema.reader(*_FOLDED)
        self.offsets = [schema.offsets[schema.positions[name,]] for name in _FOLDED]
        spans: list[list[int]] = []  # start, size, and whether they come from the last step
        for offset, leaf in sorted(zip(schema.offsets, schema.leaves), key=lambda pair: (pair[0], pair[1].nbytes)):
            from_last = leaf.path[0] in _FROM_LAST or leaf.name.startswith("next_")
            if spans and (leaf.path[0] in _FOLDED or spans[-1][2] == from_last):
                spans[-1][1] += leaf.nbytes
            else:
                spans.append([offset, leaf.nbytes, from_last])
        spans[-1][1] = schema.row_bytes - spans[-1][0]
        self.spans = np.array(spans, np.int64)
        self.from_last = [slice(start, start + size) for start, size, from_last in spans if from_last]


_layout = functools.lru_cache(maxsize=64)(lambda schema: _Layout(schema))


def _merge_steps(window: Sequence[SimpleStep], gamma: float) -> SimpleStep:
    first = window[0]
    layout = _layout(first._pack()[0] if first._fields else first._schema)
    schema, read_folded = layout.schema, layout.read_folded
    records = [s._record if s._schema is schema and not s._fields else s._pack(schema)[1].tobytes() for s in window]
    merged, last, folded = bytearray(records[0]), records[-1], map(read_folded, records)
    reward, discount = next(folded)
    for step_reward, step_discount in folded:
        discount *= gamma
        reward += discount * step_reward
        discount *= step_discount
    for span in layout.from_last:
        merged[span] = last[span]
    _FLOAT.pack_into(merged, layout.offsets[0], reward)
    _FLOAT.pack_into(merged, layout.offsets[1], discount)
    return SimpleStep._wrap(schema, merged)


def _merge_batch(windows: WindowBatch, gamma: float) -> StepBatch:
    layout = _layout(windows._parts[0][0])
    held, new = (repack(part, layout.schema) for part in windows._parts)
    merged = np.empty((len(windows), layout.schema.row_bytes), np.uint8)
    links = windows._following, windows._firsts, windows._lengths
    _fold(held, new, *links, layout.spans, *layout.offsets, gamma, merged)
    return StepBatch._wrap((layout.schema, merged))


@kernel
def _fold(
    held: np.ndarray,
    new: np.ndarray,
    following: np.ndarray,
    firsts: np.ndarray,
    lengths: np.ndarray,
    spans: np.ndarray,
    reward_offset: int,
    discount_offset: int,
    gamma: float,
    merged: np.ndarray,
) -> None:
    places, floats, target, width = row_addresses(held, new), merged.view(np.float32), address(merged), new.shape[1]
    for window in range(len(firsts)):
        row = firsts[window]
        first = last = places[row]
        reward, discount = (
            np.float64(load_float(first + reward_offset)),
            np.float64(load_float(first + discount_offset)),
        )
        for _ in range(lengths[window] - 1):
            row = following[row]
            last = places[row]
            discount *= gamma
            reward += discount * load_float(last + reward_offset)
            discount *= load_float(last + discount_offset)
        for span in range(len(spans)):
            start, source = spans[span, 0], last if spans[span, 2] else first
            copy_bytes(target + window * width + start, source + start, spans[span, 1])
        floats[window, reward_offset // 4], floats[window, discount_offset // 4] = reward, discount
