"""Runs of successive rows of one episode.

Rows of many episodes lie mixed in a ring, so the sampler chains each episode's rows in a doubly linked list, indexed by
slot. A sum tree has weight 1 wherever a whole run starts. All of this follows from the rows, so none of it is saved.
"""

import warnings

import numpy as np

from fastrl_lite._arguments import check_int
from fastrl_lite.data.episodes import follows
from fastrl_lite.data.kernels import kernel
from fastrl_lite.errors import NothingToSample
from fastrl_lite.samplers.base import KeysAndColumns, Sampler
from fastrl_lite.samplers.ring_view import PADDING, RingView, added_and_evicted
from fastrl_lite.samplers.sum_tree import SumTree
from fastrl_lite.samplers.uniform import UniformSampler

_SPARE_EPISODES = 1024  # how many may be remembered beyond twice those in the ring
_HALF_LINKED = -1  # a count of edits that no ring has, so that the next draw starts afresh


class SequenceSampler(Sampler):
    """Gives columns of shape `[batch, length, ...]`, uniform over all runs of one `episode_id` with `step_n` rising.

    With `pad`, a run may start at any row; it is filled with zeros, and `sample_mask` marks the real steps.
    A run goes on over a gap in its episode, and the first gap that is found gets a warning.
    """

    _has_warned = False

    def __init__(self, length: int, pad: bool = False) -> None:
        self._length = check_int("length", length)
        self._pad = bool(pad)

    @property
    def length(self) -> int:
        return self._length

    @property
    def pad(self) -> bool:
        return self._pad

    def settings(self) -> dict[str, int | bool]:
        return {"length": self.length, "pad": self.pad}

    def start(self, capacity: int) -> None:
        self._previous_keys = np.zeros(capacity, np.int64)  # by slot; -1 where there is none
        self._next_keys = np.zeros(capacity, np.int64)
        self._run_starts = SumTree(capacity)
        self._newest: dict[int, tuple[int, int]] = {}  # episode_id -> the key and step_n of its newest row
        self._prune_at = _SPARE_EPISODES
        self._seen = 0, 0  # the keys that are linked: first and end
        self._edits = 0

    def draw(self, rows: RingView, batch_size: int, rng: np.random.Generator) -> np.ndarray | KeysAndColumns:
        self._catch_up(rows)
        if self._pad:
            keys = self._runs_from(UniformSampler().draw(rows, batch_size, rng))
            return keys, {"sample_mask": keys != PADDING}
        if not self._run_starts.total:
            raise NothingToSample(f"no episode in the buffer has {self._length} successive rows; try pad=True")
        starts, _ = self._run_starts.draw(rng.random(batch_size), rows.first)
        return self._runs_from(starts)

    def _runs_from(self, starts: np.ndarray) -> np.ndarray:
        """The keys of a run from each start, padded where its episode has no more rows."""
        keys = np.empty((len(starts), self._length), np.int64)
        keys[:, 0] = starts
        _follow_links(self._next_keys, keys)
        return keys

    def _catch_up(self, rows: RingView) -> None:
        if rows.edits != self._edits:  # an assignment may have moved any row to another episode
            self.start(rows.capacity)
        if self._seen == (rows.first, rows.end):
            return
        added, evicted = added_and_evicted(*self._seen, rows)
        self._run_starts.fill(self._run_starts.slots_of(evicted), 0.0)
        self._seen = rows.first, added.start
        self._edits = rows.edits
        for keys in rows.chunks(added.start, added.stop):
            self._link_chunk(rows, keys)
        if len(self._newest) > self._prune_at:
            self._forget_episodes_before(rows.first)

    def _link_chunk(self, rows: RingView, keys: np.ndarray) -> None:
        episode_ids, step_n = rows.columns(keys, "episode_id", "step_n")
        self._edits = _HALF_LINKED  # in case of an interruption
        predecessors, steps_before = self._find_predecessors(keys, episode_ids, step_n, rows.first)
        run_length = 0 if self._pad else self._length  # padded runs start anywhere, and need no tree
        start_slots = np.empty(len(keys), np.int64)
        count = _link(self._previous_keys, self._next_keys, keys, predecessors, rows.first, run_length, start_slots)
        self._run_starts.fill(start_slots[:count], 1.0)
        self._seen = rows.first, int(keys[-1]) + 1
        self._edits = rows.edits
        if self._length > 1 and not self._has_warned:
            jumps = (predecessors >= 0) & ~np.asarray(follows(steps_before, step_n, starts_at_next_state=False))
            if jumps.any():
                self._warn_of_gap(rows, predecessors[jumps], keys[jumps])

    def _warn_of_gap(self, rows: RingView, earlier: np.ndarray, later: np.ndarray) -> None:
        """Each of the `later` rows has been linked to an `earlier` one, with a jump in `step_n`."""
        (steps_before,) = rows.columns(earlier, "step_n")
        step_n, episode_ids = rows.columns(later, "step_n", "episode_id")
        gaps = np.flatnonzero(~np.asarray(follows(steps_before, step_n, rows.start_at_next_states(earlier, later))))
        if len(gaps):
            self._has_warned, gap = True, gaps[0]
            warnings.warn(
                f"episode {episode_ids[gap]} goes from step {steps_before[gap]} to step {step_n[gap]}, and "
                "SequenceSampler's runs cross such gaps. Store every step, or skip with accumulate=True; "
                "a sample's step_n shows where steps are missing.",
                stacklevel=2,
            )

    def _find_predecessors(
        self, keys: np.ndarray, episode_ids: np.ndarray, step_n: np.ndarray, first: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each new row, the key of the row before it in a run, or -1; and that row's `step_n`."""
        order = np.argsort(episode_ids, kind="stable")
        keys, episode_ids, step_n = keys[order], episode_ids[order], step_n[order]
        heads = np.flatnonzero(np.append(True, episode_ids[1:] != episode_ids[:-1]))  # each episode's first new row
        tails = np.append(heads[1:], len(keys)) - 1
        episodes = episode_ids[heads].tolist()

        # Before a row comes its neighbour in this order, and before a head its episode's newest row so far.
        key_before = np.append(-1, keys[:-1])
        step_before = np.append(0, step_n[:-1])
        newest = [self._newest.get(episode, (-1, 0)) for episode in episodes]
        key_before[heads], step_before[heads] = zip(*newest)
        self._newest.update(zip(episodes, zip(keys[tails].tolist(), step_n[tails].tolist())))

        # States are not compared, so these sequences do cross gaps: any later step of the episode goes on a run.
        is_linked = (key_before >= first) & follows(step_before, step_n, starts_at_next_state=True)
        predecessors = np.empty_like(keys)
        predecessors[order] = np.where(is_linked, key_before, -1)
        steps_before = np.empty_like(step_before)
        steps_before[order] = step_before
        return predecessors, steps_before

    def _forget_episodes_before(self, first: int) -> None:
        self._newest = {episode: (key, step_n) for episode, (key, step_n) in self._newest.items() if key >= first}
        self._prune_at = 2 * len(self._newest) + _SPARE_EPISODES


@kernel
def _link(
    previous_keys: np.ndarray,
    next_keys: np.ndarray,
    keys: np.ndarray,
    predecessors: np.ndarray,
    first: int,
    run_length: int,
    start_slots: np.ndarray,
) -> int:
    """Chain new rows on. Fill in and count the slots where a run of `run_length` has now become whole; none for 0."""
    capacity = len(previous_keys)
    count = 0
    for at in range(len(keys)):
        key, predecessor = keys[at], predecessors[at]
        previous_keys[key % capacity] = predecessor
        next_keys[key % capacity] = -1
        if predecessor >= 0:
            next_keys[predecessor % capacity] = key
        run_start = key
        for _ in range(run_length - 1):
            run_start = previous_keys[run_start % capacity]
            if run_start < first:
                break
        if run_length > 0 and run_start >= first:
            start_slots[count] = run_start % capacity
            count += 1
    return count


@kernel
def _follow_links(next_keys: np.ndarray, keys: np.ndarray) -> None:
    """Fill in each run of `keys` from its first key."""
    runs, length = keys.shape
    for step in range(1, length):  # all runs a step at a time, so that their cache misses overlap
        for run in range(runs):
            key = keys[run, step - 1]
            keys[run, step] = next_keys[key % len(next_keys)] if key >= 0 else PADDING
