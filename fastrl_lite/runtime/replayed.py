"""The adapter for a source that gives the same items each time: a list, with any of torch's or a user's pipes after it.

Its place is the number of items taken. It keeps the live iterator; without one, it starts the pass again as it was
started before, with the same seeds and state dicts, and skips that many.
"""

import contextlib
import copy
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence

from torch.utils.data import DataLoader, RandomSampler

from fastrl_lite import _interrupts
from fastrl_lite._interrupts import deferred
from fastrl_lite.data import SimpleStep
from fastrl_lite.data.convert import is_single
from fastrl_lite.data.schema import Leaf
from fastrl_lite.datapipes import iter as pipes
from fastrl_lite.datapipes.display import pipe_name
from fastrl_lite.datapipes.graph import DataPipe, Links, walk, walk_through_loaders
from fastrl_lite.datapipes.workarounds import TorchShuffler, iterator_number, take_shuffle_seed
from fastrl_lite.runtime import plain
from fastrl_lite.runtime.adapter import Adapter, Stateful, describe_foreign, refuse_held_rows
from fastrl_lite.runtime.node import END, Description, ItemKind, Node, State
from fastrl_lite.runtime.sharding import Shard

_KEEP_KIND = (pipes.Mapper, pipes.Filter, pipes.Shuffler, pipes.ShardingFilter, pipes.Header, pipes.Cycler)


class Replayed(Adapter[Iterable[object]]):
    def __init__(self, pipe: Iterable[object]) -> None:
        super().__init__(pipe)
        self.taken = 0
        self._has_ended = False
        self._pass_start: State | None = None  # the seeds and state dicts that this pass started from
        self._iterator: Iterator[object] | None = None
        self._iterator_number: int | None = None
        self._cached: list[object] | None = None  # read by position, since a short cycle would start many iterators
        self._survey()

    def _survey(self) -> None:
        self._links, self._process = Links(self.pipe), os.getpid()
        self._parts = list(walk(self.pipe))
        self._stateful = [part for part in self._parts if isinstance(part, Stateful)]
        self._shufflers = [part for part in self._parts if isinstance(part, TorchShuffler)]

    def stateful_parts(self) -> list[Stateful]:
        return self._stateful

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_iterator": None, "_cached": None}

    def prepare_pass(self) -> None:
        self._cached = None
        if self._links.have_changed():
            self._iterator = self._pass_start = None
            self._survey()
        if self._process != os.getpid() or self._iterator_number != iterator_number(self.pipe):
            self._iterator, self._process = None, os.getpid()
        super().prepare_pass()

    def begin_pass(self, restart: bool) -> None:
        if restart:
            self.taken, self._has_ended = 0, False
            self._iterator = self._pass_start = None
            if self._cached is None and type(self.pipe) is pipes.InMemoryCacheHolder:
                self._cached = None if self._stateful or self._shufflers else self.pipe.cached_items()

    def next_item(self) -> object:
        if self._has_ended:
            return END
        if deferred.pressed_at is not None:  # spares a call for each item
            _interrupts.check_overdue()
        if self._cached is not None:
            position = self.taken
            if position >= len(self._cached):
                self._has_ended = True
                return END
            self.taken = position + 1
            return self._cached[position]
        iterator, self._iterator = self._iterator, None  # a generator that raised would only seem to have ended
        if iterator is None:
            iterator = self._seek()
            item = next(iterator, END)
            self._iterator_number = iterator_number(self.pipe)  # which torch counts at the first item
        else:
            item = next(iterator, END)
        if item is END:
            self._has_ended = True
        else:
            self._iterator = iterator
            self.taken += 1
        return item

    def _seek(self, states: list[State] | None = None) -> Iterator[object]:
        """An iterator that is past the items taken. `states` are the pipes' state dicts at that place."""
        if not self.taken:
            return self._start()
        if self._stateful and states is None:
            states = copy.deepcopy([part.state_dict() for part in self._stateful])
        iterator = self._start()
        is_generator = iterator is self.pipe and not isinstance(self.pipe, DataPipe)  # which goes on by itself
        if is_generator:
            return iterator
        skipped = sum(1 for _ in itertools.islice(iterator, self.taken))
        if not states:
            return iterator
        # A pipe that skips ahead by its own state dict ends too soon, having loaded one from the end of a pass.
        finds_own_place = skipped < self.taken
        if finds_own_place:
            iterator = self._start()
        for part, state in zip(self._stateful, states, strict=True):
            # Skipping has brought most pipes there already, and their generators may hold on to their attributes.
            if finds_own_place or plain.dumps(part.state_dict()) != plain.dumps(state):
                part.load_state_dict(state)
        return iterator

    def _start(self) -> Iterator[object]:
        """Start this pass, in the same way each time."""
        if self._stateful or self._shufflers:
            if self._pass_start is None:
                seeds = [take_shuffle_seed(shuffler) for shuffler in self._shufflers]
                self._pass_start = {"seeds": seeds, "states": list(map(_state_before_running, self._stateful))}
            else:
                for part, state in zip(self._stateful, self._pass_start["states"], strict=True):
                    if state is not None:
                        part.load_state_dict(copy.deepcopy(state))
            for shuffler, seed in zip(self._shufflers, self._pass_start["seeds"], strict=True):
                shuffler.set_seed(seed)
        return iter(self.pipe)

    def _first_item(self) -> object:
        """Of the list at the start, if there is one."""
        first = self._parts[-1]
        items = first.iterable if isinstance(first, pipes.IterableWrapper) else first
        return items[0] if isinstance(items, Sequence) and items else None

    def item_kind(self) -> ItemKind:
        if any(type(part) not in _KEEP_KIND for part in self._parts[:-1]):
            return ItemKind.UNKNOWN
        return (
            ItemKind.ROW
            if type(self._first_item()) is SimpleStep and is_single(self._first_item())
            else ItemKind.UNKNOWN
        )

    def row_leaves(self) -> Sequence[Leaf]:
        step = self._first_item()
        return step.to_record()[0].leaves if type(step) is SimpleStep and is_single(step) and len(step) else ()

    def describe(self) -> list[Description]:
        if not isinstance(self.pipe, DataPipe | DataLoader):
            return [{"pipe": "iterable", "settings": {}}]
        return [describe_foreign(part) for part in walk(self.pipe)]

    def save_state(self) -> State:
        return self.save_progress(0) | {"states": [part.state_dict() for part in self._stateful]}

    def load_state(self, state: State) -> None:
        self.taken, self._has_ended, self._pass_start = state["taken"], state["has_ended"], state["pass_start"]
        self._iterator = self._cached = None
        if self.taken and not self._has_ended:  # now, since skipping may draw from the global random generators
            self._iterator = self._seek(state["states"])
            self._iterator_number = iterator_number(self.pipe)
        else:
            for part, saved in zip(self._stateful, state["states"], strict=True):
                part.load_state_dict(saved)

    def resume_warnings(self) -> list[str]:
        if not self.taken or self._has_ended:
            return []
        if isinstance(self.pipe, Iterator) and not isinstance(self.pipe, DataPipe):
            return [f"a {pipe_name(self.pipe)} has no place to go back to, so that source does not resume"]
        parts = list(walk_through_loaders(self.pipe))
        if any(isinstance(part, DataLoader) and isinstance(part.sampler, RandomSampler) for part in parts):
            return ["a plain DataLoader with shuffle=True does not resume: it shuffles again"]
        if any(isinstance(part, Node) for part in parts):
            return ["a plain DataLoader's workers have no state dict, so they repeat their pass: use data_loader"]
        return []

    def find_shard(self) -> Shard:
        filters = [part for part in self._parts if isinstance(part, pipes.ShardingFilter)]
        return max((Shard(part.num_of_instances, part.instance_id) for part in filters), default=Shard())

    def check_workers(self, workers: int) -> None:
        if workers == 1 or not any(map(_is_sharding_filter, self._parts)):
            return
        for part in self._parts:
            refuse_held_rows(part)
        # A worker's place follows from the parent's only if each item that was dealt out has come through.
        later = [part for part in walk(self.pipe, _is_sharding_filter) if not _is_sharding_filter(part)]
        if self.taken and not self._has_ended and any(type(part) is not pipes.Mapper for part in later):
            raise ValueError(
                f"this {pipe_name(self.pipe)} is in the middle of a pass, which cannot be divided among workers. "
                "Start the workers on a pipeline that has not run, or finish the pass."
            )

    def restrict_to(self, shard: Shard) -> None:
        self.check_workers(shard.workers)
        self.taken, self._iterator = len(range(shard.worker, self.taken, shard.workers)), None

    def save_progress(self, owed_rows: int) -> State:
        return {"taken": self.taken, "has_ended": self._has_ended, "pass_start": self._pass_start}

    def take_over(self, restart_count: int, progress: State | None) -> None:
        if progress is not None:
            self.taken, self._has_ended = progress["taken"], progress["has_ended"]
            self._pass_start, self._iterator = progress["pass_start"], None


def _is_sharding_filter(pipe: object) -> bool:
    return isinstance(pipe, pipes.ShardingFilter)


def _state_before_running(pipe: Stateful) -> State | None:
    with contextlib.suppress(AttributeError):  # a pipe may make its attributes only in `__iter__`
        return copy.deepcopy(pipe.state_dict())
    return None
