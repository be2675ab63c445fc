"""Reading only some fields of the rows, or dotted parts of fields such as `state.pixels`."""

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastrl_lite.data import StepBatch
from fastrl_lite.data.arrays import Arrays
from fastrl_lite.data.cells import read_cells, varies
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import WIDE_BYTES, Leaf, Schema
from fastrl_lite.data.tree import FieldPath, label, pick, unflatten
from fastrl_lite.data.values import to_tensor
from fastrl_lite.places import Reach
from fastrl_lite.samplers.ring_view import ReadableRing

Fields = tuple[str, ...] | None  # None stands for all
Paths = tuple[FieldPath, ...]
Request = tuple[np.ndarray, Paths]  # keys, with one axis or two, and the leaves to read of those rows


def check_fields(fields: str | Iterable[str] | None) -> Fields:
    """The argument `fields` as a tuple of names."""
    if fields is None:
        return None
    names = tuple(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else (fields,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"fields must be a list of names, such as ['state.pixels', 'action'], not {fields!r}")
    return names


def sample_of(buffer: Any, batch_size: int, fields: Fields) -> StepBatch:
    """`fields` is passed on only if there are any, since a subclass's own `sample` need not take it."""
    return buffer.sample(batch_size) if fields is None else buffer.sample(batch_size, fields)


def is_named(path: FieldPath, names: Collection[str]) -> bool:
    """Whether one of the names is that of this leaf, or of a field or a part that holds it."""
    return any(label(path[:depth]) in names for depth in range(1, len(path) + 1))


def leaves_to_read(schema: Schema, names: Collection[str]) -> list[Leaf]:
    """The named leaves, and the rest of any tuple that one is in, since a schema has only whole tuples."""
    wanted = {_up_to_tuple(leaf.path) for leaf in schema.leaves if is_named(leaf.path, names)}
    return [leaf for leaf in schema.leaves if _up_to_tuple(leaf.path) in wanted]


@functools.lru_cache(maxsize=64)
def select_paths(schema: Schema, fields: Fields) -> Paths:
    """The stored leaves that a sample is to have."""
    paths = tuple(path for path in schema.positions if fields is None or is_named(path, fields))
    for leaf in () if fields is None else leaves_to_read(schema, fields):
        if leaf.path not in paths:
            raise ValueError(f"fields names a part of the tuple {label(_up_to_tuple(leaf.path))!r}; name all of it")
    return paths


@functools.lru_cache(maxsize=64)
def _names_not_stored(schema: Schema, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if not any(is_named(path, [name]) for path in schema.positions)]


def check_all_found(schema: Schema | None, names: tuple[str, ...], batch: StepBatch) -> StepBatch:
    """Each name must be that of something stored, or of a column that the sampler added."""
    assert schema is not None
    for name in _names_not_stored(schema, names):
        if name not in batch:
            stored = ", ".join(leaf.name for leaf in schema.leaves)
            raise KeyError(f"fields names {name!r}, which the rows lack; they have {stored}")
    return batch


def check_names_are_free(paths: Paths, added: Collection[str], sampler: str) -> None:
    for path in paths:
        if path[0] in added:
            raise ValueError(f"{sampler} adds {path[0]!r}, which the rows have already. Leave theirs out with fields=")


def keep_only(batch: StepBatch, paths: Paths) -> StepBatch:
    return StepBatch.from_tensors(
        unflatten((path, pick(batch, path)) for path in paths), len(batch), batch.merged_gamma
    )


def to_batch(arrays: Arrays, length: int, gamma: float | None) -> StepBatch:
    """A batch on the memory of these arrays."""
    columns = (
        (path, read_cells(array, dtype) if varies(dtype) else to_tensor(array, dtype))
        for path, (array, dtype) in arrays.items()
    )
    return StepBatch.from_tensors(unflatten(columns), length, gamma)


def read_named(ring: ReadableRing, keys: np.ndarray, fields: Fields) -> StepBatch:
    (arrays,) = read_leaves(ring, [(keys, select_paths(ring.schema, fields))])
    return to_batch(arrays, len(keys), ring.stored_schema.gamma)


class _Group(NamedTuple):
    """Leaves that are read together."""

    names: frozenset[str]
    paths: Paths
    leaf_count: int  # of the records that `read_fields` gives, unless it gives whole rows


def read_leaves(ring: ReadableRing, requests: Sequence[Request]) -> list[Arrays]:
    """New contiguous arrays for each request. No row is seen partly before an assignment and partly after it."""
    assert ring.schema is not None
    reads = [
        (at, keys.reshape(-1), group)
        for at, (keys, paths) in enumerate(requests)
        for group in _group_leaves(ring.schema, paths)
    ]
    found: list[Arrays] = [{} for _ in requests]
    parts = _read_parts(ring, reads) or _cut_from_whole_rows(ring, reads)
    for (at, keys, group), rows in zip(reads, parts):
        arrays, axes = ring.unpack(rows, keys).to_arrays() if ring.frames else rows.arrays(), requests[at][0].shape
        for path in group.paths:
            array, dtype = arrays[path]
            found[at][path] = np.ascontiguousarray(array).reshape(axes + array.shape[1:]), dtype
    return [{path: arrays[path] for path in paths} for arrays, (_, paths) in zip(found, requests)]


@functools.lru_cache(maxsize=256)
def _group_leaves(schema: Schema, paths: Paths) -> list[_Group]:
    """A wide array is read alone, so that the records that come back are its column already, with no second copy."""
    wide = {_up_to_tuple(leaf.path) for leaf in schema.leaves if leaf.nbytes >= WIDE_BYTES and not leaf.varies}
    groups: dict[FieldPath, list[FieldPath]] = {}
    for path in paths:
        groups.setdefault(_up_to_tuple(path) if _up_to_tuple(path) in wide else (), []).append(path)
    named = [(frozenset(map(label, group)), tuple(group)) for group in groups.values()]
    return [_Group(names, group, len(leaves_to_read(schema, names))) for names, group in named]


def _read_parts(ring: ReadableRing, reads: Sequence[tuple[int, np.ndarray, _Group]]) -> list[Rows] | None:
    """None if the ring gives only whole rows: a server always, and other rings while rows are being assigned."""
    if ring.reach is Reach.NETWORK:
        return None
    parts = []
    for _, keys, group in reads:
        parts.append(ring.read_fields(keys, group.names))
        if len(parts[-1].schema.leaves) > group.leaf_count:
            return None
    return parts


def _cut_from_whole_rows(ring: ReadableRing, reads: Sequence[tuple[int, np.ndarray, _Group]]) -> list[Rows]:
    """Each row is fetched once, however many of the reads need it."""
    if not reads:
        return []
    distinct = np.unique(np.concatenate([keys for _, keys, _ in reads]))
    whole, parts = ring.stored_rows(distinct), []
    for _, keys, group in reads:
        positions, schema = np.searchsorted(distinct, keys), whole.schema
        leaves = leaves_to_read(schema, group.names)
        arrays = {leaf.path: (whole.leaf(schema.positions[leaf.path])[positions], leaf.dtype) for leaf in leaves}
        parts.append(Rows.from_arrays(arrays))
    return parts


def _up_to_tuple(path: FieldPath) -> FieldPath:
    """The path of the outermost tuple that holds this leaf, or else its own."""
    return path[: next((depth for depth, key in enumerate(path) if isinstance(key, int)), len(path))]
