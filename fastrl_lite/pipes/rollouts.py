"""Batches for an on-policy learner, stepped only when it asks. `runtime/demand.py` says how."""

import math
import warnings
from collections.abc import Iterable

from fastrl_lite._arguments import check_int, check_optional_int
from fastrl_lite._seeding import find_rank
from fastrl_lite.data import StepBatch
from fastrl_lite.pipes.batcher import AccumulatingStage
from fastrl_lite.pipes.grouper import RowGrouper
from fastrl_lite.pipes.nstep import NSkipper, NStepper
from fastrl_lite.pipes.prefetch import Prefetcher
from fastrl_lite.pipes.returns import ReturnsToGo
from fastrl_lite.pipes.upstream import check_for_training, is_fed_by_steppers, upstream
from fastrl_lite.runtime.demand import Demand, OnDemand
from fastrl_lite.runtime.graph import RunsPipeline, pipe_name
from fastrl_lite.runtime.pipe import Length, Setting
from fastrl_lite.runtime.sharding import Shard, count_batches


class Rollouts(AccumulatingStage):
    """Give `StepBatch`es for an on-policy learner, each stepped only after it was asked for.

    Over Ray or a store, a rollout has exactly `size` rows, which may be older. A source that ends gives a last, shorter
    one. In a turn-based game, a rollout may have one row of each waiting agent whose move was chosen earlier.

    Args:
        source: A stepper or a loader of one, perhaps followed by pipes that hold no rows back.
        size: The least rows in a rollout. Envs step together, so it has fewer than `size` plus their number.
        count: The rollouts in a pass. By default, as many as the source has rows for.
        exact: Give exactly `size` rows. Envs in a list are stepped no further than that. Of a vector env or a game,
            the surplus of the last call passes through the pipes before this one, and is left out here. It is the
            default with several `torch.distributed` ranks, which must take equal numbers of gradient steps.
    """

    _demand: Demand | None = None  # if the source heeds one

    def __init__(
        self, source: Iterable[object], size: int, count: int | None = None, *, exact: bool | None = None
    ) -> None:
        super().__init__(source)
        self.size = check_int("size", size)
        self.count = check_optional_int("count", count, 0)
        self.exact = None if exact is None else bool(exact)
        self.check_chain()

    @property
    def _is_exact(self) -> bool:
        return find_rank().world_size > 1 if self.exact is None else self.exact

    def check_chain(self) -> None:
        super().check_chain()
        check_for_training(self)
        if not self._should_be_fresh():
            self._demand = None
            return
        for pipe in upstream(self):
            reason = _why_it_holds_rows(pipe)
            if reason:
                raise ValueError(
                    f"{pipe_name(pipe)} holds rows back {reason}, so each rollout would have some that are older. "
                    "Put it after the rollouts, or use batch_steps if old rows will do."
                )
        self._demand = Demand(self)
        if not self._demand.is_heeded:
            raise ValueError(
                "these rollouts would have rows that were stepped before they were asked for. Fresh ones need a single "
                "stepper, as in steps.rollouts(size) or data_loader(steps, num_workers).rollouts(size), and no plain "
                "DataLoader with workers. Use batch_steps if old rows will do."
            )

    def _should_be_fresh(self) -> bool:
        is_on_ray = any(isinstance(part, RunsPipeline) and not isinstance(part, OnDemand) for part in upstream(self))
        return is_fed_by_steppers(self) and not is_on_ray

    def begin_pass(self, restart: bool) -> None:
        if self._demand is not None:
            self._demand.source.ask_for_rows(0)  # or a loader's workers would start at once
        super().begin_pass(restart)
        reason = self._why_not_fresh()
        if reason:
            warnings.warn(reason, stacklevel=2)

    def _why_not_fresh(self) -> str | None:
        if self._demand is None:
            return None
        if self._waiting.rows or self._demand.has_items_waiting():
            beyond = "are left out" if self._is_exact else "make it longer, so that no step is lost"
            return (
                "the first rollout has rows from before it was asked for. An interruption, a limit or an earlier loop "
                f"over the source left them. Any beyond its size {beyond}."
            )
        return None

    def check_workers(self, workers: int) -> None:
        if is_fed_by_steppers(self):
            raise ValueError(
                "each worker would step its own rollouts ahead of time, with older weights. "
                "Write data_loader(steps, num_workers).rollouts(size), or use batch_steps if old rows will do."
            )

    def measure_pass(self, shard: Shard) -> Length:
        rows = self.source_length(shard).rows
        if self._demand is not None and rows != math.inf:  # their sizes vary
            return Length()
        batches = count_batches(rows, self.size, drop_last=False)
        return Length(batches if batches is None or self.count is None else min(batches, len(shard.envs(self.count))))

    def items_per_pass(self) -> int | None:
        return None if self.count is None else len(self.find_shard().envs(self.count))

    def poll(self) -> list[StepBatch]:
        demand, missing = self._demand, self.size - self._waiting.rows
        if demand is None:
            return self._waiting.take_batches(self.size)
        if missing > 0 or demand.has_items_waiting():
            demand.source.ask_for_rows(missing, self._is_exact)
            return []
        demand.refuse_held_rows()
        rows = self._waiting.take_all()
        return [rows[: self.size] if missing and self._is_exact else rows]

    def push(self, item: object) -> tuple[()]:
        self._waiting.add(item)
        return ()

    def describe_settings(self) -> dict[str, Setting]:
        return {"size": self.size, "count": self.count, "exact": self.exact}


def _why_it_holds_rows(pipe: object) -> str | None:
    if isinstance(pipe, NStepper | NSkipper) and pipe.joins_rows():
        return "to be merged with later steps" + (" (unless accumulate=False)" if isinstance(pipe, NSkipper) else "")
    if isinstance(pipe, Prefetcher):
        return "in the queue of prefetch"
    if isinstance(pipe, RowGrouper) and pipe.size > 1:
        return "until their group is full"
    return "until their episode ends" if isinstance(pipe, ReturnsToGo) else None
