"""One process's run of a pipeline, pass by pass. Each loader, worker and Ray actor has one."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Protocol, runtime_checkable

import torch
from torch.utils.data import default_collate

from fastrl_lite._arguments import check_optional_int
from fastrl_lite._seeding import load_global_generators, save_global_generators
from fastrl_lite.datapipes.graph import walk
from fastrl_lite.datapipes.workarounds import TorchShuffler, pending_shuffle_seed, set_shuffle_seed
from fastrl_lite.runtime.connect import connect, prepare
from fastrl_lite.runtime.demand import Demand
from fastrl_lite.runtime.node import (
    END,
    Description,
    ItemKind,
    Limit,
    Node,
    State,
    describe_tree,
    has_limits,
    list_limits,
    load_tree,
    save_tree,
    save_tree_progress,
    walk_nodes,
)
from fastrl_lite.runtime.relay import HoldingRelay
from fastrl_lite.runtime.sharding import dividers
from fastrl_lite.runtime.whole_episodes import pass_on_need

_HISTORY = 1024  # items; far more than a loader prefetches

Collate = Callable[[Any], object]


@runtime_checkable
class Shuffler(Protocol):
    """What torch's DataLoader takes for one."""

    def set_shuffle(self, shuffle: bool, /) -> object: ...

    def set_seed(self, seed: int, /) -> object: ...


class Root(HoldingRelay):
    """The root of the tree. It batches and collates as torch's DataLoader does."""

    def __init__(
        self, pipe: Iterable[object], batch_size: int | None, drop_last: bool, collate: Collate | None
    ) -> None:
        super().__init__()
        self.pipe = pipe
        self.batch_size = check_optional_int("batch_size", batch_size)
        self.drop_last = bool(drop_last)
        self.collate: Collate | None = collate or (default_collate if batch_size else None)

    def push(self, item: object) -> list[object]:
        if self.batch_size is None:
            return [self.collate(item) if self.collate else item]
        if len(self.held) + 1 < self.batch_size:
            self.held.append(item)
            return []
        return self._collated([*self.held, item])

    def flush(self) -> list[object]:
        if self.drop_last:
            self.held = []
        return self._collated(self.held) if self.held else []

    def _collated(self, items: list[object]) -> list[object]:
        assert self.collate is not None
        try:
            batch = self.collate(items)
        except Exception:
            self.held = []  # or every later batch would fail too
            raise
        self.held = []
        return [batch]

    def list_feeders(self) -> list[object]:
        return [self.pipe]

    def item_kind(self) -> ItemKind:
        return self.source_kind() if self.batch_size is None else ItemKind.MANY

    def describe(self) -> list[Description]:
        return [{"pipe": "data_loader", "settings": {"batch_size": self.batch_size, "drop_last": self.drop_last}}]


class Runner:
    def __init__(
        self,
        pipe: Iterable[object],
        batch_size: int | None = None,
        drop_last: bool = False,
        collate_fn: Collate | None = None,
    ) -> None:
        if not isinstance(pipe, Iterable):
            raise TypeError(f"pipe must be iterable, not a {type(pipe).__name__}")
        self.pipe = pipe
        self.root = Root(pipe, batch_size, drop_last, collate_fn)
        self.shuffle_seed: int | None = None  # workers and resumed runs must shuffle alike
        self.is_exhausted = True  # the pipeline has given its last item, or not yet its first
        self._restarts = -1
        self._has_failed = False
        self._limits: list[Limit] = []
        self._history: deque[list[int]] = deque(maxlen=_HISTORY)  # the limits' totals after each item

    def nodes(self) -> list[Node]:
        connect(self.root)
        return list(walk_nodes(self.root))

    def describe(self) -> list[Description]:
        connect(self.root)
        return describe_tree(self.root)

    def has_limits(self) -> bool:
        connect(self.root)
        return has_limits(self.root)

    def make_demand(self) -> Demand:
        connect(self.root)
        return Demand(self.root)

    def check_workers(self, workers: int) -> None:
        dividers(self.pipe)
        for node in self.nodes():
            node.check_workers(workers)
            pass_on_need(node, workers)

    def has_given_all(self) -> bool:
        return self.is_exhausted or self.root.has_given_all()

    def begin(self, restart: bool, undelivered: int = 0) -> None:
        """Start a pass. The last `undelivered` items have reached nobody yet, and count against its limits."""
        self._prepare()
        self._restarts += restart
        self._seed_shufflers()
        self.root.begin_pass(restart)
        self.is_exhausted = self._has_failed = False
        if undelivered and self._history:
            totals = self._history[max(0, len(self._history) - undelivered - 1)]
            if len(totals) == len(self._limits):  # or else the pipeline has been edited
                for limit, total in zip(self._limits, totals):
                    limit.start = total
        else:
            self._history.append([limit.total for limit in self._limits])

    def next_item(self) -> object:
        """The next item, or `END`. An error ends the pass; Ctrl-C does not."""
        if self._has_failed or self.is_exhausted:
            return END
        try:
            item = self.root.next_item()
        except Exception as error:
            self._has_failed = True
            if isinstance(error, StopIteration):  # the caller's loop would take it for the end
                raise RuntimeError("a pipe of this pipeline raised StopIteration") from error
            raise
        if item is END:
            self.is_exhausted = True
        else:
            self._history.append([limit.total for limit in self._limits])
        return item

    def save(self) -> tuple[State, list[str]]:
        """The state, which must be serialized at once, and what it leaves out."""
        self._prepare()
        state = {
            "pipes": save_tree(self.root),
            "position": self._position(_HISTORY),
            "pending_seeds": list(map(pending_shuffle_seed, self._torch_shufflers())),
            "generators": save_global_generators(),  # agents and envs draw from these as often as from their own
        }
        return state, [warning for node in walk_nodes(self.root) for warning in node.resume_warnings()]

    def load(self, state: State) -> None:
        self._prepare()
        self._set_position(state["position"])
        self._has_failed = False
        if self.shuffle_seed is not None:
            self._seed_shufflers()
        load_tree(self.root, state["pipes"])
        for shuffler, seed in zip(self._torch_shufflers(), state["pending_seeds"]):
            set_shuffle_seed(shuffler, seed)
        self._prepare()
        load_global_generators(state["generators"])

    def save_progress(self, undelivered: int) -> State:
        """Enough for a copy to take over. A new pass may yet begin before any of the last `undelivered` items."""
        return {"pipes": save_tree_progress(self.root), "position": self._position(undelivered + 1)}

    def take_over(self, restart_count: int, progress: State | None) -> None:
        """Turn an unused copy of a pipeline into one that gives new episodes for what is left after `progress`."""
        self._prepare()
        for position, node in enumerate(self.nodes()):
            node.take_over(restart_count, progress and progress["pipes"][position])
        if progress is not None:
            self._set_position(progress["position"])
            self._seed_shufflers()
        self._prepare()

    def _prepare(self) -> None:
        prepare(self.root)
        self._limits = list_limits(self.root)

    def _position(self, history: int) -> State:
        return {
            "is_exhausted": self.is_exhausted,
            "restarts": self._restarts,
            "shuffle_seed": self.shuffle_seed,
            "history": list(itertools.islice(reversed(self._history), history))[::-1],
        }

    def _set_position(self, position: State) -> None:
        self.is_exhausted = position["is_exhausted"]
        self._restarts = position["restarts"]
        self.shuffle_seed = position["shuffle_seed"]
        self._history = deque(position["history"], maxlen=_HISTORY)

    def _seed_shufflers(self) -> None:
        for pipe in walk(self.pipe):
            if isinstance(pipe, Shuffler):
                if self.shuffle_seed is None:
                    self.shuffle_seed = int(torch.randint(2**62, ()))
                pipe.set_seed(self.shuffle_seed + max(0, self._restarts))

    def _torch_shufflers(self) -> list[TorchShuffler]:
        return [pipe for pipe in walk(self.pipe) if isinstance(pipe, TorchShuffler)]
