"""Hindsight experience replay: rows relabelled with goals that were in fact achieved."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch

from fastrl_lite._arguments import check_choice, check_float
from fastrl_lite._holders import Portable
from fastrl_lite.data import StepBatch
from fastrl_lite.samplers.anchored import RowBuilder
from fastrl_lite.samplers.base import Sampler
from fastrl_lite.samplers.episode_index import EpisodeIndex
from fastrl_lite.samplers.ring_view import RingView

Info = dict[str, np.ndarray]
GoalFunction = Callable[[np.ndarray, np.ndarray, Info], object]

_STATES = ("state", "next_state")
_ALL_THE_WAY = 2**62  # steps


class HindsightSampler(RowBuilder):
    """Gives a share `ratio` of its rows a goal that was achieved after a step of the same episode.

    That is this step or a later one (`"future"`), the last that is stored (`"final"`), or any (`"episode"`), up to
    any gap. Their `reward` is computed again, and with `compute_terminated` so are `terminated` and `discount`. Both
    functions take `(achieved, desired, info)`, for one row or for many. `sample_relabelled` marks the rows.
    """

    def __init__(
        self,
        compute_reward: GoalFunction,
        compute_terminated: GoalFunction | None = None,
        *,
        ratio: float = 0.8,
        strategy: str = "future",
        achieved: str = "achieved_goal",
        desired: str = "desired_goal",
        base: Sampler | None = None,
    ) -> None:
        super().__init__(base)
        if not callable(compute_reward) or not (compute_terminated is None or callable(compute_terminated)):
            raise TypeError("compute_reward and compute_terminated must be functions of (achieved, desired, info)")
        self._compute_reward = Portable(compute_reward)
        self._compute_terminated = Portable(compute_terminated)
        self._ratio = check_float("ratio", ratio, 0, 1)
        self._strategy = check_choice("strategy", strategy, ("future", "final", "episode"))
        self._achieved, self._desired = achieved, desired

    def settings(self) -> dict[str, object]:
        own = {"ratio": self._ratio, "strategy": self._strategy, "achieved": self._achieved, "desired": self._desired}
        return own | super().settings()

    def _check_fields(self, rows: RingView) -> None:
        schema = rows.ring.schema
        assert schema is not None
        goals = [("next_state", self._achieved), ("state", self._desired), ("next_state", self._desired)]
        for path in [*goals, ("reward",)]:
            if path not in schema.positions:
                raise ValueError(
                    f"HindsightSampler needs the field {'.'.join(path)!r}, which the rows lack. They have "
                    f"{', '.join(leaf.name for leaf in schema.leaves)}; achieved= and desired= name the goals"
                )
        achieved, *desired = (schema.leaves[schema.positions[path]] for path in goals)
        for leaf in desired:
            if leaf.shape != achieved.shape:
                raise ValueError(f"{achieved.name} is {achieved}, so it cannot stand for {leaf.name}, which is {leaf}")

    def _build_around(
        self, rows: RingView, index: EpisodeIndex, anchors: np.ndarray, rng: np.random.Generator
    ) -> StepBatch:
        batch = rows.ring.read(anchors)
        count = math.floor(self._ratio * len(anchors) + rng.random())  # that share on average, and to a row each time
        chosen = rng.permutation(len(anchors))[:count]
        is_relabelled = np.zeros(len(anchors), bool)
        is_relabelled[chosen] = True
        batch.unpacked_fields["sample_relabelled"] = torch.from_numpy(is_relabelled)
        if count:
            goal_keys = self._choose_goals(rows, index, anchors[chosen], rng)
            self._relabel(batch, chosen, rows.ring.read(goal_keys, ["next_state"]).next_state[self._achieved].numpy())
        return batch

    def _choose_goals(
        self, rows: RingView, index: EpisodeIndex, anchors: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        all_the_way = np.full(len(anchors), _ALL_THE_WAY)
        last, latest = index.move(rows, anchors, all_the_way)
        if self._strategy == "final":
            return last
        earliest = index.move(rows, anchors, -all_the_way)[1] if self._strategy == "episode" else 0
        return index.move(rows, anchors, rng.integers(earliest, latest + 1))[0]

    def _relabel(self, batch: StepBatch, chosen: np.ndarray, goals: np.ndarray) -> None:
        """The batch's columns are its own copies, so they are changed in place."""
        for name in _STATES:
            batch[name][self._desired].numpy()[chosen] = goals
        achieved = batch.next_state[self._achieved].numpy()[chosen]
        names = [name for name in batch.fields if name.startswith("next_") and name != "next_state"]
        columns = {name.removeprefix("next_"): batch[name] for name in names}
        info = {name: column.numpy()[chosen] for name, column in columns.items() if isinstance(column, torch.Tensor)}

        rewards = _for_each_row("compute_reward", self._compute_reward.value, achieved, goals, info)
        if not batch.reward.is_floating_point():
            batch.unpacked_fields["reward"] = batch.reward.float()
        changes = {"reward": rewards}
        if self._compute_terminated.value is not None:
            terminated = _for_each_row("compute_terminated", self._compute_terminated.value, achieved, goals, info) != 0
            changes |= {"terminated": terminated, "discount": ~terminated}
        for name, values in changes.items():
            if name in batch:
                column = batch[name].numpy()
                column[chosen] = values.reshape(len(chosen), *column.shape[1:])


def _for_each_row(name: str, function: GoalFunction, achieved: np.ndarray, goals: np.ndarray, info: Info) -> np.ndarray:
    """One call for all rows if that gives an answer for each, and otherwise a call for each."""
    count = len(goals)
    # A function of one row that answers for each part of a goal would pass for batched, if there were as many rows.
    if count not in goals.shape[1:]:
        with suppress(Exception):  # if it is no matter of batching, the first row will raise it again
            answers = _numbers(name, function(achieved.copy(), goals.copy(), info))
            if answers.shape in ((count,), (count, 1)):
                return answers.reshape(count)
    answers = np.empty(count)
    for row in range(count):
        own_info = {key: column[row] for key, column in info.items()}
        answer = _numbers(name, function(achieved[row].copy(), goals[row].copy(), own_info))
        if answer.size != 1:
            raise ValueError(f"{name} must give one number for each row, but for one it gave the shape {answer.shape}")
        answers[row] = answer.item()
    return answers


def _numbers(name: str, answer: object) -> np.ndarray:
    array = answer.numpy(force=True) if isinstance(answer, torch.Tensor) else np.asarray(answer)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must give numbers, not {answer!r}")
    return array
