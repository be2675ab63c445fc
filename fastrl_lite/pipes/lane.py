"""The fast path for single steps, from a stepper through `nstep(n).firstlast()` to a batcher or a sink.

The long way hands each step from pipe to pipe, and builds a `SimpleStep` for each member of each window. A lane does
the work of all those pipes in one loop, on packed steps, with their own windower and their own merging. It steps no
env sooner than they would, and leaves them just as they would have been, so the long way can take over at any row.
It does so for all that is unusual, such as the end of a pass. A pipe between them that runs code of its own on each
step means that there is no lane.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeGuard, TypeVar, cast

from fastrl_lite._interrupts import deferred, permission
from fastrl_lite.data import SimpleStep
from fastrl_lite.data.step import PackedStep
from fastrl_lite.pipes.merging import merge_packed
from fastrl_lite.pipes.nstep import FirstLastMerger, NSkipper, NStepper
from fastrl_lite.pipes.windows import PackedWindow, Window, unpack_window
from fastrl_lite.runtime.node import Node
from fastrl_lite.runtime.node_pipe import Source
from fastrl_lite.runtime.relay import Flow, Relay, flow_of, only_passes_on

NextStep = Callable[[], PackedStep | None]
Pipe = TypeVar("Pipe", bound=Relay)


class Lane:
    """`before` are the flows of the pipes between the stepper and `nstep`, and `after` those from the merger on."""

    def __init__(
        self, next_step: NextStep, before: list[Flow], nstep: NStepper, merger: FirstLastMerger, after: list[Flow]
    ) -> None:
        self._next_step = next_step
        self._before = before
        self._windower, self._nstep = nstep.windower, flow_of(nstep)
        self._merger = merger
        *between, self._taker = after
        # Most books are settled at the end. A limit is kept row by row, since an agent may take a checkpoint.
        self._limited = [flow for flow in between if flow.most is not None]
        self._unlimited = [flow for flow in between if flow.most is None]

    @staticmethod
    def into(taker: Relay, kind: type[Relay]) -> "Lane | None":
        """The lane that ends at this pipe, if the pipe is a plain one of that kind and nothing waits on the way."""
        after = [flow_of(taker)]
        merger = _past_idle_pipes(taker, after)
        if not _is_plain(merger, FirstLastMerger) or not _is_plain(taker, kind):
            return None
        after.insert(0, flow_of(merger))
        nstep = merger.source_nodes[0]
        if not _is_plain(nstep, NStepper) or not _holds_only_steps(nstep):
            return None
        before: list[Flow] = []
        stepper = _past_idle_pipes(nstep, before)
        next_step = stepper.packed_steps() if isinstance(stepper, Source) else None
        if next_step is None or any(flow.most is not None for flow in before):
            return None
        if not all(flow.is_clear() and not flow.ready for flow in before + after):
            return None
        return Lane(next_step, before, nstep, merger, after)

    def run(self, take: Callable[[PackedStep], object], most: int, passes_on: bool) -> int:
        """Hand up to `most` rows to `take`, which stands for the taker's `push`, and return their number.

        With `passes_on`, they count as given by the taker too. A row for which `take` raises is pushed again later.
        """
        most = min([most, *map(Flow.room, self._limited)])
        next_step, push, merger, limited = self._next_step, self._windower.push_packed, self._merger, self._limited
        waiting = cast(Iterable[Window], self._nstep.ready)
        windows: deque[PackedWindow] = deque([*map(SimpleStep.to_record, window)] for window in waiting)
        steps = rows = 0
        row = None  # while it is being taken
        may_force, permission.may_force = permission.may_force, False
        self._nstep.ready.clear()
        try:
            while rows < most:
                if not windows:
                    permission.may_force = may_force  # Ctrl-C may cut an env short, and nothing else
                    step = next_step()
                    permission.may_force = False
                    if step is None:
                        break
                    steps += 1
                    windows += push(step)
                    if not windows:
                        continue
                row = merge_packed(windows[0], merger.gamma)
                if row is None:
                    break
                windows.popleft()
                for flow in limited:
                    flow.count(1, 1)
                take(row)
                row = None
                rows += 1
                if deferred.pressed_at is not None:
                    break
        except Exception:
            if row is None:  # the error is not the taker's, so it may have cost a step
                for flow in (*self._before, self._nstep, *limited, *self._unlimited, self._taker):
                    flow.has_gap = True
            raise
        finally:
            permission.may_force = False
            self._nstep.ready += map(unpack_window, windows)
            self._settle(steps, rows, row, passes_on)
            permission.may_force = may_force
        return rows

    def _settle(self, steps: int, rows: int, refused: PackedStep | None, passes_on: bool) -> None:
        merged = rows
        if refused is not None:
            self._taker.unpushed.append(SimpleStep.from_record(*refused))
            self._taker.is_flushed = False
            merged += 1
        for flow in self._before:
            flow.count(steps, steps)
        self._nstep.count(steps, merged)
        for flow in self._unlimited:
            flow.count(merged, merged)
        self._taker.count(rows, rows if passes_on else 0)


def _is_plain(node: Node, kind: type[Pipe]) -> TypeGuard[Pipe]:
    """Whether its `push` is that of this very class, and so one whose work a lane does."""
    return type(node) is kind and "push" not in vars(node)


def _past_idle_pipes(start: Node, flows: list[Flow]) -> Node:
    """The first node before `start` that does something to a step. The flows of those between go first in `flows`."""
    node = start.source_nodes[0]
    while isinstance(node, Relay) and (only_passes_on(node) or _skips_nothing(node)):
        flows.insert(0, flow_of(node))
        node = node.source_nodes[0]
    return node


def _skips_nothing(node: Node) -> bool:
    return _is_plain(node, NSkipper) and node.n == 1 and not node.accumulate


def _holds_only_steps(nstep: NStepper) -> bool:
    flow = flow_of(nstep)
    return flow.is_clear() and not nstep.windower.holds_batch and all(type(window) is tuple for window in flow.ready)
