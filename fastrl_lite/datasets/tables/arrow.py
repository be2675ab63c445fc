"""Parquet files and Arrow tables."""

import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeGuard

from fastrl_lite.data.cells import as_numpy
from fastrl_lite.data.schema import Leaf
from fastrl_lite.datasets.tables.base import CHUNK_BYTES, Chunk, DatasetError, StampedFile, Table, Unreadable, Values
from fastrl_lite.stores.parquet.columns import arrow, cells_from_arrow, from_arrow, restore, split_structs
from fastrl_lite.stores.parquet.file import ParquetFile

if TYPE_CHECKING:
    import pyarrow as pa


def is_arrow(value: object) -> "TypeGuard[pa.Table | pa.RecordBatch]":
    pyarrow = sys.modules.get("pyarrow")  # nobody has a table without it
    return pyarrow is not None and isinstance(value, pyarrow.Table | pyarrow.RecordBatch)


class ArrowTable(Table):
    def __init__(self, table: "pa.Table | pa.RecordBatch") -> None:
        self._table = arrow().table(table)
        self._owners = _owners(self._table.schema, "the Arrow table")
        super().__init__("the Arrow table", list(self._owners))

    def read(self, names: Sequence[str], start: int = 0, texts: Collection[str] = ()) -> Iterator[Chunk]:
        table = self._table.select(_select(self._owners, names)).slice(start)
        size = max(1, CHUNK_BYTES * len(table) // max(table.nbytes, 8 * len(table), 1))
        return _chunks(table.to_batches(size), names, start, {})


class ParquetTable(Table):
    def __init__(self, path: str) -> None:
        self._file = StampedFile(path)
        file = ParquetFile(path)
        self._owners = _owners(file.arrow_schema, path)
        leaves = () if file.schema is None else file.schema.leaves
        # bfloat16 stays the float32 that holds it, since a table has only NumPy's dtypes.
        self._leaves = {name: leaf for name, leaf in zip(self._owners, leaves) if leaf.dtype != "bfloat16"}
        super().__init__(path, list(self._owners))
        self.gamma = file.gamma
        self.declared = {name: leaf.dtype for name, leaf in self._leaves.items() if leaf.varies}

    def read(self, names: Sequence[str], start: int = 0, texts: Collection[str] = ()) -> Iterator[Chunk]:
        batches = ParquetFile(self._file.checked_path()).batches(_select(self._owners, names), start)
        return _chunks(batches, names, start, self._leaves)


def _owners(schema: "pa.Schema", label: str) -> dict[str, str]:
    """For each of our columns, the Arrow column that it is or is a member of."""
    pa = arrow()
    owners = {}
    for field in schema:
        for name in split_structs(pa.record_batch({field.name: pa.nulls(0, field.type)})):
            if name in owners:
                raise DatasetError(f"{label} has several columns named {name!r}")
            owners[name] = field.name
    return {name: owner for name, owner in owners.items() if not name.startswith("__index_level_")}  # pandas' own


def _select(owners: dict[str, str], names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(owners[name] for name in names))


def _chunks(
    batches: Iterable["pa.RecordBatch"], names: Sequence[str], start: int, leaves: dict[str, Leaf]
) -> Iterator[Chunk]:
    for batch in filter(len, batches):
        columns = split_structs(batch)
        yield Chunk(start, len(batch), {name: _values(columns[name], leaves.get(name)) for name in names})
        start += len(batch)


def _values(column: "pa.Array", leaf: Leaf | None) -> Values:
    if leaf is not None and leaf.varies:
        return as_numpy(cells_from_arrow(column, leaf), leaf.dtype)
    values = from_arrow(column)
    return values if leaf is None or isinstance(values, Unreadable) else restore(values, leaf)
