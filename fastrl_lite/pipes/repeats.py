"""Warning a sink's user when workers start again from the same state, and so give it the same rows again."""

import contextlib
import multiprocessing
import os
import warnings
from pathlib import Path

from torch.utils.data import DataLoader

from fastrl_lite._process import scratch_directory
from fastrl_lite.datapipes.graph import walk, walk_through_loaders
from fastrl_lite.runtime.node_pipe import Source


class RepeatWatch:
    """Counts the times that workers have run copies of a pipeline.

    A plain DataLoader tells the parent's pipes nothing of its workers. So each worker leaves a file named by its
    process id. If that process is gone when a DataLoader next starts a pass, its rows are about to come again.
    """

    def __init__(self) -> None:
        self._starts = 0
        self._home = os.getpid()
        self._worker_ids: Path | None = None

    def note_workers_start(self, pipeline: object) -> None:
        self._starts += 1
        if self._starts > 1 and _copies_repeat(pipeline):
            _warn()

    def note_pass(self, sink: object) -> None:
        if self._worker_ids is not None and os.getpid() != self._home:
            with contextlib.suppress(OSError):  # the parent may be gone, or on another machine
                (self._worker_ids / str(os.getpid())).touch()
        for loader in walk_through_loaders(sink, enter=lambda loader: False):
            if isinstance(loader, DataLoader) and loader.num_workers and not loader.persistent_workers:
                self.note_workers_start(loader.dataset)

    def note_plain_loader(self, sink: object) -> None:
        if os.getpid() != self._home or not _copies_repeat(sink):
            return
        if self._worker_ids is None or not self._worker_ids.exists():
            self._worker_ids, _ = scratch_directory(self)
        living = {str(child.pid) for child in multiprocessing.active_children()}
        ended = [worker for worker in self._worker_ids.iterdir() if worker.name not in living]
        for worker in ended:
            worker.unlink()
        if ended:
            _warn()


def _copies_repeat(pipeline: object) -> bool:
    return any(isinstance(pipe, Source) and pipe.copies_repeat() for pipe in walk(pipeline))


def _warn() -> None:
    warnings.warn(
        "workers are starting again from the same seeded state, as a plain DataLoader's do at each pass, so "
        "this sink gets duplicate rows. Keep one fastrl_lite.data_loader, which goes on where it stopped.",
        stacklevel=2,
    )
