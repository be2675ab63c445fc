"""Which row of a ring follows which: one index for each handle, shared by its sampler and by `episodes()`.

The index reads each row once, when it is first needed after the row came. It follows from the rows, so it is not saved.
"""

import functools
from collections.abc import Collection, Iterator
from typing import Any, Protocol

import numpy as np

from fastrl_lite._core.linking import RingLinks, Steps, Stretches
from fastrl_lite.data.merged import NEXT_STEP_N, check_single_steps
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.episodes.links import LINK_FIELDS, STEP_FIELDS

_DTYPES = STEP_FIELDS | {"proc_id": np.int64, "agent_id": np.int64}
LINKED_FIELDS = tuple(_DTYPES)  # an update of any other field leaves the index alone


class IndexedRing(Protocol):
    capacity: int
    schema: Schema | None
    rewinds: int
    episode_index: Any  # made and kept by `episode_index`

    def count_regroupings(self, edits: int) -> int: ...

    def read_fields(self, keys: np.ndarray, fields: Collection[str]) -> Rows: ...

    def chunks(self, first: int, end: int) -> Iterator[np.ndarray]: ...


class RingRows(Protocol):
    """The rows that a ring holds at one moment."""

    first: int
    end: int
    edits: int

    @property
    def ring(self) -> IndexedRing: ...


def episode_index(rows: RingRows) -> "EpisodeIndex":
    """The index of this ring, with all of these rows in it."""
    ring = rows.ring
    history = ring.rewinds, ring.count_regroupings(rows.edits)
    index: EpisodeIndex | None = ring.episode_index
    if index is None or index.history != history or index.links.first > rows.first or index.links.end > rows.end:
        index = ring.episode_index = EpisodeIndex(ring, history)
    if index.links.first != rows.first or index.links.end != rows.end:
        index.catch_up(rows)
    return index


class EpisodeIndex:
    """It holds until rows move between episodes, or the ring goes back in time. Then the ring gets a new one."""

    def __init__(self, ring: IndexedRing, history: tuple[int, int]) -> None:
        leaves = () if ring.schema is None else ring.schema.leaves
        numbers = {leaf.path for leaf in leaves if not leaf.shape and not leaf.varies}
        for name in LINK_FIELDS:
            if (name,) not in numbers:
                raise ValueError(f"this sampler needs the field {name!r}, of one number a row, which the rows lack")
        self.history = history
        self.links = RingLinks(ring.capacity)
        self._fields = [name for name in LINKED_FIELDS if (name,) in numbers]
        self._checked_end = 0  # the rows before this key have passed `check_spans_are_known`

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of a ring builds its own."""
        return type(None), ()

    @functools.cached_property
    def stretches(self) -> Stretches:
        return Stretches(self.links)

    def catch_up(self, rows: RingRows) -> None:
        self.links.evict(rows.first)
        for keys in rows.ring.chunks(self.links.end, rows.end):
            read = rows.ring.read_fields(keys, self._fields)
            columns = {name: read.numbers(name, _DTYPES[name]) for name in self._fields}
            stream = columns.pop("proc_id", None)
            if "agent_id" in columns:  # in a game, each agent has its own series of episodes
                stream = (columns.pop("agent_id") << 32) + (0 if stream is None else stream)
            self.links.extend(Steps(len(keys), **columns, stream=stream))

    def check_spans_are_known(self, rows: RingRows, needed_by: str) -> None:
        """Refuse rows that lack `next_step_n`, unless they count as single steps."""
        ring, schema = rows.ring, rows.ring.schema
        if schema is None or NEXT_STEP_N in schema.fields:
            return
        check_single_steps(schema.gamma, 0, needed_by)
        for keys in ring.chunks(max(self._checked_end, rows.first), rows.end) if "discount" in schema.fields else ():
            check_single_steps(None, ring.read_fields(keys, ["discount"]).numbers("discount", np.float64), needed_by)
            self._checked_end = keys.item(-1) + 1
