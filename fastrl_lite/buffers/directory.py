"""A ring in a directory, which any number of processes share. Shared memory is such a directory too."""

import dataclasses
import functools
import os
import struct
import zlib
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from fastrl_lite._files import File, LockedFile, Result, check_disk, failure, replacing, reported, sync_path
from fastrl_lite.buffers import manifest as manifests
from fastrl_lite.buffers.frame_log import FileFrameLog
from fastrl_lite.buffers.frames import Frames
from fastrl_lite.buffers.local import LocalRing, record_space
from fastrl_lite.buffers.manifest import Manifest
from fastrl_lite.buffers.ring import Span
from fastrl_lite.buffers.tensor_storage import PytorchTensorStorage
from fastrl_lite.data.schema import ALIGNMENT, Schema
from fastrl_lite.errors import StorageError
from fastrl_lite.places import Reach

_SPAN = struct.Struct("<4q")  # the cursor file is a span and its CRC-32, five int64 in all
_CURSOR_BYTES = _SPAN.size + 8
_RETIRED = b"\0"  # added to a cursor as it is removed, so that those who have it open stop writing
_CLUTTER = {".DS_Store", "lost+found", ".gitkeep", ".gitignore", ".ipynb_checkpoints", f"{manifests.NAME}.new"}


class DirectoryRing(LocalRing):
    """The cursor file is also the lock: shared for reading, exclusive for writing."""

    reach = Reach.MACHINE

    def __init__(self, directory: Path, manifest: Manifest, read_only: bool, durable: bool = True) -> None:
        self.directory, self.name, self.manifest = directory, str(directory), manifest
        self.capacity, self.frames = manifest.capacity, manifest.frames
        self._read_only, self._durable = read_only, durable
        self._listed = True  # false while a snapshot is being built, which the manifest must not show yet
        self._cursor = LockedFile(self._path("cursor"), os.O_RDONLY if read_only else os.O_RDWR)
        self._held: File
        self._last = _encoded(Span()), Span()  # the cursor as last seen, which spares decoding it again

    @staticmethod
    def open(directory: Path, read_only: bool, durable: bool = True, id: str | None = None) -> "DirectoryRing":
        while True:
            manifest = Manifest.read(directory)
            if id not in (None, manifest.id):
                raise StorageError(f"{directory} holds another buffer than the one that this handle was made for")
            ring = DirectoryRing(directory, manifest, read_only, durable)
            try:
                ring.hold(ring._verify)
                return ring
            except StorageError:
                ring.close()
                if Manifest.read(directory).id == manifest.id:  # or else a save has just replaced it
                    raise

    @staticmethod
    def open_or_create(directory: Path, capacity: int, frames: str | None, durable: bool = True) -> "DirectoryRing":
        def create() -> None:
            if not (directory / manifests.NAME).exists():  # another process may have been quicker
                clear_leftovers(directory, None)
                manifest = Manifest(capacity, frames)
                start_cursor(directory, manifest, durable)
                manifest.write(directory, durable)

        if not (directory / manifests.NAME).exists():
            check_disk(directory, capacity * ALIGNMENT)
            claiming(directory, create)
        return DirectoryRing.open(directory, False, durable)

    def _verify(self, span: Span) -> None:
        self._refresh()
        self._used_segments(span)

    def __reduce__(self) -> tuple[Any, ...]:
        return DirectoryRing.open, (self.directory, self._read_only, self._durable, self.manifest.id)

    def _path(self, kind: str) -> Path:
        return self.directory / f"{self.manifest.id}.{kind}"

    def hold(self, action: Callable[[Span], Result], write: bool = False, firm: bool = False) -> Result:
        return self._cursor.hold(write, self._locked, action, write)

    def _locked(self, file: File, action: Callable[[Span], Result], write: bool) -> Result:
        self._held = file
        try:
            cursor = os.pread(file.descriptor, _CURSOR_BYTES + len(_RETIRED), 0)
        except OSError as error:
            raise failure(file.path, error) from error
        span = self._last[1] if cursor == self._last[0] else self._decoded(cursor, write)
        if self.schema is None and (span.end or write) and self._listed:
            self._refresh()
            if self.schema is None and span.end:
                raise StorageError(f"{self.directory / manifests.NAME} is damaged: it has no fields for the rows")
        if self._frames is not None and not write:
            self._sweep(span, remove=False)
        return action(span)

    def _decoded(self, cursor: bytes, write: bool) -> Span:
        if cursor[_CURSOR_BYTES:] == _RETIRED:
            if write:
                raise StorageError(f"the buffer at {self.directory} has been removed or replaced; open it again")
            cursor = cursor[:_CURSOR_BYTES]
        span = Span._make(_SPAN.unpack_from(cursor)) if len(cursor) == _CURSOR_BYTES else Span()
        if cursor != _encoded(span) or not 0 <= span.first <= span.end <= span.first + self.capacity:
            raise StorageError(f"{self._held.path} is damaged or cut short")
        self._last = cursor, span
        return span

    def _publish(self, span: Span) -> None:
        self._last = _encoded(span), span
        self._held.write(0, self._last[0])

    def _refresh(self) -> None:
        """Take in what other processes have put in the manifest. The lock must be held."""
        if (found := Manifest.read(self.directory)).id != self.manifest.id:
            raise StorageError(f"the buffer at {self.directory} has been replaced; open it again")
        self.manifest = found
        if self.schema is None and found.schema is not None:
            self._open_rows(found.schema, self._frames_of(found.schema))

    def _amend(self, **changes: Any) -> None:
        manifest = dataclasses.replace(self.manifest, **changes)
        if self._listed:
            manifest.write(self.directory, self._durable)
        self.manifest = manifest

    def _frames_of(self, schema: Schema) -> Frames | None:
        log = functools.partial(FileFrameLog, self._path("frames-"))
        return Frames(schema, self.frames, self.capacity, log) if self.frames else None

    def _open_rows(self, schema: Schema, frames: Frames | None) -> None:
        path, space = self._path("rows.memmap"), record_space(frames.stored if frames else schema)
        rows = PytorchTensorStorage.load_from(path, space, capacity=self.capacity, read_only=self._read_only)
        if (size := path.stat().st_size) != rows._array.nbytes:
            raise StorageError(f"{path} has {size:,} bytes, but {manifests.NAME} says {rows._array.nbytes:,}")
        self._attach(schema, rows, frames)

    def _create(self, schema: Schema, reserve: bool = True) -> None:
        frames = self._frames_of(schema)
        with replacing(self._path("rows.memmap"), sync=False) as file:
            file.grow(self.capacity * (frames.stored if frames else schema).row_bytes, reserve)
        self._amend(schema=schema)
        self._open_rows(schema, frames)

    def notes(self, **changes: Any) -> dict[str, Any]:
        def change(span: Span) -> None:
            self._refresh()
            self._amend(notes=self.manifest.notes | changes)

        if changes:
            self.hold(change, write=True)
        return dict(self.manifest.notes)

    def load_sampler(self) -> bytes | None:
        def load(span: Span) -> bytes | None:
            self._refresh()
            with reported(self._path("sampler")):
                return self._path("sampler").read_bytes() if self.manifest.has_sampler else None

        return self.hold(load)

    def sampler_place(self) -> str:
        return str(self._path("sampler"))

    def save_sampler(self, state: bytes) -> None:
        def save(span: Span) -> None:
            if self._listed:
                self._refresh()
            with replacing(self._path("sampler"), self._durable) as file:
                file.write(0, state)
            if not self.manifest.has_sampler:
                self._amend(has_sampler=True)

        self.hold(save, write=True)

    def flush(self) -> None:
        if self._read_only or not self._durable:
            return
        self.hold(len)  # which finds the rows, if another writer made the first
        # Rows before the cursor, and neither under the lock: writers need not wait for the disk.
        if self.schema is not None:
            self._rows._flush()
        if self._frames is not None:
            self._frames.log.flush()
        self._held.sync()
        with suppress(StorageError):  # the directory may have been moved, which an open handle survives
            sync_path(self.directory)

    def close(self) -> None:
        self._cursor.close()
        if self.schema is not None:
            self._rows._release()
        self._frames = None

    def delete(self) -> None:
        def remove(span: Span) -> None:
            with reported(self.directory):
                (self.directory / manifests.NAME).unlink()
            remove_data(self.directory, lambda id: id == self.manifest.id)

        self.hold(remove, write=True)
        self.close()


def _encoded(span: Span) -> bytes:
    packed = _SPAN.pack(*span)
    return packed + zlib.crc32(packed).to_bytes(8, "little")


def start_cursor(directory: Path, manifest: Manifest, sync: bool) -> None:
    with replacing(directory / f"{manifest.id}.cursor", sync) as file:
        file.write(0, _encoded(Span()))


def claiming(directory: Path, action: Callable[[], None]) -> None:
    """Make the directory and call `action`, while nobody else creates or saves a buffer in it."""
    if directory.is_file():
        raise StorageError(f"{directory} is a file, and a buffer needs a directory")
    with reported(directory):
        directory.mkdir(parents=True, exist_ok=True)
    with closing(LockedFile(directory, os.O_RDONLY)) as lock:
        lock.hold(True, lambda file: action())


def clear_leftovers(directory: Path, current: Manifest | None) -> None:
    """Remove what a killed creation or save left. Without a manifest, anything else there is an error."""
    if current is None:
        names = sorted(set(os.listdir(directory)) - _CLUTTER)
        for name in names:
            match = manifests.DATA_FILE.fullmatch(name)
            if match is None:
                raise StorageError(
                    f"{directory} is not empty and holds no buffer: it has {name!r} and no {manifests.NAME}"
                )
            if match[2] != "cursor" and f"{match[1]}.saving" not in names:
                raise StorageError(f"{directory / manifests.NAME} is missing, though the rows of a buffer are there")
    remove_data(directory, lambda id: current is None or id != current.id)


def remove_data(directory: Path, doomed: Callable[[str], bool]) -> None:
    # A `saving` marker goes last, since it is what shows the others to be leftovers.
    for name in sorted(os.listdir(directory), key=lambda name: name.endswith(".saving")):
        if (match := manifests.DATA_FILE.fullmatch(name)) and doomed(match[1]):
            if match[2] == "cursor":
                with suppress(StorageError), File(directory / name, os.O_WRONLY) as file:
                    file.write(_CURSOR_BYTES, _RETIRED)
            with reported(directory / name):
                (directory / name).unlink(missing_ok=True)
