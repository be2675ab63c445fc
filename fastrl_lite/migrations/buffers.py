"""Buffer directories and state dicts of versions 1 and 2, whose rows have no checksums.

In those, a stack of frames is only its references, and a record in a directory is followed only by the references of
its cells. The cursor is `first`, `end`, the count of edits, the end of the frames and a CRC-32, as int64. The files
`flushed` and `cells-flushed` start with a copy of it as of the last flush, in which the fourth number is where the
frames or the cells then ended. The gamma of merged rows is in the notes.
"""

import json
import os
import struct
import time
import zlib
from collections.abc import Callable, Collection, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from fastrl_lite._core.cursor import Cursor
from fastrl_lite._core.ring import Slots
from fastrl_lite._files import File, LockedFile, Result, reported
from fastrl_lite.buffers import snapshot
from fastrl_lite.buffers.frames import FrameLayout, FrameStore
from fastrl_lite.buffers.ragged import RaggedLog
from fastrl_lite.buffers.ragged.log import OFFSET_MASK, SEGMENT_SHIFT
from fastrl_lite.buffers.rings.directory import housekeeping, recovery
from fastrl_lite.buffers.rings.directory.manifest import MANIFEST_NAME, VERSION, Manifest
from fastrl_lite.buffers.rings.journal import JournalFile
from fastrl_lite.buffers.rings.local import Fetched, LocalRing
from fastrl_lite.buffers.segments import SegmentFiles, Segments
from fastrl_lite.buffers.span import Span
from fastrl_lite.data import codec
from fastrl_lite.data.cells import blank, sizes_in, stubs_of
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.errors import StorageError
from fastrl_lite.migrations.notes import noted_gamma
from fastrl_lite.places import Reach
from fastrl_lite.samplers.fields import leaves_to_read

_CURSOR = struct.Struct("<5q")
_PAUSES = (0, 0.001, 0.01, 0.05)  # in seconds, before reading again a cursor that a writer may be changing


def upgrade_directory(directory: Path) -> None:
    """Copy the rows to new files. The old ones go only once the manifest has been replaced, in one step."""

    def upgrade() -> None:
        manifest = Manifest.read(directory)
        if manifest.version < VERSION:  # or else another process was quicker
            with closing(LockedFile(directory / manifest.file_name("cursor"), os.O_RDWR)) as writers_lock:
                writers_lock.hold(True, lambda file: copy(manifest))

    def copy(manifest: Manifest) -> None:
        with closing(OldRing(directory)) as ring:
            try:
                snapshot.copy_over(directory, ring, ring.load_sampler, manifest.is_snapshot)
            except StorageError as error:
                advice = "Nothing has changed, and ReplayBuffer.open still reads each sound row"
                raise StorageError(f"cannot upgrade {directory} to this release: {error}. {advice}") from None

    housekeeping.with_directory_locked(directory, upgrade)


def upgrade_state_dict(state: Mapping[str, Any]) -> dict[str, Any]:
    place = snapshot.STATE_DICT
    manifest = Manifest.from_json(codec.parse_json(state["manifest"], place), place)
    upgraded = {**state, "manifest": json.dumps(manifest.to_json()), "gamma": noted_gamma(manifest.notes)}
    if manifest.schema is not None and manifest.frames:
        frames = FrameStore(manifest.schema, manifest.frames, manifest.capacity, Segments)
        with codec.damaged(place):
            for segment, start, data in state["frames"]:
                frames.segments.write(int(segment), int(start), snapshot.bytes_of(data).data)
            schema = _old_stored_schema(manifest)
            records = snapshot.bytes_of(state["records"])
            rows = Rows(schema, records.reshape(len(records), schema.row_bytes))
            if schema.cell_count:
                rows = codec.with_cells(rows, snapshot.bytes_of(state["cells"]).tobytes(), 0, place)
            upgraded["records"] = torch.from_numpy(_with_checksums_of_frames(rows, frames)[0].records)
    return upgraded


class OldRing(LocalRing):
    """A read-only ring that converts each slot as it is read, and changes nothing on the disk."""

    reach = Reach.MACHINE
    _cell_store: RaggedLog | None = None

    def __init__(self, directory: Path) -> None:
        self._directory, self.name = directory, str(directory)
        found = Manifest.read_json(directory)
        manifest = self._manifest = Manifest.from_json(found, str(directory / MANIFEST_NAME))
        if manifest.version == VERSION:
            raise self._upgraded()
        self.capacity, self.frames = manifest.capacity, manifest.frames
        self._cursor_file = File(self._path("cursor"), os.O_RDONLY)
        self._journal_file = JournalFile(self._path("journal"))
        self._cursor_bytes: bytes | None = None
        super().__init__(Cursor(Span, self.capacity))
        if manifest.schema is not None:
            self._open_rows(manifest.schema, found)
        self.hold(self._leave_out_unsound)

    def __reduce__(self) -> tuple[object, ...]:
        return OldRing, (self._directory,)

    def _path(self, kind: str) -> Path:
        return self._directory / self._manifest.file_name(kind)

    def _open_rows(self, schema: Schema, found: dict[str, Any]) -> None:
        old = self._old_schema = _old_stored_schema(self._manifest)
        row_bytes = old.row_bytes + 8 * old.cell_count
        if (found.get("row_bytes"), found.get("fields")) != (row_bytes, old.to_json()):
            raise StorageError(f"{self._directory / MANIFEST_NAME} is damaged: its fields do not add up")
        file = self._rows_file = File(self._path("rows.memmap"), os.O_RDONLY)
        file.check_size(self.capacity * row_bytes)
        with reported(file.path):
            slots = Slots(self.capacity, row_bytes, None, file)
        frame_store = None
        if self.frames:
            segment_bytes = FrameLayout(schema).segment_bytes(self.capacity, self.frames == "compress")
            self._frame_files = SegmentFiles(self._path("frames-"), segment_bytes)
            self._frame_files.map_all()
            frame_store = FrameStore(schema, self.frames, self.capacity, lambda size: self._frame_files)
        if schema.cell_count:
            self._cell_store = RaggedLog(self._path("cells-"), self._manifest.stored_schema(), self.capacity)
            self._cell_store.segments.map_all()
        self._attach(schema, slots, frame_store)

    def hold(self, action: Callable[[Span], Result], write: bool = False) -> Result:
        with self._lock:
            self._check_open()
            self._on_cursor_change(span := self._read_cursor())
            return action(span)

    def _upgraded(self) -> StorageError:
        return StorageError(f"the buffer at {self.name} has been upgraded or removed; open it again")

    def _read_cursor(self) -> Span:
        for pause in _PAUSES:
            with reported(self._cursor_file.path):
                data = os.pread(self._cursor_file.descriptor, _CURSOR.size + 1, 0)
            if len(data) > _CURSOR.size and not self._manifest.is_snapshot:
                raise self._upgraded()
            if data[: _CURSOR.size] == self._cursor_bytes:
                return self.cursor.read()
            if (span := _parse_cursor(data, self.capacity)) is not None:
                if self.schema is None and span.end:
                    raise StorageError(f"the buffer at {self.name} has had its first write; open it again")
                self._cursor_bytes = data[: _CURSOR.size]
                self.cursor.write(*span, gamma=noted_gamma(self._manifest.notes))
                return self.cursor.read()
            time.sleep(pause)
        raise StorageError(f"{self._cursor_file.path} is damaged or cut short")

    # Converting

    def _fetch_old(self, keys: np.ndarray) -> tuple[Rows, np.ndarray, int]:
        """Rows in the old layout, the references of their cells, and the lowest key that can be trusted, or 0."""
        while True:
            edits = self.cursor.read().edits
            journal = self._journal_file.read(edits, self._slots.row_bytes)
            slots, lowest, _ = self._slots.gather(keys)
            self._rows_file.check_size(self.capacity * self._slots.row_bytes)
            if (span := self._read_cursor()).edits == edits:
                break
        if journal is not None:
            journal.apply_to(keys, slots)
        slots[keys < span.first] = 0
        old = self._old_schema
        cells = blank((len(keys), old.cell_count), "text") if old.cell_count else None
        rows = Rows(old, np.ascontiguousarray(slots[:, : old.row_bytes]), cells)
        return rows, slots[:, old.row_bytes :].copy().view(np.int64), span.first if lowest < span.first else 0

    def fetch(self, keys: np.ndarray) -> Fetched:
        rows, references, trusted_from = self._fetch_old(keys)
        is_damaged = np.zeros(len(keys), bool)
        if self._cell_store is not None:
            stubs = rows.schema.stubs(rows.records)
            rows.cells, _ = self._cell_store.read(references, sizes_in(stubs))
            is_damaged |= (stubs_of(rows.cells) != stubs).any(axis=1)
        if self._frame_store is not None:
            is_damaged |= _references(rows, self._frame_store).max(axis=1) >= self.cursor.read().log_end
            rows, is_missing = _with_checksums_of_frames(rows, self._frame_store)
            is_damaged |= is_missing
        records = rows.records if rows.cells is None else RaggedLog.with_references(rows, references)
        records[keys < 0] = 0
        return Fetched(records, trusted_from, is_damaged & (keys >= 0))

    def _gather_undisturbed(self, keys: np.ndarray, part: object) -> None:
        return None

    def read_fields(self, keys: np.ndarray, fields: Collection[str]) -> Rows:
        """Without converting, and so without reading the logs, if these fields need neither."""
        old, stored = self._old_schema, self.stored_schema
        leaves = leaves_to_read(old, fields)
        if leaves and all(leaf in stored.leaves and not leaf.varies for leaf in leaves):
            rows, _, trusted_from = self._fetch_old(keys.reshape(-1))
            if not trusted_from:
                arrays = {leaf.path: (rows.leaf(old.positions[leaf.path]), leaf.dtype) for leaf in leaves}
                return Rows.from_arrays(arrays, gamma=stored.gamma).reshape(keys.shape)
        return self.stored_rows(keys)

    def _damage(self, key: int) -> StorageError:
        return StorageError(f"row {key} of {self.name} is damaged: its frames, text or ragged values cannot be read")

    # After a power cut

    def _leave_out_unsound(self, span: Span) -> None:
        """With no checksums, only rows whose frames or cells cannot be read are known to be unsound."""
        if self._frame_store is None and self._cell_store is None:
            return
        flushed = self._read_flush_note("flushed" if self.frames else "cells-flushed") or (
            span if self.frames else Span()
        )
        sound = span
        if flushed[:3] != span[:3] or self._has_frames_past(flushed.log_end):
            sound = recovery.sound_span(self, span, flushed.end, span.end)
            self._check_left_out(np.arange(span.first, min(sound.first, flushed.end)))
            self._check_left_out(np.arange(sound.end, flushed.end))
        if sound != span:
            recovery.warn_of_power_cut(self.name, span, sound)
            self.cursor.write(sound.first, sound.end)

    def _read_flush_note(self, kind: str) -> Span | None:
        with suppress(OSError):
            return _parse_cursor(self._path(kind).read_bytes(), self.capacity)
        return None

    def _has_frames_past(self, end: int) -> bool:
        sizes = self._frame_files.file_sizes() if self.frames else {}
        return any(size and number * self._frame_files.segment_bytes + size > end for number, size in sizes.items())

    def find_unsound(self, keys: np.ndarray) -> np.ndarray:
        with suppress(StorageError):
            self.read(keys)
            return keys[:0]
        if len(keys) <= 1:
            return keys[keys >= self._read_cursor().first]
        return np.concatenate([self.find_unsound(half) for half in np.array_split(keys, 2)])

    def _check_left_out(self, flushed_keys: np.ndarray) -> None:
        """A flushed row is broken only by a later one in its slot, or by its eviction. Anything else is damage."""
        for positions in self.chunks(0, len(flushed_keys)):
            keys = self.find_unsound(flushed_keys[positions])
            rows, references, _ = self._fetch_old(keys)
            is_damage = np.zeros(len(keys), bool)
            if self._frame_store is not None and (note := self._read_flush_note("flushed")):
                start = min(self._frame_files.numbers(), default=0) * self._frame_files.segment_bytes
                frames = _references(rows, self._frame_store)
                is_missing = (self._frame_store.crcs(frames) < 0).any(axis=1)
                is_damage |= is_missing & (frames.min(axis=1) >= start) & (frames.max(axis=1) < note.log_end)
            if self._cell_store is not None and (note := self._read_flush_note("cells-flushed")):
                sizes = self._cell_store.segments.file_sizes()
                numbers = (references >> SEGMENT_SHIFT).ravel().tolist()
                ends = np.reshape([sizes.get(number, 0) for number in numbers], references.shape)
                is_damage |= ((references > 0) & (references < note.log_end) & (references & OFFSET_MASK >= ends)).any(
                    1
                )
            if is_damage.any():
                raise self._damage(int(keys[is_damage][0]))

    # The rest of a ring

    def read_notes(self) -> dict[str, Any]:
        return dict(self._manifest.notes)

    @property
    def sampler_place(self) -> str:
        return str(self._path("sampler"))

    def load_sampler(self) -> bytes | None:
        if not self._manifest.has_sampler:
            return None
        with reported(self._path("sampler")), suppress(FileNotFoundError):
            return self._path("sampler").read_bytes()
        return b""

    def close(self) -> None:
        with self._lock:
            self._detach()
            self._cursor_file.close()
            self._journal_file.close()

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise StorageError(f"{self.name} is open read-only")

    _create = assign = write_notes = save_sampler = flush = delete = _refuse


def _old_stored_schema(manifest: Manifest) -> Schema:
    assert manifest.schema is not None
    stacks = FrameLayout(manifest.schema).stacks if manifest.frames else {}
    return Schema.of(
        leaf._replace(dtype="int64", shape=leaf.shape[:1]) if position in stacks else leaf
        for position, leaf in enumerate(manifest.schema.leaves)
    )


def _references(rows: Rows, frames: FrameStore) -> np.ndarray:
    return np.concatenate([rows.leaf(position) for position in frames.layout.stacks], axis=1)


def _with_checksums_of_frames(rows: Rows, frames: FrameStore) -> tuple[Rows, np.ndarray]:
    """The rows in today's layout, and a mask of those with a frame that is missing."""
    references = _references(rows, frames)
    crcs = frames.crcs(references)
    return frames.with_references(rows, references, crcs), crcs.min(axis=1, initial=0) < 0


def _parse_cursor(data: bytes, capacity: int) -> Span | None:
    if len(data) < _CURSOR.size:
        return None
    first, end, edits, log_end, crc = _CURSOR.unpack_from(data)
    is_valid = crc == zlib.crc32(data[:32]) and 0 <= first <= end <= first + capacity and min(edits, log_end) >= 0
    return Span(first, end, edits, log_end) if is_valid and max(end, edits, log_end) < 2**62 else None
