"""Reading the few numbers of each row that place it in its episode."""

import numpy as np

from fastrl_lite.data.kernels import kernel
from fastrl_lite.data.raw_memory import load_word
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.values import widen_bfloat16
from fastrl_lite.samplers.ring_view import ReadableRing

ID, STEP, ENV, PROCESS, TERMINATED, TRUNCATED, IS_DISCOUNTED = range(7)  # what `read` gives for each row
_NAMES = ("episode_id", "step_n", "env_id", "proc_id", "terminated", "truncated", "discount")
# The fields that links depend on, so that an update of any other leaves the index of episodes alone.
LINKED_FIELDS = (*_NAMES[:IS_DISCOUNTED], "agent_id")
_STANDARD = [Leaf((name,), dtype) for name, dtype in zip(_NAMES, 4 * ["int64"] + ["bool", "bool", "float32"])]
_WIDEST_WHOLE_READ = 1024  # bytes; of wider records, only these fields are read


class EpisodeColumns:
    """For the rows of one ring. A field that they lack reads as zero."""

    def __init__(self, ring: ReadableRing) -> None:
        schema = ring.stored_schema
        numbers = {leaf.path for leaf in schema.leaves if not leaf.shape and not leaf.varies}
        self._names = [name for name in _NAMES if (name,) in numbers]
        for name in ("episode_id", "step_n"):
            if name not in self._names:
                raise ValueError(f"this sampler needs the field {name!r}, of one number a row, which the rows lack")
        self.has_env_id = "env_id" in self._names
        self._has_agent_id = Leaf(("agent_id",), "int64") in schema.leaves
        self.has_ends = "terminated" in self._names or "truncated" in self._names
        offsets = dict(zip(schema.leaves, schema.offsets))
        is_standard = all(leaf in offsets for leaf in _STANDARD) and schema.likely_bytes <= _WIDEST_WHOLE_READ
        self._standard_offsets = np.array([offsets[leaf] for leaf in _STANDARD]) if is_standard else None

    def read(self, ring: ReadableRing, keys: np.ndarray) -> np.ndarray:
        """`int64[rows, 7]`. ENV and PROCESS name a stream of episodes, and in a game each agent has its own."""
        columns = self._read_fields(ring, keys)
        if self._has_agent_id:
            agent_id, _ = ring.columns(keys, ["agent_id"]).to_arrays()["agent_id",]
            columns[:, PROCESS] += agent_id << 32  # no proc_id is that large
        return columns

    def _read_fields(self, ring: ReadableRing, keys: np.ndarray) -> np.ndarray:
        if self._standard_offsets is not None:  # the fast path: one pass over the records, and not one for each field
            records, columns = ring.stored_rows(keys).records, np.empty((len(keys), len(_NAMES)), np.int64)
            _read_standard(records, records.view(np.float32), self._standard_offsets, columns)
            return columns
        arrays, columns = ring.columns(keys, self._names).to_arrays(), np.zeros((len(keys), len(_NAMES)), np.int64)
        for name in self._names:
            column, dtype = arrays[name,]
            if dtype == "bfloat16":
                column = widen_bfloat16(column)
            if name != "discount":
                columns[:, _NAMES.index(name)] = column
            elif "float" in dtype:
                columns[:, IS_DISCOUNTED] = (column != 0) & (column != 1)
        return columns


@kernel
def _read_standard(records: np.ndarray, floats: np.ndarray, offsets: np.ndarray, columns: np.ndarray) -> None:
    """`floats` is the records again, seen as that type."""
    for row in range(len(records)):
        for column in (ID, STEP, ENV, PROCESS):
            columns[row, column] = load_word(records, row * records.shape[1] + offsets[column])
        columns[row, TERMINATED] = records[row, offsets[TERMINATED]]
        columns[row, TRUNCATED] = records[row, offsets[TRUNCATED]]
        discount = floats[row, offsets[IS_DISCOUNTED] >> 2]
        columns[row, IS_DISCOUNTED] = discount != 0 and discount != 1
