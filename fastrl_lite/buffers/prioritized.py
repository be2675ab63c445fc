"""Prioritized replay."""

from typing import Any

import numpy as np

from fastrl_lite._arguments import check_float
from fastrl_lite.buffers.sampler import RingView, Sampler, news
from fastrl_lite.buffers.sum_tree import SumTree
from fastrl_lite.data.kernels import address, kernel, prefetch
from fastrl_lite.errors import NothingToSample

_LARGEST_WEIGHT = 1e280  # so that no sum overflows


class PrioritizedSampler(Sampler):
    """Draws in proportion to priority^`alpha`, and adds `sample_weight`: (len·P)^-`beta` over the batch's largest.

    New rows get the highest priority seen so far, at first 1. `beta` may be set at any time.
    """

    _trusted = True

    def __init__(self, alpha: float = 0.6, beta: float = 0.4) -> None:
        self._alpha, self._beta = check_float("alpha", alpha), check_float("beta", beta)
        self._limit = _LARGEST_WEIGHT ** (1 / max(1.0, self._alpha))

    @property
    def alpha(self) -> float:
        return self._alpha

    @property
    def beta(self) -> float:
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta, self.changed = check_float("beta", value), True

    def settings(self) -> dict[str, Any]:
        return {"alpha": self.alpha, "beta": self.beta}

    def start(self, capacity: int) -> None:
        self._tree, self._priorities = SumTree(capacity), np.zeros(capacity)
        self._seen, self._highest = (0, 0), 1.0

    def draw(self, rows: RingView, batch_size: int, rng: np.random.Generator) -> tuple[np.ndarray, dict[str, Any]]:
        self._catch_up(rows)
        if not self._tree.total:
            raise NothingToSample("every row has priority zero, so none can be drawn")
        keys, weights = self._tree.draw(rng.random(batch_size), rows.first)
        _importance(weights, self._beta, importance := np.empty(batch_size, np.float32))
        return keys, {"sample_weight": importance}

    def update_priorities(self, rows: RingView, keys: np.ndarray, priorities: np.ndarray) -> None:
        if (bad := _first_outside(priorities, limit := self._limit)) >= 0:
            raise ValueError(f"priorities must be finite, not negative and at most {limit:.0e}, not {priorities[bad]}")
        self._catch_up(rows)
        self._highest, self.changed = max(self._highest, self._set(keys, priorities)), True

    def _set(self, keys: np.ndarray, priorities: np.ndarray) -> float:
        """Returns the highest priority among the keys that are in the ring."""
        slots, weights = np.empty(len(keys), np.int64), np.empty(len(keys))
        count, highest = _record(self._priorities, keys, priorities, *self._seen, self._alpha, slots, weights)
        self._tree.set(slots[:count], weights[:count])
        return highest

    def state_dict(self) -> dict[str, np.ndarray]:
        first, end = self._seen
        priorities = np.roll(self._priorities, -first % len(self._priorities))[: end - first]
        return {"first": np.array(first), "highest": np.array(self._highest), "priorities": priorities}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        first, highest, priorities = int(state["first"]), float(state["highest"]), state["priorities"].astype(float)
        if first < 0 or priorities.ndim != 1 or len(priorities) > len(self._priorities):
            raise ValueError("the priorities do not fit the ring")
        if _first_outside(np.append(priorities, highest), self._limit) >= 0:
            raise ValueError("a priority is negative or too large")
        self._seen, self._highest = (first, first + len(priorities)), highest
        self._set(np.arange(*self._seen), priorities)

    def _catch_up(self, rows: RingView) -> None:
        if self._seen != (rows.first, rows.end):
            gone, new = news(self._seen, rows)
            if gone:
                self._tree.fill(gone, 0.0)
            self._priorities[self._tree.fill(new, self._highest**self._alpha)] = self._highest
            self._seen = rows.first, rows.end


@kernel
def _first_outside(priorities: np.ndarray, limit: float) -> int:
    for at in range(len(priorities)):
        if not 0 <= priorities[at] <= limit:
            return at
    return -1


@kernel
def _record(
    stored: np.ndarray,
    keys: np.ndarray,
    priorities: np.ndarray,
    first: int,
    end: int,
    alpha: float,
    slots: np.ndarray,
    weights: np.ndarray,
) -> tuple[int, float]:
    """Store the priorities of keys in the ring, and fill in their slots and weights. Returns count and highest."""
    count, highest = 0, 0.0
    for at in range(len(keys)):
        if first <= keys[at] < end:
            slots[count], weights[count] = keys[at] % len(stored), priorities[at]
            prefetch(address(stored) + 8 * slots[count])
            count += 1
    for at in range(count):
        stored[slots[at]] = 0.0
    for at in range(count):  # of a key given twice, the larger wins
        stored[slots[at]], highest = max(stored[slots[at]], weights[at]), max(highest, weights[at])
    for at in range(count):
        weights[at] = stored[slots[at]] ** alpha if stored[slots[at]] else 0.0
    return count, highest


@kernel
def _importance(weights: np.ndarray, beta: float, out: np.ndarray) -> None:
    least, power = weights.min(), np.float32(beta)
    for at in range(len(weights)):
        ratio = least / weights[at]
        out[at] = np.float32(ratio) ** power if ratio > 1e-30 else ratio**beta  # single precision is twice as quick
