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
from fastrl_lite.datapipes.graph import DataPipe, loaders, sources, walk, walk_through_loaders
from fastrl_lite.datapipes.iter import InMemoryCacheHolder, IterDataPipe
from fastrl_lite.datapipes.pipe import Pipe, has_our_iter
from fastrl_lite.datapipes.workarounds import (
    OUR_HOOK,
    TORCH_ATTRIBUTES,
    TORCH_HOOK,
    ForkOutput,
    Redirect,
    iterator_number,
)
from fastrl_lite.runtime import plain
from fastrl_lite.runtime.adapter import Adapter, Stateful, refuse_held_rows
from fastrl_lite.runtime.node import END, Description, Limit, Node, Setting, State, has_limits
from fastrl_lite.runtime.sharding import Shard


def feeders_of(pipe: object) -> list[object]:
    """The pipes and loaders that a pipe which is not ours iterates in this process."""
    if isinstance(pipe, DataLoader):
        return [pipe.dataset] if _reads_pipe_here(pipe) else []
    if isinstance(pipe, ForkOutput):
        pipe = pipe.main_datapipe
    if not isinstance(pipe, DataPipe):  # such as an IterableDataset of the user's
        return [part for part in getattr(pipe, "__dict__", {}).values() if isinstance(part, Node | IterDataPipe)]
    feeders: list[object] = [source for source in sources(pipe) if isinstance(source, IterDataPipe)]
    return feeders + [loader.dataset if _reads_pipe_here(loader) else loader for loader in loaders(pipe)]


def _reads_pipe_here(loader: DataLoader) -> bool:
    return not loader.num_workers and isinstance(loader.dataset, IterDataPipe) and not isinstance(loader, Stateful)


class _Tap:
    """One source, as one generator of the pipe sees it."""

    def __init__(self, node: Node, given: Limit, is_table: bool) -> None:
        self.node = node
        self.taken = 0
        self.has_ended = False
        # A table is read whole between two items, as by `list(source)`. A new generator needs all of it again.
        self.is_table = is_table
        self._given = given
        self._carries_on = not is_table  # the first iteration does; each later one is a new pass

    def iterate(self) -> Iterator[object]:
        if not self._carries_on:
            self.node.begin_pass(restart=True)
        self._carries_on = False
        given_before = self._given.total
        count = 0
        while (item := self.node.next_item()) is not END:
            count += 1
            self.taken += 1
            yield item
        self.has_ended = True
        self.is_table |= count > 0 and self._given.total == given_before and not self.node.goes_on()


class _Generator:
    """One iteration of the pipe."""

    def __init__(self, pipe: Iterable[object], feeders: list[object], nodes: list[Node], tables: list[int]) -> None:
        self.given = Limit()
        self.taps = [_Tap(node, self.given, position in tables) for position, node in enumerate(nodes)]
        self.process = os.getpid()
        self.iterator_number = iterator_number(pipe)
        self.attributes_at_start = _plain_attributes(pipe)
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
        taken = [tap.taken for tap in self.taps if tap.taken and not tap.is_table]
        return sum(taken) == self.given.total or set(taken) == {self.given.total}


def _plain_attributes(pipe: object) -> dict[str, Setting]:
    return plain.settings_among({name: value for name, value in vars(pipe).items() if name not in TORCH_ATTRIBUTES})


class Tapped(Adapter[Iterable[object]]):
    def __init__(self, pipe: Iterable[object]) -> None:
        super().__init__(pipe)
        self._generator: _Generator | None = None
        self._tables: list[int] = []  # the positions of such sources
        self._has_ended = False
        self._source_ended_it = False

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_generator": None}

    def list_feeders(self) -> list[object]:
        return feeders_of(self.pipe)

    def prepare_pass(self) -> None:
        generator = self._generator
        if generator is not None:
            was_edited = [id(tap.node) for tap in generator.taps] != list(map(id, self.source_nodes))
            if (
                was_edited
                or generator.process != os.getpid()
                or generator.iterator_number != iterator_number(self.pipe)
            ):
                self._generator = None
        super().prepare_pass()

    def begin_pass(self, restart: bool) -> None:
        if restart:
            self._generator, self._has_ended = None, False
        elif self._source_ended_it and has_limits(self):
            self._has_ended = False
        super().begin_pass(restart)

    def next_item(self) -> object:
        if self._has_ended:
            return END
        _interrupts.check_overdue()
        generator = self._generator or _Generator(self.pipe, self.list_feeders(), self.source_nodes, self._tables)
        self._generator = None  # one that raised would only seem to have ended
        try:
            with _interrupts.never_forced():  # an exception would take the generator's variables with it
                item = generator.next_item()
        finally:
            self._tables = [position for position, tap in enumerate(generator.taps) if tap.is_table]
        if item is END:
            self._has_ended = True
            self._source_ended_it = any(tap.has_ended and not tap.is_table for tap in generator.taps)
        else:
            self._generator = generator
            generator.given.total += 1
        return item

    def goes_on(self) -> bool:
        return super().goes_on() or self._has_state_in_workers()

    def save_state(self) -> State:
        return self.save_progress(0) | {"states": [part.state_dict() for part in self.stateful_parts()]}

    def load_state(self, state: State) -> None:
        for part, saved in zip(self.stateful_parts(), state["states"], strict=True):
            part.load_state_dict(saved)
        self._generator = None
        self._has_ended, self._source_ended_it = state["has_ended"], state["source_ended_it"]
        self._tables = state["tables"]

    def resume_warnings(self) -> list[str]:
        name = pipe_name(self.pipe)
        if self._has_state_in_workers():
            return ["a plain DataLoader's workers have no state dict, so they start again: use data_loader"]
        if isinstance(self.pipe, InMemoryCacheHolder):
            return ["an InMemoryCacheHolder after a stepper does not resume: it fills again with other items"]
        generator = self._generator
        if generator is None or isinstance(self.pipe, Stateful | DataLoader):
            return []
        if isinstance(self.pipe, ForkOutput):
            return ["a fork or demux does not resume unless all of its outputs are in the pipeline"]
        if not generator.is_one_for_one():
            return [f"{name} may have held items in its generator, which do not resume: make it a Stage"]
        before, now = generator.attributes_at_start, _plain_attributes(self.pipe)
        changed = (
            [] if isinstance(self.pipe, Node) else [key for key in before if repr(before[key]) != repr(now.get(key))]
        )
        return [f"{name}.{key} changes as it runs, and does not resume: give the pipe a state_dict" for key in changed]

    def check_workers(self, workers: int) -> None:
        if workers > 1:
            refuse_held_rows(self.pipe)

    def restrict_to(self, shard: Shard) -> None:
        self.check_workers(shard.workers)

    def save_progress(self, owed_rows: int) -> State:
        return {
            "has_ended": self._has_ended and not owed_rows,
            "source_ended_it": self._source_ended_it,
            "tables": self._tables,
        }

    def take_over(self, restart_count: int, progress: State | None) -> None:
        if progress is not None:
            self._has_ended, self._source_ended_it = progress["has_ended"], progress["source_ended_it"]
            self._tables = progress["tables"]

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
