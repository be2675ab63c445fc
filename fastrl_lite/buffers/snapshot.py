"""Copies of a whole ring at one moment: in a directory, on a server, or in a state dict."""

import functools
import json
import os
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from fastrl_lite._files import File, creating_with, mode_of
from fastrl_lite.buffers.rings.base import LogPiece, Ring, Wait
from fastrl_lite.buffers.rings.directory import housekeeping
from fastrl_lite.buffers.rings.directory.manifest import MANIFEST_NAME, Manifest
from fastrl_lite.buffers.rings.directory.ring import DirectoryRing
from fastrl_lite.buffers.rings.memory import MemoryRing
from fastrl_lite.buffers.rings.redis.ring import RedisRing
from fastrl_lite.buffers.rings.redis.server import RedisServer
from fastrl_lite.buffers.span import Span
from fastrl_lite.data import codec
from fastrl_lite.data.merged import stored_gamma
from fastrl_lite.data.rows import Rows
from fastrl_lite.errors import StorageError

STATE_DICT = "this state dict"
_NO_ID = "0" * 16  # a state dict has no files to name


class EncodeSampler(Protocol):
    def __call__(self, with_rng: bool) -> bytes: ...


def to_directory(ring: Ring, encode_sampler: EncodeSampler, directory: Path) -> None:
    def replace_snapshot() -> None:
        old = _manifest_in(directory)
        if old is None:
            housekeeping.check_only_leftovers(directory)
        elif not old.is_snapshot:
            raise StorageError(f"{directory} holds a buffer that is not a snapshot, and save will not replace it")
        copy_over(directory, ring, lambda: encode_sampler(with_rng=True), is_snapshot=True)

    housekeeping.with_directory_locked(directory, replace_snapshot)


def copy_over(directory: Path, ring: Ring, get_sampler: Callable[[], bytes | None], is_snapshot: bool) -> None:
    """Build the new files beside the old ones; replacing the manifest is the one step that switches over."""
    old = _manifest_in(directory)
    housekeeping.remove_other_data(directory, kept=old)
    mode = None if old is None else mode_of(directory / MANIFEST_NAME, *_data_files(directory, old))
    manifest = Manifest(ring.capacity, ring.frames, is_snapshot=is_snapshot, notes=ring.read_notes())
    marker = directory / manifest.file_name("saving")  # shows the new files to be leftovers, should we be killed

    def copy_rows_and_encode_sampler(draft: DirectoryRing, span: Span) -> bytes | None:
        schema = ring.schema
        if schema is not None:
            ring.keep_frames()
            chunks = map(ring.stored_rows, ring.chunks(span.first, span.end))
            draft.hold(lambda _: draft.restore(schema, span, chunks, ring.log_pieces), write=True)
        return get_sampler()

    try:
        with creating_with(mode):
            File(marker, os.O_WRONLY | os.O_CREAT).close()
            housekeeping.create_cursor(directory, manifest, sync=False)
            with closing(DirectoryRing(directory, manifest, read_only=False, is_draft=True)) as draft:
                sampler = ring.at_one_moment(functools.partial(copy_rows_and_encode_sampler, draft), wait=Wait.FULLY)
                if sampler is not None:
                    draft.save_sampler(sampler)
                draft.flush()
                if mode is not None and ~mode & 0o600:
                    for path in _data_files(directory, manifest):
                        path.chmod(mode)
                draft.manifest.write(directory)
    finally:
        housekeeping.remove_other_data(directory, kept=_manifest_in(directory))
        marker.unlink(missing_ok=True)


def _data_files(directory: Path, manifest: Manifest) -> list[Path]:
    return [path for path in directory.glob(manifest.file_name("*")) if not path.suffix.startswith(".writer-")]


def _manifest_in(directory: Path) -> Manifest | None:
    return Manifest.read(directory) if Manifest.exists(directory) else None


def to_server(ring: Ring, encode_sampler: EncodeSampler, server: RedisServer) -> RedisRing:
    """A copy that cannot be finished is removed, if the server still answers."""

    def upload(span: Span) -> RedisRing:
        copy = RedisRing(server, ring.capacity, span.first)
        try:
            for keys in ring.chunks(span.first, span.end):
                copy.append(ring.read(keys).to_rows(ring.schema))
            if copy.hold(lambda stored: stored.end) != span.end:
                raise StorageError(f"{copy.name} lost rows during the upload, as in a restart: upload them again")
            copy.write_notes(ring.read_notes())
            copy.save_sampler(encode_sampler(with_rng=False))
        except BaseException:
            with suppress(StorageError):
                copy.delete()
            copy.close()
            raise
        return copy

    return ring.at_one_moment(upload, wait=Wait.FULLY)


def to_state_dict(ring: Ring, encode_sampler: EncodeSampler) -> dict[str, object]:
    def gather(span: Span) -> dict[str, object]:
        schema = ring.schema
        manifest = Manifest(ring.capacity, ring.frames, _NO_ID, schema and schema.plain, notes=ring.read_notes())
        records = np.empty(_records_shape(manifest, span), np.uint8)
        ring.keep_frames()
        cells = bytearray()
        for keys in ring.chunks(span.first, span.end):
            rows = ring.stored_rows(keys)
            records[keys - span.first] = rows.records
            if rows.cells is not None:
                cells += b"".join(rows.cells.flat)
        pieces = ring.log_pieces([records])
        state: dict[str, object] = {
            "manifest": json.dumps(manifest.to_json()),
            "span": list(span),
            "gamma": schema and schema.gamma,
            "records": torch.from_numpy(records),
            "frames": tuple((piece.segment, piece.start, torch.from_numpy(piece.data)) for piece in pieces),
            "sampler": torch.frombuffer(bytearray(encode_sampler(with_rng=True)), dtype=torch.uint8),
        }
        if schema is not None and schema.cell_count:
            state["cells"] = torch.from_numpy(np.frombuffer(cells, np.uint8))
        return state

    return ring.at_one_moment(gather, wait=Wait.FULLY)


def from_state_dict(state: Mapping[str, Any]) -> tuple[MemoryRing, bytes]:
    """A ring in memory, and the stored sampler."""
    if not isinstance(state, dict) or not isinstance(state.get("manifest"), str):
        raise StorageError(f"{STATE_DICT} is not from ReplayBuffer.state_dict()")
    manifest = Manifest.from_json(codec.parse_json(state["manifest"], STATE_DICT), STATE_DICT)
    manifest.check_is_current(STATE_DICT)
    ring = MemoryRing(manifest.capacity, manifest.frames)
    ring.write_notes(manifest.notes)
    with codec.damaged(STATE_DICT):
        span = Span(*map(int, state["span"]))
        records = bytes_of(state["records"])
        most_rows = 0 if manifest.schema is None else manifest.capacity
        if records.shape != _records_shape(manifest, span) or span.first < 0 or len(records) > most_rows:
            raise ValueError("its records do not match its manifest")
        if manifest.schema is not None:
            rows = Rows(manifest.stored_schema(), records)
            if rows.schema.cell_count:
                rows = codec.with_cells(rows, bytes_of(state["cells"]).tobytes(), 0, STATE_DICT)
            pieces = (LogPiece(int(segment), int(start), bytes_of(data)) for segment, start, data in state["frames"])
            ring.restore(manifest.schema.with_gamma(stored_gamma(state["gamma"])), span, [rows], lambda chunks: pieces)
        return ring, bytes_of(state["sampler"]).tobytes()


def _records_shape(manifest: Manifest, span: Span) -> tuple[int, int]:
    return span.end - span.first, 0 if manifest.schema is None else manifest.stored_schema().row_bytes


def bytes_of(tensor: object) -> np.ndarray:
    if not isinstance(tensor, torch.Tensor) or tensor.dtype != torch.uint8:
        raise ValueError("its arrays must be uint8 tensors")
    return np.ascontiguousarray(tensor.numpy(force=True))
