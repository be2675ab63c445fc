"""What a sampler sees of a ring."""

from collections.abc import Collection, Iterator
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from fastrl_lite.data import StepBatch
from fastrl_lite.data.cells import as_numpy
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.episodes.index import IndexedRing
from fastrl_lite.places import Reach

PADDING = -1  # the key that stands for no row, and reads as zeros


class ReadableRing(IndexedRing, Protocol):
    reach: Reach
    frames: str | None

    @property
    def stored_schema(self) -> Schema: ...

    def outer_keys(self, keys: np.ndarray) -> np.ndarray: ...

    def stored_rows(self, keys: np.ndarray) -> Rows: ...

    def unpack(self, rows: Rows, keys: np.ndarray) -> StepBatch: ...

    def read(self, keys: np.ndarray, fields: Collection[str] | None = None) -> StepBatch: ...

    def columns(self, keys: np.ndarray, fields: Collection[str]) -> StepBatch: ...


class KeySpan(Protocol):
    @property
    def first(self) -> int: ...

    @property
    def end(self) -> int: ...

    @property
    def edits(self) -> int: ...


class RingView:
    """A buffer as its `Sampler` sees it during one call: a range of keys, and read access to columns.

    Attributes:
        first: The key of the oldest row.
        end: One more than the key of the newest row. Keys are never reused.
        capacity: The most rows that the buffer holds. `key % capacity` can index a sampler's own arrays.
        edits: A counter that rises with each assignment or update of stored rows.
    """

    __slots__ = ("_ring", "capacity", "edits", "end", "first")

    def __init__(self, ring: ReadableRing, span: KeySpan) -> None:
        self._ring = ring
        self.capacity = ring.capacity
        self.first = span.first
        self.end = span.end
        self.edits = span.edits

    def __len__(self) -> int:
        return self.end - self.first

    def columns(self, keys: np.ndarray, *names: str) -> list[np.ndarray]:
        """An array for each of the top-level fields `names`, with the values of the rows `keys`.

        bfloat16 comes as float32, and text and ragged values as objects.
        """
        keys = check_keys(keys, self)
        schema = self._ring.schema
        for name in names:
            if schema is None or (name,) not in schema.positions:
                raise ValueError(f"this sampler needs the top-level field {name!r}, which the rows lack")
        arrays = self._ring.columns(keys, names).to_arrays()
        return [np.ascontiguousarray(as_numpy(*arrays[name,])) for name in names]

    @property
    def ring(self) -> ReadableRing:
        """The buffer's back end, for the built-in samplers. It does not check keys."""
        return self._ring

    def chunks(self, first: int, end: int) -> Iterator[np.ndarray]:
        """The keys from `first` up to `end`, in arrays whose rows are few enough to read at once."""
        return self._ring.chunks(first, end)


def check_keys(keys: ArrayLike, rows: RingView, allow_padding: bool = False) -> np.ndarray:
    """A sampler's keys as contiguous int64, if all of them are in the ring."""
    keys = np.asarray(keys)
    if keys.dtype.kind not in "iu" or keys.ndim not in (1, 2):
        raise TypeError(f"a sampler's keys must be integers with one or two axes, not {keys.dtype}{keys.shape}")
    is_valid = (keys >= rows.first) & (keys < rows.end)
    if allow_padding:
        is_valid |= keys == PADDING
    if not is_valid.all():
        raise ValueError(f"a sampler asked for keys outside the ring, which has {rows.first} to {rows.end - 1}")
    return np.ascontiguousarray(keys, np.int64)


def added_and_evicted(first: int, end: int, rows: RingView) -> tuple[range, range]:
    """The keys that have come and those that have gone, since the ring held the keys from `first` up to `end`."""
    if end > rows.end or first > rows.first:  # the sampler's state is from a later time than the rows
        return range(rows.first, rows.end), range(first, end)
    return range(max(end, rows.first), rows.end), range(first, min(end, rows.first))


def values_of(keys: np.ndarray, first: int, values: np.ndarray, default: object) -> np.ndarray:
    """From `values`, which has one for each key from `first` on. Any other key gets `default`."""
    is_known = (keys >= first) & (keys < first + len(values))
    found = np.full(len(keys), default, values.dtype)
    found[is_known] = values[keys[is_known] - first]
    return found


def fill_slots(by_slot: np.ndarray, keys: range, value: float) -> None:
    """Set `by_slot[key % capacity]` for a range of keys."""
    start = keys.start % len(by_slot)
    by_slot[start : start + len(keys)] = value
    if start + len(keys) > len(by_slot):
        by_slot[: start + len(keys) - len(by_slot)] = value
