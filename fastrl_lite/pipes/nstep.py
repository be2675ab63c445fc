"""Skipping, windows and first-last merging."""

from collections.abc import Iterable, Sequence
from typing import Any

from fastrl_lite._arguments import check_float, check_int
from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.datapipes.graph import through_loaders
from fastrl_lite.datapipes.pipe import method
from fastrl_lite.pipes.merging import merge
from fastrl_lite.pipes.stage import Logic, Stage
from fastrl_lite.pipes.windows import WindowBatch, Windower, are_kept, as_batch, check_window, is_kept


@method("nskip")
class NSkipper(Stage):
    """Keeps an episode's first step, its last, and those whose `step_n` is a multiple of `n`.

    With `accumulate`, a kept step is merged with those dropped just before it. Without, their rewards are lost.
    """

    def __init__(self, pipe: Iterable[Any], n: int = 1, accumulate: bool = False, gamma: float = 0.99) -> None:
        self.n, self.accumulate, self.gamma = check_int("n", n), bool(accumulate), check_float("gamma", gamma, 0, 1)
        super().__init__(pipe, _Accumulate(self.n, self.gamma) if accumulate else _Skip(self.n))

    def _check(self) -> None:
        if any(isinstance(pipe, NStepper) for pipe in _upstream(self)):
            raise ValueError("NSkipper cannot come after NStepper: skip first, as in pipe.nskip(...).nstep(...)")
        if self.accumulate:
            _check_gamma(self)


@method("nstep")
class NStepper(Stage):
    """One window starting at every step, of up to `n` steps of one episode.

    Single steps give tuples, and batches a `WindowBatch`. An episode's end, or the source's, releases shorter ones.
    """

    def __init__(self, pipe: Iterable[Any], n: int = 1) -> None:
        self.n = check_int("n", n)
        super().__init__(pipe, Windower(self.n, sliding=True))

    def _check(self) -> None:
        if self.n > 1 and any(isinstance(pipe, NStepper) and pipe.n > 1 for pipe in _upstream(self)):
            raise ValueError("NStepper cannot come after another NStepper: overlapping rows would count rewards twice")


@method("firstlast")
class FirstLastMerger(Stage):
    """One row a window, with its discounted reward and the `discount` that bootstrapping from its end needs.

    Every `next_*` field, the end flags and `total_reward` come from the last step, and all else from the first.
    """

    def __init__(self, pipe: Iterable[Any], gamma: float = 0.99) -> None:
        self.gamma = check_float("gamma", gamma, 0, 1)
        super().__init__(pipe, _Merge(self.gamma))

    def _check(self) -> None:
        _check_gamma(self)


@method("flatten_nstep")
class NStepFlattener(Stage):
    """The steps of each window in turn."""

    def __init__(self, pipe: Iterable[Any]) -> None:
        super().__init__(pipe, _Flatten())


def _upstream(stage: Stage) -> Iterable[Any]:
    """The pipes that feed `stage`, also through a loader."""
    return through_loaders(stage.source_datapipe, enter=lambda loader: True)


def _check_gamma(stage: NSkipper | FirstLastMerger) -> None:
    for pipe in _upstream(stage):
        discounts = isinstance(pipe, FirstLastMerger) or (isinstance(pipe, NSkipper) and pipe.accumulate)
        if discounts and pipe.gamma != stage.gamma:
            raise ValueError(f"gamma is {stage.gamma} here but {pipe.gamma} in the {type(pipe).__name__} before it")


class _Skip(Logic):
    def __init__(self, n: int) -> None:
        self.n = n

    def push(self, item: Any) -> Sequence[Any]:
        if type(item) is SimpleStep:
            return (item,) if is_kept(item, self.n) else ()
        kept = item[are_kept(item._pack(), self.n)] if len(as_batch(item)) else item
        return (kept,) if len(kept) else ()


class _Accumulate(Windower):
    def __init__(self, n: int, gamma: float) -> None:
        super().__init__(n, sliding=False)
        self.gamma = gamma

    def push(self, item: Any) -> list[Any]:
        return [merge(window, self.gamma) for window in super().push(item)]

    def flush(self) -> list[Any]:
        return [merge(window, self.gamma) for window in super().flush()]


class _Merge(Logic):
    def __init__(self, gamma: float) -> None:
        self.gamma = gamma

    def push(self, item: Any) -> Sequence[Any]:
        if isinstance(item, list) and _is_window(item):  # from a DataLoader, or from `.batch` by mistake
            check_window(item)
        return (merge(item, self.gamma) if _is_window(item) else item,)


class _Flatten(Logic):
    def push(self, item: Any) -> Sequence[Any]:
        if isinstance(item, WindowBatch):
            return (item.flatten(),)
        return item if _is_window(item) else (item,)


def _is_window(item: Any) -> bool:
    """A step or a batch that is in no window stands for itself."""
    if (isinstance(item, (tuple, list)) and item and type(item[0]) is SimpleStep) or isinstance(item, WindowBatch):
        return True
    if isinstance(item, SimpleStep | StepBatch):
        return False
    raise TypeError(f"this pipe takes the windows of NStepper, not a {type(item).__name__}")
