"""Timing each pipe of a pipeline."""

import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from fastrl_lite._arguments import check_int
from fastrl_lite._optional import require

if TYPE_CHECKING:
    import pandas


class Stopwatch:
    """A pipe's exclusive time: that in its own hooks, minus that in other pipes' hooks which they call."""

    def __init__(self, running: list["Stopwatch"]) -> None:
        self.seconds = 0.0
        self._running = running  # shared by all, innermost last

    def wrap(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: object) -> object:
            self._running.append(self)
            began = time.perf_counter()
            try:
                return hook(*arguments)
            finally:
                spent = time.perf_counter() - began
                self._running.pop().seconds += spent
                if self._running:
                    self._running[-1].seconds -= spent

        return timed


def profile_table(pipeline: Iterable[object], nodes: Sequence[Any], items: int) -> "pandas.DataFrame":
    """Pull `items` items from `pipeline`, and report the time spent in each of its `nodes`."""
    items = check_int("items", items)
    pd = require("pandas", "pandas")
    running: list[Stopwatch] = []
    watches = [Stopwatch(running) for _ in nodes]
    agents_before = [getattr(node, "agent_seconds", None) for node in nodes]
    try:
        for node, watch in zip(nodes, watches):
            node.outlet.stopwatch = watch
        for _ in itertools.islice(pipeline, items):
            pass
    finally:
        for node in nodes:
            node.outlet.stopwatch = None
    rows = []
    for node, watch, before in zip(nodes, watches, agents_before):
        name = node.describe()[0]["pipe"]
        if before is None:
            rows.append((name, watch.seconds))
        else:
            in_agent = node.agent_seconds - before
            rows += [(f"{name}: envs", watch.seconds - in_agent), (f"{name}: agent", in_agent)]
    table = pd.DataFrame(rows, columns=["pipe", "seconds"])
    return table.assign(share=table.seconds / (table.seconds.sum() or 1))
