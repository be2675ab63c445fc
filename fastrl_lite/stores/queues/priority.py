"""How a priority queue ranks its items."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fastrl_lite._arguments import check_choice, check_float, check_int
from fastrl_lite.data.batch import StepBatch
from fastrl_lite.stores.fields import INT64_MIN, lowest_version

Ranker = Callable[[StepBatch, int], tuple[float, bool]]  # a PriorityFunction, or a plain function like one


class PriorityFunction(ABC):
    """Ranks a batch when it is put, and again after each use if the queue reuses batches.

    A subclass implements `__call__(batch, use_count)`, which returns `(priority, put_into_queue)`. The highest priority
    is read first, and a batch with `put_into_queue=False` is dropped.
    """

    @abstractmethod
    def __call__(self, batch: StepBatch, use_count: int) -> tuple[float, bool]:
        """The priority of `batch` after `use_count` reads, and whether to put it into the queue."""

    @classmethod
    @abstractmethod
    def default_config(cls) -> dict[str, Any]:
        """The constructor's keywords, which `priority_fn_args` overrides."""


class LinearDecayPriority(PriorityFunction):
    """`"linear_decay"`: the priority is `model_version - decay * use_count`."""

    def __init__(self, decay: float = 2.0) -> None:
        self.decay = check_float("decay", decay)

    def __call__(self, batch: StepBatch, use_count: int) -> tuple[float, bool]:
        return lowest_version(batch.to_rows()) - self.decay * use_count, True

    @classmethod
    def default_config(cls) -> dict[str, Any]:
        return {"decay": 2.0}


class LinearDecayUseCountControlPriority(LinearDecayPriority):
    """`"decay_limit_randomization"`: linear decay plus Gaussian noise, for at most `use_count_limit` uses."""

    def __init__(self, decay: float = 2.0, use_count_limit: int = 3, sigma: float = 0.0) -> None:
        super().__init__(decay)
        self.use_count_limit = check_int("use_count_limit", use_count_limit, least=INT64_MIN)
        self.sigma = check_float("sigma", sigma)

    def __call__(self, batch: StepBatch, use_count: int) -> tuple[float, bool]:
        priority, _ = super().__call__(batch, use_count)
        noise = np.random.normal(0, self.sigma) if self.sigma else 0
        is_unlimited = self.use_count_limit <= 0
        return priority + noise, is_unlimited or use_count < self.use_count_limit

    @classmethod
    def default_config(cls) -> dict[str, Any]:
        return {"decay": 2.0, "use_count_limit": 3, "sigma": 0.0}


PriorityLike = str | type[PriorityFunction] | Ranker

_NAMED: dict[str, type[PriorityFunction]] = {
    "linear_decay": LinearDecayPriority,
    "decay_limit_randomization": LinearDecayUseCountControlPriority,
}


def make_priority_fn(priority_fn: PriorityLike, priority_fn_args: Mapping[str, object] | None) -> Ranker:
    """A priority function from its name, its class or itself."""
    if not isinstance(priority_fn_args, Mapping | None):
        raise TypeError(f"priority_fn_args must be a mapping of keywords, not {priority_fn_args!r}")
    if isinstance(priority_fn, str):
        priority_fn = _NAMED[check_choice("priority_fn", priority_fn, tuple(_NAMED))]
    if isinstance(priority_fn, type) and issubclass(priority_fn, PriorityFunction):
        try:
            keywords = {**priority_fn.default_config(), **(priority_fn_args or {})}
            return priority_fn(**keywords)
        except TypeError as error:
            raise TypeError(f"priority_fn cannot be built from priority_fn_args: {error}") from error
    if isinstance(priority_fn, type) or not callable(priority_fn):
        raise TypeError(f"priority_fn must be a name, a PriorityFunction class or an instance, not {priority_fn!r}")
    if priority_fn_args:
        raise ValueError("priority_fn_args is for a priority_fn given by name or class; this one is already built")
    return priority_fn
