"""A ring in a directory, which any number of processes share. Shared memory is such a directory too.

The cursor file holds the span, and is also the lock: shared for reading, exclusive for writing. The manifest changes
rarely, and only under that lock. A handle reads it again when it needs what another process may have put there.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from fastrl_lite._files import File, LockedFile, Result, check_disk, failure, replacing, reported, sync_path
from fastrl_lite.buffers.blocks import FileBlock
from fastrl_lite.buffers.frames import FileFrameLog, FrameStore
from fastrl_lite.buffers.rings import cursor, housekeeping
from fastrl_lite.buffers.rings.local import LocalRing
from fastrl_lite.buffers.rings.manifest import MANIFEST_NAME, Manifest
from fastrl_lite.buffers.span import Span
from fastrl_lite.data.schema import ALIGNMENT, Schema
from fastrl_lite.errors import StorageError
from fastrl_lite.places import Reach


class DirectoryRing(LocalRing):
    """One that is not `durable` never waits for the disk. A draft is a snapshot that no manifest shows yet."""

    reach = Reach.MACHINE
    _cursor_file: File  # set whenever the lock is taken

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
        self._lock = LockedFile(self._path("cursor"), os.O_RDONLY if read_only else os.O_RDWR)
        self._last_cursor = cursor.encode(Span()), Span()  # as last seen, which spares decoding it again

    @staticmethod
    def open(directory: Path, read_only: bool, durable: bool = True, expected_id: str | None = None) -> "DirectoryRing":
        while True:
            manifest = Manifest.read(directory)
            if expected_id not in (None, manifest.id):
                raise StorageError(f"{directory} holds another buffer than the one that this handle was made for")
            ring = DirectoryRing(directory, manifest, read_only, durable)
            try:
                ring.verify()
                return ring
            except StorageError:
                ring.close()
                if Manifest.read(directory).id == manifest.id:  # or else a save has just replaced it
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
        """Raise unless every file that the rows need is there, and long enough."""

        def check(span: Span) -> None:
            self._reload_manifest()
            self._check_frames(span)

        self.hold(check)

    def hold(self, action: Callable[[Span], Result], write: bool = False, exclusive: bool = False) -> Result:
        return self._lock.hold(write, self._run_locked, action, write)

    def _run_locked(self, cursor_file: File, action: Callable[[Span], Result], write: bool) -> Result:
        self._cursor_file = cursor_file
        try:
            data = os.pread(cursor_file.descriptor, cursor.MAX_SIZE, 0)
        except OSError as error:
            raise failure(cursor_file.path, error) from error
        last_data, span = self._last_cursor
        if data != last_data:
            span = self._decode_cursor(data, write)
        if self.schema is None and not self._is_draft and (span.end or write):
            self._reload_manifest()  # another process may have made the first write
            if self.schema is None and span.end:
                raise StorageError(f"{self.directory / MANIFEST_NAME} is damaged: it has no fields for the rows")
        if self._frame_store is not None and not write:
            self._sweep(span, remove=False)
        return action(span)

    def _decode_cursor(self, data: bytes, write: bool) -> Span:
        is_retired = cursor.is_retired(data)
        if is_retired and write:
            raise StorageError(f"the buffer at {self.directory} has been removed or replaced; open it again")
        span = cursor.decode(data, self.capacity, self._cursor_file.path)
        if not is_retired:  # or the next write would not notice
            self._last_cursor = data, span
        return span

    def _publish(self, span: Span) -> None:
        data = cursor.encode(span)
        self._last_cursor = data, span
        self._cursor_file.write(0, data)

    def _path(self, kind: str) -> Path:
        return self.directory / self.manifest.file_name(kind)

    def _reload_manifest(self) -> None:
        """Take in what other processes have put in the manifest. The lock must be held."""
        found = Manifest.read(self.directory)
        if found.id != self.manifest.id:
            raise StorageError(f"the buffer at {self.directory} has been replaced; open it again")
        self.manifest = found
        if self.schema is None and found.schema is not None:
            self._open_rows(found.schema, self._make_frame_store(found.schema))

    def _replace_manifest(self, manifest: Manifest) -> None:
        if not self._is_draft:
            manifest.write(self.directory, self._durable)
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
        size, expected = path.stat().st_size, self.capacity * stored_schema.row_bytes
        if size != expected:
            raise StorageError(f"{path} has {size:,} bytes, but {MANIFEST_NAME} says {expected:,}")
        self._attach(schema, block, frame_store)

    def read_notes(self) -> dict[str, object]:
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
        self.hold(lambda span: None)  # which finds the rows, if another writer made the first
        # Rows before the cursor, and neither under the lock: writers need not wait for the disk.
        if self.schema is not None:
            self._block.flush()
        if self._frame_store is not None:
            self._frame_store.log.flush()
        self._cursor_file.sync()
        with suppress(StorageError):  # the directory may have been moved, which an open handle survives
            sync_path(self.directory)

    def close(self) -> None:
        self._lock.close()
        self._detach()

    def delete(self) -> None:
        def remove(span: Span) -> None:
            with reported(self.directory):
                (self.directory / MANIFEST_NAME).unlink()
            housekeeping.remove_data(self.directory, lambda buffer_id: buffer_id == self.manifest.id)

        self.hold(remove, write=True)
        self.close()
