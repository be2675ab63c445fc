"""Batches of a fixed number of rows."""

import dataclasses
from collections.abc import Iterable

from fastrl_lite._arguments import check_int
from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.step import PackedStep
from fastrl_lite.datapipes.pipe import method
from fastrl_lite.pipes.items import as_batch
from fastrl_lite.pipes.lane import Lane
from fastrl_lite.runtime import Stage
from fastrl_lite.runtime.held import count_steps
from fastrl_lite.runtime.node import ItemKind, Setting, State
from fastrl_lite.runtime.sharding import Shard

_WORTH_A_LANE = 4  # rows; finding it costs about as much as one or two

_Part = PackedStep | SimpleStep | StepBatch  # a step of which no field has been read waits packed


@dataclasses.dataclass(slots=True)
class _Held:
    parts: list[_Part]
    rows: int

    def fill_from(self, lane: Lane, most: int) -> None:
        before = len(self.parts)
        try:
            lane.run(self.parts.append, most, passes_on=False)
        finally:
            self.rows += len(self.parts) - before


@method("batch_steps")
class StepBatcher(Stage):
    """`StepBatch`es of `bs` rows. The source's end releases a shorter one, unless `drop_last`."""

    def __init__(self, pipe: Iterable[object], bs: int = 1, drop_last: bool = False) -> None:
        super().__init__(pipe)
        self.bs = check_int("bs", bs)
        self.drop_last = bool(drop_last)
        self._hold([])

    def next_item(self) -> object:
        wanted = self.bs - self._held.rows - 1  # the last row comes the long way, which releases the batch
        lane = Lane.into(self, StepBatcher) if wanted >= _WORTH_A_LANE else None
        if lane is not None:
            self._held.fill_from(lane, wanted)
        return super().next_item()

    def push(self, item: object) -> list[StepBatch]:
        held = self._held
        # Copies, since a source may write into its tensors again while they wait here.
        if type(item) is SimpleStep and not item.is_collated:
            held.parts.append(item.replace() if item.unpacked_fields else SimpleStep.to_record(item))
            held.rows += 1
        else:
            batch = as_batch(item).replace()
            held.parts.append(batch)
            held.rows += len(batch)
        if held.rows < self.bs:
            return []
        rows = self._take()
        if len(rows) == self.bs:
            return [rows]
        in_full_batches = len(rows) // self.bs * self.bs
        if in_full_batches < len(rows):
            self._hold([rows[in_full_batches:]])
        return [rows[start : start + self.bs] for start in range(0, in_full_batches, self.bs)]

    def flush(self) -> list[StepBatch]:
        rest = [self._take()] if self._held.rows else []
        return [] if self.drop_last else rest

    def item_kind(self) -> ItemKind:
        return ItemKind.MANY

    def held_items(self) -> list[object]:
        return list(map(_as_item, self._held.parts))

    def keep_share(self, shard: Shard) -> None:
        self._hold(shard.keep(list(map(_as_item, self._held.parts))))

    def describe_settings(self) -> dict[str, Setting]:
        return {"bs": self.bs, "drop_last": self.drop_last}

    def state_dict(self) -> State:
        return {"held": self.held_items()}

    def load_state_dict(self, state: State) -> None:
        self._hold(state["held"])

    def _hold(self, parts: list[SimpleStep | StepBatch]) -> None:
        self._held = _Held(list(parts), count_steps(parts))

    def _take(self) -> StepBatch:
        parts = self._held.parts
        self._hold([])
        if set(map(type, parts)) == {tuple}:
            schemas, records = zip(*parts)
            if len(set(schemas)) == 1:
                return StepBatch.from_rows(Rows.from_records(schemas[0], records))
        items = list(map(_as_item, parts))
        steps = [item for item in items if type(item) is SimpleStep]
        return StepBatch.stack(steps) if len(steps) == len(items) else StepBatch.cat(map(as_batch, items))


def _as_item(part: _Part) -> SimpleStep | StepBatch:
    return SimpleStep.from_record(*part) if isinstance(part, tuple) else part
