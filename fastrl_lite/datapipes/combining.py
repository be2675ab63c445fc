"""torch's usual pipes that join several chains, share one, or repeat one. Each is a source that owns its chains."""

import copy as copying
import functools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import Any, Literal

from fastrl_lite._arguments import check_choice, check_int, check_optional_int
from fastrl_lite._holders import Portable
from fastrl_lite._interrupts import call_unforced
from fastrl_lite.runtime.foreign import as_nodes
from fastrl_lite.runtime.function_state import load_function, save_function
from fastrl_lite.runtime.graph import pipe_name
from fastrl_lite.runtime.pipe import END, ItemKind, Length, Limit, Node, Source, has_limits, rewind, walk_row_nodes
from fastrl_lite.runtime.plain import Setting, State
from fastrl_lite.runtime.sharding import Shard


class _Combiner(Source):
    """A source that reads `datapipes`, through `outlet.chains`."""

    state_is_progress = True

    def __init__(self, *datapipes: Iterable[Any]) -> None:
        for pipe in datapipes:
            if not isinstance(pipe, Iterable):
                raise TypeError(f"the sources of {type(self).__name__} must be iterable, not a {type(pipe).__name__}")
        super().__init__()
        self.datapipes = datapipes

    def list_inputs(self) -> list[Node]:
        return as_nodes(self, self.datapipes)

    def goes_on(self) -> bool:
        return any(node.goes_on() for node in self.list_inputs())

    def item_kind(self) -> ItemKind:
        kinds = {node.item_kind() for node in self.list_inputs()}
        return kinds.pop() if len(kinds) == 1 else ItemKind.UNKNOWN

    def _combine_lengths(self, shard: Shard, combine: Callable[[list[float]], float]) -> Length:
        lengths: list[Any] = [node.measure_pass(shard) for node in self.list_inputs()]
        return Length(*(None if None in counts else combine(list(counts)) for counts in zip(*lengths)))


class Zipper(_Combiner):
    """Gives tuples of an item from each source. As in torch, a round that a source's end cuts short is dropped."""

    def __init__(self, *datapipes: Iterable[Any]) -> None:
        super().__init__(*datapipes)
        self._round: list[object] = []
        self._ended_by: int | None = None  # the position of that source
        self._may_be_spent: list[int] = []  # sources that may have given their last item to the pass before

    def check_chain(self) -> None:
        behind = [node for source in self.list_inputs() for node in walk_row_nodes(source)]
        readers = Counter(map(id, behind))
        shared = [node for node in behind if readers[id(node)] > 1]
        split = {id(node) for splitter in shared if isinstance(splitter, Splitter) for node in walk_row_nodes(splitter)}
        for node in shared:
            if id(node) not in split:
                raise ValueError(
                    f"two sources of this {pipe_name(self)} read the same {pipe_name(node)}, so each would get only "
                    "some of its items. Give each an output of its fork(2)"
                )

    def begin_pass(self, restart: bool) -> None:
        inputs, ended_by = self.list_inputs(), self._ended_by
        if restart and self.has_given_all():
            self._may_be_spent = [] if ended_by is None else list(range(ended_by + 1, len(inputs)))
            self._ended_by = None
            for node in inputs if ended_by is not None else ():
                rewind(node)
        elif ended_by is not None and has_limits(inputs[ended_by]):
            self._ended_by = None
        super().begin_pass(restart)

    def next_item(self) -> object:
        chains = self.outlet.chains
        if self._ended_by is not None or not chains:
            return END
        for position in range(len(self._round), len(chains)):
            item = chains[position].next_item()
            if item is END and position in self._may_be_spent:
                self.list_inputs()[position].begin_pass(restart=True)
                item = chains[position].next_item()
            if item is END:
                self._round, self._ended_by = [], position
                return END
            self._round.append(item)
        items, self._round, self._may_be_spent = self._round, [], []
        return self._join(items)

    def _join(self, items: list[object]) -> object:
        return tuple(items)

    def item_kind(self) -> ItemKind:
        return ItemKind.UNKNOWN

    def measure_pass(self, shard: Shard) -> Length:
        return Length(self._combine_lengths(shard, min).items)

    def state_dict(self) -> State:
        return {"round": self._round, "ended_by": self._ended_by, "may_be_spent": self._may_be_spent}

    def load_state_dict(self, state: State) -> None:
        self._round, self._ended_by, self._may_be_spent = state["round"], state["ended_by"], state["may_be_spent"]

    def keep_share(self, shard: Shard) -> None:
        if not shard.keep(self._round[:1]):
            self._round = []

    def discard_items(self) -> None:
        self._round = []
        super().discard_items()

    def save_progress(self, owed_rows: int) -> State:
        return {"round": [], "ended_by": None, "may_be_spent": self._may_be_spent}


class Multiplexer(Zipper):
    """Gives an item from each source in turn. As in torch, a round that a source's end cuts short is dropped."""

    def _join(self, items: list[object]) -> object:
        self.outlet.ready.extend(items[:-1])  # the loop queues the last one after them
        return items[-1]

    def item_kind(self) -> ItemKind:
        return _Combiner.item_kind(self)

    def measure_pass(self, shard: Shard) -> Length:
        return Length(self._combine_lengths(shard, lambda counts: min(counts) * len(counts)).items)


class Concater(_Combiner):
    """Gives a pass of each source, one after the other."""

    def __init__(self, *datapipes: Iterable[Any]) -> None:
        if not datapipes:
            raise ValueError("Concater needs at least one source")
        super().__init__(*datapipes)
        self._current = 0

    def begin_pass(self, restart: bool) -> None:
        restart = restart and self.has_given_all()
        if restart:
            self._current, self.outlet.is_drained, self.outlet.start = 0, False, self.outlet.total
        self.list_inputs()[self._current].begin_pass(restart)

    def next_item(self) -> object:
        chains = self.outlet.chains
        while (item := chains[self._current].next_item()) is END and self._current + 1 < len(chains):
            self._current += 1
            self.list_inputs()[self._current].begin_pass(restart=True)
        return item

    def measure_pass(self, shard: Shard) -> Length:
        return self._combine_lengths(shard, sum)

    def state_dict(self) -> State:
        return {"current": self._current}

    def load_state_dict(self, state: State) -> None:
        self._current = state["current"]


class Cycler(Source):
    """Repeats its source.

    Args:
        source_datapipe: A pipe, a loader or any other iterable.
        count: How many of its passes make one, or None for no end.
    """

    state_is_progress = True

    def __init__(self, source_datapipe: Iterable[Any], count: int | None = None) -> None:
        super().__init__()
        self.source_datapipe = source_datapipe
        self.count = check_optional_int("count", count, 0)
        self._cycles = Limit()

    def list_inputs(self) -> list[Node]:
        return as_nodes(self, [self.source_datapipe])

    def prepare_pass(self) -> None:
        self._restart_source = self.list_inputs()[0].begin_pass

    def begin_pass(self, restart: bool) -> None:
        if (restart and self.has_given_all()) or self.goes_on():
            self._cycles.start = self._cycles.total
        super().begin_pass(restart)

    def next_item(self) -> object:
        count, cycles = self.count, self._cycles
        if count is not None and cycles.total - cycles.start >= count:
            return END
        chain = self.outlet.chains[0]
        item = chain.next_item()
        if item is not END:
            return item
        cycles.total += 1
        if count is not None and cycles.used >= count:
            return END
        self._restart_source(True)
        item = chain.next_item()
        return self._skip_empty_cycles() if item is END else item

    def _skip_empty_cycles(self) -> object:
        """A stage may hold or drop all items of a cycle. It ends only if more cycles would spin for ever."""
        source, cycles = self.list_inputs()[0], self._cycles
        nodes = list(walk_row_nodes(source))
        while self.count is not None or source.goes_on():
            cycles.total += 1
            if self.count is not None and cycles.used >= self.count:
                break
            given = sum(node.outlet.total for node in nodes)
            self._restart_source(True)
            item = self.outlet.chains[0].next_item()
            if item is not END or sum(node.outlet.total for node in nodes) == given:
                return item
        return END

    def goes_on(self) -> bool:
        return self.list_inputs()[0].goes_on()

    def pass_limit(self) -> Limit | None:
        return self._cycles if self.goes_on() else None

    def item_kind(self) -> ItemKind:
        return self.list_inputs()[0].item_kind()

    def measure_pass(self, shard: Shard) -> Length:
        times = math.inf if self.count is None else self.count
        return Length(*(count and times and count * times for count in self.list_inputs()[0].measure_pass(shard)))

    def describe_settings(self) -> dict[str, Setting]:
        return {"count": self.count}

    def state_dict(self) -> State:
        return {"count": self._cycles.save()}

    def load_state_dict(self, state: State) -> None:
        self._cycles.load(state["count"])


class Splitter(_Combiner):
    """What the outputs of a `fork` or a `demux` share: the source, and a queue for each."""

    def __init__(
        self,
        datapipe: Iterable[Any],
        num_instances: int,
        buffer_size: int,
        route: Callable[[Any], Iterable[int]] | None,
    ) -> None:
        super().__init__(datapipe)
        self.num_instances = check_int("num_instances", num_instances)
        self.buffer_size = check_int("buffer_size", buffer_size, -1)
        self._route = Portable(route)  # the outputs that get an item; with None, all
        self._queues: list[deque[object]] = [deque() for _ in range(num_instances)]
        self._in_pass: list[int] = []  # the outputs that have begun the source's present pass

    def begin_output(self, output: int, restart: bool) -> None:
        """The first output to begin a pass begins the source's, and the others join it."""
        if output in self._in_pass or not self._in_pass:
            if restart:
                self._in_pass = []
                if not self.goes_on():  # it is about to give these again
                    self.discard_items()
            self.list_inputs()[0].begin_pass(restart)
        if output not in self._in_pass:
            self._in_pass.append(output)

    def has_left_behind(self, output: int) -> bool:
        """Whether others have begun a pass that this output has yet to join. Its queue holds that pass's items."""
        return bool(self._in_pass) and output not in self._in_pass

    def next_for(self, output: int) -> object:
        queues, route = self._queues, self._route.value
        while not queues[output]:
            item = self.outlet.chains[0].next_item()
            if item is END:
                return END
            for position in range(len(queues)) if route is None else call_unforced(route, item):
                queues[position].append(item)
            waiting = [len(queue) for position, queue in enumerate(queues) if position != output]
            if 0 <= self.buffer_size < (max(waiting, default=0) if route is None else sum(waiting)):
                raise BufferError(f"a fork or demux holds more items than its buffer_size of {self.buffer_size}")
        return queues[output].popleft()

    def measure_pass(self, shard: Shard) -> Length:
        return self._combine_lengths(shard, sum) if self._route.value is None else Length()

    def describe_settings(self) -> dict[str, Setting]:
        return {"num_instances": self.num_instances}

    def state_dict(self) -> State:
        state = {"queues": list(map(list, self._queues)), "in_pass": self._in_pass}
        return state | save_function(self, self._route.value)

    def load_state_dict(self, state: State) -> None:
        self._queues, self._in_pass = list(map(deque, state["queues"])), state["in_pass"]
        load_function(self._route.value, state)

    def keep_share(self, shard: Shard) -> None:
        self._queues = [deque(shard.keep(queue)) for queue in self._queues]

    def held_items(self) -> list[object]:
        return [] if self._route.value is None else [item for queue in self._queues for item in queue]

    def discard_items(self) -> None:
        self._queues = [deque() for _ in self._queues]

    def save_progress(self, owed_rows: int) -> State:
        return {"queues": [[] for _ in self._queues], "in_pass": self._in_pass}


class Branch(_Combiner):
    """One output of a `fork` or a `demux`."""

    holds_place = True  # the other outputs may be read meanwhile

    def __init__(self, splitter: Splitter, instance_id: int, copy: Callable[[Any], object] | None = None) -> None:
        super().__init__(splitter)
        self.instance_id, self._copy = instance_id, copy

    def begin_pass(self, restart: bool) -> None:
        restart = restart and self.has_given_all()
        self.outlet.is_drained &= not restart
        if restart:
            self.outlet.start = self.outlet.total
        self._splitter().begin_output(self.instance_id, restart)

    def end_pass(self) -> None:
        if not self._splitter().has_left_behind(self.instance_id):
            super().end_pass()

    def next_item(self) -> object:
        item = self._splitter().next_for(self.instance_id)
        return item if item is END or self._copy is None else self._copy(item)

    def _splitter(self) -> Any:
        return self.datapipes[0]

    def measure_pass(self, shard: Shard) -> Length:
        return self._splitter().measure_pass(shard)

    def describe_settings(self) -> dict[str, Setting]:
        return {"output": self.instance_id}


def Forker(
    datapipe: Iterable[Any], num_instances: int, buffer_size: int = 1000, copy: Literal["shallow", "deep"] | None = None
) -> list[Branch]:
    """Several pipes that each give every item, as `pipe.fork(num_instances)` makes."""
    copiers = {None: None, "shallow": copying.copy, "deep": copying.deepcopy}
    copier: Any = copiers[check_choice("copy", copy, (None, "shallow", "deep"))]
    splitter = Splitter(datapipe, num_instances, buffer_size, None)
    return [Branch(splitter, output, copier) for output in range(num_instances)]


def Demultiplexer(
    datapipe: Iterable[Any],
    num_instances: int,
    classifier_fn: Callable[[Any], int | None],
    drop_none: bool = False,
    buffer_size: int = 1000,
) -> list[Branch]:
    """Several pipes that share out the items, as `pipe.demux(num_instances, classifier_fn)` makes."""

    def route(classify: Callable[[Any], int | None], item: object) -> list[int]:
        output = classify(item)
        if output is None and drop_none:
            return []
        if output is None or not 0 <= output < num_instances:
            raise ValueError(f"classifier_fn must return 0 to {num_instances - 1}, not {output}")
        return [output]

    splitter = Splitter(datapipe, num_instances, buffer_size, functools.partial(route, classifier_fn))
    return [Branch(splitter, output) for output in range(num_instances)]
