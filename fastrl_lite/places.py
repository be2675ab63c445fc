"""What pipes and commands may assume of a place that holds rows: a buffer, a store, or a user's own."""

import enum
from collections.abc import Iterable, Iterator
from typing import Any, Protocol, runtime_checkable

import numpy as np

from fastrl_lite.data import StepBatch
from fastrl_lite.data.convert import Row, RowsLike

Tasks = list[dict[str, object]]  # what a task store gives in place of a batch


class Reach(enum.Enum):
    """How far a copy of a buffer or store can travel and still write to the same rows."""

    PROCESS = enum.auto()
    MACHINE = enum.auto()
    NETWORK = enum.auto()


@runtime_checkable
class HasReach(Protocol):
    @property
    def reach(self) -> Reach: ...


@runtime_checkable
class RowSink(Protocol):
    def write(self, rows: RowsLike) -> None:
        """Store all of these rows or, on an error, none."""


@runtime_checkable
class RowBuffer(Protocol):
    """A place that is told whether it gets one row or many."""

    def add(self, row: Row) -> None: ...

    def extend(self, rows: RowsLike) -> None: ...


@runtime_checkable
class RowSampler(Protocol):
    def sample(self, batch_size: int) -> StepBatch: ...


@runtime_checkable
class DividedSampler(RowSampler, Protocol):
    """A buffer, a view or a mixture, whose draws workers can divide and a checkpoint can hold."""

    def stamp_private_rows(self) -> object:
        """A value that changes when rows do that its copies in other processes cannot see."""

    def stamp_sampler(self) -> object:
        """A value that changes when priorities or a sampler's settings are set."""

    def count_left_in_epoch(self) -> int | None:
        """Under an `EpochSampler`: the anchors that are left of its round."""

    def keep_share_of_draws(self, workers: int, worker: int, restart_count: int) -> None: ...

    def save_draws(self) -> dict[str, Any]:
        """The state of each sampler, with its random generator, as plain data."""

    def load_draws(self, saved: dict[str, Any]) -> None: ...


@runtime_checkable
class EpochSource(Protocol):
    """A buffer whose epochs a reader can put in an order of its own, as it must to divide them among ranks."""

    def list_anchors(self) -> np.ndarray | None:
        """Those of a whole epoch, or None without an `EpochSampler`."""

    def seed_epoch(self, number: int | None) -> tuple[int, int]:
        """A seed that ignores the rank, and the epoch's number: by default, one more than the last."""

    def sample_anchors(self, anchors: np.ndarray, fields: Iterable[str] | None) -> StepBatch: ...


@runtime_checkable
class RowSource(Protocol):
    def scan(self, batch_size: int) -> Iterator[StepBatch] | Iterator[Tasks]:
        """Every row from the first, up to `batch_size` at a time. Nothing is marked or changed."""


@runtime_checkable
class RowStream(Protocol):
    """A place that hands each row out once."""

    def read(self, batch_size: int, timeout: float | None = 0) -> StepBatch | Tasks: ...


@runtime_checkable
class DescribedStream(RowStream, Protocol):
    """A stream that says how its readers get along. One that does not is taken to be like an SQL table."""

    @property
    def shares_reads(self) -> bool:
        """Whether a row that one handle has read is gone for the others."""

    @property
    def ends_when_closed(self) -> bool:
        """Whether an empty read only means that the writers are behind, as in a queue."""


@runtime_checkable
class PositionedStream(RowStream, Protocol):
    """A stream that each handle reads from the first row, so that a resumed reader has to find its place."""

    def tell(self) -> int: ...

    def rewind(self) -> None: ...


def reach_of(place: object) -> Reach:
    """A user's own place is trusted to work wherever it is sent."""
    return place.reach if isinstance(place, HasReach) and isinstance(place.reach, Reach) else Reach.NETWORK
