"""The rows at the start of a run that take random actions."""

import dataclasses
from collections.abc import Iterable

from fastrl_lite.data.schema import Leaf
from fastrl_lite.runtime.sharding import Shard


@dataclasses.dataclass(slots=True)
class WarmUp:
    """Workers divide `rows` as they do `n`, so none has to hear from another."""

    rows: int  # over all workers, and since they started
    stepped: int = 0  # by this worker since then, whether at random or not
    shard: Shard = dataclasses.field(default_factory=Shard)

    def divide(self, shard: Shard) -> None:
        """Rows that were stepped before the workers started count for them all."""
        if shard != self.shard:
            self.rows, self.stepped, self.shard = max(0, self.rows - self.stepped), 0, shard

    def rows_left(self, envs: int) -> int:
        """Of this worker's share, if all workers together have so many envs."""
        if self.stepped >= self.rows:
            return 0
        return max(0, self.shard.share(self.rows, envs) - self.stepped)

    def save(self, owed_rows: int = 0) -> list[int]:
        """With `owed_rows`, as if so many had not been stepped yet."""
        return [self.rows, max(0, self.stepped - owed_rows), *self.shard]

    def load(self, saved: list[int]) -> None:
        self.rows, self.stepped, self.shard = saved[0], saved[1], Shard(*saved[2:])


def refuse_log_prob(extras: Iterable[Leaf] | None) -> None:
    if any(leaf.path[0] == "log_prob" for leaf in extras or ()):
        raise ValueError(
            "random_steps cannot be used with an agent that gives log_prob, which would be that of its own action "
            "and not of the random one that is stored. Leave out one of the two."
        )
