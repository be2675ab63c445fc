"""Skipping, windows and first-last merging."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from fastrl_lite._arguments import check_float, check_int
from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.datapipes.pipe import method
from fastrl_lite.episodes.rules import follows
from fastrl_lite.episodes.window_batch import WindowBatch
from fastrl_lite.pipes.items import as_batch
from fastrl_lite.pipes.marks import ends_of, marks_of
from fastrl_lite.pipes.merging import merge, merge_steps
from fastrl_lite.pipes.overlap import MERGED_AGAIN, OverlapAlarm
from fastrl_lite.pipes.skips import ANY_STRIDE, Skips, is_kept
from fastrl_lite.pipes.upstream import gathers_stored_rows, has_foreign_pipe, is_fed_by_steppers, upstream
from fastrl_lite.pipes.windows import Windower, follows_over_jump
from fastrl_lite.runtime import Stage
from fastrl_lite.runtime.node import ItemKind, Setting, State
from fastrl_lite.runtime.sharding import Shard


class _WindowStage(Stage):
    """A pipe that holds the rows of open windows."""

    def __init__(self, pipe: Iterable[object], n: int, is_sliding: bool) -> None:
        super().__init__(pipe)
        self.n = check_int("n", n)
        self._windower = Windower(self.n, is_sliding)

    def check_chain(self) -> None:
        super().check_chain()
        self._windower.n = self.n
        self._windower.skips = _skips_before(self)
        self._windower.envs_keep_order = not gathers_stored_rows(self)  # an env's episodes then overtake each other

    @property
    def windower(self) -> Windower:
        return self._windower

    def needs_whole_episodes(self) -> bool:
        return self.joins_rows()

    def joins_rows(self) -> bool:
        """Whether a window can have more than one row."""
        return self.n > 1

    def after_gap(self) -> Iterable[object]:
        return self.flush()

    def held_items(self) -> list[object]:
        return list(self._windower.held())

    def keep_share(self, shard: Shard) -> None:
        self._windower.hold(shard.keep(self._windower.held()))

    def state_dict(self) -> State:
        return {"held": self._windower.held()}

    def load_state_dict(self, state: State) -> None:
        self._windower.hold(state["held"])


@method("nskip")
class NSkipper(_WindowStage):
    """Keeps an episode's first step, its last, and those whose `step_n` is a multiple of `n`.

    With `accumulate`, a kept step is merged with those dropped just before it. Without, their rewards are lost.
    """

    _alarm: OverlapAlarm | None = None

    def __init__(self, pipe: Iterable[object], n: int = 1, accumulate: bool = False, gamma: float = 0.99) -> None:
        super().__init__(pipe, n, is_sliding=False)
        self.accumulate = bool(accumulate)
        self.gamma = check_float("gamma", gamma, 0, 1)
        self.check_chain()

    def check_chain(self) -> None:
        super().check_chain()
        if any(isinstance(pipe, NStepper) for pipe in upstream(self)):
            raise ValueError("NSkipper cannot come after NStepper: skip first, as in pipe.nskip(...).nstep(...)")
        if self.accumulate:
            _check_gamma(self)
        self._alarm = overlap_alarm(self)

    def joins_rows(self) -> bool:
        return self.accumulate and self.n > 1

    def push(self, item: object) -> Sequence[object]:
        if self.accumulate:
            return [merge(window, self.gamma, self._alarm) for window in self._windower.push(item)]
        if type(item) is SimpleStep and not item.is_collated:
            return (item,) if _keeps_step(item, self.n) else ()
        batch = as_batch(item)
        kept = batch[_kept_rows(batch, self.n)] if len(batch) else batch
        return (kept,) if len(kept) else ()

    def flush(self) -> Sequence[object]:
        return [merge(window, self.gamma, self._alarm) for window in self._windower.flush()]

    def item_kind(self) -> ItemKind:
        return self.source_kind()

    def describe_settings(self) -> dict[str, Setting]:
        return {"n": self.n, "accumulate": self.accumulate, "gamma": self.gamma}


def _keeps_step(step: SimpleStep, n: int) -> bool:
    if n == 1 and "step_n" in step:
        return True
    schema, record = step.to_record()
    marks = marks_of(schema)
    marks.check_can_skip()
    _, step_n, _, terminated, truncated = marks.read(record)
    return bool(is_kept(step_n, bool(terminated or truncated), n))


def _kept_rows(batch: StepBatch, n: int) -> np.ndarray:
    rows = batch.to_rows()
    marks_of(rows.schema).check_can_skip()
    return np.asarray(is_kept(rows.numbers("step_n", np.int64), ends_of(rows), n))


@method("nstep")
class NStepper(_WindowStage):
    """One window starting at every step, of up to `n` steps of one episode.

    Single steps give tuples, and batches a `WindowBatch`. An episode's end, a gap in it, or the source's end releases
    shorter ones.
    """

    def __init__(self, pipe: Iterable[object], n: int = 1) -> None:
        super().__init__(pipe, n, is_sliding=True)
        self.check_chain()

    def check_chain(self) -> None:
        super().check_chain()
        if self.n > 1 and any(isinstance(pipe, NStepper) and pipe.n > 1 for pipe in upstream(self)):
            raise ValueError("NStepper cannot come after another NStepper: overlapping rows would count rewards twice")

    def push(self, item: object) -> Sequence[object]:
        return self._windower.push(item)

    def flush(self) -> Sequence[object]:
        return self._windower.flush()

    def item_kind(self) -> ItemKind:
        kind = self.source_kind()
        return ItemKind.WINDOW if kind is ItemKind.ROW else kind

    def describe_settings(self) -> dict[str, Setting]:
        return {"n": self.n}


class _WindowReader(Stage):
    """A pipe that turns windows back into rows, and holds nothing."""

    def item_kind(self) -> ItemKind:
        kind = self.source_kind()
        return ItemKind.ROW if kind is ItemKind.WINDOW else kind

    def state_dict(self) -> State:
        return {}


@method("firstlast")
class FirstLastMerger(_WindowReader):
    """One row a window, with its discounted reward and the `discount` that bootstrapping from its end needs.

    Every `next_*` field, the end flags and `total_reward` come from the last step, and all else from the first.
    """

    _alarm: OverlapAlarm | None = None
    _skips = Skips()

    def __init__(self, pipe: Iterable[object], gamma: float = 0.99) -> None:
        super().__init__(pipe)
        self.gamma = check_float("gamma", gamma, 0, 1)
        self.check_chain()

    def check_chain(self) -> None:
        _check_gamma(self)
        self._alarm = overlap_alarm(self)
        self._skips = _skips_before(self)

    def push(self, item: object) -> Sequence[object]:
        if type(item) is tuple and item and type(item[0]) is SimpleStep:  # once a step, so it takes the short way
            return (merge_steps(item, self.gamma, self._alarm),)
        window = _as_window(item)
        if window is None:
            return (item,)
        if isinstance(window, list):  # from a DataLoader, or from `.batch` by mistake
            _check_is_window(window, self._skips)
        return (merge(window, self.gamma, self._alarm),)

    def describe_settings(self) -> dict[str, Setting]:
        return {"gamma": self.gamma}


@method("flatten_nstep")
class NStepFlattener(_WindowReader):
    """The steps of each window in turn."""

    def __init__(self, pipe: Iterable[object]) -> None:
        super().__init__(pipe)

    def push(self, item: object) -> Sequence[object]:
        window = _as_window(item)
        if isinstance(window, WindowBatch):
            return (window.flatten(),)
        return (item,) if window is None else window


def merging_gammas(stage: Stage) -> list[float]:
    """The gamma of each pipe before `stage` that merges several steps into a row."""
    gammas = []
    for pipe in upstream(stage):
        if isinstance(pipe, NSkipper) and pipe.joins_rows():
            gammas.append(pipe.gamma)
        elif isinstance(pipe, FirstLastMerger):
            steppers = [part for part in upstream(pipe) if isinstance(part, NStepper)]
            if not steppers or any(stepper.joins_rows() for stepper in steppers):
                gammas.append(pipe.gamma)
    return gammas


def _skips_before(stage: Stage) -> Skips:
    skippers = [pipe for pipe in upstream(stage) if isinstance(pipe, NSkipper) and pipe.n > 1]
    if not any(skipper.accumulate for skipper in skippers):
        return Skips(math.lcm(*(skipper.n for skipper in skippers)))
    if len(skippers) > 1:
        return Skips(ANY_STRIDE)  # no simple pattern is left
    (skipper,) = skippers
    if skipper.gamma == 1 and is_fed_by_steppers(skipper) and not has_foreign_pipe(stage, since=skipper):
        return Skips()  # no discount shows a row that a gap cut short, but an env's states do
    return Skips(skipper.n, True, float(skipper.gamma))


def overlap_alarm(stage: Stage, explanation: str = MERGED_AGAIN) -> OverlapAlarm | None:
    """None if the chain shows all that has happened to its rows."""
    return None if is_fed_by_steppers(stage) else OverlapAlarm(not has_foreign_pipe(stage), explanation)


def _check_gamma(stage: NSkipper | FirstLastMerger) -> None:
    for pipe in upstream(stage):
        if isinstance(pipe, FirstLastMerger) or (isinstance(pipe, NSkipper) and pipe.accumulate):
            if pipe.gamma == stage.gamma:
                continue
            raise ValueError(f"gamma is {stage.gamma} here but {pipe.gamma} in the {type(pipe).__name__} before it")


def _as_window(item: object) -> Sequence[SimpleStep] | WindowBatch | None:
    """None for a step or a batch that is in no window, and so stands for itself."""
    if isinstance(item, (tuple, list)) and item and type(item[0]) is SimpleStep:
        return item
    if isinstance(item, WindowBatch):
        return item
    if isinstance(item, SimpleStep | StepBatch):
        return None
    raise TypeError(f"this pipe takes the windows of NStepper, not a {type(item).__name__}")


def _check_is_window(steps: list[SimpleStep], skips: Skips) -> None:
    for earlier, later in itertools.pairwise(map(SimpleStep.to_record, steps)):
        env_before, step_before, episode_before, *ends_before = marks_of(earlier[0]).read(earlier[1])
        marks = marks_of(later[0])
        env, step_n, episode_id, _, _ = marks.read(later[1])
        if (env, episode_id) != (env_before, episode_before) or any(ends_before):
            raise ValueError("these steps are of several episodes, so they cannot be merged: make windows with nstep")
        if marks.has_step_n and not (follows(step_before, step_n, False) or follows_over_jump(earlier, later, skips)):
            raise ValueError(
                f"step {step_n} does not follow step {step_before}, so they cannot be merged: make windows with nstep"
            )
