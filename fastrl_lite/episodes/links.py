"""Which row follows which within one batch, whatever the order of its rows.

A chain of links is a stretch of one episode. It stops at the episode's end, at a gap, and where the batch does.
"""

from typing import NamedTuple

import numpy as np

from fastrl_lite.data.arrays import Arrays, number_column, take_rows
from fastrl_lite.data.kernels import kernel, shared_with_kernels
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.episodes.rules import episode_hash, follows, has_states, starts_at_next_state

NO_ROW = -1
LINK_FIELDS = ("episode_id", "step_n")

EpisodeKey = tuple[int, int]  # env_id and episode_id


class Links(NamedTuple):
    order: np.ndarray  # all rows, each before the one that follows it
    following: np.ndarray  # for each row, or NO_ROW
    jumps: np.ndarray  # the rows whose follower is more than one step later
    past_end: np.ndarray  # [2, pairs]: rows that end an episode, and the next steps of it that are there all the same


class Episodes:
    """Those of one batch, numbered from 0 in the order of their first rows."""

    def __init__(self, arrays: Arrays) -> None:
        self._env_id = number_column(arrays, "env_id", np.int64)
        self._episode_id = number_column(arrays, "episode_id", np.int64)
        rows = len(self._episode_id)
        self.of_row, firsts = np.empty((2, rows), np.int64)
        self.count = _number_episodes(self._env_id, self._episode_id, _hash_table(rows), self.of_row, firsts)
        self._firsts = firsts[: self.count]

    def list_keys(self) -> list[EpisodeKey]:
        return list(zip(self._env_id[self._firsts].tolist(), self._episode_id[self._firsts].tolist()))

    def list_rows(self) -> list[np.ndarray]:
        """The positions of each one's rows."""
        return np.split(np.argsort(self.of_row, kind="stable"), np.bincount(self.of_row).cumsum()[:-1])


def link_rows(arrays: Arrays) -> Links:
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
        return Links(order, following, order[:0], np.empty((2, 0), np.int32))
    jumps = _unlink_gaps(arrays, step_n, following)
    ends_too_soon = np.flatnonzero((terminated | truncated) & (following != NO_ROW))
    past_end = np.stack([ends_too_soon, following[ends_too_soon]])
    following[ends_too_soon] = NO_ROW
    return Links(order, following, jumps[following[jumps] != NO_ROW], past_end)


def ends_episode(arrays: Arrays) -> np.ndarray:
    return number_column(arrays, "terminated", np.bool_) | number_column(arrays, "truncated", np.bool_)


def states_join(arrays: Arrays, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    """Whether each later row is seen to start at the `next_state` of the earlier."""
    schema = Schema.of(Leaf(path, dtype, array.shape[1:]) for path, (array, dtype) in arrays.items())
    if not len(earlier) or not has_states(schema):
        return np.zeros(len(earlier), bool)
    return starts_at_next_state(take_rows(arrays, "next_state", earlier), take_rows(arrays, "state", later))


def sum_backward(links: Links, terms: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """For each row, its term plus its factor times the sum of the row that follows it. All are float64."""
    sums = np.empty(len(terms))
    _sum_backward(links.order, links.following, terms, factors, sums)
    return sums


def cut_runs(links: Links, length: int) -> np.ndarray:
    """Each chain in runs of up to `length` rows, as `[runs, length]` positions that are padded with NO_ROW."""
    places = np.full(len(links.order), NO_ROW)
    count = _place_in_runs(links.order, links.following, length, places)
    runs = np.full(count * length, NO_ROW)
    runs[places] = np.arange(len(places))
    return runs.reshape(count, length)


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
def _number_episodes(
    env_id: np.ndarray, episode_id: np.ndarray, hash_table: np.ndarray, numbers: np.ndarray, firsts: np.ndarray
) -> int:
    count = 0
    for row in range(len(numbers)):
        place = _find_place(hash_table, env_id, episode_id, np.uint32(row))
        if hash_table[place] == NO_ROW:
            hash_table[place] = firsts[count] = row
            numbers[row] = count
            count += 1
        else:
            numbers[row] = numbers[hash_table[place]]
    return count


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


@kernel
def _place_in_runs(order: np.ndarray, following: np.ndarray, length: int, places: np.ndarray) -> int:
    """Give each row its place in the runs, which are laid end to end. Returns their number."""
    count = 0
    for position in range(len(order)):
        row = order[position]
        if places[row] == NO_ROW:
            places[row] = count * length
            count += 1
        if following[row] != NO_ROW and (places[row] + 1) % length:
            places[following[row]] = places[row] + 1
    return count
