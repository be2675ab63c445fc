"""Prioritized replay."""

import numpy as np

from fastrl_lite._arguments import check_float
from fastrl_lite._core.sampling import SumTree, importance_weights, store_priorities
from fastrl_lite.errors import NothingToSample
from fastrl_lite.samplers.base import KeysAndColumns, Restrictable
from fastrl_lite.samplers.ring_view import PADDING, RingView, added_and_evicted, fill_slots, values_of


class PrioritizedSampler(Restrictable):
    """Prioritized experience replay. Set priorities with `buffer.update_priorities`.

    New rows get the highest priority seen so far, at first 1. Samples have `sample_weight`, the importance weights.

    Args:
        alpha: Rows are drawn in proportion to priority^alpha.
        beta: A row's weight is (len·P)^-beta, divided by the batch's largest. It may be set at any time.
    """

    _is_admitted: np.ndarray | None = None  # by slot, unless all are

    def __init__(self, alpha: float = 0.6, beta: float = 0.4) -> None:
        self._alpha = check_float("alpha", alpha)
        self._beta = check_float("beta", beta)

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
        keys, weights = self._tree.draw(rng, batch_size, rows.first)
        return keys, {"sample_weight": importance_weights(weights, self._beta)}

    def update_priorities(self, rows: RingView, keys: np.ndarray, priorities: np.ndarray) -> None:
        self._catch_up(rows)
        self._max_priority = max(self._max_priority, self._set_priorities(keys, priorities))
        self.changed = True

    def state_dict(self) -> dict[str, np.ndarray]:
        first, end = self._seen
        oldest_first = np.roll(self._priorities, -first % len(self._priorities))[: end - first]
        return {"first": np.array(first), "highest": np.array(self._max_priority), "priorities": oldest_first}

    def renumbered_state(self, keys: np.ndarray, first: int) -> dict[str, np.ndarray]:
        state = self.state_dict()
        priorities = values_of(keys, self._seen[0], state["priorities"], self._max_priority)
        return state | {"first": np.array(first), "priorities": priorities}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        first = int(state["first"])
        max_priority = float(state["highest"])
        priorities = state["priorities"].astype(float)
        if first < 0 or priorities.ndim != 1 or len(priorities) > len(self._priorities):
            raise ValueError("the priorities do not fit the ring")
        self._set_priorities(np.array([PADDING]), np.array([max_priority]))  # which only checks it
        end = first + len(priorities)
        self._seen = first, end
        self._max_priority = max_priority
        self._set_priorities(np.arange(first, end), priorities)

    def _set_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> float:
        """Returns the highest priority among the keys that are in the ring."""
        keys, priorities = np.ascontiguousarray(keys, np.int64), np.ascontiguousarray(priorities, np.float64)
        first, end = self._seen
        return store_priorities(
            self._tree, self._priorities, self._is_admitted, keys, priorities, first, end, self._alpha
        )

    def _catch_up(self, rows: RingView) -> None:
        if self._seen == (rows.first, rows.end):
            return
        added, evicted = added_and_evicted(*self._seen, rows)
        self._tree.fill(evicted.start, evicted.stop, 0.0)
        if self._is_admitted is None:
            self._tree.fill(added.start, added.stop, self._max_priority**self._alpha)
        else:
            fill_slots(self._is_admitted, added, False)
        fill_slots(self._priorities, added, self._max_priority)
        self._seen = rows.first, rows.end
