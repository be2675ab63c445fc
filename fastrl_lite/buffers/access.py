"""Reading and writing given rows of a ring. Positions count from the oldest row, and keys from the first ever.

A function that takes a `Span` runs within one moment of the ring.
"""

import numbers
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from fastrl_lite.buffers.rings.base import Ring
from fastrl_lite.buffers.rings.view import ViewRing
from fastrl_lite.buffers.span import Span
from fastrl_lite.data import StepBatch
from fastrl_lite.data.arrays import column_array, fit_leaf
from fastrl_lite.data.convert import to_rows
from fastrl_lite.data.merged import joint_gamma
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.tree import FieldPath, Tree, flatten, label
from fastrl_lite.data.values import to_array
from fastrl_lite.episodes.index import LINKED_FIELDS, episode_index
from fastrl_lite.errors import StorageError
from fastrl_lite.samplers.ring_view import PADDING, RingView

RowIndex = int | np.integer | slice | Sequence[int] | np.ndarray | torch.Tensor
SOURCE_SHIFT = 56  # a mixture's key has its buffer's position from this bit up; no buffer's own keys come near it
_NOT_IN_VIEW = -2


# By position


def is_one_position(index: object) -> bool:
    if isinstance(index, np.ndarray | np.generic | torch.Tensor):
        return index.ndim == 0
    return isinstance(index, numbers.Integral)


def keys_at(index: RowIndex, span: Span) -> np.ndarray:
    length = span.end - span.first
    if isinstance(index, slice):
        return span.first + np.arange(*index.indices(length))
    if isinstance(index, torch.Tensor):
        index = index.cpu()
    positions = np.atleast_1d(np.asarray(index))
    if positions.dtype == bool and positions.shape == (length,):
        return span.first + np.flatnonzero(positions)
    if positions.ndim > 1 or (positions.size and positions.dtype.kind not in "iu"):
        raise IndexError(f"index by a position, a slice, a list of positions, a mask of {length} or a field's name")
    is_outside = (positions < -length) | (positions >= length)
    if is_outside.any():
        raise IndexError(f"row {positions[is_outside][0]} is outside a buffer of {length}")
    return span.first + positions.astype(np.int64) % max(1, length)


def read_positions(ring: Ring, span: Span, index: RowIndex) -> StepBatch:
    keys = keys_at(index, span)
    return StepBatch({}) if ring.schema is None else ring.read(keys)


def read_columns(ring: Ring, span: Span, fields: Collection[str]) -> StepBatch:
    """These fields of all rows."""
    for name in fields:
        check_field(ring, name)
    chunks = list(ring.chunks(span.first, span.end)) or [np.arange(0)]
    return StepBatch.cat(ring.columns(keys, fields) for keys in chunks)


def assign(ring: Ring, span: Span, index: RowIndex | str, given: Tree) -> None:
    """Overwrite a row, rows or a column."""
    if isinstance(index, str):
        check_field(ring, index)
        keys = np.arange(span.first, span.end)
        rows = to_rows(dict(ring.read(keys)) | {index: given}, ring.schema, single=False)
    else:
        keys = keys_at(index, span)
        rows = to_rows(given, ring.schema, single=is_one_position(index))
    count = 0 if rows is None else len(rows)
    if count != len(keys):
        raise ValueError(f"cannot assign {count} rows to {len(keys)} positions")
    if rows is not None:
        joint_gamma([ring.stored_schema.gamma, rows.schema.gamma], ring.name)
        ring.assign(keys, rows)


def check_field(ring: Ring, name: str) -> None:
    fields = () if ring.schema is None else ring.schema.fields
    if name not in fields:
        raise KeyError(f"this buffer has no field {name!r}; it has {', '.join(fields) or 'none yet'}")


# In bounded memory


def scan(ring: Ring, batch_size: int | None, fields: Collection[str] | None) -> Iterator[StepBatch]:
    """The rows that are there now, oldest first, less any that are evicted meanwhile."""
    start, end = ring.at_one_moment(lambda span: (span.first, span.end))
    rewinds = ring.rewinds

    def read_next(span: Span) -> tuple[StepBatch | None, int]:
        """The next batch, and the key after it."""
        check_not_rewound(ring, rewinds)
        first = max(start, span.first)
        if first >= end:
            return None, end
        keys = next(ring.chunks(first, end)) if batch_size is None else np.arange(first, min(end, first + batch_size))
        batch = ring.read(keys, fields)
        if fields is not None:
            batch = batch.select(*(name for name in fields if name in batch))
        return batch, first + len(keys)

    while start < end:
        batch, start = ring.at_one_moment(read_next)
        if batch is not None:
            yield batch


def check_not_rewound(ring: Ring, rewinds: int) -> None:
    if ring.rewinds != rewinds:
        raise StorageError(f"{ring.name} was put back to an earlier time while it was being read")


def read_stops(ring: Ring, span: Span, fields: Collection[str]) -> StepBatch | None:
    """These fields of the rows that end an episode or that no row follows. None if a `step_n` is below 1."""
    rows = RingView(ring, span)
    index = episode_index(rows)
    keys = index.links.list_stops()
    if index.links.newest_step_0 >= rows.first or not len(keys):
        return None
    return StepBatch.cat(ring.columns(keys[positions], fields) for positions in ring.chunks(0, len(keys)))


# By key


def as_keys(keys: ArrayLike) -> np.ndarray:
    if type(keys) is torch.Tensor and keys.dtype is torch.int64 and keys.is_cpu:  # as sampled, and so the usual case
        return keys.numpy()
    return to_array(keys, ("keys",), "int64")[0]


def checked_keys(keys: ArrayLike) -> np.ndarray:
    if "bool" in str(getattr(keys, "dtype", "")):
        raise TypeError("keys must be those of sample_key, not a mask")
    return as_keys(keys)


def read_keys(ring: Ring, span: Span, keys: np.ndarray, fields: Collection[str] | None) -> StepBatch:
    if keys.ndim > 2:
        raise ValueError(f"keys must have one or two axes, as a sample's do, not the shape {keys.shape}")
    own = ring.inner_keys(keys, _NOT_IN_VIEW) if isinstance(ring, ViewRing) else keys
    is_absent = ((own < span.first) | (own >= span.end)) & (own != PADDING)
    if is_absent.any():
        raise _no_such_key(ring, span, int(keys[is_absent][0]))
    if ring.schema is None:
        return StepBatch({})
    for name in fields or ():
        check_field(ring, name)
    batch = ring.read(np.ascontiguousarray(own), fields)
    return batch if fields is None else batch.select(*fields)


def update(ring: Ring, span: Span, keys: np.ndarray, columns: Mapping[str, Tree]) -> int:
    """Returns the number of rows written. Every value is checked before the first is."""
    is_unknown = (keys < PADDING) | (keys >= span.end)
    if is_unknown.any():
        raise _no_such_key(ring, span, int(keys[is_unknown][0]))
    is_there = keys >= span.first
    values = {path: _checked(ring, path, value, is_there) for path, value in flatten(columns)}
    present = keys[is_there]
    if not len(present):
        return 0
    rows = ring.stored_rows(present)
    for path, array in values.items():
        rows.fill_leaf(rows.schema.positions[path], array)
    ring.assign(present, rows, regroups=not columns.keys().isdisjoint(LINKED_FIELDS))
    return len(np.unique(present))


def _no_such_key(ring: Ring, span: Span, key: int) -> KeyError:
    if key >> SOURCE_SHIFT > 0:
        return KeyError(
            f"key {key} is a Mixture's: the buffer at its sample_source knows it as key % 2**{SOURCE_SHIFT}"
        )
    if isinstance(ring, ViewRing):
        return KeyError(f"cannot read {ring.name}: key {key} is not in it")
    if 0 <= key < span.first:
        return KeyError(f"key {key} has been evicted from {ring.name}")
    return KeyError(f"key {key} is no row's in {ring.name}")


def _checked(ring: Ring, path: FieldPath, value: object, is_there: np.ndarray) -> np.ndarray:
    """The values for the rows that are there, in the stored dtype. Those for padding may be anything."""
    leaf = _leaf_at(ring.schema, path)
    if leaf not in ring.stored_schema.leaves:
        raise StorageError(f"field {leaf.name!r} cannot be updated, since with frames={ring.frames!r} rows share it")
    is_python = not hasattr(value, "dtype")  # whose floats must not pass through float32
    array, dtype = column_array(value, path, leaf.dtype if is_python or leaf.varies else None)
    wanted = is_there.shape + leaf.shape
    if array.ndim and array.shape != wanted:
        raise ValueError(f"field {leaf.name!r} has the shape {array.shape}, but these keys need {wanted}")
    kept = array[is_there] if array.ndim else array[None]
    return fit_leaf(kept, dtype, leaf._replace(shape=kept.shape[1:]))


def _leaf_at(schema: Schema | None, path: FieldPath) -> Leaf:
    if schema is None or path not in schema.positions:
        names = ", ".join(leaf.name for leaf in schema.leaves) if schema else "none yet"
        raise KeyError(f"this buffer has no field {label(path)!r}; it has {names}")
    return schema.leaves[schema.positions[path]]
