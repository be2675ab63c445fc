"""The files that `load_from_dataset` takes by their path."""

import os
from collections.abc import Iterator

from fastrl_lite.data.convert import Row
from fastrl_lite.data.rows import Rows
from fastrl_lite.locations import Backend, backend_of_suffix
from fastrl_lite.stores.json_entries import CutLine, EntryCursor, Unreadable
from fastrl_lite.stores.json_reader import MARK, JsonReader, error_at
from fastrl_lite.stores.parquet_file import ParquetFile

_CHUNK_ROWS = 256


def read_rows(path: str | os.PathLike[str]) -> Iterator[Rows]:
    name = os.path.expanduser(path)
    if _is_parquet(name):
        return ParquetFile(name).rows()
    reader = JsonReader(name, must_be_whole=True)
    return iter(lambda: reader.take(_CHUNK_ROWS, allow_short=True), None)


def read_tasks(path: str | os.PathLike[str]) -> Iterator[Row]:
    """Each object or row as it stands, so text stays text even where it looks like a number."""
    name = os.path.expanduser(path)
    return _parquet_tasks(name) if _is_parquet(name) else _json_tasks(name)


def _json_tasks(path: str) -> Iterator[Row]:
    for entries in iter(EntryCursor(path).advance, []):
        for line, value in entries:
            if isinstance(value, Unreadable | CutLine):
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
