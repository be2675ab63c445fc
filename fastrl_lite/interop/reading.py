"""Reading rows for other libraries: as NumPy's own dtypes, and from a buffer in any order."""

import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from fastrl_lite.buffers import ReplayBuffer
from fastrl_lite.buffers.ring import Span
from fastrl_lite.data import StepBatch
from fastrl_lite.data.packing import check_alike
from fastrl_lite.data.tree import FieldPath
from fastrl_lite.data.values import widen_bfloat16
from fastrl_lite.errors import StorageError

STORE_BATCH = 256  # a store's rows can be of any size, so few at a time
_PIECE_BYTES = 16 << 20


def arrays(batch: StepBatch) -> dict[FieldPath, np.ndarray]:
    """Every leaf, not to be changed. bfloat16 becomes float32, which holds it exactly."""
    found = batch._arrays().items()
    return {path: widen_bfloat16(array) if dtype == "bfloat16" else array for path, (array, dtype) in found}


def keyed_columns(buffer: ReplayBuffer, fields: Collection[str]) -> tuple[int, StepBatch]:
    """The key of the oldest row, and these fields of all rows, as they were at one moment."""

    def read(span: Span) -> tuple[int, StepBatch]:
        chunks = buffer._ring.chunks(span.first, span.end)
        return span.first, StepBatch.cat(buffer._ring.columns(keys, fields) for keys in chunks)

    return buffer._held(read)


def pieces(buffer: ReplayBuffer, keys: np.ndarray) -> Iterator[StepBatch]:
    """The rows of `keys` in turn, few enough at a time to bound memory."""

    def read(span: Span) -> StepBatch:
        if wanted.min() < span.first:
            raise StorageError(f"a writer evicted rows of {buffer._ring.name} while they were read; use a snapshot")
        return buffer._ring.read(wanted)

    assert buffer._ring.schema is not None
    size = rows_in_piece(buffer._ring.schema.row_bytes)
    for start in range(0, len(keys), size):
        wanted = keys[start : start + size]
        yield buffer._held(read)


def rows_in_piece(row_bytes: int) -> int:
    return max(1, _PIECE_BYTES // row_bytes)


@contextmanager
def spooled(batches: Iterable[StepBatch], count: int, frames: str | None = None) -> Iterator[ReplayBuffer]:
    """The first `count` rows of a stream, in a temporary buffer on the disk."""
    with tempfile.TemporaryDirectory() as place, ReplayBuffer(max(1, count), place, frames=frames) as spool:
        for batch in batches:
            if spool._ring.schema:  # or the buffer would round wider floats
                check_alike(batch._leaves(), spool._ring.schema.leaves)
            spool.extend(batch[: count - spool.total_added])
        yield spool
