"""Noticing rows that were merged before they were stored.

Each such row stands for several steps, and the next row starts one step later. Merging them again would count rewards
twice. No field says that a row is merged, so it takes two signs: the next step does not start from its `next_state`,
and it is discounted or its reward shows in `total_reward` too early. Either sign alone has harmless causes, such as
augmented states or an env's own discounts.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastrl_lite.data.episodes import Flags, follows, has_states, starts_at_next_state
from fastrl_lite.data.rows import Record, Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.data.window_batch import pick_rows

Numbers = Sequence[Any]  # step_n, discount, reward and total_reward, of one row or many

_ROUNDING = 1e-4  # of a float32 sum


class OverlapCheck:
    """For rows of one schema, whose `reward` and `discount` are float32."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._has_states = has_states(schema)
        self._has_step_n = "step_n" in schema.fields
        has_total = any(leaf.name == "total_reward" and str(leaf) in ("float32", "float64") for leaf in schema.leaves)
        self._names = "step_n", "discount", "reward", "total_reward" if has_total else ""  # no such field, so zero
        self._read = schema.reader(*self._names)

    def check_window(self, records: Sequence[Record]) -> None:
        if not self._has_states:
            return
        for earlier, later in itertools.pairwise(records):
            if self._looks_merged(self._read(earlier), self._read(later)):
                _check_states(Rows.from_records(self._schema, [earlier]), Rows.from_records(self._schema, [later]))

    def check_linked(self, parts: list[Rows], following: np.ndarray) -> None:
        """The same for the rows of a `WindowBatch`."""
        if not self._has_states:
            return
        columns = np.array([np.concatenate([part.numbers(name, np.float64) for part in parts]) for name in self._names])
        earlier = np.flatnonzero(following >= 0).astype(following.dtype)
        with np.errstate(invalid="ignore"):  # infinite rewards
            earlier = earlier[self._looks_merged(list(columns[:, earlier]), list(columns[:, following[earlier]]))]
        if len(earlier):
            _check_states(pick_rows(parts, earlier), pick_rows(parts, following[earlier]))

    def _looks_merged(self, earlier: Numbers, later: Numbers) -> Flags:
        step_before, discount, reward, total = earlier
        step_n, _, later_reward, later_total = later
        is_next_step = follows(step_before, step_n, False) | (not self._has_step_n)
        is_discounted = (discount > 0) & (discount < 1)
        # A gamma of 1 leaves no discount. Then the episode's first reward must show that rewards are not scaled.
        is_first_reward = (reward == total) & (reward != 0) & ((step_before <= 1) | (later_total == total))
        misses_total = abs(total + later_reward - later_total) > _ROUNDING * (abs(total) + abs(later_reward))
        return is_next_step & (is_discounted | (is_first_reward & misses_total))


def _check_states(earlier: Rows, later: Rows) -> None:
    if not starts_at_next_state(earlier.arrays(), later.arrays()).all():
        raise ValueError(
            "these rows are merged already: each stands for several steps and overlaps the next, so merging them "
            "again would count rewards twice. Use them as they are, or store single steps and merge after reading."
        )
