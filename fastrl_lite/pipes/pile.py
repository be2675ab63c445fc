"""Steps and batches that wait to be given as one batch."""

from collections.abc import Iterable

from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.step import PackedStep
from fastrl_lite.pipes.items import as_batch
from fastrl_lite.runtime.plain import count_steps

_Part = PackedStep | SimpleStep | StepBatch  # a step of which no field has been read waits packed


class Pile:
    __slots__ = ("parts", "rows")

    def __init__(self, items: Iterable[SimpleStep | StepBatch] = ()) -> None:
        self.parts: list[_Part] = list(items)
        self.rows = count_steps(self.parts)

    def add(self, item: object) -> None:
        """It keeps a copy, since a source may write into its tensors again while they wait here."""
        if type(item) is SimpleStep and not item.is_collated:
            self.parts.append(item.replace() if item.unpacked_fields else SimpleStep.to_record(item))
            self.rows += 1
        else:
            batch = as_batch(item).replace()
            self.parts.append(batch)
            self.rows += len(batch)

    def items(self) -> list[object]:
        return list(map(_as_item, self.parts))

    def take_all(self) -> StepBatch:
        """It is left empty also if the parts do not fit together, or every later batch would fail too."""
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
