"""How processes read and write one ring of files at once. `directory.py` makes, opens and keeps those files.

The cursor file holds the span, and is also the writers' lock. Readers take none: they read the cursor again after their
rows, to see whether any was evicted or assigned. `base.py` says what they do about an eviction, and `journal.py` how an
assignment stays whole.
"""

import abc
import os
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from fastrl_lite._files import Bytes, File, LockedFile, Result
from fastrl_lite.buffers.blocks import FileBlock
from fastrl_lite.buffers.ragged.keeper import CellKeeper
from fastrl_lite.buffers.rings import cursor
from fastrl_lite.buffers.rings.base import Wait
from fastrl_lite.buffers.rings.journal import Journal, JournalFile
from fastrl_lite.buffers.rings.local import LocalRing, successive_runs
from fastrl_lite.buffers.span import UPDATE_EDITS, Span
from fastrl_lite.data.rows import Rows
from fastrl_lite.errors import StorageError
from fastrl_lite.places import Reach

_HOLD_OFF_SECONDS = 10.0  # for which a reader that has been outrun goes on taking the lock
_FULLY = Wait.FULLY  # an enum's members are slow to look up
_RESTARTS = 2  # of a copy during which rows were assigned


class _Assigned(StorageError):
    """Rows were assigned in the middle of a copy."""


class SharedRing(LocalRing):
    reach = Reach.MACHINE
    _block: FileBlock
    _cell_keeper: CellKeeper | None = None

    def __init__(self, cursor_path: Path, journal_path: Path, read_only: bool) -> None:
        self._journal_file = JournalFile(journal_path)
        self._holds_writers_off_until = 0.0
        self._copied_assignments: int | None = None  # their count when the copy under way began
        self._cursor = cursor.Cursor(cursor_path, self.capacity, read_only)
        self._file_lock = LockedFile(cursor_path, os.O_RDONLY if read_only else os.O_RDWR)
        # A forked child opens the lock again by its path, where another file may stand by then.
        self._checked_lock = self._file_lock.open()
        super().__init__()

    @abc.abstractmethod
    def _take_up_first_write(self, span: Span) -> None:
        """Find the schema and the rows, if another process has made them."""

    @abc.abstractmethod
    def has_flushed(self, key: int) -> bool:
        """Whether a flush has promised that the cells of this row outlast a power cut."""

    @abc.abstractmethod
    def prepare_to_remove_cells(self) -> None: ...

    # Reading, with no lock

    def at_one_moment(self, action: Callable[[Span], Result], write: bool = False, wait: Wait = Wait.BRIEFLY) -> Result:
        if self._holds_writers_off_until and not write:
            if time.monotonic() < self._holds_writers_off_until:
                return self._hold_shared(action)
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
        warnings.warn(
            f"rows of {self.name} are assigned too often to be copied between two assignments. Each row of the copy is "
            "whole, but some may be from before an assignment and others from after it",
            stacklevel=2,
        )
        return super().at_one_moment(action, wait=Wait.FULLY)

    def _hold_writers_off(self, action: Callable[[Span], Result]) -> Result:
        self._holds_writers_off_until = time.monotonic() + _HOLD_OFF_SECONDS
        return self._hold_shared(action)

    def _hold_shared(self, action: Callable[[Span], Result]) -> Result:
        def run(locked_file: File) -> Result:
            self._cursor.read_settled()
            return self.hold(action)

        with self._lock:
            self._check_open()
            return self._file_lock.hold(False, run)

    def hold(self, action: Callable[[Span], Result], write: bool = False) -> Result:
        with self._lock:
            if self._is_closed:
                self._check_open()
            if write:
                return self._file_lock.hold_for(True, self._run_locked, action)
            span = self._cursor.read()
            if not self._cursor.is_between_appends():
                span = self._wait_for_append(span)
            self.rewinds = self._cursor.rewinds
            if self.schema is None and span.end:
                self._take_up_first_write(span)
            if self._frame_store is not None and self._oldest is None:
                self._sweep(span, remove=False)
            if self._cell_keeper is not None:
                self._cell_keeper.forget_removed(self, span)
            return action(span)

    def _wait_for_append(self, span: Span) -> Span:
        is_empty = span.first == span.end
        if self._wait is Wait.NEVER or (self._wait is Wait.IF_EMPTY and not is_empty):
            return span
        if self._cursor.await_append():
            return self._cursor.span
        if self._cursor.span == span and self._wait is Wait.BRIEFLY and not is_empty:
            return span  # its writer is dead, stopped or slow
        # Only the lock can tell which, and it is given back at once.
        return self._file_lock.hold(False, lambda file: self._cursor.read_settled())

    def fetch(self, keys: np.ndarray) -> tuple[np.ndarray, int]:
        edits = self._cursor.span.edits
        records, lowest = self._copy_records(keys)
        span = self._cursor.read()
        if span.edits != edits or edits % 2:
            self._copy_beside_assignments(keys.reshape(-1), records.reshape(keys.size, records.shape[-1]))
            span = self._cursor.span
        if self._copied_assignments is not None and self._copied_assignments != _assignments(span):
            raise _Assigned
        return records, span.first if lowest < span.first else 0

    def _copy_beside_assignments(self, keys: np.ndarray, out: np.ndarray) -> None:
        """A copy is whole if the count of edits is the same after it. If not, a smaller one has a better chance."""
        while True:
            edits = self._cursor.read().edits
            journal = self._journal_of(edits)
            records, _ = self._copy_records(keys)
            if self._cursor.read().edits == edits:
                break
            if len(keys) > 1:
                half = len(keys) // 2
                self._copy_beside_assignments(keys[:half], out[:half])
                self._copy_beside_assignments(keys[half:], out[half:])
                return
        if journal is not None:
            journal.apply_to(keys, records)
        out[...] = records

    def _journal_of(self, edits: int) -> Journal | None:
        return self._journal_file.read(edits, self._slot_bytes)

    def _read_span(self) -> Span:
        return self._cursor.read()

    # Writing, under the lock

    def append_records(self, records: Bytes) -> None:
        with self._lock:
            if self._is_closed or self.frames:
                super().append_records(records)
            else:
                self._file_lock.hold_for(True, self._append_locked, records)

    def _append_locked(self, records: Bytes) -> None:
        """The usual append goes through descriptors alone, so it need not check what now stands at the paths."""
        span = self._cursor.read_locked()
        if self._file_lock.file is not self._checked_lock or span.edits % 2:
            span = self._run_locked(lambda span: span)
        self._commit(records, len(records) // self._stored_schema.row_bytes, span.log_end, span)

    def _run_locked(self, action: Callable[[Span], Result]) -> Result:
        span = self._cursor.read_locked()
        self._check_in_place()
        self._checked_lock = self._file_lock.open()
        if self.schema is None:
            self._take_up_first_write(span)
        if span.edits % 2 and self.schema is not None:
            span = self._finish_assignment(span, self._journal_of(span.edits), sync=self.has_flushed(span.first))
        return action(span)

    def assign(self, keys: np.ndarray, rows: Rows, regroups: bool = True) -> None:
        if self._cell_keeper is None:
            self.assign_slots(keys, rows.records, regroups)
            return
        slots, changed_keys = self._cell_keeper.replace_cells(self, keys, rows)
        # A slot that a power cut tore between a cell's size and its reference could not be read at all.
        sync = len(changed_keys) > 0 and self.has_flushed(int(changed_keys.min()))
        self.assign_slots(keys, slots, regroups, sync=sync)
        self._release_cells(self._cursor.span)

    def _release_cells(self, span: Span) -> None:
        if self._cell_keeper is not None:
            with suppress(StorageError):  # the rows are in already, and the next sweep tries again
                self._cell_keeper.sweep(self, span)

    def assign_slots(self, keys: np.ndarray, records: np.ndarray, regroups: bool, sync: bool = False) -> None:
        """With `sync`, each step reaches the disk before the next, so it is whole or absent after a power cut too."""
        span = self._cursor.span
        journal = Journal.of(keys, records)
        for run in successive_runs(journal.keys):
            self._block.reserve(int(journal.keys[run.start]) % self.capacity, run.stop - run.start)
        under_way = span._replace(edits=span.edits + (1 if regroups else UPDATE_EDITS - 1))
        self._journal_file.write(journal, under_way.edits, sync=sync)
        self._publish(under_way)
        if sync:
            self._cursor.file.sync()
        self._finish_assignment(under_way, journal, sync=sync)

    def _finish_assignment(self, span: Span, journal: Journal | None, sync: bool) -> Span:
        if journal is not None:
            is_in_ring = (journal.keys >= span.first) & (journal.keys < span.end)
            self._write_scattered(*(journal if is_in_ring.all() else (part[is_in_ring] for part in journal)))
            if sync:
                self._block.flush()
        finished = span._replace(edits=span.edits + 1)
        self._publish(finished)
        self._journal_file.remove()
        return finished

    def _publish(self, span: Span) -> None:
        self._cursor.write(span)

    def _check_in_place(self) -> None:
        """A directory that was only moved passes, since what is written through open files moves with it."""
        if self._cursor.file.is_gone() or (self.schema is not None and self._block.is_gone()):
            raise StorageError(
                f"the files of {self.name} have been removed or swapped for others, and rows written since are "
                "not in it; open it again"
            )

    def close(self) -> None:
        with self._lock:
            self._file_lock.close()
            self._cursor.file.close()
            self._journal_file.close()
            self._cell_keeper = None
            self._detach()


def _assignments(span: Span) -> int:
    """One that is under way counts, since readers see all of it."""
    return (span.edits + 1) // 2
