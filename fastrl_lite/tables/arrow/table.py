"""Parquet files, Arrow files and Arrow tables."""

import os
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeGuard

from fastrl_lite.data.cells import as_numpy
from fastrl_lite.data.schema import Leaf
from fastrl_lite.tables.arrow.columns import arrow, cells_from_arrow, from_arrow, restore, split_structs
from fastrl_lite.tables.arrow.parquet import ParquetFile
from fastrl_lite.tables.base import CHUNK_BYTES, Chunk, DatasetError, StampedFile, Table, Unreadable, Values, reading_as

if TYPE_CHECKING:
    import pyarrow as pa


def is_arrow(value: object) -> "TypeGuard[pa.Table | pa.RecordBatch]":
    pyarrow = sys.modules.get("pyarrow")  # nobody has a table without it
    return pyarrow is not None and isinstance(value, pyarrow.Table | pyarrow.RecordBatch)


class ArrowTable(Table):
    """In memory, or a memory-mapped `.arrow` file, as Hugging Face saves them."""

    def __init__(self, source: "pa.Table | pa.RecordBatch | str") -> None:
        self._source = StampedFile(source) if isinstance(source, str) else arrow().table(source)
        label = source if isinstance(source, str) else "the Arrow table"
        self.arrow_schema = self.to_arrow().schema
        self._owners = _owners(self.arrow_schema, label)
        super().__init__(label, list(self._owners))

    def to_arrow(self) -> "pa.Table":
        if not isinstance(self._source, StampedFile):
            return self._source
        pa, path = arrow(), self._source.checked_path()
        with reading_as(path, "Arrow", (pa.ArrowException, OSError)):
            data = pa.memory_map(os.fsencode(path)).read_buffer()
            table = (pa.ipc.open_file if data[:6] == b"ARROW1" else pa.ipc.open_stream)(data).read_all()
            table.validate(full=True)  # or offsets of a damaged file would be followed
        return table

    def read(self, names: Sequence[str], start: int = 0, texts: Collection[str] = ()) -> Iterator[Chunk]:
        table = self.to_arrow().select(_select(self._owners, names)).slice(start)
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
        self.arrow_schema = file.arrow_schema
        self.gamma = file.gamma
        self.declared = {name: leaf.dtype for name, leaf in self._leaves.items() if leaf.varies}

    def to_arrow(self) -> "pa.Table":
        return arrow().Table.from_batches(ParquetFile(self._file.checked_path()).batches(), self.arrow_schema)

    def read(self, names: Sequence[str], start: int = 0, texts: Collection[str] = ()) -> Iterator[Chunk]:
        batches = ParquetFile(self._file.checked_path()).batches(_select(self._owners, names), start)
        return _chunks(batches, names, start, self._leaves)


def _owners(schema: "pa.Schema", label: str) -> dict[str, str]:
    """For each of our columns, the Arrow column that it is or is a member of."""
    pa = arrow()
    owners = {}
    for field in schema:
        for name in _split(pa.record_batch({field.name: pa.nulls(0, field.type)})):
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
        columns = _split(batch)
        yield Chunk(start, len(batch), {name: _values(columns[name], leaves.get(name)) for name in names})
        start += len(batch)


def _split(batch: "pa.RecordBatch") -> dict[str, "pa.Array"]:
    """Hugging Face keeps a picture as a struct of its `bytes` and the `path` that it once had."""
    columns = split_structs(batch)
    pictures = {name[: -len(".bytes")] for name in columns if name.endswith(".bytes") and f"{name[:-5]}path" in columns}
    renamed = {f"{name}.bytes": name for name in pictures}
    paths = {f"{name}.path" for name in pictures}
    return {renamed.get(name, name): column for name, column in columns.items() if name not in paths}


def _values(column: "pa.Array", leaf: Leaf | None) -> Values:
    if leaf is not None and leaf.varies:
        return as_numpy(cells_from_arrow(column, leaf), leaf.dtype)
    values = from_arrow(column)
    return values if leaf is None or isinstance(values, Unreadable) else restore(values, leaf)
