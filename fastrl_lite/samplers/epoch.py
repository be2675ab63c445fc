"""Sampling without replacement."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from fastrl_lite._core.sampling import SumTree
from fastrl_lite.errors import NothingToSample
from fastrl_lite.samplers.base import Restrictable
from fastrl_lite.samplers.ring_view import RingView, added_and_evicted, fill_slots, values_of

_SCATTER = 0x9E3779B97F4A7C15 >> 1  # so that a worker's shard does not line up with envs or episodes


class EpochSampler(Restrictable):
    """Samples without replacement: each epoch gives every row once, in a random order.

    New rows join the epoch that is under way. A batch that is larger than what is left continues into the next epoch.
    """

    _epoch = 0
    _workers, _worker = 1, 0
    _was_just_sharded = False
    _drawn_keys: list[np.ndarray] | None = None  # within `undoing_on_error`
    _fixed_keys: np.ndarray | None = None  # within `fixing_keys`

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return self._epoch

    def start(self, capacity: int) -> None:
        self._epoch = 0
        self._is_drawn = np.zeros(capacity, bool)  # by slot, in this epoch
        self._is_admitted: np.ndarray | None = None  # by slot, unless all are
        self._left = SumTree(capacity)  # 1 for each row that this epoch has yet to give
        self._seen = 0, 0  # the ring's first and end when these were last brought up to date

    def keep_share(self, workers: int, worker: int) -> None:
        """Draw only the shard of `worker`, since its copies in the other `workers` draw the rest."""
        self._workers, self._worker, self._was_just_sharded = workers, worker, True
        self._update_left(np.arange(*self._seen))

    def admit_none(self) -> None:
        self._is_admitted = np.zeros(self._left.capacity, bool)
        self._left = SumTree(self._left.capacity)

    def admit(self, rows: RingView, keys: np.ndarray) -> None:
        assert self._is_admitted is not None
        self._catch_up(rows)
        self._is_admitted[keys % rows.capacity] = True
        self._update_left(keys)

    def count_left(self, rows: RingView) -> int:
        """The rows that can be drawn before the epoch ends."""
        self._catch_up(rows)
        if not self._left.total and self._is_drawn.any():  # those that were left have been evicted
            self._end_epoch()
        return int(self._left.total)

    def skips_epoch(self, rows: RingView) -> bool:
        """True once, if the epoch had given all of this worker's shard before the workers started."""
        self._catch_up(rows)
        was_just_sharded, self._was_just_sharded = self._was_just_sharded, False
        return was_just_sharded and not self._left.total

    def has_any(self, rows: RingView) -> bool:
        """Whether there is a row to draw, for this worker or another."""
        self._catch_up(rows)
        return bool(len(rows)) and (self._is_admitted is None or bool(self._is_admitted.any()))

    def list_admitted(self, rows: RingView) -> np.ndarray:
        """The keys of a whole epoch."""
        self._catch_up(rows)
        keys = np.arange(*self._seen)
        return keys if self._is_admitted is None else keys[self._is_admitted[keys % rows.capacity]]

    @contextmanager
    def fixing_keys(self, keys: np.ndarray) -> Iterator[None]:
        """Make `draw` give these keys, and leave the epoch as it is. It is for a reader that has its own order."""
        self._fixed_keys = keys
        try:
            yield
        finally:
            self._fixed_keys = None

    @contextmanager
    def undoing_on_error(self) -> Iterator[None]:
        """If a read fails, as when a writer evicts one of its rows, put the drawn rows back into the epoch."""
        epoch, is_drawn = self._epoch, self._is_drawn
        drawn_keys = self._drawn_keys = []  # of this epoch
        try:
            yield
        except BaseException:
            has_ended_epoch = self._epoch != epoch
            self._epoch, self._is_drawn = epoch, is_drawn
            for keys in drawn_keys:
                is_drawn[keys % len(is_drawn)] = False
            for keys in [np.arange(*self._seen)] if has_ended_epoch else drawn_keys:
                self._update_left(keys)
            raise
        finally:
            self._drawn_keys = None

    def draw(self, rows: RingView, batch_size: int, rng: np.random.Generator) -> np.ndarray:
        if self._fixed_keys is not None:
            if self._fixed_keys.min() < rows.first or self._fixed_keys.max() >= rows.end:
                raise ValueError("rows of this epoch have been evicted: across_ranks is for a buffer that keeps them")
            return self._fixed_keys[:batch_size].copy()
        parts, missing = [], batch_size
        while missing:
            left = self.count_left(rows)
            if not left:
                return self._draw_from_any_shard(rows, batch_size, rng)
            keys = self._choose(min(missing, left), left, rng)
            if self._drawn_keys is not None:
                self._drawn_keys.append(keys)
            self._is_drawn[keys % rows.capacity] = True
            self._update_left(keys)
            if not self._left.total:
                self._end_epoch()
            parts.append(keys)
            missing -= len(keys)
        self.changed = True
        return np.concatenate(parts)

    def state_dict(self) -> dict[str, np.ndarray]:
        is_drawn = self._is_drawn[np.arange(*self._seen) % len(self._is_drawn)]
        return {"first": np.array(self._seen[0]), "epoch": np.array(self._epoch), "is_drawn": is_drawn}

    def renumbered_state(self, keys: np.ndarray, first: int) -> dict[str, np.ndarray]:
        state = self.state_dict()
        return state | {"first": np.array(first), "is_drawn": values_of(keys, self._seen[0], state["is_drawn"], False)}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        first, is_drawn = int(state["first"]), state["is_drawn"].astype(bool)
        if first < 0 or is_drawn.ndim != 1 or len(is_drawn) > len(self._is_drawn):
            raise ValueError("the epoch does not fit the ring")
        self._epoch, self._seen = int(state["epoch"]), (first, first + len(is_drawn))
        keys = np.arange(*self._seen)
        self._is_drawn[keys % len(self._is_drawn)] = is_drawn
        self._update_left(keys)

    def _draw_from_any_shard(self, rows: RingView, batch_size: int, rng: np.random.Generator) -> np.ndarray:
        """For a worker whose shard is empty, and that owes batches all the same."""
        if not self.has_any(rows):
            raise NothingToSample("none of these rows can be drawn")
        return rng.choice(self.list_admitted(rows), batch_size)

    def _choose(self, most: int, left: int, rng: np.random.Generator) -> np.ndarray:
        """Up to so many of the rows that are left, and at least one, in a random order."""
        if 2 * most > left:  # random draws would mostly meet each other
            keys = np.arange(*self._seen)
            return rng.choice(keys[self._are_left(keys)], most, replace=False)
        keys, _ = self._left.draw(rng, most, self._seen[0])
        return keys[np.sort(np.unique(keys, return_index=True)[1])]  # each once, in the order drawn

    def _are_left(self, keys: np.ndarray) -> np.ndarray:
        slots = keys % len(self._is_drawn)
        are_left = ~self._is_drawn[slots]
        if self._workers > 1:
            # Each worker gets one of every so many keys, from a place that differs each time.
            turns = keys + (keys // self._workers * _SCATTER >> 32)
            are_left &= turns % self._workers == self._worker
        return are_left if self._is_admitted is None else are_left & self._is_admitted[slots]

    def _update_left(self, keys: np.ndarray) -> None:
        self._left.set(keys, self._are_left(keys).astype(float))

    def _end_epoch(self) -> None:
        self._epoch += 1
        self._is_drawn = np.zeros_like(self._is_drawn)  # a new one, since an error may bring the old back
        self._drawn_keys = None
        self._update_left(np.arange(*self._seen))

    def _catch_up(self, rows: RingView) -> None:
        if self._seen == (rows.first, rows.end):
            return
        added, evicted = added_and_evicted(*self._seen, rows)
        self._left.fill(evicted.start, evicted.stop, 0.0)
        fill_slots(self._is_drawn, evicted, False)
        if self._is_admitted is not None:
            fill_slots(self._is_admitted, evicted, False)
        self._update_left(np.arange(added.start, added.stop))
        self._seen = rows.first, rows.end
