"""What buffers and stores accept as rows."""

from collections.abc import Iterable, Mapping
from typing import Any

from fastrl_lite.data import packing
from fastrl_lite.data.batch import StepBatch
from fastrl_lite.data.packing import Packed
from fastrl_lite.data.schema import Schema
from fastrl_lite.data.step import SimpleStep, pack_steps
from fastrl_lite.data.tree import flatten
from fastrl_lite.data.values import to_array

SAMPLER_FIELDS = frozenset({"sample_key", "sample_weight", "sample_mask"})


def pack_row(row: Any, schema: Schema | None = None) -> Packed:
    """One step or mapping as a packed record, less the fields that belong to samplers."""
    if type(row) is SimpleStep:
        return row._pack(schema, SAMPLER_FIELDS)
    return packing.pack_arrays(packing.row_arrays([_stored_fields(row)], schema), schema)


def pack_rows(rows: Any, schema: Schema | None = None) -> Packed | None:
    """A batch, a mapping of columns or a list of rows, packed less the sampler's fields; None if there are no rows."""
    if isinstance(rows, StepBatch):
        return rows._pack(schema, omit=SAMPLER_FIELDS) if len(rows) else None
    if isinstance(rows, Mapping):
        arrays = packing.column_arrays(_stored_fields(rows), schema)
        count = packing.row_count({path: array.shape for path, (array, _) in arrays.items()})
        return packing.pack_arrays(arrays, schema) if count else None
    if not isinstance(rows, Iterable) or isinstance(rows, str | bytes):
        raise TypeError(f"rows must be a batch, a mapping of columns or a list of rows, not a {type(rows).__name__}")
    if not (rows := list(rows)):
        return None
    if all(type(row) is SimpleStep for row in rows):
        packed = pack_steps(rows, schema, SAMPLER_FIELDS)
        return packed.schema, packed.records
    return packing.pack_arrays(packing.row_arrays([_stored_fields(row) for row in rows], schema), schema)


def is_single(item: Any) -> bool:
    """Whether `item` is one row. Collated steps are many, and so is a plain mapping in which nothing is a scalar."""
    if type(item) is SimpleStep:
        return not item._collated
    return isinstance(item, dict) and any(not to_array(value, path)[0].ndim for path, value in flatten(item))


def count_rows(item: Any) -> int:
    """The number of rows in an item of a pipeline. Workers that sink may send just that number."""
    if is_single(item):
        return 1
    if isinstance(item, Mapping):
        return len(StepBatch(item))
    if isinstance(item, int):
        return item
    return len(item) if isinstance(item, StepBatch) else sum(map(count_rows, item))


def _stored_fields(row: Any) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        raise TypeError(f"a row must be a SimpleStep or a mapping, not a {type(row).__name__}")
    return {name: value for name, value in row.items() if name not in SAMPLER_FIELDS}
