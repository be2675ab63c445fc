"""Calling an env's `compute_reward` or `compute_terminated`, which may be written for one row or for many."""

from collections.abc import Callable

import numpy as np
import torch

from fastrl_lite._holders import Portable

Info = dict[str, np.ndarray]
OfGoals = Callable[[np.ndarray, np.ndarray, Info], object]

_CALLS_ON_TRIAL = 32


class GoalFunction:
    """It makes one call for all rows while that gives each row its own answer, and otherwise a call for each.

    A function of one row can give the right shape for many, as when it adds a norm of them all to a column of `info`.
    So its first answers are compared with those for two rows alone: the nearest to its goal, and the farthest.
    """

    def __init__(self, name: str, function: OfGoals) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function of (achieved, desired, info), not {function!r}")
        self._name, self._function = name, Portable(function)
        self._may_be_batched = True
        self._trials_left = _CALLS_ON_TRIAL

    def __call__(self, achieved: np.ndarray, goals: np.ndarray, info: Info) -> np.ndarray:
        count = len(goals)
        answers = self._for_all(achieved, goals, info) if self._may_be_batched else None
        if answers is not None and answers.shape not in ((count,), (count, 1)):
            try:
                return self._row_by_row(achieved, goals, info)
            except Exception as error:  # so it was written for many rows, and the shape is its fault
                raise ValueError(
                    f"{self._name} must give one number for each row, but it gave the shape {answers.shape} for {count}"
                ) from error
        if answers is not None and self._is_trusted(answers, achieved, goals, info):
            return answers.reshape(count)
        return self._row_by_row(achieved, goals, info)

    def _row_by_row(self, achieved: np.ndarray, goals: np.ndarray, info: Info) -> np.ndarray:
        return np.array([self._for_row(row, achieved, goals, info) for row in range(len(goals))])

    def _for_all(self, achieved: np.ndarray, goals: np.ndarray, info: Info) -> np.ndarray | None:
        try:
            return self._numbers(self._function.value(achieved.copy(), goals.copy(), info))
        except Exception:  # if it is no matter of batching, the first row will raise it again
            return None

    def _is_trusted(self, answers: np.ndarray, achieved: np.ndarray, goals: np.ndarray, info: Info) -> bool:
        count = len(goals)
        if count in goals.shape[1:]:  # an answer for each part of a goal would look the same, so try one row more
            rows = np.arange(count + 1) % count
            longer = self._for_all(achieved[rows], goals[rows], {key: column[rows] for key, column in info.items()})
            if longer is None or longer.size != count + 1:
                return False
        if self._trials_left:
            if count > 1:  # one row agrees with itself, which proves nothing
                self._trials_left -= 1
            self._may_be_batched = self._agrees(answers, achieved, goals, info)
        return self._may_be_batched

    def _agrees(self, answers: np.ndarray, achieved: np.ndarray, goals: np.ndarray, info: Info) -> bool:
        """One that gives no number for a row alone takes only batches, and so agrees."""
        distances = np.abs(achieved.astype(float) - goals).reshape(len(goals), -1).sum(axis=1)
        for row in (int(distances.argmin()), int(distances.argmax())):
            try:
                alone = self._for_row(row, achieved, goals, info)
            except Exception:
                return True
            if not np.allclose(alone, answers[row], 1e-4, 1e-6, equal_nan=True):
                return False
        return True

    def _for_row(self, row: int, achieved: np.ndarray, goals: np.ndarray, info: Info) -> float:
        own_info = {key: column[row] for key, column in info.items()}
        answer = self._numbers(self._function.value(achieved[row].copy(), goals[row].copy(), own_info))
        if answer.size != 1:
            raise ValueError(f"{self._name} must give one number for each row, but for one it gave {answer.shape}")
        return float(answer.item())

    def _numbers(self, answer: object) -> np.ndarray:
        array = answer.numpy(force=True) if isinstance(answer, torch.Tensor) else np.asarray(answer)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{self._name} must give numbers, not {answer!r}")
        return array
