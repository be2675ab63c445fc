"""The contract of a pipe. The loader and Ray know a pipeline only as a tree of these nodes.

Our steppers, readers and stages are nodes themselves. Any other pipe gets an adapter that answers for it.

A node keeps its state in attributes and never in a generator, so a `break` or an exception leaves it whole. A pass is
`begin_pass`, then `next_item` until that gives `END`. Take `VectorStepper(n=10).nstep(3)`:

- The stepper gives `END` once its limit is used up. `nstep` then releases its short windows, and gives `END` too.
- Asking again gives `END` again. So a state that is saved at any moment needs no note of whether the pass was over.
- `begin_pass` makes the limit fresh, and nothing else: the envs go on, after a `break` as after the end.

A list has no limit, and cannot go on past its end. `begin_pass(restart=True)` takes it back to its first item.
One rule says who passes `restart` on: **a node that goes on does so only if it has given all that its source gave.**
Until then, its source is in the middle of something. Any other node passes it on always, and drops what it holds from
a source that will now repeat it, just as torch's pipes start afresh at each `iter`.
"""

import dataclasses
import enum
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Final, TypedDict

from fastrl_lite.data.schema import Leaf
from fastrl_lite.datapipes.display import pipe_name
from fastrl_lite.datapipes.graph import depth_first
from fastrl_lite.runtime.sharding import Shard

END: Final = object()

State = dict[str, Any]  # plain data, and rows: see `plain.py`
Setting = bool | int | float | str | None | list["Setting"]


class Description(TypedDict):
    pipe: str
    settings: dict[str, Setting]


@dataclasses.dataclass
class Limit:
    """What a node has counted against its limit for a pass: `total` in its life, and `start` before this pass."""

    total: int = 0
    start: int = 0

    @property
    def used(self) -> int:
        return self.total - self.start

    def refresh(self) -> None:
        self.start = self.total

    def save(self, owed: int = 0) -> list[int]:
        """With `owed`, as if so many had not been counted yet."""
        return [max(self.start, self.total - owed), self.start]

    def load(self, saved: list[int]) -> None:
        self.total, self.start = saved


class ItemKind(enum.Enum):
    """What an item stands for: a `ROW`, a `WINDOW`, `MANY` rows, or `UNKNOWN`. A dict of arrays does not show it."""

    ROW = enum.auto()
    WINDOW = enum.auto()
    MANY = enum.auto()
    UNKNOWN = enum.auto()

    @property
    def is_one_step(self) -> bool:
        return self in (ItemKind.ROW, ItemKind.WINDOW)


class SourceNodes(list["Node"]):
    """Not a plain list, which the graph helpers would take for a second link to the same pipes."""


class Node:
    """One pipe's answers. Each speaks of that pipe alone; the functions below nest them."""

    starts_rows: ClassVar[bool] = False  # whatever feeds it gives no rows: a stepper is fed envs

    def __init__(self) -> None:
        self.source_nodes = SourceNodes()  # `connect` keeps them in line with `list_feeders`
        self._restricted_to = Shard()

    # Passes

    def list_feeders(self) -> list[object]:
        """The pipes, loaders or plain iterables that it reads at present."""
        return []

    def prepare_pass(self) -> None:
        """Get ready to run: the pipeline may have been edited, copied or divided since the last item."""
        shard = self.find_shard()
        if shard != self._restricted_to:
            self.restrict_to(shard)
            self._restricted_to = shard

    def begin_pass(self, restart: bool) -> None:
        """Make limits fresh. With `restart`, also take sources that cannot go on back to their beginning."""
        for source in self.source_nodes:
            source.begin_pass(restart)

    def next_item(self) -> object:
        """The next item, or `END`."""
        raise NotImplementedError

    def goes_on(self) -> bool:
        """Whether a pass that was left unfinished is carried on by the next, even with `restart`."""
        return any(source.goes_on() for source in self.source_nodes)

    def has_given_all(self) -> bool:
        """Whether it is known, without asking, that the next item is `END`."""
        return False

    def pass_limit(self) -> Limit | None:
        """Its limit, if that is fresh at each pass. Workers count the items that they prefetched against it."""
        return None

    def has_limit(self) -> bool:
        """Whether a new pass can give more after `END` with no restart."""
        return self.pass_limit() is not None

    def item_kind(self) -> ItemKind:
        """What each of its items stands for."""
        return ItemKind.UNKNOWN

    def row_leaves(self) -> Sequence[Leaf]:
        """The fields of a row as it entered the pipeline, as far as they are known yet."""
        return [leaf for source in self.source_nodes for leaf in source.row_leaves()]

    # State

    def describe(self) -> list[Description]:
        """Its name and settings, which a chain must share with the one whose state it loads."""
        return [{"pipe": pipe_name(self), "settings": self.describe_settings()}]

    def describe_settings(self) -> dict[str, Setting]:
        return {}

    def save_state(self) -> State:
        """All that it needs to go on exactly. It is serialized at once, so it need not be a copy."""
        return {}

    def load_state(self, state: State) -> None:
        """Called before its sources load theirs."""

    def resume_warnings(self) -> list[str]:
        """What the state that it has just saved leaves out, each by name."""
        return []

    # Workers

    def find_shard(self) -> Shard:
        """Which worker's items pass through it."""
        return max((source.find_shard() for source in self.source_nodes), default=Shard())

    def check_workers(self, workers: int) -> None:
        """Raise if copies of it in so many workers would give wrong rows."""

    def needs_whole_episodes(self) -> bool:
        """Whether it joins rows of an episode. Sources that would deal them out by row then go by episode, or raise."""
        return False

    def note_workers_start(self) -> None:
        """Called in the parent, each time that it is copied to new workers."""

    def restrict_to(self, shard: Shard) -> None:
        """Keep only one worker's share of what it holds."""

    def list_places(self) -> list[object]:
        """The buffers and stores that it reads or writes."""
        return []

    def may_wait(self) -> bool:
        """Whether `next_item` can wait for rows that others have yet to write."""
        return False

    # Taking over from a worker that died

    def count_held_rows(self) -> int:
        """The rows that it has taken in and not passed on."""
        return 0

    def save_progress(self, owed_rows: int) -> State:
        """How far it has got, in a few numbers. The last `owed_rows` of its rows are held further on."""
        return {}

    def take_over(self, restart_count: int, progress: State | None) -> None:
        """Forget what it holds, take other seeds, and go on after `progress` if the dead worker had reported any."""


def walk_nodes(root: Node) -> Iterator[Node]:
    """`root` and all that feed it, once each, and each before its sources."""
    return depth_first(root, lambda node: node.source_nodes)


def list_limits(root: Node) -> list[Limit]:
    limits = (node.pass_limit() for node in walk_nodes(root))
    return [limit for limit in limits if limit is not None]


def has_limits(root: Node) -> bool:
    return any(node.has_limit() for node in walk_nodes(root))


def describe_tree(root: Node) -> list[Description]:
    return [entry for node in walk_nodes(root) for entry in node.describe()]


def save_tree(node: Node, seen: set[int] | None = None) -> State | None:
    """Its state, with those of its sources nested. A node that feeds several is saved where it is first met."""
    seen = set() if seen is None else seen
    if id(node) in seen:
        return None
    seen.add(id(node))
    return {"state": node.save_state(), "sources": [save_tree(source, seen) for source in node.source_nodes]}


def load_tree(node: Node, saved: State | None) -> None:
    if saved is not None:
        node.load_state(saved["state"])
        for source, saved_source in zip(node.source_nodes, saved["sources"], strict=True):
            load_tree(source, saved_source)


def save_tree_progress(root: Node) -> list[State]:
    """The progress of each node of `walk_nodes`, as if no step had been taken beyond those that have left `root`."""
    owed = {id(root): 0}
    progress = []
    for node in walk_nodes(root):
        progress.append(node.save_progress(owed[id(node)]))
        for source in node.source_nodes:
            owed[id(source)] = owed[id(node)] + node.count_held_rows()
    return progress
