"""Batches of rows that share a value, such as the responses to one prompt."""

import dataclasses
import warnings
from collections.abc import Hashable, Iterable

import numpy as np

from fastrl_lite._arguments import check_int
from fastrl_lite.data import StepBatch
from fastrl_lite.data.display import counted
from fastrl_lite.data.rows import Rows
from fastrl_lite.pipes.items import as_batch
from fastrl_lite.pipes.upstream import is_fed_by_steppers
from fastrl_lite.runtime import Stage
from fastrl_lite.runtime.pipe import ItemKind, Setting, State
from fastrl_lite.runtime.sharding import Shard

_OF_ONE_WORKER = ("env_id", "episode_id")  # a stepper's rows with one value of these all come from one worker


@dataclasses.dataclass
class _ShortGroup:
    """Its parts are joined only once it is full, so that a row costs the same in a group of any size."""

    parts: list[Rows] = dataclasses.field(default_factory=list)
    rows: int = 0


class RowGrouper(Stage):
    """A `StepBatch` for each `size` rows that share a value of `field`, which may be numbers or text.

    Rows keep their order, wherever the batches were cut. In several workers it would get pieces of each group, so it
    refuses to run there: put it after the loader.

    Args:
        pipe: Steps or batches.
        field: The field that holds the value.
        size: The rows in a group. Groups that are still short at the source's end are dropped, with one warning.
    """

    def __init__(self, pipe: Iterable[object], field: str, size: int) -> None:
        super().__init__(pipe)
        if not isinstance(field, str):
            raise TypeError(f"field must be a field's name, not {field!r}")
        self.field = field
        self.size = check_int("size", size)
        self._short: dict[Hashable, _ShortGroup] = {}

    def push(self, item: object) -> list[StepBatch]:
        batch = as_batch(item)
        if not len(batch):
            return []
        rows = batch.to_rows()
        parts = [(key, at, rows[np.array(at)]) for key, at in self._positions_by_key(rows).items()]
        for key, _, part in parts:  # before anything is changed, so that rows which do not fit cost no others
            if key in self._short and (last := self._short[key].parts[-1]).schema is not part.schema:
                Rows.join([last[:1], part[:1]])

        groups: dict[int, StepBatch] = {}  # by the position of the row that fills each
        for key, positions, part in parts:
            short = self._short.setdefault(key, _ShortGroup())
            short.parts.append(part)
            short.rows += len(part)
            if short.rows < self.size:
                continue
            members = Rows.join(self._short.pop(key).parts)
            in_groups = len(members) // self.size * self.size
            for end in range(self.size, in_groups + 1, self.size):
                groups[positions[end - 1 - len(members)]] = StepBatch.from_rows(members[end - self.size : end])
            if in_groups < len(members):
                self._short[key] = _ShortGroup([members[in_groups:]], len(members) - in_groups)
        return [groups[position] for position in sorted(groups)]

    def flush(self) -> list[StepBatch]:
        short, self._short = self._short, {}
        if short:
            rows = counted(sum(group.rows for group in short.values()), "row")
            warnings.warn(
                f"RowGrouper dropped {counted(len(short), 'group')} of {self.field!r}, with {rows} in all: "
                f"the source ended before each had {self.size}",
                stacklevel=2,
            )
        return []

    def _positions_by_key(self, rows: Rows) -> dict[Hashable, list[int]]:
        leaves = rows.schema.leaves
        names = [f"{leaf.name}." for leaf in leaves]
        columns = [rows.leaf(at) for at, name in enumerate(names) if name.startswith(f"{self.field}.")]
        if not columns:
            known = ", ".join(leaf.name for leaf in leaves)
            raise ValueError(f"RowGrouper needs the field {self.field!r}, which these rows lack. They have {known}")
        keys = zip(*(map(tuple, column.reshape(len(rows), -1).tolist()) for column in columns))
        positions: dict[Hashable, list[int]] = {}
        for position, key in enumerate(keys):
            positions.setdefault(key, []).append(position)
        return positions

    def discard_items(self) -> None:
        self._short = {}
        super().discard_items()

    def item_kind(self) -> ItemKind:
        return ItemKind.MANY

    def held_items(self) -> list[object]:
        return [StepBatch.from_rows(Rows.join(group.parts)) for group in self._short.values()]

    def check_workers(self, workers: int) -> None:
        if workers > 1 and not (self.field in _OF_ONE_WORKER and is_fed_by_steppers(self)):
            raise ValueError(
                f"each of {workers} workers would get only some of the rows that share a {self.field!r}, so groups "
                f"would be split. Group after the loader, as in RowGrouper(loader, {self.field!r}, {self.size})"
            )

    def keep_share(self, shard: Shard) -> None:
        self.check_workers(shard.workers)
        self.load_state_dict({"short": shard.keep(self.held_items())})

    def describe_settings(self) -> dict[str, Setting]:
        return {"field": self.field, "size": self.size}

    def state_dict(self) -> State:
        return {"short": self.held_items()}

    def load_state_dict(self, state: State) -> None:
        groups = (group.to_rows() for group in state["short"])
        self._short = {next(iter(self._positions_by_key(rows))): _ShortGroup([rows], len(rows)) for rows in groups}
