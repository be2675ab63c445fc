"""Packed rows: the one form in which pipes, buffers and stores hand experience to each other."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from fastrl_lite.data.arrays import Arrays, check_alike, check_paths, column_arrays, row_count
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.values import cast

Record = bytes | bytearray  # one packed row


class Rows:
    """`records` is contiguous `uint8[rows, row_bytes]`, laid out by `schema`. Sampled sequences have two row axes.

    Nobody changes records once they are handed on, so they are shared freely and never copied for safety.
    """

    __slots__ = ("records", "schema")

    def __init__(self, schema: Schema, records: np.ndarray) -> None:
        self.schema = schema
        self.records = records

    @staticmethod
    def empty(schema: Schema) -> "Rows":
        return Rows(schema, schema.zeros(0))

    @staticmethod
    def from_records(schema: Schema, records: Sequence[Record]) -> "Rows":
        joined = records[0] if len(records) == 1 else bytearray().join(records)
        return Rows(schema, np.ndarray((len(records), schema.row_bytes), np.uint8, joined))

    @staticmethod
    def from_arrays(arrays: Arrays, schema: Schema | None = None) -> "Rows":
        """Pack columns as `schema` says, or as they are. An error names the field that does not fit."""
        count = row_count({path: array.shape for path, (array, _) in arrays.items()})
        if schema is None:
            schema = Schema.of(Leaf(path, dtype, array.shape[1:]) for path, (array, dtype) in arrays.items())
        check_paths(arrays, schema.positions)
        records = schema.zeros(count)
        for position, leaf in enumerate(schema.leaves):
            array, dtype = arrays[leaf.path]
            if array.shape[1:] != leaf.shape:
                raise ValueError(
                    f"field {leaf.name!r} has shape {array.shape[1:]} in a row, where {leaf.shape} is needed"
                )
            if dtype != leaf.dtype:
                array = cast(array, dtype, leaf.dtype, leaf.path)
            schema.view(records, position)[...] = array
        return Rows(schema, records)

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        """These rows in turn. Their fields must be alike, though they may be in another order."""
        if len(parts) == 1:
            return parts[0]
        schema = parts[0].schema
        for part in parts[1:]:
            check_alike(part.schema.leaves, schema.leaves)
        return Rows(schema, np.concatenate([part.repack(schema).records for part in parts]))

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: slice | np.ndarray) -> "Rows":
        return Rows(self.schema, np.ascontiguousarray(self.records[index]))

    def __repr__(self) -> str:
        return f"Rows({len(self)} of {self.schema})"

    def repack(self, schema: Schema | None, omit: Collection[str] = ()) -> "Rows":
        """These rows less the fields `omit`, in the layout of `schema` if there is one."""
        if schema is self.schema or (schema is None and self.schema.fields.keys().isdisjoint(omit)):
            return self
        return Rows.from_arrays(self.arrays(omit=omit), schema)

    def replace(self, **columns: np.ndarray) -> "Rows":
        """These rows with some columns changed or added."""
        return Rows.from_arrays(self.arrays(columns))

    def arrays(self, overlay: Mapping[str, object] | None = None, omit: Collection[str] = ()) -> Arrays:
        """Every leaf, in place. The columns of `overlay` are added, or stand in for fields of the same names."""
        schema, overlay = self.schema, overlay or {}
        arrays: Arrays = {}
        for name in {**schema.fields, **overlay}:
            if name in omit:
                continue
            if name in overlay:
                arrays |= column_arrays({name: overlay[name]})
                continue
            for position in schema.fields[name]:
                leaf = schema.leaves[position]
                arrays[leaf.path] = schema.view(self.records, position), leaf.dtype
        return arrays

    def numbers(self, name: str, dtype: type[np.generic]) -> np.ndarray:
        """A field of one number a row, not to be changed; zeros if the rows lack it."""
        if name not in self.schema.fields:
            return np.zeros(len(self), dtype)
        column = self.schema.scalar(self.records, name)
        if column is None:
            raise ValueError(f"field {name!r} must be one number a row")
        return column.astype(dtype, copy=False)
