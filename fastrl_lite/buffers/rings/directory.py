"""A ring in a directory, which any number of processes share. Shared memory is such a directory too.

The cursor file holds the span, and is also the writers' lock. Readers take none: they read the cursor again after their
rows, to see whether any was evicted or assigned. The manifest changes rarely, in one step and under the lock. A handle
reads it again when it needs what another process may have put there.
"""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np

from fastrl_lite._files import File, LockedFile, Result, check_disk, replacing, reported, sync_path
from fastrl_lite.buffers.blocks import FileBlock
from fastrl_lite.buffers.frames import FileFrameLog, FrameStore
from fastrl_lite.buffers.rings import cursor, housekeeping, power_cut
from fastrl_lite.buffers.rings.journal import Journal, remove_journal
from fastrl_lite.buffers.rings.local import LocalRing, successive_runs
from fastrl_lite.buffers.rings.manifest import MANIFEST_NAME, Manifest
from fastrl_lite.buffers.span import Span, make_span
from fastrl_lite.data.rows import Record, Rows
from fastrl_lite.data.schema import ALIGNMENT, Schema
from fastrl_lite.errors import StorageError
from fastrl_lite.places import Reach


class DirectoryRing(LocalRing):
    """One that is not `durable` never waits for the disk. A draft is a snapshot that no manifest shows yet."""

    reach = Reach.MACHINE
    _block: FileBlock

    def __init__(
        self, directory: Path, manifest: Manifest, read_only: bool, durable: bool = True, is_draft: bool = False
    ) -> None:
        self.directory = directory
        self.name = str(directory)
        self.manifest = manifest
        self.capacity = manifest.capacity
        self.frames = manifest.frames
        self._read_only = read_only
        self._durable = durable
        self._is_draft = is_draft
        self._journal: tuple[int, Journal | None] = 0, None  # the count of edits that was last seen, and its journal
        self._cursor = cursor.Cursor(self._path("cursor"), self.capacity, read_only)
        self._file_lock = LockedFile(self._path("cursor"), os.O_RDWR)
        # A forked child opens the lock again by its path, where another file may stand by then.
        self._checked_lock = None if read_only else self._file_lock.open()
        super().__init__()

    @staticmethod
    def open(directory: Path, read_only: bool, durable: bool = True, expected_id: str | None = None) -> "DirectoryRing":
        while True:
            manifest = Manifest.read(directory)
            if expected_id not in (None, manifest.id):
                raise StorageError(f"{directory} holds another buffer than the one that this handle was made for")
            try:
                with ExitStack() as on_error:
                    ring = on_error.enter_context(closing(DirectoryRing(directory, manifest, read_only, durable)))
                    ring.verify()
                    on_error.pop_all()
                return ring
            except StorageError:
                if not manifest.was_replaced_in(directory):
                    raise

    @staticmethod
    def open_or_create(directory: Path, capacity: int, frames: str | None, durable: bool = True) -> "DirectoryRing":
        def create() -> None:
            if Manifest.exists(directory):  # another process was quicker
                return
            housekeeping.check_only_leftovers(directory)
            housekeeping.remove_other_data(directory, kept=None)
            manifest = Manifest(capacity, frames)
            cursor.create(directory / manifest.file_name("cursor"), durable)
            manifest.write(directory, durable)

        if not Manifest.exists(directory):
            check_disk(directory, capacity * ALIGNMENT)  # no row is smaller
            housekeeping.claim(directory, create)
        return DirectoryRing.open(directory, read_only=False, durable=durable)

    def __reduce__(self) -> tuple[object, ...]:
        return DirectoryRing.open, (self.directory, self._read_only, self._durable, self.manifest.id)

    def verify(self) -> None:
        """Raise unless every file that the rows need is there, and long enough. What a power cut broke is left out."""
        self.hold(lambda span: self._reload_manifest())
        if not self.frames:
            return
        flushed = power_cut.last_flush(self._path("flushed"), self.capacity)
        is_recovered = self.hold(lambda span: self._leave_out_broken_rows(span, flushed))
        if not self._read_only and (is_recovered or flushed is None):
            if is_recovered:
                self.hold(self._publish, write=True)
            self.flush()

    def _leave_out_broken_rows(self, span: Span, flushed: Span | None) -> bool:
        if self._frame_store is None:
            return False
        sound = power_cut.sound_part(self, self._frame_store, span, flushed)
        if sound == span or self._read_span() != span:  # or else another handle has seen to it
            return False
        self._cursor.narrow(sound)
        warnings.warn(
            f"{self.directory} lacks frames, as after a power cut. It opens with {sound.end - sound.first:,} of its "
            f"{span.end - span.first:,} rows, and those written since its last flush may be damaged",
            stacklevel=2,
        )
        return True

    # Reading, with no lock

    def hold(self, action: Callable[[Span], Result], write: bool = False) -> Result:
        with self._lock:
            if self._is_closed:
                self._check_open()
            if write:
                return self._file_lock.hold(True, self._run_locked, action)
            span = self._cursor.read_between_appends()
            self.rewinds = self._cursor.rewinds
            if self.schema is None and span.end:
                self._take_up_first_write(span)
            if self._frame_store is not None and self._oldest is None:
                self._sweep(span, remove=False)
            return action(span)

    def fetch(self, keys: np.ndarray) -> tuple[np.ndarray, int]:
        edits = self._cursor.span.edits
        records, lowest = self._copy_records(keys)
        span = self._cursor.read()
        if span.edits != edits or edits % 2:
            self._copy_beside_assignments(keys.reshape(-1), records.reshape(keys.size, records.shape[-1]))
            span = self._cursor.span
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
        if self._journal[0] != edits:
            found = Journal.read(self._path("journal"), edits, self._stored_schema.row_bytes) if edits % 2 else None
            self._journal = edits, found
        return self._journal[1]

    def _read_span(self) -> Span:
        return self._cursor.read()

    # Writing, under the lock

    def append(self, rows: Rows) -> None:
        if rows.schema is not self.schema or self.frames:
            super().append(rows)
            return
        # The usual case goes through descriptors alone, so it need not check what now stands at the paths.
        with self._lock:
            if self._is_closed:
                self._check_open()
            self._file_lock.hold(True, self._append_records, rows.records)

    def append_record(self, record: Record) -> None:
        with self._lock:
            if self._is_closed or self.frames:
                super().append_record(record)
            else:
                self._file_lock.hold(True, self._append_one, record)

    def _append_records(self, locked_file: File, records: np.ndarray) -> None:
        span = self._span_to_append_to(locked_file)
        self._commit(records, len(records), span.log_end, span)

    def _append_one(self, locked_file: File, record: Record) -> None:
        """The fast path for one row: the steps of `_commit`, with no arrays."""
        first, end, edits, log_end = self._span_to_append_to(locked_file)
        slot = end % self.capacity
        is_full = end - first == self.capacity
        published = make_span((first + is_full, end + 1, edits, log_end))
        try:
            if is_full:
                self._block.reserve(slot, 1)
                self._cursor.write(make_span((first + 1, end, edits, log_end)))
            self._block.write_one(slot, record)
            self._cursor.write(published)
        except KeyboardInterrupt:
            if self._cursor.read().first > first:
                self._block.write_one(slot, record)
                self._cursor.write(published)
            raise

    def _span_to_append_to(self, locked_file: File) -> Span:
        span = self._cursor.read_locked()
        if locked_file is not self._checked_lock or span.edits % 2:
            return self._run_locked(locked_file, lambda span: span)
        return span

    def _run_locked(self, locked_file: File, action: Callable[[Span], Result]) -> Result:
        span = self._cursor.read_locked()
        self._check_in_place()
        self._checked_lock = locked_file
        if self.schema is None and not self._is_draft:
            self._take_up_first_write(span)
        if span.edits % 2 and self.schema is not None:
            span = self._finish_assignment(span, self._journal_of(span.edits))
        return action(span)

    def assign(self, keys: np.ndarray, records: np.ndarray) -> None:
        span = self._cursor.span
        journal = Journal.of(keys, records)
        for run in successive_runs(journal.keys):
            self._reserve(int(journal.keys[run.start]), run.stop - run.start)
        under_way = span._replace(edits=span.edits + 1)
        journal.write(self._path("journal"), under_way.edits)
        self._publish(under_way)
        self._finish_assignment(under_way, journal)

    def _finish_assignment(self, span: Span, journal: Journal | None) -> Span:
        if journal is not None:
            is_in_ring = (journal.keys >= span.first) & (journal.keys < span.end)
            self._write_scattered(*(journal if is_in_ring.all() else (part[is_in_ring] for part in journal)))
        finished = span._replace(edits=span.edits + 1)
        self._publish(finished)
        remove_journal(self._path("journal"))
        return finished

    def _publish(self, span: Span) -> None:
        self._cursor.write(span)

    def _check_in_place(self) -> None:
        """A directory that was only moved passes, since what is written through open files moves with it."""
        if self._cursor.file.is_gone() or (self.schema is not None and self._block.is_gone()):
            raise StorageError(
                f"the files of {self.directory} have been removed or swapped for others, and rows written since are "
                "not in it; open it again"
            )

    # The other files

    def _take_up_first_write(self, span: Span) -> None:
        """Another process may have made it."""
        self._reload_manifest()
        if self.schema is None and span.end:
            raise StorageError(f"{self.directory / MANIFEST_NAME} is damaged: it has no fields for the rows")

    def _path(self, kind: str) -> Path:
        return self.directory / self.manifest.file_name(kind)

    def _reload_manifest(self) -> None:
        """Take in what other processes have put in the manifest."""
        found = Manifest.read(self.directory)
        if found.id != self.manifest.id:
            raise StorageError(f"the buffer at {self.directory} has been replaced; open it again")
        self.manifest = found
        if self.schema is None and found.schema is not None:
            self._open_rows(found.schema, self._make_frame_store(found.schema))

    def _replace_manifest(self, manifest: Manifest) -> None:
        if not self._is_draft:
            # With no rows there is nothing to lose, and the first write syncs it.
            manifest.write(self.directory, sync=self._durable and manifest.schema is not None)
        self.manifest = manifest

    def _make_frame_store(self, schema: Schema) -> FrameStore | None:
        if not self.frames:
            return None
        return FrameStore(schema, self.frames, self.capacity, functools.partial(FileFrameLog, self._path("frames-")))

    def _create(self, schema: Schema, reserve: bool = True) -> None:
        frame_store = self._make_frame_store(schema)
        stored_schema = schema if frame_store is None else frame_store.stored_schema
        with replacing(self._path("rows.memmap"), sync=False) as file:
            file.grow(self.capacity * stored_schema.row_bytes, reserve)
        self._replace_manifest(dataclasses.replace(self.manifest, schema=schema))
        self._open_rows(schema, frame_store)

    def _open_rows(self, schema: Schema, frame_store: FrameStore | None) -> None:
        path = self._path("rows.memmap")
        stored_schema = schema if frame_store is None else frame_store.stored_schema
        block = FileBlock(path, self.capacity, stored_schema.row_bytes, self._read_only)
        size, expected = block.file_size(), self.capacity * stored_schema.row_bytes
        if size != expected:
            raise StorageError(f"{path} has {size:,} bytes, but {MANIFEST_NAME} says {expected:,}")
        self._attach(schema, block, frame_store)

    def read_notes(self) -> dict[str, object]:
        with self._lock, suppress(StorageError):  # a directory that has moved or gone has no newer ones
            self._check_open()
            self._reload_manifest()
        return dict(self.manifest.notes)

    def write_notes(self, changes: Mapping[str, object]) -> None:
        def write(span: Span) -> None:
            self._reload_manifest()
            self._replace_manifest(dataclasses.replace(self.manifest, notes={**self.manifest.notes, **changes}))

        if changes:
            self.hold(write, write=True)

    @property
    def sampler_place(self) -> str:
        return str(self._path("sampler"))

    def load_sampler(self) -> bytes | None:
        def load(span: Span) -> bytes | None:
            self._reload_manifest()
            if not self.manifest.has_sampler:
                return None
            with reported(self._path("sampler")):
                return self._path("sampler").read_bytes()

        return self.hold(load)

    def save_sampler(self, state: bytes) -> None:
        def save(span: Span) -> None:
            if not self._is_draft:
                self._reload_manifest()
            with replacing(self._path("sampler"), self._durable) as file:
                file.write(0, state)
            if not self.manifest.has_sampler:
                self._replace_manifest(dataclasses.replace(self.manifest, has_sampler=True))

        self.hold(save, write=True)

    def flush(self) -> None:
        if self._read_only or not self._durable:
            return
        span = self.hold(lambda span: span)  # which finds the rows, if another writer made the first
        if self._cursor.is_retired:
            return
        if self._cursor.was_written:
            self._check_in_place()
        elif self._cursor.file.is_gone():
            return
        # Rows before the cursor, and neither under the lock: writers need not wait for the disk.
        if self.schema is not None:
            self._block.flush()
        elif not self._is_draft:
            sync_path(self.directory / MANIFEST_NAME)
        frame_store = self._frame_store
        if frame_store is not None:
            frame_store.log.flush()
        self._cursor.file.sync()
        with suppress(StorageError):  # the directory may have been moved, which an open handle survives
            sync_path(self.directory)
        if self.frames:
            power_cut.note_flush(self._path("flushed"), span)

    def close(self) -> None:
        with self._lock:
            self._file_lock.close()
            self._cursor.file.close()
            self._detach()

    def delete(self) -> None:
        def remove(span: Span) -> None:
            with reported(self.directory):
                (self.directory / MANIFEST_NAME).unlink()
            housekeeping.remove_data(self.directory, lambda buffer_id: buffer_id == self.manifest.id)

        self.hold(remove, write=True)
        self.close()
