"""Writing a stream to a buffer or a store."""

import math
import multiprocessing
import os
from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import DataLoader

from fastrl_lite import _interrupts
from fastrl_lite._core.steps import is_one_step
from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.datapipes import iter as pipes
from fastrl_lite.episodes.windows import WindowBatch
from fastrl_lite.pipes.items import count_rows, is_one_row
from fastrl_lite.pipes.nstep import FirstLastMerger, NStepFlattener, NStepper
from fastrl_lite.pipes.prefetch import Prefetcher
from fastrl_lite.pipes.upstream import check_for_training
from fastrl_lite.places import Reach, RowBuffer, RowSink, reach_of
from fastrl_lite.runtime import Stage
from fastrl_lite.runtime.graph import RunsPipeline, depth_first, row_feeders
from fastrl_lite.runtime.pipe import ItemKind, Length, State
from fastrl_lite.runtime.sharding import Shard

_PASS_ITEMS_ON = (RunsPipeline, Prefetcher, pipes.Header, pipes.Filter, pipes.Concater, pipes.Multiplexer)
_NO_WINDOWS = (
    "a sink takes rows, not the windows of nstep, which would store each step several times. "
    "Merge each window with .firstlast(gamma), or put .flatten_nstep() before the sink if the repeats are meant"
)


class StorageSink(Stage):
    """Write each item to a buffer or a store, then pass it on. An item whose write failed opens the next pass.

    Args:
        pipe: Steps, batches, or dicts or lists of rows. Windows are refused: merge or flatten them first.
        target: A `ReplayBuffer`, a store, or anything with `add` and `extend` or with `write`.
    """

    retries_failed_item = True
    is_sink = True
    _follows_windows = False  # of an `nstep` that nothing has merged or flattened

    def __init__(self, pipe: Iterable[object], target: RowBuffer | RowSink) -> None:
        super().__init__(pipe)
        self.target = target
        self._is_buffer = _is_buffer(target)
        self._home = os.getpid()
        self.check_chain()

    def run(self, progress: bool = False) -> int:
        """Drain one pass, and return the number of rows written.

        Args:
            progress: Whether to show a progress bar.
        """
        if not progress:
            return self._drain(None)
        from tqdm.auto import tqdm  # late, since it warns in a notebook that has no widgets

        total = self.measure_pass(self.find_shard()).rows
        with tqdm(total=None if total == math.inf else total, unit="row", unit_scale=True) as bar:
            return self._drain(bar.update)

    def _drain(self, report: Callable[[int], object] | None) -> int:
        written = 0
        with _interrupts.deferred:
            for item in self:
                count = 1 if is_one_step(item) else count_rows(item, self)
                written += count
                if report is not None:
                    report(count)
                _interrupts.check()
        return written

    def push(self, item: Any) -> tuple[object]:
        target: Any = self.target
        if is_one_step(item) or is_one_row(item, self):
            if self._is_buffer:
                target.add(item)
            else:
                target.write([item])
        elif self._is_buffer:
            target.extend(self._as_rows(item))
        else:
            target.write(self._as_rows(item))
        return (item,)

    def _as_rows(self, item: object) -> object:
        if isinstance(item, SimpleStep):  # collated
            return StepBatch(item)
        if isinstance(item, WindowBatch):
            if self._follows_windows or (item.lengths > 1).any():
                raise ValueError(_NO_WINDOWS)
            return item.flatten()
        if not isinstance(item, list | tuple) or not item:
            return item
        if isinstance(item[0], StepBatch):
            return StepBatch.cat(item)
        # A DataLoader or a `map` may have made a window a list, which then looks like those of `batch`.
        may_be_window = self._follows_windows and self.source_kind() is not ItemKind.MANY
        is_window = type(item[0]) is SimpleStep and (may_be_window or (isinstance(item, tuple) and len(item) > 1))
        if is_window or _is_window(item[0]):
            raise ValueError(_NO_WINDOWS)
        return item

    def item_kind(self) -> ItemKind:
        return self.source_kind()

    def measure_pass(self, shard: Shard) -> Length:
        return self.source_length(shard)

    def state_dict(self) -> State:
        return {}

    def list_places(self) -> list[object]:
        return [self.target]

    def check_chain(self) -> None:
        self._is_buffer = _is_buffer(self.target)
        check_for_training(self)
        if _gives_windows(self.source_datapipe):
            raise ValueError(_NO_WINDOWS)
        ends = (FirstLastMerger, NStepFlattener)
        source: object = self.source_datapipe
        before = depth_first(source, lambda part: [] if isinstance(part, ends) else row_feeders(part))
        self._follows_windows = any(isinstance(part, NStepper) and part.n > 1 for part in before)
        if os.getpid() != self._home and multiprocessing.parent_process() is not None:
            self._check_reach()

    def check_workers(self, workers: int) -> None:
        self._check_reach()

    def _check_reach(self) -> None:
        if reach_of(self.target) is Reach.PROCESS:
            raise ValueError(
                f"this {type(self.target).__name__} lives in one process, so rows written to it in a worker would be "
                "lost. Give a ReplayBuffer shared=True or a directory, or sink after the loader."
            )


def _is_buffer(target: object) -> bool:
    if not isinstance(target, RowBuffer | RowSink):
        raise TypeError(f"target must be a ReplayBuffer or a store, not a {type(target).__name__}")
    return isinstance(target, RowBuffer)


def _gives_windows(part: object) -> bool:
    """Whether that is known before the first item."""
    if isinstance(part, _PASS_ITEMS_ON):
        return any(map(_gives_windows, row_feeders(part)))
    if isinstance(part, DataLoader):  # which wraps a pipe in one of its own
        return any(map(_gives_windows, row_feeders(part.dataset)))
    return isinstance(part, NStepper) and part.n > 1


def _is_window(item: object) -> bool:
    return isinstance(item, WindowBatch) or (isinstance(item, tuple) and bool(item) and type(item[0]) is SimpleStep)
