"""Advantages and value targets, for the rows of a batch in any order. `episodes/returns.py` does the sums."""

from collections.abc import Iterable
from typing import ClassVar

import numpy as np
import torch

from fastrl_lite._arguments import check_float
from fastrl_lite._core.steps import is_one_step
from fastrl_lite.data import StepBatch
from fastrl_lite.data.arrays import Arrays, number_column
from fastrl_lite.data.columns import device_of
from fastrl_lite.episodes.links import LINK_FIELDS, NO_ROW
from fastrl_lite.episodes.returns import ValuedSteps
from fastrl_lite.pipes.critics import Critic, RowFunction
from fastrl_lite.pipes.items import as_batch
from fastrl_lite.pipes.returns import SummingStage
from fastrl_lite.runtime.graph import pipe_name
from fastrl_lite.runtime.pipe import ItemKind, Length, Setting, State
from fastrl_lite.runtime.sharding import Shard


class _Estimator(SummingStage):
    needed_fields: ClassVar[tuple[str, ...]] = ("state", "next_state", "reward", "discount", *LINK_FIELDS)

    def __init__(self, pipe: Iterable[object], value: RowFunction, gamma: float) -> None:
        super().__init__(pipe, gamma)
        self._value = Critic("value", value)

    def _estimate(self, batch: StepBatch, steps: ValuedSteps) -> tuple[np.ndarray, np.ndarray]:
        """The advantages and the value targets, as float32."""
        raise NotImplementedError

    def push(self, item: object) -> list[StepBatch]:
        if is_one_step(item):
            raise TypeError(f"{pipe_name(self)} works within a batch, and got one step: put .rollouts(size) before it")
        batch = as_batch(item)
        if not len(batch):
            return []
        steps = self._evaluate(batch)
        columns = dict(zip(("advantage", "value_target"), self._estimate(batch, steps)))
        if "value" not in batch:
            columns["value"] = steps.values
        device = device_of(batch.unpacked_fields)
        tensors = {name: torch.from_numpy(column).to(device) for name, column in columns.items()}
        return [batch.replace(**tensors)]

    def _evaluate(self, batch: StepBatch) -> ValuedSteps:
        arrays, links = self.link_steps(batch, self.needed_fields)
        rewards, discounts = (number_column(arrays, name, np.float32) for name in ("reward", "discount"))
        values = self._value(batch)
        ends = np.flatnonzero(links.following == NO_ROW)
        ends = ends[discounts[ends] != 0]  # at a terminal state a critic may give anything, even NaN
        end_values = np.empty_like(values)
        end_values[ends] = self._value(batch[ends], "next_")
        return ValuedSteps(links, rewards, discounts, values, end_values)

    def item_kind(self) -> ItemKind:
        return ItemKind.MANY

    def measure_pass(self, shard: Shard) -> Length:
        return self.source_length(shard)

    def state_dict(self) -> State:
        return {}


class GAE(_Estimator):
    """Generalized advantage estimation: add `advantage` and `value_target` to each batch of single steps.

    It also adds `value`, unless the rows have it. A trace stops at an episode's end, at a gap and at the batch's end,
    and there bootstraps from `value(next_state)` times `discount`.

    Args:
        pipe: Batches, usually from `rollouts`.
        value: The critic, from a batch of states to `[rows]` or `[rows, 1]`. It runs in eval mode, with no gradients.
            A parameter that is named like a field with a `next_` twin gets that field, as in `value(state, memory)` or
            `value(global_state)`. A first parameter of any other name gets `state`.
        gamma: The discount factor.
        lam: GAE's lambda.
    """

    def __init__(self, pipe: Iterable[object], value: RowFunction, gamma: float = 0.99, lam: float = 0.95) -> None:
        super().__init__(pipe, value, gamma)
        self.lam = check_float("lam", lam, 0, 1)

    def _estimate(self, batch: StepBatch, steps: ValuedSteps) -> tuple[np.ndarray, np.ndarray]:
        return steps.gae(self.gamma, self.lam)

    def describe_settings(self) -> dict[str, Setting]:
        return {"gamma": self.gamma, "lam": self.lam}


class VTrace(_Estimator):
    """IMPALA's V-trace: add `advantage` and `value_target` to batches of single steps from an older policy.

    It also adds `value`, unless the rows have it. The rows need the actor's `log_prob`. Both functions run in eval
    mode, with no gradients, and get fields by their parameters' names, as in `GAE`.

    Args:
        pipe: Batches, usually from `rollouts`.
        value: The critic, from a batch of states to `[rows]` or `[rows, 1]`.
        log_prob: The learner's `log_prob(state, action)`.
        gamma: The discount factor.
        rho_max: The largest importance ratio in a TD error or an advantage.
        c_max: The largest importance ratio in the trace.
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
        self._log_prob = Critic("log_prob", log_prob, takes_action=True)
        self.rho_max = check_float("rho_max", rho_max)
        self.c_max = check_float("c_max", c_max)

    def _estimate(self, batch: StepBatch, steps: ValuedSteps) -> tuple[np.ndarray, np.ndarray]:
        actors = _actors_log_probs(batch.to_arrays())
        with np.errstate(over="ignore"):  # it is cut off next
            ratios = np.exp(self._log_prob(batch) - actors)
        return steps.vtrace(self.gamma, np.minimum(ratios, self.rho_max), np.minimum(ratios, self.c_max))

    def describe_settings(self) -> dict[str, Setting]:
        return {"gamma": self.gamma, "rho_max": self.rho_max, "c_max": self.c_max}


def _actors_log_probs(arrays: Arrays) -> np.ndarray:
    """Like the learner's, they may be `[rows, 1]`."""
    column, dtype = arrays.get(("log_prob",), (np.empty(0), ""))
    if column.shape[1:] == (1,):
        arrays = {("log_prob",): (column[:, 0], dtype)}
    return number_column(arrays, "log_prob", np.float64)
