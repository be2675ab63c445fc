"""Appending rows to a JSON Lines file that other processes append to as well.

An append holds the file's lock throughout. It first mends the file's end, which a killed writer may have left cut, and
repeats its header unless that is already the latest. If it fails, the file is left as it was.
"""

import json
import os
from typing import NamedTuple

from fastrl_lite._files import File, reported
from fastrl_lite.data import codec
from fastrl_lite.data.rows import Rows
from fastrl_lite.errors import StorageError
from fastrl_lite.stores.jsonl import values as json_values
from fastrl_lite.stores.jsonl.entries import MAX_LINE_BYTES
from fastrl_lite.stores.jsonl.file import Content, Stamp, as_only_writer, replace_end
from fastrl_lite.stores.jsonl.reader import MARK, check_first_entry
from fastrl_lite.stores.jsonl.text import Layout, TextFormat, is_cut, split_unended_line

_LOOK_BACK_BYTES = 1 << 20  # how far an append looks for the header in force, before it repeats its own
_KEPT_OF_CUT_LINE = 10_000
_WIDEST_CODE_UNIT = 4  # of UTF-32: text can be decoded from any multiple of this
_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class _LastAppend(NamedTuple):
    header: str
    encoding: str
    stamp: Stamp


class JsonWriter:
    def __init__(self, path: str) -> None:
        self._path = path
        self._last_append: _LastAppend | None = None

    def append(self, rows: Rows) -> None:
        if MARK in rows.schema.fields:
            raise ValueError(f"field {MARK!r} has the name that marks a file's headers; give it another")
        header = _dumps({MARK: codec.VERSION, "fields": rows.schema.to_json()})
        lines = [_dumps(row) for row in json_values.to_objects(rows)]
        if max(map(len, lines)) >= MAX_LINE_BYTES:
            raise _too_long(max(enumerate(lines), key=lambda numbered: len(numbered[1])))
        if not self._knows_file():
            check_first_entry(self._path)
        text = "\n".join(lines) + "\n"
        as_only_writer(self._path, lambda file: self._append_text(file, header, text))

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
            if text_format.layout not in (Layout.BLANK, Layout.LINES):
                raise StorageError(f"{self._path} is not JSON Lines, so rows cannot be appended: convert it to .jsonl")
            encoding = text_format.encoding
            offset, opening = _plan_opening(content, text_format, header)
        replace_end(file, offset, (opening + text).encode(encoding))
        self._last_append = _LastAppend(header, encoding, Stamp.of(file))


def _too_long(numbered_line: tuple[int, str]) -> ValueError:
    row, line = numbered_line
    sizes = {name: len(_dumps(value)) for name, value in json.loads(line).items()}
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
