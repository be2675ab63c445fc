"""The fields that place a row in its episode, and how they are read from one record or many."""

import functools
from collections.abc import Callable

import numpy as np

from fastrl_lite.data.kernels import kernel
from fastrl_lite.data.rows import Record, Rows
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.episodes.foreign import foreign_episode_id, mixes_episodes
from fastrl_lite.episodes.rules import has_states

ENV, STEP, EPISODE, ENDS = range(4)  # the columns of `Marks.table`
_COUNTERS, _FLAGS = ("env_id", "step_n", "episode_id"), ("terminated", "truncated")
_STANDARD = [Leaf((name,), "int64") for name in _COUNTERS] + [Leaf((name,), "bool") for name in _FLAGS]


class Marks:
    """Where those fields lie in a schema. One that the rows lack reads as zero."""

    def __init__(self, schema: Schema) -> None:
        self.read = schema.reader(*_COUNTERS, *_FLAGS)
        self.has_step_n = "step_n" in schema.fields
        self.has_env_id = "env_id" in schema.fields
        self.mixes_episodes = mixes_episodes(schema)
        self.foreign_id = foreign_episode_id(schema)
        self.state_spans = _state_spans(schema)
        self._schema = schema
        offsets = dict(zip(schema.leaves, schema.offsets))
        is_standard = all(leaf in offsets for leaf in _STANDARD)
        self._standard_offsets = np.array([offsets[leaf] for leaf in _STANDARD], np.int64) if is_standard else None

    @functools.cached_property
    def read_discount(self) -> Callable[[Record], tuple[int, float]]:
        """With the `step_n` before it."""
        return self._schema.reader("step_n", "discount")

    @functools.cached_property
    def read_foreign_id(self) -> Callable[[Record], tuple[int, ...]]:
        return self._schema.reader("env_id", self.foreign_id or "")

    def check_can_skip(self) -> None:
        if not self.has_step_n:
            raise ValueError("skipping needs the field 'step_n', which these rows lack")

    def starts_at_next_state(self, earlier: Record, later: Record) -> bool:
        """Whether the `state` of the later record is, bit for bit, the `next_state` of the earlier."""
        spans = self.state_spans.tolist()
        are_equal = (later[state : state + size] == earlier[twin : twin + size] for state, twin, size in spans)
        return bool(spans) and all(are_equal)

    def table(self, parts: list[Rows]) -> np.ndarray:
        """`int64[rows, 4]`, for the rows of these parts in turn."""
        table = np.empty((sum(map(len, parts)), 4), np.int64)
        start = 0
        for part in parts:
            self._fill(table[start : start + len(part)], part)
            start += len(part)
        return table

    def _fill(self, table: np.ndarray, rows: Rows) -> None:
        if self._standard_offsets is not None:  # the fast path: one pass over the records, and not one for each field
            _read_standard(rows.records, rows.records.view(np.int64), self._standard_offsets, table)
            return
        for column, name in enumerate(_COUNTERS):
            table[:, column] = rows.numbers(name, np.int64)
        table[:, ENDS] = ends_of(rows)


marks_of = functools.lru_cache(maxsize=64)(Marks)


def ends_of(rows: Rows) -> np.ndarray:
    """`links.ends_episode` for packed rows, which spares a view of every other field."""
    return rows.numbers("terminated", np.bool_) | rows.numbers("truncated", np.bool_)


def _state_spans(schema: Schema) -> np.ndarray:
    """For each leaf of `state`: its offset, that of its twin in `next_state`, and its size. Empty if one has none."""
    spans = []
    for position in schema.fields["state"] if has_states(schema) else ():
        leaf = schema.leaves[position]
        twin = schema.positions["next_state", *leaf.path[1:]]
        spans.append((schema.offsets[position], schema.offsets[twin], leaf.nbytes))
    return np.array(spans, np.int64).reshape(-1, 3)


@kernel
def _read_standard(records: np.ndarray, integers: np.ndarray, offsets: np.ndarray, table: np.ndarray) -> None:
    """`integers` is the records again, seen as that type."""
    at_env, at_step, at_episode = offsets[0] >> 3, offsets[1] >> 3, offsets[2] >> 3
    at_terminated, at_truncated = offsets[3], offsets[4]
    for row in range(len(table)):
        table[row, ENV] = integers[row, at_env]
        table[row, STEP] = integers[row, at_step]
        table[row, EPISODE] = integers[row, at_episode]
        table[row, ENDS] = records[row, at_terminated] | records[row, at_truncated]
