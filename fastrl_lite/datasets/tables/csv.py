"""CSV and TSV, with the columns' names in the first line.

pandas would pad a row that is cut short, and take an extra cell for an index, so `csv` splits the rows and NumPy
reads the numbers.
"""

import csv
import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

import numpy as np

from fastrl_lite.data.display import counted
from fastrl_lite.datasets.tables.base import Chunk, DatasetError, StampedFile, Table, Unreadable, Values
from fastrl_lite.datasets.tables.cells import array_of, objects_of
from fastrl_lite.datasets.tables.text import read_lines

MAX_LINE_LENGTH = 8 << 20
_SEPARATORS = ",\t;|"
_CHUNK_CELLS = 1 << 16
_CHUNK_LENGTH = 1 << 22
_FLAGS = {"true": True, "false": False}
_GAPPED_FLAGS = {"true": "1", "false": "0", "": "nan"}


class CsvTable(Table):
    is_text = keeps_numbers_as_written = True

    def __init__(self, path: str) -> None:
        self._file = StampedFile(path)
        first_line = next((line for line in read_lines(path, MAX_LINE_LENGTH) if line.strip()), "")
        self._separator = max(_SEPARATORS, key=first_line.count)
        # Elsewhere a blank that begins a cell is part of its text, as it often is of a model's response.
        self._is_padded = f"{self._separator} " in first_line
        _, cells = next(self._read_records(), (0, []))
        names = [cell.strip() for cell in cells]
        self._unnamed = {f"column {at + 1}" for at, name in enumerate(names) if not name}
        super().__init__(path, [name or f"column {at + 1}" for at, name in enumerate(names)])
        repeated = [name for name, count in Counter(self.names).items() if count > 1]
        if repeated:
            raise DatasetError(f"{path} has several columns named {repeated[0]!r}. Its first line must be the header")

    def read(self, names: Sequence[str], start: int = 0, texts: Collection[str] = ()) -> Iterator[Chunk]:
        positions = {name: at for at, name in enumerate(self.names)}
        first = 0
        for lines, records in self._read_blocks():
            if first + len(records) > start:
                cells = list(zip(*records))
                columns = {name: self._values(name, cells[positions[name]], name in texts) for name in names}
                yield Chunk(first, len(records), columns, lines)
            first += len(records)

    def _values(self, name: str, cells: Sequence[str], is_text: bool) -> Values:
        if name in self._unnamed:
            return Unreadable("has no name")
        if is_text:
            return objects_of(cells)
        return _parse(cells)

    def _read_blocks(self) -> Iterator[tuple[list[int], list[list[str]]]]:
        records = self._read_records()
        next(records, None)
        lines: list[int] = []
        block: list[list[str]] = []
        length = 0
        for line, cells in records:
            if len(cells) != len(self.names):
                raise self._uneven_row(line, len(cells))
            lines.append(line)
            block.append(cells)
            length += sum(map(len, cells))
            if len(block) * len(cells) >= _CHUNK_CELLS or length >= _CHUNK_LENGTH:
                yield lines, block
                lines, block, length = [], [], 0
        if block:
            yield lines, block

    def _read_records(self) -> Iterator[tuple[int, list[str]]]:
        """Those that are not empty, each with its line."""
        path = self._file.checked_path()
        reader = csv.reader(
            read_lines(path, MAX_LINE_LENGTH), delimiter=self._separator, skipinitialspace=self._is_padded, strict=True
        )
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise DatasetError(f"{path}, line {reader.line_num}: this is not CSV, or is cut short: {error}") from error

    def _uneven_row(self, line: int, count: int) -> DatasetError:
        cause = f"it ends before column {self.names[count]!r}" if count < len(self.names) else "it has too many"
        return DatasetError(
            f"{self.label}, line {line}: the row has {counted(count, 'cell')} and the header {len(self.names)}: {cause}"
        )


def _parse(cells: Sequence[str]) -> Values:
    """Integers, floats, flags or JSON lists if all cells are, and otherwise the text."""
    numbers = _parse_numbers(cells)
    if numbers is not None:
        return numbers
    stripped = [cell.strip() for cell in cells]
    if "" not in stripped:
        parsed = _parse_flags_or_lists(stripped)
        return objects_of(cells) if parsed is None else parsed
    with_nans = _parse_numbers([_GAPPED_FLAGS.get(cell.lower(), cell) for cell in stripped])
    if with_nans is None and _parse_flags_or_lists(list(filter(None, stripped))) is None:
        return objects_of(cells)  # text, of which some is empty
    return Unreadable("has no value", stripped.index(""), with_nans)


def _parse_flags_or_lists(cells: list[str]) -> Values | None:
    with suppress(KeyError):
        return np.array([_FLAGS[cell.lower()] for cell in cells])
    if cells[0].startswith("["):
        with suppress(ValueError, RecursionError):
            return array_of([json.loads(cell) for cell in cells])
    return None


def _parse_numbers(cells: Sequence[str]) -> np.ndarray | None:
    for dtype in (np.int64, np.float64):
        with suppress(ValueError, OverflowError):
            numbers = np.array(cells, dtype)
            return None if "_" in "".join(cells) else numbers  # Python reads the name 1_2 as twelve
    return None
