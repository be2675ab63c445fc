"""The methods of a `ReplayBuffer` that use its sampler."""

from typing import Any

import torch
from numpy.typing import ArrayLike

from fastrl_lite._arguments import check_int
from fastrl_lite.buffers.handle import RingHandle
from fastrl_lite.buffers.indexing import as_keys, as_priorities
from fastrl_lite.buffers.rings.base import Wait
from fastrl_lite.buffers.span import Span
from fastrl_lite.data import StepBatch
from fastrl_lite.errors import NothingToSample
from fastrl_lite.samplers import RingView
from fastrl_lite.samplers.anchored import has_priorities
from fastrl_lite.samplers.ring_view import PADDING

_NEVER, _IF_EMPTY = Wait.NEVER, Wait.IF_EMPTY  # an enum's members are slow to look up


class Drawing(RingHandle):
    def sample(self, batch_size: int) -> StepBatch:
        """Rows that the sampler chose, with their keys as `sample_key`."""
        if type(batch_size) is not int or batch_size < 1:  # the full check is too slow for every draw
            batch_size = check_int("batch_size", batch_size)
        if self._closed:  # `_held` and `_on_device` are spelled out here, since their calls would show in a draw's time
            self._check_open()
        ring = self._ring

        def draw(span: Span) -> StepBatch:
            if span.first == span.end:
                raise NothingToSample(f"cannot sample: {ring.name} is empty")
            if ring.rewinds != self._rewinds:
                self._restart_if_rewound()
            batch = self._draw_state.sample(RingView(ring, span), batch_size)
            if self._view is not None:
                batch.unpacked_fields["sample_key"] = torch.from_numpy(self._view.outer_keys(batch.sample_key.numpy()))
            return batch

        batch = ring.at_one_moment(draw, False, _IF_EMPTY)
        return batch if self.device is None else batch.to(self.device)

    def update_priorities(self, keys: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of sampled rows. Keys that have left the ring are ignored.

        For sequences, give a priority for each run or for each step.
        """
        key_array, priority_array = as_keys(keys), as_priorities(priorities)

        def update(span: Span) -> None:
            if not self._restart_if_rewound():
                own_keys = key_array if self._view is None else self._view.inner_keys(key_array, PADDING)
                self._draw_state.update_priorities(RingView(self._ring, span), own_keys, priority_array)

        self._held(update, False, _NEVER)

    # What a `SampleReader` and a `Mixture` ask of it

    def has_priorities(self) -> bool:
        return has_priorities(self.sampler)

    def count_left_in_epoch(self) -> int | None:
        def count(span: Span) -> int | None:
            self._restart_if_rewound()
            return self._draw_state.count_left_in_epoch(RingView(self._ring, span))

        return self._held(count)

    def draw_share(self) -> float:
        return self._draw_state.draw_share()

    def keep_share_of_draws(self, workers: int, worker: int, restart_count: int) -> None:
        self._draw_state.keep_share(workers, worker, restart_count)

    def save_draws(self) -> dict[str, Any]:
        def save(span: Span) -> dict[str, Any]:
            return {"sampler": self._encode_sampler(with_rng=True), "numbering": self._view and self._view.numbering}

        return self._held(save)

    def load_draws(self, saved: dict[str, Any]) -> None:
        def load(span: Span) -> None:
            if self._view is not None and saved["numbering"]:
                self._view.renumber(*saved["numbering"])
            self._rewinds = self._ring.rewinds
            self._draw_state.resume(self.capacity, saved["sampler"])

        self._held(load)
