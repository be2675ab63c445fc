"""Prioritized replay."""

import numpy as np

from fastrl_lite._arguments import check_float
from fastrl_lite._core.sampling import SumTree, importance_weights, store_priorities
from fastrl_lite.errors import NothingToSample
from fastrl_lite.samplers.base import KeysAndColumns, Restrictable
from fastrl_lite.samplers.ring_view import PADDING, RingView, added_and_evicted, fill_slots, values_of

_LARGEST = 1e280  # of a priority, also when raised to alpha
_NO_KEYS = np.zeros(0, np.int64)


class PrioritizedSampler(Restrictable):
    """Prioritized experience replay. Set priorities with `buffer.update_priorities`.

    Samples have `sample_weight`, the importance weights.

    Args:
        alpha: Rows are drawn in proportion to priority^alpha.
        beta: The exponent of the importance weights. A row drawn with probability P has the weight P^-beta, divided by
            the batch's largest. It may be set at any time.
        initial: A top-level field that holds each new row's priority, so that actors in any process can set it. It is
            read once, when the sampler first meets the row. By default, new rows get the highest priority so far, at
            first 1.
    """

    _is_admitted: np.ndarray | None = None  # by slot, unless all are

    def __init__(self, alpha: float = 0.6, beta: float = 0.4, *, initial: str | None = None) -> None:
        if not isinstance(initial, str | None):
            raise TypeError(f"initial must be the name of a field, not {initial!r}")
        self._initial = initial
        self._alpha = check_float("alpha", alpha)
        self._beta = check_float("beta", beta)

    @property
    def alpha(self) -> float:
        """The exponent of the priorities: 0 samples uniformly, and 1 in proportion to them."""
        return self._alpha

    @property
    def beta(self) -> float:
        """The exponent of the importance weights. Set it to anneal them."""
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = check_float("beta", value)
        self.changed = True

    @property
    def initial(self) -> str | None:
        """The field that holds a new row's priority, or None."""
        return self._initial

    def settings(self) -> dict[str, object]:
        return {"alpha": self.alpha, "beta": self.beta} | ({} if self.initial is None else {"initial": self.initial})

    def start(self, capacity: int) -> None:
        self._priorities = np.zeros(capacity)  # by slot
        self._tree = SumTree(capacity)  # of priority^alpha
        self._seen = 0, 0  # the ring's first and end when these two were last brought up to date
        self._max_priority = 1.0
        self._unread = _NO_KEYS  # rows whose `initial` field has yet to be read
        self._is_admitted = None

    def admit_none(self) -> None:
        self._is_admitted = np.zeros(self._tree.capacity, bool)
        self._tree = SumTree(self._tree.capacity)

    def admit(self, rows: RingView, keys: np.ndarray) -> None:
        assert self._is_admitted is not None
        self.catch_up(rows)
        slots = keys % rows.capacity
        self._is_admitted[slots] = True
        self._set_priorities(keys, self._priorities[slots])

    def draw(self, rows: RingView, batch_size: int, rng: np.random.Generator) -> KeysAndColumns:
        self.catch_up(rows)
        if not self._tree.total:
            raise NothingToSample("every row has priority zero, so none can be drawn")
        keys, weights = self._tree.draw(rng, batch_size, rows.first)
        return keys, {"sample_weight": importance_weights(weights, self._beta)}

    def update_priorities(self, rows: RingView, keys: np.ndarray, priorities: np.ndarray) -> None:
        self.catch_up(rows)
        self._max_priority = max(self._max_priority, self._set_priorities(keys, priorities))
        self.changed = True

    def state_dict(self) -> dict[str, np.ndarray]:
        first, end = self._seen
        oldest_first = np.roll(self._priorities, -first % len(self._priorities))[: end - first]
        state = {"first": np.array(first), "highest": np.array(self._max_priority), "priorities": oldest_first}
        return state | ({"unread": self._unread} if len(self._unread) else {})

    def renumbered_state(self, keys: np.ndarray, first: int) -> dict[str, np.ndarray]:
        state = self.state_dict()
        priorities = values_of(keys, self._seen[0], state["priorities"], self._max_priority)
        is_unread = (keys < self._seen[0]) | (keys >= self._seen[1]) | np.isin(keys, self._unread)
        return state | {"first": np.array(first), "priorities": priorities, "unread": first + np.flatnonzero(is_unread)}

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
        if self._initial is not None:
            self._unread = state.get("unread", _NO_KEYS).astype(np.int64).ravel()

    def _set_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> float:
        """Returns the highest priority among the keys that are in the ring."""
        keys, priorities = np.ascontiguousarray(keys, np.int64), np.ascontiguousarray(priorities, np.float64)
        first, end = self._seen
        return store_priorities(
            self._tree, self._priorities, self._is_admitted, keys, priorities, first, end, self._alpha
        )

    def catch_up(self, rows: RingView) -> None:
        """Give the new ones of `rows` their priorities, and forget the rows that have been evicted."""
        if self._seen != (rows.first, rows.end):
            self._track_added_and_evicted(rows)
        if self._initial is not None and len(self._unread):
            self._read_initial(rows, self._initial)

    def _track_added_and_evicted(self, rows: RingView) -> None:
        added, evicted = added_and_evicted(*self._seen, rows)
        self._tree.fill(evicted.start, evicted.stop, 0.0)
        if self._is_admitted is None:
            self._tree.fill(added.start, added.stop, self._max_priority**self._alpha)
        else:
            fill_slots(self._is_admitted, added, False)
        fill_slots(self._priorities, added, self._max_priority)
        if self._initial is not None:
            self._unread = np.concatenate([self._unread, np.arange(added.start, added.stop)])
        self._seen = rows.first, rows.end

    def _read_initial(self, rows: RingView, field: str) -> None:
        """A chunk at a time, so that a draw that starts again after an eviction does not read them all again."""
        self._unread = self._unread[(self._unread >= rows.first) & (self._unread < rows.end)]
        for chunk in rows.chunks(0, len(self._unread)):
            keys = self._unread[: len(chunk)]
            (values,) = rows.columns(keys, field)
            if values.dtype.kind not in "biuf" or values.size != len(keys):
                raise ValueError(f"initial must name a field with one real number in each row, and {field!r} is none")
            values = values.ravel().astype(np.float64)
            is_valid = (values >= 0) & (values <= _LARGEST ** (1 / max(self._alpha, 1)))
            if not is_valid.all():
                at = int(is_valid.argmin())
                key = rows.ring.outer_keys(keys)[at]
                raise ValueError(
                    f"row {key} has a {field!r} of {values[at]}, but an initial priority must be finite and at least "
                    f"0. Correct it with buffer.update([{key}], {field}=1)"
                )
            self._set_priorities(keys, values)
            self._unread = self._unread[len(keys) :]
        self._unread = _NO_KEYS
