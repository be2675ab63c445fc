"""Folding windows of packed rows into one row each, as they are collected or as they are sampled."""

import functools

import numpy as np

from fastrl_lite.data.kernels import kernel
from fastrl_lite.data.raw_memory import copy_span
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.episodes.foreign import FOLDED, can_merge, missing_fields_error
from fastrl_lite.episodes.rules import fold
from fastrl_lite.episodes.window_batch import WindowBatch, pick_cells

_FROM_LAST = ("terminated", "truncated", "total_reward")  # and every next_*
_FLOAT_BYTES = 4


class Layout:
    """Where the bytes of a merged record come from: the window's first step, but for the spans `from_last`."""

    def __init__(self, given: Schema) -> None:
        if not all(name in given.fields for name in FOLDED):
            raise missing_fields_error(given)
        self.can_merge = can_merge(given)  # or else only windows of one step come out right
        leaves = (Leaf(leaf.path, "float32", leaf.shape) if leaf.path[0] in FOLDED else leaf for leaf in given.leaves)
        self.schema = schema = Schema.of(leaves, given.gamma)
        self.read_folded = schema.reader(*FOLDED)
        self.reward_offset, self.discount_offset = (schema.offsets[schema.positions[name,]] for name in FOLDED)
        spans: list[list[int]] = []  # start, size, and whether they come from the last step
        self.cells_from_last = np.zeros(schema.cell_count, bool)
        for offset, leaf in sorted(zip(schema.offsets, schema.leaves), key=lambda pair: (pair[0], pair[1].nbytes)):
            is_from_last = leaf.path[0] in _FROM_LAST or leaf.name.startswith("next_")
            if leaf.varies:
                self.cells_from_last[schema.cell_span(schema.positions[leaf.path])] = is_from_last
            # A folded field is overwritten anyway, so it may join either kind of span.
            if spans and (leaf.path[0] in FOLDED or spans[-1][2] == is_from_last):
                spans[-1][1] += leaf.nbytes
            else:
                spans.append([offset, leaf.nbytes, is_from_last])
        spans[-1][1] = schema.row_bytes - spans[-1][0]
        self.spans = np.array(spans, np.int64)
        self.from_last = [slice(start, start + size) for start, size, is_from_last in spans if is_from_last]


layout_of = functools.lru_cache(maxsize=64)(Layout)


def fold_windows(windows: WindowBatch, gamma: float) -> Rows:
    layout = layout_of(windows.parts[0].schema)
    if not layout.can_merge and (windows.lengths > 1).any():
        raise missing_fields_error(layout.schema)
    held, new = (part.repack(layout.schema).records for part in windows.parts)
    merged = np.empty((len(windows), layout.schema.row_bytes), np.uint8)
    as_floats = held.view(np.float32), new.view(np.float32), merged.view(np.float32)
    columns = layout.reward_offset // _FLOAT_BYTES, layout.discount_offset // _FLOAT_BYTES
    _merge_windows(*as_floats, windows.following, windows.firsts, windows.lengths, layout.spans, *columns, gamma)
    return Rows(layout.schema, merged, _merge_cells(windows, layout) if layout.schema.cell_count else None)


def _merge_cells(windows: WindowBatch, layout: Layout) -> np.ndarray:
    lasts = windows.members()[windows.lengths.cumsum() - 1]
    of_first, of_last = (pick_cells(windows.parts, picks) for picks in (windows.firsts, lasts))
    assert of_first is not None and of_last is not None
    return np.where(layout.cells_from_last, of_last, of_first)


@kernel
def _merge_windows(
    held: np.ndarray,
    new: np.ndarray,
    merged: np.ndarray,
    following: np.ndarray,
    firsts: np.ndarray,
    lengths: np.ndarray,
    spans: np.ndarray,
    reward_column: int,
    discount_column: int,
    gamma: float,
) -> None:
    """The records are seen as float32 here, so that the two folded fields are columns. `spans` is in bytes."""
    carried, row_bytes = len(held), merged.shape[1] * merged.itemsize
    for window in range(len(firsts)):
        first = last = firsts[window]
        reward = discount = 0.0
        for position in range(lengths[window]):
            if position:
                last = following[last]
            if last < carried:
                own_reward, own_discount = held[last, reward_column], held[last, discount_column]
            else:
                own_reward, own_discount = new[last - carried, reward_column], new[last - carried, discount_column]
            if position:
                reward, discount = fold(reward, discount, own_reward, own_discount, gamma)
            else:
                reward, discount = own_reward, own_discount
        for span in range(len(spans)):
            start, size = spans[span, 0], spans[span, 1]
            row = last if spans[span, 2] else first
            if row < carried:
                copy_span(merged, window * row_bytes + start, held, row * row_bytes + start, size)
            else:
                copy_span(merged, window * row_bytes + start, new, (row - carried) * row_bytes + start, size)
        merged[window, reward_column] = reward
        merged[window, discount_column] = discount
