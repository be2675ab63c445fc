"""Adapters for torch's pipes that join several sources, or share one among several outputs."""

from collections import deque

from fastrl_lite.datapipes import iter as pipes
from fastrl_lite.datapipes.workarounds import DemuxHub, ForkHub, ForkOutput
from fastrl_lite.runtime.adapter import Adapter
from fastrl_lite.runtime.held import count_steps
from fastrl_lite.runtime.node import END, Description, ItemKind, Node, State, has_limits
from fastrl_lite.runtime.sharding import Shard


def _common_kind(nodes: list[Node]) -> ItemKind:
    kinds = {node.item_kind() for node in nodes}
    return kinds.pop() if len(kinds) == 1 else ItemKind.UNKNOWN


class Zip(Adapter[pipes.Zipper | pipes.Multiplexer]):
    """Takes an item from each source in turn. As in torch, a round that a source's end cuts short is dropped."""

    def __init__(self, pipe: pipes.Zipper | pipes.Multiplexer) -> None:
        super().__init__(pipe)
        self._round: list[object] = []
        self._ready: deque[object] = deque()
        self._ended_by: int | None = None  # the position of that source
        self._may_be_spent: list[int] = []  # sources that may have given their last item to the pass before

    def list_feeders(self) -> list[object]:
        return list(self.pipe.datapipes)

    def begin_pass(self, restart: bool) -> None:
        if restart and not all(source.goes_on() for source in self.source_nodes):
            self._round, self._ready = [], deque()
        if restart and self._ended_by is not None:
            self._may_be_spent = list(range(self._ended_by + 1, len(self.source_nodes)))
        if restart or (self._ended_by is not None and has_limits(self.source_nodes[self._ended_by])):
            self._ended_by = None
        super().begin_pass(restart)

    def next_item(self) -> object:
        if not self._ready:
            if self._ended_by is not None or not self.source_nodes:
                return END
            for position in range(len(self._round), len(self.source_nodes)):
                source = self.source_nodes[position]
                item = source.next_item()
                if item is END and position in self._may_be_spent:
                    source.begin_pass(restart=True)
                    item = source.next_item()
                if item is END:
                    self._round, self._ended_by = [], position
                    return END
                self._round.append(item)
            self._ready += self._release(self._round)
            self._round, self._may_be_spent = [], []
        return self._ready.popleft()

    def _release(self, items: list[object]) -> list[object]:
        return [tuple(items)]

    def save_state(self) -> State:
        return {
            "round": self._round,
            "ready": list(self._ready),
            "ended_by": self._ended_by,
            "may_be_spent": self._may_be_spent,
        }

    def load_state(self, state: State) -> None:
        self._round, self._ready, self._ended_by = state["round"], deque(state["ready"]), state["ended_by"]
        self._may_be_spent = state["may_be_spent"]

    def restrict_to(self, shard: Shard) -> None:
        self._ready = deque(shard.keep(self._ready))
        if not shard.keep(self._round[:1]):
            self._round = []

    def take_over(self, restart_count: int, progress: State | None) -> None:
        self._round, self._ready = [], deque()


class Mux(Zip):
    def _release(self, items: list[object]) -> list[object]:
        return items

    def item_kind(self) -> ItemKind:
        return _common_kind(self.source_nodes)


class Concat(Adapter[pipes.Concater]):
    def __init__(self, pipe: pipes.Concater) -> None:
        super().__init__(pipe)
        self._current = 0

    def list_feeders(self) -> list[object]:
        return list(self.pipe.datapipes)

    def begin_pass(self, restart: bool) -> None:
        if restart:
            self._current = 0
        self.source_nodes[self._current].begin_pass(restart)

    def next_item(self) -> object:
        item = self.source_nodes[self._current].next_item()
        while item is END and self._current + 1 < len(self.source_nodes):
            self._current += 1
            source = self.source_nodes[self._current]
            source.begin_pass(restart=True)
            item = source.next_item()
        return item

    def item_kind(self) -> ItemKind:
        return _common_kind(self.source_nodes)

    def save_state(self) -> State:
        return {"current": self._current}

    def load_state(self, state: State) -> None:
        self._current = state["current"]

    def save_progress(self, owed_rows: int) -> State:
        return self.save_state()

    def take_over(self, restart_count: int, progress: State | None) -> None:
        if progress is not None:
            self.load_state(progress)


class Hub(Adapter[ForkHub | DemuxHub]):
    """What the outputs of a `fork` or a `demux` share: the source, and a queue for each."""

    def __init__(self, pipe: ForkHub | DemuxHub) -> None:
        super().__init__(pipe)
        self._queues: list[deque[object]] = [deque() for _ in range(pipe.num_instances)]
        self._unsorted: list[object] = []  # an item whose classifier was interrupted
        self._in_pass: list[int] = []  # the outputs that have begun the source's present pass

    def list_feeders(self) -> list[object]:
        return [self.pipe.main_datapipe]

    def begin_output(self, output: int, restart: bool) -> None:
        """The first output to begin a pass begins the source's, and the others join it."""
        if output in self._in_pass or not self._in_pass:
            if restart:
                self._in_pass = []
                if not self.goes_on():
                    self._discard_items()
            self.begin_pass(restart)
        if output not in self._in_pass:
            self._in_pass.append(output)

    def next_for(self, output: int) -> object:
        queue = self._queues[output]
        while not queue:
            item = self._unsorted.pop() if self._unsorted else self.source_nodes[0].next_item()
            if item is END:
                return END
            try:
                self._sort(item)
            except KeyboardInterrupt:
                self._unsorted.append(item)
                raise
            self._check_size(output)
        item = queue.popleft()
        return self.pipe.copy_fn(item) if isinstance(self.pipe, ForkHub) else item

    def _sort(self, item: object) -> None:
        if isinstance(self.pipe, ForkHub):
            for queue in self._queues:
                queue.append(item)
            return
        output = self.pipe.classifier_fn(item)  # type: ignore[arg-type]
        if output is None and self.pipe.drop_none:
            return
        if output is None or not 0 <= output < len(self._queues):
            raise ValueError(f"the classifier of demux must return 0 to {len(self._queues) - 1}, not {output}")
        self._queues[output].append(item)

    def _check_size(self, reading: int) -> None:
        waiting = [len(queue) for output, queue in enumerate(self._queues) if output != reading]
        size = max(waiting, default=0) if isinstance(self.pipe, ForkHub) else sum(waiting)
        if 0 <= self.pipe.buffer_size < size:
            raise BufferError(
                f"buffer overflow in a fork or demux: its buffer_size of {self.pipe.buffer_size} is too small"
            )

    def _discard_items(self) -> None:
        self._queues, self._unsorted = [deque() for _ in self._queues], []

    def item_kind(self) -> ItemKind:
        return self.source_nodes[0].item_kind()

    def save_state(self) -> State:
        return {"queues": list(map(list, self._queues)), "unsorted": self._unsorted, "in_pass": self._in_pass}

    def load_state(self, state: State) -> None:
        self._queues = list(map(deque, state["queues"]))
        self._unsorted, self._in_pass = state["unsorted"], state["in_pass"]

    def restrict_to(self, shard: Shard) -> None:
        self._queues = [deque(shard.keep(queue)) for queue in self._queues]
        self._unsorted = shard.keep(self._unsorted)

    def count_held_rows(self) -> int:
        return 0 if isinstance(self.pipe, ForkHub) else sum(map(count_steps, self._queues))

    def save_progress(self, owed_rows: int) -> State:
        return {"in_pass": self._in_pass}

    def take_over(self, restart_count: int, progress: State | None) -> None:
        self._discard_items()
        if progress is not None:
            self._in_pass = progress["in_pass"]


class Branch(Adapter[ForkOutput]):
    def list_feeders(self) -> list[object]:
        return [self.pipe.main_datapipe]

    def _hub(self) -> Hub:
        (hub,) = self.source_nodes
        assert isinstance(hub, Hub)
        return hub

    def begin_pass(self, restart: bool) -> None:
        self._hub().begin_output(self.pipe.instance_id, restart)

    def next_item(self) -> object:
        return self._hub().next_for(self.pipe.instance_id)

    def item_kind(self) -> ItemKind:
        return self._hub().item_kind()

    def describe(self) -> list[Description]:
        return [{"pipe": "fork or demux", "settings": {"output": self.pipe.instance_id}}]
