"""JSON and JSON Lines. Each object is a row, or each is a batch with a list for every column."""

import os
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from fastrl_lite.tables.base import (
    Chunk,
    DatasetError,
    StampedFile,
    Table,
    Unreadable,
    Values,
    check_column_count,
    is_gzipped,
    read_lines,
    unequal_length,
)
from fastrl_lite.tables.cells import array_of, flatten_names, objects_of, split_dicts
from fastrl_lite.tables.json.entries import MAX_LINE_BYTES, EntryCursor, JsonObject

_REWARDS = ("reward", "rewards", "rew", "rews")
_SPARSEST = 32  # cells for each value, in a table of more than:
_FEW_CELLS = 1 << 18


def first_object(path: str) -> JsonObject:
    """An empty one, if there is none."""
    with unzipped(StampedFile(path)) as plain_path:
        return next((value for block in _read_objects(plain_path, path) for _, value in block), {})


def is_batch(value: JsonObject) -> bool:
    """A row has a plain number or text somewhere, such as its reward or its episode. RLlib names its batches."""
    if value.get("type") == "SampleBatch" or any(isinstance(value.get(name), list) for name in _REWARDS):
        return True
    parts = [part for _, part in flatten_names(_with_lists(value)) if part is not None]
    return bool(parts) and all(isinstance(part, list) for part in parts)


def list_columns(value: JsonObject, is_batch: bool) -> dict[str, object]:
    """A row's value in each column, or a batch's list of them."""
    if not is_batch:
        return dict(flatten_names(value))
    columns: dict[str, object] = {}
    for name, cells in flatten_names(_with_lists(value)):
        columns |= split_dicts(name, cells) if isinstance(cells, list) else {name: cells}
    return columns


def _with_lists(batch: JsonObject) -> JsonObject:
    """By default, pandas writes a column as a dict from its index to its cells."""
    indexes = {tuple(column) if isinstance(column, dict) else () for column in batch.values()}
    if len(indexes) != 1 or not "".join(indexes.pop()).isdecimal():
        return batch
    return {name: list(column.values()) for name, column in batch.items() if isinstance(column, dict)}


class JsonTable(Table):
    is_text = True

    def __init__(self, path: str, has_batches: bool) -> None:
        self._file = StampedFile(path)
        self.has_batches = has_batches
        names: dict[str, object] = {}
        self._object_count = self._value_count = 0
        for block in self._read_blocks():  # all of them, since a flag may be written only where it is set
            for _, columns in block:
                names |= columns
                self._object_count += 1
                self._value_count += len(columns)
            check_column_count(path, len(names))
        super().__init__(path, list(names))

    def read(self, names: Sequence[str], start: int = 0, texts: Collection[str] = ()) -> Iterator[Chunk]:
        if len(names) * self._object_count > max(_FEW_CELLS, _SPARSEST * self._value_count):
            raise DatasetError(f"{self.label} has {len(names):,} keys, most of them in few rows. Name those in drop=")
        first = 0
        for lines, columns in self._read_batches(names) if self.has_batches else self._read_rows(names):
            if first + len(lines) > start and lines:
                values = {name: _values(cells, name in texts) for name, cells in columns.items()}
                yield Chunk(first, len(lines), values, lines)
            first += len(lines)

    def _read_rows(self, names: Sequence[str]) -> Iterator[tuple[list[int], dict[str, list[object] | Unreadable]]]:
        for block in self._read_blocks():
            yield [line for line, _ in block], {name: [row.get(name) for _, row in block] for name in names}

    def _read_batches(self, names: Sequence[str]) -> Iterator[tuple[list[int], dict[str, list[object] | Unreadable]]]:
        for block in self._read_blocks():
            for line, batch in block:
                lead = batch.get(self.lead)
                if not isinstance(lead, list):
                    raise DatasetError(f"{self.label}, line {line}: column {self.lead!r} is no list, as a batch's are")
                yield [line] * len(lead), {name: self._batch_cells(batch.get(name), len(lead)) for name in names}

    def _batch_cells(self, cells: object, count: int) -> list[object] | Unreadable:
        if cells is None:
            return [None] * count
        if isinstance(cells, str):
            return Unreadable("is one text for a whole batch. If that is a compressed pickle, it is never loaded")
        if not isinstance(cells, list):
            return Unreadable("is one value for a whole batch, not one a row")
        return cells if len(cells) == count else unequal_length(len(cells), self.lead, count)

    def _read_blocks(self) -> Iterator[list[tuple[int, dict[str, object]]]]:
        with unzipped(self._file) as path:
            for block in _read_objects(path, self._file.path):
                yield [(line, list_columns(value, self.has_batches)) for line, value in block]


def _values(cells: list[object] | Unreadable, is_text: bool) -> Values:
    if isinstance(cells, Unreadable):
        return cells
    return objects_of(cells) if is_text else array_of(cells)


def _read_objects(path: str, label: str) -> Iterator[list[tuple[int, JsonObject]]]:
    for entries in iter(EntryCursor(path).advance, []):
        block = []
        for line, value in entries:
            if not isinstance(value, dict):
                raise DatasetError(f"{label}, line {line}: {value.cause}")
            block.append((line, value))
        yield block


@contextmanager
def unzipped(file: StampedFile) -> Iterator[str]:
    """The path of the plain text, which the stores' JSON parser needs to seek in."""
    path = file.checked_path()
    if not is_gzipped(path):
        yield path
        return
    owner = os.getpid()
    descriptor, plain_path = tempfile.mkstemp(suffix=".jsonl")
    try:
        with open(descriptor, "w", encoding="utf-8", newline="") as plain:
            plain.writelines(read_lines(path, MAX_LINE_BYTES))
        yield plain_path
    finally:
        if os.getpid() == owner:  # a forked child gets here too, as it drops the pass that it inherited
            os.unlink(plain_path)
