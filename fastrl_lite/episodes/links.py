"""Which row follows which within one batch, whatever the order of its rows.

An episode is the rows of one `env_id` and `episode_id`. Its next row follows if its `step_n` equals this row's
`next_step_n`. If it is greater there is a gap, and if less they overlap. Rows without `next_step_n` are single steps.
"""

from typing import Any, NamedTuple

import numpy as np

from fastrl_lite._core.linking import Kind, Steps, link_batch, place_in_runs
from fastrl_lite.data.arrays import Arrays, number_column, take_rows
from fastrl_lite.data.kernels import kernel, shared_with_kernels
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.episodes.rules import episode_hash, follows, has_states, starts_at_next_state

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


class Episodes:
    """Those of one batch, numbered from 0 in the order of their first rows."""

    def __init__(self, rows: Rows | Arrays) -> None:
        columns = step_columns(rows)
        self._names = columns["env_id"], columns["episode_id"]
        _, _, _, self.of_row, self.count, _, _ = link_batch(Steps(_count_rows(rows), *self._names))

    def list_keys(self) -> list[EpisodeKey]:
        members = np.empty(self.count, np.int64)
        members[self.of_row] = np.arange(len(self.of_row))
        env_id, episode_id = ([0] * self.count if name is None else name[members].tolist() for name in self._names)
        return list(zip(env_id, episode_id))

    def list_rows(self) -> list[np.ndarray]:
        """The positions of each one's rows."""
        return np.split(np.argsort(self.of_row, kind="stable"), np.bincount(self.of_row).cumsum()[:-1])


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


class _OldLinks(NamedTuple):
    order: np.ndarray  # all rows, each before the one that follows it
    following: np.ndarray  # for each row, or NO_ROW
    jumps: np.ndarray  # the rows whose follower is more than one step later
    past_end: np.ndarray  # [2, pairs]: rows that end an episode, and the next steps of it that are there all the same


def link_rows(arrays: Arrays) -> Any:
    """For rows that have the `LINK_FIELDS`."""
    env_id, episode_id, step_n = (number_column(arrays, name, np.int64) for name in ("env_id", *LINK_FIELDS))
    terminated, truncated = (number_column(arrays, name, np.bool_) for name in ("terminated", "truncated"))
    columns = env_id, episode_id, step_n, terminated, truncated
    order, following = np.arange(len(step_n), dtype=np.int32), np.empty(len(step_n), np.int32)
    is_in_order, is_plain = _link(order, *columns, _hash_table(len(order)), following)
    if not is_in_order:
        order = np.argsort(step_n, kind="stable").astype(np.int32)
        _, is_plain = _link(order, *columns, _hash_table(len(order)), following)
    if is_plain:
        return _OldLinks(order, following, order[:0], np.empty((2, 0), np.int32))
    jumps = _unlink_gaps(arrays, step_n, following)
    ends_too_soon = np.flatnonzero((terminated | truncated) & (following != NO_ROW))
    past_end = np.stack([ends_too_soon, following[ends_too_soon]])
    following[ends_too_soon] = NO_ROW
    return _OldLinks(order, following, jumps[following[jumps] != NO_ROW], past_end)


def ends_episode(arrays: Arrays) -> np.ndarray:
    return number_column(arrays, "terminated", np.bool_) | number_column(arrays, "truncated", np.bool_)


def states_join(arrays: Arrays, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    """Whether each later row is seen to start at the `next_state` of the earlier."""
    schema = Schema.of(Leaf(path, dtype, array.shape[1:]) for path, (array, dtype) in arrays.items())
    if not len(earlier) or not has_states(schema):
        return np.zeros(len(earlier), bool)
    return starts_at_next_state(take_rows(arrays, "next_state", earlier), take_rows(arrays, "state", later))


def sum_backward(links: Any, terms: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """For each row, its term plus its factor times the sum of the row that follows it. All are float64."""
    sums = np.empty(len(terms))
    _sum_backward(links.order, links.following, terms, factors, sums)
    return sums


def _unlink_gaps(arrays: Arrays, step_n: np.ndarray, following: np.ndarray) -> np.ndarray:
    """Returns the rows that stay linked over a jump in `step_n`."""
    linked = np.flatnonzero(following != NO_ROW)
    jumps = linked[np.logical_not(follows(step_n[linked], step_n[following[linked]], False))]
    later = following[jumps]
    is_kept = np.asarray(follows(step_n[jumps], step_n[later], states_join(arrays, jumps, later)))
    following[jumps[~is_kept]] = NO_ROW
    return jumps[is_kept]


def _hash_table(rows: int) -> np.ndarray:
    """An open one, in which a row stands for its episode."""
    return np.full(1 << (rows + rows // 2).bit_length(), NO_ROW, np.int32)


@shared_with_kernels
def _find_place(hash_table: np.ndarray, env_id: np.ndarray, episode_id: np.ndarray, row: np.uint32) -> np.uint32:
    """Where this row's episode is, or else the free place for it. Unsigned indices spare each read a test."""
    mask = len(hash_table) - 1
    place = np.uint32(episode_hash(env_id[row], episode_id[row]) & mask)
    while hash_table[place] != NO_ROW:
        other = np.uint32(hash_table[place])
        if episode_id[other] == episode_id[row] and env_id[other] == env_id[row]:
            break
        place = np.uint32((place + 1) & mask)
    return place


@kernel
def _link(
    order: np.ndarray,
    env_id: np.ndarray,
    episode_id: np.ndarray,
    step_n: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    hash_table: np.ndarray,
    following: np.ndarray,
) -> tuple[bool, bool]:
    """Link each row to the next of its episode in `order`.

    Returns whether no `step_n` fell, and whether each link goes from the middle of an episode to its next step.
    """
    is_in_order = is_plain = True
    for position in range(len(order)):
        row = np.uint32(order[position])
        place = _find_place(hash_table, env_id, episode_id, row)
        if hash_table[place] != NO_ROW:
            before = np.uint32(hash_table[place])
            following[before] = row
            has_ended = terminated[before] | truncated[before]
            is_in_order &= step_n[row] >= step_n[before]
            if has_ended or not follows(step_n[before], step_n[row], False):
                is_plain = False
        following[row] = NO_ROW
        hash_table[place] = row
    return is_in_order, is_plain


@kernel
def _sum_backward(
    order: np.ndarray, following: np.ndarray, terms: np.ndarray, factors: np.ndarray, sums: np.ndarray
) -> None:
    for position in range(len(order) - 1, -1, -1):
        row = order[position]
        sums[row] = terms[row]
        if following[row] != NO_ROW and factors[row] != 0:  # zero times an infinite sum would be NaN
            sums[row] += factors[row] * sums[following[row]]
