"""Sampling random actions, and counting the warm-up steps that take them."""

import dataclasses
from collections.abc import Iterable

import numpy as np
from gymnasium import spaces

from fastrl_lite.agents.masks import draw_legal
from fastrl_lite.data.tree import Tree
from fastrl_lite.runtime.sharding import Shard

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

    def sample_legal(self, mask: np.ndarray | None) -> Tree:
        return self.sample() if mask is None else draw_legal(self.space, mask, self.space.np_random)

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


@dataclasses.dataclass(slots=True)
class WarmUp:
    """Counts the `random_steps` rows. Workers divide them as they do `n`, so they need not communicate."""

    rows: int  # over all workers, and since they started
    stepped: int = 0  # by this worker since then, whether at random or not
    shard: Shard = dataclasses.field(default_factory=Shard)

    def divide(self, shard: Shard) -> None:
        """Rows that were stepped before the workers started count for them all."""
        if shard != self.shard:
            self.rows, self.stepped, self.shard = max(0, self.rows - self.stepped), 0, shard

    def rows_left(self, envs: int) -> int:
        """The random rows left of this worker's share, if all workers together have `envs` envs."""
        if self.stepped >= self.rows:
            return 0
        return max(0, self.shard.share(self.rows, envs) - self.stepped)

    def save(self, owed_rows: int = 0) -> list[int]:
        """The state, as if the last `owed_rows` rows had not been stepped yet."""
        return [self.rows, max(0, self.stepped - owed_rows), *self.shard]

    def load(self, saved: list[int]) -> None:
        self.rows, self.stepped, self.shard = saved[0], saved[1], Shard(*saved[2:])
