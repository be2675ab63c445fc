"""Reading rows for other libraries: as NumPy's own dtypes, and in any order."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from fastrl_lite import _interrupts
from fastrl_lite.buffers import ReplayBuffer
from fastrl_lite.data import StepBatch
from fastrl_lite.data.arrays import check_alike
from fastrl_lite.data.cells import as_numpy, varies
from fastrl_lite.data.tree import FieldPath

NumpyLeaves = dict[FieldPath, np.ndarray]

_PIECE_BYTES = 16 << 20


def numpy_leaves(batch: StepBatch) -> NumpyLeaves:
    """Every leaf, not to be changed. bfloat16 becomes float32, which holds it exactly.

    Text and ragged leaves are arrays of objects.
    """
    return {path: as_numpy(array, dtype) for path, (array, dtype) in batch.to_arrays().items()}


def numeric_leaves(batch: StepBatch) -> NumpyLeaves:
    """The same, less text and ragged leaves."""
    return {path: as_numpy(array, dtype) for path, (array, dtype) in batch.to_arrays().items() if not varies(dtype)}


def next_path(path: FieldPath) -> FieldPath:
    """The same leaf after the step: `next_state.pixels` for `state.pixels`."""
    return f"next_{path[0]}", *path[1:]


def read_in_pieces(buffer: ReplayBuffer, keys: np.ndarray) -> Iterator[StepBatch]:
    """The rows of `keys` in turn, few enough at a time to bound memory."""
    schema = buffer.row_schema()
    assert schema is not None
    size = rows_in_piece(schema.likely_bytes)
    for start in range(0, len(keys), size):
        _interrupts.check()
        yield buffer.read_keys(keys[start : start + size])


def rows_in_piece(row_bytes: int) -> int:
    return max(1, _PIECE_BYTES // row_bytes)


@contextmanager
def spooled(batches: Iterable[StepBatch], count: int, frames: str | None = None) -> Iterator[ReplayBuffer]:
    """The first `count` rows of a stream, in a temporary buffer on the disk."""
    with tempfile.TemporaryDirectory() as directory, ReplayBuffer(max(1, count), directory, frames=frames) as spool:
        for batch in batches:
            schema = spool.row_schema()
            if schema is not None:
                check_alike(batch.list_leaves(), schema.leaves)  # or the buffer would round wider floats
            spool.extend(batch[: count - spool.total_added])
        yield spool
