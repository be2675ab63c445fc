"""Batches of a fixed number of rows."""

from collections.abc import Iterable
from typing import Any

import torch

from fastrl_lite._arguments import check_int
from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.data.tree import tree_map
from fastrl_lite.datapipes.pipe import method
from fastrl_lite.datapipes.sharding import Shard
from fastrl_lite.pipes.stage import Logic, Stage
from fastrl_lite.pipes.windows import as_batch


@method("batch_steps")
class StepBatcher(Stage):
    """`StepBatch`es of `bs` rows. The source's end releases a shorter one, unless `drop_last`."""

    def __init__(self, pipe: Iterable[Any], bs: int = 1, drop_last: bool = False) -> None:
        self.bs, self.drop_last = check_int("bs", bs), bool(drop_last)
        super().__init__(pipe, _Batch(self.bs, self.drop_last))


class _Batch(Logic):
    def __init__(self, size: int, drop_last: bool) -> None:
        self.size, self.drop_last = size, drop_last
        self.parts: list[Any] = []
        self.count = 0

    def push(self, item: Any) -> list[StepBatch]:
        self.count += _rows(item)
        self.parts.append(_unshared(item))
        if self.count < self.size:
            return []
        rows = self._take()
        full = len(rows) // self.size * self.size
        if full < len(rows):
            self.parts, self.count = [rows[full:]], len(rows) - full
        return [rows] if len(rows) == self.size else [rows[at : at + self.size] for at in range(0, full, self.size)]

    def flush(self) -> list[StepBatch]:
        rest = [self._take()] if self.count else []
        return [] if self.drop_last else rest

    def keep(self, shard: Shard) -> None:
        self.parts = shard.keep(self.parts)
        self.count = sum(map(_rows, self.parts))

    def _take(self) -> StepBatch:
        parts, self.parts, self.count = self.parts, [], 0
        if all(type(part) is SimpleStep for part in parts):
            return StepBatch.stack(parts)
        return StepBatch.cat(map(as_batch, parts))


def _unshared(item: Any) -> Any:
    """A source may write into its tensors again while the item waits here."""
    if type(item) is SimpleStep:
        return (
            SimpleStep._wrap(item._schema, item._record, tree_map(torch.clone, item._fields)) if item._fields else item
        )
    return StepBatch._wrap(item._packed, tree_map(torch.clone, item._columns), len(item))


def _rows(item: Any) -> int:
    return 1 if type(item) is SimpleStep else len(as_batch(item))
