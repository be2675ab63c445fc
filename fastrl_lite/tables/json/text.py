"""A JSON file as text: its encoding and its form."""

import codecs
import enum
import io
import json
import re
from typing import NamedTuple, TextIO, cast

from fastrl_lite.tables.json.file import Content

BLANKS = " \t\r\n\ufeff\x1a"  # joined files bring their BOMs and their DOS end marks along
_HEAD_LENGTH = 1 << 16
_INDENTED_OBJECT = re.compile(r'\{\s*?\n\s*"')
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')

# U+FFFD is a character like any other in what models write, so bad bytes decode to one that no text can have.
BAD_BYTES = "\udcff"
_MARK_BAD_BYTES = "fastrl_lite.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: (BAD_BYTES, cast(UnicodeDecodeError, error).end))


class JsonForm(enum.Enum):
    BLANK = enum.auto()  # nothing has been written yet
    LINES = enum.auto()
    ARRAY = enum.auto()
    INDENTED_OBJECTS = enum.auto()


class TextFormat(NamedTuple):
    """How a file is written."""

    encoding: str  # with its byte order and no BOM, so that text can be read or added in the middle of the file
    start: int  # the offset of the text, past any BOM
    form: JsonForm

    @staticmethod
    def of(content: Content) -> "TextFormat":
        head = content.read(0, _HEAD_LENGTH)
        encoding: str = json.detect_encoding(head)
        start = len("".encode(encoding))
        if encoding in ("utf-16", "utf-32"):
            encoding += "-le" if head.startswith(codecs.BOM_LE) else "-be"
        text = head.decode(encoding, "replace").lstrip(BLANKS)
        if text.startswith("["):
            form = JsonForm.ARRAY
        elif _INDENTED_OBJECT.match(text):
            form = JsonForm.INDENTED_OBJECTS
        elif text or len(head) == _HEAD_LENGTH:
            form = JsonForm.LINES
        else:
            form = JsonForm.BLANK
        return TextFormat(encoding.removesuffix("-sig"), start, form)

    def open(self, content: Content, offset: int) -> TextIO:
        """The file's text from `offset` on. These codecs keep no state, so after a line `tell()` is a byte offset."""
        return io.TextIOWrapper(content.open(offset), encoding=self.encoding, errors=_MARK_BAD_BYTES, newline="\n")

    def offset_after(self, content: Content, offset: int, lines: str) -> int:
        """The end of these whole lines, which were read from `offset`."""
        with self.open(content, offset) as text:
            text.read(len(lines))
            return text.tell()


def split_unended_line(text: str) -> tuple[str, str]:
    """The whole lines of `text`, and what follows its last newline."""
    end = text.rfind("\n") + 1
    return text[:end], text[end:]


def is_cut(unended_line: str, is_first: bool) -> bool:
    """Whether a line with no newline is as a crash leaves it: an object that is not closed, or zeros at its end."""
    if unended_line.endswith("\0") and not is_first:  # a power cut can keep a file's new size and not its new bytes
        return True
    bare = _STRING.sub("", unended_line.strip(BLANKS))
    is_one_line = "\r" not in bare
    return is_one_line and bare.startswith("{") and bare.count("{") > bare.count("}")
