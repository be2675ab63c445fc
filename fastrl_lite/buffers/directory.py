"""A ring in a directory, which any number of processes share. Shared memory is such a directory too."""

import dataclasses
import functools
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fastrl_lite._files import File, LockedFile, check_disk, replacing, reported, sync_path
from fastrl_lite._process import Reach
from fastrl_lite.buffers import manifest as manifests
from fastrl_lite.buffers.frame_log import FileFrameLog
from fastrl_lite.buffers.frames import Frames
from fastrl_lite.buffers.local import LocalRing, record_space
from fastrl_lite.buffers.manifest import Manifest
from fastrl_lite.buffers.ring import Span
from fastrl_lite.buffers.tensor_storage import PytorchTensorStorage
from fastrl_lite.data.schema import ALIGNMENT, Schema
from fastrl_lite.errors import StorageError

_SPAN = struct.Struct("<4q")  # the cursor file is a span and its CRC-32, five int64 in all
_CURSOR_BYTES = _SPAN.size + 8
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

    @staticmethod
    def open(directory: Path, read_only: bool, durable: bool = True, id: str | None = None) -> "DirectoryRing":
        while True:
            manifest = Manifest.read(directory)
            if id not in (None, manifest.id):
                raise StorageError(f"{directory} holds another buffer than the one that this handle was made for")
            ring = DirectoryRing(directory, manifest, read_only, durable)
            try:
                with ring.holding() as span:
                    ring._refresh()
                    ring._used_segments(span)
                return ring
            except StorageError:
                ring.close()
                if Manifest.read(directory).id == manifest.id:  # or else a save has just replaced it
                    raise

    @staticmethod
    def open_or_create(directory: Path, capacity: int, frames: str | None, durable: bool = True) -> "DirectoryRing":
        if not (directory / manifests.NAME).exists():
            check_disk(directory, capacity * ALIGNMENT)
            with claimed(directory):
                if not (directory / manifests.NAME).exists():
                    clear_leftovers(directory, None)
                    manifest = Manifest(capacity, frames)
                    start_cursor(directory, manifest, durable)
                    manifest.write(directory, durable)
        return DirectoryRing.open(directory, False, durable)

    def __reduce__(self) -> tuple[Any, ...]:
        return DirectoryRing.open, (self.directory, self._read_only, self._durable, self.manifest.id)

    def _path(self, kind: str) -> Path:
        return self.directory / f"{self.manifest.id}.{kind}"

    @contextmanager
    def holding(self, write: bool = False, firm: bool = False) -> Iterator[Span]:
        with self._cursor.hold(write) as file:
            self._held = file
            try:
                cursor = os.pread(file.descriptor, _CURSOR_BYTES + 1, 0)
            except OSError:
                cursor = b""
            span = Span._make(_SPAN.unpack_from(cursor)) if len(cursor) == _CURSOR_BYTES else Span()
            if cursor != _encoded(span) or not 0 <= span.first <= span.end <= span.first + self.capacity:
                raise StorageError(f"{file.path} is damaged or cut short")
            if write and not os.fstat(file.descriptor).st_nlink:
                raise StorageError(f"the buffer at {self.directory} has been removed or replaced; open it again")
            if self.schema is None and (span.end or write) and self._listed:
                self._refresh()
                if self.schema is None and span.end:
                    raise StorageError(f"{self.directory / manifests.NAME} is damaged: it has no fields for the rows")
            if self._frames is not None and not write:
                self._sweep(span, remove=False)
            yield span

    def _publish(self, span: Span) -> None:
        self._held.write(0, _encoded(span))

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
        with self.holding(write=bool(changes)):
            if changes:
                self._refresh()
                self._amend(notes=self.manifest.notes | changes)
            return dict(self.manifest.notes)

    def load_sampler(self) -> bytes | None:
        with self.holding(), reported(self._path("sampler")):
            self._refresh()
            return self._path("sampler").read_bytes() if self.manifest.has_sampler else None

    def sampler_place(self) -> str:
        return str(self._path("sampler"))

    def save_sampler(self, state: bytes) -> None:
        with self.holding(write=True):
            if self._listed:
                self._refresh()
            with replacing(self._path("sampler"), self._durable) as file:
                file.write(0, state)
            if not self.manifest.has_sampler:
                self._amend(has_sampler=True)

    def flush(self) -> None:
        if self._read_only or not self._durable:
            return
        with self.holding():  # which also finds the rows of other writers
            pass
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
        with self.holding(write=True), reported(self.directory):
            (self.directory / manifests.NAME).unlink()
            remove_data(self.directory, lambda id: id == self.manifest.id)
        self.close()


def _encoded(span: Span) -> bytes:
    packed = _SPAN.pack(*span)
    return packed + zlib.crc32(packed).to_bytes(8, "little")


def start_cursor(directory: Path, manifest: Manifest, sync: bool) -> None:
    with replacing(directory / f"{manifest.id}.cursor", sync) as file:
        file.write(0, _encoded(Span()))


@contextmanager
def claimed(directory: Path) -> Iterator[None]:
    """Make the directory, and keep others from creating or saving a buffer in it."""
    if directory.is_file():
        raise StorageError(f"{directory} is a file, and a buffer needs a directory")
    with reported(directory):
        directory.mkdir(parents=True, exist_ok=True)
    lock = LockedFile(directory, os.O_RDONLY)
    try:
        with lock.hold(exclusive=True):
            yield
    finally:
        lock.close()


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


def remove_data(directory: Path, doomed: Any) -> None:
    # A `saving` marker goes last, since it is what shows the others to be leftovers.
    for name in sorted(os.listdir(directory), key=lambda name: name.endswith(".saving")):
        if (match := manifests.DATA_FILE.fullmatch(name)) and doomed(match[1]):
            with reported(directory / name):
                (directory / name).unlink(missing_ok=True)
