"""A ring in a directory, which any number of processes share. Shared memory is such a directory too.

The manifest changes rarely, in one step and under the writers' lock. A handle reads it again when it needs what
another process may have put there.
"""

import dataclasses
import functools
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from fastrl_lite._files import check_disk, replacing, reported, sync_path
from fastrl_lite.buffers.blocks import FileBlock
from fastrl_lite.buffers.frames import FileFrameLog, FrameStore
from fastrl_lite.buffers.ragged import CellLog, slot_bytes
from fastrl_lite.buffers.ragged.keeper import CellKeeper
from fastrl_lite.buffers.rings import cursor, housekeeping, power_cut
from fastrl_lite.buffers.rings.manifest import MANIFEST_NAME, Manifest
from fastrl_lite.buffers.rings.shared import SharedRing
from fastrl_lite.buffers.span import Span
from fastrl_lite.data.schema import ALIGNMENT, Schema
from fastrl_lite.errors import StorageError


class DirectoryRing(SharedRing):
    """One that is not `durable` never waits for the disk. A draft is a snapshot that no manifest shows yet."""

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
        self._synced_first = self._synced_edits = 0  # of the cursor, as this handle last put it on the disk
        super().__init__(self._path("cursor"), self._path("journal"), read_only)
        self._span_at_open = self._cursor.read()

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
        is_recovered = self._cell_keeper is not None and self._leave_out_rows_without_cells(self._cell_keeper.log)
        lacks_note = False
        if self.frames:
            flushed = power_cut.last_flush(self._path("flushed"), self.capacity)
            is_recovered |= self.hold(lambda span: self._leave_out_rows_without_frames(span, flushed))
            lacks_note = flushed is None
        # Only now, since a flush would make what is still missing look like damage.
        if not self._read_only and (is_recovered or lacks_note):
            if is_recovered:
                self.hold(self._publish, write=True)
            self.flush()

    def _leave_out_rows_without_cells(self, log: CellLog) -> bool:
        note = self._path("cells-flushed")
        flushed = power_cut.last_flush(note, self.capacity) or Span()

        def leave_out_broken(span: Span) -> bool:
            self._reload_manifest()  # which raises if the files are gone because a newer snapshot stands here
            sound = power_cut.part_with_cells(self, log, span, flushed, power_cut.flushed_sizes(note))
            return self._narrow(span, sound, "text or ragged values")

        log.map_all()
        # Beside a live writer cells come and go, so what looks wrong is looked at again while writers wait.
        looks_wrong = self.hold(lambda span: power_cut.may_lack_cells(self, log, span, flushed))
        return looks_wrong and self._hold_shared(leave_out_broken)

    def _leave_out_rows_without_frames(self, span: Span, flushed: Span | None) -> bool:
        if self._frame_store is None:
            return False
        return self._narrow(span, power_cut.part_with_frames(self, self._frame_store, span, flushed), "frames")

    def _narrow(self, span: Span, sound: Span, lacking: str) -> bool:
        if sound == span or self._read_span() != span:  # or else another handle has seen to it
            return False
        self._cursor.narrow(sound)
        warnings.warn(
            f"{self.directory} lacks {lacking}, as after a power cut. It opens with {sound.end - sound.first:,} of "
            f"its {span.end - span.first:,} rows, and those written since its last flush may be damaged",
            stacklevel=2,
        )
        return True

    def _prepare_to_remove_frames(self, span: Span) -> None:
        """After a power cut, the cursor on the disk must not have flushed rows whose frames are gone."""
        flushed = power_cut.last_flush(self._path("flushed"), self.capacity)
        if flushed is not None and self._synced_first < flushed.end:
            self._cursor.file.sync()
            self._synced_first = span.first

    def has_flushed(self, key: int) -> bool:
        flushed = power_cut.last_flush(self._path("cells-flushed"), self.capacity)
        return flushed is not None and key < flushed.end

    def prepare_to_remove_cells(self) -> None:
        """Neither the cursor nor the slots on the disk may have flushed rows whose cells are gone."""
        span = self._cursor.span
        if self.has_flushed(self._synced_first):
            if span.edits != self._synced_edits:
                self._block.flush()
            self._cursor.file.sync()
            sync_path(self.directory)  # were the newest segment lost, the numbers in the note would be used again
            self._synced_first, self._synced_edits = span.first, span.edits

    def _take_up_first_write(self, span: Span) -> None:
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
            file.grow(self.capacity * slot_bytes(stored_schema), reserve)
        self._replace_manifest(dataclasses.replace(self.manifest, schema=schema))
        self._open_rows(schema, frame_store)

    def _open_rows(self, schema: Schema, frame_store: FrameStore | None) -> None:
        path = self._path("rows.memmap")
        stored_schema = schema if frame_store is None else frame_store.stored_schema
        block = FileBlock(path, self.capacity, slot_bytes(stored_schema), self._read_only)
        size, expected = block.file_size(), self.capacity * block.row_bytes
        if size != expected:
            raise StorageError(f"{path} has {size:,} bytes, but {MANIFEST_NAME} says {expected:,}")
        if schema.cell_count:
            self._cell_store = log = CellLog(self._path("cells-"), stored_schema, self.capacity)
            self._cell_keeper = CellKeeper(log)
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
        if span != self._span_at_open:  # by any writer, such as this process's workers
            self._check_in_place()
        elif self._cursor.file.is_gone():
            return
        # Rows before the cursor, and neither under the lock: writers need not wait for the disk.
        keeper = self._cell_keeper
        if keeper is not None:
            segment_sizes = keeper.log.files.sizes()
            keeper.log.files.sync()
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
        if keeper is not None:
            power_cut.note_flush_of_cells(self._path("cells-flushed"), span, segment_sizes)

    def delete(self) -> None:
        def remove(span: Span) -> None:
            with reported(self.directory):
                (self.directory / MANIFEST_NAME).unlink()
            housekeeping.remove_data(self.directory, lambda buffer_id: buffer_id == self.manifest.id)

        self.hold(remove, write=True)
        self.close()
