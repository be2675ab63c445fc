"""Sampling at a fixed ratio to collecting."""

import functools
from collections.abc import Iterable
from fractions import Fraction
from typing import Protocol

from fastrl_lite._arguments import check_float, check_int
from fastrl_lite.data import StepBatch
from fastrl_lite.errors import NothingToSample
from fastrl_lite.pipes.items import count_rows
from fastrl_lite.pipes.upstream import check_for_training
from fastrl_lite.places import RowSampler
from fastrl_lite.runtime import Stage
from fastrl_lite.runtime.pipe import ItemKind, State
from fastrl_lite.samplers.fields import check_fields, sample_of


class SampledBuffer(RowSampler, Protocol):
    @property
    def capacity(self) -> int: ...

    @property
    def total_added(self) -> int: ...

    def __len__(self) -> int: ...


class Replay(Stage):
    """Pull from a pipe that fills a buffer, and give samples of the buffer at a fixed replay ratio.

    Args:
        source: A pipe or a loader that writes to `buffer`, as one that ends in `.sink(buffer)` does.
        buffer: The buffer to sample.
        batch_size: The rows in a sample.
        samples_per_insert: The rows to sample for each row pulled.
        warmup: The rows to pull before the first sample. They earn none.
        count_existing: Whether rows that are in the buffer already count toward `warmup`. They never earn samples.
        fields: Read only these fields, or dotted parts of fields, for a sample.
    """

    def __init__(
        self,
        source: Iterable[object],
        buffer: SampledBuffer,
        batch_size: int,
        samples_per_insert: float,
        warmup: int = 0,
        *,
        count_existing: bool = False,
        fields: str | Iterable[str] | None = None,
    ) -> None:
        if not isinstance(buffer, RowSampler):
            raise TypeError(f"buffer must be a ReplayBuffer, not a {type(buffer).__name__}")
        super().__init__(source)
        self.buffer = buffer
        self.batch_size = check_int("batch_size", batch_size)
        self.samples_per_insert = check_float("samples_per_insert", samples_per_insert, 1e-6)
        self.warmup = check_int("warmup", warmup, 0)
        self.count_existing = bool(count_existing)
        self.fields = check_fields(fields)
        self._existing: int | None = None  # the rows that count, fixed before the first pull
        self._pulled = 0
        self._sampled = 0
        self.check_chain()

    def check_chain(self) -> None:
        check_for_training(self)

    def begin_pass(self, restart: bool) -> None:
        self._count_existing()  # before a loader's workers start to add rows
        super().begin_pass(restart)

    def note_workers_start(self) -> None:
        self._count_existing()

    def _count_existing(self) -> None:
        if self._existing is None:
            self._existing = len(self.buffer) if self.count_existing else 0

    def push(self, item: object) -> tuple[()]:
        self._pulled += count_rows(item, self)
        return ()

    def poll(self) -> list[StepBatch]:
        # One at a time, so that each is drawn with the priorities that the last one led to.
        sampled_rows, pulled_rows = _ratio(self.samples_per_insert)
        rows_to_wait_for = max(0, self.warmup - (self._existing or 0))
        earned = (self._pulled - rows_to_wait_for) * sampled_rows
        if (self._sampled + self.batch_size) * pulled_rows > earned:
            return []
        try:
            batch = sample_of(self.buffer, self.batch_size, self.fields)
        except NothingToSample as error:
            if not self.buffer.total_added:
                raise ValueError("the source of Replay does not fill its buffer: end it in .sink(buffer)") from error
            if earned - self._sampled * pulled_rows > self.buffer.capacity * sampled_rows:
                raise  # a whole buffer of rows has come since
            return []  # no run is long enough yet
        self._sampled += self.batch_size
        return [batch]

    def item_kind(self) -> ItemKind:
        return ItemKind.MANY

    def state_dict(self) -> State:
        return {"pulled": self._pulled, "sampled": self._sampled, "existing": self._existing}

    def load_state_dict(self, state: State) -> None:
        self._pulled, self._sampled = state["pulled"], state["sampled"]
        self._existing = state.get("existing", 0 if self._pulled else None)


@functools.lru_cache(maxsize=16)
def _ratio(samples_per_insert: float) -> tuple[int, int]:
    """As a fraction, so that 0.1 of 10 rows is a whole one."""
    return Fraction(samples_per_insert).limit_denominator(10**6).as_integer_ratio()
