import numpy as np

def uniform_keys(rng: np.random.Generator, count: int, first: int, end: int) -> np.ndarray:
    """`count` keys from `first` up to `end`, with replacement. Each takes one double from the generator."""

def uniform_up_to(rng: np.random.Generator, highest: np.ndarray) -> np.ndarray:
    """What `rng.integers(highest + 1)` gives for int64 limits below 2**32, without its cost for a call."""

class SumTree:
    """A float64 weight for each slot of a ring, at first zero. A key's slot is `key % capacity`."""

    def __init__(self, capacity: int, weights: np.ndarray | None = None) -> None: ...
    @property
    def capacity(self) -> int: ...
    @property
    def total(self) -> float:
        """The sum of all weights."""

    def set(self, keys: np.ndarray, weights: np.ndarray) -> None:
        """Give each of these int64 keys its weight."""

    def fill(self, first: int, end: int, weight: float) -> None:
        """Give one weight to the keys from `first` up to `end`."""

    def draw(self, rng: np.random.Generator, count: int, first: int) -> tuple[np.ndarray, np.ndarray]:
        """Keys of a ring that starts at `first`, in proportion to their weights; and those weights."""

def store_priorities(
    tree: SumTree,
    stored: np.ndarray,
    is_admitted: np.ndarray | None,
    keys: np.ndarray,
    priorities: np.ndarray,
    first: int,
    end: int,
    alpha: float,
) -> float:
    """Write the priorities of the keys from `first` up to `end`, and return the highest of them.

    Each goes into `stored`, by slot, and raised to `alpha` into the tree, unless its slot is not admitted. Of a key
    given twice, the larger priority wins. If one is negative, NaN or too large, it raises and changes nothing.
    """

def importance_weights(weights: np.ndarray, beta: float) -> np.ndarray:
    """(len·P)^-beta over its largest value, as float32. That comes to (least weight / weight)^beta."""

def reduce_runs(keys: np.ndarray, priorities: np.ndarray, before: int, share: float) -> np.ndarray:
    """For each run, `share` of its largest priority plus the rest of its mean, over the real rows after `before`."""
