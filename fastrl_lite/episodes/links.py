"""Which row follows which within one batch, whatever the order of its rows.

An episode is the rows of one `env_id` and `episode_id`. Its next row follows if its `step_n` equals this row's
`next_step_n`. If it is greater there is a gap, and if less they overlap. Rows without `next_step_n` are single steps.
"""

from typing import NamedTuple

import numpy as np

from fastrl_lite._core.linking import Kind, Steps, link_batch, place_in_runs
from fastrl_lite.data.arrays import Arrays, number_column
from fastrl_lite.data.rows import Rows

NO_ROW = -1
LINK_FIELDS = ("episode_id", "step_n")  # the least that places a row
STEP_FIELDS: dict[str, type[np.generic]] = {  # all that the linker reads, in the order that `Steps` takes them
    "env_id": np.int64,
    "episode_id": np.int64,
    "step_n": np.int64,
    "next_step_n": np.int64,
    "terminated": np.bool_,
    "truncated": np.bool_,
}

EpisodeKey = tuple[int, int]  # env_id and episode_id


class Links(NamedTuple):
    """The links of one batch. The arrays have an int32 for each row, but `kinds` a uint8."""

    following: np.ndarray  # the row that follows, or NO_ROW at an episode's end, a gap, an overlap or the batch's end
    next_row: np.ndarray  # the episode's next row, whether or not it follows, or NO_ROW
    kinds: np.ndarray  # the `Kind` of the link to `next_row`
    episode: np.ndarray  # the episodes are numbered from 0, in the order of their first rows
    episode_count: int
    kinds_found: int  # a bit for each `Kind`
    merged_row: int  # a row that does not span exactly one step, or NO_ROW
    order: np.ndarray  # all rows, each before its `next_row`

    def has(self, *kinds: Kind) -> bool:
        """Whether any link is of one of these kinds."""
        return any(self.kinds_found >> kind & 1 for kind in kinds)


class EpisodeNumbers:
    """The episodes of one batch, numbered from 0 in the order of their first rows."""

    def __init__(self, rows: Rows | Arrays) -> None:
        columns = step_columns(rows)
        self._names = columns["env_id"], columns["episode_id"]
        _, _, _, self.of_row, self.count, _, _ = link_batch(Steps(_count_rows(rows), *self._names))

    def list_keys(self) -> list[EpisodeKey]:
        members = np.empty(self.count, np.int64)
        members[self.of_row] = np.arange(len(self.of_row))
        env_id, episode_id = ([0] * self.count if name is None else name[members].tolist() for name in self._names)
        return list(zip(env_id, episode_id))


def link(rows: Rows | Arrays, *, sort: bool = True) -> Links:
    """Link each row to the next of its episode: by `step_n`, or without `sort` in the order of the rows."""
    columns, count = step_columns(rows), _count_rows(rows)
    links = Links(*link_batch(Steps(count, *columns.values())), np.arange(count, dtype=np.int32))
    step_n = columns["step_n"]
    if step_n is None or not (sort and links.has(Kind.REPEAT)):
        return links
    order = np.argsort(step_n, kind="stable").astype(np.int32)
    in_order = (None if column is None else column[order] for column in columns.values())
    following, next_row, kinds, _, _, kinds_found, _ = link_batch(Steps(count, *in_order))
    row_at = np.append(order, np.int32(NO_ROW))  # so that NO_ROW maps to itself
    links.following[order], links.next_row[order], links.kinds[order] = row_at[following], row_at[next_row], kinds
    return links._replace(kinds_found=kinds_found, order=order)


def step_columns(rows: Rows | Arrays) -> dict[str, np.ndarray | None]:
    """The `STEP_FIELDS`, in place if they have the standard dtypes. None stands for a field that the rows lack."""
    if isinstance(rows, Rows):
        names = rows.schema.fields
        return {name: rows.numbers(name, dtype) if name in names else None for name, dtype in STEP_FIELDS.items()}
    found = {path[0] for path in rows}
    return {name: number_column(rows, name, dtype) if name in found else None for name, dtype in STEP_FIELDS.items()}


def _count_rows(rows: Rows | Arrays) -> int:
    return len(rows) if isinstance(rows, Rows) else len(next(iter(rows.values()))[0])


def cut_runs(links: Links, length: int) -> np.ndarray:
    """Each chain in runs of up to `length` rows, as `[runs, length]` positions that are padded with NO_ROW.

    A run goes on to a row that follows, or whose `step_n` is one higher.
    """
    following = links.following
    if links.has(Kind.SLIDES):
        following = np.where(links.kinds == Kind.SLIDES, links.next_row, following)
    places, count = place_in_runs(links.order, following, length)
    runs = np.full(count * length, NO_ROW)
    runs[places] = np.arange(len(places))
    return runs.reshape(count, length)


def ends_episode(arrays: Arrays) -> np.ndarray:
    return number_column(arrays, "terminated", np.bool_) | number_column(arrays, "truncated", np.bool_)


def is_terminal(terminated: np.ndarray, discount: np.ndarray) -> np.ndarray:
    """The flag alone may come from `terminate_on_truncation`, and a zero discount alone from merging with gamma 0."""
    return terminated & (discount == 0)
