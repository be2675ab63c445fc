"""The loop of a pipe with one source. `Stage` and the stand-ins for torch's pipes both run on it."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch

from fastrl_lite._interrupts import permission
from fastrl_lite.data import StepBatch
from fastrl_lite.data.ragged import Ragged
from fastrl_lite.datapipes.display import pipe_name
from fastrl_lite.episodes.windows import WindowBatch
from fastrl_lite.runtime.held import count_steps
from fastrl_lite.runtime.node import END, ItemKind, Limit, Node, State
from fastrl_lite.runtime.sharding import Shard

_ITEMS = (StepBatch, WindowBatch, Mapping, str, torch.Tensor, np.ndarray, Ragged)


@dataclasses.dataclass(slots=True)
class Flow:
    """Every item is in one of these queues, or with the subclass, from when it is pulled until it is given."""

    sources: list[Node]  # the pipe's `source_nodes`: any attribute of one of torch's pipes is slow to look up
    unpushed: deque[object] = dataclasses.field(default_factory=deque)
    ready: deque[object] = dataclasses.field(default_factory=deque)
    taken: int = 0
    given: Limit = dataclasses.field(default_factory=Limit)
    most: int | None = None  # items in a pass
    has_poll: bool = False
    is_flushed: bool = True  # nothing has been pushed since the last flush
    has_gap: bool = False  # an exception may have cost an item


class Relay(Node):
    """Pulls an item, pushes it, and gives what that released. Subclasses write the hooks, which come first."""

    retries_failed_item: ClassVar[bool] = False  # whether an item whose `push` raised is pushed again at the next pass

    def __init__(self) -> None:
        Node.__init__(self)
        self._flow = Flow(self.source_nodes, has_poll=type(self).poll is not Relay.poll)

    def push(self, item: Any) -> Iterable[object]:
        """Take one item, and return a list of those that it releases. By default it passes straight on."""
        return (item,)

    def flush(self) -> Iterable[object]:
        """Return what the end of a pass releases."""
        return ()

    def poll(self) -> Iterable[object]:
        """Return what is due with no new item. It is asked before each pull, for items that must not be made early."""
        return ()

    def after_gap(self) -> Iterable[object]:
        """Return what must be released because an exception may have cost an item."""
        return ()

    def items_per_pass(self) -> int | None:
        """After so many items a pass ends, with no more pulled and no `flush`."""
        return None

    def held_items(self) -> list[object]:
        """The items that it has taken and will release later."""
        return []

    def keep_share(self, shard: Shard) -> None:
        """Drop what is held for other workers, as in `self.held = shard.keep(self.held)`."""

    def state_dict(self) -> State:
        """All that it holds between items."""
        return {}

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`."""

    # The contract

    def next_item(self) -> object:
        """It runs for every item of every pipe, so it spells out for `push` what `_release` does for other hooks."""
        flow = self._flow
        ready, given = flow.ready, flow.given
        if flow.most is not None and given.total - given.start >= flow.most:
            return END
        if flow.has_gap:
            self._release(self.after_gap)
            flow.has_gap = False
        while not ready:
            if flow.has_poll and self._release(self.poll):
                break
            item, may_force = END, permission.may_force
            try:
                item = flow.unpushed.popleft() if flow.unpushed else flow.sources[0].next_item()
                if item is not END:
                    permission.may_force = flow.is_flushed = False
                    released = self.push(item)
                    ready += released if type(released) is list or type(released) is tuple else self._checked(released)
                    flow.taken += 1
                    continue
            except BaseException as error:
                self._note_failure(item, error)
                raise
            finally:
                permission.may_force = may_force
            if flow.is_flushed:
                return END
            self._release(self.flush)
            flow.is_flushed = True
        given.total += 1
        return ready.popleft()

    def _release(self, hook: Callable[[], Iterable[object]]) -> bool:
        """A hook that was cut short could be neither repeated nor dropped, so Ctrl-C waits for it."""
        may_force, permission.may_force = permission.may_force, False
        try:
            released = hook()
            if type(released) is not list:
                released = self._checked(released)
            self._flow.ready += released
        finally:
            permission.may_force = may_force
        return bool(released)

    def _note_failure(self, pushed: object, error: BaseException) -> None:
        """Ctrl-C is no fault of the item's. After an error, pushing it again would most likely fail again."""
        is_error = isinstance(error, Exception)
        if pushed is not END and (self.retries_failed_item or not is_error):
            self._flow.unpushed.appendleft(pushed)
        elif is_error:
            self._flow.has_gap = True

    def put_back(self, item: object) -> None:
        self._flow.ready.appendleft(item)
        self._flow.given.total -= 1

    def prepare_pass(self) -> None:
        super().prepare_pass()
        self._flow.most = self.items_per_pass()

    def begin_pass(self, restart: bool) -> None:
        self._flow.given.refresh()
        self._flow.is_flushed &= not restart
        super().begin_pass(restart)

    def has_given_all(self) -> bool:
        flow = self._flow
        if flow.ready or flow.unpushed:
            return False
        holds_nothing = type(self).flush is Relay.flush or flow.taken == flow.given.total
        return flow.is_flushed or (holds_nothing and self.source_nodes[0].has_given_all())

    def pass_limit(self) -> Limit | None:
        return None if self.items_per_pass() is None else self._flow.given

    def source_kind(self) -> ItemKind:
        """The `item_kind` of its source."""
        return self.source_nodes[0].item_kind()

    def save_state(self) -> State:
        flow = self._flow
        return {
            "unpushed": list(flow.unpushed),
            "ready": list(flow.ready),
            "taken": flow.taken,
            "given": flow.given.save(),
            "is_flushed": flow.is_flushed,
            "has_gap": flow.has_gap,
            "own": self.state_dict(),
        }

    def load_state(self, state: State) -> None:
        self.load_state_dict(state["own"])
        flow = self._flow
        flow.unpushed, flow.ready = deque(state["unpushed"]), deque(state["ready"])
        flow.taken, flow.is_flushed, flow.has_gap = state["taken"], state["is_flushed"], state["has_gap"]
        flow.given.load(state["given"])

    def restrict_to(self, shard: Shard) -> None:
        self.keep_share(shard)
        flow = self._flow
        flow.unpushed, flow.ready = deque(shard.keep(flow.unpushed)), deque(shard.keep(flow.ready))

    def count_held_rows(self) -> int:
        return count_steps([*self._flow.unpushed, *self._flow.ready, *self.held_items()])

    def save_progress(self, owed_rows: int) -> State:
        owed_items = owed_rows if self.item_kind().is_one_step else 0
        return {"given": self._flow.given.save(owed_items)}

    def take_over(self, restart_count: int, progress: State | None) -> None:
        self.discard_items()  # what it held when it was copied, the first worker has given
        if progress is not None:
            self._flow.given.load(progress["given"])

    def discard_items(self) -> None:
        if not self._flow.is_flushed:
            self._checked(self.flush())
        self._flow.unpushed.clear()
        self._flow.ready.clear()

    def _checked(self, released: Iterable[object]) -> list[object]:
        if type(released) is list:
            return released
        # A batch or a step can be iterated too, which would give its rows or its names in silence.
        if not isinstance(released, Iterable) or isinstance(released, _ITEMS):
            raise TypeError(
                f"{pipe_name(self)} must return a list of the items that it releases, such as [item] or [], "
                f"not a {type(released).__name__}"
            )
        return list(released)


def flow_of(relay: Relay) -> Flow:
    """The items in flight on a pipe."""
    return relay._flow  # noqa: SLF001 - a method would be offered to every user's `Stage`


class HoldingRelay(Relay):
    """A relay whose whole state is the items in `held`."""

    def __init__(self) -> None:
        super().__init__()
        self.held: list[object] = []

    def held_items(self) -> list[object]:
        return self.held

    def keep_share(self, shard: Shard) -> None:
        self.held = shard.keep(self.held)

    def state_dict(self) -> State:
        return {"held": self.held}

    def load_state_dict(self, state: State) -> None:
        self.held = state["held"]
