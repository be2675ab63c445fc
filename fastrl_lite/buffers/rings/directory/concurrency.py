"""How processes read and write one ring of files at once. `ring.py` makes, opens and keeps those files.

The cursor file is also the writers' lock. Readers take none: they read the cursor again after their rows, to see
whether any was evicted or assigned. `base.py` says what they do about an eviction, and `journal.py` how an assignment
stays whole.
"""

import abc
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from fastrl_lite._core.cursor import CURSOR_BYTES, Cursor
from fastrl_lite._core.mapping import Mapping
from fastrl_lite._files import File, LockedFile, Result, reported
from fastrl_lite.buffers.ragged import Compactor, RaggedLog
from fastrl_lite.buffers.rings.base import Wait
from fastrl_lite.buffers.rings.directory.claim import MachineClaim
from fastrl_lite.buffers.rings.journal import Journal, JournalFile
from fastrl_lite.buffers.rings.local import Fetched, LocalRing
from fastrl_lite.buffers.segments import SegmentFiles
from fastrl_lite.buffers.span import UPDATE_EDITS, Span
from fastrl_lite.data.rows import Rows
from fastrl_lite.errors import StorageError
from fastrl_lite.places import Reach

_APPEND_SECONDS = 0.25  # for which a reader waits for an append under way
_HOLD_OFF_SECONDS = 10.0  # for which a reader that has been outrun goes on taking the lock
_RESTARTS = 2  # of a copy during which rows were assigned
_LIMIT_STEPS = 16  # the overwrite limit first lies this share of the ring ahead
_NEVER, _IF_EMPTY, _BRIEFLY, _FULLY = Wait  # an enum's members are slow to look up


class _Assigned(StorageError):
    """Rows were assigned in the middle of a copy."""


class FileRing(LocalRing):
    reach = Reach.MACHINE
    _claim: MachineClaim | None = None  # only where another machine could reach the files
    # These are set together with `schema`.
    _rows_file: File
    _has_holes: bool
    _cell_store: RaggedLog | None = None
    _compactor: Compactor | None = None
    _logs: tuple[SegmentFiles, ...] = ()  # of frames and of cells

    def __init__(self, cursor_path: Path, journal_path: Path, read_only: bool) -> None:
        flags = os.O_RDONLY if read_only else os.O_RDWR
        self._journal_file = JournalFile(journal_path)
        self._cursor_file = File(cursor_path, flags)
        self._cursor_file.check_size(CURSOR_BYTES)
        if self._cursor_file.size() > CURSOR_BYTES + 1:
            raise StorageError(f"{cursor_path} is damaged: it is too long")
        with reported(cursor_path):
            mapping = Mapping(2 * CURSOR_BYTES, self._cursor_file.descriptor, writable=not read_only)
        self._file_lock = LockedFile(cursor_path, flags)
        self._holds_writers_off_until = 0.0
        self._settled_first = self._awaited_first = 0
        super().__init__(Cursor(Span, self.capacity, mapping, str(cursor_path)))
        self._file_lock.open()

    def _start_in_this_process(self) -> None:
        super()._start_in_this_process()
        self._lock_depth = 0
        self._copied_assignments: int | None = None  # their count when the copy under way began
        if self._appender is not None:  # a forked child needs its own lock, and its path may lead elsewhere by now
            self._appender.disable()

    @abc.abstractmethod
    def _find_first_write(self, span: Span) -> None:
        """Find the schema and the rows, if another process has made them."""

    # Reading, with no lock

    def at_one_moment(self, action: Callable[[Span], Result], write: bool = False, wait: Wait = Wait.BRIEFLY) -> Result:
        if self._holds_writers_off_until and not write:
            if time.monotonic() < self._holds_writers_off_until:
                return self.hold_shared(action)
            self._holds_writers_off_until = 0.0
        if wait is _FULLY:
            with self._lock:
                return self._copy_between_assignments(action)
        return LocalRing.at_one_moment(self, action, write, wait)

    def _copy_between_assignments(self, action: Callable[[Span], Result]) -> Result:
        def copy(span: Span) -> Result:
            self._copied_assignments = _assignments(span)
            try:
                return action(span)
            finally:
                self._copied_assignments = None

        for _ in range(1 + _RESTARTS):
            with suppress(_Assigned):
                return super().at_one_moment(copy, wait=Wait.FULLY)
        return self.hold_shared(action)

    def _hold_writers_off(self, action: Callable[[Span], Result]) -> Result:
        self._holds_writers_off_until = time.monotonic() + _HOLD_OFF_SECONDS
        return self.hold_shared(action)

    def hold_shared(self, action: Callable[[Span], Result]) -> Result:
        """As `hold`, while writers wait."""

        def run() -> Result:
            self._settled_first = self.cursor.read().first
            return self.hold(action)

        with self._lock:
            self._check_open()
            return self._under_file_lock(False, run)

    def hold(self, action: Callable[[Span], Result], write: bool = False) -> Result:
        with self._lock:
            if self._is_closed:
                self._check_open()
            if write:
                return self._hold_for_writing(action)
            span = self.cursor.read()
            if self._wait is not _NEVER and not self._is_between_appends(span):
                span = self._wait_for_append(span)
            if span is not self._seen_span:
                self._on_cursor_change(span)
            return action(span)

    def _on_cursor_change(self, span: Span) -> None:
        if self.schema is None and span.end:
            self._find_first_write(span)
        super()._on_cursor_change(span)
        self.rewinds = self.cursor.rewinds
        if self._logs and self._oldest is None and not self._lock_depth and self._is_time_to_sweep(span):
            with suppress(StorageError):
                for segments in self._logs:
                    segments.unmap_removed()

    def _is_between_appends(self, span: Span) -> bool:
        """An append first takes the rows that it replaces out of the span, which stays short if its writer dies."""
        return span.end - span.first == self.capacity or span.first == self._settled_first

    def _wait_for_append(self, span: Span) -> Span:
        is_empty = span.first == span.end
        if self._wait is _IF_EMPTY and not is_empty:
            return span
        started, latest = time.monotonic(), span
        while span.first != self._awaited_first and (waited := time.monotonic() - started) < _APPEND_SECONDS:
            time.sleep(min(waited / 4, 0.001))
            latest = self.cursor.read()
            if self._is_between_appends(latest):
                return latest
        self._awaited_first = span.first  # each span is waited on only once
        if latest == span and self._wait is _BRIEFLY and not is_empty:
            return span  # its writer is dead, stopped or slow
        span = self._under_file_lock(False, self.cursor.read)  # only the lock can tell which
        self._settled_first = span.first
        return span

    def fetch(self, keys: np.ndarray) -> Fetched:
        """A copy is whole if the count of edits is the same after it. If not, a smaller one has a better chance."""
        while True:
            edits = self.cursor.read().edits
            journal = self._journal_of(edits)
            fetched = super().fetch(keys)
            span = self.cursor.span
            if self._copied_assignments not in (None, _assignments(span)):
                raise _Assigned
            if span.edits == edits:
                break
            if len(keys) > 1:
                return _joined([self.fetch(half) for half in np.array_split(keys, 2)])
        if journal is not None:
            is_assigned = journal.apply_to(keys, fetched.records)
            if fetched.is_damaged is not None:
                fetched.is_damaged[is_assigned] = False
        return fetched

    def _journal_of(self, edits: int) -> Journal | None:
        return self._journal_file.read(edits, self._slots.row_bytes)

    def _damage(self, key: int) -> StorageError:
        self._check_size()
        return super()._damage(key)

    def _check_size(self) -> None:
        self._rows_file.check_size(self.capacity * self._slots.slot_bytes)

    def keep_frames(self) -> None:
        if self._frame_store is not None:
            self._logs[0].map_all()

    # Writing, under the lock

    def _under_file_lock(self, exclusive: bool, action: Callable[[], Result]) -> Result:
        if self._appender is not None:  # it would release the lock
            self._appender.disable()
        self._lock_depth += 1
        try:
            return self._file_lock.hold(exclusive, lambda file: action())
        finally:
            self._lock_depth -= 1

    def _hold_for_writing(self, action: Callable[[Span], Result]) -> Result:
        """Once this has succeeded, ordinary appends go through the open files alone, until the claim needs renewing."""
        try:
            valid_until = math.inf if self._claim is None else self._claim.hold()
        except StorageError:
            self._check_in_place()
            raise
        result = self._under_file_lock(True, lambda: action(self._begin_writing()))
        if self._appender is not None and not self._lock_depth and not self._has_holes:
            self._appender.enable(self._file_lock.open().descriptor, valid_until)
        return result

    def _begin_writing(self) -> Span:
        span = self.cursor.read()
        if self.cursor.is_retired:
            raise StorageError(f"the buffer at {self.name} has been removed or replaced; open it again")
        self._check_in_place()
        self._settled_first = span.first
        if self.schema is None:
            self._find_first_write(span)
        if span.edits % 2 and self.schema is not None:
            span = self._finish_assignment(span, self._journal_of(span.edits))
        self._on_cursor_change(span)
        return span

    def _prepare_slots(self, span: Span, count: int) -> None:
        """After a power cut, the cursor on the disk must say which flushed rows may have been overwritten.

        So before any is, the overwrite limit is moved past it and synced. It doubles each time, so that this is rare.
        """
        self._fill_holes()
        end, cursor = span.end + count, self.cursor
        if span.first < min(cursor.flushed_end, end - self.capacity) and end > cursor.overwrite_limit:
            cursor.write(overwrite_limit=end + max(self.capacity // _LIMIT_STEPS, end - cursor.flushed_end - count))
            self._cursor_file.sync()

    def _fill_holes(self) -> None:
        """A snapshot's file is sparse, and so may a copy be."""
        if self.schema is not None and self._has_holes:
            self._rows_file.reserve(0, self.capacity * self._slots.slot_bytes)
            self._has_holes = False

    def _free_space(self, span: Span) -> None:
        super()._free_space(span)
        if self._compactor is not None:
            with suppress(StorageError):  # the rows are in already, and the next sweep tries again
                self._compactor.sweep(self, span)

    def assign(self, keys: np.ndarray, rows: Rows, regroups: bool = True) -> None:
        if rows.schema.gamma is not None:
            self.cursor.write(gamma=rows.schema.gamma)
        if self._compactor is None:
            self.assign_records(keys, rows.records, regroups)
            return
        old_records, _, is_damaged = self.fetch(keys)
        if is_damaged is not None:
            old_records[is_damaged] = 0
        self.assign_records(keys, self._compactor.replace_cells(old_records, rows), regroups)
        self._free_space(self.cursor.read())

    def assign_records(self, keys: np.ndarray, records: np.ndarray, regroups: bool) -> None:
        """A power cut must not tear a flushed row. So if there is one, each step reaches the disk before the next."""
        self._fill_holes()
        journal = Journal.of(keys, records)
        edits = self.cursor.read().edits + (1 if regroups else UPDATE_EDITS - 1)
        sync = self._has_flushed_rows(journal)
        if sync and self._cell_store is not None:
            self._cell_store.sync_last_append()
        self._journal_file.write(journal, edits, sync)
        self.cursor.write(edits=edits)
        if sync:
            self._cursor_file.sync()
        self._finish_assignment(self.cursor.read(), journal)

    def _has_flushed_rows(self, journal: Journal) -> bool:
        return bool(journal.keys[0] < self.cursor.flushed_end)

    def _finish_assignment(self, span: Span, journal: Journal | None) -> Span:
        if journal is not None:
            is_in_ring = (journal.keys >= span.first) & (journal.keys < span.end)
            self._overwrite(*(journal if is_in_ring.all() else (part[is_in_ring] for part in journal)))
            if self._has_flushed_rows(journal):
                self._rows_file.sync()
        self.cursor.write(edits=span.edits + 1)
        self._journal_file.remove()
        return self.cursor.read()

    def _check_in_place(self) -> None:
        """A directory that was only moved passes, since what is written through open files moves with it."""
        if self._cursor_file.is_gone() or (self.schema is not None and self._rows_file.is_gone()):
            raise StorageError(
                f"the files of {self.name} have been removed or swapped for others, and rows written since are "
                "not in it; open it again"
            )

    def close(self) -> None:
        with self._lock:
            self._detach()
            self._compactor, self._logs = None, ()
            if self._claim is not None:
                self._claim.release()
            if self.schema is not None:
                self._rows_file.close()
            self._file_lock.close()
            self._cursor_file.close()
            self._journal_file.close()


def _assignments(span: Span) -> int:
    """One that is under way counts, since readers see all of it."""
    return (span.edits + 1) // 2


def _joined(parts: list[Fetched]) -> Fetched:
    masks = [np.zeros(len(part.records), bool) if part.is_damaged is None else part.is_damaged for part in parts]
    records = np.concatenate([part.records for part in parts])
    return Fetched(records, max(part.trusted_from for part in parts), np.concatenate(masks))
