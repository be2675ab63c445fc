"""Where each field of a row lies in a Minari dataset that we wrote.

Minari's own arrays hold the observations, actions and rewards, and its `infos` the extras. The rest of each row, and
its position in the source, is a packed record in the episode's array `fastrl_lite`, which Minari ignores. The entry
`fastrl_lite` of the dataset's metadata has the version and the fields.
"""

from pathlib import Path

from fastrl_lite._optional import require
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.tree import FieldPath

KEY = "fastrl_lite"
VERSION = 1
DATA_FILE = "main_data.hdf5"
POSITION: FieldPath = ("sample_key",)  # a name that no stored row has
COUNTERS = ("env_id", "proc_id", "step_n", "episode_n", "episode_id")
OUTCOMES = ("total_reward", "terminated", "truncated", "discount")
_ARRAYS = {"state": "observations", "next_state": "observations", "action": "actions", "reward": "rewards"}


class Layout:
    """`arrays` names the HDF5 array of each leaf that has one; `record` is the schema of the others."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.arrays: dict[FieldPath, str] = {}
        hidden = {*COUNTERS, *OUTCOMES}
        for leaf in schema.leaves:
            field, *inner = (f"_index_{key}" if isinstance(key, int) else key for key in leaf.path)
            if not all(map(_is_name, [field, *inner])):
                if field in _ARRAYS:
                    raise ValueError(f"Minari cannot hold {leaf.name!r}: its keys must be printable, with no '/'")
            elif field not in hidden:
                self.arrays[leaf.path] = "/".join([_ARRAYS.get(field, f"infos/{field}"), *inner])
        # A record's fields are numbered, since those of one tuple may not all be there.
        self.recorded = [leaf for leaf in schema.leaves if leaf.path not in self.arrays] + [Leaf(POSITION, "int64")]
        self.record = Schema.of(leaf._replace(path=(str(at),)) for at, leaf in enumerate(self.recorded))


def dataset_path(dataset_id: str) -> Path:
    """The directory of a local dataset. An id is a name, and cannot lead out of Minari's own directory."""
    require("h5py", "minari")
    require("PIL.Image", "minari")
    minari = require("minari", "minari")
    match = minari.dataset.minari_dataset.DATASET_ID_RE.fullmatch(dataset_id)
    if not match or match["version"] is None or "//" in dataset_id:
        raise ValueError(
            f"{dataset_id!r} is not a Minari dataset id such as cartpole/random-v0: use letters, digits, '-' and '_', "
            "two or more for a namespace, and end in a version"
        )
    return minari.storage.get_dataset_path(dataset_id)


def _is_name(key: str) -> bool:
    return key.isprintable() and "/" not in key and key not in ("", ".")
