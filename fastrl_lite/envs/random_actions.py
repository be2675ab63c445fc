"""Random actions."""

from collections.abc import Iterable

import numpy as np
from gymnasium import spaces

from fastrl_lite.data.tree import Tree

_SCALAR_BLOCK = 128
_ARRAY_BLOCK = 32


class RandomActions:
    """The samples of a space. Discrete ones are drawn a block at a time, which gives the same values sooner."""

    def __init__(self, space: spaces.Space, drawn: Iterable[np.ndarray] = ()) -> None:
        self.space = space
        self.drawn = list(drawn)  # the next one is last

    def seed(self, seed: int) -> None:
        self.space.seed(seed)
        self.drawn = []

    def sample(self) -> Tree:
        if self.drawn:
            return self.drawn.pop()
        block = self._draw_block()
        if block is None:
            return self.space.sample()
        self.drawn = list(block[::-1])
        return self.drawn.pop()

    def _draw_block(self) -> np.ndarray | None:
        space = self.space
        if type(space) is spaces.Discrete and space.dtype == "int64":
            start = int(space.start)
            return space.np_random.integers(start, start + int(space.n), _SCALAR_BLOCK)
        if type(space) is not spaces.MultiDiscrete:
            return None
        scaled = space.np_random.random((_ARRAY_BLOCK, *space.shape))
        scaled *= space.nvec.astype(np.float64)  # or NumPy would convert it again for each row
        block = scaled.astype(space.dtype)
        if np.count_nonzero(space.start):
            block += space.start
        return block
