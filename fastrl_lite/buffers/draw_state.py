"""What one handle of a buffer draws with: its sampler and its random generator."""

import copy
import os
import weakref

import numpy as np
import torch
from torch.utils.data import get_worker_info

from fastrl_lite._arguments import check_optional_int
from fastrl_lite._process import after_fork
from fastrl_lite.data import StepBatch, codec
from fastrl_lite.samplers import EpochSampler, RingView, Sampler, SequenceSampler, UniformSampler
from fastrl_lite.samplers.anchored import BASES, RowBuilder, base_of, has_priorities
from fastrl_lite.samplers.ring_view import check_keys
from fastrl_lite.samplers.stored import BUILT_IN, CRC_BYTES, StoredSampler

# The samplers that hold the state of some handle. They go by id, since a user's sampler need not be hashable.
_in_use: "weakref.WeakValueDictionary[int, Sampler]" = weakref.WeakValueDictionary()
_NOTHING_STORED = StoredSampler(UniformSampler.__name__, {}, {}, None)


class DrawState:
    """The arguments are checked at once, before a ring is made; `start` must follow when there is one."""

    sampler: Sampler

    def __init__(self, sampler: Sampler | None, seed: int | None) -> None:
        if not isinstance(sampler, Sampler | None):
            raise TypeError(f"sampler must be a Sampler, such as PrioritizedSampler(), not {sampler!r}")
        self._given = sampler
        self._seed = check_optional_int("seed", seed, 0)
        self._rng = np.random.default_rng(self._seed)
        self._rng_process = os.getpid()
        self._follow_process()
        self._differs_from_stored = False  # in its class or its settings
        self._has_drawn = False
        self._has_updated = False  # its priorities, since they were last saved
        self._started_from: bytes | None = None  # the digest of what was stored when this handle last looked

    def start(self, capacity: int, data: bytes | None, place: str) -> None:
        """Take up the given sampler, or else the stored one; and the stored state, if it is of that kind."""
        stored = _NOTHING_STORED if data is None else StoredSampler.decode(data, place)
        with codec.damaged(place):
            sampler = stored.rebuild() if self._given is None else self._given
            if id(sampler) in _in_use or id(base_of(sampler)) in _in_use:
                sampler = copy.copy(sampler)  # state belongs to one handle, so a second one gets a sampler of its own
            is_stored_kind = stored.kind == type(sampler).__name__
            sampler.start(capacity)
            if data is not None and stored.has_state_of(sampler):
                sampler.load_state_dict(stored.state)
            if self._seed is None and stored.rng_state:
                self._rng.bit_generator.state = stored.rng_state
        sampler.changed = False
        self._started_from = _digest(data)
        self.sampler = sampler
        self._mark_in_use()
        self._row_builder = sampler if isinstance(sampler, RowBuilder) else None
        base = base_of(sampler)
        self._epochs = base if isinstance(base, EpochSampler) else None
        self._is_built_in = type(sampler) in BUILT_IN.values()
        if self._given is not None:
            self._differs_from_stored = not is_stored_kind or stored.settings != sampler.settings()

    def restart(self, capacity: int, data: bytes | None, place: str) -> None:
        """Forget all but the sampler's settings, and take up the stored state."""
        stored = _NOTHING_STORED if data is None else StoredSampler.decode(data, place)
        self.sampler.start(capacity)
        if data is not None and stored.has_state_of(self.sampler):
            with codec.damaged(place):
                self.sampler.load_state_dict(stored.state)
        self.mark_saved(data)

    def release(self) -> None:
        """Leave the sampler free for another buffer."""
        _in_use.pop(id(self.sampler), None)
        _in_use.pop(id(base_of(self.sampler)), None)

    def sample(self, rows: RingView, batch_size: int) -> StepBatch:
        """The rows that the sampler chooses, with `sample_key` and the sampler's own columns."""
        if self._rng_process != self._process:
            self._reseed_in_new_process()
        self._has_drawn = True
        if self._epochs is None:
            return self._sample(rows, batch_size)
        with self._epochs.undoing_on_error():
            return self._sample(rows, batch_size)

    def _sample(self, rows: RingView, batch_size: int) -> StepBatch:
        if self._row_builder is not None:
            return self._row_builder.build(rows, batch_size, self._rng)
        drawn = self.sampler.draw(rows, batch_size, self._rng)
        keys, extras = drawn if isinstance(drawn, tuple) else (drawn, None)
        if not self._is_built_in:
            keys = check_keys(keys, rows, allow_padding=True).copy()
            columns = dict(StepBatch({"sample_key": keys, **(extras or {})}))
        else:
            columns = {"sample_key": torch.from_numpy(keys)}
            for name, column in extras.items() if extras else ():
                columns[name] = torch.from_numpy(column)
        batch = rows.ring.read(keys)
        batch.unpacked_fields.update(columns)
        return batch

    def draw_share(self) -> float:
        """A number in [0, 1), from the generator that is saved with the sampler."""
        if self._rng_process != self._process:
            self._reseed_in_new_process()
        return self._rng.random()

    def update_priorities(self, rows: RingView, keys: np.ndarray, priorities: np.ndarray) -> None:
        """Both may have any shape, and a single priority stands for all."""
        sampler = self.sampler
        if keys.ndim == 2 and isinstance(sampler, SequenceSampler) and has_priorities(base_of(sampler)):
            keys, priorities = sampler.reduce_priorities(keys, priorities)
        if not priorities.ndim:
            priorities = np.full(keys.size, priorities)
        if priorities.size != keys.size:
            raise ValueError(f"priorities has {priorities.size} values for {keys.size} keys")
        sampler.update_priorities(rows, keys.reshape(-1), priorities.reshape(-1))
        self._has_updated = True

    def count_left_in_epoch(self, rows: RingView) -> int | None:
        """Under an `EpochSampler`: the anchors that are left of its round. None also if there is no anchor at all."""
        if self._epochs is None:
            return None
        if isinstance(self.sampler, SequenceSampler) and len(rows):
            self.sampler.catch_up(rows)
        left = 0 if self._epochs.sits_round_out(rows) else self._epochs.count_left(rows)
        return left if left or self._epochs.has_any(rows) else None

    def keep_share(self, workers: int, worker: int, restart_count: int) -> None:
        """Draw other rows than the copies of this handle in other workers do, and than a worker that died did."""
        self.draw_share()  # which first reseeds the generator, if this is a new process
        self._rng = np.random.default_rng([int(self._rng.integers(2**62)), worker, restart_count])
        if self._epochs is not None:
            self._epochs.keep_share(workers, worker)

    def resume(self, capacity: int, data: bytes) -> None:
        """Go on from what `encode` gave, with its generator."""
        started_from = self._started_from
        self.restart(capacity, data, "the saved sampler")
        stored = StoredSampler.decode(data, "the saved sampler")
        if stored.kind == type(self.sampler).__name__:
            stored.restore_settings(self.sampler)
        self._rng.bit_generator.state = stored.rng_state or {}
        self._rng_process, self._started_from = self._process, started_from

    def may_differ_from_stored(self) -> bool:
        return self.sampler.changed or (self._differs_from_stored and (self._has_drawn or self._started_from is None))

    def encode_changes(self, data: bytes | None) -> bytes | None:
        """What to store in place of `data`, if anything.

        A handle that only collects, or only samples, must not overwrite the priorities of the one that learns.
        """
        sampler = self.sampler
        is_ours = (self._is_built_in or self._row_builder is not None) and type(base_of(sampler)) in BASES
        has_own_state = sampler.changed and (self._has_updated or not is_ours)
        if has_own_state or data is None:
            return self.encode(with_rng=False)
        if not (sampler.changed or (self._has_drawn and _digest(data) == self._started_from)):
            return None
        stored = StoredSampler.decode(data, "the stored sampler")
        if not stored.has_state_of(sampler):
            return None if stored.state else self.encode(with_rng=False)
        if self._epochs is not None:  # whose state comes from drawing
            return self.encode(with_rng=False)
        return stored._replace(kind=type(sampler).__name__, settings=sampler.settings()).encode()

    def mark_saved(self, data: bytes | None) -> None:
        self.sampler.changed = False
        self._differs_from_stored = self._has_updated = False
        self._started_from = _digest(data)

    def encode(self, with_rng: bool) -> bytes:
        sampler = self.sampler
        rng_state = self._rng.bit_generator.state if with_rng else None
        return StoredSampler(type(sampler).__name__, sampler.settings(), sampler.state_dict(), rng_state).encode()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_given": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._mark_in_use()
        self._follow_process()

    def _mark_in_use(self) -> None:
        for sampler in (self.sampler, base_of(self.sampler)):
            _in_use[id(sampler)] = sampler

    def _follow_process(self) -> None:
        """Keep `_process` up to date, since asking at each draw would be a system call."""
        self._note_process()
        after_fork(self, DrawState._note_process)

    def _note_process(self) -> None:
        self._process = os.getpid()

    def _reseed_in_new_process(self) -> None:
        # Copies of one handle in several workers must not all draw the same rows.
        self._rng_process = os.getpid()
        worker = get_worker_info()
        if worker is not None:
            self._rng = np.random.default_rng([worker.seed, int(self._rng.integers(2**62))])
        elif self._seed is None:
            self._rng = np.random.default_rng()


def _digest(data: bytes | None) -> bytes | None:
    """The checksum with which a stored sampler ends."""
    return data and data[-CRC_BYTES:]
