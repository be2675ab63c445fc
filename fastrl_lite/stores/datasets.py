"""Other people's tables and tasks, checked and made ready for a database."""

import itertools
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import numpy as np
import torch

from fastrl_lite.data import codec, packing
from fastrl_lite.data.old_rows import pack_row, pack_rows
from fastrl_lite.data.packing import Packed
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.data.tree import MAX_DEPTH, FieldPath
from fastrl_lite.data.values import common_dtype

_CHUNK_ROWS = 256


def records(dataset: Any, drop_missing: bool) -> Iterator[Any]:
    """The rows of a dataset. Tables fill the keys that a row lacks with nulls; `drop_missing` takes them out again."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(dataset, pandas.DataFrame):
        if not dataset.columns.is_unique:
            raise ValueError("dataset has two columns of the same name")
        cells = zip(*(dataset[name].array for name in dataset.columns))  # by column, which keeps each dtype
        rows = (zip(dataset.columns, row) for row in cells)
        return ({name: cell for name, cell in row if not (drop_missing and pandas.isna(cell) is True)} for row in rows)
    if isinstance(dataset, str | bytes | Mapping) or not (
        isinstance(dataset, Iterable) or hasattr(dataset, "__getitem__")
    ):
        raise TypeError(f"expected mappings, a DataFrame or a Hugging Face dataset, not a {type(dataset).__name__}")
    return map(_without_nulls, dataset) if drop_missing and hasattr(dataset, "column_names") else iter(dataset)


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {key: _without_nulls(child) for key, child in value.items() if child is not None}


def _chunks(items: Iterator[Any]) -> Iterator[list[Any]]:
    return iter(lambda: list(itertools.islice(items, _CHUNK_ROWS)), [])


def spool_rows(dataset: Any, spool: IO[bytes]) -> Iterator[Packed]:
    """Read all of `dataset` now. Each field gets one dtype that suits all its rows."""
    dtypes: dict[FieldPath, set[str]] = {}
    sizes = []
    for number, chunk in enumerate(_chunks(records(dataset, drop_missing=False))):
        for packed in _pack_chunk(chunk, number * _CHUNK_ROWS):
            for leaf in packed[0].leaves:
                dtypes.setdefault(leaf.path, set()).add(leaf.dtype)
            sizes.append(spool.write(codec.encode(Rows(*packed))))
    spool.seek(0)

    def unified(size: int) -> Packed:
        rows = codec.decode(spool.read(size), "the temporary copy of the dataset")
        packed = rows.schema, rows.records
        schema = Schema.of(leaf._replace(dtype=common_dtype(dtypes[leaf.path])) for leaf in packed[0].leaves)
        return schema, packing.repack(packed, schema)

    return map(unified, sizes)


def _pack_chunk(chunk: list[Any], first: int) -> list[Packed]:
    try:
        return list(filter(None, [pack_rows(chunk)]))
    except (TypeError, ValueError):
        parts = []  # the rows differ in shape, which is fine, or one of them is bad
    for number, row in enumerate(chunk, first):
        try:
            parts.append(pack_row(row))
        except (TypeError, ValueError) as error:
            raise type(error)(f"row {number} of the dataset: {error}") from None
    return parts


def spool_tasks(dataset: Any, spool: IO[bytes]) -> Iterator[list[list[Any]]]:
    for chunk in _chunks(records(dataset, drop_missing=True)):
        spool.write(json.dumps(task_columns(chunk)).encode() + b"\n")
    spool.seek(0)
    return map(json.loads, spool)


def task_columns(tasks: Any) -> list[list[Any]]:
    """The `model_version` and the JSON text of each task."""
    versions, texts = [], []
    for task in records(tasks, drop_missing=True):
        if not isinstance(task, Mapping):
            raise TypeError(f"a task must be a mapping, such as {{'id': 'CartPole-v1'}}, not a {type(task).__name__}")
        plain = _plain(task, "task", 0)
        version = plain.get("model_version")
        versions.append(int(version) if isinstance(version, int | float) and abs(version) < 2**63 else None)
        texts.append(json.dumps(plain))
        if len(texts[-1]) > codec.MAX_HEADER_BYTES:
            raise ValueError(f"a task as JSON is past the limit of {codec.MAX_HEADER_BYTES:,} bytes")
    return [versions, texts]


def _plain(value: Any, where: str, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"{where} is nested more than {MAX_DEPTH} deep")
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        value = value.tolist()
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise TypeError(f"the keys of {where} must be strings, which is all that JSON has")
        return {key: _plain(child, f"{where}[{key!r}]", depth + 1) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(child, f"{where}[{at}]", depth + 1) for at, child in enumerate(value)]
    if not isinstance(value, str | int | float | None):
        raise TypeError(f"{where} is a {type(value).__name__}, which JSON cannot hold")
    return value
