"""Dreamer's and ExORL's episodes. Action and reward `t` lead to observation `t`, so a first row's are dummies."""

import numpy as np

from fastrl_lite.datasets.columns import Parts, columns_of
from fastrl_lite.datasets.episode_tables import EPISODE, FINAL, Realigned
from fastrl_lite.datasets.layouts.base import Candidate, Layout
from fastrl_lite.datasets.layouts.flat import has_marks
from fastrl_lite.tables.arrays import ArrayTable, Header
from fastrl_lite.tables.base import DatasetError, Table

_OF_THE_STEP_BEFORE = ("action", "reward", "discount", "mask", "terminated", "truncated", "done", "log_prob")


def _open(candidate: Candidate) -> Table | None:
    table, names = candidate.table, candidate.columns.names
    if not isinstance(table, ArrayTable) or candidate.has_any("next_state", "step_n"):
        return None
    if "is_first" in names:
        if "stepid" in names:
            raise DatasetError(
                f"{table.label} is a chunk of DreamerV3's replay, whose episodes go on in other files and whose "
                "actions follow their observations. Save whole episodes, with each action one row later"
            )
        return table
    action = candidate.names.get("action", "action")
    if "discount" not in names or not isinstance(action, str) or action not in names or has_marks(candidate):
        return None
    lengths = {header.shape[0] for header in map(table.headers.get, names) if isinstance(header, Header)}
    return table if len(lengths) == 1 and not table.load(action)[:1].any() else None


def _align(table: Table, fields: dict[str, Parts]) -> Table:
    assert isinstance(table, ArrayTable)
    count = table.header(table.lead).shape[0]
    is_first = np.arange(count) == 0
    if "is_first" in table.headers:
        flags = table.load("is_first")
        if flags.size != count or not np.isin(flags, (0, 1)).all():
            raise DatasetError(f"{table.label}: column 'is_first' must be 0 or 1 in each of {count:,} rows")
        is_first |= flags.reshape(count).astype(bool)
    is_final = np.roll(is_first, -1)
    following = np.arange(count) + ~is_final
    shifted = {*columns_of(fields, *_OF_THE_STEP_BEFORE), "logprob", "log_prob"}.intersection(table.names)
    added = {EPISODE: is_first.cumsum(), FINAL: is_final}
    return Realigned(table, dict.fromkeys(shifted, (following, count)), added)


DREAMER = Layout(
    "Dreamer",
    _open,
    {"terminated": "is_terminal", "mask": "discount", "discount": None},
    align=_align,
    markers=("is_first", "is_last"),
    not_observed=("log_*", "logprob"),
    has_whole_episodes=True,
)
