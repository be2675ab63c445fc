"""Batches of a fixed number of rows."""

import dataclasses
import operator
from collections.abc import Iterable
from typing import cast

from fastrl_lite._arguments import check_int
from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.data.step import pack_steps
from fastrl_lite.datapipes.pipe import method
from fastrl_lite.pipes.items import as_batch
from fastrl_lite.pipes.lane import Lane
from fastrl_lite.runtime import Stage
from fastrl_lite.runtime.held import count_steps
from fastrl_lite.runtime.node import ItemKind, Setting, State
from fastrl_lite.runtime.sharding import Shard

_WORTH_A_LANE = 4  # rows; finding it costs about as much as one or two
_unpacked_fields = operator.attrgetter("unpacked_fields")


@dataclasses.dataclass(slots=True)
class _Held:
    parts: list[SimpleStep | StepBatch]
    rows: int

    def add_step(self, step: SimpleStep) -> None:
        self.parts.append(step)
        self.rows += 1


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
        lane = Lane.into(self) if wanted >= _WORTH_A_LANE and type(self) is StepBatcher else None
        if lane is not None:
            lane.run(self._held.add_step, wanted, passes_on=False)
        return super().next_item()

    def push(self, item: object) -> list[StepBatch]:
        held = self._held
        # Copies, since a source may write into its tensors again while they wait here.
        if type(item) is SimpleStep and not item.is_collated:
            held.add_step(item.replace() if item.unpacked_fields else item)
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
        return list(self._held.parts)

    def keep_share(self, shard: Shard) -> None:
        self._hold(shard.keep(self._held.parts))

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
        if set(map(type, parts)) != {SimpleStep}:
            return StepBatch.cat(map(as_batch, parts))
        steps = cast(list[SimpleStep], parts)
        return StepBatch.stack(steps) if any(map(_unpacked_fields, steps)) else StepBatch.from_rows(pack_steps(steps))
