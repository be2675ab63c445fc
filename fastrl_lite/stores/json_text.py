"""A JSON file as text: its lock, its encoding and its layout."""

import codecs
import enum
import json
import os
import re
import stat
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple, TextIO, TypeVar

from fastrl_lite._files import File, LockedFile
from fastrl_lite.errors import StorageError

Result = TypeVar("Result")

BLANKS = " \t\r\n\ufeff\x1a"  # joined files bring their BOMs and their DOS end marks along
_HEAD_LENGTH = 1 << 16
_INDENTED_OBJECT = re.compile(r'\{\s*?\n\s*"')
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')


def under_lock(path: str, action: Callable[[File], Result], writing: bool = False) -> Result:
    """Call `action(file)` while nobody else writes. The file is opened anew, since it may have been replaced."""

    def checked_action(file: File) -> Result:
        if not stat.S_ISREG(os.fstat(file.descriptor).st_mode):
            raise StorageError(f"{path} is not a regular file")
        return action(file)

    access = os.O_RDWR | os.O_APPEND if writing else os.O_RDONLY
    try:
        with closing(LockedFile(path, access | os.O_NONBLOCK)) as lock:  # opening a named pipe would block
            return lock.hold(writing, checked_action)
    except OSError as error:
        verb = "write to" if writing else "read"
        raise StorageError(f"cannot {verb} {path}: {error.strerror or error}") from error


class Layout(enum.Enum):
    BLANK = enum.auto()  # nothing has been written yet
    LINES = enum.auto()
    ARRAY = enum.auto()
    INDENTED_OBJECTS = enum.auto()


class TextFormat(NamedTuple):
    """How a file is written."""

    encoding: str  # with its byte order and no BOM, so that text can be read or added in the middle of the file
    start: int  # the offset of the text, past any BOM
    layout: Layout

    @staticmethod
    def of(file: File) -> "TextFormat":
        head = os.pread(file.descriptor, _HEAD_LENGTH, 0)
        encoding: str = json.detect_encoding(head)
        start = len("".encode(encoding))
        if encoding in ("utf-16", "utf-32"):
            encoding += "-le" if head.startswith(codecs.BOM_LE) else "-be"
        text = head.decode(encoding, "replace").lstrip(BLANKS)
        if text.startswith("["):
            layout = Layout.ARRAY
        elif _INDENTED_OBJECT.match(text):
            layout = Layout.INDENTED_OBJECTS
        elif text or len(head) == _HEAD_LENGTH:
            layout = Layout.LINES
        else:
            layout = Layout.BLANK
        return TextFormat(encoding.removesuffix("-sig"), start, layout)

    def open(self, file: File, offset: int) -> TextIO:
        """The file's text from `offset` on. These codecs keep no state, so after a line `tell()` is a byte offset."""
        os.lseek(file.descriptor, offset, os.SEEK_SET)
        return open(file.descriptor, encoding=self.encoding, errors="replace", newline="\n", closefd=False)

    def offset_after(self, file: File, offset: int, lines: str) -> int:
        """The end of these whole lines, which were read from `offset`."""
        with self.open(file, offset) as text:
            text.read(len(lines))
            return text.tell()


def split_unended_line(text: str) -> tuple[str, str]:
    """The whole lines of `text`, and what follows its last newline."""
    end = text.rfind("\n") + 1
    return text[:end], text[end:]


def is_cut(unended_line: str) -> bool:
    """Whether a line with no newline is the start of an object and no more, as a killed writer leaves it."""
    bare = _STRING.sub("", unended_line.strip(BLANKS))
    is_one_line = "\r" not in bare
    return is_one_line and bare.startswith("{") and bare.count("{") > bare.count("}")
