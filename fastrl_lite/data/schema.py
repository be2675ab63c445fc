"""The names, dtypes and shapes of a row, and its layout as one packed record."""

import math
import operator
import struct
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fastrl_lite.data.tree import MAX_DEPTH, FieldPath, label, unflatten
from fastrl_lite.data.values import NUMPY_DTYPES, to_tensor

MAX_LEAVES = 4096
MAX_AXES = 16
MAX_ROW_BYTES = 2**31 - 8  # NumPy's limit for a record dtype, which plain readers of the format need
ALIGNMENT = 8
_STRUCT_CODES = dict(zip(NUMPY_DTYPES, "?BHIQbhiqefd"))  # complex numbers and bfloat16 have none


class Leaf(NamedTuple):
    """One array of a row."""

    path: FieldPath
    dtype: str
    shape: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return label(self.path)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * NUMPY_DTYPES[self.dtype].itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape) if self.shape else ''}"


class Schema:
    """The leaves of a row. Packed rows are `uint8[rows, row_bytes]`, and nobody changes them once handed on."""

    def __init__(self, leaves: tuple[Leaf, ...]) -> None:
        _check_leaves(leaves)
        self.leaves = leaves
        self.positions = {leaf.path: position for position, leaf in enumerate(leaves)}
        self.fields: dict[str, list[int]] = {}  # top-level name -> positions of its leaves
        for position, leaf in enumerate(leaves):
            self.fields.setdefault(str(leaf.path[0]), []).append(position)
        self.flat = all(len(leaf.path) == 1 for leaf in leaves)
        self.offsets, end = [0] * len(leaves), 0
        # Widest dtypes first, which aligns every leaf with no gaps.
        for position in sorted(range(len(leaves)), key=lambda at: -NUMPY_DTYPES[leaves[at].dtype].itemsize):
            self.offsets[position] = end
            end += leaves[position].nbytes
        self.row_bytes = max(ALIGNMENT, -(-end // ALIGNMENT) * ALIGNMENT)
        if self.row_bytes > MAX_ROW_BYTES:
            raise ValueError(f"a row of {end:,} bytes is past the limit of {MAX_ROW_BYTES:,}")
        formats = [(NUMPY_DTYPES[leaf.dtype], leaf.shape) for leaf in leaves]
        self._views = [
            (dtype, shape, tuple(math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))), offset)
            for (dtype, shape), offset in zip(formats, self.offsets)
        ]
        self._plain = {
            leaf.path[0]: (np.dtype(f"V{leaf.nbytes}"), np.dtype((dtype, shape)), offset)
            if shape
            else (dtype, None, offset)
            for leaf, (dtype, shape, _, offset) in zip(leaves, self._views)
            if len(leaf.path) == 1 and leaf.dtype != "bfloat16" and 0 < leaf.nbytes <= MAX_ROW_BYTES
        }

    @staticmethod
    def of(leaves: Iterable[Leaf]) -> "Schema":
        """The one schema of these leaves. Equal schemas are the same object, so they compare and hash quickly."""
        leaves = tuple(leaves)
        return _living.get(leaves) or _keep(Schema(leaves))

    def __reduce__(self) -> tuple[Any, ...]:
        return Schema.of, (self.leaves,)

    def __repr__(self) -> str:
        return f"Schema({', '.join(f'{leaf.name}: {leaf}' for leaf in self.leaves)})"

    def same_fields(self, other: "Schema") -> bool:
        """Whether the two are equal but for their order."""
        return self == other or set(self.leaves) == set(other.leaves)

    def without(self, names: Collection[str]) -> "Schema":
        return Schema.of(leaf for leaf in self.leaves if leaf.path[0] not in names)

    def zeros(self, count: int) -> np.ndarray:
        return np.zeros((count, self.row_bytes), np.uint8)

    def view(self, rows: np.ndarray, position: int) -> np.ndarray:
        """One leaf of packed rows, in place."""
        dtype, shape, strides, offset = self._views[position]
        if not rows.size:
            return np.empty(rows.shape[:-1] + shape, dtype)
        return np.ndarray(rows.shape[:-1] + shape, dtype, rows, offset, rows.strides[:-1] + strides)

    def column(self, rows: np.ndarray, name: str) -> Any:
        """A top-level field of packed rows, copied out as tensors."""
        if name in self._plain and rows.size:  # the usual case, which sampling is timed by
            as_bytes, as_values, offset = self._plain[name]
            # As one opaque value a row, which NumPy copies sooner than many short axes.
            copied = np.ndarray(rows.shape[:-1], as_bytes, rows, offset, rows.strides[:-1]).copy()
            return torch.from_numpy(copied if as_values is None else np.ndarray(copied.shape, as_values, copied))
        leaves = ((at, self.leaves[at]) for at in self.fields[name])
        return unflatten((leaf.path[1:], to_tensor(self.view(rows, at).copy(), leaf.dtype)) for at, leaf in leaves)

    def scalar(self, rows: np.ndarray, name: str) -> np.ndarray | None:
        """The field `name` of packed rows, in place, if it is there and is one number a row."""
        position = self.positions.get((name,))
        return None if position is None or self.leaves[position].shape else self.view(rows, position)

    def reader(self, *names: str) -> Callable[[Any], tuple[Any, ...]]:
        """A function from one record to the Python numbers in these fields; a field that is not there reads 0."""
        present = [name for name in names if name in self.fields]
        for name in present:
            leaf = self.leaves[self.fields[name][0]]
            if leaf.shape or len(leaf.path) > 1 or leaf.dtype not in _STRUCT_CODES:
                raise ValueError(f"field {name!r} must be one number a row")
        layout, order = self._struct({self.fields[name][0] for name in present}, ())
        unpack = layout.unpack_from
        if order == [self.positions.get((name,)) for name in names]:
            return unpack
        arrange = operator.itemgetter(*(order.index(self.fields[n][0]) if n in present else -1 for n in names))
        return lambda record: arrange((*unpack(record), 0))

    def writer(self, numbers: Collection[int]) -> Callable[[Sequence[Any]], bytes]:
        """A function from a value for each leaf to a record: numbers at the positions `numbers`, else raw bytes."""
        layout, order = self._struct(numbers, set(range(len(self.leaves))).difference(numbers))
        pack, arrange = layout.pack, operator.itemgetter(*order)
        return lambda values: pack(*arrange(values))

    def _struct(self, numbers: Collection[int], raw: Collection[int]) -> tuple[struct.Struct, list[int]]:
        order, codes, end = sorted([*numbers, *raw], key=lambda at: (self.offsets[at], self.leaves[at].nbytes)), "=", 0
        for at in order:
            leaf = self.leaves[at]
            codes += f"{self.offsets[at] - end}x" + (f"{leaf.nbytes}s" if at in raw else _STRUCT_CODES[leaf.dtype])
            end = self.offsets[at] + leaf.nbytes
        return struct.Struct(f"{codes}{self.row_bytes - end}x"), order

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"path": list(leaf.path), "dtype": leaf.dtype, "shape": list(leaf.shape), "offset": offset}
            for leaf, offset in zip(self.leaves, self.offsets)
        ]

    @staticmethod
    def from_json(entries: Any) -> "Schema":
        """The inverse of `to_json`, for untrusted input: anything else is a ValueError."""
        if not isinstance(entries, list):
            raise ValueError("the fields are not a list")
        leaves = []
        for entry in entries:
            match entry:
                case {"path": [*path], "dtype": str(dtype), "shape": [*shape]} if all(
                    type(key) in (str, int) for key in path
                ) and all(type(size) is int for size in shape):
                    leaves.append(Leaf(tuple(path), dtype, tuple(shape)))
                case _:
                    raise ValueError(f"a field is not described by its path, dtype and shape: {str(entry)[:80]}")
        schema = Schema.of(leaves)
        if [entry.get("offset") for entry in entries] != schema.offsets:
            raise ValueError("the offsets of the fields do not match their sizes")
        return schema


_living: "weakref.WeakValueDictionary[tuple[Leaf, ...], Schema]" = weakref.WeakValueDictionary()
_latest: deque[Schema] = deque(maxlen=64)  # so that a schema in use is not built again for each row


def _keep(schema: Schema) -> Schema:
    _latest.append(schema := _living.setdefault(schema.leaves, schema))
    return schema


def _check_leaves(leaves: tuple[Leaf, ...]) -> None:
    if not 1 <= len(leaves) <= MAX_LEAVES:
        raise ValueError(f"a row needs 1 to {MAX_LEAVES} fields, not {len(leaves)}")
    children: dict[FieldPath, set[str | int]] = {}
    for leaf in leaves:
        if not 1 <= len(leaf.path) <= MAX_DEPTH or not isinstance(leaf.path[0], str):
            raise ValueError(f"field {leaf.name!r} needs a name, and at most {MAX_DEPTH} levels")
        if leaf.dtype not in NUMPY_DTYPES:
            raise ValueError(f"field {leaf.name!r} has the unknown dtype {leaf.dtype!r}")
        if len(leaf.shape) > MAX_AXES or min(leaf.shape, default=0) < 0:
            raise ValueError(f"field {leaf.name!r} needs at most {MAX_AXES} axes, none negative, not {leaf.shape}")
        if math.prod(size or 1 for size in leaf.shape) > MAX_ROW_BYTES:
            raise ValueError(f"field {leaf.name!r} of shape {leaf.shape} is past the limit of {MAX_ROW_BYTES:,} bytes")
        for depth, key in enumerate(leaf.path):
            children.setdefault(leaf.path[:depth], set()).add(key)
    paths = {leaf.path for leaf in leaves}
    if len(paths) < len(leaves) or not paths.isdisjoint(children):
        raise ValueError("two fields share a name")
    for path, keys in children.items():
        if any(isinstance(key, int) for key in keys) and keys != set(range(len(keys))):
            raise ValueError(f"field {label(path)!r} is neither a dict nor a whole tuple")
