"""The adapter for a user's pipe, or a plain DataLoader, that has a stepper or the like behind it.

Such a source cannot be replayed, so the pipe runs as it was written while its sources are redirected through their
nodes. They then know their own places, and the pipe's generator can be started afresh at any time: all that is lost is
what it kept in local variables.
"""

import os
from collections.abc import Iterable, Iterator

from torch.utils.data import DataLoader

from fastrl_lite import _interrupts
from fastrl_lite.datapipes.display import pipe_name
from fastrl_lite.datapipes.graph import loaders, sources, walk, walk_through_loaders
from fastrl_lite.datapipes.iter import IterDataPipe
from fastrl_lite.datapipes.pipe import Pipe, has_our_iter
from fastrl_lite.datapipes.workarounds import OUR_HOOK, TORCH_HOOK, ForkOutput, Redirect, iterator_number
from fastrl_lite.runtime.adapter import Adapter, Stateful, refuse_held_rows
from fastrl_lite.runtime.node import END, Description, ItemKind, Node, State, list_limits
from fastrl_lite.runtime.sharding import Shard


def feeders_of(pipe: object) -> list[object]:
    """The pipes and loaders that a pipe which is not ours iterates in this process."""
    if isinstance(pipe, DataLoader):
        return [pipe.dataset] if _reads_pipe_here(pipe) else []
    if isinstance(pipe, ForkOutput):
        pipe = pipe.main_datapipe
    feeders: list[object] = [source for source in sources(pipe) if isinstance(source, IterDataPipe)]
    return feeders + [loader.dataset if _reads_pipe_here(loader) else loader for loader in loaders(pipe)]


def _reads_pipe_here(loader: DataLoader) -> bool:
    return not loader.num_workers and isinstance(loader.dataset, IterDataPipe) and not isinstance(loader, Stateful)


class _Tap:
    """One source, as one generator of the pipe sees it."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.taken = 0
        self.has_ended = False
        self._is_open = False

    def iterate(self) -> Iterator[object]:
        if self._is_open:  # the first iteration carries the pass on, and each later one is a new pass
            self.node.begin_pass(restart=True)
        self._is_open = True
        while (item := self.node.next_item()) is not END:
            self.taken += 1
            yield item
        self.has_ended = True


class _Run:
    """One generator of the pipe."""

    def __init__(self, pipe: Iterable[object], feeders: list[object], nodes: list[Node]) -> None:
        self.taps = [_Tap(node) for node in nodes]
        self.given = 0
        self.process = os.getpid()
        self.iterator_number = iterator_number(pipe)
        self._pipe = pipe
        self._iterator: Iterator[object] | None = None
        self._redirects = []
        for feeder, tap in zip(feeders, self.taps, strict=True):
            if feeder is pipe or has_our_iter(feeder) or (isinstance(feeder, Node) and not isinstance(feeder, Pipe)):
                self._redirects.append(Redirect(feeder, tap.iterate, OUR_HOOK))
            elif isinstance(feeder, IterDataPipe):
                self._redirects.append(Redirect(feeder, tap.iterate, TORCH_HOOK))

    def next_item(self) -> object:
        try:
            for redirect in self._redirects:
                redirect.start()
            if self._iterator is not None:
                return next(self._iterator, END)
            self._iterator = iter(self._pipe)
            item = next(self._iterator, END)
            self.iterator_number = iterator_number(self._pipe)  # which torch counts at the first item
            return item
        finally:
            for redirect in self._redirects:
                redirect.stop()

    def is_one_for_one(self) -> bool:
        """Whether it has given an item for each that it took, or for each round of its sources."""
        taken = [tap.taken for tap in self.taps if tap.taken]
        return sum(taken) == self.given or all(count == self.given for count in taken)


class Tapped(Adapter[Iterable[object]]):
    def __init__(self, pipe: Iterable[object]) -> None:
        super().__init__(pipe)
        self._run: _Run | None = None
        self._has_ended = False
        self._source_ended_it = False

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_run": None}

    def list_feeders(self) -> list[object]:
        return feeders_of(self.pipe)

    def prepare_pass(self) -> None:
        run = self._run
        if run is not None:
            was_edited = [id(tap.node) for tap in run.taps] != list(map(id, self.source_nodes))
            if was_edited or run.process != os.getpid() or run.iterator_number != iterator_number(self.pipe):
                self._run = None
        super().prepare_pass()

    def begin_pass(self, restart: bool) -> None:
        if restart:
            self._run, self._has_ended = None, False
        elif self._source_ended_it and list_limits(self):
            self._has_ended = False
        super().begin_pass(restart)

    def next_item(self) -> object:
        if self._has_ended:
            return END
        _interrupts.check_overdue()
        run = self._run or _Run(self.pipe, self.list_feeders(), self.source_nodes)
        self._run = None  # a generator that raised would only seem to have ended
        item = run.next_item()
        if item is END:
            self._has_ended = True
            self._source_ended_it = any(tap.has_ended for tap in run.taps)
        else:
            self._run = run
            run.given += 1
        return item

    def goes_on(self) -> bool:
        return super().goes_on() or self._has_state_in_workers()

    def item_kind(self) -> ItemKind:
        if len(self.source_nodes) == 1 and self._run is not None and self._run.is_one_for_one():
            return self.source_nodes[0].item_kind()
        return ItemKind.MANY

    def save_state(self) -> State:
        return self.save_progress(0) | {"states": [part.state_dict() for part in self.stateful_parts()]}

    def load_state(self, state: State) -> None:
        for part, saved in zip(self.stateful_parts(), state["states"], strict=True):
            part.load_state_dict(saved)
        self._run = None
        self._has_ended, self._source_ended_it = state["has_ended"], state["source_ended_it"]

    def resume_warnings(self) -> list[str]:
        name = pipe_name(self.pipe)
        if self._has_state_in_workers():
            return ["a plain DataLoader's workers have no state dict, so they start again: use data_loader"]
        if self._run is None or isinstance(self.pipe, Stateful | DataLoader):
            return []
        if isinstance(self.pipe, ForkOutput):
            return ["a fork or demux does not resume unless all of its outputs are in the pipeline"]
        if self._run.is_one_for_one():
            return []
        return [f"{name} may have held items in its generator, which do not resume: make it a Stage"]

    def check_workers(self, workers: int) -> None:
        if workers > 1:
            refuse_held_rows(self.pipe)

    def restrict_to(self, shard: Shard) -> None:
        self.check_workers(shard.workers)

    def save_progress(self, owed_rows: int) -> State:
        return {"has_ended": self._has_ended and not owed_rows, "source_ended_it": self._source_ended_it}

    def take_over(self, restart_count: int, progress: State | None) -> None:
        if progress is not None:
            self._has_ended, self._source_ended_it = progress["has_ended"], progress["source_ended_it"]

    def stateful_parts(self) -> list[Stateful]:
        """The pipe itself, and indexed pipes behind it, which have no nodes of their own."""
        indexed = [source for source in sources(self.pipe) if not isinstance(source, IterDataPipe)]
        parts = [self.pipe, *(part for source in indexed for part in walk(source))]
        return [part for part in parts if isinstance(part, Stateful)]

    def _has_state_in_workers(self) -> bool:
        return keeps_nodes_in_workers(self.pipe) and not isinstance(self.pipe, Stateful)


class Subclassed(Tapped):
    """For a subclass of one of our pipes with its own `__iter__`. Its source is what `super().__iter__()` gives."""

    def list_feeders(self) -> list[object]:
        return [self.pipe]

    def describe(self) -> list[Description]:
        return []


def keeps_nodes_in_workers(pipe: object) -> bool:
    """Whether this is a plain DataLoader whose workers go on from pass to pass."""
    if not (isinstance(pipe, DataLoader) and pipe.num_workers and pipe.persistent_workers):
        return False
    return any(isinstance(part, Node) for part in walk_through_loaders(pipe.dataset))
