"""Writing rows as a local Minari dataset.

A dataset is built in a hidden directory and then renamed, so Minari sees all of it or nothing.
"""

import os
import tempfile
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from fastrl_lite import _interrupts
from fastrl_lite._files import reported
from fastrl_lite._optional import require
from fastrl_lite.buffers import ReplayBuffer
from fastrl_lite.data.display import counted
from fastrl_lite.data.schema import Schema
from fastrl_lite.interop.minari.layout import DATA_FILE, KEY, VERSION, EpisodeArrays, OwnMetadata, dataset_path
from fastrl_lite.interop.minari.order import SCALAR_FIELDS, EpisodeOrder
from fastrl_lite.interop.minari.source import MinariSource
from fastrl_lite.interop.minari.spaces import EnvSpaces, SpaceInference, noted_env_spaces
from fastrl_lite.interop.minari.writer import EpisodeWriter
from fastrl_lite.interop.reading import spooled
from fastrl_lite.interop.sources import BatchSource, frames_of, notes_of, scan_to_copy, total_rows


def export(source: BatchSource, dataset_id: str, advance: Callable[[int], object] = lambda rows: None) -> int:
    """Write all rows of a buffer, a store or a `MinariSource` as a new dataset, and return their number.

    Episodes that lack their end or their start are written as far as they go, with a warning.
    """
    path = dataset_path(dataset_id)
    if os.path.lexists(path):
        raise ValueError(f"the Minari dataset {dataset_id} exists already, at {path}; choose another name or version")
    notes = notes_of(source)
    with _as_buffer(source) as buffer:
        schema = _checked_schema(buffer)
        layout = EpisodeArrays(schema)
        episodes = EpisodeOrder(buffer)
        own = OwnMetadata(
            version=VERSION,
            fields=schema.to_json(),
            rows=len(episodes.positions),
            notes=notes,
            interleaved=episodes.is_interleaved,
            frames=frames_of(source),
        )
        with reported(path), _hidden_directory() as hidden:
            data_file, draft = Path(hidden, DATA_FILE), Path(hidden, "dataset")
            inference = _write_episodes(data_file, layout, episodes, advance)
            if isinstance(source, MinariSource):
                spaces = source.spaces
            else:
                spaces = noted_env_spaces(notes, schema) or inference.infer()
            _make_dataset(draft, data_file, dataset_id, spaces, len(episodes.lengths), own)
            _interrupts.check()  # the last moment at which stopping leaves nothing
            _make_namespace(dataset_id)
            draft.rename(path)
    _warn_of_partial_episodes(episodes)
    return own["rows"]


def _as_buffer(source: BatchSource) -> AbstractContextManager[ReplayBuffer]:
    """Episodes are interleaved, so they are read by key. A store can only be read in order, and is copied first."""
    if isinstance(source, ReplayBuffer):
        return nullcontext(source)
    return spooled(scan_to_copy(source), total_rows(source))


def _checked_schema(buffer: ReplayBuffer) -> Schema:
    schema = buffer.row_schema()
    if schema is None or not len(buffer):
        raise ValueError("there are no rows to export")

    missing = [name for name in ("state", "action", "next_state") if name not in schema.fields]
    missing += [name for name in SCALAR_FIELDS if schema.scalar(schema.zeros(0), name) is None]
    if missing:
        lacking = ", ".join(missing)
        raise ValueError(f"Minari needs single steps with the standard fields, and these rows lack {lacking}")

    state = {(leaf.path[1:], leaf.dtype, leaf.shape) for leaf in schema.leaves if leaf.path[0] == "state"}
    next_state = {(leaf.path[1:], leaf.dtype, leaf.shape) for leaf in schema.leaves if leaf.path[0] == "next_state"}
    if state != next_state:
        raise ValueError("Minari needs 'state' and 'next_state' to have the same shapes and dtypes")

    for leaf in schema.leaves:
        if leaf.varies:
            raise ValueError(f"Minari needs numbers of a fixed shape, and field {leaf.name!r} is {leaf}: drop it first")
        if leaf.path[0] in ("state", "action") and "complex" in leaf.dtype:
            raise ValueError(f"field {leaf.name!r} is {leaf.dtype}, which no Gymnasium space holds")
    return schema


def _hidden_directory() -> AbstractContextManager[str]:
    root = require("minari", "minari").storage.get_dataset_path().absolute()  # Minari's writer fails on a relative path
    return tempfile.TemporaryDirectory(prefix=".", dir=root)


def _write_episodes(
    data_file: Path, layout: EpisodeArrays, episodes: EpisodeOrder, advance: Callable[[int], object]
) -> SpaceInference:
    """Write the HDF5 file. The same pass learns which spaces would hold the rows."""
    inference = SpaceInference(layout.schema)
    with require("h5py", "minari").File(data_file, "w", track_order=True) as file:
        writer = EpisodeWriter(file, layout, episodes)
        for batch in episodes.batches():
            inference.observe(batch)
            writer.write(batch)
            advance(len(batch))
    return inference


def _make_dataset(
    directory: Path, data_file: Path, dataset_id: str, spaces: EnvSpaces, episode_count: int, own: OwnMetadata
) -> None:
    """Have Minari start an empty dataset, and move `data_file` into it."""
    minari = require("minari", "minari")
    data = directory / "data"
    data.mkdir(parents=True)
    storage = minari.dataset.minari_storage.MinariStorage.new(
        data, spaces.observation, spaces.action, spaces.env_spec, "hdf5", jpeg_encoding=False
    )
    data_file.replace(data / DATA_FILE)
    storage.update_metadata(
        {
            "dataset_id": dataset_id,
            "minari_version": minari.__version__,
            "total_episodes": episode_count,
            "total_steps": own["rows"],
            "dataset_size": storage.get_size(),
            KEY: own,
        }
    )


def _make_namespace(dataset_id: str) -> None:
    minari = require("minari", "minari")
    namespace = dataset_id.rpartition("/")[0]
    if namespace and namespace not in minari.namespace.list_local_namespaces():
        minari.namespace.create_namespace(namespace)


def _warn_of_partial_episodes(episodes: EpisodeOrder) -> None:
    facts = []
    if episodes.missing_end:
        facts.append(f"{episodes.missing_end:,} unfinished, which Minari shows as truncated")
    if episodes.missing_start:
        facts.append(f"{episodes.missing_start:,} whose start is missing (evicted)")
    if facts:
        warnings.warn(f"exported {counted(len(episodes.lengths), 'episode')}: {'; '.join(facts)}", stacklevel=3)
