"""The JSON file in which a buffer's directory describes itself."""

import dataclasses
import json
import os
import re
import secrets
from pathlib import Path
from typing import Any

from fastrl_lite._core.checksum import Sections
from fastrl_lite._files import File, replacing, reported
from fastrl_lite.buffers.frames import FRAME_MODES, FrameLayout
from fastrl_lite.buffers.ragged import bytes_with_references
from fastrl_lite.buffers.span import MAX_CAPACITY
from fastrl_lite.data import codec
from fastrl_lite.data.schema import Schema
from fastrl_lite.errors import StorageError

MANIFEST_NAME = "manifest.json"
FORMAT = "fastrl_lite.buffer"
VERSION = 3
# Data files start with the buffer's id, so that a snapshot can be built beside the one that it replaces.
DATA_FILE = re.compile(
    r"(?P<id>[0-9a-f]{16})\."
    r"(?P<kind>cursor|rows\.memmap|sampler|journal|(frames|cells)-\d+|writer-[-0-9a-f]+|saving|(cells-)?flushed)"
    r"(\.new)?"
)


class OlderFormat(StorageError):
    """The buffer is of an earlier release, so only `migrations` can read it."""


@dataclasses.dataclass(frozen=True)
class Manifest:
    capacity: int
    frames: str | None = None
    id: str = dataclasses.field(default_factory=lambda: secrets.token_hex(8))
    schema: Schema | None = None
    has_sampler: bool = False
    is_snapshot: bool = False
    notes: dict[str, object] = dataclasses.field(default_factory=dict)
    version: int = VERSION

    def stored_schema(self) -> Schema:
        """The layout of the records, which hold references in place of frames. Only after the first write."""
        assert self.schema is not None
        return FrameLayout(self.schema).stored_schema if self.frames else self.schema

    def sections(self) -> Sections:
        """The layout of a slot."""
        stored = self.stored_schema()
        return Sections(bytes_with_references(stored), stored.wide_arrays)

    def check_is_current(self, place: object) -> None:
        if self.version < VERSION:
            raise OlderFormat(f"{place} has format version {self.version}")

    def file_name(self, kind: str) -> str:
        return f"{self.id}.{kind}"

    def to_json(self) -> dict[str, object]:
        stored = None if self.schema is None else self.stored_schema()
        frames = None
        if self.frames:
            frames = {"mode": self.frames, "fields": None if self.schema is None else self.schema.to_json()}
        return {
            "format": FORMAT,
            "version": VERSION,
            "id": self.id,
            "capacity": self.capacity,
            "files": {
                "cursor": self.file_name("cursor"),
                "rows": None if stored is None else self.file_name("rows.memmap"),
                "sampler": self.file_name("sampler") if self.has_sampler else None,
            },
            "row_bytes": None if stored is None else self.sections().slot_bytes,
            "fields": None if stored is None else stored.to_json(),
            "frames": frames,
            "snapshot": self.is_snapshot,
            "notes": self.notes,
        }

    @staticmethod
    def from_json(found: dict[str, Any], place: str) -> "Manifest":
        if found.get("format") != FORMAT:
            raise StorageError(f"{place} does not describe a fastrl_lite buffer")
        codec.check_version(found.get("version"), VERSION, place)
        with codec.damaged(place):
            capacity, frames = found["capacity"], found["frames"]
            if type(capacity) is not int or not 1 <= capacity <= MAX_CAPACITY:
                raise ValueError(f"its capacity is {capacity!r}")
            if not DATA_FILE.fullmatch(found["id"] + ".cursor") or not isinstance(found["notes"], dict):
                raise ValueError("its id or its notes are malformed")
            if frames is not None and frames["mode"] not in FRAME_MODES:
                raise ValueError(f"its frames are {frames['mode']!r}")
            fields = found["fields"] if frames is None else frames["fields"]
            manifest = Manifest(
                capacity=capacity,
                frames=None if frames is None else frames["mode"],
                id=found["id"],
                schema=None if fields is None else Schema.from_json(fields),
                has_sampler=found["files"]["sampler"] is not None,
                is_snapshot=found["snapshot"] is True,
                notes=found["notes"],
                version=found["version"],
            )
            for key, value in manifest.to_json().items():
                if manifest.version == VERSION and found[key] != value:
                    raise ValueError(f"its {key!r} does not agree with the rest")
        return manifest

    def write(self, directory: Path, sync: bool = True) -> None:
        text = json.dumps(self.to_json(), indent=1).encode() + b"\n"
        if len(text) > codec.MAX_HEADER_BYTES:
            raise ValueError(f"the names of these fields need a manifest of more than {codec.MAX_HEADER_BYTES:,} bytes")
        with replacing(directory / MANIFEST_NAME, sync) as file:
            file.write(0, text)

    def was_replaced_in(self, directory: Path) -> bool:
        """Whether another buffer stands there now, as after a `save`."""
        return Manifest.read(directory).id != self.id

    @staticmethod
    def exists(directory: Path) -> bool:
        return (directory / MANIFEST_NAME).exists()

    @staticmethod
    def read(directory: Path) -> "Manifest":
        return Manifest.from_json(Manifest.read_json(directory), str(directory / MANIFEST_NAME))

    @staticmethod
    def read_json(directory: Path) -> dict[str, Any]:
        if not Manifest.exists(directory):
            raise StorageError(f"no buffer at {directory}: it {_why_no_buffer(directory)}")
        path = directory / MANIFEST_NAME
        with File(path, os.O_RDONLY | os.O_NONBLOCK) as file, reported(path):
            text = os.read(file.descriptor, min(os.fstat(file.descriptor).st_size, codec.MAX_HEADER_BYTES) + 1)
        return codec.parse_json(text, str(path))


def _why_no_buffer(directory: Path) -> str:
    if not directory.exists():
        return "does not exist"
    if directory.is_file():
        return "is not a directory"
    return f"has no {MANIFEST_NAME}"
