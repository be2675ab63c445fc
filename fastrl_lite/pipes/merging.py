"""Merging a window into one row. Single steps and batches share `Layout` and `episodes.fold`, and agree to the bit."""

import functools
import struct
from collections.abc import Sequence

import numpy as np

from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.data.episodes import fold
from fastrl_lite.data.kernels import kernel
from fastrl_lite.data.raw_memory import copy_span
from fastrl_lite.data.rows import Record, Rows
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.step import PackedStep
from fastrl_lite.data.window_batch import WindowBatch
from fastrl_lite.pipes.foreign import FOLDED, can_merge, missing_fields_error
from fastrl_lite.pipes.overlap import OverlapAlarm, OverlapCheck

_FROM_LAST = ("terminated", "truncated", "total_reward")  # and every next_*
_FLOAT = struct.Struct("f")
# Looked up once, since they run at every step. A method of a step is slow to find, because of its `__getattr__`.
_write_float, _to_record, _from_record = _FLOAT.pack_into, SimpleStep.to_record, SimpleStep.from_record


def merge(
    window: Sequence[SimpleStep] | WindowBatch, gamma: float, alarm: OverlapAlarm | None
) -> SimpleStep | StepBatch:
    """`alarm` is for rows of unknown origin, which are checked for having been merged before."""
    if isinstance(window, WindowBatch):
        return _merge_batch(window, gamma, alarm)
    return merge_steps(window, gamma, alarm)


class Layout:
    """Where the bytes of a merged record come from: the window's first step, but for the spans `from_last`."""

    def __init__(self, given: Schema) -> None:
        if not all(name in given.fields for name in FOLDED):
            raise missing_fields_error(given)
        self.can_merge = can_merge(given)  # or else only windows of one step come out right
        leaves = (Leaf(leaf.path, "float32", leaf.shape) if leaf.path[0] in FOLDED else leaf for leaf in given.leaves)
        self.schema = schema = Schema.of(leaves)
        self.read_folded = schema.reader(*FOLDED)
        self.reward_offset, self.discount_offset = (schema.offsets[schema.positions[name,]] for name in FOLDED)
        spans: list[list[int]] = []  # start, size, and whether they come from the last step
        for offset, leaf in sorted(zip(schema.offsets, schema.leaves), key=lambda pair: (pair[0], pair[1].nbytes)):
            is_from_last = leaf.path[0] in _FROM_LAST or leaf.name.startswith("next_")
            # A folded field is overwritten anyway, so it may join either kind of span.
            if spans and (leaf.path[0] in FOLDED or spans[-1][2] == is_from_last):
                spans[-1][1] += leaf.nbytes
            else:
                spans.append([offset, leaf.nbytes, is_from_last])
        spans[-1][1] = schema.row_bytes - spans[-1][0]
        self.spans = np.array(spans, np.int64)
        self.from_last = [slice(start, start + size) for start, size, is_from_last in spans if is_from_last]

    @functools.cached_property
    def overlap(self) -> OverlapCheck:
        return OverlapCheck(self.schema)


_layout_of = functools.lru_cache(maxsize=64)(Layout)


def check_overlap(rows: Rows, following: np.ndarray, alarm: OverlapAlarm) -> None:
    """For linked rows that are not about to be merged."""
    layout = _layout_of(rows.schema)
    layout.overlap.check_linked([Rows.empty(layout.schema), rows.repack(layout.schema)], following, alarm)


def merge_steps(window: Sequence[SimpleStep], gamma: float, alarm: OverlapAlarm | None) -> SimpleStep:
    packed = list(map(_to_record, window))
    merged = merge_packed(packed, gamma) if alarm is None else None
    return _from_record(*(merged or _merge_checked(window, packed, gamma, alarm)))


def _merge_checked(
    window: Sequence[SimpleStep], packed: list[PackedStep], gamma: float, alarm: OverlapAlarm | None
) -> PackedStep:
    layout = _layout_of(packed[0][0])
    if not layout.can_merge and len(window) > 1:
        raise missing_fields_error(packed[0][0])
    schema = layout.schema
    records = [record if own is schema else _repacked(step, schema) for step, (own, record) in zip(window, packed)]
    if alarm is not None:
        layout.overlap.check_window(records, alarm)
    merged = merge_packed([(schema, record) for record in records], gamma)
    assert merged is not None
    return merged


def merge_packed(window: Sequence[PackedStep], gamma: float) -> PackedStep | None:
    """None unless the steps can be merged as they are: all of one schema, which is that of the result."""
    schema, first = window[0]
    layout = _layout_of(schema)
    if layout.schema is not schema or not (layout.can_merge or len(window) == 1):
        return None
    read_folded, last = layout.read_folded, first
    reward, discount = read_folded(first)
    for later_schema, last in window[1:]:
        if later_schema is not schema:
            return None
        later_reward, later_discount = read_folded(last)
        reward, discount = fold(reward, discount, later_reward, later_discount, gamma)
    merged = bytearray(first)
    for span in layout.from_last:
        merged[span] = last[span]
    _write_float(merged, layout.reward_offset, reward)
    _write_float(merged, layout.discount_offset, discount)
    return schema, merged


def _repacked(step: SimpleStep, schema: Schema) -> Record:
    return step.to_rows(schema).records.tobytes()


def _merge_batch(windows: WindowBatch, gamma: float, alarm: OverlapAlarm | None) -> StepBatch:
    layout = _layout_of(windows.parts[0].schema)
    if not layout.can_merge and (windows.lengths > 1).any():
        raise missing_fields_error(layout.schema)
    parts = [part.repack(layout.schema) for part in windows.parts]
    if alarm is not None:
        layout.overlap.check_linked(parts, windows.following, alarm)
    held, new = (part.records for part in parts)
    merged = np.empty((len(windows), layout.schema.row_bytes), np.uint8)
    links = windows.following, windows.firsts, windows.lengths
    columns = layout.reward_offset // _FLOAT.size, layout.discount_offset // _FLOAT.size
    as_floats = (records.view(np.float32) for records in (held, new, merged))
    _merge_windows(*as_floats, *links, layout.spans, *columns, gamma)
    return StepBatch.from_rows(Rows(layout.schema, merged))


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
