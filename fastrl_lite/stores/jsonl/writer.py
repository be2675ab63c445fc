"""Appending rows to a JSON Lines file that other processes append to as well.

An append holds the file's lock throughout. It first mends the file's end, which a killed writer may have left cut, and
repeats its header unless that is already the latest. If it fails, the file is left as it was.

Rows must agree with the headers before them, so a writer first looks for those in whatever it did not write itself.
"""

import json
import os
import re
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fastrl_lite._files import File, reported
from fastrl_lite.data import codec
from fastrl_lite.data.cells import TEXT, item_of, sizes_in
from fastrl_lite.data.merged import joint_gamma
from fastrl_lite.data.rows import Rows, check_row_sizes
from fastrl_lite.data.schema import Schema
from fastrl_lite.data.values import NUMPY_DTYPES, is_inexact
from fastrl_lite.errors import StorageError
from fastrl_lite.stores.fields import fit_next_step_n
from fastrl_lite.stores.jsonl import values as json_values
from fastrl_lite.stores.jsonl.reader import MARK, check_first_entry
from fastrl_lite.tables.json.entries import MAX_LINE_BYTES, landmark_at
from fastrl_lite.tables.json.file import Content, Stamp, as_only_writer, read_settled, replace_end
from fastrl_lite.tables.json.text import BLANKS, JsonForm, TextFormat, is_cut, split_unended_line

_LOOK_BACK_BYTES = 1 << 20  # how far an append looks for the header in force, before it repeats its own
_MOST_GROWTH = 5  # of `_least_growth`
_KEPT_OF_CUT_LINE = 10_000
_WIDEST_CODE_UNIT = 4  # of UTF-32: text can be decoded from any multiple of this
_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class _LastAppend(NamedTuple):
    header: str
    encoding: str
    stamp: Stamp


class _Headers(NamedTuple):
    """What a file's headers say, up to `offset`."""

    offset: int = 0
    landmark: bytes = b""  # the bytes just before `offset`, which another file would not have there
    schema: Schema | None = None  # the latest
    gammas: frozenset[float] = frozenset()

    def extended(self, content: Content) -> "_Headers":
        """Up to the last whole line of `content`."""
        if landmark_at(content, self.offset) != self.landmark:
            return _Headers().extended(content)
        if self.offset == content.size:
            return self
        headers, text_format = self, TextFormat.of(content)
        offset = max(self.offset, text_format.start)
        with text_format.open(content, offset) as stream:
            while text := stream.read(_LOOK_BACK_BYTES) + stream.readline(MAX_LINE_BYTES):
                for line in _marked_lines(text):
                    with suppress(ValueError, RecursionError, LookupError, TypeError):  # a row, or a reader's to report
                        marked = json.loads(line.strip(BLANKS))
                        if MARK in marked:
                            headers = headers.including(Schema.from_json(marked["fields"], marked.get("gamma")))
                if text.endswith("\n"):
                    offset = stream.tell()
        return headers._replace(offset=offset, landmark=landmark_at(content, offset))

    def including(self, schema: Schema) -> "_Headers":
        gammas = self.gammas if schema.gamma is None else self.gammas | {schema.gamma}
        return self._replace(schema=schema, gammas=gammas)

    def admit(self, rows: Rows, path: str) -> Rows:
        """Refuse rows that cannot follow those in the file, or make them fit."""
        if rows.schema.gamma is not None:
            joint_gamma([*self.gammas, rows.schema.gamma], path)
        return fit_next_step_n(rows, self.schema)


class JsonWriter:
    def __init__(self, path: str) -> None:
        self._path = path
        self._last_append: _LastAppend | None = None
        self._headers = _Headers()

    def latest_schema(self) -> Schema | None:
        """That of the last header which this writer knows of. A new writer first reads them all, with no lock."""
        if not self._knows_file():
            check_first_entry(self._path)
            self._headers = read_settled(self._path, self._headers.extended)
        return self._headers.schema

    def append(self, rows: Rows) -> None:
        if MARK in rows.schema.fields:
            raise ValueError(f"field {MARK!r} has the name that marks a file's headers; give it another")
        _check_can_fit(rows)
        self.latest_schema()
        expected = rows
        with suppress(ValueError):  # what counts is the check under the lock
            expected = self._headers.admit(rows, self._path)
        encoded = _encode(expected)

        def append_in_turn(file: File) -> None:
            self._headers = self._headers.extended(Content(file, file.size()))
            admitted = self._headers.admit(rows, self._path)
            self._append_text(file, *(encoded if admitted.schema is expected.schema else _encode(admitted)))
            content = Content(file, file.size())
            self._headers = self._headers.including(admitted.schema)._replace(
                offset=content.size, landmark=landmark_at(content, content.size)
            )

        as_only_writer(self._path, append_in_turn)

    def _knows_file(self) -> bool:
        """Whether the file at the path is the one that this writer last appended to."""
        if self._last_append is None:
            return False
        with reported(self._path):
            status = os.stat(self._path)
        stamp = self._last_append.stamp
        return status.st_ino == stamp.inode and status.st_size >= stamp.size

    def _append_text(self, file: File, header: str, text: str) -> None:
        last = self._last_append
        stamp = Stamp.of(file)
        if last is not None and last.header == header and last.stamp == stamp:
            encoding = last.encoding  # nobody has written since, so the file's end is as we left it
            offset, opening = stamp.size, ""
        else:
            content = Content(file, stamp.size)
            text_format = TextFormat.of(content)
            if text_format.form not in (JsonForm.BLANK, JsonForm.LINES):
                raise StorageError(f"{self._path} is not JSON Lines, so rows cannot be appended: convert it to .jsonl")
            encoding = text_format.encoding
            offset, opening = _plan_opening(content, text_format, header)
        replace_end(file, offset, (opening + text).encode(encoding))
        self._last_append = _LastAppend(header, encoding, Stamp.of(file))


def _encode(rows: Rows) -> tuple[str, str]:
    """The header, and the lines below it."""
    gamma = {} if rows.schema.gamma is None else {"gamma": rows.schema.gamma}
    lines = [_dumps(row) for row in json_values.to_objects(rows)]
    if max(map(len, lines)) >= MAX_LINE_BYTES:
        row, line = max(enumerate(lines), key=lambda numbered: len(numbered[1]))
        raise _too_long(row, {name: len(_dumps(value)) for name, value in json.loads(line).items()})
    return _dumps({MARK: codec.VERSION, **gamma, "fields": rows.schema.to_json()}), "\n".join(lines) + "\n"


def _check_can_fit(rows: Rows) -> None:
    """Refuse a row that is sure to be too long before it is turned into text, which takes long and much memory."""
    check_row_sizes(rows, MAX_LINE_BYTES - 1, "a JSON file's limit")
    schema = rows.schema
    if schema.row_bytes * _MOST_GROWTH < MAX_LINE_BYTES and rows.cells is None:
        return
    lengths = {}
    for position, leaf in enumerate(schema.leaves):
        if leaf.varies:
            nbytes = sizes_in(schema.stubs(rows.records))[:, schema.cell_span(position)].sum(axis=1)
        else:
            nbytes = np.full(len(rows), leaf.nbytes)
        lengths[leaf.name] = nbytes * _least_growth(item_of(leaf.dtype).dtype if leaf.is_ragged else leaf.dtype)
    for row in np.flatnonzero(np.sum(list(lengths.values()), axis=0) >= MAX_LINE_BYTES):
        raise _too_long(int(row), {name: length[row] for name, length in lengths.items()})


def _least_growth(dtype: str) -> float:
    """Characters of JSON for each packed byte."""
    if dtype == TEXT:
        return 1
    return len("true," if dtype == "bool" else "0.0," if is_inexact(dtype) else "0,") / NUMPY_DTYPES[dtype].itemsize


def _marked_lines(text: str) -> list[str]:
    """Those that may be headers."""
    return [line for line in re.split("[\r\n]", text) if f'"{MARK}"' in line] if f'"{MARK}"' in text else []


def _too_long(row: int, sizes: dict[str, int]) -> ValueError:
    return ValueError(
        f"row {row} as JSON is past the limit of {MAX_LINE_BYTES:,} bytes, most of them in field "
        f"{max(sizes, key=sizes.__getitem__)!r}; use a database or a buffer"
    )


def _plan_opening(content: Content, text_format: TextFormat, header: str) -> tuple[int, str]:
    """The offset at which to write, and the text that must come before rows of this header."""
    offset, tail = _read_tail(content, text_format, _LOOK_BACK_BYTES)
    if "\n" not in tail:
        offset, tail = _read_tail(content, text_format, MAX_LINE_BYTES + 2 * _WIDEST_CODE_UNIT)
    lines, unended_line = split_unended_line(tail)
    if is_cut(unended_line, is_first=not lines):
        note = _dumps({MARK: codec.VERSION, "cut": unended_line.rstrip("\0")[:_KEPT_OF_CUT_LINE]})
        return text_format.offset_after(content, offset, lines), f"{note}\n{header}\n"
    opening = "\n" if unended_line else ""
    latest_mark = tail.rfind(f'"{MARK}"')
    is_in_force = latest_mark >= 0 and tail.startswith(header.removeprefix("{"), latest_mark)
    return content.size, opening if is_in_force else opening + header + "\n"


def _read_tail(content: Content, text_format: TextFormat, nbytes: int) -> tuple[int, str]:
    """About the last `nbytes` of the file's text, and the offset at which they begin."""
    skipped = max(0, content.size - nbytes - text_format.start)
    offset = text_format.start + skipped - skipped % _WIDEST_CODE_UNIT
    with text_format.open(content, offset) as stream:
        return offset, stream.read()
