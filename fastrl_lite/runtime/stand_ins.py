"""Adapters for torch's pipes with one source, and for `header` and `cycle`, where a stepper or the like is behind them.

torch's pipes hold items in their generators, where no state dict reaches. These do the same work on the contract.
"""

import random
from typing import Any

from fastrl_lite.datapipes import iter as pipes
from fastrl_lite.datapipes import workarounds
from fastrl_lite.runtime.adapter import Adapter, Wrapped
from fastrl_lite.runtime.node import END, ItemKind, Limit, State
from fastrl_lite.runtime.relay import HoldingRelay
from fastrl_lite.runtime.sharding import Shard


class RelayStandIn(Adapter[Wrapped], HoldingRelay):
    def list_feeders(self) -> list[object]:
        return [self.pipe.datapipe]  # type: ignore[attr-defined]

    def begin_pass(self, restart: bool) -> None:
        if restart and not self.goes_on():  # its source is about to give these again
            self.discard_items()
        super().begin_pass(restart)

    def item_kind(self) -> ItemKind:
        return self.source_kind()

    def _take_held(self) -> list[object]:
        held, self.held = self.held, []
        return held


class Wrapper(RelayStandIn[pipes.IterableWrapper]):
    """It makes no copy of its source, which would start from the same place at each pass."""

    def list_feeders(self) -> list[object]:
        return [self.pipe.iterable]


class Map(RelayStandIn[pipes.Mapper]):
    def push(self, item: object) -> list[object]:
        return [workarounds.apply_mapper(self.pipe, item)]


class Filter(RelayStandIn[pipes.Filter]):
    def push(self, item: object) -> list[object]:
        return workarounds.apply_filter(self.pipe, item)


class Batch(RelayStandIn[pipes.Batcher]):
    def push(self, item: object) -> list[object]:
        self.held.append(item)
        if len(self.held) < self.pipe.batch_size:
            return []
        return [self.pipe.wrapper_class(self._take_held())]

    def flush(self) -> list[object]:
        rest = self._take_held()
        return [self.pipe.wrapper_class(rest)] if rest and not self.pipe.drop_last else []

    def item_kind(self) -> ItemKind:
        return ItemKind.MANY


class Unbatch(RelayStandIn[pipes.UnBatcher]):
    def push(self, item: Any) -> list[object]:
        return list(pipes.UnBatcher([item], self.pipe.unbatch_level))  # type: ignore[arg-type]

    def item_kind(self) -> ItemKind:
        source = self.source_nodes[0]
        return source.source_kind() if isinstance(source, Batch) else ItemKind.UNKNOWN


class Shuffle(RelayStandIn[pipes.Shuffler]):
    """From the same seed, it gives the order that torch's would."""

    def __init__(self, pipe: pipes.Shuffler) -> None:
        super().__init__(pipe)
        self._random: random.Random | None = None

    def begin_pass(self, restart: bool) -> None:
        super().begin_pass(restart)
        if restart:
            self._random = None

    def push(self, item: object) -> list[object]:
        if not workarounds.is_shuffling(self.pipe):
            return [item]
        if len(self.held) < self.pipe.buffer_size:
            self.held.append(item)
            return []
        position = self._draw()
        released, self.held[position] = self.held[position], item
        return [released]

    def flush(self) -> list[object]:
        return [self.held.pop(self._draw()) for _ in range(len(self.held))]

    def state_dict(self) -> State:
        return super().state_dict() | {"random": self._random}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._random = state["random"]

    def _draw(self) -> int:
        if self._random is None:
            self._random = random.Random(workarounds.take_shuffle_seed(self.pipe))
        return self._random.randrange(len(self.held))


class ShardFilter(RelayStandIn[pipes.ShardingFilter]):
    def __init__(self, pipe: pipes.ShardingFilter) -> None:
        super().__init__(pipe)
        self._position = 0

    def list_feeders(self) -> list[object]:
        return [self.pipe.source_datapipe]

    def begin_pass(self, restart: bool) -> None:
        super().begin_pass(restart)
        if restart:
            self._position = 0

    def find_shard(self) -> Shard:
        return max(Shard(self.pipe.num_of_instances, self.pipe.instance_id), super().find_shard())

    def push(self, item: object) -> list[object]:
        is_ours = self._position % self.pipe.num_of_instances == self.pipe.instance_id
        self._position += 1
        return [item] if is_ours else []

    def state_dict(self) -> State:
        return {"position": self._position}

    def load_state_dict(self, state: State) -> None:
        self._position = state["position"]

    def save_progress(self, owed_rows: int) -> State:
        return super().save_progress(owed_rows) | self.state_dict()

    def take_over(self, restart_count: int, progress: State | None) -> None:
        super().take_over(restart_count, progress)
        if progress is not None:
            self.load_state_dict(progress)


class _Counting(Adapter[Wrapped]):
    """Over a source that goes on, its count is a limit like a stepper's. Over a list, it is a place in the pass."""

    def __init__(self, pipe: Wrapped) -> None:
        super().__init__(pipe)
        self.count = Limit()

    def list_feeders(self) -> list[object]:
        return [self.pipe.source_datapipe]  # type: ignore[attr-defined]

    def begin_pass(self, restart: bool) -> None:
        if restart or self.goes_on():
            self.count.refresh()
        super().begin_pass(restart)

    def pass_limit(self) -> Limit | None:
        return self.count if self.goes_on() else None

    def item_kind(self) -> ItemKind:
        return self.source_nodes[0].item_kind()

    def save_state(self) -> State:
        return {"count": self.count.save()}

    def load_state(self, state: State) -> None:
        self.count.load(state["count"])

    def save_progress(self, owed_rows: int) -> State:
        return self.save_state()

    def take_over(self, restart_count: int, progress: State | None) -> None:
        if progress is not None:
            self.load_state(progress)


class Head(_Counting[pipes.Header]):
    def next_item(self) -> object:
        if self.pipe.limit is not None and self.count.used >= self.pipe.limit:
            return END
        item = self.source_nodes[0].next_item()
        if item is not END:
            self.count.total += 1
        return item

    def save_progress(self, owed_rows: int) -> State:
        counts_steps = self.goes_on() and self.item_kind().is_one_step
        return {"count": self.count.save(owed_rows if counts_steps else 0)}


class Cycle(_Counting[pipes.Cycler]):
    def __init__(self, pipe: pipes.Cycler) -> None:
        super().__init__(pipe)
        self._most = pipe.count  # any attribute of one of torch's pipes is slow to look up

    def prepare_pass(self) -> None:
        super().prepare_pass()
        self._most = self.pipe.count

    def next_item(self) -> object:
        source, cycles, most = self.source_nodes[0], self.count, self._most
        if most is not None and cycles.total - cycles.start >= most:
            return END
        item = source.next_item()
        if item is not END:
            return item
        cycles.total += 1
        if most is not None and cycles.used >= most:
            return END
        source.begin_pass(restart=True)
        return source.next_item()  # an empty source ends the pass, or it would spin for ever
