"""Reading and writing rows by the keys that samples carry. Each runs within one moment of a ring."""

from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import ArrayLike

from fastrl_lite.buffers.indexing import SOURCE_SHIFT, as_keys
from fastrl_lite.buffers.rings.base import Ring
from fastrl_lite.buffers.rings.view import ViewRing
from fastrl_lite.buffers.span import Span
from fastrl_lite.data import StepBatch
from fastrl_lite.data.arrays import column_array, fit_leaf
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.tree import FieldPath, Tree, flatten, label
from fastrl_lite.episodes.index import LINKED_FIELDS
from fastrl_lite.errors import StorageError
from fastrl_lite.samplers.ring_view import PADDING

_NOT_IN_VIEW = -2


def checked_keys(keys: ArrayLike) -> np.ndarray:
    if "bool" in str(getattr(keys, "dtype", "")):
        raise TypeError("keys must be those of sample_key, not a mask")
    return as_keys(keys)


def read(ring: Ring, span: Span, keys: np.ndarray, fields: Collection[str] | None) -> StepBatch:
    if keys.ndim > 2:
        raise ValueError(f"keys must have one or two axes, as a sample's do, not the shape {keys.shape}")
    own = ring.inner_keys(keys, _NOT_IN_VIEW) if isinstance(ring, ViewRing) else keys
    is_absent = ((own < span.first) | (own >= span.end)) & (own != PADDING)
    if is_absent.any():
        raise _no_such_key(ring, span, int(keys[is_absent][0]))
    if ring.schema is None:
        return StepBatch({})
    batch = ring.read(np.ascontiguousarray(own), fields)
    return batch if fields is None else batch.select(*fields)


def write(ring: Ring, span: Span, keys: np.ndarray, columns: Mapping[str, Tree]) -> int:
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
