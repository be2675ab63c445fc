"""The methods of a `ReplayBuffer` that read given rows, or all of them."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastrl_lite._arguments import check_optional_int
from fastrl_lite.buffers import by_key, summaries
from fastrl_lite.buffers.handle import RingHandle
from fastrl_lite.buffers.indexing import RowIndex, is_one_position, keys_at
from fastrl_lite.buffers.span import Span
from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.data.tree import Tree, tree_map
from fastrl_lite.episodes.index import episode_index
from fastrl_lite.errors import StorageError
from fastrl_lite.samplers import RingView


class Reading(RingHandle):
    def __getitem__(self, index: RowIndex | str) -> Any:
        """A step, a batch or a column, as copies, oldest row first."""
        if isinstance(index, str):
            return self._on_device(self._held(lambda span: self._read_field(index, span)))[index]
        batch = self._on_device(self._held(lambda span: self._read_positions(index, span)))
        return batch[0] if is_one_position(index) else batch

    def get(self, keys: ArrayLike, fields: Collection[str] | None = None) -> Any:
        """The rows of these `sample_key`s, or only some `fields` of them. -1 gives zeros, an evicted key a KeyError."""
        key_array = by_key.checked_keys(keys)
        names = [fields] if isinstance(fields, str) else fields
        batch = self._on_device(self._held(lambda span: by_key.read(self._ring, span, np.atleast_1d(key_array), names)))
        return batch if key_array.ndim else batch[0]

    def stats(self, field: str) -> tuple[Tree, Tree]:
        """The mean and the standard deviation of a field over all rows, each in the shape that it has in one."""
        self._held(lambda span: self._check_field(field))
        found = summaries.mean_and_deviation(self.scan(fields=[field]), field)
        return found if self.device is None else tree_map(lambda tensor: tensor.to(self.device), found)

    def __iter__(self) -> Iterator[SimpleStep]:
        return itertools.chain.from_iterable(map(self._on_device, self.scan()))

    def scan(self, batch_size: int | None = None, fields: Collection[str] | None = None) -> Iterator[StepBatch]:
        """The rows that are there now, oldest first and in bounded memory, less any that are evicted meanwhile."""
        size = check_optional_int("batch_size", batch_size)
        start, end = self._held(lambda span: (span.first, span.end))
        rewinds = self._ring.rewinds

        def read_next(span: Span) -> tuple[StepBatch | None, int]:
            """The next batch, and the key after it."""
            first = max(start, span.first)
            self._check_not_rewound(rewinds)
            if first >= end:
                return None, end
            keys = next(self._ring.chunks(first, end)) if size is None else np.arange(first, min(end, first + size))
            batch = self._ring.read(keys, fields)
            if fields is not None:
                batch = StepBatch({name: batch[name] for name in fields if name in batch})
            return batch, first + len(keys)

        while start < end:
            batch, start = self._held(read_next)
            if batch is not None:
                yield batch

    def read_columns(self, fields: Collection[str]) -> tuple[int, StepBatch]:
        """The key of the oldest row, and these fields of all rows, as they were at one moment."""
        return self._held(lambda span: (span.first, self._read_fields(fields, span)))

    def read_stops(self, fields: Collection[str]) -> StepBatch | None:
        """These fields of the rows that end an episode or that no row follows. None if a `step_n` is below 1."""

        def read(span: Span) -> StepBatch | None:
            rows = RingView(self._ring, span)
            index = episode_index(rows)
            keys = index.list_stops(rows)
            if index.has_step_0(rows) or not len(keys):
                return None
            parts = self._ring.chunks(0, len(keys))
            return StepBatch.cat(self._ring.columns(keys[positions], fields) for positions in parts)

        return self._held(read)

    def read_keys(self, keys: np.ndarray) -> StepBatch:
        """The rows of keys that were in the ring when they were chosen."""

        rewinds = self._ring.rewinds

        def read(span: Span) -> StepBatch:
            self._check_not_rewound(rewinds)
            if keys.min() < span.first:
                raise StorageError(f"a writer evicted rows of {self._ring.name} while they were read; use a snapshot")
            return self._ring.read(keys)

        return self._held(read)

    def read_notes(self) -> dict[str, Any]:
        """A small JSON object that is kept with the rows."""
        return self._ring.read_notes()

    def _read_field(self, name: str, span: Span) -> StepBatch:
        self._check_field(name)
        if span.first == span.end:
            return self._ring.columns(np.arange(0), [name])
        return self._read_fields([name], span)

    def _read_fields(self, fields: Collection[str], span: Span) -> StepBatch:
        return StepBatch.cat(self._ring.columns(keys, fields) for keys in self._ring.chunks(span.first, span.end))

    def _read_positions(self, index: RowIndex, span: Span) -> StepBatch:
        keys = keys_at(index, span)
        return StepBatch({}) if self._ring.schema is None else self._ring.read(keys)
