"""Sampling at a fixed ratio to collecting."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

from fastrl_lite._arguments import check_float, check_int
from fastrl_lite.data import StepBatch
from fastrl_lite.data.old_rows import count_rows
from fastrl_lite.datapipes.pipe import method
from fastrl_lite.errors import NothingToSample
from fastrl_lite.pipes.stage import Logic, Stage


@method("replay")
class Replay(Stage):
    """Pulls from a `source` that fills `buffer`, and yields samples of `batch_size`.

    Past the first `warmup` rows, it yields `samples_per_insert` sampled rows for each row pulled.
    """

    def __init__(
        self, source: Iterable[Any], buffer: Any, batch_size: int, samples_per_insert: float, warmup: int = 0
    ) -> None:
        if not hasattr(buffer, "sample"):
            raise TypeError(f"buffer must be a ReplayBuffer, not a {type(buffer).__name__}")
        self.buffer = buffer
        self.batch_size = check_int("batch_size", batch_size)
        self.samples_per_insert = check_float("samples_per_insert", samples_per_insert, 1e-6)
        self.warmup = check_int("warmup", warmup, 0)
        super().__init__(source, _Tally())

    def _items(self, fresh: bool) -> Iterator[StepBatch]:
        source, tally = self._open(fresh), self._state.logic
        yield from self._due(tally)
        for item in source:
            tally.pulled += count_rows(item)
            yield from self._due(tally)

    def _due(self, tally: "_Tally") -> Iterator[StepBatch]:
        ratio = Fraction(self.samples_per_insert).limit_denominator(10**6)  # so that 0.1 of 10 rows is a whole one
        while tally.sampled + self.batch_size <= (tally.pulled - self.warmup) * ratio:
            try:
                batch = self.buffer.sample(self.batch_size)
            except NothingToSample as error:
                if not self.buffer.total_added:
                    raise ValueError(
                        "the source of Replay does not fill its buffer: end it in .sink(buffer)"
                    ) from error
                if tally.pulled - self.warmup - tally.sampled / ratio > self.buffer.capacity:
                    raise
                return  # no run is long enough yet
            tally.sampled += self.batch_size
            yield batch


class _Tally(Logic):
    def __init__(self) -> None:
        self.pulled = self.sampled = 0
