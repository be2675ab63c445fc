"""Random actions."""

from typing import Any

from gymnasium import spaces

_BLOCK = 32


class RandomActions:
    """The samples of a space. Discrete ones are drawn a block at a time, which gives the same values sooner."""

    def __init__(self, space: spaces.Space) -> None:
        self.space: Any = space
        self._drawn: list[Any] = []  # the next one is last

    def seed(self, seed: int) -> None:
        self.space.seed(seed)
        self._drawn = []

    def sample(self) -> Any:
        if not self._drawn:
            space, kind = self.space, type(self.space)
            if kind is spaces.Discrete and space.dtype == "int64":
                block = space.np_random.integers(space.n, size=_BLOCK)
            elif kind is spaces.MultiDiscrete:
                block = (space.np_random.random((_BLOCK, *space.shape)) * space.nvec).astype(space.dtype)
            else:
                return space.sample()
            self._drawn = list(block + space.start)[::-1]
        return self._drawn.pop()
