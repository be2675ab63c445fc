"""Batches from a JSON file.

Entries move through two queues: parsed, then decoded to rows, and then they are handed on. An entry leaves a queue
only once its next step has succeeded, so an error leaves the reader where it was, and no row before it is lost.
"""

import copy
import itertools
import math
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from fastrl_lite.data import codec
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.data.tree import flatten
from fastrl_lite.errors import StorageError
from fastrl_lite.stores.fields import gammas_differ
from fastrl_lite.stores.jsonl import values as json_values
from fastrl_lite.stores.jsonl.dtypes import DtypeSurvey
from fastrl_lite.tables.json.entries import BadEntry, CutLine, Entry, EntryCursor, JsonObject

MARK = "fastrl_lite"  # the key that tells our own lines from rows; its value is the format's version
# One number a step, in our rows and in other libraries' tables.
_SCALAR_NAMES = {"reward", "terminated", "truncated", "done", "terminal", "discount", "episode_id", "step_n"}
_COLUMNS_ADVICE = (
    "this one object may be a table of columns, or a single row of arrays. If it is columns, write a row a line, as "
    "pandas does with to_json(orient='records', lines=True). If it is one row, put it in a list: [{...}]"
)


class _DecodedRow(NamedTuple):
    line: int
    schema: Schema
    values: json_values.LeafValues
    nbytes: int  # once packed; measured only under a `max_bytes`


def check_first_entry(path: str) -> None:
    """Refuse a file that does not begin as rows do."""
    cursor = EntryCursor(path)
    entries = cursor.advance()
    if not entries:
        return
    line, value = entries[0]
    if isinstance(value, BadEntry):
        raise error_at(path, line, value.cause)
    if isinstance(value, dict) and MARK in value:
        codec.check_version(value[MARK], codec.VERSION, path)
    _refuse_columns(path, entries, cursor)


def _refuse_columns(path: str, first_entries: list[Entry], cursor: EntryCursor) -> None:
    """Refuse a file that is one object with, perhaps, many rows in it. `cursor` stands after `first_entries`."""
    if len(first_entries) != 1 or cursor.is_in_array():
        return
    line, value = first_entries[0]
    if not isinstance(value, dict) or MARK in value:
        return
    if _may_be_columns(value, path) and not copy.copy(cursor).advance():
        raise error_at(path, line, _COLUMNS_ADVICE)


def _may_be_columns(only_object: JsonObject, path: str) -> bool:
    """Whether the only object of a file may be a table of columns, and not one row."""
    if _is_numbered(only_object) and all(isinstance(value, dict) for value in only_object.values()):
        return True  # pandas' orient="index"
    if only_object and all(map(_is_numbered, only_object.values())):
        return True  # pandas' default
    lengths = _list_lengths(only_object)
    if any(name.removesuffix("s") in _SCALAR_NAMES for name in only_object):
        return min(lengths) > 1 or _share_keys(only_object)
    # A .jsonl file has a row a line by definition, and a .json file promises nothing.
    return path.lower().endswith(".json") and len(lengths) == 1 and min(lengths) > 1


def _is_numbered(value: object) -> bool:
    return isinstance(value, dict) and bool(value) and all(key.isdecimal() for key in value)


def _share_keys(columns: JsonObject) -> bool:
    """As the columns of a DataFrame do, whatever its index."""
    indexes = {tuple(column) if isinstance(column, dict) else () for column in columns.values()}
    return len(columns) > 1 and len(indexes) == 1 and () not in indexes


def _list_lengths(tree: JsonObject) -> set[int]:
    """Of all leaves; 0 for one that is no list."""
    try:
        return {len(leaf) if isinstance(leaf, list) else 0 for _, leaf in flatten(tree)}
    except ValueError:  # reported when it is read as a row
        return {0}


class RowCounter:
    """Counts the rows of a file that grows, without decoding them."""

    def __init__(self, path: str) -> None:
        self._cursor, self._count = EntryCursor(path), 0

    def count(self) -> int:
        while True:
            cursor = copy.copy(self._cursor)
            more = sum(isinstance(value, dict) and MARK not in value for _, value in cursor.advance())
            if cursor.offset == self._cursor.offset:
                return self._count
            self._cursor, self._count = cursor, self._count + more


class JsonReader:
    """Reads a file from its first row, and starts no chunk at or past `stop_offset`.

    A batch of more than one row is no larger than `max_bytes`. A last line that is cut short is skipped, with a
    warning, unless the file `must_be_whole`.
    """

    def __init__(
        self, path: str, stop_offset: float = math.inf, max_bytes: int | None = None, must_be_whole: bool = False
    ) -> None:
        self.rows_taken = 0
        self._path = path
        self._stop_offset = stop_offset
        self._max_bytes = max_bytes
        self._must_be_whole = must_be_whole
        self._cursor = EntryCursor(path)
        self._entries: deque[Entry] = deque()
        self._rows: deque[_DecodedRow] = deque()
        self._rows_bytes = 0
        self._header: Schema | None = None
        self._survey = DtypeSurvey()  # of the rows that come before any header
        self._last_surveyed_line = 0
        self._last_reported_cut = 0

    def take(self, size: int, allow_short: bool) -> Rows | None:
        """The next `size` rows, or fewer where the fields change. At the file's end, fewer only if `allow_short`."""
        is_whole = self._decode_batch(size)
        if not self._rows or not (is_whole or allow_short):
            return None
        schema = self._rows[0].schema
        candidates = itertools.islice(self._rows, self._count_fitting(size))
        batch, gamma = [], schema.gamma
        for row in candidates:
            if row.schema is not schema:
                if not row.schema.same_fields(schema) or gammas_differ(row.schema.gamma, gamma):  # joined files
                    break
                gamma = row.schema.gamma if gamma is None else gamma
            batch.append(row)
        rows = self._pack_batch(batch, schema).with_gamma(gamma)
        for _ in range(len(rows)):
            self._rows_bytes -= self._rows.popleft().nbytes
        self.rows_taken += len(rows)
        return rows

    def _count_fitting(self, size: int) -> int:
        """How many of the decoded rows the next batch has room for."""
        count = min(size, len(self._rows))
        if self._max_bytes is None:
            return count
        running_totals = itertools.accumulate(row.nbytes for row in itertools.islice(self._rows, count))
        return max(1, sum(total <= self._max_bytes for total in running_totals))

    def _has_room(self) -> bool:
        """Whether the decoded rows leave room for another of their fields."""
        if self._max_bytes is None or not self._rows:
            return True
        return self._rows_bytes + self._rows[0].schema.row_bytes <= self._max_bytes

    def _decode_batch(self, size: int) -> bool:
        """Decode until the batch is full or the fields change. False if the file ends first."""
        rows = self._rows
        while len(rows) < size and self._has_room():
            if rows and not rows[-1].schema.same_fields(rows[0].schema):
                break
            if not self._decode_next():
                return False
        return True

    def _decode_next(self) -> bool:
        """Deal with one more entry. False at the file's present end."""
        if not self._entries and self._cursor.offset < self._stop_offset:
            self._read_entries()
        if not self._entries:
            return False
        line, value = self._entries[0]
        if isinstance(value, BadEntry):
            raise error_at(self._path, line, value.cause)
        if isinstance(value, CutLine):
            if self._must_be_whole:
                raise error_at(self._path, line, value.cause)
            self._report_cut(line)
            self._entries.popleft()
            return False
        try:
            if MARK in value:
                self._read_marked(line, value)
            else:
                row = self._decode_row(line, value)
                self._rows.append(row)
                self._rows_bytes += row.nbytes
        except (ValueError, RecursionError) as error:
            raise error_at(self._path, line, error) from error
        self._entries.popleft()
        return True

    def _read_entries(self) -> None:
        cursor = copy.copy(self._cursor)
        entries = cursor.advance()
        if not self._cursor.offset:
            _refuse_columns(self._path, entries, cursor)
        self._cursor = cursor
        self._entries.extend(entries)

    def _read_marked(self, line: int, marked: JsonObject) -> None:
        codec.check_version(marked[MARK], codec.VERSION, f"{self._path}, line {line},")
        if "cut" in marked:
            self._report_cut(line)
        else:
            self._header = Schema.from_json(marked.get("fields"), marked.get("gamma"))

    def _report_cut(self, line: int) -> None:
        if line != self._last_reported_cut:  # a cut line is met at each read, and again as the note that replaces it
            self._last_reported_cut = line
            warnings.warn(f"{self._path}, line {line}: it was cut short, and is skipped", stacklevel=2)

    def _decode_row(self, line: int, row: JsonObject) -> _DecodedRow:
        if self._header is not None:
            schema, values = self._header, json_values.declared_values(row, self._header)
        else:
            if line > self._last_surveyed_line:
                self._survey_ahead()
            schema, values = self._survey.describe(row)
        nbytes = 0 if self._max_bytes is None else json_values.packed_size(values, schema)
        return _DecodedRow(line, schema, values, nbytes)

    def _survey_ahead(self) -> None:
        """See all rows up to the first header, so that dtypes do not depend on where reads are cut."""
        last_line = self._last_surveyed_line
        for line, value in self._entries_ahead():
            if not isinstance(value, dict) or MARK in value:
                break
            with suppress(ValueError):  # reported when a read gets there
                self._survey.observe(value)
            last_line = line
        self._last_surveyed_line = last_line

    def _entries_ahead(self) -> Iterator[Entry]:
        yield from self._entries
        cursor = copy.copy(self._cursor)
        for entries in iter(cursor.advance, []):
            yield from entries

    def _pack_batch(self, batch: list[_DecodedRow], schema: Schema) -> Rows:
        try:
            return json_values.from_values([row.values for row in batch], schema)
        except ValueError:
            for row in batch:  # one at a time, to find the line that does not fit
                try:
                    json_values.from_values([row.values], schema)
                except (ValueError, RecursionError) as error:
                    raise error_at(self._path, row.line, error) from error
            raise


def error_at(path: str, line: int, cause: object) -> StorageError:
    return StorageError(f"{path}, line {line}: {cause}")
