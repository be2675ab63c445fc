"""How far an actor has got, in a few numbers, so that another can take over from there."""

import itertools
from typing import Any, NamedTuple

from fastrl_lite.agents import EpsilonSelector
from fastrl_lite.data import StepBatch
from fastrl_lite.datapipes.cursor import Cursor
from fastrl_lite.datapipes.graph import walk
from fastrl_lite.datapipes.pipe import Pass
from fastrl_lite.datapipes.runner import Runner
from fastrl_lite.datapipes.sharding import Divided
from fastrl_lite.envs import GymStepper, VectorStepper
from fastrl_lite.envs.seeding import later_seed
from fastrl_lite.pipes import StepBatcher, StoreReader, WindowBatch
from fastrl_lite.pipes.stage import Stage


class Mark(NamedTuple):
    """Where a pipeline would stand if it had taken no step beyond those of the items that have left it."""

    limits: list[tuple[int, int]]  # of each pipe that counts: its total, and its total when the pass began
    places: list[tuple[int, bool]]  # of each cursor
    rows_read: list[tuple[int, bool]]  # of each StoreReader
    history: list[list[int]]
    passes: int


class Progress:
    def __init__(self, runner: Runner) -> None:
        self.runner, self.parts = runner, list(walk(runner.pipe))
        stages = [part for part in self.parts if isinstance(part, Stage)]
        self._after: dict[int, list[Stage]] = {id(part): [] for part in self.parts}
        for stage in stages:
            for part in walk(stage.source_datapipe):
                self._after.setdefault(id(part), []).append(stage)
        self._readers = [part for part in self.parts if isinstance(part, StoreReader)]
        self._with_cursor = [runner, *stages, *(part for part in self.parts if isinstance(part, GymStepper))]
        self.may_block = bool(self._readers)

    def mark(self, recent: int) -> Mark:
        """The mark as of now. A new pass may yet begin before any of the last `recent` items."""
        runner = self.runner
        return Mark(
            [(pipe._pass.total - self._held_after(pipe), pipe._pass.start) for pipe in runner._counted],
            [self._place(owner) for owner in self._with_cursor],
            [(reader._seen, reader._ended) for reader in self._readers],
            list(itertools.islice(reversed(runner._history), recent + 1))[::-1],
            runner._passes,
        )

    def take_over(self, life: int, mark: Mark | None) -> None:
        """Turn an unused copy of the pipeline into one that has new episodes to give, for what is left after `mark`."""
        for part in self.parts:
            if isinstance(part, Divided):
                part._new_life(life)
            elif isinstance(part, EpsilonSelector):
                part.seed, part._envs = later_seed(part.seed, life), {}
            elif isinstance(part, Stage):  # what it held when it was copied, the first life has given
                part._state.logic.flush()
                part._state.ready.clear()
        if mark is None:
            return
        runner = self.runner
        runner.begin()
        for pipe, (total, start) in zip(runner._counted, mark.limits, strict=True):
            pipe._pass = Pass(total, start, resumed=True)
        for owner, place in zip(self._with_cursor, mark.places, strict=True):
            _cursor(owner).taken, _cursor(owner).exhausted = place
        for reader, (seen, ended) in zip(self._readers, mark.rows_read, strict=True):
            reader._seen, reader._ended = seen, ended
            if reader.consume and not getattr(reader.store, "shares_reads", True):
                while seen and (skipped := len(reader.store.read(min(seen, reader.batch_size)))):
                    seen -= skipped
        runner._history.clear()
        runner._history.extend(mark.history)
        runner._passes, runner._items = mark.passes, runner._resumed()

    def _held_after(self, pipe: Any) -> int:
        """The steps that `pipe` has counted, but that wait in a window or a batch further on."""
        held = sum(map(_held, self._after[id(pipe)]))
        if held and not isinstance(pipe, VectorStepper):
            counts_batches = any(isinstance(part, VectorStepper | StepBatcher | StoreReader) for part in walk(pipe))
            return 0 if counts_batches else held
        return held

    def _place(self, owner: Any) -> tuple[int, bool]:
        taken, exhausted = _cursor(owner).taken, _cursor(owner).exhausted
        held = self._held_after(owner) if isinstance(owner, GymStepper) else 0
        while held and taken:  # its source goes round all the envs, those of other actors too
            taken, exhausted = taken - 1, False
            held -= owner._shard.owns(taken % (len(owner._seen.envs) or 1))
        return taken, exhausted


def rows_in(item: Any) -> int:
    """A window counts as one row, the step that it starts from."""
    return len(item) if isinstance(item, StepBatch | WindowBatch) else 1


def _cursor(owner: Any) -> Cursor:
    if isinstance(owner, Runner):
        return owner._cursor
    return owner._state.cursor if isinstance(owner, Stage) else owner._run.cursor


def _held(stage: Stage) -> int:
    logic = vars(stage._state.logic)
    in_windows = sum(map(len, logic.get("steps", {}).values())) + (len(logic["rows"][1]) if logic.get("rows") else 0)
    return in_windows + logic.get("count", 0) + sum(map(rows_in, stage._state.ready))
