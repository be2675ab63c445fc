"""The one source for anyone else's iterator: a list, a generator, a plain DataLoader, or any number of others' pipes.

It runs as the iterator that it is. Where it iterates a pipe of ours, that pipe keeps its own place. A resume needs a
new iterator, and gets it to the old one's place in one of two ways:

- With only lists behind it, it is replayed: the pass starts again as it did before, and what was taken is skipped.
- Otherwise each of its pipes must have a `state_dict`, and our pipes behind them go on from their own states.
"""

import contextlib
import copy
import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence, Sized
from typing import Any, TypeGuard

from torch.utils.data import DataLoader, IterableDataset, RandomSampler

from fastrl_lite._arguments import signature_of
from fastrl_lite.data import SimpleStep
from fastrl_lite.data.convert import is_single
from fastrl_lite.data.schema import Leaf
from fastrl_lite.runtime import plain
from fastrl_lite.runtime.graph import DataPipe, Links, depth_first, feeders_of, pipe_name, walk_rows
from fastrl_lite.runtime.pipe import (
    END,
    Description,
    ItemKind,
    Length,
    Node,
    Producer,
    Source,
    has_limits,
    load_nodes,
    save_nodes,
    walk_nodes,
)
from fastrl_lite.runtime.plain import State, Stateful
from fastrl_lite.runtime.sharding import Shard, dividers, duplication_error
from fastrl_lite.runtime.torch_internals import draw_shuffle_seed, iterator_number, pending_shuffle_seed

# torch's own pipes that hold no item between two that they give. The last is what a DataLoader wraps a pipe in.
_HOLD_NOTHING = {"Mapper", "Collator", "Filter", "Batcher", "Zipper", "IterableWrapper", "DataLoader"}
_HOLD_NOTHING |= {"_IterDataPipeSerializationWrapper"}


def is_ours(pipe: object) -> TypeGuard[Node]:
    """False for a subclass of one of our pipes that has an `__iter__` of its own."""
    return isinstance(pipe, Node) and type(pipe).__iter__.__module__.startswith("fastrl_lite.")


def as_nodes(reader: Node, feeders: Sequence[object]) -> list[Node]:
    """The node of each of `feeders`. One that is not ours keeps its place in a source that `reader` holds."""
    outlet = reader.outlet
    spare, outlet.wrappers = outlet.wrappers, []
    nodes: list[Node] = []
    for feeder in feeders:
        if not is_ours(feeder):
            kept = next((at for at, wrapper in enumerate(spare) if wrapper.iterable is feeder), None)
            feeder = IteratorSource(feeder) if kept is None else spare.pop(kept)
            outlet.wrappers.append(feeder)
        nodes.append(feeder)
    return nodes


@dataclasses.dataclass(slots=True)
class _Cursor:
    taken: int = 0
    has_ended: bool = False
    pass_start: State | None = None  # what a replay starts from
    iterator: Iterator[object] | None = None
    stamp: object = None  # what must stay the same for `iterator` to stay valid

    def __reduce__(self) -> tuple[object, ...]:
        return _Cursor, (self.taken, self.has_ended, self.pass_start)


class IteratorSource(Source):
    """The items of `iterable`. The pipes in it that are not ours are its parts, and ours behind them its inputs."""

    holds_place = True

    def __init__(self, iterable: Any) -> None:
        super().__init__()
        self.iterable = iterable
        self._cursor = _Cursor()
        self._survey()

    def iterate(self) -> Iterator[object]:
        """A new iterator over its items."""
        return iter(self.iterable)

    def find_parts(self) -> tuple[list[object], list[Node]]:
        """Its parts, and its inputs."""
        found = list(depth_first(self.iterable, lambda part: [] if isinstance(part, Node) else feeders_of(part)))
        return [part for part in found if not is_ours(part)], [part for part in found if isinstance(part, Node)]

    def _survey(self) -> None:
        parts, inputs = self.find_parts()
        self._found = _Found(self.iterable, Links(self.iterable), parts, inputs)
        self.may_interrupt = not inputs  # or else an exception would take what its generator holds with it

    def list_inputs(self) -> list[Node]:
        found, cursor = self._found, self._cursor
        if found.iterable is not self.iterable or found.links.have_changed():
            self._survey()
            cursor.iterator = cursor.pass_start = None
        return self._found.inputs

    def prepare_pass(self) -> None:
        if self._cursor.stamp != self._stamp():
            self._cursor.iterator = None

    def _stamp(self) -> object:
        return os.getpid(), iterator_number(self.iterable)

    def begin_pass(self, restart: bool) -> None:
        cursor, found = self._cursor, self._found
        if restart:
            cursor.taken, cursor.has_ended = 0, False
            cursor.iterator = cursor.pass_start = None
            self.outlet.ready.clear()
        for node in found.inputs:
            node.begin_pass(restart)
            if cursor.has_ended and has_limits(node):  # which are fresh
                cursor.has_ended, cursor.taken, cursor.pass_start = False, 0, None

    def next_item(self) -> object:
        cursor = self._cursor
        iterator, cursor.iterator = cursor.iterator, None  # a generator that raised would only seem to have ended
        if iterator is not None:
            item = next(iterator, END)
        elif cursor.has_ended:
            return END
        else:
            self._check_can_go_on()
            iterator = self._open()
            item = next(iterator, END)
            cursor.stamp = self._stamp()  # torch counts an iterator at its first item
        if item is END:
            cursor.has_ended = True
            for node in self._found.inputs:
                node.outlet.continues_pass = False
        else:
            cursor.iterator = iterator
            cursor.taken += 1
        return item

    def _check_can_go_on(self) -> None:
        """After an exception, skipping what was taken would lose items of a source such as a queue."""
        cursor = self._cursor
        if cursor.taken and cursor.stamp == self._stamp() and self._is_replayed():
            for part in self._found.parts:
                if isinstance(part, IterableDataset) and not (feeders_of(part) or _is_torchs(part)):
                    raise ValueError(
                        f"{pipe_name(part)} raised in mid-pass, and it is not known whether a new iterator of it "
                        "starts again or goes on. Give it state_dict and load_state_dict, or build the chain again"
                    )

    def _open(self, states: list[State] | None = None) -> Iterator[object]:
        """An iterator that is past the items taken. `states` are the parts' state dicts at that place."""
        cursor, found = self._cursor, self._found
        if not (cursor.taken or found.varies):
            return self.iterate()
        if not self._is_replayed():
            for node in found.inputs:  # a list that has ended is read again, as a table may be
                node.outlet.continues_pass = node.goes_on() or not node.has_given_all()
            return self.iterate()
        if cursor.pass_start is None and found.inputs:  # they have kept their places
            cursor.taken = 0
        if cursor.taken and states is None:
            states = copy.deepcopy([part.state_dict() for part in found.stateful])
        iterator = self._start_pass()
        skipped = sum(1 for _ in itertools.islice(iterator, cursor.taken))
        # A pipe that skips ahead by its own state dict ends too soon, having loaded one from the end of a pass.
        finds_own_place = bool(states) and skipped < cursor.taken
        if finds_own_place:
            iterator = self._start_pass()
        for part, state in zip(found.stateful, states or ()):
            # Skipping has brought most pipes there already, and their generators may hold on to their attributes.
            if finds_own_place or plain.dumps(part.state_dict()) != plain.dumps(state):
                part.load_state_dict(state)
        return iterator

    def _start_pass(self) -> Iterator[object]:
        """Start this pass, in the same way each time."""
        cursor, found = self._cursor, self._found
        if cursor.pass_start is None:
            seeds = map(pending_shuffle_seed, found.shufflers)
            start: State = {
                "seeds": [draw_shuffle_seed() if seed is None else seed for seed in seeds],
                "states": list(map(_state_before_running, found.stateful)),
                "inputs": list(map(save_nodes, found.inputs)),
            }
            cursor.pass_start = copy.deepcopy(start)
        else:
            start = copy.deepcopy(cursor.pass_start)
            for node, saved in zip(found.inputs, start["inputs"], strict=True):
                load_nodes(node, saved)
            for part, state in zip(found.stateful, start["states"], strict=True):
                if state is not None:
                    part.load_state_dict(state)
        for shuffler, seed in zip(found.shufflers, start["seeds"], strict=True):
            shuffler.set_seed(seed)
        for node in found.inputs:
            node.outlet.continues_pass = True
        return self.iterate()

    def _is_replayed(self) -> bool:
        """Whether only lists are behind it, and running it again writes nothing."""
        for node in walk_nodes(self):
            if isinstance(node, IteratorSource):
                if any(map(_keeps_own_place, node._found.parts)):  # noqa: SLF001
                    return False
            elif node.starts_rows or node.list_places() or not node.list_inputs():
                return False
        return bool(self._found.parts) or not self._found.inputs

    def goes_on(self) -> bool:
        return _is_one_shot(self.iterable) or any(node.goes_on() for node in self.list_inputs())

    def may_hold_items(self) -> bool:
        is_open = self._cursor.taken and not self._cursor.has_ended and not self._is_replayed()
        return bool(is_open) and not all(map(_holds_nothing, self._found.parts))

    def measure_pass(self, shard: Shard) -> Length:
        iterable = self.iterable
        if is_ours(iterable):
            return iterable.measure_pass(shard)
        if not isinstance(iterable, Sized) or (shard != self.find_shard() and dividers(iterable)):
            return Length()
        try:
            items = len(iterable)
        except (TypeError, NotImplementedError):
            return Length()
        return Length(items, items if self.item_kind() is ItemKind.ROW else None)

    def _first_step(self) -> SimpleStep | None:
        first = self.iterable[0] if isinstance(self.iterable, Sequence) and self.iterable else None
        return first if type(first) is SimpleStep and is_single(first) and len(first) else None

    def item_kind(self) -> ItemKind:
        if is_ours(self.iterable):
            return self.iterable.item_kind()
        return ItemKind.UNKNOWN if self._first_step() is None else ItemKind.ROW

    def row_leaves(self) -> Sequence[Leaf]:
        step = self._first_step()
        return super().row_leaves() if step is None else step.to_record()[0].leaves

    def describe(self) -> list[Description]:
        self.list_inputs()
        pipes = [part for part in self._found.parts if isinstance(part, DataPipe | DataLoader | IterableDataset)]
        pipes = [part for part in pipes if not isinstance(part, Node)]
        own = [] if type(self) is IteratorSource else super().describe()
        return [*own, *map(_describe_part, pipes)] or [{"pipe": "iterable", "settings": {}}]

    def check_checkpoint(self) -> list[str]:
        if not self._is_replayed():
            for part in self._found.parts:
                if not isinstance(part, Stateful) and not _holds_nothing(part):
                    raise ValueError(f"this pipeline cannot be resumed: {_why_it_cannot_resume(part)}")
        return []

    def state_dict(self) -> State:
        return self.save_progress(0) | {"states": [part.state_dict() for part in self._found.stateful]}

    def load_state_dict(self, state: State) -> None:
        cursor = self._cursor = _Cursor(state["taken"], state["has_ended"], state["pass_start"])
        if cursor.taken and not cursor.has_ended and self._is_replayed():
            # Now, since skipping may draw from the global random generators, which are loaded next.
            cursor.iterator, cursor.stamp = self._open(state["states"]), self._stamp()
        else:
            for part, saved in zip(self._found.stateful, state["states"], strict=True):
                part.load_state_dict(saved)

    def find_shard(self) -> Shard:
        filters: list[Any] = [part for part in self._found.parts if hasattr(part, "num_of_instances")]
        return max([super().find_shard(), *(Shard(part.num_of_instances, part.instance_id) for part in filters)])

    def check_workers(self, workers: int) -> None:
        cursor = self._cursor
        for part in self._found.parts:
            if _holds_nothing(part) and pipe_name(part) != "ShardingFilter":
                continue
            in_mid_pass = cursor.taken and not cursor.has_ended and not isinstance(part, Stateful)
            may_hold_items = (in_mid_pass and isinstance(part, IterableDataset)) or _has_gathered_rows(part)
            if workers > 1 and may_hold_items and dividers(part):
                raise duplication_error(pipe_name(part), "make it a Stage with a keep_share(shard) method")

    def keep_share(self, shard: Shard) -> None:
        self.check_workers(shard.workers)

    def save_progress(self, owed_rows: int) -> State:
        cursor = self._cursor
        has_ended = cursor.has_ended and not (owed_rows and self.goes_on())
        return {"taken": cursor.taken, "has_ended": has_ended, "pass_start": cursor.pass_start}

    def take_over(self, life: int, progress: State | None) -> None:
        self._cursor = _Cursor(**progress) if progress else dataclasses.replace(self._cursor, iterator=None)


class _Found:
    """What is inside an `IteratorSource`. A plain object, so that the graph helpers take it for no link."""

    def __init__(self, iterable: object, links: Links, parts: list[Any], inputs: list[Node]) -> None:
        self.iterable, self.links, self.parts, self.inputs = iterable, links, parts, inputs
        self.stateful = [part for part in parts if isinstance(part, Stateful) and not isinstance(part, Node)]
        self.shufflers = [part for part in parts if _is_torchs(part) and pipe_name(part).startswith("Shuffler")]
        self.varies = bool(inputs or self.stateful or self.shufflers)  # or else every pass starts alike


def _is_torchs(part: object) -> bool:
    return type(part).__module__.startswith("torch.")


def _is_one_shot(part: object) -> bool:
    return isinstance(part, Iterator) and not isinstance(part, DataPipe)


def _keeps_own_place(part: object) -> bool:
    """Whether iterating it again would give other items than before."""
    if isinstance(part, DataLoader) and not isinstance(part, Stateful):
        in_workers = walk_rows(part.dataset) if part.num_workers else ()
        has_rows = any(isinstance(pipe, Producer) and pipe.starts_rows for pipe in in_workers)
        return has_rows or isinstance(part.sampler, RandomSampler)
    is_source = not feeders_of(part) and hasattr(part, "__iter__")
    return _is_one_shot(part) or (is_source and isinstance(part, Stateful))


def _holds_nothing(part: object) -> bool:
    """Whether it has no place of its own, and holds no item while it waits to be asked for the next."""
    is_indexed = isinstance(part, DataPipe) and not isinstance(part, IterableDataset)
    return is_indexed or (_is_torchs(part) and pipe_name(part) in _HOLD_NOTHING and bool(feeders_of(part)))


def _why_it_cannot_resume(part: object) -> str:
    name = pipe_name(part)
    if isinstance(part, DataLoader):
        return "a plain DataLoader has no state dict. Use data_loader in its place, or a Stage"
    if not isinstance(part, IterableDataset):
        return f"a {name} has no place to go back to. Pass a list or a Stage, or an object with a state_dict"
    return (
        f"{name} has no state_dict, so the items that its iterator holds would be lost. Make it a Stage, or give it "
        "state_dict and load_state_dict. For torch's own pipes, use those of fastrl_lite.datapipes.iter"
    )


def _has_gathered_rows(part: object) -> bool:
    """Whether a pipe that has run has rows in a container that is named like no argument."""
    if iterator_number(part) is None or isinstance(part, Node):
        return False
    given = signature_of(type(part).__init__).parameters
    gathered = [got for name, got in vars(part).items() if name not in given and isinstance(got, plain.CONTAINERS)]
    return next(plain.find_rows(gathered), None) is not None


def _describe_part(part: object) -> Description:
    """Only torch's pipes are known to keep their arguments as settings. A user's attributes may be state."""
    names = ("batch_size", "num_workers", "buffer_size", "drop_last", "unbatch_level") if _is_torchs(part) else ()
    settings = {name: value for name, value in vars(part).items() if name in names}
    return {"pipe": pipe_name(part), "settings": plain.settings_among(settings)}


def _state_before_running(part: Stateful) -> State | None:
    with contextlib.suppress(AttributeError):  # a pipe may make its attributes only in `__iter__`
        return part.state_dict()
    return None
