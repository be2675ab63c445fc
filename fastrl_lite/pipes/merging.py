"""Merging a window into one row. Single steps and batches share `Layout` and `episodes.fold`, and agree to the bit."""

import contextlib
import functools
import struct
from collections.abc import Sequence

import numpy as np

from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.data.rows import Record, Rows, record_cells
from fastrl_lite.data.schema import Schema
from fastrl_lite.data.step import PackedStep
from fastrl_lite.episodes.folding import fold_windows, layout_of
from fastrl_lite.episodes.foreign import missing_fields_error
from fastrl_lite.episodes.rules import fold
from fastrl_lite.episodes.window_batch import WindowBatch
from fastrl_lite.pipes.overlap import OverlapAlarm, OverlapCheck

_FLOAT = struct.Struct("f")
# Looked up once, since they run at every step. A method of a step is slow to find, because of its `__getattr__`.
_write_float, _to_record, _from_record = _FLOAT.pack_into, SimpleStep.to_record, SimpleStep.from_record
_overlap_check = functools.lru_cache(maxsize=64)(OverlapCheck)


def merge(
    window: Sequence[SimpleStep] | WindowBatch, gamma: float, alarm: OverlapAlarm | None
) -> SimpleStep | StepBatch:
    """`alarm` is for rows of unknown origin, which are checked for having been merged before."""
    if isinstance(window, WindowBatch):
        return _merge_batch(window, gamma, alarm)
    return merge_steps(window, gamma, alarm)


def check_overlap(rows: Rows, following: np.ndarray, alarm: OverlapAlarm) -> None:
    """For linked rows that are not about to be merged."""
    layout = layout_of(rows.schema)
    _overlap_check(layout.schema).check_linked(
        [Rows.empty(layout.schema), rows.repack(layout.schema)], following, alarm
    )


def merge_steps(window: Sequence[SimpleStep], gamma: float, alarm: OverlapAlarm | None) -> SimpleStep:
    packed = list(map(_to_record, window))
    merged = merge_packed(packed, gamma) if alarm is None else None
    return _from_record(*(merged or _merge_checked(window, packed, gamma, alarm)))


def _merge_checked(
    window: Sequence[SimpleStep], packed: list[PackedStep], gamma: float, alarm: OverlapAlarm | None
) -> PackedStep:
    given = packed[0][0]
    layout = layout_of(_window_schema(packed) if given.cell_count else given)
    if not layout.can_merge and len(window) > 1:
        raise missing_fields_error(given)
    schema = layout.schema
    records = [record if own is schema else _repacked(step, schema) for step, (own, record) in zip(window, packed)]
    if alarm is not None:
        _overlap_check(layout.schema).check_window(records, alarm)
    merged = merge_packed([(schema, record) for record in records], gamma)
    assert merged is not None
    return merged


def _window_schema(packed: list[PackedStep]) -> Schema:
    """The first step's, but its empty ragged arrays take the dtypes of the later steps."""
    if len({schema for schema, _ in packed}) > 1:
        with contextlib.suppress(ValueError):  # steps that differ in other ways are cast to the first, or refused
            return Rows.join([Rows.from_records(schema, [record]) for schema, record in packed]).schema
    return packed[0][0]


def merge_packed(window: Sequence[PackedStep], gamma: float) -> PackedStep | None:
    """None unless the steps can be merged as they are: all of one schema, which is that of the result."""
    schema, first = window[0]
    layout = layout_of(schema)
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
    if schema.cell_count:
        of_first, of_last = record_cells(schema, first), record_cells(schema, last)
        merged[schema.row_bytes :] = b"".join(np.where(layout.cells_from_last, of_last, of_first))
    return schema, merged


def _repacked(step: SimpleStep, schema: Schema) -> Record:
    return step.to_rows(schema).to_records()[0]


def _merge_batch(windows: WindowBatch, gamma: float, alarm: OverlapAlarm | None) -> StepBatch:
    if alarm is None:
        return StepBatch.from_rows(fold_windows(windows, gamma))
    schema = layout_of(windows.parts[0].schema).schema
    if windows.parts[0].schema is not schema:  # once, for the fold and for the check
        parts = [part.repack(schema) for part in windows.parts]
        windows = WindowBatch(parts, windows.following, windows.firsts, windows.lengths)
    merged = fold_windows(windows, gamma)
    _overlap_check(schema).check_linked(windows.parts, windows.following, alarm)
    return StepBatch.from_rows(merged)
