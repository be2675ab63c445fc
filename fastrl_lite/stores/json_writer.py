"""Appending rows to a JSON Lines file that other processes append to as well.

An append holds the file's lock throughout. It first mends the file's end, which a killed writer may have left cut, and
repeats its header unless that is already the latest. If it fails, the file is cut back to where the rows began.
"""

import json
import os
from typing import NamedTuple

from fastrl_lite._files import File
from fastrl_lite.data.rows import Rows
from fastrl_lite.errors import StorageError
from fastrl_lite.stores import json_values
from fastrl_lite.stores.json_entries import MAX_LINE_BYTES
from fastrl_lite.stores.json_reader import MARK, VERSION, check_first_entry
from fastrl_lite.stores.json_text import Layout, TextFormat, is_cut, split_unended_line, under_lock

_LOOK_BACK_BYTES = 1 << 20  # how far an append looks for the header in force, before it repeats its own
_KEPT_OF_CUT_LINE = 10_000
_WIDEST_CODE_UNIT = 4  # of UTF-32: text can be decoded from any multiple of this
_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class _Stamp(NamedTuple):
    """Changes whenever anyone writes to the file."""

    inode: int
    size: int
    modified_ns: int

    @staticmethod
    def of(file: File) -> "_Stamp":
        status = os.fstat(file.descriptor)
        return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns)


class _LastAppend(NamedTuple):
    header: str
    encoding: str
    stamp: _Stamp


class JsonWriter:
    def __init__(self, path: str) -> None:
        self._path = path
        self._last_append: _LastAppend | None = None

    def append(self, rows: Rows) -> None:
        if MARK in rows.schema.fields:
            raise ValueError(f"field {MARK!r} has the name that marks a file's headers; give it another")
        header = _dumps({MARK: VERSION, "fields": rows.schema.to_json()})
        lines = [_dumps(row) for row in json_values.to_objects(rows)]
        if max(map(len, lines)) >= MAX_LINE_BYTES:
            raise ValueError(f"a row as JSON is past the limit of {MAX_LINE_BYTES:,} bytes; use a database or a buffer")
        if self._last_append is None:
            check_first_entry(self._path)
        text = "\n".join(lines) + "\n"
        under_lock(self._path, lambda file: self._append_text(file, header, text), writing=True)

    def _append_text(self, file: File, header: str, text: str) -> None:
        last = self._last_append
        if last is not None and last.header == header and last.stamp == _Stamp.of(file):
            encoding = last.encoding  # nobody has written since, so the file's end is as we left it
        else:
            text_format = TextFormat.of(file)
            if text_format.layout not in (Layout.BLANK, Layout.LINES):
                raise StorageError(f"{self._path} is not JSON Lines, so rows cannot be appended: convert it to .jsonl")
            encoding = text_format.encoding
            text = _prepare_end(file, text_format, header) + text
        _write_or_undo(file, text.encode(encoding))
        self._last_append = _LastAppend(header, encoding, _Stamp.of(file))


def _prepare_end(file: File, text_format: TextFormat, header: str) -> str:
    """Mend the file's end, and return the text that must come before rows of this header."""
    offset, tail = _read_tail(file, text_format, _LOOK_BACK_BYTES)
    if "\n" not in tail:
        offset, tail = _read_tail(file, text_format, MAX_LINE_BYTES + 2 * _WIDEST_CODE_UNIT)
    lines, unended_line = split_unended_line(tail)
    if is_cut(unended_line):
        os.ftruncate(file.descriptor, text_format.offset_after(file, offset, lines))
        note = _dumps({MARK: VERSION, "cut": unended_line[:_KEPT_OF_CUT_LINE]})
        _write_or_undo(file, f"{note}\n".encode(text_format.encoding))
        return header + "\n"
    opening = "\n" if unended_line else ""
    latest_mark = tail.rfind(f'"{MARK}"')
    is_in_force = latest_mark >= 0 and tail.startswith(header.removeprefix("{"), latest_mark)
    return opening if is_in_force else opening + header + "\n"


def _read_tail(file: File, text_format: TextFormat, nbytes: int) -> tuple[int, str]:
    """About the last `nbytes` of the file's text, and the offset at which they begin."""
    skipped = max(0, file.size() - nbytes - text_format.start)
    offset = text_format.start + skipped - skipped % _WIDEST_CODE_UNIT
    with text_format.open(file, offset) as stream:
        return offset, stream.read()


def _write_or_undo(file: File, data: bytes) -> None:
    size_before = file.size()
    rest = memoryview(data)
    try:
        while rest:
            written = os.write(file.descriptor, rest)
            rest = rest[written:]
    except BaseException:
        os.ftruncate(file.descriptor, size_before)
        raise
