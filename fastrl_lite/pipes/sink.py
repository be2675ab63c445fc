"""Writing a stream to a buffer or a store."""

import dataclasses
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from fastrl_lite import _interrupts
from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.datapipes.graph import walk
from fastrl_lite.datapipes.pipe import method
from fastrl_lite.episodes.window_batch import WindowBatch
from fastrl_lite.pipes.gammas import note_gamma, noted_gamma, warn_of_two_gammas
from fastrl_lite.pipes.items import count_rows, is_one_row
from fastrl_lite.pipes.lane import Lane
from fastrl_lite.pipes.nstep import merging_gammas
from fastrl_lite.pipes.reader import StoreReader
from fastrl_lite.pipes.repeats import RepeatWatch
from fastrl_lite.pipes.upstream import upstream
from fastrl_lite.places import NotedBuffer, Reach, RowBuffer, RowSink, reach_of
from fastrl_lite.runtime import Stage
from fastrl_lite.runtime.node import ItemKind, State
from fastrl_lite.runtime.node_pipe import Source

_ROWS_BETWEEN_TRIES = 64  # to find a lane, which most chains never have


@dataclasses.dataclass(slots=True)
class _Pass:
    """What each write needs, in one attribute: those of one of torch's pipes are slow to look up."""

    target: Any
    is_buffer: bool
    has_noted_gamma: bool = False


@method("sink")
class StorageSink(Stage):
    """Writes each item to a buffer or a store, then passes it on. An item whose write failed opens the next pass."""

    retries_failed_item = True

    def __init__(self, pipe: Iterable[object], target: RowBuffer | RowSink) -> None:
        super().__init__(pipe)
        self.target = target
        self._pass = _Pass(target, _is_buffer(target))
        self._has_warned_of_gammas = False
        self._home = os.getpid()
        self._repeats = RepeatWatch()

    def run(self, progress: bool = False) -> int:
        """Drain one pass, and return the number of rows written."""
        if not progress:
            return self._drain(None)
        from tqdm.auto import tqdm  # late, since it warns in a notebook that has no widgets

        total = next((pipe.rows_per_pass() for pipe in walk(self) if isinstance(pipe, Source)), None)
        with tqdm(total=total, unit="row", unit_scale=True) as bar:
            return self._drain(bar.update)

    def _drain(self, report: Callable[[int], object] | None) -> int:
        written = try_lane_at = 0
        with _interrupts.deferred:
            for item in self:
                count = 1 if type(item) is SimpleStep and not item.is_collated else count_rows(item, self)
                written += count
                if report is not None:
                    report(count)
                _interrupts.check()
                if report is None and type(item) is SimpleStep and written >= try_lane_at:
                    written += self._write_by_lane()
                    try_lane_at = written + _ROWS_BETWEEN_TRIES
                    _interrupts.check()
        return written

    def _write_by_lane(self) -> int:
        """Each row is still written before the next step is taken."""
        lane = Lane.into(self, StorageSink) if self._pass.is_buffer and self._pass.has_noted_gamma else None
        if lane is None:
            return 0
        add, from_record = self._pass.target.add, SimpleStep.from_record
        return lane.run(lambda row: add(from_record(row[0], row[1])), sys.maxsize, passes_on=True)

    def push(self, item: Any) -> tuple[object]:
        this_pass = self._pass
        target = this_pass.target
        if not this_pass.has_noted_gamma:
            self._note_gamma()
        if (type(item) is SimpleStep and not item.is_collated) or is_one_row(item, self):
            if this_pass.is_buffer:
                target.add(item)
            else:
                target.write([item])
        elif this_pass.is_buffer:
            target.extend(_as_rows(item))
        else:
            target.write(_as_rows(item))
        return (item,)

    def _note_gamma(self) -> None:
        """Before the first rows: if it failed after them, they would be written again."""
        gammas = self._check_gammas()
        if gammas:
            note_gamma(self.target, gammas[0])
        self._pass.has_noted_gamma = True

    def _check_gammas(self) -> list[float]:
        """The gammas that its rows were merged with, in this chain or before they were stored."""
        if not isinstance(self.target, NotedBuffer):
            return []
        stored = [noted_gamma(pipe.store) for pipe in upstream(self) if isinstance(pipe, StoreReader)]
        gammas = merging_gammas(self) + [gamma for gamma in stored if gamma is not None]
        if not self._has_warned_of_gammas:
            self._has_warned_of_gammas = warn_of_two_gammas(self.target, gammas)
        return gammas

    def item_kind(self) -> ItemKind:
        return self.source_kind()

    def state_dict(self) -> State:
        return {}

    def list_places(self) -> list[object]:
        return [self.target]

    def check_chain(self) -> None:
        self._pass = _Pass(self.target, _is_buffer(self.target))
        if os.getpid() != self._home and multiprocessing.parent_process() is not None:
            self._check_reach()

    def check_workers(self, workers: int) -> None:
        self._check_reach()
        self._check_gammas()  # here, so that the user's process warns, and not each worker

    def _check_reach(self) -> None:
        if reach_of(self.target) is Reach.PROCESS:
            raise ValueError(
                f"this {type(self.target).__name__} lives in one process, so rows written to it in a worker would be "
                "lost. Give a ReplayBuffer shared=True or a directory, or sink after the loader."
            )

    def begin_pass(self, restart: bool) -> None:
        self._repeats.note_pass(self)
        super().begin_pass(restart)

    def note_workers_start(self) -> None:
        self._repeats.note_workers_start(self)

    def set_seed(self, seed: int) -> None:
        """Called by a DataLoader as it starts a pass. A sink has nothing to seed, but it warns if rows will repeat."""
        self._repeats.note_plain_loader(self)
        if os.getpid() == self._home:
            self._check_gammas()


def _is_buffer(target: object) -> bool:
    if not isinstance(target, RowBuffer | RowSink):
        raise TypeError(f"target must be a ReplayBuffer or a store, not a {type(target).__name__}")
    return isinstance(target, RowBuffer)


def _as_rows(item: object) -> object:
    if isinstance(item, WindowBatch):
        return item.flatten()
    if isinstance(item, SimpleStep):  # collated
        return StepBatch(item)
    if isinstance(item, list | tuple) and item and isinstance(item[0], StepBatch):
        return StepBatch.cat(item)
    return item
