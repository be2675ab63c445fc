"""Copies of a whole ring at one moment: in a directory, on a server, or in a state dict."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastrl_lite._files import File
from fastrl_lite.buffers import manifest as manifests
from fastrl_lite.buffers.directory import DirectoryRing, claiming, clear_leftovers, remove_data, start_cursor
from fastrl_lite.buffers.local import MemoryRing
from fastrl_lite.buffers.manifest import Manifest
from fastrl_lite.buffers.redis_ring import RedisRing
from fastrl_lite.buffers.redis_server import RedisServer
from fastrl_lite.buffers.ring import Ring, Span
from fastrl_lite.buffers.sampling import Sampling
from fastrl_lite.data import codec
from fastrl_lite.errors import StorageError

_STATE = "this state dict"


def save(ring: Ring, sampling: Sampling, directory: Path) -> None:
    claiming(directory, lambda: _save(ring, sampling, directory))


def _save(ring: Ring, sampling: Sampling, directory: Path) -> None:
    """Build the new files beside the old ones; replacing the manifest is the one step that switches over."""

    def current() -> Manifest | None:
        return Manifest.read(directory) if (directory / manifests.NAME).exists() else None

    def copy_rows(span: Span) -> bytes:
        if (schema := ring.schema) is not None:
            records = map(ring.records, ring.chunks(span.first, span.end))
            copy.hold(lambda _: copy.restore(schema, span, records, ring.segments(span)), write=True)
        return sampling.encode(with_rng=True)

    if (old := current()) is not None and not old.is_snapshot:
        raise StorageError(f"{directory} holds a buffer that is not a snapshot, and save will not replace it")
    clear_leftovers(directory, old)
    manifest = Manifest(ring.capacity, ring.frames, is_snapshot=True, notes=ring.notes())
    marker = directory / f"{manifest.id}.saving"
    copy = DirectoryRing(directory, manifest, read_only=False)
    copy._listed = False
    try:
        File(marker, os.O_WRONLY | os.O_CREAT).close()
        start_cursor(directory, manifest, sync=False)
        copy.save_sampler(ring.hold(copy_rows, firm=True))
        copy.flush()
        copy.manifest.write(directory)
    finally:
        copy.close()
        kept = current()
        remove_data(directory, lambda id: kept is None or id != kept.id)
        marker.unlink(missing_ok=True)


def upload(ring: Ring, sampling: Sampling, server: RedisServer, span: Span) -> RedisRing:
    """The ring must be held firmly."""
    copy = RedisRing(server, ring.capacity, span.first)
    try:
        for keys in ring.chunks(span.first, span.end):
            copy.append(ring.read(keys)._pack(ring.schema))
        copy.notes(**ring.notes())
        copy.save_sampler(sampling.encode(with_rng=False))
    except BaseException:
        copy.abandon()
        raise
    return copy


def to_state_dict(ring: Ring, sampling: Sampling, span: Span) -> dict[str, Any]:
    """The ring must be held firmly."""
    manifest = Manifest(ring.capacity, ring.frames, "0" * 16, ring.schema, notes=ring.notes()).to_json()
    records = np.empty((span.end - span.first, manifest["row_bytes"] or 0), np.uint8)
    for keys in ring.chunks(span.first, span.end):
        records[keys - span.first] = ring.records(keys)
    return {
        "manifest": json.dumps(manifest),
        "span": list(span),
        "records": torch.from_numpy(records),
        "frames": tuple((number, start, torch.from_numpy(data)) for number, start, data in ring.segments(span)),
        "sampler": torch.frombuffer(bytearray(sampling.encode(with_rng=True)), dtype=torch.uint8),
    }


def from_state_dict(state: dict[str, Any]) -> tuple[MemoryRing, bytes]:
    """A ring in memory, and the stored sampler."""
    if not isinstance(state, dict) or not isinstance(state.get("manifest"), str):
        raise StorageError(f"{_STATE} is not from ReplayBuffer.state_dict()")
    manifest = Manifest.from_json(codec.parse_json(state["manifest"], _STATE), _STATE)
    ring = MemoryRing(manifest.capacity, manifest.frames)
    ring.notes(**manifest.notes)
    with codec.damaged(_STATE):
        span, records = Span(*map(int, state["span"])), _bytes(state["records"])
        expected = span.end - span.first, manifest.to_json()["row_bytes"] or 0
        if records.shape != expected or span.first < 0 or len(records) > (manifest.capacity if manifest.schema else 0):
            raise ValueError("its records do not match its manifest")
        if manifest.schema is not None:
            pieces = ((int(number), int(start), _bytes(data)) for number, start, data in state["frames"])
            ring.restore(manifest.schema, span, [records], pieces if manifest.frames else ())
        return ring, _bytes(state["sampler"]).tobytes()


def _bytes(tensor: Any) -> np.ndarray:
    if not isinstance(tensor, torch.Tensor) or tensor.dtype != torch.uint8:
        raise ValueError("its arrays must be uint8 tensors")
    return np.ascontiguousarray(tensor.numpy(force=True))
