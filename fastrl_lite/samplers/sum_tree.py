"""Drawing slots in proportion to their weights.

The leaves hold the weights, and every other node the sum of its sixteen children. All nodes lie in one array, level
after level from the leaves to the root. So node `i` of a level has its children at `16 * i` in the level below.

A sum is always recomputed from its children, never adjusted, so it cannot drift. A draw chooses among sixteen children
in two steps: which quarter of them, and then which of those four.
"""

import numpy as np

from fastrl_lite.data.kernels import kernel, shared_with_kernels
from fastrl_lite.data.raw_memory import aligned_zeros, prefetch_span

_FANOUT_BITS = 4
_FANOUT = 1 << _FANOUT_BITS  # a node's children fill two cache lines, and a million slots need five levels
_NODE_BYTES = 8


class SumTree:
    def __init__(self, capacity: int) -> None:
        level_sizes = [_padded(capacity)]
        while level_sizes[-1] > _FANOUT:
            level_sizes.append(_padded(level_sizes[-1] // _FANOUT))
        self.capacity = capacity
        self._level_starts = np.cumsum([0, *level_sizes])  # the last is the root's
        self._nodes = aligned_zeros(self._level_starts[-1] + 1)

    @property
    def total(self) -> float:
        return self._nodes[-1]

    def set(self, slots: np.ndarray, weights: np.ndarray) -> None:
        _set_leaves(self._nodes, self._level_starts, slots, weights)

    def fill(self, slots: np.ndarray, weight: float) -> None:
        self.set(slots, np.full(len(slots), weight))

    def slots_of(self, keys: range) -> np.ndarray:
        return np.arange(keys.start, keys.stop) % self.capacity

    def draw(self, uniforms: np.ndarray, first: int) -> tuple[np.ndarray, np.ndarray]:
        """A key for each number in [0, 1), in a ring that starts at `first`, and in that number's place its weight."""
        keys = np.zeros(len(uniforms), np.int64)
        _draw(self._nodes, self._level_starts, uniforms, first, self.capacity, keys)
        return keys, uniforms


def _padded(size: int) -> int:
    """Rounded up, so that every parent has all of its children."""
    return (size + _FANOUT - 1) // _FANOUT * _FANOUT


@shared_with_kernels
def _four_nodes(nodes: np.ndarray, start: int) -> tuple[float, float, float, float]:
    at = np.uint64(start)  # an unsigned index spares each read its test for a negative one
    return nodes[at], nodes[at + np.uint64(1)], nodes[at + np.uint64(2)], nodes[at + np.uint64(3)]


@shared_with_kernels
def _total(four: tuple[float, float, float, float]) -> float:
    return (four[0] + four[1]) + (four[2] + four[3])


@shared_with_kernels
def _quarter_sums(nodes: np.ndarray, first_child: int) -> tuple[float, float, float, float]:
    """The sums of one node's children, four at a time."""
    return (
        _total(_four_nodes(nodes, first_child)),
        _total(_four_nodes(nodes, first_child + 4)),
        _total(_four_nodes(nodes, first_child + 8)),
        _total(_four_nodes(nodes, first_child + 12)),
    )


@shared_with_kernels
def _choose(mass: float, weights: tuple[float, float, float, float]) -> tuple[int, float]:
    """Which of four weights `mass` falls in, and how far in. Rounding never lands it on a weight of zero."""
    a, b, c, d = weights
    # Arithmetic in place of branches, which a random mass would mispredict half of the time.
    is_past_a = (mass >= a) & (b + c + d > 0)
    is_past_b = (mass >= a + b) & (c + d > 0)
    is_past_c = (mass >= a + b + c) & (d > 0)
    left_sum = a * is_past_a + b * is_past_b + c * is_past_c
    chosen = 1 * is_past_a + is_past_b + is_past_c
    return chosen, mass - left_sum if mass > left_sum else 0.0


@kernel
def _set_leaves(nodes: np.ndarray, level_starts: np.ndarray, slots: np.ndarray, weights: np.ndarray) -> None:
    for at in range(len(slots)):
        first_sibling = slots[at] // _FANOUT * _FANOUT
        prefetch_span(nodes, first_sibling * _NODE_BYTES, _FANOUT * _NODE_BYTES)
        nodes[slots[at]] = weights[at]
    for level in range(1, len(level_starts)):
        last_parent = -1
        for slot in slots:
            parent = slot >> (_FANOUT_BITS * level)
            if parent != last_parent:  # successive slots share a parent
                first_child = level_starts[level - 1] + parent * _FANOUT
                nodes[level_starts[level] + parent] = _total(_quarter_sums(nodes, first_child))
                last_parent = parent


@kernel
def _draw(
    nodes: np.ndarray, level_starts: np.ndarray, masses: np.ndarray, first: int, capacity: int, chosen: np.ndarray
) -> None:
    """`masses` comes as uniforms and leaves as weights. `chosen` comes as zeros, the root, and leaves as keys."""
    for draw in range(len(masses)):
        masses[draw] *= nodes[-1]
    # Level by level, so that the cache misses of all draws overlap.
    for level in range(len(level_starts) - 2, -1, -1):
        for draw in range(len(chosen)):
            first_child = level_starts[level] + chosen[draw] * _FANOUT
            quarter, mass = _choose(masses[draw], _quarter_sums(nodes, first_child))
            child, mass = _choose(mass, _four_nodes(nodes, first_child + 4 * quarter))
            chosen[draw] = chosen[draw] * _FANOUT + 4 * quarter + child
            masses[draw] = mass
            if level > 0:
                first_grandchild = level_starts[level - 1] + chosen[draw] * _FANOUT
                prefetch_span(nodes, first_grandchild * _NODE_BYTES, _FANOUT * _NODE_BYTES)
    first_slot = first % capacity
    for draw in range(len(chosen)):
        slot = chosen[draw]
        has_wrapped = slot < first_slot
        masses[draw] = nodes[slot]
        chosen[draw] = first + slot - first_slot + capacity * has_wrapped
