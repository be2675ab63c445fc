"""Batches of a fixed number of rows."""

from collections.abc import Iterable

from fastrl_lite._arguments import check_int
from fastrl_lite.data import StepBatch
from fastrl_lite.pipes.pile import Pile
from fastrl_lite.runtime import Stage
from fastrl_lite.runtime.pipe import ItemKind, Length, Setting, State
from fastrl_lite.runtime.sharding import Shard, count_batches


class PilingStage(Stage):
    """A pipe that gathers rows into batches, and whose whole state is those that wait."""

    def __init__(self, pipe: Iterable[object]) -> None:
        super().__init__(pipe)
        self._pile = Pile()

    def flush(self) -> list[StepBatch]:
        return [self._pile.take_all()] if self._pile.rows else []

    def item_kind(self) -> ItemKind:
        return ItemKind.MANY

    def held_items(self) -> list[object]:
        return self._pile.items()

    def keep_share(self, shard: Shard) -> None:
        self._pile = Pile(shard.keep(self._pile.items()))

    def state_dict(self) -> State:
        return {"held": self._pile.items()}

    def load_state_dict(self, state: State) -> None:
        self._pile = Pile(state["held"])


class StepBatcher(PilingStage):
    """`StepBatch`es of `bs` rows. The source's end releases a shorter one, unless `drop_last`."""

    def __init__(self, pipe: Iterable[object], bs: int = 1, drop_last: bool = False) -> None:
        super().__init__(pipe)
        self.bs = check_int("bs", bs)
        self.drop_last = bool(drop_last)

    def push(self, item: object) -> list[StepBatch]:
        pile = self._pile
        pile.add(item)
        return pile.take_batches(self.bs)

    def flush(self) -> list[StepBatch]:
        rest = super().flush()
        return [] if self.drop_last else rest

    def measure_pass(self, shard: Shard) -> Length:
        rows = self.source_length(shard).rows
        batches = count_batches(rows, self.bs, self.drop_last)
        return Length(batches, batches and batches * self.bs if self.drop_last else rows)

    def describe_settings(self) -> dict[str, Setting]:
        return {"bs": self.bs, "drop_last": self.drop_last}
