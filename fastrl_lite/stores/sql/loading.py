"""`SQLStorage.load_from_dataset`: other people's tables, checked and made ready for a database. No field is derived.

A dataset is read to its end into a temporary file, the spool, before any of it is stored. So a bad row is found before
a transaction opens, and a slow dataset keeps no other writer waiting.
"""

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, TYPE_CHECKING, Any

from fastrl_lite.data import codec
from fastrl_lite.data.convert import Row, to_rows
from fastrl_lite.data.dataframe import is_dataframe
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.tree import FieldPath
from fastrl_lite.locations import Backend, backend_of_suffix
from fastrl_lite.stores.jsonl.reader import MARK, JsonReader, error_at
from fastrl_lite.stores.sql.columns import Part, experience_part, task_part
from fastrl_lite.tables.arrow.parquet import ParquetFile
from fastrl_lite.tables.inference import Kind, join_kinds, kind_of_packed
from fastrl_lite.tables.json.entries import BadEntry, CutLine, EntryCursor

if TYPE_CHECKING:
    import pandas as pd

_CHUNK_ROWS = 256


def rows_of(dataset: Any, drop_missing: bool) -> Iterator[Row]:
    """The rows of a dataset. Tables fill the keys that a row lacks with nulls; `drop_missing` takes them out again."""
    if is_dataframe(dataset):
        if not dataset.columns.is_unique:
            raise ValueError("dataset has two columns of the same name")
        return _frame_rows(dataset, drop_missing)
    can_iterate = isinstance(dataset, Iterable) or hasattr(dataset, "__getitem__")
    if not can_iterate or isinstance(dataset, str | bytes | Mapping):
        raise TypeError(f"expected mappings, a DataFrame or a Hugging Face dataset, not a {type(dataset).__name__}")
    is_hugging_face = hasattr(dataset, "column_names")
    if drop_missing and is_hugging_face:
        return map(_without_nulls, dataset)
    return iter(dataset)


def _frame_rows(frame: "pd.DataFrame", drop_missing: bool) -> Iterator[Row]:
    import pandas as pd

    columns = [frame[name].array for name in frame.columns]  # by column, which keeps each dtype
    for cells in zip(*columns):
        row = dict(zip(frame.columns, cells))
        if drop_missing:
            # For a list, `isna` gives an array.
            row = {name: cell for name, cell in row.items() if pd.isna(cell) is not True}
        yield row


def _without_nulls(row: Row) -> Row:
    return {
        key: _without_nulls(value) if isinstance(value, Mapping) else value
        for key, value in row.items()
        if value is not None
    }


def _chunks(rows: Iterator[Row]) -> Iterator[list[Row]]:
    return iter(lambda: list(itertools.islice(rows, _CHUNK_ROWS)), [])


def spool_experience(dataset: object, spool: IO[bytes]) -> Iterator[Part]:
    """Read all of `dataset` now, and give its parts later. Each field gets one dtype that suits all its rows."""
    kinds: dict[FieldPath, Kind] = {}
    sizes: list[int] = []
    count = 0
    for rows in _packed(dataset):
        for position, leaf in enumerate(rows.schema.leaves):
            kind = Kind(None, ()) if leaf.is_ragged else kind_of_packed(leaf.dtype, rows.leaf(position))
            joint = join_kinds(kinds.get(leaf.path, kind), kind)
            if not isinstance(joint, Kind):
                raise TypeError(f"row {count} of the dataset: field {leaf.name!r} {joint.reason}")
            kinds[leaf.path] = joint
        sizes.append(spool.write(codec.encode(rows)))
        count += len(rows)
    spool.seek(0)

    def read_part(size: int) -> Part:
        rows = codec.decode(spool.read(size), "the temporary copy of the dataset")
        return experience_part(rows.repack(Schema.of(map(widened, rows.schema.leaves))))

    def widened(leaf: Leaf) -> Leaf:
        return leaf if leaf.varies else leaf._replace(dtype=kinds[leaf.path].dtype or leaf.dtype)

    return map(read_part, sizes)


def _packed(dataset: object) -> Iterator[Rows]:
    if isinstance(dataset, str | os.PathLike):
        yield from _read_rows(dataset)
        return
    for chunk_number, chunk in enumerate(_chunks(rows_of(dataset, drop_missing=False))):
        yield from _pack_chunk(chunk, first_number=chunk_number * _CHUNK_ROWS)


def _pack_chunk(chunk: list[Row], first_number: int) -> list[Rows]:
    try:
        packed = [to_rows(chunk)]
    except (TypeError, ValueError):  # the rows differ in shape, which is fine, or one of them is bad
        packed = [_pack_row(row, number) for number, row in enumerate(chunk, first_number)]
    return [rows for rows in packed if rows is not None]


def _pack_row(row: Row, number: int) -> Rows | None:
    try:
        return to_rows(row, single=True)
    except (TypeError, ValueError) as error:
        raise type(error)(f"row {number} of the dataset: {error}") from None


def spool_tasks(dataset: object, spool: IO[bytes]) -> Iterator[Part]:
    """Read all of `dataset` now, and give its parts later."""
    tasks = _read_tasks(dataset) if isinstance(dataset, str | os.PathLike) else rows_of(dataset, drop_missing=True)
    for chunk in _chunks(tasks):
        spool.write(json.dumps(task_part(chunk).columns).encode() + b"\n")
    spool.seek(0)
    return (Part(None, json.loads(line)) for line in spool)


def _read_rows(path: str | os.PathLike[str]) -> Iterator[Rows]:
    name = os.path.expanduser(path)
    if _is_parquet(name):
        return ParquetFile(name).rows()
    reader = JsonReader(name, must_be_whole=True)
    return iter(lambda: reader.take(_CHUNK_ROWS, allow_short=True), None)


def _read_tasks(path: str | os.PathLike[str]) -> Iterator[Row]:
    """Each object or row as it stands, so text stays text even where it looks like a number."""
    name = os.path.expanduser(path)
    return _parquet_tasks(name) if _is_parquet(name) else _json_tasks(name)


def _json_tasks(path: str) -> Iterator[Row]:
    for entries in iter(EntryCursor(path).advance, []):
        for line, value in entries:
            if isinstance(value, BadEntry | CutLine):
                raise error_at(path, line, value.cause)
            if MARK not in value:
                yield value


def _parquet_tasks(path: str) -> Iterator[Row]:
    for batch in ParquetFile(path).batches():
        yield from batch.to_pylist()


def _is_parquet(path: str) -> bool:
    """False for JSON. Any other file is refused."""
    backend = backend_of_suffix(os.path.basename(path))
    if backend not in (Backend.JSON, Backend.PARQUET):
        raise ValueError(
            f"a dataset's file must end in .jsonl, .json or .parquet, and {path!r} does not. "
            "Read any other with pandas, and give the DataFrame"
        )
    return backend is Backend.PARQUET
