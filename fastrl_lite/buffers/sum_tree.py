"""Drawing slots in proportion to their weights."""

import numpy as np

from fastrl_lite.data.kernels import kernel

_WAYS = 16  # a node's children fill two cache lines, and a million slots need five levels


class SumTree:
    """Sums are always recomputed from their children, never adjusted, so they cannot drift."""

    def __init__(self, capacity: int) -> None:
        sizes = [-(-capacity // _WAYS) * _WAYS]
        while sizes[-1] > _WAYS:
            sizes.append(-(-sizes[-1] // _WAYS**2) * _WAYS)
        self.capacity = capacity
        self._starts = np.cumsum([0, *sizes])  # of each level, from the leaves to the root
        self._nodes = np.zeros(self._starts[-1] + 1)

    @property
    def total(self) -> float:
        return self._nodes[-1]

    def set(self, slots: np.ndarray, weights: np.ndarray | float) -> None:
        self._nodes[slots] = weights
        _add_up(self._nodes, self._starts, slots)

    def fill(self, keys: range, weight: float) -> np.ndarray:
        """Set the slots of a range of keys, and return them."""
        slots = np.arange(keys.start, keys.stop) % self.capacity
        self.set(slots, weight)
        return slots

    def draw(self, uniforms: np.ndarray, first: int) -> tuple[np.ndarray, np.ndarray]:
        """A key for each number in [0, 1), in a ring that starts at `first`, and its weight."""
        return _descend(self._nodes, self._starts, uniforms, first, self.capacity)


@kernel
def _add_up(nodes: np.ndarray, starts: np.ndarray, slots: np.ndarray) -> None:
    for level in range(1, len(starts)):
        done = -1
        for slot in slots:
            parent = slot >> 4 * level
            if parent != done:
                at = np.uint64(starts[level - 1] + parent * _WAYS)  # unsigned, which spares a check for each index
                a = b = c = d = 0.0
                for child in range(at, at + np.uint64(_WAYS), np.uint64(4)):
                    a, b = a + nodes[child], b + nodes[child + 1]
                    c, d = c + nodes[child + 2], d + nodes[child + 3]
                nodes[starts[level] + parent], done = (a + b) + (c + d), parent


@kernel
def _descend(
    nodes: np.ndarray, starts: np.ndarray, uniforms: np.ndarray, first: int, capacity: int
) -> tuple[np.ndarray, np.ndarray]:
    masses, chosen = uniforms * nodes[-1], np.zeros(len(uniforms), np.int64)
    # Level by level, and with no branch on the data, so that the cache misses of all draws overlap.
    for level in range(len(starts) - 2, -1, -1):
        for draw in range(len(chosen)):
            at, mass = starts[level] + chosen[draw] * _WAYS, masses[draw]
            running, below, pick = 0.0, 0.0, 0
            for child in range(_WAYS):
                weight = nodes[at + child]
                reached = (running <= mass) & (weight > 0)  # so rounding can never land on a zero
                pick, below = (child, running) if reached else (pick, below)
                running += weight
            chosen[draw], masses[draw] = chosen[draw] * _WAYS + pick, mass - below
    return first + (chosen - first) % capacity, nodes[chosen]
