"""Making, opening, flushing and removing the files of a ring in a directory.

The manifest changes rarely, in one step and under the writers' lock. A handle reads it again when it needs what
another process may have put there.
"""

import dataclasses
import functools
import os
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import cast

import numpy as np

from fastrl_lite._core.ring import Appender, Slots
from fastrl_lite._files import File, check_disk, replacing, reported, sync_path
from fastrl_lite._optional import require
from fastrl_lite.buffers.frames import FrameStore
from fastrl_lite.buffers.ragged import Compactor, RaggedLog
from fastrl_lite.buffers.rings.directory import housekeeping, recovery
from fastrl_lite.buffers.rings.directory.claim import MachineClaim, this_machine
from fastrl_lite.buffers.rings.directory.concurrency import FileRing
from fastrl_lite.buffers.rings.directory.manifest import MANIFEST_NAME, Manifest
from fastrl_lite.buffers.segments import SegmentFiles
from fastrl_lite.buffers.span import Span
from fastrl_lite.data.schema import ALIGNMENT, Schema
from fastrl_lite.errors import StorageError


class DirectoryRing(FileRing):
    """A ring in a directory. Unless `durable`, it never syncs. A draft is a snapshot that no manifest shows yet."""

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
        self._recovered_on: str | None = None  # the machine, if the cursor has been found to show only sound rows
        super().__init__(self._path("cursor"), self._path("journal"), read_only)
        if durable and not (read_only or is_draft):
            self._claim = MachineClaim(self._path("writer-"))
        self._span_at_open = self.cursor.read()

    @staticmethod
    def open(
        directory: Path,
        read_only: bool,
        durable: bool = True,
        expected_id: str | None = None,
        recovered_on: str | None = None,
    ) -> "DirectoryRing":
        """A pickled handle passes `expected_id`, and `recovered_on` to skip recovery unless the machine rebooted."""
        manifest = Manifest.read(directory)
        if expected_id not in (None, manifest.id):
            raise StorageError(f"{directory} holds another buffer than the one that this handle was made for")
        manifest.check_is_current(directory)
        with ExitStack() as on_error:
            ring = on_error.enter_context(closing(DirectoryRing(directory, manifest, read_only, durable)))
            ring.verify(may_have_lost_power=durable and recovered_on != this_machine())
            on_error.pop_all()
        return ring

    @staticmethod
    def create_if_absent(directory: Path, capacity: int, frames: str | None, durable: bool = True) -> None:
        def create() -> None:
            if Manifest.exists(directory):  # another process was quicker
                return
            housekeeping.check_only_leftovers(directory)
            housekeeping.remove_other_data(directory, kept=None)
            manifest = Manifest(capacity, frames)
            housekeeping.create_cursor(directory, manifest, durable)
            manifest.write(directory, durable)

        if not Manifest.exists(directory):
            check_disk(directory, capacity * ALIGNMENT)  # no row is smaller
            housekeeping.with_directory_locked(directory, create)

    def __reduce__(self) -> tuple[object, ...]:
        return DirectoryRing.open, (
            self.directory,
            self._read_only,
            self._durable,
            self.manifest.id,
            self._recovered_on,
        )

    def verify(self, may_have_lost_power: bool) -> None:
        """Raise unless every file that the rows need is there, and long enough. What a power cut broke is left out."""
        self.hold(lambda span: self._reload_manifest())
        self._recovered_on = this_machine()
        for segments in self._logs:  # so that an open snapshot stays readable when a newer one replaces it
            segments.map_all()
        if self.schema is None:
            return
        if may_have_lost_power and self.hold(lambda span: self._sound_span(span) != span):
            # Beside a live writer rows come and go, so what looks wrong is looked at again while writers wait.
            self.hold_shared(self._leave_out_unsound) if self._read_only else self.hold(self._leave_out_unsound, True)
            return
        self.hold(self.check_logs)
        if may_have_lost_power and not self._read_only and len(self.hold(self._find_unpublished)):
            self.hold(lambda span: self._erase(self._find_unpublished(span)), write=True)

    def _sound_span(self, span: Span) -> Span:
        flushed_end, overwrite_limit = self.cursor.flushed_end, self.cursor.overwrite_limit
        if len(unpublished := self._find_unpublished(span)):
            overwrite_limit = max(
                overwrite_limit, int(unpublished[-1]) + recovery.rows_in_a_page(self._slots.slot_bytes)
            )
        return recovery.sound_span(self, span, flushed_end, overwrite_limit - self.capacity)

    def _find_unpublished(self, span: Span) -> np.ndarray:
        first = span.first + self.capacity if self._has_holes else span.end  # reading a hole can take up memory
        return recovery.find_unpublished(self, first, span.end + self.capacity, self._slots.slot_bytes)

    def _leave_out_unsound(self, span: Span) -> None:
        """A read-only handle does so for itself alone."""
        self._reload_manifest()  # which raises if the files are gone because a newer snapshot stands here
        sound = self._sound_span(span)
        self.check_logs(sound)
        if sound == span:
            return
        recovery.warn_of_power_cut(self.name, span, sound)
        if self._read_only:
            self.cursor.narrow(sound)
            self._recovered_on = None
            return
        discarded = np.concatenate([np.arange(sound.end, span.end), self._find_unpublished(span)])
        self.cursor.write(sound.first, sound.end, flushed_end=min(sound.end, self.cursor.flushed_end))
        self._cursor_file.sync()
        self._erase(discarded)
        self.flush()

    def _erase(self, keys: np.ndarray) -> None:
        """These keys will be issued again. Their old rows must not pass for the new ones after another power cut."""
        for positions in self.chunks(0, len(keys), self._slots.slot_bytes):
            stale = keys[positions]
            is_damaged = self.fetch(stale).is_damaged
            for key in (stale if is_damaged is None else stale[~is_damaged]).tolist():
                end_of_record = key % self.capacity * self._slots.slot_bytes + self._slots.row_bytes
                self._rows_file.write(end_of_record, bytes(self._slots.slot_bytes - self._slots.row_bytes))
        self._rows_file.sync()

    def _find_first_write(self, span: Span) -> None:
        if self._is_draft:
            return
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
            self._open_rows(found.schema)

    def _replace_manifest(self, manifest: Manifest) -> None:
        if not self._is_draft:
            manifest.write(self.directory, self._durable)
        self.manifest = manifest

    def _create(self, schema: Schema, reserve: bool = True) -> None:
        manifest = dataclasses.replace(self.manifest, schema=schema)
        if self.frames == "compress":
            require("lz4.block", "compress")
        with replacing(self._path("rows.memmap"), sync=self._durable and not self._is_draft) as file:
            file.grow(self.capacity * manifest.sections().slot_bytes, reserve)
        self._replace_manifest(manifest)
        self._open_rows(schema)

    def _open_rows(self, schema: Schema) -> None:
        file = File(self._path("rows.memmap"), os.O_RDONLY if self._read_only else os.O_RDWR)
        sections = self.manifest.sections()
        expected = self.capacity * sections.slot_bytes
        file.check_size(expected)
        if file.size() != expected:
            raise StorageError(f"{file.path} has {file.size():,} bytes, but {MANIFEST_NAME} says {expected:,}")
        with reported(file.path):
            slots = Slots(self.capacity, sections.row_bytes, sections, file, writable=not self._read_only)
        frame_store, logs = None, []
        if self.frames:
            make_segments = functools.partial(SegmentFiles, self._path("frames-"))
            frame_store = FrameStore(schema, self.frames, self.capacity, make_segments)
            logs.append(cast(SegmentFiles, frame_store.segments))
        if schema.cell_count:
            self._cell_store = RaggedLog(self._path("cells-"), self.manifest.stored_schema(), self.capacity)
            self._compactor = Compactor(self._cell_store)
            logs.append(self._cell_store.segments)
        self._rows_file, self._has_holes, self._logs = file, file.has_holes(), tuple(logs)
        self._attach(schema, slots, frame_store)
        if not (logs or self._read_only):
            self._appender = Appender(slots, self.cursor, schema.packer, schema)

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
            with reported(self._path("sampler")), suppress(FileNotFoundError):
                return self._path("sampler").read_bytes()
            self._reload_manifest()  # which raises if it is gone because a newer snapshot stands here
            return b""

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
        if self.cursor.is_retired:
            return
        if span != self._span_at_open:  # by any writer, such as this process's workers
            self._check_in_place()
        elif self._cursor_file.is_gone():
            return

        def note_flush(now: Span) -> None:
            if now.edits != span.edits:  # rows were assigned while they did not yet count as flushed
                self._sync_rows()
            self.cursor.write(flushed_end=max(span.end, self.cursor.flushed_end), overwrite_limit=0)

        self._sync_rows()  # not under the lock, so that writers need not wait for the disk
        if span.end > self.cursor.flushed_end or self.cursor.overwrite_limit:
            self.hold(note_flush, write=True)
        self._cursor_file.sync()

    def _sync_rows(self) -> None:
        for segments in self._logs:
            segments.sync()
        if self.schema is not None:
            self._check_size()
            self._rows_file.sync()
        with suppress(StorageError):  # the directory may have been moved, which an open handle survives
            sync_path(self.directory)

    def delete(self) -> None:
        def remove(span: Span) -> None:
            with reported(self.directory):
                (self.directory / MANIFEST_NAME).unlink()
            housekeeping.remove_data(self.directory, lambda buffer_id: buffer_id == self.manifest.id)

        self.hold(remove, write=True)
        self.close()
