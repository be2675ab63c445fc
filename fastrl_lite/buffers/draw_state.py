"""What one handle of a buffer draws with: its sampler and its random generator."""

import copy
import os
import warnings
import weakref

import numpy as np
import torch
from torch.utils.data import get_worker_info

from fastrl_lite._arguments import check_optional_int
from fastrl_lite._process import after_fork
from fastrl_lite.data import StepBatch, codec
from fastrl_lite.data.tree import Tree
from fastrl_lite.samplers import RingView, Sampler, UniformSampler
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
            sampler = _rebuild(stored) if self._given is None else self._given
            if id(sampler) in _in_use:  # state belongs to one handle, so a second one gets a sampler of its own
                sampler = copy.copy(sampler)
            is_stored_kind = stored.kind == type(sampler).__name__
            sampler.start(capacity)
            if data is not None and is_stored_kind:
                sampler.load_state_dict(stored.state)
            if self._seed is None and stored.rng_state:
                self._rng.bit_generator.state = stored.rng_state
        sampler.changed = False
        self._started_from = _digest(data)
        self.sampler = _in_use[id(sampler)] = sampler
        self._is_built_in = type(sampler) in BUILT_IN.values()
        if self._given is not None:
            self._differs_from_stored = not is_stored_kind or stored.settings != sampler.settings()

    def restart(self, capacity: int, data: bytes | None, place: str) -> None:
        """Forget all but the sampler's settings, and take up the stored state."""
        stored = _NOTHING_STORED if data is None else StoredSampler.decode(data, place)
        self.sampler.start(capacity)
        if data is not None and stored.kind == type(self.sampler).__name__:
            with codec.damaged(place):
                self.sampler.load_state_dict(stored.state)
        self.mark_saved(data)

    def release(self) -> None:
        """Leave the sampler free for another buffer."""
        _in_use.pop(id(self.sampler), None)

    def draw(self, rows: RingView, batch_size: int) -> tuple[np.ndarray, dict[str, Tree]]:
        """Keys that are safe to read, and the columns that go with them: `sample_key` and the sampler's own."""
        if self._rng_process != self._process:
            self._reseed_in_new_process()
        self._has_drawn = True
        drawn = self.sampler.draw(rows, batch_size, self._rng)
        keys, extras = drawn if isinstance(drawn, tuple) else (drawn, {})
        if not self._is_built_in:
            keys = check_keys(keys, rows, allow_padding=True).copy()
            return keys, dict(StepBatch({"sample_key": keys, **extras}))
        columns = {"sample_key": torch.from_numpy(keys)}
        for name, column in extras.items():
            columns[name] = torch.from_numpy(column)
        return keys, columns

    def update_priorities(self, rows: RingView, keys: np.ndarray, priorities: np.ndarray) -> None:
        self.sampler.update_priorities(rows, keys, priorities)
        self._has_updated = True

    def may_differ_from_stored(self) -> bool:
        return self.sampler.changed or (self._differs_from_stored and (self._has_drawn or self._started_from is None))

    def encode_changes(self, data: bytes | None) -> bytes | None:
        """What to store in place of `data`, if anything.

        A handle that only collects, or only samples, must not overwrite the priorities of the one that learns.
        """
        sampler = self.sampler
        has_own_state = sampler.changed and (self._has_updated or not self._is_built_in)
        if has_own_state or data is None:
            return self.encode(with_rng=False)
        if not (sampler.changed or (self._has_drawn and _digest(data) == self._started_from)):
            return None
        stored = StoredSampler.decode(data, "the stored sampler")
        if stored.kind == type(sampler).__name__:
            return stored._replace(settings=sampler.settings()).encode()
        return None if stored.state else self.encode(with_rng=False)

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
        _in_use[id(self.sampler)] = self.sampler
        self._follow_process()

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


def _rebuild(stored: StoredSampler) -> Sampler:
    if stored.kind in BUILT_IN:
        return BUILT_IN[stored.kind](**stored.settings)
    # The warning points at the line that opened the buffer.
    warnings.warn(f"pass sampler={stored.kind}(...) to go on with it; sampling uniformly", stacklevel=5)
    return UniformSampler()


def _digest(data: bytes | None) -> bytes | None:
    """The checksum with which a stored sampler ends."""
    return data and data[-CRC_BYTES:]
