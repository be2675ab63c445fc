"""The base of tables that are whole arrays, perhaps of unequal lengths, and such tables in memory."""

import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeGuard

import numpy as np
import torch

from fastrl_lite.data.cells import as_numpy, ragged_cells
from fastrl_lite.data.dataframe import dataframe_gamma
from fastrl_lite.data.ragged import Ragged
from fastrl_lite.tables.base import (
    CHUNK_BYTES,
    MAX_ROW_BYTES,
    Chunk,
    DatasetError,
    Table,
    Unreadable,
    Values,
    cut_values,
    unequal_length,
)
from fastrl_lite.tables.cells import array_of, flatten_names, split_dicts

if TYPE_CHECKING:
    import pandas as pd

_MAX_CHUNK_ROWS = 1 << 16
_MAX_BLOCK_BYTES = 512 << 20


class Header(NamedTuple):
    """What is known of an array before it is read."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


class Sliceable(Protocol):
    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


class ChunkedArray:
    """Reads whole stored chunks and caches the unused rows, so that each chunk is decompressed once."""

    def __init__(self, read: Callable[[int, int], np.ndarray], header: Header, chunk_rows: int) -> None:
        self._read = read
        self._length = header.shape[0]
        self._block_rows = chunk_rows if chunk_rows * header.row_bytes <= _MAX_BLOCK_BYTES else 1
        self._start = 0
        self._held = np.empty((0, *header.shape[1:]), header.dtype)

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self._length)
        held = self._held[start - self._start :] if start >= self._start else self._held[:0]
        if len(held) < stop - start:
            fresh = self._read(start + len(held), min(self._length, stop + -stop % self._block_rows))
            held = np.concatenate([held, fresh]) if len(held) else fresh
        self._start, self._held = start, held
        return held[: stop - start]


class ArrayTable(Table):
    nests_by_slash = True

    def __init__(self, label: str, headers: Mapping[str, Header | Unreadable]) -> None:
        super().__init__(label, list(headers))
        self.headers = {name: _checked(header) for name, header in headers.items()}
        self.scalars = {name: header for name, header in headers.items() if _is_scalar(header)}

    @abstractmethod
    def open_arrays(self, names: Sequence[str]) -> AbstractContextManager[Mapping[str, Sliceable]]:
        """The arrays of these columns, which must have a `Header`. Looking one up may read it."""

    def is_uniform(self, name: str) -> bool:
        header = self.headers[name]
        return isinstance(header, Unreadable) or header.dtype.kind not in "OSUT"

    def header(self, name: str) -> Header:
        """The header of a column that is needed, or an error if it is unreadable."""
        header = self.headers[name]
        if isinstance(header, Unreadable):
            raise self.error(Chunk(0, 0, {}), name, header)
        return header

    def load(self, name: str) -> np.ndarray:
        self.header(name)
        with self.open_arrays([name]) as arrays:
            return arrays[name][:]

    def load_values(self, names: Sequence[str]) -> np.ndarray:
        """The values of arrays that hold one number each."""
        if odd := next((name for name in names if name not in self.scalars), None):
            raise DatasetError(f"{self.label}: {odd!r} must be one number")
        with self.open_arrays(names) as arrays:
            return np.array([np.asarray(arrays[name]).item() for name in names])

    def read(self, names: Sequence[str], start: int = 0, texts: Collection[str] = ()) -> Iterator[Chunk]:
        headers, faults = self._split_by_length(names)
        row_bytes = sum(header.row_bytes for header in headers.values())
        step = max(1, min(_MAX_CHUNK_ROWS, CHUNK_BYTES // max(1, row_bytes)))
        count = self.header(self.lead).shape[0]
        with self.open_arrays(list(headers)) as opened:
            arrays = {name: opened[name] for name in headers}
            for first in range(start, count, step):
                size = min(step, count - first)
                rows = slice(first, first + size)
                columns: dict[str, Values] = {name: arrays[name][rows] for name in headers}
                yield Chunk(first, size, columns | {name: cut_values(fault, rows) for name, fault in faults.items()})

    def peek(self, names: Sequence[str]) -> Chunk:
        """A first row for inference. Numbers are zeros of their dtype; only text and possible pictures are read."""
        headers, columns = self._split_by_length(names)
        for name, (shape, dtype) in headers.items():
            columns[name] = np.broadcast_to(np.zeros((), dtype), (1, *shape[1:]))
        others = [
            name
            for name, (shape, dtype) in headers.items()
            if dtype.kind not in "biufc" or (dtype == np.uint8 and len(shape) == 2)
        ]
        if others and (first := super().peek(others)) is not None:
            columns |= first.columns
        return Chunk(0, 1, columns)

    def _split_by_length(self, names: Sequence[str]) -> tuple[dict[str, Header], dict[str, Values]]:
        """The columns that have a value for each row, and what is wrong with the others."""
        count = self.header(self.lead).shape[0]
        headers: dict[str, Header] = {}
        faults: dict[str, Values] = {}
        for name in names:
            header = self.headers[name]
            if isinstance(header, Unreadable):
                faults[name] = header
            elif header.shape[0] != count:
                faults[name] = unequal_length(header.shape[0], self.lead, count)
            else:
                headers[name] = header
        return headers, faults


def _is_scalar(header: Header | Unreadable) -> TypeGuard[Header]:
    return isinstance(header, Header) and header.shape in ((), (1,)) and header.dtype.kind in "biuf"


def _checked(header: Header | Unreadable) -> Header | Unreadable:
    if isinstance(header, Unreadable):
        return header
    if not header.shape:
        return Unreadable("is one value, not one a row")
    if header.row_bytes > MAX_ROW_BYTES:
        return Unreadable(f"has {header.row_bytes:,} bytes a row, past the limit of {MAX_ROW_BYTES:,}")
    return header


class MemoryTable(ArrayTable):
    def __init__(self, label: str, columns: Mapping[str, Values]) -> None:
        self.columns = dict(columns)
        self._arrays = {name: values for name, values in columns.items() if isinstance(values, np.ndarray)}
        headers = {
            name: values if isinstance(values, Unreadable) else Header(values.shape, values.dtype)
            for name, values in columns.items()
        }
        super().__init__(label, headers)

    def open_arrays(self, names: Sequence[str]) -> AbstractContextManager[Mapping[str, Sliceable]]:
        return nullcontext(self._arrays)


def mapping_table(mapping: Mapping[str, object], label: str = "the mapping") -> MemoryTable:
    columns: dict[str, Values] = {}
    declared = {}
    for name, column in flatten_names(mapping):
        if isinstance(column, Ragged):
            cells, declared[name] = ragged_cells(column, (name,))
            column = as_numpy(cells, declared[name])
        parts = {name: column} if name in declared and isinstance(column, np.ndarray) else _columns_of(name, column)
        if not columns.keys().isdisjoint(parts):
            raise DatasetError(f"{label} has several columns named {name!r}")
        columns |= parts
    table = MemoryTable(label, columns)
    table.declared = declared
    return table


def dataframe_table(frame: "pd.DataFrame") -> MemoryTable:
    """An index that has a name counts as a column."""
    named_levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if named_levels:
        frame = frame.reset_index(named_levels)
    if frame.columns.has_duplicates:
        raise DatasetError(f"the DataFrame has several columns named {frame.columns[frame.columns.duplicated()][0]!r}")
    table = mapping_table({str(name): _series_values(series) for name, series in frame.items()}, "the DataFrame")
    table.gamma = dataframe_gamma(frame)
    return table


def _series_values(series: "pd.Series") -> np.ndarray:
    values: np.ndarray = series.to_numpy()
    return np.where(series.isna(), np.array(None), values) if values.dtype == object else values


def _columns_of(name: str, column: object) -> dict[str, Values]:
    if isinstance(column, torch.Tensor):
        column = (column.float() if column.dtype == torch.bfloat16 else column).numpy(force=True)
    if isinstance(column, np.ma.MaskedArray) and column.mask.any():
        return {name: Unreadable("has no value", int(np.nonzero(column.mask)[0][0]))}
    if not isinstance(column, list):
        array = np.asarray(column)
        if array.dtype != object or not array.ndim:
            return {name: array}
        column = array.tolist()
    assert isinstance(column, list)
    return {part: array_of(cells) for part, cells in split_dicts(name, column).items()}
