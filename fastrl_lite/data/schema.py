"""The names, dtypes and shapes of a row, and its layout as one packed record."""

import functools
import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from fastrl_lite.data.tree import MAX_DEPTH, FieldPath, label
from fastrl_lite.data.values import NUMPY_DTYPES

MAX_LEAVES = 4096
MAX_AXES = 16
MAX_ROW_BYTES = 2**31 - 8  # NumPy's limit for a record
ALIGNMENT = 8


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
        names = [f"f{position}" for position in range(len(leaves))]
        formats = [(NUMPY_DTYPES[leaf.dtype], leaf.shape) for leaf in leaves]
        layout: Any = {"names": names, "formats": formats, "offsets": self.offsets, "itemsize": self.row_bytes}
        self.record = np.dtype(layout)
        self._views = [
            (dtype, shape, tuple(math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))), offset)
            for (dtype, shape), offset in zip(formats, self.offsets)
        ]

    @staticmethod
    def of(leaves: Iterable[Leaf]) -> "Schema":
        """The schema of these leaves; equal ones are usually the same object."""
        return _interned(tuple(leaves))

    def __reduce__(self) -> tuple[Any, ...]:
        return _interned, (self.leaves,)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Schema) and self.leaves == other.leaves)

    def __hash__(self) -> int:
        return hash(self.leaves)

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

    def tensor(self, rows: np.ndarray, position: int) -> torch.Tensor:
        """One leaf of packed rows, copied out."""
        tensor = torch.from_numpy(self.view(rows, position).copy())
        return tensor.view(torch.bfloat16) if self.leaves[position].dtype == "bfloat16" else tensor

    def scalar(self, rows: np.ndarray, name: str) -> np.ndarray | None:
        """The field `name` of packed rows, in place, if it is there and is one number a row."""
        position = self.positions.get((name,))
        return None if position is None or self.leaves[position].shape else self.view(rows, position)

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


@functools.lru_cache(maxsize=256)
def _interned(leaves: tuple[Leaf, ...]) -> Schema:
    return Schema(leaves)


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
