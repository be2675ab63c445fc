"""What every back end of a buffer provides."""

import abc
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastrl_lite._files import Result
from fastrl_lite.buffers.tensor_storage import CHUNK_BYTES
from fastrl_lite.data import StepBatch
from fastrl_lite.data.packing import Packed
from fastrl_lite.data.schema import Schema
from fastrl_lite.errors import StorageError
from fastrl_lite.places import Reach

MAX_CAPACITY = 2**48
Piece = tuple[int, int, np.ndarray]  # of a frame log: its segment, where in that it starts, and its bytes


class Span(NamedTuple):
    """The ring holds the rows whose keys run from `first` up to `end`. Key `k` lies in slot `k % capacity`."""

    first: int = 0
    end: int = 0
    edits: int = 0  # assignments so far
    log_end: int = 0  # where the next frame goes


class Evicted(StorageError):
    """A row went between choosing and reading it, which only a ring with no lock allows."""


class Ring(abc.ABC):
    """Packed rows under keys that only grow."""

    capacity: int
    reach: Reach
    name: str  # for messages
    schema: Schema | None = None  # None until this handle has seen the first write
    frames: str | None = None

    @abc.abstractmethod
    def hold(self, action: Callable[[Span], Result], write: bool = False, firm: bool = False) -> Result:
        """Call `action`, which may `read` and, with `write`, `assign`. If `firm`, those never raise `Evicted`."""

    @abc.abstractmethod
    def append(self, packed: Packed) -> None:
        """Add all of these rows or none. The first call fixes the schema."""

    @abc.abstractmethod
    def records(self, keys: np.ndarray) -> np.ndarray:
        """The stored record of each key, or zeros for a negative one."""

    @abc.abstractmethod
    def assign(self, keys: np.ndarray, rows: np.ndarray) -> None: ...

    @abc.abstractmethod
    def notes(self, **changes: Any) -> dict[str, Any]:
        """A small JSON object kept with the rows, after these changes."""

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

    def sampler_place(self) -> str:
        return f"the sampler state of {self.name}"

    def read(self, keys: np.ndarray, fields: Collection[str] | None = None) -> StepBatch:
        """The rows of `keys`, which may have two axes. With `fields`, others may be left out."""
        assert self.schema is not None
        return StepBatch._wrap((self.schema, self.records(keys)))

    def columns(self, keys: np.ndarray, fields: Collection[str]) -> StepBatch:
        """Only these fields, which must exist."""
        batch = self.read(keys, fields)
        return StepBatch({name: batch[name] for name in fields})

    def segments(self, span: Span) -> Iterator[Piece]:
        """The frames that records refer to."""
        return iter(())

    def chunks(self, first: int, end: int) -> Iterator[np.ndarray]:
        """The keys of a range, few enough at a time to bound memory."""
        step = max(1, CHUNK_BYTES // (self.schema.row_bytes if self.schema else 1))
        return (np.arange(start, min(end, start + step)) for start in range(first, end, step))
