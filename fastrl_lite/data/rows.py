"""Packed rows: the one form in which pipes, buffers and stores hand experience to each other."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from fastrl_lite.data.arrays import Arrays, check_paths, column_arrays, fit_leaf, joint_leaves, number_column, row_count
from fastrl_lite.data.cells import STUB, TEXT, as_numpy, blank, cell_array, sizes_in, split_cells, stubs_of, varies
from fastrl_lite.data.merged import NEXT_STEP_N, UnknownSpan, check_single_steps, joint_gamma
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.tree import Tree

Record = bytes | bytearray  # one packed row, and after it any cells that it has


class Rows:
    """`records` is contiguous `uint8[rows, row_bytes]`, laid out by `schema`. Sampled sequences have two row axes.
    `cells` is `object[rows, schema.cell_count]`, and None if the schema has neither text nor ragged fields.

    Nobody changes records once they are handed on, so they are shared freely and never copied for safety.
    """

    __slots__ = ("cells", "records", "schema")

    def __init__(self, schema: Schema, records: np.ndarray, cells: np.ndarray | None = None) -> None:
        self.schema = schema
        self.records = records
        self.cells = cells

    @staticmethod
    def empty(schema: Schema) -> "Rows":
        return Rows.zeros(schema, 0)

    @staticmethod
    def zeros(schema: Schema, count: int) -> "Rows":
        """Rows of zeros and empty values, for their maker to fill in."""
        cells = blank((count, schema.cell_count), TEXT) if schema.cell_count else None
        return Rows(schema, schema.zeros(count), cells)

    @staticmethod
    def from_records(schema: Schema, records: Sequence[Record]) -> "Rows":
        if schema.cell_count:
            return _split_records(schema, records)
        joined = records[0] if len(records) == 1 else bytearray().join(records)
        return Rows(schema, np.ndarray((len(records), schema.row_bytes), np.uint8, joined))

    @staticmethod
    def from_arrays(arrays: Arrays, schema: Schema | None = None, gamma: float | None = None) -> "Rows":
        """Pack columns in the layout of `schema`, or as they are. An error names the field that does not fit.

        The result has this `gamma`, whatever that of `schema`. `next_step_n` is added or left out to suit `schema`.
        """
        count = row_count({path: array.shape for path, (array, _) in arrays.items()})
        if schema is None:
            schema = Schema.of((Leaf(path, dtype, array.shape[1:]) for path, (array, dtype) in arrays.items()), gamma)
        else:
            schema, arrays = schema.with_gamma(gamma), _fit_next_step_n(arrays, schema, gamma)
        check_paths(arrays, schema.positions)
        rows = Rows.zeros(schema, count)
        for position, leaf in enumerate(schema.leaves):
            array, dtype = arrays[leaf.path]
            if dtype != leaf.dtype or array.shape[1:] != leaf.shape:
                array = fit_leaf(array, dtype, leaf)
            rows.fill_leaf(position, array)
        return rows

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        """Concatenate. All parts must have the same fields, in any order."""
        if len(parts) == 1:
            return parts[0]
        schema = parts[0].schema
        for part in parts[1:]:
            if part.schema is not schema:
                parts = _agree_on_next_step_n(parts)
                schema = _joint_schema(parts)
                parts = [part.repack(schema) for part in parts]
                break
        cells = [part.cells for part in parts if part.cells is not None]
        return Rows(schema, np.concatenate([part.records for part in parts]), np.concatenate(cells) if cells else None)

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: slice | np.ndarray) -> "Rows":
        cells = None if self.cells is None else self.cells[index]
        return Rows(self.schema, np.ascontiguousarray(self.records[index]), cells)

    def __repr__(self) -> str:
        return f"Rows({len(self)} of {self.schema})"

    def row_sizes(self) -> np.ndarray:
        """The bytes of each record and its cells."""
        return self.schema.row_bytes + sizes_in(self.schema.stubs(self.records)).sum(axis=-1)

    def to_records(self) -> list[bytes]:
        """The inverse of `from_records`."""
        records: list[bytes] = self.records.view(f"V{self.schema.row_bytes}")[:, 0].tolist()
        if self.cells is None:
            return records
        return [b"".join([record, *cells]) for record, cells in zip(records, self.cells.tolist())]

    def leaf(self, position: int) -> np.ndarray:
        """One leaf in place: its numbers, or its cells."""
        if self.schema.cell_count and self.schema.leaves[position].varies:
            return self.schema.cells_of(self.cells, position)
        return self.schema.view(self.records, position)

    def fill_leaf(self, position: int, array: np.ndarray, where: np.ndarray | slice = slice(None)) -> None:
        """Write one leaf of rows that have not been handed on. `array` is in the form that `leaf` gives."""
        if self.cells is not None and self.schema.leaves[position].varies:
            self.leaf(position)[where] = array
            array = stubs_of(array)
        view = self.schema.view(self.records, position)
        is_many_vectors = array.size > 1024 and array.ndim == view.ndim == 2 and array.flags.c_contiguous
        if is_many_vectors and (array.dtype, array.shape[1]) == (view.dtype, view.shape[1]):
            item = f"V{array[0].nbytes}"  # a row's vector is copied three times faster as one value
            view, array = view.view(item), array.view(item)
        view[where] = array

    def fill_rows(self, where: np.ndarray, rows: "Rows") -> None:
        """Overwrite some rows that have not been handed on."""
        self.records[where] = rows.records
        if self.cells is not None:
            self.cells[where] = rows.cells

    def reshape(self, row_axes: tuple[int, ...]) -> "Rows":
        cells = None if self.cells is None else self.cells.reshape(*row_axes, self.schema.cell_count)
        return Rows(self.schema, self.records.reshape(*row_axes, self.schema.row_bytes), cells)

    def column(self, name: str) -> Tree:
        """A top-level field, copied out as users see it."""
        return self.schema.column(self.records, name, self.cells)

    def repack(self, schema: Schema | None, omit: Collection[str] = ()) -> "Rows":
        """These rows without the fields `omit`, in the layout of `schema` if given. They keep their own gamma."""
        own = self.schema
        if own.fields.keys().isdisjoint(omit) if schema is None else schema.plain is own.plain:
            return self
        return Rows.from_arrays(self.arrays(omit=omit), schema, own.gamma)

    def with_gamma(self, gamma: float | None) -> "Rows":
        """The same records, described as merged with `gamma`."""
        return self if gamma == self.schema.gamma else Rows(self.schema.with_gamma(gamma), self.records, self.cells)

    def replace(self, **columns: np.ndarray) -> "Rows":
        """These rows with some columns changed or added."""
        return Rows.from_arrays(self.arrays(columns), gamma=self.schema.gamma)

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
                arrays[leaf.path] = self.leaf(position), leaf.dtype
        return arrays

    def numbers(self, name: str, dtype: type[np.generic]) -> np.ndarray:
        """As `number_column`, but in the usual case with no view of the other leaves."""
        schema = self.schema
        if name not in schema.fields:
            return np.zeros(len(self), dtype)
        column = schema.scalar(self.records, name)
        if column is None or schema.leaves[schema.positions[name,]].dtype == "bfloat16":
            return number_column(self.arrays(), name, dtype)
        return column.astype(dtype, copy=False)


def record_cells(schema: Schema, record: Record) -> np.ndarray:
    """The cells that follow one record."""
    sizes = sizes_in(np.frombuffer(record, STUB, schema.cell_count))
    return cell_array(split_cells(bytes(record), sizes, schema.row_bytes), sizes.shape)


def check_row_sizes(rows: Rows, limit: int, whose: str) -> None:
    """Raise if a row, with its cells, is over `limit` bytes. `whose` names that limit in the error."""
    schema = rows.schema
    if schema.row_bytes > limit:
        raise ValueError(f"a row of {schema.row_bytes:,} bytes is past {whose} of {limit:,}")
    if rows.cells is None:
        return
    sizes = sizes_in(schema.stubs(rows.records))
    for row in np.flatnonzero(rows.row_sizes() > limit):
        in_leaves = {at: sizes[row, schema.cell_span(at)].sum() for at, leaf in enumerate(schema.leaves) if leaf.varies}
        largest = schema.leaves[max(in_leaves, key=in_leaves.__getitem__)]
        size = f"{sizes[row].sum() + schema.row_bytes:,} bytes, most of them in field {largest.name!r}"
        raise ValueError(f"row {row} has {size}, which is past {whose} of {limit:,}")


def _fit_next_step_n(arrays: Arrays, schema: Schema, gamma: float | None) -> Arrays:
    path = (NEXT_STEP_N,)
    if path not in schema.positions:
        return {other: column for other, column in arrays.items() if other != path} if path in arrays else arrays
    if path in arrays or ("step_n",) not in arrays:
        return arrays
    return arrays | {path: (_next_step_n(arrays, gamma), "int64")}


def _next_step_n(arrays: Arrays, gamma: float | None) -> np.ndarray:
    """`step_n + 1`, for single steps that lack `next_step_n`. Merged rows raise `UnknownSpan`."""
    discount, dtype = arrays.get(("discount",), (np.zeros(1), "float64"))
    check_single_steps(gamma, 0 if varies(dtype) else as_numpy(discount, dtype).real, "this place")
    return number_column(arrays, "step_n", np.int64) + 1


def _agree_on_next_step_n(parts: Sequence[Rows]) -> Sequence[Rows]:
    """If only some parts have `next_step_n`, add it to the others, or drop it from all if it cannot be derived."""
    lacking = [part for part in parts if NEXT_STEP_N not in part.schema.fields]
    if len(lacking) == len(parts) or not all("step_n" in part.schema.fields for part in lacking):
        return parts
    try:
        added = {id(part): _next_step_n(part.arrays(), part.schema.gamma) for part in lacking}
    except UnknownSpan:
        return [part.repack(None, [NEXT_STEP_N]) for part in parts]
    return [part.replace(next_step_n=added[id(part)]) if id(part) in added else part for part in parts]


def _joint_schema(parts: Sequence[Rows]) -> Schema:
    def is_empty(at: int, leaf: Leaf) -> bool:
        return not any(parts[at].leaf(parts[at].schema.positions[leaf.path]).flat)

    gamma = joint_gamma((part.schema.gamma for part in parts if len(part)), "one batch")
    return Schema.of(joint_leaves([part.schema.leaves for part in parts], is_empty), gamma)


def _split_records(schema: Schema, records: Sequence[Record]) -> Rows:
    width = schema.row_bytes
    fixed = np.ndarray((len(records), width), np.uint8, bytearray().join([record[:width] for record in records]))
    tails = b"".join([memoryview(record)[width:] for record in records])
    sizes = sizes_in(schema.stubs(fixed))
    return Rows(schema, fixed, cell_array(split_cells(tails, sizes), sizes.shape))
