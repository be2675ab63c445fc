"""The rows from which a whole run starts, for sequences that are not padded."""

import numpy as np

from fastrl_lite.data.kernels import kernel
from fastrl_lite.samplers.base import Restrictable
from fastrl_lite.samplers.episode_index import EpisodeIndex, next_key, slot_of
from fastrl_lite.samplers.ring_view import PADDING, RingView, added_and_evicted
from fastrl_lite.samplers.sum_tree import SumTree

_ROWS_AT_ONCE = 1 << 16


class WholeRuns:
    """For each row, how many steps of a run there are from it on. Each of the `samplers` is told of the full ones."""

    def __init__(self, capacity: int, length: int, link_kinds: int, samplers: list[Restrictable]) -> None:
        self._length, self._link_kinds, self._samplers = length, link_kinds, samplers
        self._steps_from = np.empty(capacity, np.uint16 if length < 2**16 else np.int64)  # by slot, up to `length`
        self._index_version: object = None
        self._end = 0

    def catch_up(self, rows: RingView, index: EpisodeIndex) -> None:
        if self._index_version is index.version and self._end == rows.end:
            return
        if self._index_version is not index.version:
            self._end = 0
            for sampler in self._samplers:
                sampler.admit_none()
        self._index_version = None  # in case of an interruption
        for start in range(max(self._end, rows.first), rows.end, _ROWS_AT_ONCE):
            starts = np.empty(min(_ROWS_AT_ONCE, rows.end - start), np.int64)
            rule = self._length, self._link_kinds, rows.first
            count = _count_steps(index.forward, index.backward, *rule, start, self._steps_from, starts)
            for sampler in self._samplers:
                sampler.admit(rows, starts[:count])
        self._index_version, self._end = index.version, rows.end


class UniformAmongAdmitted(Restrictable):
    """Counts the starts of whole runs, and draws among them in place of a `UniformSampler` base."""

    def start(self, capacity: int) -> None:
        self._tree = SumTree(capacity)
        self._first = self._end = 0

    def admit_none(self) -> None:
        self.start(self._tree.capacity)

    def admit(self, rows: RingView, keys: np.ndarray) -> None:
        self._catch_up(rows)
        self._tree.fill(keys % rows.capacity, 1.0)

    def count_admitted(self, rows: RingView) -> int:
        self._catch_up(rows)
        return int(self._tree.total)

    def draw(self, rows: RingView, batch_size: int, rng: np.random.Generator) -> np.ndarray:
        """Only after `count_admitted` has found some."""
        return self._tree.draw(rng.random(batch_size), rows.first)[0]

    def _catch_up(self, rows: RingView) -> None:
        if self._first != rows.first:
            _, evicted = added_and_evicted(self._first, self._end, rows)
            self._tree.fill(self._tree.slots_of(evicted), 0.0)
        self._first, self._end = rows.first, rows.end


@kernel
def _count_steps(
    forward: np.ndarray,
    backward: np.ndarray,
    length: int,
    kinds: int,
    first: int,
    start: int,
    steps_from: np.ndarray,
    starts: np.ndarray,
) -> int:
    """Take in `len(starts)` rows from key `start` on. Fills in and counts the keys whose runs they have made whole."""
    capacity, end, count = len(forward), start + len(starts), 0
    lap_start = first - first % capacity
    for new_key in range(end - 1, start - 1, -1):
        later = next_key(forward, new_key, 1, kinds, first, lap_start)
        steps = 0 if later == PADDING or later >= end else np.int64(steps_from[slot_of(later, lap_start, capacity)])
        key = new_key
        # The first new row of a chain also lengthens the runs of the older rows before it.
        while True:
            steps += steps < length
            steps_from[slot_of(key, lap_start, capacity)] = steps
            if steps == length and count < len(starts):
                starts[count] = key
                count += 1
            key = next_key(backward, key, -1, kinds, first, lap_start)
            if key == PADDING or key >= start or steps_from[slot_of(key, lap_start, capacity)] == length:
                break
    return count
