"""The one way from whatever users hand in to packed rows."""

from collections.abc import Iterable, Mapping
from typing import cast

import numpy as np
import torch

from fastrl_lite.data.arrays import column_arrays, row_arrays, row_count
from fastrl_lite.data.batch import StepBatch
from fastrl_lite.data.dataframe import dataframe_columns, is_dataframe
from fastrl_lite.data.merged import NEXT_STEP_N, joint_gamma
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.data.step import SimpleStep, gamma_of, pack_steps
from fastrl_lite.data.tree import flatten
from fastrl_lite.data.values import first_element

SAMPLER_FIELDS = frozenset({"sample_key", "sample_weight", "sample_mask"})
# Rows have been stored with fields of these names too, so they are a sampler's only beside a `sample_key`.
_IN_A_SAMPLE = SAMPLER_FIELDS | {"sample_first", "sample_relabelled", "sample_source"}

Row = Mapping[str, object]  # a SimpleStep is one too
RowsLike = StepBatch | Mapping[str, object] | Iterable[Row]


def to_rows(given: RowsLike, schema: Schema | None = None, single: bool | None = None) -> Rows | None:
    """A step, a batch, a mapping, a DataFrame or a list of rows, packed less the sampler's fields. None for no rows.

    `single` says whether `given` is one row; without it, `is_single` decides. With a `schema`, values must fit that.
    The rows keep their own gamma, which a place must compare with its own.
    """
    if single or (single is None and is_single(given)):
        if type(given) is SimpleStep:
            return given.to_rows(schema, _sampler_fields(given))
        if schema is not None and (record := schema.packer.pack(given)) is not None:
            has_span = NEXT_STEP_N in cast("Row", given)
            return Rows.from_records(schema.with_gamma(gamma_of(given)) if has_span else schema.plain, [record])
        return Rows.from_arrays(row_arrays([_stored_fields(given)], schema), schema, gamma_of(given))
    if isinstance(given, StepBatch):
        return given.to_rows(schema, _sampler_fields(given)) if len(given) else None
    if isinstance(given, Mapping):
        arrays = column_arrays(_stored_fields(given), schema)
        count = row_count({path: array.shape for path, (array, _) in arrays.items()})
        return Rows.from_arrays(arrays, schema, gamma_of(given)) if count else None
    if is_dataframe(given):
        return to_rows(dataframe_columns(given, schema), schema, single=False) if len(given) else None
    if not isinstance(given, Iterable) or isinstance(given, str | bytes):
        raise TypeError(f"rows must be a batch, a mapping of columns or a list of rows, not a {type(given).__name__}")
    listed = list(given)
    if not listed:
        return None
    steps = [row for row in listed if type(row) is SimpleStep]
    if len(steps) == len(listed):
        return pack_steps(steps, schema, _sampler_fields(steps[0]))
    gamma = joint_gamma(map(gamma_of, listed), "one batch")
    return Rows.from_arrays(row_arrays([_stored_fields(row) for row in listed], schema), schema, gamma)


def is_single(item: object) -> bool:
    """Whether `item` can only be one row. Collated steps are many, and so is a dict in which nothing is a scalar."""
    if type(item) is SimpleStep:
        return not item.is_collated
    return isinstance(item, dict) and any(_is_scalar(value) for _, value in flatten(item))


def _is_scalar(value: object) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return not value.ndim
    return value is None or np.isscalar(value)


def _stored_fields(row: object) -> dict[str, object]:
    if not isinstance(row, Mapping):
        raise TypeError(f"a row must be a SimpleStep or a mapping, not a {type(row).__name__}")
    omitted = _sampler_fields(row)
    return {name: value for name, value in row.items() if name not in omitted}


def _sampler_fields(rows: Row | StepBatch) -> frozenset[str]:
    """Those to leave out. Outside a sample, a field that a sampler would overwrite is refused."""
    if "sample_key" in rows and _may_be_keys(rows["sample_key"]):
        return _IN_A_SAMPLE
    for name in ("sample_key", "sample_weight", "sample_mask"):
        if name in rows:
            raise ValueError(f"field {name!r} has a name that samplers use for their own column: rename it, or drop it")
    return frozenset()


def _may_be_keys(column: object) -> bool:
    """A sampler's keys are int64, and stay so in a dict, a list or a DataFrame."""
    value = first_element(column, ("sample_key",))
    return type(value) is int or str(getattr(value, "dtype", "")).lower() in ("int64", "torch.int64")
