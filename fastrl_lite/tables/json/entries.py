"""The objects in a JSON file, each with its line number.

JSON Lines are read a chunk at a time, and others may append meanwhile. An array, or a run of indented objects, is read
whole. What cannot be parsed is an entry too, so that the rows before it can still be read.
"""

import json
import re
from typing import NamedTuple

from fastrl_lite.errors import StorageError
from fastrl_lite.tables.json.file import Content, read_settled
from fastrl_lite.tables.json.text import BAD_BYTES, BLANKS, JsonForm, TextFormat, is_cut, split_unended_line

JsonObject = dict[str, object]

MAX_LINE_BYTES = 64 << 20  # the reader counts characters, which is never stricter
_CHUNK_LENGTH = 1 << 18
_LANDMARK_BYTES = 256
_LINE_END = re.compile(r"\r?\r?\n|\r")
_NOT_BLANK = re.compile(f"[^{BLANKS}]")
_DECODER = json.JSONDecoder()


class BadEntry(NamedTuple):
    cause: str


class CutLine:
    """The file ends in the middle of a line."""

    cause = "it is cut short"


class Entry(NamedTuple):
    line: int
    value: JsonObject | BadEntry | CutLine


class _Chunk(NamedTuple):
    """Text that is ready to be parsed."""

    text: str
    format: TextFormat
    end: int  # the offset at which to go on
    landmark: bytes  # those just before `end`
    held_back: BadEntry | CutLine | None  # what stands at `end`, if the cursor must stay before it


class EntryCursor:
    """A position in a file. It holds no descriptor between calls, so a copy goes on by itself."""

    def __init__(self, path: str) -> None:
        self.offset = 0
        self._path = path
        self._line = 1
        self._format: TextFormat | None = None  # unknown while the file is blank
        self._landmark = b""  # the bytes just before `offset`, which another file would not have there

    def advance(self) -> list[Entry]:
        """Some more entries; none at the file's present end."""
        while True:
            chunk = read_settled(self._path, self._read_chunk)
            if chunk is None:
                return []
            if chunk.format.form is JsonForm.LINES:
                entries, next_line = _parse_lines(chunk.text, self._line)
            else:
                entries, next_line = _parse_document(chunk.text, self._line, chunk.format.form)
            if chunk.held_back is not None:
                entries.append(Entry(next_line, chunk.held_back))
            self.offset, self._line = chunk.end, next_line
            self._format, self._landmark = chunk.format, chunk.landmark
            if entries:
                return entries

    def is_in_array(self) -> bool:
        return self._format is not None and self._format.form is JsonForm.ARRAY

    def _read_chunk(self, content: Content) -> _Chunk | None:
        text_format = self._format or TextFormat.of(content)
        if text_format.form is JsonForm.BLANK:
            return None
        if content.size < self.offset:
            raise StorageError(f"{self._path} has become shorter while it was being read")
        if landmark_at(content, self.offset) != self._landmark:
            raise StorageError(f"{self._path} was replaced or edited while it was being read; read it from the start")
        offset = max(self.offset, text_format.start)
        if content.size == offset:
            return None
        if text_format.form is JsonForm.LINES:
            text, end, held_back = _read_lines(content, text_format, offset)
        elif text_format.form is JsonForm.ARRAY and offset > text_format.start:
            return None  # an array cannot grow
        else:
            with text_format.open(content, offset) as stream:
                text, end, held_back = stream.read(), stream.tell(), None
        return _Chunk(text, text_format, end, landmark_at(content, end), held_back)


def landmark_at(content: Content, offset: int) -> bytes:
    start = max(0, offset - _LANDMARK_BYTES)
    return content.read(start, offset - start)


def _read_lines(content: Content, text_format: TextFormat, offset: int) -> tuple[str, int, BadEntry | CutLine | None]:
    """Some lines, their end, and what is held back there."""
    with text_format.open(content, offset) as stream:
        text = stream.read(_CHUNK_LENGTH) + stream.readline(MAX_LINE_BYTES)
        lines, unended_line = split_unended_line(text)
        held_back: BadEntry | CutLine
        if len(unended_line) >= MAX_LINE_BYTES:
            held_back = BadEntry(f"it is past the limit of {MAX_LINE_BYTES:,} bytes")
        elif is_cut(unended_line, is_first=offset == text_format.start and not lines):
            held_back = CutLine()  # the next append replaces it, and that must be read
        else:
            return text, stream.tell(), None
    return lines, text_format.offset_after(content, offset, lines), held_back


def _parse_lines(text: str, first_line: int) -> tuple[list[Entry], int]:
    """The entries of JSON Lines, and the number of the line on which the text ends."""
    lines = [line.strip(BLANKS) for line in _LINE_END.split(text)]
    entries = [Entry(number, _parse_line(line)) for number, line in enumerate(lines, first_line) if line]
    return entries, first_line + len(lines) - 1


def _parse_line(line: str) -> JsonObject | BadEntry:
    try:
        return _as_object(_DECODER.decode(line), line)
    except (ValueError, RecursionError) as error:
        return _bad_entry(error)


def _parse_document(text: str, first_line: int, form: JsonForm) -> tuple[list[Entry], int]:
    """The same for an array or indented objects.

    Values are decoded one by one. `json.loads` would give no row its line, and no row at all from a file that is cut
    short or has a comma after its last row.
    """
    is_array = form is JsonForm.ARRAY
    last_line = first_line + text.count("\n")
    entries: list[Entry] = []
    line = first_line
    previous = 0
    start = _skip_blanks(text, 0)
    if is_array:
        start = _skip_blanks(text, start + len("["))
    try:
        while start < len(text):
            if is_array and text[start] == "]":
                _check_nothing_follows(text, start + 1)
                return entries, last_line
            line += text.count("\n", previous, start)
            value, end = _DECODER.raw_decode(text, start)
            entries.append(Entry(line, _as_object(value, text[start:end])))
            previous = start
            start = _skip_comma(text, end) if is_array else _skip_blanks(text, end)
        if is_array:
            entries.append(Entry(last_line, BadEntry("the array has no closing bracket")))
    except json.JSONDecodeError as error:
        entries.append(Entry(first_line + error.lineno - 1, _bad_entry(error)))
    except (ValueError, RecursionError) as error:
        entries.append(Entry(line, _bad_entry(error)))
    return entries, last_line


def _check_nothing_follows(text: str, position: int) -> None:
    position = _skip_blanks(text, position)
    if position < len(text):
        raise json.JSONDecodeError("Extra data", text, position)


def _skip_comma(text: str, position: int) -> int:
    position = _skip_blanks(text, position)
    if position == len(text) or text[position] == "]":
        return position
    if text[position] != ",":
        raise json.JSONDecodeError("Expecting ','", text, position)
    return _skip_blanks(text, position + 1)


def _skip_blanks(text: str, position: int) -> int:
    found = _NOT_BLANK.search(text, position)
    return found.start() if found else len(text)


def _as_object(value: object, source: str) -> JsonObject | BadEntry:
    if BAD_BYTES in source:
        return BadEntry("it holds bytes that are not text; save the file as UTF-8")
    if not isinstance(value, dict):
        return BadEntry(f"a row must be a JSON object, not {source[:20]!r}")
    return value


def _bad_entry(error: ValueError | RecursionError) -> BadEntry:
    if isinstance(error, json.JSONDecodeError):
        return BadEntry(f"this is not JSON ({error.msg}, at {error.doc[error.pos : error.pos + 20]!r})")
    if isinstance(error, RecursionError):
        return BadEntry("it is nested too deep")
    return BadEntry("a number has too many digits")
