"""CSV and TSV, with the columns' names in the first line.

pandas would pad a row that is cut short, and take an extra cell for an index, so `csv` splits the rows and NumPy
reads the numbers.
"""

import csv
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

import numpy as np

from fastrl_lite.data.display import counted
from fastrl_lite.tables.base import Chunk, DatasetError, StampedFile, Table, Unreadable, Values, read_lines, with_gaps
from fastrl_lite.tables.cells import array_of, objects_of

MAX_LINE_LENGTH = 8 << 20
_SEPARATORS = ",\t;|"
_CHUNK_CELLS = 1 << 16
_CHUNK_ROWS = 128  # at least, or in a wide file the cost of a column would outweigh that of its cells
_CHUNK_LENGTH = 1 << 24
_FLAGS = {"true": True, "false": False}
_ZERO_PADDED = re.compile(r",[ +-]*0\d+ *,")
_PRINTED_LIST = re.compile(r"(array\(|tensor\()?\[")
_ELIDED = re.compile(r"[\d.\]],?\s+\.\.\.,?\s+[-\d\[]")
# From an array as NumPy or torch prints it, to JSON.
_TO_JSON = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r",\s*dtype=[\w.]+|\b(array|tensor|np\.\w+)\(|\)", ""),
        (r"(?<=[^\s\[,])\s+(?=[^\s\],])", ","),
        (r"(?<=\d)\.(?!\d)", ".0"),
        ("True", "true"),
        ("False", "false"),
        ("nan", "NaN"),
        ("inf", "Infinity"),
    )
]


class CsvTable(Table):
    is_text = keeps_numbers_as_written = True

    def __init__(self, path: str) -> None:
        self._file = StampedFile(path)
        first_line = next((line for line in read_lines(path, MAX_LINE_LENGTH) if line.strip()), "")
        is_tsv = path.lower().endswith((".tsv", ".tsv.gz")) and "\t" in first_line
        self._separator = "\t" if is_tsv else max(_SEPARATORS, key=first_line.count)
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
            if len(block) >= max(_CHUNK_ROWS, _CHUNK_CELLS // len(cells)) or length >= _CHUNK_LENGTH:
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
        last_line = 0
        try:
            for cells in reader:
                if self._separator == "\t" and reader.line_num > last_line + 1:
                    self._check_quotes(cells, last_line + 1)
                last_line = reader.line_num
                if any(map(str.strip, cells)):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise DatasetError(f"{path}, line {reader.line_num}: this is not CSV, or is cut short: {error}") from error

    def _check_quotes(self, cells: list[str], line: int) -> None:
        """Many programs write TSV with no quoting, and there a quote that begins a cell is only a character."""
        if any("\t" in cell and ("\n" in cell or "\r" in cell) for cell in cells):
            raise DatasetError(
                f"{self.label}, line {line}: a quote opens a cell that takes in tabs and further lines, which may be "
                "rows of their own. Double the quote and put quotes around its cell, or save the file as CSV"
            )

    def _uneven_row(self, line: int, count: int) -> DatasetError:
        cause = f"it ends before column {self.names[count]!r}" if count < len(self.names) else "it has too many"
        return DatasetError(
            f"{self.label}, line {line}: the row has {counted(count, 'cell')} and the header {len(self.names)}: {cause}"
        )


def _parse(cells: Sequence[str]) -> Values:
    """Integers, floats, flags or arrays if all cells are, and otherwise the text."""
    numbers = _parse_numbers(cells)
    if numbers is not None:
        return numbers
    filled = [cell.strip() for cell in cells if cell.strip()]
    if len(filled) == len(cells):
        parsed = _parse_flags_or_lists(filled)
        return objects_of(cells) if parsed is None else parsed
    numbers = _parse_numbers(filled)
    parsed = _parse_flags_or_lists(filled) if numbers is None else numbers
    if parsed is None:
        return objects_of(cells)  # text, of which some is empty
    return with_gaps(np.array([not cell.strip() for cell in cells]), parsed)


def _parse_flags_or_lists(cells: list[str]) -> Values | None:
    with suppress(KeyError):
        return np.array([_FLAGS[cell.lower()] for cell in cells])
    if not _PRINTED_LIST.match(cells[0]):
        return None
    with suppress(ValueError, RecursionError):
        return array_of([json.loads(cell) for cell in cells])
    lists = []
    for row, cell in enumerate(cells):
        try:
            lists.append(_parse_printed_array(cell))
        except (ValueError, RecursionError):
            elided = Unreadable("is an array of which NumPy left out a part: save it with tolist()", row)
            return elided if _ELIDED.search(cell) else None
    return array_of(lists)


def _parse_printed_array(cell: str) -> object:
    if "'" in cell or '"' in cell:
        raise ValueError("it holds text")
    for pattern, replacement in _TO_JSON:
        cell = pattern.sub(replacement, cell)
    return json.loads(cell)


def _parse_numbers(cells: Sequence[str]) -> np.ndarray | None:
    """Integers stay exact. Those with leading zeros, or past 64 bits, are names and not numbers."""
    try:
        try:
            numbers = np.array(cells, np.int64)
        except OverflowError:
            numbers = np.array([int(cell) for cell in cells], np.uint64)
    except OverflowError:
        return None
    except ValueError:
        try:
            numbers = np.array(cells, np.float64)
        except ValueError:
            return None
    text = ",".join(cells)
    is_name = "_" in text or (numbers.dtype.kind != "f" and _ZERO_PADDED.search(f",{text},"))  # Python reads 1_2 as 12
    return None if is_name else numbers
