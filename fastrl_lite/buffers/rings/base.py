"""What every back end of a buffer provides."""

import abc
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastrl_lite._files import Result
from fastrl_lite.buffers.blocks import rows_in_chunk
from fastrl_lite.buffers.span import Span
from fastrl_lite.data import StepBatch
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.errors import StorageError
from fastrl_lite.places import Reach


class LogPiece(NamedTuple):
    """Some bytes of a frame log."""

    segment: int
    start: int
    data: np.ndarray


class Evicted(StorageError):
    """A row went between choosing and reading it, which only a ring with no lock allows."""


class Ring(abc.ABC):
    """Packed rows under keys that only grow. Rows are read and assigned only within `hold`."""

    capacity: int
    reach: Reach
    name: str  # for messages
    schema: Schema | None = None  # None until this handle has seen the first write
    frames: str | None = None

    @abc.abstractmethod
    def hold(self, action: Callable[[Span], Result], write: bool = False, exclusive: bool = False) -> Result:
        """Call `action`, which may `read` and, with `write`, `assign`.

        With `exclusive`, other writers wait meanwhile, so neither raises `Evicted`. In a local ring they always do.
        """

    @abc.abstractmethod
    def append(self, rows: Rows) -> None:
        """Add all of these rows or none. The first call fixes the schema."""

    @abc.abstractmethod
    def records(self, keys: np.ndarray) -> np.ndarray:
        """The stored record of each key, or zeros for a negative one."""

    @abc.abstractmethod
    def assign(self, keys: np.ndarray, records: np.ndarray) -> None: ...

    @abc.abstractmethod
    def read_notes(self) -> dict[str, Any]:
        """A small JSON object that is kept with the rows."""

    @abc.abstractmethod
    def write_notes(self, changes: Mapping[str, object]) -> None:
        """Set these keys of the notes, and keep the others."""

    @abc.abstractmethod
    def load_sampler(self) -> bytes | None: ...

    @abc.abstractmethod
    def save_sampler(self, state: bytes) -> None: ...

    @abc.abstractmethod
    def flush(self) -> None: ...

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def delete(self) -> None:
        """Remove the stored rows, and nothing else."""

    @property
    def identity(self) -> str:
        """Equal for handles of the same stored ring, however its location was spelled."""
        return os.path.realpath(self.name)

    @property
    def sampler_place(self) -> str:
        """For messages."""
        return f"the sampler state of {self.name}"

    def read(self, keys: np.ndarray, fields: Collection[str] | None = None) -> StepBatch:
        """The rows of `keys`, which may have two axes. With `fields`, others may be left out."""
        assert self.schema is not None
        return StepBatch.from_rows(Rows(self.schema, self.records(keys)))

    def columns(self, keys: np.ndarray, fields: Collection[str]) -> StepBatch:
        """Only these fields, which must exist."""
        batch = self.read(keys, fields)
        return StepBatch({name: batch[name] for name in fields})

    def log_pieces(self, span: Span) -> Iterator[LogPiece]:
        """The frames that the records of `span` refer to."""
        return iter(())

    def chunks(self, first: int, end: int) -> Iterator[np.ndarray]:
        """The keys of a range, few enough at a time to bound memory."""
        size = rows_in_chunk(1 if self.schema is None else self.schema.row_bytes)
        return (np.arange(start, min(end, start + size)) for start in range(first, end, size))
