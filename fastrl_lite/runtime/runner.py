"""One process's run of a pipeline, pass by pass. Each loader, worker and Ray actor has one."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate

from fastrl_lite._arguments import check_optional_int
from fastrl_lite._holders import Local
from fastrl_lite._seeding import load_global_generators, save_global_generators
from fastrl_lite.runtime.graph import RunsPipeline, pipe_name, walk
from fastrl_lite.runtime.pipe import (
    END,
    Description,
    ItemKind,
    Length,
    Node,
    Producer,
    chain_to,
    claim_lists,
    list_claimed,
    list_limits,
    load_nodes,
    prepare,
    save_nodes,
    save_progress,
    start_new_episodes,
    start_over_if_moved,
    take_over,
    walk_nodes,
    walk_row_nodes,
)
from fastrl_lite.runtime.plain import State
from fastrl_lite.runtime.sharding import Shard, count_batches, demand_whole_episodes, dividers
from fastrl_lite.runtime.stage import Stage

_HISTORY = 1024  # items; far more than a loader prefetches

Collate = Callable[[Any], object]


class Root(Stage):
    """The last node of a loader's pipeline. It batches and collates as torch's DataLoader does."""

    def __init__(
        self, pipe: Iterable[object], batch_size: int | None, drop_last: bool, collate: Collate | None
    ) -> None:
        super().__init__(pipe)
        self.batch_size = check_optional_int("batch_size", batch_size)
        self.drop_last = bool(drop_last)
        self.collate_fn: Collate | None = collate or (default_collate if batch_size else None)
        self.held: list[object] = []

    def push(self, item: object) -> Sequence[object]:
        if self.batch_size is None:
            return (self.collate_fn(item) if self.collate_fn else item,)
        self.held.append(item)
        return () if len(self.held) < self.batch_size else self._take_batch()

    def flush(self) -> Sequence[object]:
        if self.drop_last:
            self.held = []
        return self._take_batch() if self.held else ()

    def _take_batch(self) -> Sequence[object]:
        assert self.collate_fn is not None
        items, self.held = self.held, []  # first, so that one bad item does not fail later batches
        return (self.collate_fn(items),)

    def item_kind(self) -> ItemKind:
        return self.source_kind() if self.batch_size is None else ItemKind.MANY

    def measure_pass(self, shard: Shard) -> Length:
        items, rows = self.source_length(shard)
        if self.batch_size is None:
            return Length(items, None if self.collate_fn else rows)
        return Length(count_batches(items, self.batch_size, self.drop_last))

    def describe(self) -> list[Description]:
        return [{"pipe": "data_loader", "settings": {"batch_size": self.batch_size, "drop_last": self.drop_last}}]

    def held_items(self) -> list[object]:
        return self.held

    def keep_share(self, shard: Shard) -> None:
        self.held = shard.keep(self.held)

    def discard_items(self) -> None:
        self.held = []
        super().discard_items()

    def state_dict(self) -> State:
        return {"held": self.held}

    def load_state_dict(self, state: State) -> None:
        self.held = state["held"]


class Restart(NamedTuple):
    """The part of a loaded state that must start new episodes: all that feeds these positions of `Runner.nodes`."""

    positions: list[int]
    life: int


class Runner:
    """A pipeline with a `Root`, and its place among passes."""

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
        self._chain: Local[Any] = Local(list)
        self._limits: list[Any] = []
        self._history: deque[list[int]] = deque(maxlen=_HISTORY)  # the limits' totals after each item

    def nodes(self) -> list[Node]:
        return list(walk_nodes(self.root))

    def producers(self) -> list[Producer]:
        """The first node of each chain of rows."""
        return [node for node in walk_row_nodes(self.root) if isinstance(node, Producer)]

    def describe(self) -> list[Description]:
        return [entry for node in self.nodes() for entry in node.describe()]

    def check_workers(self, workers: int) -> None:
        dividers(self.pipe)
        for node in self.nodes():
            node.check_workers(workers)
            if node.needs_whole_episodes():
                demand_whole_episodes(node, max(workers, node.find_shard().workers))

    def note_workers_start(self, resumes: bool) -> None:
        """Steppers count their copies where a sink would store the same rows again."""
        if any(node.is_sink for node in self.nodes()):
            for producer in self.producers():
                producer.note_copy()
        for node in [] if resumes else self.nodes():
            node.note_workers_start()

    def has_given_all(self) -> bool:
        return self.is_exhausted or self.root.has_given_all()

    def begin(self, restart: bool, undelivered: int = 0) -> None:
        """Start a pass. The last `undelivered` items have reached nobody yet, and count against its limits."""
        self._prepare()
        claimed = list_claimed(self.root)
        restart |= start_over_if_moved(claimed)
        self._restarts += restart
        self._seed_shufflers()
        self.root.begin_pass(restart)
        self._chain.value.claim = claim_lists(claimed)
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
            item = self._chain.value.next_item()
        except Exception:
            self._has_failed = True
            raise
        if item is END:
            self.is_exhausted = True
        else:
            self._history.append([limit.total for limit in self._limits])
        return item

    def check_checkpoint(self) -> list[str]:
        """Raise if this pipeline cannot be resumed. A stepper answers for its agent and for what makes its envs."""
        return [warning for node in walk_row_nodes(self.root) for warning in node.check_checkpoint()]

    def count_stored_rows(self) -> list[int | None]:
        """For each of `nodes` that is a sink, how many rows its target has had, if it can tell."""
        return [getattr(node.list_places()[0], "total_added", None) if node.is_sink else None for node in self.nodes()]

    def plan_restart(self, stored_then: Sequence[int | None]) -> Restart | None:
        """What must start anew, since a sink's target has had other rows than at the checkpoint. It may refuse."""
        pipes, stored = self.nodes(), self.count_stored_rows()
        moved = {at: now for at, (then, now) in enumerate(zip(stored_then, stored)) if then not in (None, now)}
        for position, now in moved.items():
            for node in walk_row_nodes(pipes[position]):
                if isinstance(node, Producer) and node.repeats_rows():
                    raise ValueError(
                        f"the target of this pipeline's sink had had {stored_then[position]} rows at the checkpoint, "
                        f"and now {now}, so its {pipe_name(node)} would store some twice or never. Restore the target "
                        "as it was at the checkpoint, or start again without the state_dict"
                    )
        return Restart(list(moved), 2**32 + sum(now or 0 for now in moved.values())) if moved else None

    def restart(self, restart: Restart) -> None:
        pipes = self.nodes()
        for position in restart.positions:  # a sink keeps what it has stored already
            node = pipes[position]
            start_new_episodes(node.list_inputs()[0] if node.is_sink else node, restart.life)
        self._prepare()

    def save(self) -> State:
        """The state, which must be serialized at once."""
        self._prepare()
        return {
            "pipes": save_nodes(self.root),
            "position": self._position(_HISTORY),
            "generators": save_global_generators(),  # agents and envs draw from these as often as from their own
        }

    def load(self, state: State, load: Callable[[Node, Any], None] = load_nodes) -> None:
        self._prepare()
        self._set_position(state["position"])
        self._has_failed = False
        if self.shuffle_seed is not None:
            self._seed_shufflers()
        load(self.root, state["pipes"])
        self._prepare()
        for node in self.nodes():
            if isinstance(node, RunsPipeline):  # it is in this pass, and the next one begins as usual
                node.outlet.continues_pass = False
        self._chain.value.claim = claim_lists(list_claimed(self.root))
        load_global_generators(state["generators"])

    def save_progress(self, undelivered: int) -> State:
        """Enough for a copy to take over. A new pass may yet begin before any of the last `undelivered` items."""
        return {"pipes": save_progress(self.nodes()), "position": self._position(undelivered + 1)}

    def find_irreplaceable(self) -> str | None:
        """The name of a pipe that holds rows which no copy would get from `take_over`. Steppers just make others."""
        for node in walk_row_nodes(self.root):
            behind = walk_row_nodes(node) if node.outlet.ready or node.may_hold_items() else ()
            if any(isinstance(source, Producer) and source.repeats_rows() for source in behind):
                return pipe_name(node)
        return None

    def take_over(self, life: int, progress: State | None) -> None:
        """Turn an unused copy of a pipeline into one that gives new episodes for what is left after `progress`."""
        self._prepare()
        take_over(self.nodes(), life, progress["pipes"] if progress else None)
        if progress is not None:
            self._set_position(progress["position"])
            self._seed_shufflers()
        self._prepare()

    def _prepare(self) -> None:
        prepare(self.root)
        chain = chain_to(self.root)
        chain.claim = getattr(self._chain.value, "claim", None)
        self._chain.value, self._limits = chain, list_limits(self.root)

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
        pipes: Iterable[Any] = walk(self.pipe)
        for pipe in pipes:
            if hasattr(type(pipe), "set_shuffle") and hasattr(type(pipe), "set_seed"):  # as torch's DataLoader tells
                if self.shuffle_seed is None:
                    self.shuffle_seed = int(torch.randint(2**62, ()))
                pipe.set_seed(self.shuffle_seed + max(0, self._restarts))
