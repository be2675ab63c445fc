"""Giving every pipe of a pipeline its node. It is done again before each pass, since pipelines get edited."""

from collections.abc import Iterable

from fastrl_lite.datapipes import iter as pipes
from fastrl_lite.datapipes.graph import sources, walk
from fastrl_lite.datapipes.map import MapDataPipe
from fastrl_lite.datapipes.pipe import Pipe, has_our_iter
from fastrl_lite.datapipes.workarounds import DemuxHub, ForkHub, ForkOutput
from fastrl_lite.runtime import junctions, stand_ins
from fastrl_lite.runtime.adapter import Adapter, Stateful
from fastrl_lite.runtime.node import Node, walk_nodes
from fastrl_lite.runtime.replayed import Replayed
from fastrl_lite.runtime.tapped import Subclassed, Tapped, feeders_of, keeps_nodes_in_workers
from fastrl_lite.runtime.whole_episodes import pass_on_need

_STAND_INS: dict[type, type[Adapter]] = {
    pipes.IterableWrapper: stand_ins.Wrapper,
    pipes.Mapper: stand_ins.Map,
    pipes.Collator: stand_ins.Map,
    pipes.Filter: stand_ins.Filter,
    pipes.Batcher: stand_ins.Batch,
    pipes.UnBatcher: stand_ins.Unbatch,
    pipes.Shuffler: stand_ins.Shuffle,
    pipes.ShardingFilter: stand_ins.ShardFilter,
    pipes.Header: stand_ins.Head,
    pipes.Cycler: stand_ins.Cycle,
    pipes.Zipper: junctions.Zip,
    pipes.Multiplexer: junctions.Mux,
    pipes.Concater: junctions.Concat,
    ForkHub: junctions.Hub,
    DemuxHub: junctions.Hub,
}


def prepare(root: Node) -> None:
    """Connect a pipeline, and get each node ready to run, sources first."""
    connect(root)
    nodes = list(walk_nodes(root))
    for node in nodes:
        pass_on_need(node)
    for node in reversed(nodes):
        node.prepare_pass()


def connect(root: Node) -> None:
    _Connection(root).visit(root)


class _Connection:
    """Adapters hold places and items, so each is kept for as long as its pipe is in the pipeline."""

    def __init__(self, root: Node) -> None:
        self._root = root
        self._visited: set[int] = set()
        self._spare: list[Adapter] = []  # cut off by an edit, though their pipes may turn up again further back
        self._hubs: dict[int, Node] = {}

    def visit(self, node: Node) -> None:
        if id(node) in self._visited:
            return
        self._visited.add(id(node))
        feeders = node.list_feeders()
        if isinstance(node, Subclassed):
            node.source_nodes[:] = [feeder for feeder in feeders if isinstance(feeder, Node)]
        else:
            before = node.source_nodes + [None] * len(feeders)
            node.source_nodes[:] = [self._node_for(feeder, old) for feeder, old in zip(feeders, before)]
        for source in node.source_nodes:
            self.visit(source)

    def _node_for(self, feeder: object, old: Node | None) -> Node:
        kind = self._adapter_class(feeder)
        if old is not None and (old is feeder or (isinstance(old, Adapter) and _fits(old, kind, feeder))):
            node = old
        else:
            if old is not None:
                self._spare += [part for part in walk_nodes(old) if isinstance(part, Adapter)]
            node = self._new_node(feeder, kind)
            if isinstance(node, Replayed) and isinstance(old, Replayed) and not node.taken:
                node.taken = old.taken  # a pipe was put after a list, or taken away
        return self._hubs.setdefault(id(feeder), node) if kind is junctions.Hub else node

    def _new_node(self, feeder: object, kind: type[Adapter] | None) -> Node:
        if kind is None:
            assert isinstance(feeder, Node)
            return feeder
        found = next((spare for spare in self._spare if _fits(spare, kind, feeder)), None)
        if found is None:
            return kind(feeder)
        self._spare = [spare for spare in self._spare if spare is not found]
        return found

    def _adapter_class(self, feeder: object) -> type[Adapter] | None:
        if isinstance(feeder, Node):
            return Subclassed if isinstance(feeder, Pipe) and not has_our_iter(feeder) else None
        if isinstance(feeder, ForkOutput):
            return junctions.Branch if self._has_all_outputs(feeder.main_datapipe) else Tapped
        # Cycles are counted, so that a resume repeats only the last one.
        if type(feeder) is not pipes.Cycler and not isinstance(feeder, ForkHub | DemuxHub) and can_replay(feeder):
            return Replayed
        return _STAND_INS.get(_known_class(feeder), Tapped)

    def _has_all_outputs(self, hub: pipes.IterDataPipe) -> bool:
        """If not, somebody else may be reading the others through torch, and must get the same items."""
        parts = (part for feeder in self._root.list_feeders() for part in walk(feeder))
        outputs = {part.instance_id for part in parts if isinstance(part, ForkOutput) and part.main_datapipe is hub}
        return len(outputs) == hub.num_instances


def _known_class(pipe: object) -> type:
    """A subclass may do anything, unless it leaves the iteration of `Header` or `Cycler` alone."""
    for ours in (pipes.Header, pipes.Cycler):
        if isinstance(pipe, ours) and has_our_iter(pipe) and not isinstance(pipe, Stateful):
            return ours if type(pipe).iterate is ours.iterate else type(pipe)
    return type(pipe)


def _fits(adapter: Adapter, kind: type[Adapter] | None, feeder: object) -> bool:
    return type(adapter) is kind and adapter.pipe is feeder


def can_replay(pipe: object) -> bool:
    """Whether iterating `pipe` again gives the same items, with nothing in it that keeps a place of its own."""
    if isinstance(pipe, Node | ForkOutput) or keeps_nodes_in_workers(pipe):
        return False
    feeders = feeders_of(pipe)
    is_first = not feeders and not sources(pipe)
    if is_first and isinstance(pipe, Stateful) and isinstance(pipe, Iterable) and not isinstance(pipe, MapDataPipe):
        return False  # a source with a state dict is trusted to know its place
    return all(map(can_replay, feeders))
