"""The names, dtypes and shapes of a row, and its layout as one packed record.

A record holds its leaves with the widest dtypes first, which aligns each of them with no gaps, and is padded to a
multiple of `ALIGNMENT`. Before them all come the stubs of text and ragged leaves (see `cells`). So the layout follows
from the leaves alone, and `Schema.of` gives equal leaves the same object: hot paths compare schemas with `is`.
"""

import functools
import math
import operator
import struct
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from fastrl_lite._core.checksum import Sections
from fastrl_lite._core.rows import Field, Packer
from fastrl_lite.data.cells import LIKELY_CELL_BYTES, STUB, TEXT, item_of, read_cells, varies
from fastrl_lite.data.merged import stored_gamma
from fastrl_lite.data.tree import MAX_DEPTH, FieldPath, Tree, label, tree_map, unflatten
from fastrl_lite.data.values import NUMPY_DTYPES, to_tensor

MAX_LEAVES = 4096
MAX_AXES = 16
MAX_CELLS_IN_LEAF = 1 << 20
MAX_ROW_BYTES = 2**31 - 8  # NumPy's limit for a record dtype, which plain readers of the format need
ALIGNMENT = 8
WIDE_BYTES = 1024  # an array of at least this size has a checksum of its own
_STRUCT_CODES = dict(zip(NUMPY_DTYPES, "?BHIQbhiqefd"))  # complex numbers and bfloat16 have none


class Leaf(NamedTuple):
    """One array of a row. If its dtype is `text`, or ragged like `int64[*]`, each element is a value of any size."""

    path: FieldPath
    dtype: str
    shape: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return label(self.path)

    @property
    def varies(self) -> bool:
        return varies(self.dtype)

    @property
    def is_ragged(self) -> bool:
        return self.varies and self.dtype != TEXT

    @property
    def packed_dtype(self) -> np.dtype:
        """The dtype of what a record holds."""
        return STUB if self.varies else NUMPY_DTYPES[self.dtype]

    @property
    def nbytes(self) -> int:
        """Its size in a record."""
        return math.prod(self.shape) * self.packed_dtype.itemsize

    @property
    def likely_bytes(self) -> int:
        """`nbytes` plus an estimate for its text or ragged values, for choosing chunk sizes."""
        return self.nbytes + (math.prod(self.shape) * LIKELY_CELL_BYTES if self.varies else 0)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape) if self.shape else ''}"


class Schema:
    """The leaves of a row. Packed rows are `uint8[rows, row_bytes]`, and nobody changes them once handed on.

    `gamma` is the one that the rows were merged with, and None for single steps. It does not affect the layout.
    """

    def __init__(self, leaves: tuple[Leaf, ...], gamma: float | None) -> None:
        _check_leaves(leaves)
        self.leaves = leaves
        self.gamma = gamma
        self.plain: Schema = self if gamma is None else Schema.of(leaves)  # the same leaves with no gamma
        self.positions = {leaf.path: position for position, leaf in enumerate(leaves)}
        self.fields: dict[str, list[int]] = {}  # top-level name -> positions of its leaves
        for position, leaf in enumerate(leaves):
            self.fields.setdefault(str(leaf.path[0]), []).append(position)
        self.flat = all(len(leaf.path) == 1 for leaf in leaves)
        self.offsets, self.row_bytes = _lay_out(leaves)
        # The positions of the leaves as a record holds them. An empty one shares its offset with the next.
        self.record_order = sorted(range(len(leaves)), key=lambda at: (self.offsets[at], leaves[at].nbytes))
        self.cell_count = sum(math.prod(leaf.shape) for leaf in leaves if leaf.varies)  # in each row
        self.likely_bytes = self.row_bytes + self.cell_count * LIKELY_CELL_BYTES

        # Worked out once for `view`. Plain tuples unpack faster than named ones.
        self._views = [(leaf.packed_dtype, leaf.shape, _strides(leaf), at) for leaf, at in zip(leaves, self.offsets)]
        self.compiled_fields = [Field(dtype, shape, at, self.row_bytes) for dtype, shape, _, at in self._views]
        # The top-level fields that are one array in a dtype of NumPy's, by name.
        self.array_fields = {
            str(leaf.path[0]): field
            for leaf, field in zip(leaves, self.compiled_fields)
            if len(leaf.path) == 1 and _is_plain(leaf)
        }

    @staticmethod
    def of(leaves: Iterable[Leaf], gamma: float | None = None) -> "Schema":
        """The one schema of these leaves. Equal schemas are the same object, so they compare and hash quickly."""
        key = tuple(leaves), None if gamma is None else float(gamma)
        schema = _interned.get(key)
        if schema is None:
            schema = _interned.setdefault(key, Schema(*key))  # another thread may have been first
            _recently_made.append(schema)
        return schema

    def __reduce__(self) -> tuple[object, ...]:
        return Schema.of, (self.leaves, self.gamma)

    def __repr__(self) -> str:
        return f"Schema({', '.join(f'{leaf.name}: {leaf}' for leaf in self.leaves)})"

    def same_fields(self, other: "Schema") -> bool:
        """Whether the two are equal but for their order and their gamma."""
        return self.plain is other.plain or set(self.leaves) == set(other.leaves)

    def without(self, names: Collection[str]) -> "Schema":
        return Schema.of((leaf for leaf in self.leaves if leaf.path[0] not in names), self.gamma)

    def with_gamma(self, gamma: float | None) -> "Schema":
        if gamma == self.gamma:
            return self
        return self.plain if gamma is None else _with_gamma(self.plain, gamma)

    @functools.cached_property
    def packer(self) -> Packer:
        fields = zip(self.leaves, self.compiled_fields)
        tree = unflatten((leaf.path, field if _is_plain(leaf) else None) for leaf, field in fields)
        return Packer(tree, self.row_bytes)

    @functools.cached_property
    def wide_arrays(self) -> list[tuple[int, int]]:
        """The offset and the size of each array that has a checksum of its own."""
        extents = ((offset, leaf.nbytes) for leaf, offset in zip(self.leaves, self.offsets) if not leaf.varies)
        return sorted(extent for extent in extents if extent[1] >= WIDE_BYTES)

    @functools.cached_property
    def sections(self) -> Sections:
        """The parts of a record that have a checksum each."""
        return Sections(self.row_bytes, self.wide_arrays)

    def zeros(self, count: int) -> np.ndarray:
        return np.zeros((count, self.row_bytes), np.uint8)

    def view(self, rows: np.ndarray, position: int) -> np.ndarray:
        """One leaf of packed rows, in place."""
        dtype, shape, strides, offset = self._views[position]
        if not rows.size:
            return np.empty(rows.shape[:-1] + shape, dtype)
        return np.ndarray(rows.shape[:-1] + shape, dtype, rows, offset, rows.strides[:-1] + strides)

    def stubs(self, rows: np.ndarray) -> np.ndarray:
        """The stubs of packed rows, in place: one for each of their cells."""
        return rows[..., : self.cell_count * STUB.itemsize].view(STUB)

    def cell_span(self, position: int) -> slice:
        """Which of a row's cells belong to this leaf."""
        start = self.offsets[position]
        return slice(start // STUB.itemsize, (start + self.leaves[position].nbytes) // STUB.itemsize)

    def cells_of(self, cells: np.ndarray | None, position: int) -> np.ndarray:
        """One leaf's part of the cells of rows, in place."""
        assert cells is not None, "records of text or ragged fields were handed on without their cells"
        return cells[..., self.cell_span(position)].reshape(cells.shape[:-1] + self.leaves[position].shape)

    def column(self, rows: np.ndarray, name: str, cells: np.ndarray | None = None) -> Tree:
        """A top-level field of packed rows, copied out."""
        if name in self.array_fields:
            return torch.from_numpy(self.array_fields[name].column(rows))
        return tree_map(lambda position: self.leaf_column(rows, position, cells), self._tree_of_positions[name])

    @functools.cached_property
    def _tree_of_positions(self) -> Tree:
        return unflatten(self.positions.items())

    def leaf_column(self, rows: np.ndarray, position: int, cells: np.ndarray | None) -> Tree:
        """One leaf of packed rows, copied out."""
        leaf = self.leaves[position]
        if self.cell_count and leaf.varies:
            return read_cells(self.cells_of(cells, position), leaf.dtype)
        return to_tensor(self.compiled_fields[position].column(rows), leaf.dtype)

    def scalar(self, rows: np.ndarray, name: str) -> np.ndarray | None:
        """The field `name` of packed rows, in place, if it is there and is one number a row."""
        position = self.positions.get((name,))
        if position is None or self.leaves[position].shape or (self.cell_count and self.leaves[position].varies):
            return None
        return self.view(rows, position)

    def reader(self, *names: str) -> Callable[[bytes | bytearray], tuple[Any, ...]]:
        """A function from one record to the Python numbers in these fields; a missing field reads 0."""
        positions = [self._number_position(name) for name in names]
        order = [position for position in self.record_order if position in positions]
        codes, end = "=", 0
        for position in order:
            codes += f"{self.offsets[position] - end}x{_STRUCT_CODES[self.leaves[position].dtype]}"
            end = self.offsets[position] + self.leaves[position].nbytes
        unpack = struct.Struct(codes).unpack_from
        if order == positions:
            return unpack
        appended_zero = len(order)
        arrange = operator.itemgetter(*(appended_zero if at is None else order.index(at) for at in positions))
        return lambda record: arrange((*unpack(record), 0))

    def _number_position(self, name: str) -> int | None:
        if name not in self.fields:
            return None
        position = self.fields[name][0]
        leaf = self.leaves[position]
        if leaf.shape or len(leaf.path) > 1 or leaf.dtype not in _STRUCT_CODES:
            raise ValueError(f"field {name!r} must be one number a row")
        return position

    def to_json(self) -> list[dict[str, object]]:
        return [
            {"path": list(leaf.path), "dtype": leaf.dtype, "shape": list(leaf.shape), "offset": offset}
            for leaf, offset in zip(self.leaves, self.offsets)
        ]

    @staticmethod
    def from_json(entries: object, gamma: object = None) -> "Schema":
        """The inverse of `to_json`, for untrusted input: anything else is a ValueError."""
        if not isinstance(entries, list):
            raise ValueError("the fields are not a list")
        schema = Schema.of(map(_leaf_from_json, entries), stored_gamma(gamma))
        if [entry.get("offset") for entry in entries] != schema.offsets:
            raise ValueError("the offsets of the fields do not match their sizes")
        return schema


_interned: "weakref.WeakValueDictionary[object, Schema]" = weakref.WeakValueDictionary()
_recently_made: deque[Schema] = deque(maxlen=64)  # kept alive, so that a schema in use is not built again for each row


@functools.lru_cache(maxsize=64)
def _with_gamma(plain: Schema, gamma: float) -> Schema:
    return Schema.of(plain.leaves, gamma)


def _lay_out(leaves: tuple[Leaf, ...]) -> tuple[list[int], int]:
    """The offset of each leaf in a record, and the record's size."""
    order = sorted(range(len(leaves)), key=lambda at: (not leaves[at].varies, -leaves[at].packed_dtype.itemsize))
    offsets = [0] * len(leaves)
    end = 0
    for position in order:
        offsets[position] = end
        end += leaves[position].nbytes
    padding = -end % ALIGNMENT
    row_bytes = max(ALIGNMENT, end + padding)
    if row_bytes > MAX_ROW_BYTES:
        raise ValueError(f"a row of {end:,} bytes is past the limit of {MAX_ROW_BYTES:,}")
    return offsets, row_bytes


def _strides(leaf: Leaf) -> tuple[int, ...]:
    itemsize = leaf.packed_dtype.itemsize
    return tuple(math.prod(leaf.shape[axis + 1 :]) * itemsize for axis in range(len(leaf.shape)))


def _is_plain(leaf: Leaf) -> bool:
    return leaf.dtype != "bfloat16" and not leaf.varies


def _leaf_from_json(entry: object) -> Leaf:
    match entry:
        case {"path": [*path], "dtype": str(dtype), "shape": [*shape]}:
            # Exact types, since a bool would pass for an int.
            if all(type(key) in (str, int) for key in path) and all(type(size) is int for size in shape):
                return Leaf(tuple(path), dtype, tuple(shape))
    raise ValueError(f"a field is not described by its path, dtype and shape: {str(entry)[:80]}")


def _check_leaves(leaves: tuple[Leaf, ...]) -> None:
    if not 1 <= len(leaves) <= MAX_LEAVES:
        raise ValueError(f"a row needs 1 to {MAX_LEAVES} fields, not {len(leaves)}")
    for leaf in leaves:
        _check_leaf(leaf)
    _check_nesting(leaves)


def _check_leaf(leaf: Leaf) -> None:
    if not 1 <= len(leaf.path) <= MAX_DEPTH or not isinstance(leaf.path[0], str):
        raise ValueError(f"field {leaf.name!r} needs a name, and at most {MAX_DEPTH} levels")
    if leaf.varies:
        _check_varying_leaf(leaf)
    elif leaf.dtype not in NUMPY_DTYPES:
        raise ValueError(f"field {leaf.name!r} has the unknown dtype {leaf.dtype!r}")
    if len(leaf.shape) > MAX_AXES or min(leaf.shape, default=0) < 0:
        raise ValueError(f"field {leaf.name!r} needs at most {MAX_AXES} axes, none negative, not {leaf.shape}")
    if math.prod(size or 1 for size in leaf.shape) > MAX_ROW_BYTES:  # an empty axis does not excuse the others
        raise ValueError(f"field {leaf.name!r} of shape {leaf.shape} is past the limit of {MAX_ROW_BYTES:,} bytes")


def _check_varying_leaf(leaf: Leaf) -> None:
    if not 1 <= math.prod(leaf.shape) <= MAX_CELLS_IN_LEAF:
        raise ValueError(f"field {leaf.name!r} needs 1 to {MAX_CELLS_IN_LEAF:,} values in a row, not {leaf.shape}")
    try:
        if leaf.dtype != TEXT:
            item_of(leaf.dtype)
    except ValueError as error:
        raise ValueError(f"field {leaf.name!r}: {error}") from None


def _check_nesting(leaves: tuple[Leaf, ...]) -> None:
    """Raise unless the paths form one tree of dicts and tuples."""
    children: dict[FieldPath, set[str | int]] = {}
    for leaf in leaves:
        for depth, key in enumerate(leaf.path):
            children.setdefault(leaf.path[:depth], set()).add(key)
    paths = {leaf.path for leaf in leaves}
    if len(paths) < len(leaves) or not paths.isdisjoint(children):
        raise ValueError("two fields share a name")
    for path, keys in children.items():
        is_tuple = any(isinstance(key, int) for key in keys)
        if is_tuple and keys != set(range(len(keys))):
            raise ValueError(f"field {label(path)!r} is neither a dict nor a whole tuple")
