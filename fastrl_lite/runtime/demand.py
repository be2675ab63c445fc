"""Stepping only the rows that are asked for, so that none of them is older than the request.

Left alone, a `VectorStepper` steps a whole batch and a loader's workers run ahead. Whoever wants fresh rows says how
many it still lacks before each pull, and goes on pulling until no item waits on the way. A loader divides that number
among its workers. Each steps its share, whatever its pipes make of the rows, and if they drop some it is asked again.
"""

from collections.abc import Iterator

from fastrl_lite.runtime.graph import pipe_name
from fastrl_lite.runtime.pipe import Node


class OnDemand:
    """A stepper or a loader. The defaults suit one that takes a single step for each item."""

    def steps_on_demand(self) -> bool:
        return True

    def ask_for_rows(self, rows: int | None, exact: bool = False) -> None:
        """Step no more than so many rows need, or with None as usual. A pull that finds no item always steps.

        With `exact`, the last call steps only some of the envs, where they can be stepped apart.
        """

    def has_items_waiting(self) -> bool:
        """Whether it has stepped rows that are not in its outlet yet."""
        return False

    def count_given_rows(self) -> int:
        """In this process. Only its growth means anything."""
        return 0

    def count_envs(self) -> int | None:
        """Over all workers, if that is known."""
        return None


class Demand:
    """What lies between a node and its one source. It holds until the pipeline is edited."""

    def __init__(self, node: Node) -> None:
        self._between: list[Node] = []
        while not node.starts_rows and len(inputs := node.list_inputs()) == 1:
            self._between.append(node := inputs[0])
        self.is_heeded = isinstance(node, OnDemand) and node.steps_on_demand()
        self.source = node if isinstance(node, OnDemand) and self.is_heeded else OnDemand()
        self._queues = [node.outlet.ready for node in self._between]

    def has_items_waiting(self) -> bool:
        return self.source.has_items_waiting() or any(self._queues)

    def pulls_for(self, rows: int, exact: bool) -> Iterator[None]:
        """Yields whenever the node should be pulled, until its source has stepped so many rows and no item waits."""
        source = self.source
        enough = source.count_given_rows() + rows
        try:
            while source.count_given_rows() < enough or self.has_items_waiting():
                source.ask_for_rows(enough - source.count_given_rows(), exact)
                yield
        finally:
            source.ask_for_rows(None)
        self.refuse_held_rows()

    def refuse_held_rows(self) -> None:
        """Call it when a demand has been met."""
        for node in self._between:
            if node.held_items():
                raise ValueError(
                    f"{pipe_name(node)} holds rows as a rollout ends, which would be older than the rest of the next "
                    "one. Put it after the rollouts, or use batch_steps if old rows will do."
                )


def divide_rows(rows: int, envs: list[int], first: int) -> list[int]:
    """A share for each worker, by its number of `envs`. What is left over goes in whole calls, from `first` on."""
    calls, rest = divmod(rows, sum(envs))
    shares = [calls * count for count in envs]
    for worker in (*range(first, len(envs)), *range(first)):
        more = min(rest, envs[worker])
        shares[worker] += more
        rest -= more
    return shares
