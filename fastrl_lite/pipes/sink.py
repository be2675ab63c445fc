"""Writing a stream to a buffer or a store."""

import inspect
import multiprocessing
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from fastrl_lite._interrupts import uninterrupted
from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.data.old_rows import count_rows, is_single
from fastrl_lite.datapipes.graph import through_loaders, walk
from fastrl_lite.datapipes.pipe import method
from fastrl_lite.datapipes.sharding import Divided
from fastrl_lite.pipes.stage import Logic, Stage
from fastrl_lite.pipes.windows import WindowBatch
from fastrl_lite.places import Reach


@method("sink")
class StorageSink(Stage):
    """Writes each item to a buffer or a store, then passes it on. An item whose write failed opens the next pass."""

    def __init__(self, pipe: Iterable[Any], target: Any) -> None:
        if not hasattr(target, "write") and not (hasattr(target, "add") and hasattr(target, "extend")):
            raise TypeError(f"target must be a ReplayBuffer or a store, not a {type(target).__name__}")
        self.target = target
        self._home = os.getpid()
        self._worker_starts = 0
        super().__init__(pipe, Logic())

    def run(self, progress: bool = False) -> int:
        """Drain one pass, and return the number of rows written."""
        if not progress:
            return sum(map(count_rows, self))
        from tqdm.auto import tqdm  # late, since it warns in a notebook that has no widgets

        total = next((getattr(pipe, "n", None) for pipe in walk(self) if isinstance(pipe, Divided)), None)
        with tqdm(total=total, unit="row", unit_scale=True) as bar:
            for item in self:
                bar.update(count_rows(item))
            return bar.n

    def _items(self, fresh: bool) -> Iterator[Any]:
        if os.getpid() != self._home and multiprocessing.parent_process() is not None:
            self._check_shared()
        for loader in through_loaders(self, enter=lambda loader: False):
            if isinstance(loader, DataLoader) and loader.num_workers and not loader.persistent_workers:
                self._note_worker_start(loader.dataset)
        source, unwritten, written = self._open(fresh), self._state.ready, []

        def write_next() -> None:
            self._write(unwritten[0])
            written.append(unwritten.popleft())

        while unwritten:
            uninterrupted(write_next)  # or a write that had landed would seem to have failed, and be made again
            yield written.pop()
        for item in source:
            unwritten.append(item)
            uninterrupted(write_next)
            yield written.pop()

    def _write(self, item: Any) -> None:
        target = self.target
        if is_single(item):
            target.add(item) if hasattr(target, "add") else target.write([item])
        elif isinstance(item, WindowBatch):
            self._write(item.flatten())
        elif isinstance(item, list | tuple) and item and isinstance(item[0], StepBatch):
            self._write(StepBatch.cat(item))
        else:
            rows = StepBatch(item) if isinstance(item, SimpleStep) else item
            target.extend(rows) if hasattr(target, "extend") else target.write(rows)

    def _check_shared(self) -> None:
        """Raise if, in a worker, the target would be a private copy."""
        if getattr(self.target, "reach", None) is Reach.PROCESS:
            raise ValueError(
                f"this {type(self.target).__name__} lives in one process, so rows written to it in a worker would be "
                "lost. Give a ReplayBuffer shared=True or a directory, or sink after the loader."
            )

    def set_seed(self, seed: int) -> None:
        """Called by a DataLoader as it starts a pass, which is the parent's only chance to hear of one."""
        frame = inspect.currentframe()
        while frame is not None and not isinstance(frame.f_locals.get("loader"), DataLoader):
            frame = frame.f_back
        starting = frame is not None and frame.f_code.co_name == "__init__" and os.getpid() == self._home
        if starting and frame.f_locals["loader"].num_workers:  # type: ignore[union-attr]
            self._note_worker_start(self)

    def _note_worker_start(self, pipeline: Any) -> None:
        self._worker_starts += 1
        if self._worker_starts > 1 and any(isinstance(p, Divided) and p._repeats() for p in walk(pipeline)):
            warnings.warn(
                "workers are starting again from the same seeded state, as a plain DataLoader's do at each pass, so "
                "this sink gets duplicate rows. Keep one fastrl_lite.data_loader, which goes on where it stopped.",
                stacklevel=2,
            )
