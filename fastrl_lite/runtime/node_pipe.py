"""Pipes that are nodes themselves, and how a `for` loop runs one."""

from collections.abc import Iterator
from typing import Any, Protocol

from fastrl_lite._interrupts import deferred
from fastrl_lite.datapipes.pipe import Pipe
from fastrl_lite.runtime.connect import prepare
from fastrl_lite.runtime.node import END, Node
from fastrl_lite.runtime.sharding import Shard


class Giver(Protocol):
    def next_item(self) -> object: ...

    def put_back(self, item: object) -> None:
        """Undo the last `next_item`."""


def deliver(giver: Giver) -> object:
    """The next item, or `END`. Ctrl-C waits until every pipe is between two items, and the item is kept for later."""
    item = END
    try:
        with deferred:
            item = giver.next_item()
    except BaseException:
        if item is not END:
            giver.put_back(item)
        raise
    return item


class NodePipe(Pipe, Node):
    """A pipe that goes on where it stopped."""

    def put_back(self, item: object) -> None:
        raise NotImplementedError

    def goes_on(self) -> bool:
        return True

    def iterate(self) -> Iterator[Any]:
        with deferred:
            prepare(self)
            self.begin_pass(restart=True)
        while True:
            item = self.next_item() if deferred.is_active() else deliver(self)
            if item is END:
                return
            yield item


class Source(NodePipe):
    """The start of a pipeline, which gives each worker a part of its work."""

    starts_rows = True
    seed: int | None = None

    def __init__(self) -> None:
        Node.__init__(self)
        self._shard = Shard()

    def apply_sharding(self, num_of_instances: int, instance_id: int) -> None:
        """Called by a DataLoader in each worker."""
        self._shard = Shard(num_of_instances, instance_id)

    def find_shard(self) -> Shard:
        return self._shard

    def copies_repeat(self) -> bool:
        """Whether two copies of this source would give the same rows."""
        return False

    def rows_per_pass(self) -> int | None:
        """Over all workers, if that is known."""
        return None
