"""The episodes of a Minari dataset that others wrote, as arrays that are read a slice at a time.

Minari's own reader loads each episode whole. It also takes images for JPEG unless the metadata says otherwise, though
up to 0.5.2 they were raw and it said nothing. So an HDF5 file is read here, and each array shows which it holds.
"""

import io
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastrl_lite import _interrupts
from fastrl_lite._optional import require
from fastrl_lite.data.tree import Tree
from fastrl_lite.interop.minari.layout import DATA_FILE, TUPLE_PREFIX, group_name

if TYPE_CHECKING:
    import h5py
    from minari import MinariDataset

_JPEG_START = b"\xff\xd8\xff\xe0\x00\x10JFIF\x00"


class Episode(NamedTuple):
    """The leaves of its trees have a `dtype`, a `shape` and slices, and last until the next episode is asked for."""

    observations: Tree
    actions: Tree
    infos: Mapping[str, Tree]
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray


def read_episodes(dataset: "MinariDataset") -> Iterator[Episode]:
    """Those that have a step."""
    is_hdf5 = dataset.storage.FORMAT == "hdf5"
    for episode in _read_hdf5(dataset) if is_hdf5 else _read_arrow(dataset):
        _interrupts.check()
        if len(episode.rewards):
            yield episode


def _read_arrow(dataset: "MinariDataset") -> Iterator[Episode]:
    for number in range(dataset.total_episodes):  # given them all, Arrow would read many ahead
        found = dataset[number]
        infos = found.infos or {}
        yield Episode(found.observations, found.actions, infos, found.rewards, found.terminations, found.truncations)


def _read_hdf5(dataset: "MinariDataset") -> Iterator[Episode]:
    with require("h5py", "minari").File(dataset.storage.data_path / DATA_FILE, "r") as file:
        for number in range(dataset.total_episodes):
            group = file[group_name(number)]
            yield Episode(
                observations=_space_tree(group["observations"]),
                actions=_space_tree(group["actions"]),
                infos=group.get("infos", {}),
                rewards=group["rewards"][()],
                terminations=group["terminations"][()],
                truncations=group["truncations"][()],
            )


def _space_tree(stored: "h5py.Group | h5py.Dataset") -> Tree:
    if not isinstance(stored, Mapping):
        return _JpegFrames(stored) if _holds_jpeg(stored) else stored
    parts = {name: _space_tree(part) for name, part in stored.items()}
    tuple_names = [f"{TUPLE_PREFIX}{position}" for position in range(len(parts))]
    return tuple(parts[name] for name in tuple_names) if set(tuple_names) == set(parts) else parts


def _holds_jpeg(stored: "h5py.Dataset") -> bool:
    """A run of bytes for each frame: ragged, or a table if they happen to be of one length."""
    is_ragged = stored.ndim == 1 and require("h5py", "minari").check_vlen_dtype(stored.dtype) == np.uint8
    is_table = stored.ndim == 2 and stored.dtype == np.uint8
    return (is_ragged or is_table) and len(stored) > 0 and stored[0].tobytes().startswith(_JPEG_START)


class _JpegFrames:
    dtype = np.dtype(np.uint8)

    def __init__(self, stored: "h5py.Dataset") -> None:
        self._stored = stored
        self.shape = (len(stored), *self[:1].shape[1:])

    def __len__(self) -> int:
        return len(self._stored)

    def __getitem__(self, steps: slice) -> np.ndarray:
        image = require("PIL.Image", "minari")
        return np.stack([np.asarray(image.open(io.BytesIO(data), formats=["JPEG"])) for data in self._stored[steps]])
