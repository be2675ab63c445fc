"""Reading one Parquet file, ours or anyone's, in batches of bounded size.

Ours has `{"version": 3, "fields": [...], "gamma": ...}` under the key `fastrl_lite` of its metadata. The fields give
each column's path, dtype and shape. Other programs carry them along when they edit a table, so they count only while
the columns match.
"""

import functools
import json
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from fastrl_lite._files import reported
from fastrl_lite._optional import require
from fastrl_lite.data import codec
from fastrl_lite.data.arrays import Arrays
from fastrl_lite.data.cells import TEXT
from fastrl_lite.data.merged import stored_gamma
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.values import to_array
from fastrl_lite.errors import StorageError
from fastrl_lite.tables.arrow.columns import (
    arrow,
    cells_from_arrow,
    column_type,
    from_arrow,
    restore,
    split_structs,
)
from fastrl_lite.tables.base import Unreadable
from fastrl_lite.tables.inference import Kind, join_kinds, kind_of

if TYPE_CHECKING:
    import pyarrow as pa

MAX_ROW_VALUES = 1 << 26
_KEY = b"fastrl_lite"
_BATCH_VALUES = 1 << 20
_BATCH_TEXTS = 1 << 12  # a text that repeats is stored once, so the file's size says nothing of a batch's
_READ_BUFFER_BYTES = 1 << 20  # with none, pyarrow reads a row group's whole column at once


def arrow_schema(schema: Schema | None) -> "pa.Schema":
    """That of our file with such rows, or with none."""
    leaves = () if schema is None else schema.leaves
    types: dict[str, pa.DataType] = {}
    for leaf in leaves:
        name = leaf.name
        while name in types:  # a nested field reads as one with a dot in its name
            name += "_"
        types[name] = column_type(leaf)
    header = json.dumps({"version": codec.VERSION, "fields": []}) if schema is None else codec.encode_schema(schema)
    return arrow().schema(types, metadata={_KEY: header})


def is_unwritten(path: Path) -> bool:
    """An empty file, as `mkstemp` makes, is as good as none."""
    return not path.exists() or (path.is_file() and not path.stat().st_size)


class ParquetFile:
    """Stays with the file that it opened, whatever takes that one's place."""

    def __init__(self, path: str) -> None:
        self.path = path
        parquet = require("pyarrow.parquet", "parquet")
        with reported(path):
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise StorageError(f"{path} is not a regular file")
        with self._reading():
            local_file = arrow().OSFile(os.fsencode(path))  # pyarrow would take some paths for URLs
            self._file = parquet.ParquetFile(
                local_file, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            self.arrow_schema: pa.Schema = self._file.schema_arrow
            self.schema: Schema | None = None  # of the rows, if we wrote any
            self.gamma: float | None = None  # that the rows were merged with
            self.is_ours = self._read_header()

    def __len__(self) -> int:
        return int(self._file.metadata.num_rows)

    def _read_header(self) -> bool:
        text = (self.arrow_schema.metadata or {}).get(_KEY)
        if text is None:
            return False
        header = codec.parse_json(text, self.path)
        codec.check_version(header.get("version"), codec.VERSION, self.path)
        with codec.damaged(self.path):
            self.gamma = stored_gamma(header.get("gamma")) if len(self) else None
            declared = Schema.from_json(header["fields"], self.gamma) if header["fields"] else None
        if not self.arrow_schema.equals(arrow_schema(declared)):
            return False
        self.schema = declared
        return True

    def batches(self, columns: Sequence[str] | None = None, start: int = 0) -> Iterator["pa.RecordBatch"]:
        """From row `start` on."""
        with self._reading():
            for group in range(self._file.num_row_groups):
                count = self._file.metadata.row_group(group).num_rows
                if start >= count:
                    start -= count
                    continue
                for batch in self._file.iter_batches(self._batch_size(group), [group], columns):
                    if start < len(batch):
                        yield batch.slice(start)
                    start = max(0, start - len(batch))

    def rows(self, first_row: int = 0) -> Iterator[Rows]:
        """Every column as it is, with nothing derived."""
        for batch in self.batches(start=first_row):
            with codec.damaged(self.path):
                rows = Rows.from_arrays(self._arrays(batch, first_row), self.schema, self.gamma)
            yield rows
            first_row += len(batch)

    def _arrays(self, batch: "pa.RecordBatch", first_row: int) -> Arrays:
        arrays: Arrays = {}
        for position, (name, column) in enumerate(split_structs(batch).items()):
            leaf = self._varying_leaves.get(name) if self.schema is None else self.schema.leaves[position]
            if leaf is not None and leaf.varies and not column.null_count:
                arrays[leaf.path] = cells_from_arrow(column, leaf), leaf.dtype
                continue
            values = from_arrow(column)
            if not isinstance(values, Unreadable) and values.dtype.kind not in "biuf":
                values = Unreadable(f"holds values of type {column.type}")
            if isinstance(values, Unreadable):
                where = f"{self.path}, row {first_row + (values.row or 0)}"
                raise StorageError(f"{where}: column {name!r} {values.reason}. DatasetReader can leave it out")
            if leaf is None:
                path = tuple(name.split("."))
                arrays[path] = to_array(values, path)
            else:
                arrays[leaf.path] = restore(values, leaf), leaf.dtype
        return arrays

    @functools.cached_property
    def _varying_leaves(self) -> dict[str, Leaf]:
        """Of another program's file. Most write every array as a list of any size, so it takes a pass to tell."""
        pa = arrow()
        no_rows = pa.record_batch([pa.nulls(0, field.type) for field in self.arrow_schema], self.arrow_schema.names)
        kinds: dict[str, Kind | Unreadable] = {}
        lists = []
        for name, column in split_structs(no_rows).items():
            value_type = column.dictionary.type if pa.types.is_dictionary(column.type) else column.type
            if pa.types.is_string(value_type) or pa.types.is_large_string(value_type):
                kinds[name] = Kind(TEXT, ())
            elif pa.types.is_list(value_type) or pa.types.is_large_list(value_type):
                lists.append(name)
        for columns in map(split_structs, self.batches()) if lists else ():
            for name in lists:
                present, earlier = columns[name].drop_null(), kinds.get(name)
                if len(present) and not isinstance(earlier, Unreadable):
                    kind = kind_of(from_arrow(present), is_needed=True)
                    if earlier is not None and isinstance(kind, Kind):
                        kind = join_kinds(earlier, kind, may_be_ragged=True)
                    kinds[name] = kind
        return {
            name: Leaf(tuple(name.split(".")), kind.dtype_name(name))
            for name, kind in kinds.items()
            if isinstance(kind, Kind) and (kind.is_ragged or kind == Kind(TEXT, ()))
        }

    def _batch_size(self, group: int) -> int:
        metadata = self._file.metadata.row_group(group)
        columns = [metadata.column(position) for position in range(metadata.num_columns)]
        row_values = sum(column.num_values for column in columns) // metadata.num_rows
        if row_values > MAX_ROW_VALUES:
            widest = max(columns, key=lambda column: column.num_values).path_in_schema.partition(".list.")[0]
            raise StorageError(
                f"{self.path}: with column {widest!r}, a row is past the limit of {MAX_ROW_VALUES:,} values"
            )
        stored_bytes = metadata.total_byte_size // metadata.num_rows  # text and pictures are one value each
        size = max(1, _BATCH_VALUES // max(1, row_values, stored_bytes // 8))
        has_text = any(column.physical_type == "BYTE_ARRAY" for column in columns)
        return min(size, _BATCH_TEXTS) if has_text else size

    @contextmanager
    def _reading(self) -> Iterator[None]:
        damage = (arrow().ArrowException, OSError, UnicodeDecodeError)  # nothing can be imported as Python shuts down
        try:
            yield
        except damage as error:
            raise StorageError(f"{self.path} cannot be read as Parquet, and may be cut short: {error}") from error
