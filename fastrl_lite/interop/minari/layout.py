"""Where each field of a row lies in a Minari dataset that we wrote.

Minari's own arrays hold the observations, actions and rewards, and its `infos` the extras. The rest of each row, and
its position in the source, is a packed record in the episode's array `fastrl_lite`, which Minari ignores. The entry
`fastrl_lite` of the dataset's metadata has the version and the fields.
"""

import re
from pathlib import Path
from typing import TypedDict

import numpy as np

from fastrl_lite._optional import require
from fastrl_lite.data.arrays import Arrays
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.tree import FieldPath

KEY = "fastrl_lite"
VERSION = 2
DATA_FILE = "main_data.hdf5"
TUPLE_PREFIX = "_index_"  # of the names that Minari gives the parts of a tuple
COUNTERS = ("env_id", "proc_id", "step_n", "next_step_n", "episode_n", "episode_id")
OUTCOMES = ("total_reward", "terminated", "truncated", "discount")
_ARRAYS = {"state": "observations", "next_state": "observations", "action": "actions", "reward": "rewards"}


class OwnMetadata(TypedDict):
    """The entry `fastrl_lite` of a dataset's metadata."""

    version: int
    fields: list[dict[str, object]]  # as `Schema.to_json` gives them
    rows: int
    notes: dict[str, object]  # of the source, as is `frames`
    interleaved: bool  # whether the source had its rows in another order
    frames: str | None


class EpisodeArrays:
    """`arrays` names the HDF5 array of each leaf that has one; `record` is the schema of the others."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.arrays: dict[FieldPath, str] = {}
        self._recorded: list[Leaf] = []
        for leaf in schema.leaves:
            name = _array_name(leaf)
            if name is None:
                self._recorded.append(leaf)
            else:
                self.arrays[leaf.path] = name
        # A record's fields are numbered, since those of one tuple may not all be there. The last is the position.
        formats = [(leaf.dtype, leaf.shape) for leaf in self._recorded] + [("int64", ())]
        self.record = Schema.of(Leaf((str(number),), dtype, shape) for number, (dtype, shape) in enumerate(formats))

    def pack_records(self, arrays: Arrays, positions: np.ndarray) -> np.ndarray:
        """The records of these rows, which lie at `positions` in their source."""
        columns = [arrays[leaf.path][0] for leaf in self._recorded] + [positions]
        records = self.record.zeros(len(positions))
        for number, column in enumerate(columns):
            self.record.view(records, number)[...] = column
        return records

    def unpack_records(self, records: np.ndarray) -> tuple[Arrays, np.ndarray]:
        """The inverse of `pack_records`."""
        *columns, positions = (self.record.view(records, number) for number in range(len(self.record.leaves)))
        arrays = {leaf.path: (column, leaf.dtype) for leaf, column in zip(self._recorded, columns)}
        return arrays, positions.copy()  # a view would keep all of the records alive


def group_name(episode_number: int) -> str:
    return f"episode_{episode_number}"


def dataset_path(dataset_id: str) -> Path:
    """The directory of a local dataset. An id is a name, and cannot lead out of Minari's own directory."""
    require("h5py", "minari")
    require("PIL.Image", "minari")
    minari = require("minari", "minari")
    match = minari.dataset.minari_dataset.DATASET_ID_RE.fullmatch(dataset_id)
    if not match or match["version"] is None or "//" in dataset_id:
        shown = repr(dataset_id) if re.fullmatch(r"[\w./-]*", dataset_id) else "this"  # a URL may hold a password
        raise ValueError(
            f"{shown} is not a Minari dataset id such as cartpole/random-v0: use letters, digits, '-' and '_', "
            "two or more for a namespace, and end in a version"
        )
    return minari.storage.get_dataset_path(dataset_id)


def _array_name(leaf: Leaf) -> str | None:
    """The name of a leaf's HDF5 array, or None if the leaf belongs in the record."""
    field, *inner = (f"{TUPLE_PREFIX}{key}" if isinstance(key, int) else key for key in leaf.path)
    if field in COUNTERS or field in OUTCOMES:
        return None
    if all(map(_is_hdf5_name, [field, *inner])):
        return "/".join([_ARRAYS.get(field, f"infos/{field}"), *inner])
    if field in _ARRAYS:
        raise ValueError(f"Minari cannot hold {leaf.name!r}: its keys must be printable, with no '/'")
    return None


def _is_hdf5_name(key: str) -> bool:
    return key.isprintable() and "/" not in key and key not in ("", ".")
