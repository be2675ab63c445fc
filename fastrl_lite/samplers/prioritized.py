"""Prioritized replay."""

import numpy as np

from fastrl_lite._arguments import check_float
from fastrl_lite.data.kernels import kernel
from fastrl_lite.data.raw_memory import prefetch
from fastrl_lite.errors import NothingToSample
from fastrl_lite.samplers.base import KeysAndColumns, Restrictable
from fastrl_lite.samplers.ring_view import RingView, added_and_evicted
from fastrl_lite.samplers.sum_tree import SumTree

_LARGEST_WEIGHT = 1e280  # so that no sum overflows
_SMALLEST_FLOAT32_RATIO = 1e-30


class PrioritizedSampler(Restrictable):
    """Draws in proportion to priority^`alpha`, and adds `sample_weight`: (len·P)^-`beta` over the batch's largest.

    New rows get the highest priority seen so far, at first 1. `beta` may be set at any time.
    """

    _is_admitted: np.ndarray | None = None  # by slot, unless all are

    def __init__(self, alpha: float = 0.6, beta: float = 0.4) -> None:
        self._alpha = check_float("alpha", alpha)
        self._beta = check_float("beta", beta)
        self._limit = _LARGEST_WEIGHT ** (1 / max(1.0, self._alpha))

    @property
    def alpha(self) -> float:
        return self._alpha

    @property
    def beta(self) -> float:
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = check_float("beta", value)
        self.changed = True

    def settings(self) -> dict[str, float]:
        return {"alpha": self.alpha, "beta": self.beta}

    def start(self, capacity: int) -> None:
        self._priorities = np.zeros(capacity)  # by slot
        self._tree = SumTree(capacity)  # of priority^alpha
        self._seen = 0, 0  # the ring's first and end when these two were last brought up to date
        self._max_priority = 1.0
        self._is_admitted = None

    def admit_none(self) -> None:
        self._is_admitted = np.zeros(self._tree.capacity, bool)
        self._tree = SumTree(self._tree.capacity)

    def admit(self, rows: RingView, keys: np.ndarray) -> None:
        assert self._is_admitted is not None
        self._catch_up(rows)
        slots = keys % rows.capacity
        self._is_admitted[slots] = True
        self._set_priorities(keys, self._priorities[slots])

    def draw(self, rows: RingView, batch_size: int, rng: np.random.Generator) -> KeysAndColumns:
        self._catch_up(rows)
        if not self._tree.total:
            raise NothingToSample("every row has priority zero, so none can be drawn")
        keys, weights = self._tree.draw(rng.random(batch_size), rows.first)
        importance = np.empty(batch_size, np.float32)
        _importance_weights(weights, self._beta, importance)
        return keys, {"sample_weight": importance}

    def update_priorities(self, rows: RingView, keys: np.ndarray, priorities: np.ndarray) -> None:
        invalid = _first_invalid(priorities, self._limit)
        if invalid >= 0:
            raise ValueError(
                f"priorities must be finite, not negative and at most {self._limit:.0e}, not {priorities[invalid]}"
            )
        self._catch_up(rows)
        highest = self._set_priorities(keys, priorities)
        self._max_priority = max(self._max_priority, highest)
        self.changed = True

    def state_dict(self) -> dict[str, np.ndarray]:
        first, end = self._seen
        oldest_first = np.roll(self._priorities, -first % len(self._priorities))[: end - first]
        return {"first": np.array(first), "highest": np.array(self._max_priority), "priorities": oldest_first}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        first = int(state["first"])
        max_priority = float(state["highest"])
        priorities = state["priorities"].astype(float)
        if first < 0 or priorities.ndim != 1 or len(priorities) > len(self._priorities):
            raise ValueError("the priorities do not fit the ring")
        if _first_invalid(np.append(priorities, max_priority), self._limit) >= 0:
            raise ValueError("a priority is negative or too large")
        end = first + len(priorities)
        self._seen = first, end
        self._max_priority = max_priority
        self._set_priorities(np.arange(first, end), priorities)

    def _set_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> float:
        """Returns the highest priority among the keys that are in the ring."""
        first, end = self._seen
        slots = np.empty(len(keys), np.int64)
        weights = np.empty(len(keys))
        count, highest = _store_priorities(self._priorities, keys, priorities, first, end, self._alpha, slots, weights)
        slots, weights = slots[:count], weights[:count]
        self._tree.set(slots, weights if self._is_admitted is None else weights * self._is_admitted[slots])
        return highest

    def _catch_up(self, rows: RingView) -> None:
        if self._seen == (rows.first, rows.end):
            return
        added, evicted = added_and_evicted(*self._seen, rows)
        if evicted:
            self._tree.fill(self._tree.slots_of(evicted), 0.0)
        slots = self._tree.slots_of(added)
        if self._is_admitted is None:
            self._tree.fill(slots, self._max_priority**self._alpha)
        else:
            self._is_admitted[slots] = False
        self._priorities[slots] = self._max_priority
        self._seen = rows.first, rows.end


@kernel
def _first_invalid(priorities: np.ndarray, limit: float) -> int:
    """The position of the first priority that is negative, NaN or past `limit`, or -1."""
    for at in range(len(priorities)):
        if not 0 <= priorities[at] <= limit:
            return at
    return -1


@kernel
def _store_priorities(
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
    count = 0
    for at in range(len(keys)):
        if first <= keys[at] < end:
            slots[count] = keys[at] % len(stored)
            weights[count] = priorities[at]
            prefetch(stored, slots[count] * stored.itemsize)
            count += 1
    # Of a key that is given twice, the larger priority wins.
    for at in range(count):
        stored[slots[at]] = 0.0
    highest = 0.0
    for at in range(count):
        if weights[at] > stored[slots[at]]:
            stored[slots[at]] = weights[at]
        if weights[at] > highest:
            highest = weights[at]
    for at in range(count):
        priority = stored[slots[at]]
        weights[at] = priority**alpha if priority else 0.0  # zero is never drawn, even when alpha is 0
    return count, highest


@kernel
def _importance_weights(weights: np.ndarray, beta: float, out: np.ndarray) -> None:
    """(len·P)^-beta over its largest value, which comes to (least weight / weight)^beta."""
    least = weights[0]
    for at in range(len(weights)):
        if weights[at] < least:
            least = weights[at]
    for at in range(len(weights)):
        ratio = least / weights[at]
        if ratio > _SMALLEST_FLOAT32_RATIO:
            out[at] = np.float32(ratio) ** np.float32(beta)  # twice as quick as in double precision
        else:
            out[at] = ratio**beta
