"""Writing episodes into Minari's HDF5 file, a batch at a time, so that no episode need fit in memory."""

import errno
import os
import shutil
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastrl_lite import _interrupts
from fastrl_lite.data import StepBatch
from fastrl_lite.data.tree import FieldPath
from fastrl_lite.interop.minari.layout import KEY, EpisodeArrays, group_name
from fastrl_lite.interop.minari.order import EpisodeOrder
from fastrl_lite.interop.reading import NumpyLeaves, next_path, numpy_leaves

if TYPE_CHECKING:
    import h5py

_COMPRESSED_FROM = 1024  # bytes in a frame
_SPARE_BYTES = 1 << 20  # for what HDF5 adds to an episode


class _Column(NamedTuple):
    """What a batch adds to one HDF5 array of its episodes."""

    values: np.ndarray
    # Observations and infos have one more entry than steps. This is what it would be, after each row.
    after: np.ndarray | None = None


class EpisodeWriter:
    """Takes the batches of `episodes` in turn. A batch may hold many episodes, and an episode may span batches."""

    def __init__(self, file: "h5py.File", layout: EpisodeArrays, episodes: EpisodeOrder) -> None:
        self._file = file
        self._layout = layout
        self._episodes = episodes
        self._rows_written = 0
        self._episode = 0  # the number of the one being written
        self._steps_written = 0  # of that episode

    def write(self, batch: StepBatch) -> None:
        columns = self._columns(batch)
        start = 0
        while start < len(batch):
            _interrupts.check()
            length = int(self._episodes.lengths[self._episode])
            stop = min(len(batch), start + length - self._steps_written)
            self._write_steps(columns, start, stop, length)
            start = stop
        self._rows_written += len(batch)

    def _columns(self, batch: StepBatch) -> dict[str, _Column]:
        """By the names of their HDF5 arrays."""
        rows = slice(self._rows_written, self._rows_written + len(batch))
        leaves = numpy_leaves(batch)
        columns = {
            name: _Column(leaves[path], _after(leaves, path))
            for path, name in self._layout.arrays.items()
            if path[0] != "next_state"
        }
        terminated = leaves["discount",] == 0
        cut_short = ~self._episodes.has_next[rows] & ~terminated  # Minari needs every episode to end
        columns["terminations"] = _Column(terminated)
        columns["truncations"] = _Column(cut_short | (leaves["truncated",] != 0))
        columns[KEY] = _Column(self._layout.pack_records(batch.to_arrays(), self._episodes.positions[rows]))
        return columns

    def _write_steps(self, columns: dict[str, _Column], start: int, stop: int, length: int) -> None:
        """Add these rows of a batch to the current episode, which has `length` steps in all."""
        self._check_room(sum(column.values[start:stop].nbytes for column in columns.values()))
        group = self._file.require_group(group_name(self._episode))
        ends_episode = self._steps_written + stop - start == length
        for name, column in columns.items():
            values = column.values[start:stop]
            entries = length
            if column.after is not None:
                entries += 1
                if ends_episode:
                    values = np.concatenate([values, column.after[stop - 1 : stop]])
            _write_array(group, name, values, self._steps_written, entries)
        self._steps_written += stop - start
        if ends_episode:
            group.attrs.update(id=self._episode, total_steps=length)
            group.require_group("infos")  # Minari's repr of an episode fails without
            self._episode += 1
            self._steps_written = 0

    def _check_room(self, nbytes: int) -> None:
        """Stop before the disk is full. h5py would go on after a failed write, and then crash the process."""
        path = self._file.filename
        unwritten = max(0, self._file.id.get_filesize() - os.stat(path).st_blocks * 512)
        if shutil.disk_usage(path).free < unwritten + 2 * nbytes + _SPARE_BYTES:  # twice, for the last observation
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _after(leaves: NumpyLeaves, path: FieldPath) -> np.ndarray | None:
    """The `next_` field of an observation or an info; zeros for an info that has none."""
    if path[0] in ("action", "reward"):
        return None
    before = leaves[path]
    after = leaves.get(next_path(path))
    if after is not None and (after.shape, after.dtype) == (before.shape, before.dtype):
        return after
    return np.broadcast_to(np.zeros((), before.dtype), before.shape)


def _write_array(group: "h5py.Group", name: str, values: np.ndarray, start: int, entries: int) -> None:
    """Write `values` from `start` on, into an array of `entries` that the first write makes."""
    if not start:
        shape = values.shape[1:]
        is_frames = values.dtype == np.uint8 and values[0].size >= _COMPRESSED_FROM
        options = {"chunks": (1, *shape), "compression": "gzip", "compression_opts": 1} if is_frames else {}
        if len(values) == entries:
            group.create_dataset(name, data=values, **options)
            return
        group.create_dataset(name, (entries, *shape), values.dtype, **options)
    group[name][start : start + len(values)] = values
