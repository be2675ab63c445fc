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
from fastrl_lite.data.columns import device_of
from fastrl_lite.data.kernels import kernel
from fastrl_lite.datapipes.display import pipe_name
from fastrl_lite.datapipes.pipe import method
from fastrl_lite.episodes.links import LINK_FIELDS, NO_ROW, Links, link_rows
from fastrl_lite.pipes.critics import Critic, RowFunction
from fastrl_lite.pipes.items import as_batch
from fastrl_lite.pipes.single_steps import SummingStage
from fastrl_lite.runtime.node import ItemKind, Setting, State


class _Steps(NamedTuple):
    """A batch, and what both estimators need of it."""

    batch: StepBatch
    arrays: Arrays
    links: Links
    rewards: np.ndarray
    discounts: np.ndarray
    values: np.ndarray
    end_values: np.ndarray  # of `next_state`; set only for the rows that bootstrap

    def correct_values(self, gamma: float, rho: np.ndarray | float, c: np.ndarray | float) -> np.ndarray:
        """How far each value is from its target: `rho` times its TD error, and `c` times the next row's share."""
        corrections = np.empty_like(self.values)
        weights = (np.broadcast_to(np.asarray(weight, np.float64), len(corrections)) for weight in (rho, c))
        columns = self.rewards, self.discounts, self.values, self.end_values
        _sum_td_errors(self.links.order, self.links.following, *columns, gamma, *weights, corrections)
        return corrections


class _Estimator(SummingStage):
    needed_fields: ClassVar[tuple[str, ...]] = ("state", "next_state", "reward", "discount", *LINK_FIELDS)

    def __init__(self, pipe: Iterable[object], value: RowFunction, gamma: float) -> None:
        super().__init__(pipe, gamma)
        self._value = Critic("value", value)

    def _estimate(self, steps: _Steps) -> tuple[np.ndarray, np.ndarray]:
        """The advantages and the value targets, as float32."""
        raise NotImplementedError

    def check_workers(self, workers: int) -> None:
        if self._value.learns_here_only():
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
        tensors = {name: torch.from_numpy(column).to(device) for name, column in columns.items()}
        return [batch.replace(**tensors)]

    def _prepare(self, batch: StepBatch) -> _Steps:
        arrays = batch.to_arrays()
        require_fields(arrays, self.needed_fields, pipe_name(self))
        rewards, discounts = (number_column(arrays, name, np.float32) for name in ("reward", "discount"))
        links = link_rows(arrays)
        self.check_single_steps(batch, arrays, links)

        values = self._value(batch, ["state"], "memory")
        ends = np.flatnonzero(links.following == NO_ROW)
        ends = ends[discounts[ends] != 0]  # at a terminal state a critic may give anything, even NaN
        end_values = np.empty_like(values)
        end_values[ends] = self._value(batch[ends], ["next_state"], "next_memory")
        return _Steps(batch, arrays, links, rewards, discounts, values, end_values)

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
        advantages = steps.correct_values(self.gamma, rho=1, c=self.lam)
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
        corrections = steps.correct_values(self.gamma, rho, c)
        # An advantage weighs the next row's correction by rho, where this row's correction weighs it by c.
        following = steps.links.following
        has_next = (following != NO_ROW) & (steps.discounts != 0)
        next_corrections = np.where(has_next, corrections[following], 0)
        advantages = corrections + (rho - c) * self.gamma * steps.discounts * next_corrections
        return advantages.astype(np.float32), steps.values + corrections

    def describe_settings(self) -> dict[str, Setting]:
        return {"gamma": self.gamma, "rho_max": self.rho_max, "c_max": self.c_max}


@kernel
def _sum_td_errors(
    order: np.ndarray,
    following: np.ndarray,
    rewards: np.ndarray,
    discounts: np.ndarray,
    values: np.ndarray,
    end_values: np.ndarray,
    gamma: float,
    rho: np.ndarray,
    c: np.ndarray,
    sums: np.ndarray,
) -> None:
    """`links.sum_backward`, with each TD error made in the same pass. It reads nothing past a discount of zero."""
    for position in range(len(order) - 1, -1, -1):
        row = np.uint32(order[position])  # an unsigned index spares each read its test for a negative one
        next_value = next_sum = 0.0
        if discounts[row] != 0 and following[row] != NO_ROW:
            later = np.uint32(following[row])
            next_value, next_sum = values[later], sums[later]
        elif discounts[row] != 0:
            next_value = end_values[row]
        decay = gamma * discounts[row]
        sums[row] = rho[row] * (rewards[row] + decay * next_value - values[row]) + c[row] * decay * next_sum


def _actors_log_probs(arrays: Arrays) -> np.ndarray:
    """Like the learner's, they may be `[rows, 1]`."""
    column, dtype = arrays.get(("log_prob",), (np.empty(0), ""))
    if column.shape[1:] == (1,):
        arrays = {("log_prob",): (column[:, 0], dtype)}
    return number_column(arrays, "log_prob", np.float64)
