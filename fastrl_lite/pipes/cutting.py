"""Cutting batches into windows: what `Windower.push` does with a step, over the held rows and then the new ones.

It takes three passes. The first finds each row's episode, and the rows whose `step_n` jumps. The second, which most
batches do not need, finds which jumps are gaps. The third links the rows, and notes each window as it falls due.
"""

from typing import NamedTuple

import numpy as np

from fastrl_lite.data.kernels import kernel, shared_with_kernels
from fastrl_lite.data.rows import Rows
from fastrl_lite.episodes.foreign import missing_fields_error
from fastrl_lite.episodes.rules import episode_hash, follows
from fastrl_lite.episodes.window_batch import WindowBatch
from fastrl_lite.pipes.marks import ENDS, ENV, EPISODE, STEP, marks_of
from fastrl_lite.pipes.skips import Skips, is_kept, only_skipped

# What is known of each episode, which is numbered in the order of first rows. It holds `_HELD` rows, from `_OLDEST`
# to `_NEWEST`. `_PREVIOUS` and `_NEXT` are the episodes of its env whose ids are one lower and one higher.
_NEWEST, _OLDEST, _HELD, _PREVIOUS, _NEXT = range(5)
# What is known of each row. `_JUMPS_FROM` is the row before it in its episode, if their steps are not successive.
_OWN_EPISODE, _JUMPS_FROM, _FOLLOWING = range(3)
_FIRSTS, _LENGTHS, _STILL_HELD = range(3)  # what is found: of each window, and the rows of open episodes
_NONE = -1


class Cut(NamedTuple):
    windows: WindowBatch
    still_held: np.ndarray  # the rows of open episodes
    interleaves: bool  # whether an episode went on after its env had begun the next


@shared_with_kernels
def due_window(held: int, n: int, is_sliding: bool, is_closing: bool) -> tuple[int, int]:
    """For an episode that holds so many rows: the length of the window from its oldest, and the rows that it frees."""
    if not is_sliding:
        return (held, held) if is_closing else (0, 0)
    if held >= n:
        return n, 1
    return (held, 1) if is_closing else (0, 0)


def cut_windows(parts: list[Rows], n: int, is_sliding: bool, skips: Skips, envs_keep_order: bool, is_last: bool) -> Cut:
    """`parts` are the held rows and the new ones, of one schema. With `is_last`, every episode is closed."""
    held, new = parts
    marks = marks_of(held.schema)
    table, carried = marks.table(parts), len(held)
    if not is_sliding:
        marks.check_can_skip()
        table[:, ENDS] = is_kept(table[:, STEP], table[:, ENDS] != 0, n)
    count = len(table)
    episodes, links = np.empty((count, 5), np.int32), np.empty((3, count), np.int32)
    hash_table = np.full(2 << count.bit_length(), _NONE, np.int32)
    episode_count, has_jumps = _find_episodes(table, carried, hash_table, episodes, links)
    if not marks.has_step_n:  # so every row follows the one before it
        table[:, STEP], links[_JUMPS_FROM] = np.arange(count), _NONE
    elif has_jumps:
        discounts = _column(parts, "discount", np.float32) if skips.accumulates else np.ones(count, np.float32)
        _keep_only_gaps(table, discounts, held.records, new.records, marks.state_spans, *skips, links[_JUMPS_FROM])
    found = np.empty((3, count), np.int32)
    firsts, lengths, still_held = found[_FIRSTS], found[_LENGTHS], found[_STILL_HELD]
    rule = n, is_sliding, envs_keep_order and marks.has_env_id, is_last
    window_count, held_count, interleaves = _cut(table, carried, episodes[:episode_count], links, *rule, found)
    following = links[_FOLLOWING]
    if marks.foreign_id:
        ids = _column(parts, marks.foreign_id, np.int64)
        if ((following >= 0) & (ids != ids[following])).any():
            raise missing_fields_error(held.schema)
    windows = WindowBatch(parts, following, firsts[:window_count], lengths[:window_count])
    return Cut(windows, still_held[:held_count], interleaves)


def _column(parts: list[Rows], name: str, dtype: type[np.generic]) -> np.ndarray:
    return np.concatenate([part.numbers(name, dtype) for part in parts])


@shared_with_kernels
def _find(hash_table: np.ndarray, table: np.ndarray, env: int, episode_id: int) -> int:
    """The place in an open hash table of the first row of this episode, or else the free place for it."""
    mask = len(hash_table) - 1
    place = episode_hash(env, episode_id) & mask
    row = hash_table[place]
    while row != _NONE and (table[row, EPISODE] != episode_id or table[row, ENV] != env):
        place = (place + 1) & mask
        row = hash_table[place]
    return place


@kernel
def _find_episodes(
    table: np.ndarray, carried: int, hash_table: np.ndarray, episodes: np.ndarray, links: np.ndarray
) -> tuple[int, bool]:
    """Returns the number of episodes, and whether any new row jumps."""
    count, has_jumps = 0, False
    for row in range(len(table)):
        env, episode_id = table[row, ENV], table[row, EPISODE]
        place = _find(hash_table, table, env, episode_id)
        links[_JUMPS_FROM, row] = _NONE
        if hash_table[place] == _NONE:
            hash_table[place] = row
            episode = count
            count += 1
            episodes[episode, _HELD] = 0
            for side, other_side, other_id in ((_PREVIOUS, _NEXT, episode_id - 1), (_NEXT, _PREVIOUS, episode_id + 1)):
                other_row = hash_table[_find(hash_table, table, env, other_id)]
                episodes[episode, side] = _NONE
                if other_row != _NONE:
                    episodes[episode, side] = links[_OWN_EPISODE, other_row]
                    episodes[links[_OWN_EPISODE, other_row], other_side] = episode
        else:
            episode = links[_OWN_EPISODE, hash_table[place]]
            before = episodes[episode, _NEWEST]
            if row >= carried and not follows(table[before, STEP], table[row, STEP], False):
                links[_JUMPS_FROM, row], has_jumps = before, True
        links[_OWN_EPISODE, row] = episode
        episodes[episode, _NEWEST] = row
    return count, has_jumps


@kernel
def _keep_only_gaps(
    table: np.ndarray,
    discounts: np.ndarray,
    held: np.ndarray,
    new: np.ndarray,
    state_spans: np.ndarray,
    stride: int,
    accumulates: bool,
    gamma: float,
    jumps_from: np.ndarray,
) -> None:
    carried = len(held)
    for row in range(carried, len(table)):
        before = jumps_from[row]
        if before == _NONE:
            continue
        step_before, step_n = table[before, STEP], table[row, STEP]
        if only_skipped(step_before, discounts[before], step_n, stride, accumulates, gamma):
            joins = True
        elif before < carried:
            joins = _starts_at_next_state(held, before, new, row - carried, state_spans)
        else:
            joins = _starts_at_next_state(new, before - carried, new, row - carried, state_spans)
        if follows(step_before, step_n, joins):
            jumps_from[row] = _NONE


@shared_with_kernels
def _starts_at_next_state(earlier: np.ndarray, before: int, records: np.ndarray, row: int, spans: np.ndarray) -> bool:
    """Whether the `state` of `records[row]` is, bit for bit, the `next_state` of `earlier[before]`."""
    for span in range(len(spans)):
        state, next_state, size = spans[span, 0], spans[span, 1], spans[span, 2]
        for byte in range(size):
            if records[row, state + byte] != earlier[before, next_state + byte]:
                return False
    return len(spans) > 0


@kernel
def _cut(
    table: np.ndarray,
    carried: int,
    episodes: np.ndarray,
    links: np.ndarray,
    n: int,
    is_sliding: bool,
    envs_keep_order: bool,
    is_last: bool,
    found: np.ndarray,
) -> tuple[int, int, bool]:
    """Fill `found`. Returns the number of windows and of rows still held, and `Cut.interleaves`."""
    windows, interleaves = 0, False
    for row in range(len(table)):
        episode = links[_OWN_EPISODE, row]
        closed = episode if links[_JUMPS_FROM, row] != _NONE else _NONE
        if not episodes[episode, _HELD] and envs_keep_order and row >= carried:
            closed, later = episodes[episode, _PREVIOUS], episodes[episode, _NEXT]
            if later != _NONE and episodes[later, _HELD] and table[row, STEP] > 1:
                interleaves = True
        is_closing = closed != _NONE  # a constant in its place would have `_release` compiled twice
        if is_closing:
            windows = _release(episodes, closed, links, n, is_sliding, is_closing, found, windows)
        if episodes[episode, _HELD]:
            links[_FOLLOWING, episodes[episode, _NEWEST]] = row
        else:
            episodes[episode, _OLDEST] = row
        links[_FOLLOWING, row] = _NONE
        episodes[episode, _NEWEST] = row
        episodes[episode, _HELD] += 1
        windows = _release(episodes, episode, links, n, is_sliding, table[row, ENDS] != 0, found, windows)
    still_held = 0
    for episode in range(len(episodes)):
        windows = _release(episodes, episode, links, n, is_sliding, is_last, found, windows)
        row = episodes[episode, _OLDEST]
        for _ in range(episodes[episode, _HELD]):
            found[_STILL_HELD, still_held] = row
            still_held += 1
            row = links[_FOLLOWING, row]
    return windows, still_held, interleaves


@shared_with_kernels
def _release(
    episodes: np.ndarray,
    episode: int,
    links: np.ndarray,
    n: int,
    is_sliding: bool,
    is_closing: bool,
    found: np.ndarray,
    windows: int,
) -> int:
    """Note the windows that are due in one episode, after the `windows` found so far. Returns their new number."""
    while True:
        length, freed = due_window(episodes[episode, _HELD], n, is_sliding, is_closing)
        if not length:
            return windows
        first = episodes[episode, _OLDEST]
        found[_FIRSTS, windows], found[_LENGTHS, windows] = first, length
        windows += 1
        episodes[episode, _OLDEST] = links[_FOLLOWING, first]
        episodes[episode, _HELD] -= freed
