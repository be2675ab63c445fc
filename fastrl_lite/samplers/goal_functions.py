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
        answers = self._for_all(achieved, goals, info) if self._may_be_batched else None
        if answers is not None and self._trials_left:
            self._trials_left -= len(goals) > 1
            self._may_be_batched = self._agrees(answers, achieved, goals, info)
        if answers is not None and self._may_be_batched:
            return answers
        return np.array([self._for_row(row, achieved, goals, info) for row in range(len(goals))])

    def _for_all(self, achieved: np.ndarray, goals: np.ndarray, info: Info) -> np.ndarray | None:
        count = len(goals)
        try:
            answers = self._numbers(self._function.value(achieved.copy(), goals.copy(), info))
        except Exception:  # if it is no matter of batching, the first row will raise it again
            return None
        if answers.shape not in ((count,), (count, 1)):
            return None
        # With as many rows as a goal has parts, an answer for each part would pass for one for each row.
        is_doubtful = count in goals.shape[1:] and not self._agrees(answers, achieved, goals, info, range(count))
        return None if is_doubtful else answers.reshape(count)

    def _agrees(
        self, answers: np.ndarray, achieved: np.ndarray, goals: np.ndarray, info: Info, rows: range | None = None
    ) -> bool:
        distances = np.abs(achieved.astype(float) - goals).reshape(len(goals), -1).sum(axis=1)
        for row in rows or (int(distances.argmin()), int(distances.argmax())):
            try:
                alone = self._call_on_row(row, achieved, goals, info)
            except Exception:  # it takes only batches
                return True
            if alone.size != 1 or not np.allclose(alone.item(), answers[row], 1e-4, 1e-6, equal_nan=True):
                return False
        return True

    def _for_row(self, row: int, achieved: np.ndarray, goals: np.ndarray, info: Info) -> float:
        answer = self._call_on_row(row, achieved, goals, info)
        if answer.size != 1:
            raise ValueError(f"{self._name} must give one number for each row, but for one it gave {answer.shape}")
        return float(answer.item())

    def _call_on_row(self, row: int, achieved: np.ndarray, goals: np.ndarray, info: Info) -> np.ndarray:
        own_info = {key: column[row] for key, column in info.items()}
        return self._numbers(self._function.value(achieved[row].copy(), goals[row].copy(), own_info))

    def _numbers(self, answer: object) -> np.ndarray:
        array = answer.numpy(force=True) if isinstance(answer, torch.Tensor) else np.asarray(answer)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{self._name} must give numbers, not {answer!r}")
        return array
