"""Dreamer's and ExORL's episodes, and RLDS steps, which have the same columns and a row for each observation.

In Dreamer, action and reward `t` lead to observation `t`, so a first row's are dummies. In RLDS they follow it, so a
last row's are. Only those dummies tell the two apart, and both from a table of whole steps.
"""

import functools

import numpy as np

from fastrl_lite.datasets.columns import SPELLINGS, Parts, columns_of, looks_like_an_id
from fastrl_lite.datasets.episode_tables import EPISODE, FINAL, Realigned
from fastrl_lite.datasets.layouts.base import Candidate, Layout
from fastrl_lite.datasets.layouts.flat import has_marks
from fastrl_lite.tables.arrays import ArrayTable, Header
from fastrl_lite.tables.base import DatasetError, Table

_OF_THE_STEP_BEFORE = ("action", "reward", "discount", "mask", "terminated", "truncated", "done", "log_prob", "logprob")


def _open_dreamer(candidate: Candidate) -> Table | None:
    table, names = candidate.table, candidate.columns.names
    if not isinstance(table, ArrayTable) or _has_whole_steps(candidate):
        return None
    has_flag = "is_first" in names
    if has_flag and "stepid" in names:
        raise DatasetError(
            f"{table.label} is a chunk of DreamerV3's replay, whose episodes go on in other files and whose "
            "actions follow their observations. Save whole episodes, with each action one row later"
        )
    if not has_flag:
        lengths = {header.shape[0] for header in map(table.headers.get, names) if isinstance(header, Header)}
        if "discount" not in names or has_marks(candidate) or len(lengths) != 1:
            return None
    elif _is_marked_otherwise(candidate) and {"is_last", "is_terminal", "discount"}.isdisjoint(table.names):
        return None
    if (rows := _survey(candidate, table)) is None:
        return None
    is_first, acts, pays = rows
    if pays[is_first].any():
        return None
    is_paid_elsewhere = pays.any() and pays[~is_first].all()
    # A discrete action of 0 is as likely to be a real one.
    is_discrete = all(table.header(name).dtype.kind != "f" for name in candidate.find("action"))
    is_blank = not acts[is_first].any() and not (is_discrete and (not has_flag or _is_marked_otherwise(candidate)))
    may_be_rlds = has_flag and not (acts | pays)[np.roll(is_first, -1)].any() and DREAMER.name not in candidate.shared
    if not is_paid_elsewhere and (not is_blank or may_be_rlds):
        return None
    candidate.shared[DREAMER.name] = True
    return table


def _open_rlds(candidate: Candidate) -> Table | None:
    """Tried after `_open_dreamer`, so a table with `is_first` that is not RLDS either is refused here."""
    table, names = candidate.table, candidate.columns.names
    if not isinstance(table, ArrayTable) or "is_first" not in names:
        return None
    if _has_whole_steps(candidate) or _is_marked_otherwise(candidate) or (rows := _survey(candidate, table)) is None:
        return None
    is_first, acts, pays = rows
    is_last = np.roll(is_first, -1)
    if "is_last" in names and not pays[is_last].any():
        is_shown = pays[is_first].any() or (acts[is_first].any() and not acts[is_last].any())
        if is_shown or (RLDS.name in candidate.shared and not acts[is_last].any()):
            candidate.shared[RLDS.name] = True
            return table
    advice = {"episode_start": "is_first"} | ({"terminated": "is_terminal"} if "is_terminal" in names else {})
    raise DatasetError(
        f"{table.label} has 'is_first', but does not show whether an action leads to its row's observation or follows "
        f"it. If each row is a step whose action follows, give names={advice}. Otherwise action and reward must be 0 "
        "only at one end of each episode: on the first row in Dreamer's files, and on the last in RLDS"
    )


def _has_whole_steps(candidate: Candidate) -> bool:
    flags = (name for field in ("terminated", "truncated", "done") for name in SPELLINGS[field])
    return candidate.has_any("next_state", "step_n") or any(map(candidate.has, flags))


def _is_marked_otherwise(candidate: Candidate) -> bool:
    has_id = any(map(looks_like_an_id, candidate.columns.names))
    return has_id or candidate.has_any("episode_id", "episode_n", "episode_start", "truncated", "done")


def _survey(candidate: Candidate, table: ArrayTable) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """For each row, whether it is a first one, whether it has an action other than 0, and whether a reward."""
    actions = candidate.find("action")
    if not actions or not all(map(candidate.shape, actions)) or not (count := candidate.shape(actions[0])[0]):
        return None
    acts, pays = np.zeros((2, count), bool)
    for is_set, names in ((acts, actions), (pays, candidate.with_dropped().find("reward"))):
        for name in names:
            if candidate.shape(name)[:1] == (count,):
                is_set |= np.nan_to_num(table.load(name)).reshape(count, -1).any(axis=1)
    return _find_firsts(table, count), acts, pays


def _find_firsts(table: ArrayTable, count: int) -> np.ndarray:
    is_first: np.ndarray = np.arange(count) == 0
    if "is_first" in table.headers:
        flags = table.load("is_first")
        if flags.size != count or not np.isin(flags, (0, 1)).all():
            raise DatasetError(f"{table.label}: column 'is_first' must be 0 or 1 in each of {count:,} rows")
        is_first |= flags.reshape(count).astype(bool)
    return is_first


def _align(late: tuple[str, ...], table: Table, fields: dict[str, Parts]) -> Table:
    """`late` are the fields that are stored one row after their step."""
    assert isinstance(table, ArrayTable)
    count = table.header(table.lead).shape[0]
    is_first = _find_firsts(table, count)
    is_final = np.roll(is_first, -1)
    following = np.arange(count) + ~is_final
    shifted = {*columns_of(fields, *late), *{"logprob", "log_prob"}.intersection(late)}.intersection(table.names)
    added = {EPISODE: is_first.cumsum(), FINAL: is_final}
    return Realigned(table, dict.fromkeys(shifted, (following, count)), added)


DREAMER = Layout(
    "Dreamer",
    _open_dreamer,
    {"terminated": "is_terminal", "mask": "discount", "discount": None},
    align=functools.partial(_align, _OF_THE_STEP_BEFORE),
    markers=("is_first", "is_last"),
    not_observed=("log_*", "logprob"),
    has_whole_episodes=True,
)
RLDS = DREAMER._replace(name="RLDS", open=_open_rlds, align=functools.partial(_align, ("terminated",)))
