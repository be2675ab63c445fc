"""The JSON file in which a buffer's directory describes itself."""

import dataclasses
import json
import os
import re
import secrets
from pathlib import Path
from typing import Any

from fastrl_lite._files import File, replacing, reported
from fastrl_lite.buffers.frames import FRAME_MODES, stored_schema
from fastrl_lite.buffers.ring import MAX_CAPACITY
from fastrl_lite.data import codec
from fastrl_lite.data.schema import Schema
from fastrl_lite.errors import StorageError

NAME = "manifest.json"
FORMAT = "fastrl_lite.buffer"
VERSION = 1
# Data files start with the buffer's id, so that a snapshot can be built beside the one that it replaces.
DATA_FILE = re.compile(r"([0-9a-f]{16})\.(cursor|rows\.memmap|sampler|frames-\d+|saving)(\.new)?")


@dataclasses.dataclass(frozen=True)
class Manifest:
    capacity: int
    frames: str | None = None
    id: str = dataclasses.field(default_factory=lambda: secrets.token_hex(8))
    schema: Schema | None = None
    has_sampler: bool = False
    is_snapshot: bool = False
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        stored = self.schema and (stored_schema(self.schema) if self.frames else self.schema)
        return {
            "format": FORMAT,
            "version": VERSION,
            "id": self.id,
            "capacity": self.capacity,
            "files": {
                "cursor": f"{self.id}.cursor",
                "rows": self.schema and f"{self.id}.rows.memmap",
                "sampler": f"{self.id}.sampler" if self.has_sampler else None,
            },
            "row_bytes": stored and stored.row_bytes,
            "fields": stored and stored.to_json(),
            "frames": self.frames and {"mode": self.frames, "fields": self.schema and self.schema.to_json()},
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
            fields = (frames or found)["fields"]
            schema = None if fields is None else Schema.from_json(fields)
            flags = found["files"]["sampler"] is not None, found["snapshot"] is True
            manifest = Manifest(capacity, frames and frames["mode"], found["id"], schema, *flags, found["notes"])
            for key, value in manifest.to_json().items():
                if found[key] != value:
                    raise ValueError(f"its {key!r} does not agree with the rest")
        return manifest

    def write(self, directory: Path, sync: bool = True) -> None:
        text = json.dumps(self.to_json(), indent=1).encode() + b"\n"
        if len(text) > codec.MAX_HEADER_BYTES:
            raise ValueError(f"the names of these fields need a manifest of more than {codec.MAX_HEADER_BYTES:,} bytes")
        with replacing(directory / NAME, sync) as file:
            file.write(0, text)

    @staticmethod
    def read(directory: Path) -> "Manifest":
        path = directory / NAME
        if not path.exists():
            state = "is not a directory" if directory.is_file() else f"has no {NAME}"
            raise StorageError(f"no buffer at {directory}: it {state if directory.exists() else 'does not exist'}")
        with File(path, os.O_RDONLY | os.O_NONBLOCK) as file, reported(path):
            text = os.read(file.descriptor, codec.MAX_HEADER_BYTES + 1)
        return Manifest.from_json(codec.parse_json(text, str(path)), str(path))
