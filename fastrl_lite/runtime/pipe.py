"""The contract of a pipe, which is all that the loader and Ray know of one.

A pipe is a `Source`, which has `next_item`, or a `Stage`, which has `push` and `flush`. A chain is one source and the
stages after it, and `_core/chain.pyx` has the loop that drives it. A source such as `zip` owns further chains. All
state is in attributes, and items in flight wait in each pipe's `outlet`, so a `break` or an exception loses nothing.

A pass is `begin_pass`, then items until `END`. Take `VectorStepper(n=10).nstep(3)`: the stepper gives `END` once its
limit is used up, and `nstep` then flushes its short windows. `begin_pass` makes the limit fresh, and the envs go on.
A list cannot go on past its end, so `begin_pass(restart=True)` takes it back to its first item. A stage passes
`restart` on only after it has emitted everything that its source gave.
"""

import dataclasses
import enum
import math
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypedDict

from torch.utils.data import get_worker_info

from fastrl_lite._core.chain import END, Chain, Claim, ItemQueue, Link, Pass
from fastrl_lite._interrupts import deferred
from fastrl_lite._seeding import RankCarrier
from fastrl_lite.data.schema import Leaf
from fastrl_lite.runtime import display
from fastrl_lite.runtime.copies import check_plain_workers
from fastrl_lite.runtime.frameworks import is_framework_resuming
from fastrl_lite.runtime.graph import RunsPipeline, depth_first, pipe_name, sources, walk
from fastrl_lite.runtime.methods import IterDataPipe, PipeMethods
from fastrl_lite.runtime.plain import Setting, State, count_steps
from fastrl_lite.runtime.profiling import Stopwatch, profile_table
from fastrl_lite.runtime.sharding import Shard, demand_whole_episodes, without_ranks
from fastrl_lite.runtime.torch_internals import torch_is_traversing

if TYPE_CHECKING:
    import pandas

__all__ = ["END", "Setting", "State"]


class Description(TypedDict):
    pipe: str
    settings: dict[str, Setting]


class ItemKind(enum.Enum):
    """What each item of a pipe is, so that a later pipe can tell whether a dict of arrays is one row or many.

    `ROW` is a single step, `WINDOW` is one window of `nstep`, and `MANY` is a batch or a list of rows. `UNKNOWN` is the
    default for a pipe that does not say.
    """

    ROW = enum.auto()
    WINDOW = enum.auto()
    MANY = enum.auto()
    UNKNOWN = enum.auto()

    @property
    def is_one_step(self) -> bool:
        return self in (ItemKind.ROW, ItemKind.WINDOW)


class Length(NamedTuple):
    """The size of a whole pass: None where it is unknown, and infinite if the pass has no end."""

    items: float | None = None
    rows: float | None = None


@dataclasses.dataclass(slots=True)
class Limit:
    """What a pipe has counted against its limit for a pass: `total` in its life, and `start` before this pass."""

    total: int = 0
    start: int = 0

    @property
    def used(self) -> int:
        return self.total - self.start

    def save(self, owed: int = 0) -> list[int]:
        """With `owed`, as if so many had not been counted yet."""
        return [max(self.start, self.total - owed), self.start]

    def load(self, saved: list[int]) -> None:
        self.total, self.start = saved


class Outlet(ItemQueue):
    """All that the runtime keeps on one pipe: its items in flight, and how it is connected."""

    def __init__(self) -> None:
        self.shard = Shard()  # whose share it has kept
        self.wrappers: list[Any] = []  # the `IteratorSource` of each input that is not ours
        self.chains: list[Chain] = []  # of a source: one that ends at each input
        self.continues_pass = False  # the next `iter` goes on with this pass, and begins none
        self.is_saving = self.is_loading = False  # with the rest of its chain
        self.is_read_ahead: Callable[[], bool] | None = None  # whether a later `prefetch` is ahead of its own reader
        self.stopwatch: Stopwatch | None = None
        self.home = os.getpid()  # the process that built the pipe
        self.process = 0  # the one in which it was last prepared
        self.claim: Claim | None = None  # of the last loop that read it

    def save(self) -> State:
        counters = {name: getattr(self, name) for name in ("total", "start", "taken", "is_drained", "has_gap")}
        return counters | {"ready": list(self.ready)}

    def load(self, state: State) -> None:
        self.total, self.start, self.taken = state["total"], state["start"], state["taken"]
        self.is_drained, self.has_gap = state["is_drained"], state["has_gap"]
        self.is_loading = False
        self.replace(state["ready"])

    def replace(self, items: list[object]) -> None:
        self.ready.clear()
        self.ready.extend(items)

    def timed(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        return hook if self.stopwatch is None else self.stopwatch.wrap(hook)

    def __reduce__(self) -> tuple[object, ...]:
        return Outlet, (), (self.save(), self.shard, self.wrappers, self.home)

    def __setstate__(self, state: tuple[State, Shard, list[Any], int]) -> None:
        saved, self.shard, self.wrappers, self.home = state
        self.load(saved)


class Node(PipeMethods):
    """The hooks of a pipe or a loader. Each speaks of that one alone, and the functions below combine them."""

    starts_rows: ClassVar[bool] = False  # whatever feeds it gives no rows: a stepper is fed envs
    is_sink: ClassVar[bool] = False  # it writes its rows to the first of `list_places`
    holds_place: ClassVar[bool] = False  # in a list, for the loops that read it. Other loops drive its inputs.
    state_is_progress: ClassVar[bool] = False  # its state is a few numbers and no item, so a copy can take over from it

    def __init__(self) -> None:
        self.outlet = Outlet()

    def __iter__(self) -> Iterator[Any]:
        if is_framework_resuming():
            raise ValueError(
                f"a pipe's state_dict is only its own, so this {pipe_name(self)} would not resume exactly. Use "
                "data_loader(pipe), whose state_dict covers the pipeline"
            )
        return Pass(self._begin_chain)

    def __len__(self) -> int:
        """The number of items in a whole pass. It is a `TypeError` where that is unknown, or has no end."""
        items = self.measure_pass(self.find_shard()).items
        if items is None or items == math.inf:
            cause = "are known only once it is over" if items is None else "have no end"
            raise TypeError(f"this {pipe_name(self)} has no len(): the items of a pass {cause}")
        return int(items)

    def __bool__(self) -> bool:
        return True

    def profile(self, items: int = 1000) -> "pandas.DataFrame":
        """Run so many items, and say where the time went.

        Args:
            items: How many to take from the pipeline, which goes on after them. A pass that ends gives fewer.

        Returns:
            A row for each pipe, from the source on, with `pipe`, `seconds` and `share`. A stepper has one row for its
            envs and one for its agent. A loader has one row, for the time spent waiting for it.
        """
        prepare(self)
        return profile_table(self, list(walk_row_nodes(self))[::-1], items)

    # Passes

    def list_inputs(self) -> list["Node"]:
        """The nodes that it reads at present."""
        return []

    def check_chain(self) -> None:
        """Raise if this pipe would give wrong rows where it stands. It runs before each pass: pipelines get edited."""

    def forget_demand(self) -> None:
        """Stop stepping only the rows that an earlier loop's `Rollouts` asked for."""

    def prepare_pass(self) -> None:
        """Get ready to run: the pipeline may have been edited, copied or divided since the last item."""

    def begin_pass(self, restart: bool) -> None:
        """Make limits fresh. With `restart`, sources that cannot go on, such as lists, may go back to their start."""
        restart = restart and self.has_given_all()
        outlet = self.outlet
        if restart or self.goes_on():
            outlet.start = outlet.total
        outlet.is_drained &= not restart
        for node in self.list_inputs():
            node.begin_pass(restart)

    def has_given_all(self) -> bool:
        """Whether it is known, without asking, that the next item is `END`."""
        return self.outlet.is_drained and not self.outlet.ready

    def goes_on(self) -> bool:
        """Whether it keeps its place when a `header` or a `zip` after it ends a pass early. A list starts again."""
        return True

    def rereads(self) -> bool:
        """Of a chain's first node: whether each pass gives the same rows, so that one can be given up midway."""
        return not self.goes_on()

    def end_pass(self) -> None:
        """Give up the rest of this pass, so that the next begins anew. `rewind` and `start_over` call it."""
        for node in self.list_inputs():
            rewind(node)

    def list_pauses(self) -> list[Callable[[], None]]:
        """What to call as a loop ends, raises or is dropped, so that no thread works on."""
        return []

    def items_per_pass(self) -> int | None:
        """After so many items a pass ends, with no more pulled and no `flush`."""
        return None

    def pass_limit(self) -> Limit | Outlet | None:
        """Its count against a limit that is fresh at each pass. Workers charge what they prefetched to the next."""
        return self.outlet if self.items_per_pass() is not None and self.goes_on() else None

    def has_limit(self) -> bool:
        """Whether a new pass can give more after `END` with no restart."""
        return self.pass_limit() is not None

    def measure_pass(self, shard: Shard) -> Length:
        """The number of items and of rows in a whole pass of the worker `shard`, for `len` and progress bars."""
        return Length()

    def item_kind(self) -> ItemKind:
        """Whether each of its items is one row, a window or many rows, as an `ItemKind`. By default, `UNKNOWN`."""
        return ItemKind.UNKNOWN

    def row_leaves(self) -> Sequence[Leaf]:
        """The fields of a row as it entered the pipeline, as far as they are known yet."""
        return [leaf for node in self.list_inputs() for leaf in node.row_leaves()]

    # Checkpoints

    def describe(self) -> list[Description]:
        """Its name and settings, and those of the pipes that it answers for."""
        return [{"pipe": pipe_name(self), "settings": self.describe_settings()}]

    def describe_settings(self) -> dict[str, Setting]:
        """What a chain must share with this one to load its state."""
        return {}

    def state_dict(self) -> State:
        """What this one pipe needs to go on exactly. A loader's `state_dict` is the checkpoint of a whole chain."""
        return {}

    def load_state_dict(self, state: State, /) -> None:
        """The inverse of `state_dict`."""

    def admit_state(self, state: State, trust: bool) -> State:
        """Check the pickles inside its state, with no change to itself. The result is what it will be given to load."""
        return state

    def check_checkpoint(self) -> list[str]:
        """Raise if a resume would give wrong rows. Returns warnings for a resume that is right but not exact."""
        return []

    # Workers

    def find_shard(self) -> Shard:
        """Which worker's items pass through it."""
        return max((node.find_shard() for node in self.list_inputs()), default=Shard())

    def keep_share(self, shard: Shard) -> None:
        """Drop what is held for other workers, as in `self.held = shard.keep(self.held)`."""

    def check_workers(self, workers: int) -> None:
        """Raise if copies of it in so many workers would give wrong rows."""

    def note_workers_start(self) -> None:
        """Called in the parent, each time that it is copied to new workers."""

    def needs_whole_episodes(self) -> bool:
        """Whether it joins rows of an episode. Readers that would deal them out by row then go by episode, or raise."""
        return False

    def list_places(self) -> list[object]:
        """The buffers and stores that it reads or writes."""
        return []

    # Starting again from a state whose rows have been given already, as when a worker has died

    def held_items(self) -> list[object]:
        """The items that it has taken and will release later."""
        return []

    def may_hold_items(self) -> bool:
        """As `held_items`, but also true where it cannot tell."""
        return bool(self.held_items())

    def discard_items(self) -> None:
        """Drop all the items that it holds."""
        self.outlet.ready.clear()

    def save_progress(self, owed_rows: int) -> State:
        """How far it has got, in a few numbers. The last `owed_rows` of its rows are held further on."""
        return self.state_dict() if self.state_is_progress else {}

    def take_over(self, life: int, progress: State | None) -> None:
        """Go on after `progress`, if there is any, with other seeds for each `life`. Its items have been discarded."""
        if self.state_is_progress and progress is not None:
            self.load_state_dict(progress)

    def _begin_chain(self) -> Chain:
        self.list_inputs()  # for its errors
        with deferred:
            nodes = list(walk_nodes(self))
            if any(node.outlet.is_running for node in nodes):
                raise RuntimeError(
                    "a loop cannot begin while this pipeline is making an item, for another thread or for a caller "
                    "further up. Read it under a lock, or build a pipeline for each thread"
                )
            continues_pass, self.outlet.continues_pass = self.outlet.continues_pass, False
            # A plain DataLoader copies the pipeline for each epoch, so what the parent took would be missing from all.
            if not continues_pass and get_worker_info() and all(node.outlet.process != os.getpid() for node in nodes):
                start_over(list(walk_row_nodes(self)))
            prepare(self, nodes, is_inner=continues_pass)
            chain, claimed = chain_to(self), list_claimed(self)
            if not continues_pass:
                if not start_over_if_moved(claimed):
                    self._end_taken_pass(chain)
                self.begin_pass(restart=True)
            chain.claim, chain.pauses = claim_lists(claimed), [pause for node in nodes for pause in node.list_pauses()]
        return chain

    def _end_taken_pass(self, chain: Chain) -> None:
        """A trainer that knows `len` stops after so many items, and never sees the end of the pass."""
        outlet = self.outlet
        if outlet.total == outlet.start or self.has_given_all():
            return
        producers = [node for node in walk_row_nodes(self) if isinstance(node, Producer)]
        if len(producers) == 1 and not isinstance(self, RunsPipeline) and has_limits(self):
            return  # its next pass is whole anyway
        took_all = outlet.total - outlet.start == self.measure_pass(self.find_shard()).items
        if took_all and (item := chain.next_item()) is not END:
            outlet.ready.appendleft(item)
            outlet.total -= 1


class Pipe(Node, IterDataPipe):
    """A node that is one of torch's datapipes too. `__iter__` comes from `Node`, where torch does not wrap it."""

    def close(self) -> None:
        """Close the envs that this pipeline made."""
        for pipe in walk(self):
            if isinstance(pipe, Pipe):
                pipe.close_own()

    def close_own(self) -> None:
        """Release what this one pipe has opened."""

    def refuse_loading_alone(self) -> None:
        """For `load_state_dict`, where a user would take this pipe's state for that of the chain."""
        if not self.outlet.is_loading:
            raise ValueError(
                f"the state_dict of a {type(self).__name__} holds nothing of the pipes before it, so this chain would "
                "not resume. Wrap it in data_loader, and use that loader's state_dict"
            )

    def __repr__(self) -> str:
        return display.chain_text(self)

    def _repr_html_(self) -> str:
        return display.chain_html(self)

    def __reduce_ex__(self, *protocol: Any, **options: Any) -> Any:
        if torch_is_traversing():  # the only call that a plain DataLoader makes in the parent at each pass
            check_plain_workers()
        return super().__reduce_ex__(*protocol, **options)

    def __getstate__(self) -> dict[str, object]:
        if torch_is_traversing():
            return {"sources": sources(self)}  # torch would pickle every list and dict as well
        return dict(super().__getstate__())


class Producer(Node):
    """The first node of a chain: a source, or a loader."""

    may_interrupt = True  # whether a Ctrl-C that has waited too long may be raised inside `next_item`

    def next_item(self) -> object:
        """The next item, or `END`. After `END` it gives `END` again, until a pass begins."""
        raise NotImplementedError

    def note_copy(self) -> None:
        """Workers are about to run a copy of it. If others have done so before, these must not give the same rows."""

    def find_due_life(self) -> int:
        """In such a later copy, the `life` that it must start before it runs. Otherwise 0."""
        return 0

    def may_wait(self) -> bool:
        """Whether `next_item` can wait for rows that others have yet to write."""
        return False

    def consumes_rows(self) -> bool:
        """Whether a row that it has read is gone from its store, so that it must not be read ahead of time."""
        return False

    def repeats_rows(self) -> bool:
        """Whether `take_over` would still give the rows that followed a checkpoint, as a reader of a file does."""
        return not self.list_inputs()


class Source(Pipe, Producer):
    """A pipe that makes its items, or takes them from the chains that it owns, in `outlet.chains`."""


class ShardedSource(Source):
    """The start of a pipeline's rows, which gives each worker a part of its work."""

    starts_rows = True

    def __init__(self) -> None:
        super().__init__()
        self._shard = Shard()
        self._rank_carrier = RankCarrier()

    def apply_sharding(self, num_of_instances: int, instance_id: int) -> None:
        """Called by a DataLoader in each worker."""
        self._shard = without_ranks(num_of_instances, instance_id)

    def find_shard(self) -> Shard:
        return self._shard


def walk_nodes(root: Node) -> Iterator[Node]:
    """`root` and all that feed it in this process, once each, and each before its inputs."""
    return depth_first(root, operator.methodcaller("list_inputs"))


def walk_row_nodes(root: Node) -> Iterator[Node]:
    """As `walk_nodes`, less a stepper's agent and the pipes that make its envs."""
    return depth_first(root, lambda node: [] if node.starts_rows else node.list_inputs())


def prepare(root: Node, nodes: Sequence[Node] = (), is_inner: bool = False) -> None:
    """Get each node ready to run, sources first. `nodes` spares a second `walk_nodes`.

    An inner loop is that of a third-party pipe over its source. It begins at the outer loop's first pull.
    """
    nodes, process, worker = nodes or list(walk_nodes(root)), os.getpid(), get_worker_info()
    for node in nodes:
        if worker and process not in (node.outlet.home, node.outlet.process):  # a plain DataLoader does not ask
            node.check_workers(worker.num_workers)
        if node.needs_whole_episodes():
            demand_whole_episodes(node, node.find_shard().workers)
    for node in reversed(nodes):
        outlet, shard = node.outlet, node.find_shard()
        node.check_chain()
        if shard != outlet.shard:
            node.keep_share(shard)
            outlet.replace(shard.keep(outlet.ready))
            outlet.shard = shard
    if life := max(node.find_due_life() for node in nodes if isinstance(node, Producer)):
        start_new_episodes(root, life)
    for node in reversed(nodes):
        node.outlet.is_read_ahead = None
        if not is_inner:
            node.forget_demand()
        node.prepare_pass()
        node.outlet.process = process
        limit = node.items_per_pass()
        node.outlet.limit = -1 if limit is None else max(0, limit)
        if isinstance(node, Producer):
            node.outlet.chains = list(map(chain_to, node.list_inputs()))


def chain_to(end: Node) -> Chain:
    """The loop over `end` and the stages before it, back to their source."""
    links: list[Link] = []
    node: Any = end
    while not isinstance(node, Producer):
        links.insert(0, node.make_link())
        (node,) = node.list_inputs()
    return Chain(deferred, node.outlet, node.outlet.timed(node.next_item), node.may_interrupt, links)


def rewind(node: Node) -> None:
    """If it does not go on, drop the rest of its pass, so that the next one starts from the beginning."""
    if not node.goes_on():
        node.discard_items()
        node.outlet.is_drained = True
        node.end_pass()


def start_over(nodes: Sequence[Node]) -> bool:
    """As `rewind`, for whole chains that have lost items of this pass. False if a source goes on, as a stepper does."""
    firsts = [node for node in nodes if node.starts_rows or not any(map(nodes.__contains__, node.list_inputs()))]
    if not all(node.rereads() for node in firsts):
        for node in firsts:
            if node.rereads() and not node.outlet.is_drained:
                raise ValueError(
                    f"another loop has taken items of this pipeline's {pipe_name(node)}, which cannot start again "
                    "beside a source that goes on. Build a pipeline for each loop"
                )
        return False
    for node in reversed(nodes):
        node.discard_items()
        node.outlet.is_drained = True
    for node in firsts:
        node.end_pass()
    return True


def list_claimed(root: Node) -> list[Node]:
    """The nodes that a loop over `root` drives, back to those that hold its places."""
    return list(depth_first(root, lambda node: [] if node.starts_rows or node.holds_place else node.list_inputs()))


def start_over_if_moved(claimed: Sequence[Node]) -> bool:
    """A chain cannot go on after a `break` if another has read its list since."""
    outlets = (node.outlet for node in claimed)
    return any(at.claim and at.claim.is_outdated and not at.is_drained for at in outlets) and start_over(claimed)


def claim_lists(claimed: Sequence[Node]) -> Claim:
    """For a loop that begins now. An earlier one that reads the same list must not go on."""
    claim = Claim()
    for node in claimed:
        if node.outlet.claim and node.holds_place and not node.goes_on():
            node.outlet.claim.is_outdated = True
        node.outlet.claim = claim
    return claim


def has_limits(root: Node) -> bool:
    return any(node.has_limit() for node in walk_nodes(root))


def list_limits(root: Node) -> list[Limit | Outlet]:
    limits = (node.pass_limit() for node in walk_nodes(root))
    return [limit for limit in limits if limit is not None]


def save_nodes(root: Node) -> list[State]:
    """The state of each node of `walk_nodes`. It holds no copies, so it must be serialized at once."""
    states = []
    for node in walk_nodes(root):
        node.outlet.is_saving = True
        try:
            states.append({"own": node.state_dict()} | node.outlet.save())
        finally:
            node.outlet.is_saving = False
    return states


def load_nodes(root: Node, states: Sequence[State | None]) -> None:
    """Each node loads after its inputs. One whose state is None stays as it is."""
    for node, state in reversed(list(zip(walk_nodes(root), states, strict=True))):
        if state is not None:
            node.outlet.is_loading = True
            node.load_state_dict(state["own"])
            node.outlet.load(state)


def save_progress(nodes: Sequence[Node]) -> list[State]:
    """The progress of each of these nodes, as if no step had been taken beyond those that have left the first."""
    owed = {id(nodes[0]): 0}
    progress = []
    for node in nodes:
        outlet, rows = node.outlet, owed[id(node)]
        total = max(outlet.start, outlet.total - rows) if rows and node.item_kind().is_one_step else outlet.total
        rows += count_steps(outlet.ready)
        counters = {"total": total, "start": outlet.start, "is_drained": outlet.is_drained}
        progress.append(counters | {"own": node.save_progress(rows)})
        for source in node.list_inputs():
            owed[id(source)] = rows + count_steps(node.held_items())
    return progress


def take_over(nodes: Sequence[Node], life: int, progress: Sequence[State] | None) -> None:
    """Drop all that these nodes hold, and give new episodes for what is left after `progress`."""
    for position, node in reversed(list(enumerate(nodes))):
        node.discard_items()
        saved, outlet = progress[position] if progress else None, node.outlet
        if saved is not None:
            outlet.total, outlet.start, outlet.is_drained = saved["total"], saved["start"], saved["is_drained"]
        node.take_over(life, saved and saved["own"])


def start_new_episodes(root: Node, life: int) -> None:
    """For a pipeline whose next rows another copy has given already. Limits and agents stay as they are."""
    nodes = list(walk_row_nodes(root))
    take_over(nodes, life, save_progress(nodes))
