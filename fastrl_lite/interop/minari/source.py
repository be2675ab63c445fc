"""Reading a local Minari dataset as rows."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fastrl_lite import _interrupts
from fastrl_lite._arguments import check_int
from fastrl_lite._optional import require
from fastrl_lite.data import StepBatch, codec
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.data.values import narrow_bfloat16, to_array
from fastrl_lite.errors import StorageError
from fastrl_lite.interop.minari.foreign import ForeignReader
from fastrl_lite.interop.minari.layout import (
    DATA_FILE,
    KEY,
    VERSION,
    EpisodeArrays,
    OwnMetadata,
    dataset_path,
    group_name,
)
from fastrl_lite.interop.minari.opening import open_dataset
from fastrl_lite.interop.minari.spaces import EnvSpaces, env_notes
from fastrl_lite.interop.reading import read_in_pieces, rows_in_piece, spooled

if TYPE_CHECKING:
    import h5py

_REFUSALS = (OSError, AssertionError, AttributeError, RuntimeError)  # how h5py and Minari meet a damaged file


class MinariSource:
    """The rows of a dataset on this machine; nothing is downloaded. One that we wrote comes back as it was."""

    def __init__(self, dataset_id: str) -> None:
        self.location = f"minari:{dataset_id}"
        data = dataset_path(dataset_id) / "data"
        if not data.is_dir():
            raise StorageError(f"no Minari dataset {dataset_id} at {data.parent}; see `minari list local`")

        self._reader: _OwnReader | ForeignReader
        self.frames: str | None = None
        with self._reading():
            self._dataset = dataset = open_dataset(data, self.location)
            self.spaces = EnvSpaces(dataset.observation_space, dataset.action_space, dataset.env_spec)
            own = self._own_metadata()
            if own is None:
                self._notes = env_notes(dataset.env_spec)
            else:
                self._notes = dict(own["notes"])
                self.frames = own["frames"]
                self._reader = _OwnReader(data / DATA_FILE, own, dataset.total_episodes, self.location)
        space_leaves = self.spaces.list_leaves()  # a space that cannot be stored is no damage, so not within `_reading`
        if own is None:
            self._reader = ForeignReader(dataset, space_leaves, self.location)

    def __len__(self) -> int:
        return int(self._dataset.total_steps)

    def __repr__(self) -> str:
        return f"MinariSource({self.location!r})"

    def read_notes(self) -> dict[str, object]:
        """The notes of the buffer that was exported, or else the id of the dataset's env."""
        return self._notes

    def close(self) -> None:
        """Nothing stays open between scans."""

    def scan(self, batch_size: int) -> Iterator[StepBatch]:
        """Every row from the first, up to `batch_size` at a time."""
        batch_size = check_int("batch_size", batch_size)
        rows = 0
        with self._reading():
            for batch in self._reader.batches():
                for start in range(0, len(batch), batch_size):
                    yield batch[start : start + batch_size]
                rows += len(batch)
            if rows != len(self):
                raise ValueError(f"it holds {rows:,} steps, and its metadata says {len(self):,}")

    def _own_metadata(self) -> OwnMetadata | None:
        own: OwnMetadata | None = self._dataset.storage.metadata.get(KEY)
        if own is None:
            return None
        codec.check_version(own["version"], VERSION, self.location)
        if own["rows"] != len(self):
            return None  # once Minari has added episodes to it, it is like any other
        return own

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Report whatever goes wrong as a `StorageError` that names the dataset."""
        try:
            with codec.damaged(self.location):
                yield
        except _REFUSALS as error:
            raise StorageError(f"{self.location} cannot be read: {error!r}") from error


class _OwnReader:
    """Gives back the rows that were exported, bit for bit and in the order that they had."""

    def __init__(self, data_file: Path, own: OwnMetadata, episode_count: int, location: str) -> None:
        self._data_file = data_file
        self._layout = EpisodeArrays(Schema.from_json(own["fields"]))
        self._row_count = own["rows"]
        self._was_interleaved = own["interleaved"]
        self._frames = own["frames"]
        self._episode_count = episode_count
        self._location = location

    def batches(self) -> Iterator[StepBatch]:
        positions: list[np.ndarray] = []  # of the rows in the source, as they are read

        def by_episode() -> Iterator[StepBatch]:
            for batch, its_positions in self._read_episodes():
                positions.append(its_positions)
                yield batch

        if not self._was_interleaved:
            yield from by_episode()
            return
        with spooled(by_episode(), self._row_count, self._frames) as spool:
            yield from read_in_pieces(spool, np.argsort(np.concatenate(positions)))

    def _read_episodes(self) -> Iterator[tuple[StepBatch, np.ndarray]]:
        size = rows_in_piece(self._layout.schema.row_bytes)
        with require("h5py", "minari").File(self._data_file, "r") as file:
            for number in range(self._episode_count):
                group = file[group_name(number)]
                stored = {name: group[name] for name in {KEY, *self._layout.arrays.values()}}
                for start in range(0, len(stored[KEY]), size):
                    _interrupts.check()
                    yield self._read_steps(stored, start, start + size)

    def _read_steps(self, stored: Mapping[str, "h5py.Dataset"], start: int, stop: int) -> tuple[StepBatch, np.ndarray]:
        """Some steps of one episode, and their positions in the source."""
        layout, schema = self._layout, self._layout.schema
        records = codec.decode_records(layout.record, stored[KEY][start:stop].tobytes(), self._location)
        arrays, positions = layout.unpack_records(records)
        for path, name in layout.arrays.items():
            first = start + 1 if path[0] == "next_state" else start
            array = stored[name][first : first + len(records)]
            if schema.leaves[schema.positions[path]].dtype == "bfloat16":
                arrays[path] = narrow_bfloat16(array), "bfloat16"
            else:
                arrays[path] = to_array(array, path)
        return StepBatch.from_rows(Rows.from_arrays(arrays, schema)), positions
