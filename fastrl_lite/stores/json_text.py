"""A JSON file as text: its lock, its encoding, and a cursor over its values."""

import codecs
import fcntl
import json
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastrl_lite.errors import StorageError

MARK = "fastrl_lite"  # the key that tells our own lines from rows
MAX_LINE_BYTES = 64 << 20
_CHUNK_BYTES = 1 << 18
_BOMS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF32_LE: "utf-32-le", codecs.BOM_UTF32_BE: "utf-32-be"}
_BOMS |= {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_BLANK = " \t\r\n\ufeff\x1a"  # joined files bring their BOMs along
_LINE_END = re.compile(r"\r?\r?\n|\r")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_GAP = re.compile(f"[{_BLANK}]*")
_DECODER = json.JSONDecoder()

_open_descriptors: set[int] = set()


def _close_inherited() -> None:
    while _open_descriptors:  # a child that kept one would keep its parent's lock alive
        os.close(_open_descriptors.pop())


os.register_at_fork(after_in_child=_close_inherited)


@contextmanager
def locked(path: str, writing: bool = False) -> Iterator[int]:
    """A descriptor of the file while nobody else writes to it."""
    try:
        descriptor = os.open(path, os.O_NONBLOCK | (os.O_RDWR | os.O_APPEND if writing else os.O_RDONLY))
        _open_descriptors.add(descriptor)
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise StorageError(f"{path} is not a regular file")
            fcntl.flock(descriptor, fcntl.LOCK_EX if writing else fcntl.LOCK_SH)
            yield descriptor
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            _open_descriptors.discard(descriptor)
            os.close(descriptor)
    except OSError as error:
        raise StorageError(f"cannot {'write to' if writing else 'read'} {path}: {error.strerror or error}") from error


class Form(NamedTuple):
    """How a file is written."""

    encoding: str
    start: int  # the length of its BOM
    kind: str  # "blank", "lines", "array", or "objects" that are spread over several lines

    @staticmethod
    def of(descriptor: int) -> "Form":
        head = os.pread(descriptor, 1 << 16, 0)
        bom = next((bom for bom in _BOMS if head.startswith(bom)), b"")
        encoding = _BOMS[bom] if bom else json.detect_encoding(head)
        text = head[len(bom) :].decode(encoding, "replace").lstrip(_BLANK)
        kind = "array" if text[:1] == "[" else "objects" if re.match(r'\{\s*?\n\s*"', text) else "lines"
        return Form(encoding, len(bom), kind if text or len(head) == 1 << 16 else "blank")

    def past_last_newline(self, data: bytes) -> int:
        newline = "\n".encode(self.encoding)
        at = data.rfind(newline)
        while at > 0 and at % len(newline):  # the halves of two other characters
            at = data.rfind(newline, 0, at + len(newline) - 1)
        return 0 if at < 0 else at + len(newline)


class Bad(NamedTuple):
    """In place of a value that cannot be read."""

    cause: str


def parse_line(text: str) -> Any:
    try:
        value = _DECODER.decode(text.strip(_BLANK))
    except (ValueError, RecursionError) as error:
        return _bad(error)
    return _checked(value, text)


def _bad(error: Exception) -> Bad:
    if isinstance(error, json.JSONDecodeError):
        return Bad(f"this is not JSON ({error.msg}, at {error.doc[error.pos : error.pos + 20]!r})")
    return Bad("it is nested too deep" if isinstance(error, RecursionError) else "a number has too many digits")


def _checked(value: Any, text: str) -> Any:
    if "\ufffd" in text:
        return Bad("it holds bytes that are not text; save the file as UTF-8")
    return value if type(value) is dict else Bad(f"a row must be a JSON object, not {text.strip()[:20]!r}")


def is_cut(last_line: str) -> bool:
    """Whether a line with no newline is the start of an object and no more."""
    bare = _STRING.sub("", last_line.strip(_BLANK))
    return bare.startswith("{") and bare.count("{") > bare.count("}") and "\r" not in bare


@dataclass
class Cursor:
    """A position in a file. It holds no descriptor between calls."""

    path: str
    form: Form | None = None
    offset: int = 0
    line: int = 1
    expecting: str = "["  # in an array: "[", "row", "," or "end"

    def advance(self) -> list[tuple[int, Any]]:
        """Some more values, each with its line number; none at the file's present end."""
        size = _CHUNK_BYTES
        while True:
            with locked(self.path) as descriptor:
                if self.form is None and (form := Form.of(descriptor)).kind != "blank":
                    self.form, self.offset = form, form.start
                if self.form is None:
                    return []
                if os.fstat(descriptor).st_size < self.offset:
                    raise StorageError(f"{self.path} has become shorter while it was being read")
                data = os.pread(descriptor, size, self.offset)
            before, at_end = self.offset, len(data) < size
            values = (self._lines if self.form.kind == "lines" else self._document)(self.form, data, at_end)
            if values or at_end:
                return values
            if self.offset == before:
                if size >= MAX_LINE_BYTES:
                    return [(self.line, Bad(f"it is past the limit of {MAX_LINE_BYTES:,} bytes"))]
                size *= 4

    def _lines(self, form: Form, data: bytes, at_end: bool) -> list[tuple[int, Any]]:
        end = form.past_last_newline(data)
        cut = at_end and is_cut(data[end:].decode(form.encoding, "replace"))
        end = len(data) if at_end and not cut else end
        lines = _LINE_END.split(data[:end].decode(form.encoding, "replace"))
        values = [(number, parse_line(text)) for number, text in enumerate(lines, self.line) if text.strip(_BLANK)]
        self.offset, self.line = self.offset + end, self.line + len(lines) - 1
        # The cursor stays before a cut line: the next append replaces it.
        return [*values, (self.line, {MARK: 1, "cut": None})] if cut else values

    def _document(self, form: Form, data: bytes, at_end: bool) -> list[tuple[int, Any]]:
        text, at = data.decode(form.encoding, "replace"), 0
        line, values = self.line, list[tuple[int, Any]]()
        expecting = self.expecting if form.kind == "array" else "row"
        while True:
            start = gap.end() if (gap := _GAP.match(text, at)) else at
            line, at, mark = line + text.count("\n", at, start), start, text[start : start + 1]
            if not mark or (not at_end and start == len(text) - 1):  # the last character may be cut in two
                if at_end and form.kind == "array" and expecting != "end":
                    values.append((line, Bad("the array has no closing bracket")))
                break
            if mark == expecting or (mark == "]" and form.kind == "array" and expecting != "end"):
                at, expecting = at + 1, "end" if mark == "]" else "row"
                continue
            try:
                if expecting != "row":
                    raise json.JSONDecodeError("Extra data" if expecting == "end" else "Expecting ','", text, at)
                value, end = _DECODER.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                position = getattr(error, "pos", at)
                if at_end or (position < len(text) - 16 and "Unterminated" not in str(error)):
                    values.append((line + text.count("\n", at, position), _bad(error)))
                break
            values.append((line, _checked(value, text[at:end])))
            if isinstance(values[-1][1], Bad):
                break
            line, at, expecting = line + text.count("\n", at, end), end, "," if form.kind == "array" else "row"
        self.offset, self.line, self.expecting = self.offset + len(text[:at].encode(form.encoding)), line, expecting
        return values
