"""Batches of a fixed number of rows."""

import dataclasses
from collections.abc import Iterable

from fastrl_lite._arguments import check_int
from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.datapipes.pipe import method
from fastrl_lite.pipes.items import as_batch
from fastrl_lite.runtime import Stage
from fastrl_lite.runtime.held import count_steps
from fastrl_lite.runtime.node import ItemKind, Setting, State
from fastrl_lite.runtime.sharding import Shard


@dataclasses.dataclass(slots=True)
class _Held:
    parts: list[SimpleStep | StepBatch]
    rows: int


@method("batch_steps")
class StepBatcher(Stage):
    """`StepBatch`es of `bs` rows. The source's end releases a shorter one, unless `drop_last`."""

    def __init__(self, pipe: Iterable[object], bs: int = 1, drop_last: bool = False) -> None:
        super().__init__(pipe)
        self.bs = check_int("bs", bs)
        self.drop_last = bool(drop_last)
        self._hold([])

    def push(self, item: object) -> list[StepBatch]:
        held = self._held
        # Copies, since a source may write into its tensors again while they wait here.
        if type(item) is SimpleStep and not item.is_collated:
            held.parts.append(item.replace() if item.unpacked_fields else item)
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
        steps = [part for part in parts if type(part) is SimpleStep]
        return StepBatch.stack(steps) if len(steps) == len(parts) else StepBatch.cat(map(as_batch, parts))
