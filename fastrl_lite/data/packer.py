"""The fast paths from one row to its record, and from a packed batch to its records.

It packs only what it can pack exactly as `convert.to_rows` would: arrays of the stored dtype and shape, and numbers
that need no more checks than `struct` makes. For anything else it gives None, and `to_rows` then packs the row or says
what is wrong with it. So no error is worded twice.
"""

import numpy as np

from fastrl_lite.data.batch import StepBatch
from fastrl_lite.data.rows import Record
from fastrl_lite.data.schema import Schema
from fastrl_lite.data.step import SimpleStep


def pack_quickly(row: object, schema: Schema) -> Record | None:
    if schema.cell_count:
        return None
    if type(row) is dict:
        return schema.packer.pack(row)
    if type(row) is SimpleStep and not row.unpacked_fields and not row.is_collated:
        own_schema, record = SimpleStep.to_record(row)  # methods are slow to look up on a step
        return record if own_schema is schema else None
    return None


def packed_already(batch: object, schema: Schema | None) -> np.ndarray | None:
    """The records of a batch that is nothing but one or more rows in `schema`."""
    if type(batch) is not StepBatch or batch.unpacked_fields:
        return None
    rows = batch.packed_rows
    if rows is None or rows.schema is not schema or rows.cells is not None:
        return None
    records = rows.records
    return records if records.ndim == 2 and len(records) else None
