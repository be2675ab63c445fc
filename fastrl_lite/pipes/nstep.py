"""Skipping, n-step windows and merging. `episodes/windows.py` does the work."""

import math
from collections.abc import Iterable, Sequence

from fastrl_lite._arguments import check_float, check_int
from fastrl_lite._core.steps import is_one_step
from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.data.step import gamma_of
from fastrl_lite.episodes.windows import (
    WindowBatch,
    Windower,
    check_gamma,
    fold_steps,
    fold_windows,
    keeps_rows,
    keeps_step,
)
from fastrl_lite.pipes.items import as_batch
from fastrl_lite.pipes.upstream import gathers_stored_rows, upstream
from fastrl_lite.runtime import Stage
from fastrl_lite.runtime.pipe import ItemKind, Length, Setting, State
from fastrl_lite.runtime.sharding import Shard


class _WindowStage(Stage):
    """A pipe that holds the rows of open windows."""

    def __init__(self, pipe: Iterable[object], n: int, is_sliding: bool) -> None:
        super().__init__(pipe)
        self.n = check_int("n", n)
        self._windower = Windower(self.n, is_sliding)

    def check_chain(self) -> None:
        super().check_chain()
        _, is_sliding, _ = self._windower.settings
        envs_keep_order = not gathers_stored_rows(self)  # workers that shard stored rows interleave an env's episodes
        settings = self.n, is_sliding, envs_keep_order
        if settings != self._windower.settings:
            self._windower = Windower(*settings, self._windower.held())

    def joins_rows(self) -> bool:
        """Whether a window can have more than one row."""
        return self.n > 1

    def needs_whole_episodes(self) -> bool:
        return self.joins_rows()

    def push(self, item: object) -> Sequence[object]:
        if is_one_step(item):
            return self._windower.push_step(item)
        batch = as_batch(item)
        return self._windower.push_rows(batch.to_rows()) if len(batch) else ()

    def flush(self) -> Sequence[object]:
        return self._windower.flush()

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


class NSkipper(_WindowStage):
    """Keep an episode's first step, its last, and those whose `step_n` is a multiple of `n`.

    Args:
        pipe: Steps or batches.
        n: The stride. The agent still acts at every step.
        accumulate: Whether a kept step is merged with those dropped just before it. If not, their rewards are lost,
            and they leave gaps that no window crosses.
        gamma: The discount factor for merging. The rows carry it, and later pipes must use the same.
    """

    def __init__(self, pipe: Iterable[object], n: int = 1, accumulate: bool = True, gamma: float = 0.99) -> None:
        super().__init__(pipe, n, is_sliding=False)
        self.accumulate = bool(accumulate)
        self.gamma = check_float("gamma", gamma, 0, 1)
        self.check_chain()

    def check_chain(self) -> None:
        super().check_chain()
        if any(isinstance(pipe, NStepper) for pipe in upstream(self)):
            raise ValueError("NSkipper cannot come after NStepper: skip first, as in pipe.nskip(...).nstep(...)")
        if self.joins_rows():
            _check_one_gamma(self)

    def joins_rows(self) -> bool:
        return self.accumulate and self.n > 1

    def push(self, item: object) -> Sequence[object]:
        n = self.n
        if n > 1 and self.accumulate:
            return self._merged(super().push(item))
        if is_one_step(item):
            return (item,) if n == 1 or keeps_step(item, n) else ()
        batch = as_batch(item)
        kept = batch[keeps_rows(batch.to_rows(), n)] if len(batch) and n > 1 else batch
        return (kept,) if len(kept) else ()

    def flush(self) -> Sequence[object]:
        return self._merged(super().flush())

    def _merged(self, windows: Sequence[object]) -> list[object]:
        return [_fold(window, self.gamma, merges=True) for window in windows]

    def item_kind(self) -> ItemKind:
        return self.source_kind()

    def measure_pass(self, shard: Shard) -> Length:
        length = self.source_length(shard)
        return length if self.n == 1 or length.rows == math.inf else Length()

    def describe_settings(self) -> dict[str, Setting]:
        return {"n": self.n, "accumulate": self.joins_rows(), "gamma": self.gamma}


class NStepper(_WindowStage):
    """Group steps into sliding windows, for n-step returns.

    Every step starts one window of up to `n` consecutive rows of its episode. Single steps give tuples, and batches a
    `WindowBatch`. Follow it with `firstlast` to merge each window into one transition.

    Args:
        pipe: Steps or batches.
        n: The longest window. An episode's end, a gap in it, or the source's end releases shorter ones.
    """

    def __init__(self, pipe: Iterable[object], n: int = 1) -> None:
        super().__init__(pipe, n, is_sliding=True)
        self.check_chain()

    def check_chain(self) -> None:
        super().check_chain()
        if self.n > 1 and any(isinstance(pipe, NStepper) for pipe in joining_pipes(self)):
            raise ValueError("NStepper cannot come after another NStepper: overlapping rows would count rewards twice")

    def item_kind(self) -> ItemKind:
        kind = self.source_kind()
        return ItemKind.WINDOW if kind is ItemKind.ROW else kind

    def measure_pass(self, shard: Shard) -> Length:
        length = self.source_length(shard)  # a window counts as the row that it starts from
        return length if self.source_kind() is ItemKind.ROW or length.rows == math.inf else Length(None, length.rows)

    def describe_settings(self) -> dict[str, Setting]:
        return {"n": self.n}


class _WindowReader(Stage):
    """A pipe that turns windows back into rows, and holds nothing."""

    def item_kind(self) -> ItemKind:
        kind = self.source_kind()
        return ItemKind.ROW if kind is ItemKind.WINDOW else kind

    def state_dict(self) -> State:
        return {}


class FirstLastMerger(_WindowReader):
    """Merge each window into one row, with its discounted reward and the `discount` that bootstrapping needs.

    Every `next_*` field, the end flags and `total_reward` come from the last step, and all else from the first.

    Args:
        pipe: The windows of `nstep`.
        gamma: The discount factor. The rows carry it, except after `nstep(1)`, which merges nothing.
    """

    _merges = True

    def __init__(self, pipe: Iterable[object], gamma: float = 0.99) -> None:
        super().__init__(pipe)
        self.gamma = check_float("gamma", gamma, 0, 1)
        self.check_chain()

    def check_chain(self) -> None:
        self._merges = next((pipe.n > 1 for pipe in upstream(self) if isinstance(pipe, NStepper)), True)
        _check_one_gamma(self)

    def joins_rows(self) -> bool:
        """Whether its windows can have more than one row."""
        return self._merges and any(isinstance(pipe, NStepper) for pipe in upstream(self))

    def push(self, item: object) -> Sequence[object]:
        if type(item) is tuple and item and type(item[0]) is SimpleStep:  # the fast path, taken once per step
            return (fold_steps(item, self.gamma, self._merges),)
        return (_fold(item, self.gamma, self._merges),)

    def measure_pass(self, shard: Shard) -> Length:
        return self.source_length(shard)

    def describe_settings(self) -> dict[str, Setting]:
        return {"gamma": self.gamma}


class NStepFlattener(_WindowReader):
    """Give the steps of each window in turn, so a step comes once for each window that it is in.

    Args:
        pipe: The windows of `nstep`.
    """

    def __init__(self, pipe: Iterable[object]) -> None:
        super().__init__(pipe)

    def push(self, item: object) -> Sequence[object]:
        window = _as_window(item)
        if isinstance(window, WindowBatch):
            return (window.flatten(),)
        return (item,) if window is None else window

    def measure_pass(self, shard: Shard) -> Length:
        length = self.source_length(shard)
        return length if length.rows == math.inf or not joining_pipes(self) else Length()


def joining_pipes(stage: Stage) -> list[NStepper | NSkipper]:
    """The `nstep` and `nskip` pipes before `stage` whose windows can have more than one row."""
    return [pipe for pipe in upstream(stage) if isinstance(pipe, NStepper | NSkipper) and pipe.joins_rows()]


def _check_one_gamma(stage: NSkipper | FirstLastMerger) -> None:
    for pipe in upstream(stage):
        if isinstance(pipe, NSkipper | FirstLastMerger) and pipe.joins_rows() and pipe.gamma != stage.gamma:
            raise ValueError(f"gamma is {stage.gamma} here but {pipe.gamma} in the {type(pipe).__name__} before it")


def _fold(item: object, gamma: float, merges: bool) -> object:
    window = _as_window(item)
    if isinstance(window, WindowBatch):
        return StepBatch.from_rows(fold_windows(window, gamma, merges))
    if window is not None:
        return fold_steps(window, gamma, merges)
    check_gamma(gamma_of(item), gamma)
    return item


def _as_window(item: object) -> Sequence[SimpleStep] | WindowBatch | None:
    """None for a bare step or batch. A window may be a list, since a DataLoader turns tuples into lists."""
    if isinstance(item, tuple | list) and item and type(item[0]) is SimpleStep:
        return item
    if isinstance(item, WindowBatch):
        return item
    if isinstance(item, SimpleStep | StepBatch):
        return None
    raise TypeError(f"this pipe takes the windows of NStepper, not a {type(item).__name__}")
