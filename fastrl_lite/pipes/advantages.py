"""Advantages and value targets, for the rows of a batch in any order.

Both estimators sum TD errors backward along the links of `data/links.py`. A row with no follower bootstraps from its
own `next_state`, so a terminal state, a time limit, a gap and the end of a batch need no rules of their own.
"""

import warnings
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

import numpy as np
import torch

from fastrl_lite._arguments import check_float
from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.data.arrays import Arrays, number_column, require_fields
from fastrl_lite.data.kernels import kernel
from fastrl_lite.data.links import LINK_FIELDS, NO_ROW, Links, link_rows, sum_backward
from fastrl_lite.data.step import device_of
from fastrl_lite.datapipes.display import pipe_name
from fastrl_lite.datapipes.pipe import method
from fastrl_lite.pipes.critics import Critic, RowFunction
from fastrl_lite.pipes.items import as_batch
from fastrl_lite.pipes.overlap import OverlapAlarm
from fastrl_lite.pipes.single_steps import check_single_steps, refuse_merged_rows
from fastrl_lite.runtime import Stage
from fastrl_lite.runtime.node import ItemKind, Setting, State


class _Steps(NamedTuple):
    """A batch, and what both estimators need of it."""

    batch: StepBatch
    arrays: Arrays
    links: Links
    discounts: np.ndarray  # times gamma
    values: np.ndarray
    td_errors: np.ndarray


class _Estimator(Stage):
    needed_fields: ClassVar[tuple[str, ...]] = ("state", "next_state", "reward", "discount", *LINK_FIELDS)
    _alarm: OverlapAlarm | None = None

    def __init__(self, pipe: Iterable[object], value: RowFunction, gamma: float) -> None:
        super().__init__(pipe)
        self._value = Critic("value", value)
        self.gamma = check_float("gamma", gamma, 0, 1)
        self.check_chain()

    def _estimate(self, steps: _Steps) -> tuple[np.ndarray, np.ndarray]:
        """The advantages and the value targets."""
        raise NotImplementedError

    def check_chain(self) -> None:
        super().check_chain()
        self._alarm = refuse_merged_rows(self)

    def check_workers(self, workers: int) -> None:
        module = self._value.find_module()
        if module is not None and any(part.requires_grad and not part.is_shared() for part in module.parameters()):
            warnings.warn(
                f"each worker gets a copy of the critic, which training will not change: put {pipe_name(self)} "
                "after the workers",
                stacklevel=2,
            )

    def push(self, item: object) -> list[StepBatch]:
        if type(item) is SimpleStep and not item.is_collated:
            raise TypeError(f"{pipe_name(self)} works within a batch, and got one step: put .rollouts(size) before it")
        batch = as_batch(item)
        if not len(batch):
            return []
        steps = self._prepare(batch)
        columns = dict(zip(("advantage", "value_target"), self._estimate(steps)))
        if "value" not in batch:
            columns["value"] = steps.values
        device = device_of(batch.unpacked_fields)
        tensors = {name: torch.from_numpy(column.astype(np.float32)).to(device) for name, column in columns.items()}
        return [batch.replace(**tensors)]

    def _prepare(self, batch: StepBatch) -> _Steps:
        arrays = batch.to_arrays()
        require_fields(arrays, self.needed_fields, pipe_name(self))
        rewards, discounts = (number_column(arrays, name, np.float32) for name in ("reward", "discount"))
        links = link_rows(arrays)
        check_single_steps(batch, arrays, links, self._alarm)

        values = self._value(batch, ["state"], "memory")
        ends = np.flatnonzero(links.following == NO_ROW)
        ends = ends[discounts[ends] != 0]  # at a terminal state a critic may give anything, even NaN
        errors, factors = np.empty(len(batch)), np.empty(len(batch))
        errors[ends] = self._value(batch[ends], ["next_state"], "next_memory")
        _td_errors(links.following, rewards, discounts, self.gamma, values, errors, factors)
        return _Steps(batch, arrays, links, factors, values, errors)

    def item_kind(self) -> ItemKind:
        return ItemKind.MANY

    def state_dict(self) -> State:
        return {}


@method("gae")
class GAE(_Estimator):
    """Adds `advantage` and `value_target` to each batch of single steps, and `value` unless the rows have it.

    `value(state)` gives `[rows]` or `[rows, 1]`. A trace stops at an episode's end, at a gap and at the batch's end,
    and there bootstraps from `value(next_state)` times `discount`.
    """

    def __init__(self, pipe: Iterable[object], value: RowFunction, gamma: float = 0.99, lam: float = 0.95) -> None:
        super().__init__(pipe, value, gamma)
        self.lam = check_float("lam", lam, 0, 1)

    def _estimate(self, steps: _Steps) -> tuple[np.ndarray, np.ndarray]:
        advantages = sum_backward(steps.links, steps.td_errors, self.lam * steps.discounts)
        return advantages, steps.values + advantages

    def describe_settings(self) -> dict[str, Setting]:
        return {"gamma": self.gamma, "lam": self.lam}


@method("vtrace")
class VTrace(_Estimator):
    """As `GAE`, for rows of an older policy, by the V-trace of IMPALA.

    `log_prob(state, action)` is the learner's, and the rows' `log_prob` the actor's. Their ratio is cut off at
    `rho_max` in each TD error and advantage, and at `c_max` in the trace.
    """

    needed_fields = (*_Estimator.needed_fields, "action", "log_prob")

    def __init__(
        self,
        pipe: Iterable[object],
        value: RowFunction,
        log_prob: RowFunction,
        gamma: float = 0.99,
        rho_max: float = 1,
        c_max: float = 1,
    ) -> None:
        super().__init__(pipe, value, gamma)
        self._log_prob = Critic("log_prob", log_prob)
        self.rho_max = check_float("rho_max", rho_max)
        self.c_max = check_float("c_max", c_max)

    def _estimate(self, steps: _Steps) -> tuple[np.ndarray, np.ndarray]:
        actors = _actors_log_probs(steps.arrays)
        with np.errstate(over="ignore"):  # it is cut off next
            ratios = np.exp(self._log_prob(steps.batch, ["state", "action"], "memory") - actors)
        rho, c = np.minimum(ratios, self.rho_max), np.minimum(ratios, self.c_max)
        corrections = sum_backward(steps.links, rho * steps.td_errors, c * steps.discounts)
        following = steps.links.following
        next_corrections = np.where(following == NO_ROW, 0, corrections[following])
        return rho * (steps.td_errors + steps.discounts * next_corrections), steps.values + corrections

    def describe_settings(self) -> dict[str, Setting]:
        return {"gamma": self.gamma, "rho_max": self.rho_max, "c_max": self.c_max}


@kernel
def _td_errors(
    following: np.ndarray,
    rewards: np.ndarray,
    discounts: np.ndarray,
    gamma: float,
    values: np.ndarray,
    errors: np.ndarray,
    factors: np.ndarray,
) -> None:
    """`errors` comes with the next value of each row that bootstraps. `factors` gets the discounts times gamma."""
    for row in range(len(errors)):
        factors[row] = gamma * discounts[row]
        next_value = errors[row] if following[row] == NO_ROW else values[following[row]]
        errors[row] = rewards[row] + (factors[row] * next_value if factors[row] else 0.0) - values[row]


def _actors_log_probs(arrays: Arrays) -> np.ndarray:
    """Like the learner's, they may be `[rows, 1]`."""
    column, dtype = arrays.get(("log_prob",), (np.empty(0), ""))
    if column.shape[1:] == (1,):
        arrays = {("log_prob",): (column[:, 0], dtype)}
    return number_column(arrays, "log_prob", np.float64)
