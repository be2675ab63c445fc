"""What can be read from start to end: a buffer, a store or a Minari dataset, through one set of functions."""

from collections.abc import Collection, Iterator, Mapping, Sized
from typing import Protocol, runtime_checkable

from fastrl_lite import _interrupts
from fastrl_lite.buffers import ReplayBuffer
from fastrl_lite.data import StepBatch
from fastrl_lite.stores import SQLStorage
from fastrl_lite.stores.sequential import PartsStorage, SequentialStorage

_STORE_BATCH = 256
_STORE_BATCH_BYTES = 4 << 20  # decoding takes several times as much


class BatchSource(Protocol):
    """A `RowSource` that holds rows, not tasks."""

    def scan(self, batch_size: int) -> Iterator[StepBatch]: ...


@runtime_checkable
class HasNotes(Protocol):
    """A source that knows how its rows were made and kept, which a copy of them inherits."""

    @property
    def frames(self) -> str | None: ...

    def read_notes(self) -> Mapping[str, object]: ...


def scan(source: BatchSource, fields: Collection[str] | None = None) -> Iterator[StepBatch]:
    """Every row, in bounded memory. A buffer reads only `fields`; any other source gives them all.

    A Ctrl-C that is waiting is raised between two batches.
    """
    if isinstance(source, ReplayBuffer):
        batches = source.scan(fields=fields)
    elif isinstance(source, SequentialStorage | SQLStorage):
        batches = source.scan(_STORE_BATCH, max_bytes=_STORE_BATCH_BYTES)
    else:
        batches = source.scan(_STORE_BATCH)  # a Minari dataset bounds its own, and a queue is in memory already
    for batch in batches:
        _interrupts.check()
        yield batch


def scan_to_copy(source: BatchSource) -> Iterator[StepBatch]:
    """Like `scan`, but refuses a column `sample_key`, which a write would take for a sampler's and leave out."""
    for batch in scan(source):
        if "sample_key" in batch:
            raise ValueError("the source has a column 'sample_key', a name that samplers use: rename it there")
        yield batch


def total_rows(source: BatchSource) -> int:
    """A source that does not know its length is read through."""
    if isinstance(source, Sized):
        return len(source)
    if isinstance(source, PartsStorage):
        return source.count_rows()
    return sum(map(len, scan(source)))


def gamma_of(source: BatchSource) -> float | None:
    """That of its merged rows. A store is read as far as the first of them."""
    if isinstance(source, ReplayBuffer):
        return source.gamma if len(source) else None
    return next((batch.merged_gamma for batch in scan(source) if batch.merged_gamma is not None), None)


def notes_of(source: BatchSource) -> dict[str, object]:
    return dict(source.read_notes()) if isinstance(source, HasNotes) else {}


def frames_of(source: BatchSource) -> str | None:
    return source.frames if isinstance(source, HasNotes) else None
