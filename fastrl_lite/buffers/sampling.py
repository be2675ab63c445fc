"""Drawing from a ring: one handle's sampler and random generator, and saving their state."""

import copy
import os
import weakref
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils.data import get_worker_info

from fastrl_lite._arguments import check_optional_int
from fastrl_lite._process import after_fork
from fastrl_lite._seeding import RankCarrier, find_rank, select_stream
from fastrl_lite.buffers.rings.base import Ring, Wait
from fastrl_lite.buffers.rings.view import ViewRing
from fastrl_lite.buffers.span import Span
from fastrl_lite.data import StepBatch, codec
from fastrl_lite.errors import NothingToSample, StorageError
from fastrl_lite.samplers import EpochSampler, PrioritizedSampler, RingView, Sampler, SequenceSampler, UniformSampler
from fastrl_lite.samplers.anchored import BASES, RowBuilder, base_of, has_priorities
from fastrl_lite.samplers.base import Restrictable
from fastrl_lite.samplers.fields import Fields, check_all_found, read_named
from fastrl_lite.samplers.ring_view import PADDING, check_keys
from fastrl_lite.samplers.stored import BUILT_IN, CRC_BYTES, StoredSampler

# The samplers that hold the state of some handle. They go by id, since a user's sampler need not be hashable.
_in_use: "weakref.WeakValueDictionary[int, Sampler]" = weakref.WeakValueDictionary()
_NOTHING_STORED = StoredSampler(UniformSampler.__name__, {}, {}, None)


_NEVER, _IF_EMPTY = Wait.NEVER, Wait.IF_EMPTY  # an enum's members are slow to look up


class Sampling:
    """One handle's sampler and generator. The constructor only checks arguments; `start` binds them to a ring."""

    sampler: Sampler
    ring: Ring

    def __init__(self, sampler: Sampler | None, seed: int | None) -> None:
        if not isinstance(sampler, Sampler | None):
            raise TypeError(f"sampler must be a Sampler, such as PrioritizedSampler(), not {sampler!r}")
        self._given = sampler
        self._is_given = sampler is not None
        self._seed = check_optional_int("seed", seed, 0)
        self._rng = np.random.default_rng(self._seed)
        self._rng_process = self._process = self._owner_process = os.getpid()
        after_fork(self, Sampling._enter_child)
        self._rng_rank = 0  # whose stream the generator is known to be on
        self._rank_carrier = RankCarrier()
        self._shuffled_epochs = 0
        self._differs_from_stored = False  # in its class or its settings
        self._has_drawn = False
        self.has_updated = False  # its priorities, since they were last saved
        self.priority_updates = 0
        self._started_from: bytes | None = None  # the digest of what was stored when this handle last looked

    def start(self, ring: Ring, data: bytes | None, is_resume: bool) -> None:
        """Use the given sampler, or else the stored one, and load the stored state if it fits that sampler.

        Only a resume goes on with the stored random state: every run that merely reads would draw the same rows.
        """
        self.ring, self._rewinds = ring, ring.rewinds
        stored = self._decode(data)
        with codec.damaged(ring.sampler_place):
            sampler = stored.rebuild() if self._given is None else self._given
            if id(sampler) in _in_use or id(base_of(sampler)) in _in_use:
                sampler = copy.copy(sampler)  # state belongs to one handle, so a second one gets a sampler of its own
            self.sampler = sampler
            self._restart(stored)
            if is_resume and self._seed is None and stored.rng_state:
                self._rng.bit_generator.state = stored.rng_state
        self._mark_saved(None if stored is _NOTHING_STORED else data)
        self._mark_in_use()
        self._row_builder = sampler if isinstance(sampler, RowBuilder) else None
        base = base_of(sampler)
        self._epochs = base if isinstance(base, EpochSampler) else None
        self._is_built_in = type(sampler) in BUILT_IN.values()
        if self._is_given:
            is_as_stored = stored.kind == type(sampler).__name__ and stored.settings == sampler.settings()
            self._differs_from_stored = not is_as_stored or (data is not None and stored is _NOTHING_STORED)

    def inherit_priorities(self, other: "Sampling") -> None:
        """Copy the priorities of the buffer that this view was made from, if both samplers are prioritized."""
        ring, source, own = self.ring, base_of(other.sampler), base_of(self.sampler)
        if not (isinstance(ring, ViewRing) and isinstance(source, PrioritizedSampler)):
            return

        def catch_up(span: Span) -> None:
            other.restart_if_rewound()
            source.catch_up(RingView(other.ring, span))

        def inherit(span: Span) -> None:
            keys = ring.list_keys()
            other.ring.at_one_moment(catch_up)
            if isinstance(other.ring, ViewRing):
                keys = other.ring.inner_keys(keys, PADDING)
            own.load_state_dict(source.renumbered_state(keys, span.first))

        if type(own) is type(source):
            ring.at_one_moment(inherit)

    def release(self) -> None:
        """Leave the sampler free for another buffer."""
        _in_use.pop(id(self.sampler), None)
        _in_use.pop(id(base_of(self.sampler)), None)

    # Drawing

    def sample(self, batch_size: int, fields: Fields) -> StepBatch:
        """The rows that the sampler chooses, with `sample_key` and the sampler's own columns."""
        ring = self.ring

        def draw(span: Span) -> StepBatch:
            if span.first == span.end:
                raise NothingToSample(f"cannot sample: {ring.name} is empty")
            if ring.rewinds != self._rewinds:
                self.restart_if_rewound()
            self._prepare_generator()
            self._has_drawn = True
            if self._epochs is None:
                batch = self._draw(RingView(ring, span), batch_size, fields)
            else:
                with self._epochs.undoing_on_error():
                    batch = self._draw(RingView(ring, span), batch_size, fields)
            if type(ring) is ViewRing:
                batch.unpacked_fields["sample_key"] = torch.from_numpy(ring.outer_keys(batch.sample_key.numpy()))
            return batch

        return ring.at_one_moment(draw, False, _IF_EMPTY)

    def _draw(self, rows: RingView, batch_size: int, fields: Fields) -> StepBatch:
        if self._row_builder is not None:
            batch = self._row_builder.build(rows, batch_size, self._rng, fields)
            return batch if fields is None else check_all_found(self.ring.schema, fields, batch)
        drawn = self.sampler.draw(rows, batch_size, self._rng)
        keys, extras = drawn if isinstance(drawn, tuple) else (drawn, None)
        if not self._is_built_in:
            keys = check_keys(keys, rows, allow_padding=True).copy()
            columns = dict(StepBatch({"sample_key": keys, **(extras or {})}))
        else:
            columns = {"sample_key": torch.from_numpy(keys)}
            for name, column in extras.items() if extras else ():
                columns[name] = torch.from_numpy(column)
        batch = self.ring.read(keys) if fields is None else read_named(self.ring, keys, fields)
        batch.unpacked_fields.update(columns)
        return batch if fields is None else check_all_found(self.ring.schema, fields, batch)

    def draw_share(self) -> float:
        """A number in [0, 1), from the generator that is saved with the sampler."""
        self._prepare_generator()
        return self._rng.random()

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        """Both may have any shape, and a single priority stands for all."""
        ring, sampler = self.ring, self.sampler

        def update(span: Span) -> None:
            if self.restart_if_rewound():
                return
            own_keys, values = ring.inner_keys(keys, PADDING) if type(ring) is ViewRing else keys, priorities
            if keys.ndim == 2 and isinstance(sampler, SequenceSampler) and has_priorities(base_of(sampler)):
                own_keys, values = sampler.reduce_priorities(own_keys, values)
            if not values.ndim:
                values = np.full(own_keys.size, values)
            if values.size != own_keys.size:
                raise ValueError(f"priorities has {values.size} values for {own_keys.size} keys")
            sampler.update_priorities(RingView(ring, span), own_keys.reshape(-1), values.reshape(-1))
            self.has_updated = True
            self.priority_updates += 1

        ring.at_one_moment(update, False, _NEVER)

    def count_left_in_epoch(self, span: Span) -> int | None:
        """Under an `EpochSampler`: the anchors that are left of its epoch. None also if there is no anchor at all."""
        if self._epochs is None:
            return None
        rows = self._find_anchors(span)
        left = 0 if self._epochs.skips_epoch(rows) else self._epochs.count_left(rows)
        return left if left or self._epochs.has_any(rows) else None

    def list_anchors(self, span: Span) -> np.ndarray | None:
        """Under an `EpochSampler`: the anchors of a whole epoch, whatever has been drawn."""
        return None if self._epochs is None else self._epochs.list_admitted(self._find_anchors(span))

    def seed_epoch(self, number: int | None) -> tuple[int, int]:
        """This handle's seed, without the rank, and an epoch's number: by default, one more than the last."""
        number = self._shuffled_epochs if number is None else number
        self._shuffled_epochs = number + 1
        return self._seed or 0, number

    def fixing_anchors(self, anchors: np.ndarray) -> AbstractContextManager[None]:
        assert self._epochs is not None
        return self._epochs.fixing_keys(anchors)

    def _find_anchors(self, span: Span) -> RingView:
        self.restart_if_rewound()
        rows = RingView(self.ring, span)
        if isinstance(self.sampler, SequenceSampler) and len(rows):
            self.sampler.catch_up(rows)
        return rows

    def keep_share(self, workers: int, worker: int, restart_count: int) -> None:
        """Draw other rows than the copies of this handle in other workers do, and than a worker that died did."""
        self.draw_share()  # which first reseeds the generator, if this is a new process
        self._rng = np.random.default_rng([int(self._rng.integers(2**62)), worker, restart_count])
        self._rng_rank = 0
        if self._epochs is not None:
            self._epochs.keep_share(workers, worker)

    # The state that is stored with the rows

    def restart_if_rewound(self) -> bool:
        """Reload the sampler if the ring was rolled back, as by a Redis restart, since keys now name other rows.

        A view that was only renumbered has the same rows under new keys, and the state moves with them.
        """
        if self.ring.rewinds == self._rewinds:
            return False
        if isinstance(self.ring, ViewRing) and (keys := self.ring.take_earlier_keys()) is not None:
            base = base_of(self.sampler)
            state = base.renumbered_state(keys, self.ring.first) if isinstance(base, Restrictable) else None
            self.sampler.start(self.ring.capacity)
            if state is not None:
                base.load_state_dict(state)
            self._rewinds = self.ring.rewinds
            return False
        data = self.ring.load_sampler()
        self._restart(self._decode(data))
        self._mark_saved(data)
        self._rewinds = self.ring.rewinds
        return True

    def encode(self, with_rng: bool) -> bytes:
        self.restart_if_rewound()
        return StoredSampler.of(self.sampler, self._rng.bit_generator.state if with_rng else None).encode()

    def save_changes(self) -> None:
        def save(span: Span) -> None:
            self.restart_if_rewound()
            encoded = self._encode_changes(self.ring.load_sampler())
            if encoded is not None:
                self.ring.save_sampler(encoded)
            self._mark_saved(encoded)

        is_new_choice = self._differs_from_stored and (self._has_drawn or self._started_from is None)
        is_own = self._owner_process == self._process or self.has_updated  # a forked copy saves only what it did
        if is_own and (self.sampler.changed or is_new_choice):
            self.ring.at_one_moment(save, write=True)

    def _encode_changes(self, data: bytes | None) -> bytes | None:
        """What to store in place of `data`, if anything.

        A handle that only collects, or only samples, must not overwrite the priorities of the one that learns.
        """
        sampler = self.sampler
        is_ours = (self._is_built_in or self._row_builder is not None) and type(base_of(sampler)) in BASES
        has_own_state = sampler.changed and (self.has_updated or not is_ours)
        if has_own_state or (stored := self._decode(data)) is _NOTHING_STORED:
            return self.encode(with_rng=False)
        if not (sampler.changed or (self._has_drawn and _digest(data) == self._started_from)):
            return None
        if not stored.has_state_of(sampler):
            return None if stored.state else self.encode(with_rng=False)
        if self._epochs is not None:  # whose state comes from drawing
            return self.encode(with_rng=False)
        return stored._replace(kind=type(sampler).__name__, settings=sampler.settings()).encode()

    def _decode(self, data: bytes | None) -> StoredSampler:
        """A sampler that was given starts afresh if the stored one cannot be read."""
        try:
            return _NOTHING_STORED if data is None else StoredSampler.decode(data, self.ring.sampler_place)
        except StorageError as error:
            if self._is_given:
                return _NOTHING_STORED
            cause = error if data else f"{self.ring.sampler_place} is missing or empty"
            raise StorageError(
                f"{cause}. To open the rows without it, pass sampler=UniformSampler() or another"
            ) from None

    def _restart(self, stored: StoredSampler) -> None:
        """Forget all but the sampler's settings, and take up the stored state."""
        self.sampler.start(self.ring.capacity)
        if stored is not _NOTHING_STORED and stored.has_state_of(self.sampler):
            with codec.damaged(self.ring.sampler_place):
                self.sampler.load_state_dict(stored.state)

    def _mark_saved(self, data: bytes | None) -> None:
        self.sampler.changed = False
        self._differs_from_stored = self.has_updated = False
        self._started_from = _digest(data)

    # The state in a loader's checkpoint

    def checkpoint(self) -> dict[str, Any]:
        numbering = self.ring.numbering if isinstance(self.ring, ViewRing) else None
        return {"sampler": self.encode(with_rng=True), "numbering": numbering}

    def resume(self, saved: dict[str, Any]) -> None:
        stored = StoredSampler.decode(saved["sampler"], "the saved sampler")
        if isinstance(self.ring, ViewRing) and saved["numbering"]:
            self.ring.renumber(*saved["numbering"])
        self._rewinds = self.ring.rewinds
        self._restart(stored)
        self.sampler.changed = self._differs_from_stored = self.has_updated = False
        if stored.kind == type(self.sampler).__name__:
            stored.restore_settings(self.sampler)
        self._rng.bit_generator.state = stored.rng_state or {}
        self._rng_process, self._rng_rank = self._process, 0

    # In other processes

    def __getstate__(self) -> dict[str, object]:
        """The buffer sends the ring, whose copy counts its rewinds from 0."""
        return vars(self) | {"_given": None, "ring": None, "_rewinds": self._rewinds - self.ring.rewinds}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._process = self._owner_process = os.getpid()
        after_fork(self, Sampling._enter_child)
        self._mark_in_use()
        self._mark_saved(None)  # it is for the handle that changed the sampler to save it

    def _mark_in_use(self) -> None:
        for sampler in (self.sampler, base_of(self.sampler)):
            _in_use[id(sampler)] = sampler

    def _enter_child(self) -> None:
        """Another thread of the parent may have held the generator's lock, which nobody would release here."""
        self._process = os.getpid()  # kept, since asking at each draw would be a system call
        self.has_updated = False
        state, self._rng = self._rng.bit_generator.state, np.random.default_rng(0)
        self._rng.bit_generator.state = state

    def _prepare_generator(self) -> None:
        """Copies of one handle in several workers, or handles with one seed on several ranks, must draw other rows."""
        if self._rng_process != self._process:
            self._reseed_in_new_process()
        rank = find_rank().number
        if rank and rank != self._rng_rank:
            select_stream(self._rng, rank)
            self._rng_rank = rank

    def _reseed_in_new_process(self) -> None:
        self._rng_process, self._rng_rank = self._process, 0
        worker = get_worker_info()
        if worker is not None:
            self._rng = np.random.default_rng([worker.seed, int(self._rng.integers(2**62))])
        elif self._seed is None:
            self._rng = np.random.default_rng()


def as_priorities(priorities: ArrayLike) -> np.ndarray:
    if isinstance(priorities, torch.Tensor):
        priorities = priorities.detach().cpu().double().numpy()
    return np.asarray(priorities, np.float64)


def _digest(data: bytes | None) -> bytes | None:
    """The checksum with which a stored sampler ends."""
    return data and data[-CRC_BYTES:]
