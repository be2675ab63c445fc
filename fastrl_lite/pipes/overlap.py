"""Noticing rows that were merged before they were stored.

Each such row stands for several steps, and the next row starts one step later. Merging them again would count rewards
twice. No field says that a row is merged, so it takes two signs: the next step does not start from its `next_state`,
and it is discounted or its reward shows in `total_reward` too early. Either sign alone has harmless causes, such as
augmented states or an env's own discounts. Both can meet behind a `map`, so there they only give a warning, as does a
discount in rows that have no observations to compare.
"""

import itertools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastrl_lite.data.rows import Record, Rows
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.values import widen_bfloat16
from fastrl_lite.episodes.foreign import is_observation
from fastrl_lite.episodes.rules import Flags, follows
from fastrl_lite.episodes.window_batch import pick_rows

Numbers = Sequence[Any]  # step_n, discount, reward and total_reward, of one row or many

_ROUNDING = 1e-4  # of a float32 sum
_COARSEST_ROUNDING = 2**-7  # of bfloat16
MERGED_AGAIN = (
    "merged already: each stands for several steps and overlaps the next, so merging them again would count "
    "rewards twice. Use them as they are, or store single steps and merge after reading."
)


class OverlapAlarm:
    """How one pipe reports such rows. It warns only once."""

    def __init__(self, may_raise: bool, explanation: str) -> None:
        self.has_warned = False
        self._may_raise = may_raise
        self._explanation = explanation

    def report(self, is_sure: bool) -> None:
        if is_sure and self._may_raise:
            raise ValueError(f"these rows are {self._explanation}")
        self.has_warned = True
        warnings.warn(f"unless they are single steps, these rows are {self._explanation}", stacklevel=2)


class OverlapCheck:
    """For rows of one schema, whose `reward` and `discount` are float32."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        twins = _list_twins(schema)
        observations = [(leaf, twin) for leaf, twin in twins if is_observation(str(leaf.path[0]))]
        self._twins = observations or twins
        # Any other pair may differ by design, and so may bytes and the floats that were scaled from them.
        self._is_sure = bool(observations) and all(
            leaf.dtype == twin.dtype or ("float" in leaf.dtype and "float" in twin.dtype) for leaf, twin in observations
        )
        self._has_step_n = "step_n" in schema.fields
        has_total = any(leaf.name == "total_reward" and str(leaf) in ("float32", "float64") for leaf in schema.leaves)
        self._names = "step_n", "discount", "reward", "total_reward" if has_total else ""  # no such field, so zero
        self._read = schema.reader(*self._names)

    def check_window(self, records: Sequence[Record], alarm: OverlapAlarm) -> None:
        if alarm.has_warned:
            return
        for earlier, later in itertools.pairwise(records):
            if not self._looks_merged(self._read(earlier), self._read(later)):
                continue
            if not self._states_join(*(Rows.from_records(self._schema, [row]) for row in (earlier, later))):
                alarm.report(self._is_sure)
                return

    def check_linked(self, parts: list[Rows], following: np.ndarray, alarm: OverlapAlarm) -> None:
        """The same for the rows of a `WindowBatch`."""
        if alarm.has_warned:
            return
        columns = np.array([np.concatenate([part.numbers(name, np.float64) for part in parts]) for name in self._names])
        earlier = np.flatnonzero(following >= 0).astype(following.dtype)
        with np.errstate(invalid="ignore"):  # infinite rewards
            earlier = earlier[self._looks_merged(list(columns[:, earlier]), list(columns[:, following[earlier]]))]
        if len(earlier) and not self._states_join(pick_rows(parts, earlier), pick_rows(parts, following[earlier])):
            alarm.report(self._is_sure)

    def _looks_merged(self, earlier: Numbers, later: Numbers) -> Flags:
        step_before, discount, reward, total = earlier
        step_n, _, later_reward, later_total = later
        is_next_step = follows(step_before, step_n, False) | (not self._has_step_n)
        is_discounted = (discount > 0) & (discount < 1)
        if not self._twins:
            return is_next_step & is_discounted
        # A gamma of 1 leaves no discount. Then the episode's first reward must show that rewards are not scaled.
        is_first_reward = (reward == total) & (reward != 0) & ((step_before <= 1) | (later_total == total))
        misses_total = abs(total + later_reward - later_total) > _ROUNDING * (abs(total) + abs(later_reward))
        return is_next_step & (is_discounted | (is_first_reward & misses_total))

    def _states_join(self, earlier: Rows, later: Rows) -> bool:
        """Whether every later row is seen to start where the earlier one ended."""
        for leaf, twin in self._twins:
            start, end = _values(later, leaf), _values(earlier, twin)
            if np.array_equal(start, end):
                continue
            if leaf.varies or twin.varies:  # their stubs were compared, and nothing rounds those
                return False
            rounding = 0 if leaf.dtype == twin.dtype else _COARSEST_ROUNDING
            if not np.allclose(start, end, rtol=rounding, atol=rounding * 1e-5, equal_nan=True):  # float16 underflows
                return False
        return bool(self._twins)


def _list_twins(schema: Schema) -> list[tuple[Leaf, Leaf]]:
    """Each leaf `x` that has a `next_x` of its size, with that."""
    by_path = {leaf.path: leaf for leaf in schema.leaves}
    pairs = ((leaf, by_path.get((f"next_{leaf.path[0]}", *leaf.path[1:]))) for leaf in schema.leaves)
    return [(leaf, twin) for leaf, twin in pairs if twin and math.prod(twin.shape) == math.prod(leaf.shape)]


def _values(rows: Rows, leaf: Leaf) -> np.ndarray:
    column = rows.schema.view(rows.records, rows.schema.positions[leaf.path])
    return (widen_bfloat16(column) if leaf.dtype == "bfloat16" else column).ravel()
