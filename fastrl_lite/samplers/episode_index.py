"""Which row of a ring comes after which: one index for a handle, shared by its sampler and by `episodes()`.

Rows of many episodes lie mixed in a ring, so each row is linked to the next of its episode, and an episode's last row
to the first of its env's next. A link says how far on that row's key is, and what kind of link it is. A walk takes
the links of some kinds. A hash table holds each episode's newest row, so a new row costs the same however
many there are. All of this follows from the rows, so none of it is saved.
"""

import numpy as np

from fastrl_lite.data.kernels import kernel, shared_with_kernels
from fastrl_lite.episodes.rules import episode_hash, follows
from fastrl_lite.samplers.episode_columns import (
    ENV,
    ID,
    IS_DISCOUNTED,
    PROCESS,
    STEP,
    TERMINATED,
    TRUNCATED,
    EpisodeColumns,
)
from fastrl_lite.samplers.ring_view import PADDING, RingView

# The kinds of link. PAST_END is the next step after a row that ends the episode, as merged rows have.
NO_LINK, NEXT_EPISODE, GAP, PAST_END, FOLLOWS = range(5)
WITHIN_STRETCH = 1 << PAST_END | 1 << FOLLOWS  # a set of kinds has a bit for each
KIND_BITS = 3
KIND_MASK = (1 << KIND_BITS) - 1
LARGEST_SMALL_RING = 1 << 31 - KIND_BITS  # whose links fit an int32

# An entry of the hash table is named by two numbers: an episode_id and _EPISODE, or an env_id and a proc_id. That of
# an episode describes its newest row, and that of an env the last row that ended an episode.
_NAME, _SECOND_NAME, _KEY, _ENTRY_STEP, _ENTRY_ENV, _ENDS, _ENTRY_IS_DISCOUNTED = range(7)
_EPISODE = -(2**63)
_NO_KEY, _FREE = -1, -2

# What the kernel keeps between calls. From _SUSPECTS on come the keys of the latest rows that may follow merged ones.
_END, _ENTRIES, _NEWEST_STEP_0, _SUSPECT_COUNT, _SUSPECTS = range(5)
_SUSPECTS_KEPT = 256


def episode_index(rows: RingView) -> "EpisodeIndex":
    """That of this ring, with all of these rows in it."""
    ring = rows.ring
    index: EpisodeIndex | None = ring.episode_index
    if index is None or not index.fits(rows):
        index = ring.episode_index = EpisodeIndex(rows)
    index.catch_up(rows)
    return index


class EpisodeIndex:
    """It holds until rows move between episodes; then the ring gets a new one, with another `version`."""

    def __init__(self, rows: RingView) -> None:
        self._columns = EpisodeColumns(rows.ring)
        self.version = object()
        dtype = np.int32 if rows.capacity < LARGEST_SMALL_RING else np.int64
        self.forward: np.ndarray = np.empty(rows.capacity, dtype)  # by slot
        self.backward: np.ndarray = np.empty(rows.capacity, dtype)
        self.newest_gap = _NO_KEY  # the row after it
        self._history: tuple[int, int] | None = _history_of(rows)  # None while it is half changed
        self._first = rows.first  # no row before it has links
        self._table = _new_table(64)
        self._counts = np.array([rows.first, 0, _NO_KEY, 0, *[_NO_KEY] * _SUSPECTS_KEPT])
        self._cleared_suspects = 0  # how many had been found when they last showed no merged rows
        self._jumps: list[np.ndarray] = []  # rows that count as after a gap, until their states have been compared

    def fits(self, rows: RingView) -> bool:
        has_only_gone_on = self._first <= rows.first and self._counts.item(_END) <= rows.end
        return has_only_gone_on and self._history == _history_of(rows)

    def catch_up(self, rows: RingView) -> None:
        self._first = rows.first
        start = max(rows.first, self._counts.item(_END))
        if self._jumps:
            self._settle_jumps(rows)
        for keys in rows.chunks(start, rows.end) if start < rows.end else ():
            self._link_chunk(rows, keys)
            if self._jumps:
                self._settle_jumps(rows)

    def walk(self, rows: RingView, anchors: np.ndarray, before: int, length: int, kinds: int) -> np.ndarray:
        """`[anchors, before + length]` keys around each anchor, padded where the links of these `kinds` run out."""
        keys = np.empty((len(anchors), before + length), np.int64)
        _walk(self.forward, self.backward, anchors, before, kinds, rows.first, keys)
        return keys

    def move(self, rows: RingView, keys: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows so many steps on in their episodes, or back, but no further than there are; and the steps taken."""
        reached, taken = keys.copy(), np.empty(len(keys), np.int64)
        _move(self.forward, self.backward, steps, rows.first, reached, taken)
        return reached, taken

    def kinds_before(self, keys: np.ndarray) -> np.ndarray:
        return self.backward[keys % len(self.backward)] & KIND_MASK

    def key_before(self, key: int) -> int:
        return key - (self.backward.item(key % len(self.backward)) >> KIND_BITS)

    def list_stops(self, rows: RingView) -> np.ndarray:
        """The keys of the rows that end an episode, or that no row follows."""
        slot = rows.first % rows.capacity
        older = self.forward[slot : slot + len(rows)]
        newer = self.forward[: len(rows) - len(older)]
        parts = [(older, rows.first), (newer, rows.first + len(older))]
        return np.concatenate([np.flatnonzero(links & KIND_MASK != FOLLOWS) + first for links, first in parts])

    def has_step_0(self, rows: RingView) -> bool:
        return bool(self._counts[_NEWEST_STEP_0] >= rows.first)

    def has_merged_rows(self, rows: RingView) -> bool:
        """It takes two signs in a pair of rows, and the second is looked for in the latest pairs that have the first.

        The earlier row is discounted, or ends an episode that goes on. And the next step does not start from its
        `next_state`, or a later one does.
        """
        if self._cleared_suspects == self._counts.item(_SUSPECT_COUNT):
            return False
        earlier, later = self._pairs_in_ring(rows, self._counts[_SUSPECTS:])
        if len(later):
            (step_before,), (step_n,) = rows.columns(earlier, "step_n"), rows.columns(later, "step_n")
            if np.any(follows(step_before, step_n, False) != rows.start_at_next_states(earlier, later)):
                return True
        self._cleared_suspects, self._counts[_SUSPECTS:] = self._counts.item(_SUSPECT_COUNT), _NO_KEY
        return False

    def _pairs_in_ring(self, rows: RingView, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows before these, and these, where both are still there."""
        later = keys[keys >= rows.first]
        earlier = later - (self.backward[later % rows.capacity] >> KIND_BITS)
        return earlier[earlier >= rows.first], later[earlier >= rows.first]

    def _link_chunk(self, rows: RingView, keys: np.ndarray) -> None:
        columns = self._columns.read(rows.ring, keys)
        has_fields = self._columns.has_env_id, self._columns.has_ends
        links, counts = (self.forward, self.backward), self._counts
        history, self._history = self._history, None
        start = counts[_END] = keys.item(0)
        while True:
            jumps = np.empty(len(keys), np.int64)
            count = _link(columns, start, rows.first, *has_fields, self._table, *links, counts, jumps)
            if count:
                self._jumps.append(jumps[:count])
            if counts[_END] == start + len(keys):
                break
            self._make_room(rows.first)
        self._history = history

    def _settle_jumps(self, rows: RingView) -> None:
        earlier, later = self._pairs_in_ring(rows, np.concatenate(self._jumps))
        if len(later):
            joins = np.broadcast_to(rows.start_at_next_states(earlier, later), len(later))
            links = (later - earlier)[joins] << KIND_BITS | FOLLOWS
            self.forward[earlier[joins] % rows.capacity] = self.backward[later[joins] % rows.capacity] = links
            self.newest_gap = int(later[~joins].max(initial=self.newest_gap))
        self._jumps = []

    def _make_room(self, first: int) -> None:
        """Entries of evicted rows are left behind."""
        kept = self._table[self._table[:, _KEY] >= first]
        self._table = _new_table(max(64, 1 << (3 * len(kept)).bit_length()))
        _put_entries(kept, self._table)
        self._counts[_ENTRIES] = len(kept)


def _history_of(rows: RingView) -> tuple[int, int]:
    return rows.ring.rewinds, rows.ring.count_regroupings(rows.edits)


def _new_table(size: int) -> np.ndarray:
    return np.full((size, _ENTRY_IS_DISCOUNTED + 1), _FREE)


@shared_with_kernels
def slot_of(key: int, lap_start: int, capacity: int) -> np.uint64:
    """`key % capacity` with no division, for a key of the ring whose oldest row is in the lap from `lap_start`."""
    offset = key - lap_start
    return np.uint64(offset - capacity if offset >= capacity else offset)  # unsigned, which spares each read a test


@shared_with_kernels
def _find(table: np.ndarray, name: int, second_name: int) -> int:
    """The place of this entry, or else the free place for it."""
    mask = len(table) - 1
    place = episode_hash(second_name, name) & mask
    while table[place, _KEY] != _FREE and (table[place, _NAME] != name or table[place, _SECOND_NAME] != second_name):
        place = (place + 1) & mask
    return place


@shared_with_kernels
def _claim(table: np.ndarray, name: int, second_name: int, counts: np.ndarray) -> int:
    place = _find(table, name, second_name)
    if table[place, _KEY] == _FREE:
        table[place, _NAME], table[place, _SECOND_NAME], table[place, _KEY] = name, second_name, _NO_KEY
        counts[_ENTRIES] += 1
    return place


@kernel
def _put_entries(entries: np.ndarray, table: np.ndarray) -> None:
    for entry in range(len(entries)):
        place = _find(table, entries[entry, _NAME], entries[entry, _SECOND_NAME])
        for column in range(table.shape[1]):
            table[place, column] = entries[entry, column]


@shared_with_kernels
def _episode_before(
    columns: np.ndarray, row: int, first: int, has_env_id: bool, table: np.ndarray, forward: np.ndarray
) -> int:
    """The last row of the env's episode before this row's, if that has no successor yet."""
    # A stepper counts each env's ids up, which tells it from another writer's env of the same env_id.
    place = _find(table, columns[row, ID] - 1, _EPISODE)
    key = table[place, _KEY]
    if not (key >= first and has_env_id and table[place, _ENTRY_ENV] == columns[row, ENV]):
        key = table[_find(table, columns[row, ENV], columns[row, PROCESS]), _KEY]
    return key if key >= first and forward[key % len(forward)] == NO_LINK else _NO_KEY


@kernel
def _link(
    columns: np.ndarray,
    start: int,
    first: int,
    has_env_id: bool,
    has_ends: bool,
    table: np.ndarray,
    forward: np.ndarray,
    backward: np.ndarray,
    counts: np.ndarray,
    jumps: np.ndarray,
) -> int:
    """Link the rows from key `start` on that are not linked yet, or stop when the table is half full.

    Fills in and counts the keys of those whose `step_n` jumps.
    """
    capacity, jump_count = len(forward), 0
    lap_start = first - first % capacity
    while counts[_END] < start + len(columns) and 2 * counts[_ENTRIES] < len(table):
        key = counts[_END]
        row, slot = key - start, slot_of(key, lap_start, capacity)
        step_n, ends = columns[row, STEP], columns[row, TERMINATED] | columns[row, TRUNCATED]
        entry = _claim(table, columns[row, ID], _EPISODE, counts)
        before, kind = table[entry, _KEY], NO_LINK
        if before == _NO_KEY:
            before = _episode_before(columns, row, first, has_env_id, table, forward)
            kind = NO_LINK if before == _NO_KEY else NEXT_EPISODE
        elif before >= first and follows(table[entry, _ENTRY_STEP], step_n, True):
            kind = GAP
            if follows(table[entry, _ENTRY_STEP], step_n, False):
                kind = PAST_END if table[entry, _ENDS] else FOLLOWS
            elif not table[entry, _ENDS]:
                jumps[jump_count] = key
                jump_count += 1
            if kind == PAST_END or table[entry, _ENTRY_IS_DISCOUNTED]:
                counts[_SUSPECTS + counts[_SUSPECT_COUNT] % _SUSPECTS_KEPT] = key
                counts[_SUSPECT_COUNT] += 1

        forward[slot] = backward[slot] = NO_LINK
        if kind != NO_LINK:
            slot_before = slot_of(before, lap_start, capacity)
            if forward[slot_before] != NO_LINK:  # another episode had been taken for its successor
                backward[slot_of(before + (forward[slot_before] >> KIND_BITS), lap_start, capacity)] = NO_LINK
            forward[slot_before] = backward[slot] = (key - before) << KIND_BITS | kind

        table[entry, _KEY], table[entry, _ENTRY_STEP], table[entry, _ENTRY_ENV] = key, step_n, columns[row, ENV]
        table[entry, _ENDS], table[entry, _ENTRY_IS_DISCOUNTED] = ends, columns[row, IS_DISCOUNTED]
        if ends or not has_ends:
            table[_claim(table, columns[row, ENV], columns[row, PROCESS], counts), _KEY] = key
        if step_n <= 0:
            counts[_NEWEST_STEP_0] = key
        counts[_END] += 1
    return jump_count


@shared_with_kernels
def next_key(links: np.ndarray, key: int, direction: int, kinds: int, first: int, lap_start: int) -> int:
    """One link on from a key, or back if `direction` is -1. PADDING if there is none of these kinds."""
    if key == PADDING:
        return PADDING
    link = links[slot_of(key, lap_start, len(links))]
    linked = key + direction * (link >> KIND_BITS)
    return linked if kinds >> (link & KIND_MASK) & 1 and linked >= first else PADDING


@kernel
def _walk(
    forward: np.ndarray,
    backward: np.ndarray,
    anchors: np.ndarray,
    before: int,
    kinds: int,
    first: int,
    keys: np.ndarray,
) -> None:
    """All runs a step at a time, so that their cache misses overlap."""
    lap_start = first - first % len(forward)
    for run in range(len(anchors)):
        keys[run, before] = anchors[run]
    for step in range(before + 1, keys.shape[1]):
        for run in range(len(anchors)):
            keys[run, step] = next_key(forward, keys[run, step - 1], 1, kinds, first, lap_start)
    for step in range(before - 1, -1, -1):
        for run in range(len(anchors)):
            keys[run, step] = next_key(backward, keys[run, step + 1], -1, kinds, first, lap_start)


@kernel
def _move(
    forward: np.ndarray, backward: np.ndarray, steps: np.ndarray, first: int, keys: np.ndarray, taken: np.ndarray
) -> None:
    lap_start = first - first % len(forward)
    for walk in range(len(keys)):
        key, count = keys[walk], 0
        links, direction = (forward, 1) if steps[walk] > 0 else (backward, -1)
        while count != steps[walk]:
            linked = next_key(links, key, direction, WITHIN_STRETCH, first, lap_start)
            if linked == PADDING:
                break
            key, count = linked, count + direction
        keys[walk], taken[walk] = key, count
