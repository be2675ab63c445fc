"""Rows in a JSON Lines file.

A header line, `{"fastrl_lite": 1, "fields": [...]}`, gives the dtypes and shapes of the rows below it. A line that a
crash cut short becomes `{"fastrl_lite": 1, "cut": "..."}` at the next append. Every other line is a row.
"""

import copy
import functools
import json
import os
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from fastrl_lite._arguments import check_int
from fastrl_lite.data import codec
from fastrl_lite.data.batch import StepBatch
from fastrl_lite.data.packing import Packed
from fastrl_lite.data.schema import Schema
from fastrl_lite.errors import StorageError
from fastrl_lite.places import Reach
from fastrl_lite.stores import json_values
from fastrl_lite.stores.base import Storage, pack
from fastrl_lite.stores.json_text import MARK, MAX_LINE_BYTES, Bad, Cursor, Form, is_cut, locked

VERSION = 1
_LOOK_BACK_BYTES = 1 << 20  # how far an append looks for the header in force, before it repeats its own
_KEPT_OF_CUT_LINE = 10_000
_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class FileStorage(Storage):
    """A JSON Lines file that any number of processes append to. Each handle reads it from the first row."""

    location: str
    reach = Reach.MACHINE
    shares_reads = False

    def __init__(self, path: str | os.PathLike[str], *, read_only: bool = False) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"path must be a file's path, not a {type(path).__name__}")
        if not os.fspath(path) or "://" in os.fspath(path):
            raise ValueError("path must be a file's path, not empty or a URL")
        self.location, self._read_only = os.path.abspath(os.path.expanduser(path)), read_only
        super().__init__()
        if not read_only and not os.path.exists(self.location):
            try:
                os.makedirs(os.path.dirname(self.location), exist_ok=True)
                os.close(os.open(self.location, os.O_CREAT | os.O_WRONLY, 0o666))
            except OSError as error:
                raise StorageError(f"cannot create {self.location}: {error}") from error
        with locked(self.location):
            pass

    def _start_in_this_process(self) -> None:
        super()._start_in_this_process()
        self._reader = _Reader(self.location)
        self._last_append: tuple[Any, ...] = ()  # (header, the file's stamp after it, encoding)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), read_only=self._read_only), (self.location,)

    def write(self, rows: Any) -> None:
        """Append a batch, a step, a mapping of columns or a list of rows: all of it, or on an error none."""
        self._check_open()
        if self._read_only:
            raise StorageError(f"{self.location} was opened read-only")
        if (packed := pack(rows)) is None:
            return
        if MARK in packed[0].fields:
            raise ValueError(f"field {MARK!r} has the name that marks a file's headers; give it another")
        header = _dumps({MARK: VERSION, "fields": packed[0].to_json()})
        lines = [_dumps(row) for row in json_values.to_objects(packed)]
        if max(map(len, lines)) >= MAX_LINE_BYTES:
            raise ValueError(f"a row as JSON is past the limit of {MAX_LINE_BYTES:,} bytes; use a database or a buffer")
        if not self._last_append:
            _Reader(self.location).check_start()
        with locked(self.location, writing=True) as descriptor:
            if self._last_append[:2] == (header, _stamp(descriptor)):
                encoding, opening = self._last_append[2], ""
            else:
                encoding, opening = self._prepare_append(descriptor, header)
            _append(descriptor, (opening + "\n".join(lines) + "\n").encode(encoding))
            self._last_append = header, _stamp(descriptor), encoding

    def read(self, batch_size: int, timeout: float | None = 0) -> StepBatch:
        """The next `batch_size` rows; fewer if that is all after `timeout` seconds, or if the fields then change."""
        size = check_int("batch_size", batch_size)

        def attempt(settle: bool) -> Packed | None:
            with self._lock:
                return self._reader.take(size, settle)

        return self._batch(self._poll(attempt, timeout))

    def scan(self, batch_size: int) -> Iterator[StepBatch]:
        """Every row from the first, up to `batch_size` at a time. Where `read` goes on is unchanged."""
        size = check_int("batch_size", batch_size)
        self._check_open()
        with locked(self.location) as descriptor:
            reader = _Reader(self.location, stop=os.fstat(descriptor).st_size)
        return map(StepBatch._wrap, iter(lambda: reader.take(size, settle=True), None))

    def _prepare_append(self, descriptor: int, header: str) -> tuple[str, str]:
        """Mend the file's end. Returns its encoding, and the text that must come before the new rows."""
        size = os.fstat(descriptor).st_size
        form = Form.of(descriptor)
        if form.kind not in ("blank", "lines"):
            raise StorageError(f"{self.location} is not JSON Lines, so rows cannot be appended: convert it to .jsonl")
        for span in (_LOOK_BACK_BYTES, MAX_LINE_BYTES + 8):
            start = form.start + max(0, size - span - form.start) // 4 * 4
            data = os.pread(descriptor, size - start, start)
            if (end := form.past_last_newline(data)) or start == form.start:
                break
        encoding = form.encoding
        last_line = data[end:].decode(encoding, "replace")
        if is_cut(last_line):
            os.ftruncate(descriptor, start + end)
            note = _dumps({MARK: VERSION, "cut": last_line[:_KEPT_OF_CUT_LINE]})
            _append(descriptor, f"{note}\n".encode(encoding))
            return encoding, header + "\n"
        latest = data.rfind(f'"{MARK}"'.encode(encoding))
        in_force = latest >= 0 and data.startswith(header[1:].encode(encoding), latest)
        return encoding, ("\n" if last_line else "") + ("" if in_force else header + "\n")


def _stamp(descriptor: int) -> tuple[int, ...]:
    status = os.fstat(descriptor)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _append(descriptor: int, data: bytes) -> None:
    size, rest = os.fstat(descriptor).st_size, memoryview(data)
    try:
        while rest:
            rest = rest[os.write(descriptor, rest) :]
    except BaseException:
        os.ftruncate(descriptor, size)
        raise


class _Reader:
    """Turns a file's values into batches. An error leaves it where it was."""

    def __init__(self, path: str, stop: float = float("inf")) -> None:
        self._path, self._cursor, self._stop = path, Cursor(path), stop
        self._values: deque[tuple[int, Any]] = deque()  # parsed, and not yet looked at
        self._rows: deque[tuple[int, Schema, json_values.Values]] = deque()  # looked at, and not yet handed on
        self._header: Schema | None = None
        self._survey, self._surveyed_to, self._reported_cut = json_values.Survey(), 0, 0

    def check_start(self) -> None:
        """Refuse a file that does not begin as rows do."""
        for line, value in self._cursor.advance()[:1]:
            if isinstance(value, Bad):
                raise StorageError(f"{self._path}, line {line}: {value.cause}")
            if MARK in value:
                codec.check_version(value[MARK], VERSION, self._path)

    def take(self, size: int, settle: bool) -> Packed | None:
        rows = self._rows
        while len(rows) < size and (not rows or rows[-1][1].same_fields(rows[0][1])):
            if not self._look_at_next():
                if not (rows and settle):
                    return None
                break
        schema, batch = rows[0][1], list[Any]()
        for row in rows:
            if len(batch) == size or not row[1].same_fields(schema):
                break
            batch.append(row)
        try:
            packed = json_values.from_values([values for _, _, values in batch], schema)
        except ValueError:
            for line, _, values in batch:
                with self._blaming(line):
                    json_values.from_values([values], schema)
            raise
        for _ in batch:
            rows.popleft()
        return packed

    def _look_at_next(self) -> bool:
        """Deal with one more value; False if there is none for now."""
        if not self._values and self._cursor.offset < self._stop:
            self._values.extend(self._cursor.advance())
        if not self._values:
            return False
        line, value = self._values[0]
        with self._blaming(line):
            if isinstance(value, Bad):
                raise ValueError(value.cause)
            if MARK in value:
                self._obey(line, value)
            elif self._header:
                self._rows.append((line, self._header, json_values.declared_values(value, self._header)))
            else:
                if line > self._surveyed_to:
                    self._survey_ahead()
                self._rows.append((line, *self._survey.describe(value)))
        self._values.popleft()
        return not _is_cut_end(value)

    def _obey(self, line: int, note: dict[str, Any]) -> None:
        codec.check_version(note[MARK], VERSION, f"{self._path}, line {line},")
        if "cut" not in note:
            self._header = Schema.from_json(note.get("fields"))
        elif line != self._reported_cut:
            self._reported_cut = line
            warnings.warn(f"{self._path}, line {line}: it was cut short, and is skipped", stacklevel=2)

    def _survey_ahead(self) -> None:
        """See all rows up to the first header, so that dtypes do not depend on where reads are cut."""
        cursor, values, last = copy.copy(self._cursor), list(self._values), self._surveyed_to
        while values:
            for line, value in values:
                if isinstance(value, Bad) or MARK in value:
                    values = []
                    break
                with suppress(ValueError):  # reported when a read gets there
                    self._survey.observe(value)
                last = line
            values = values and cursor.advance()
        self._surveyed_to = last

    @contextmanager
    def _blaming(self, line: int) -> Iterator[None]:
        try:
            yield
        except (ValueError, RecursionError) as error:
            raise StorageError(f"{self._path}, line {line}: {error}") from error


def _is_cut_end(value: dict[str, Any]) -> bool:
    return MARK in value and value.get("cut", "") is None
