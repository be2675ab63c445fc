"""Drawing slots in proportion to their weights."""

import numpy as np

from fastrl_lite.data.kernels import address, kernel, load_double, prefetch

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
        _set(self._nodes, self._starts, slots, weights if type(weights) is np.ndarray else np.full(len(slots), weights))

    def fill(self, keys: range, weight: float) -> np.ndarray:
        """Set the slots of a range of keys, and return them."""
        slots = np.arange(keys.start, keys.stop) % self.capacity
        self.set(slots, weight)
        return slots

    def draw(self, uniforms: np.ndarray, first: int) -> tuple[np.ndarray, np.ndarray]:
        """A key for each number in [0, 1), in a ring that starts at `first`, and in its place the weight."""
        keys = np.zeros(len(uniforms), np.int64)
        _descend(self._nodes, self._starts, uniforms, first, self.capacity, keys)
        return keys, uniforms


@kernel
def _quarters(start: int) -> tuple[float, float, float, float]:
    """The sums of the children at an address, four at a time."""
    return _four(start), _four(start + 32), _four(start + 64), _four(start + 96)


@kernel
def _four(start: int) -> float:
    return (load_double(start) + load_double(start + 8)) + (load_double(start + 16) + load_double(start + 24))


@kernel
def _choose(mass: float, a: float, b: float, c: float, d: float) -> tuple[int, float]:
    """Which of four weights `mass` falls in, and how far in. Rounding never lands it on a zero; nothing branches."""
    past_a, past_b, past_c = (mass >= a) & (b + c + d > 0), (mass >= a + b) & (c + d > 0), (mass >= a + b + c) & (d > 0)
    return np.int64(past_a) + past_b + past_c, max(0.0, mass - (a * past_a + b * past_b + c * past_c))  # type: ignore[return-value]


@kernel
def _set(nodes: np.ndarray, starts: np.ndarray, slots: np.ndarray, weights: np.ndarray) -> None:
    for at in range(len(slots)):
        nodes[slots[at]] = weights[at]
    base = address(nodes)
    for level in range(1, len(starts)):
        done = -1
        for slot in slots:
            parent = slot >> 4 * level
            if parent != done:
                a, b, c, d = _quarters(base + 8 * (starts[level - 1] + parent * _WAYS))
                nodes[starts[level] + parent], done = (a + b) + (c + d), parent


@kernel
def _descend(
    nodes: np.ndarray, starts: np.ndarray, masses: np.ndarray, first: int, capacity: int, chosen: np.ndarray
) -> None:
    masses *= nodes[-1]
    base = address(nodes)
    # Level by level, so that the cache misses of all draws overlap.
    for level in range(len(starts) - 2, -1, -1):
        for draw in range(len(chosen)):
            at = base + 8 * (starts[level] + chosen[draw] * _WAYS)
            a, b, c, d = _quarters(at)
            quarter, mass = _choose(masses[draw], a, b, c, d)
            at += 32 * quarter
            child, mass = _choose(
                mass, load_double(at), load_double(at + 8), load_double(at + 16), load_double(at + 24)
            )
            chosen[draw], masses[draw] = chosen[draw] * _WAYS + 4 * quarter + child, mass
            if level:
                below = base + 8 * (starts[level - 1] + chosen[draw] * _WAYS)
                for offset in (0, 64, 120):
                    prefetch(below + offset)
    offset = first % capacity
    for draw in range(len(chosen)):
        masses[draw] = nodes[chosen[draw]]
        chosen[draw] += first - offset + capacity * (chosen[draw] < offset)
