"""Batches of a fixed number of rows."""

from collections.abc import Iterable, Sequence

from fastrl_lite._arguments import check_int
from fastrl_lite._core.steps import is_one_step, is_packed_step
from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.step import PackedStep
from fastrl_lite.pipes.items import as_batch
from fastrl_lite.runtime import Stage
from fastrl_lite.runtime.pipe import ItemKind, Length, Setting, State
from fastrl_lite.runtime.plain import count_steps
from fastrl_lite.runtime.sharding import Shard, count_batches

_Part = PackedStep | SimpleStep | StepBatch  # a step of which no field has been read waits packed
_to_record = SimpleStep.to_record  # a step's `__getattr__` makes its methods slow to find


class BatchAccumulator:
    """Steps and batches that wait to be given as one batch."""

    __slots__ = ("parts", "rows")

    def __init__(self, items: Iterable[SimpleStep | StepBatch] = ()) -> None:
        self.parts: list[_Part] = list(items)
        self.rows = count_steps(self.parts)

    def add(self, item: object) -> None:
        """Keep a copy, since a source may write into its tensors again while they wait here."""
        if is_one_step(item):
            self.parts.append(_to_record(item) if is_packed_step(item) else item.replace())
            self.rows += 1
        else:
            batch = as_batch(item).replace()
            self.parts.append(batch)
            self.rows += len(batch)

    def items(self) -> list[object]:
        return list(map(_as_item, self.parts))

    def take_all(self) -> StepBatch:
        """It clears itself first, so that one bad item does not fail later batches."""
        parts, self.parts, self.rows = self.parts, [], 0
        if set(map(type, parts)) == {tuple}:
            schemas, records = zip(*parts)
            if len(set(schemas)) == 1:
                return StepBatch.from_rows(Rows.from_records(schemas[0], records))
        items = list(map(_as_item, parts))
        steps = [item for item in items if type(item) is SimpleStep]
        return StepBatch.stack(steps) if len(steps) == len(items) else StepBatch.cat(map(as_batch, items))

    def take_batches(self, size: int) -> list[StepBatch]:
        """As many of exactly that size as there are rows for. The rest stays."""
        if self.rows < size:
            return []
        rows = self.take_all()
        if len(rows) == size:
            return [rows]
        in_full_batches = len(rows) // size * size
        if in_full_batches < len(rows):
            self.parts, self.rows = [rows[in_full_batches:]], len(rows) - in_full_batches
        return [rows[start : start + size] for start in range(0, in_full_batches, size)]


def _as_item(part: _Part) -> SimpleStep | StepBatch:
    return SimpleStep.from_record(*part) if isinstance(part, tuple) else part


class AccumulatingStage(Stage):
    """A pipe that gathers rows into batches, and whose whole state is those that wait."""

    def __init__(self, pipe: Iterable[object]) -> None:
        super().__init__(pipe)
        self._waiting = BatchAccumulator()

    def flush(self) -> list[StepBatch]:
        return [self._waiting.take_all()] if self._waiting.rows else []

    def item_kind(self) -> ItemKind:
        return ItemKind.MANY

    def held_items(self) -> list[object]:
        return self._waiting.items()

    def keep_share(self, shard: Shard) -> None:
        self._waiting = BatchAccumulator(shard.keep(self._waiting.items()))

    def state_dict(self) -> State:
        return {"held": self._waiting.items()}

    def load_state_dict(self, state: State) -> None:
        self._waiting = BatchAccumulator(state["held"])


class StepBatcher(AccumulatingStage):
    """Join or cut steps and batches into `StepBatch`es of one size.

    Args:
        pipe: Steps or batches.
        bs: The rows in a batch.
        drop_last: Whether to drop the shorter batch that the source's end releases.
    """

    def __init__(self, pipe: Iterable[object], bs: int = 1, drop_last: bool = False) -> None:
        super().__init__(pipe)
        self.bs = check_int("bs", bs)
        self.drop_last = bool(drop_last)

    def push(self, item: object) -> Sequence[StepBatch]:
        waiting = self._waiting
        waiting.add(item)
        return waiting.take_batches(self.bs) if waiting.rows >= self.bs else ()

    def flush(self) -> list[StepBatch]:
        rest = super().flush()
        return [] if self.drop_last else rest

    def measure_pass(self, shard: Shard) -> Length:
        rows = self.source_length(shard).rows
        batches = count_batches(rows, self.bs, self.drop_last)
        return Length(batches, batches and batches * self.bs if self.drop_last else rows)

    def describe_settings(self) -> dict[str, Setting]:
        return {"bs": self.bs, "drop_last": self.drop_last}
