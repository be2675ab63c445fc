"""Random actions."""

import numpy as np
from gymnasium import spaces

from fastrl_lite.data.tree import Tree

_BLOCK = 32


class RandomActions:
    """The samples of a space. Discrete ones are drawn a block at a time, which gives the same values sooner."""

    def __init__(self, space: spaces.Space, drawn: list[np.ndarray] | None = None) -> None:
        self.space = space
        self.drawn = drawn or []  # the next one is last

    def seed(self, seed: int) -> None:
        self.space.seed(seed)
        self.drawn = []

    def sample(self) -> Tree:
        if not self.drawn:
            space = self.space
            if type(space) is spaces.Discrete and space.dtype == "int64":
                block = space.np_random.integers(space.n, size=_BLOCK) + space.start
            elif type(space) is spaces.MultiDiscrete:
                scaled = space.np_random.random((_BLOCK, *space.shape))
                scaled *= space.nvec.astype(np.float64)  # or NumPy would convert it again for each row
                block = scaled.astype(space.dtype)
                block += space.start
            else:
                return space.sample()
            self.drawn = list(block)[::-1]
        return self.drawn.pop()
