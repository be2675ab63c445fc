"""What a `ReplayBuffer` is beneath its methods: a handle on a ring.

The ring holds the rows, which other handles and processes may share. The `DrawState` holds the sampler and the random
generator, which are this handle's own. Whatever reads rows is a function of a `Span`, and runs through `_held`, so that
it sees the ring at one moment.
"""

import os
from collections.abc import Callable
from typing import Any

import torch

from fastrl_lite._files import Result
from fastrl_lite.buffers.draw_state import DrawState
from fastrl_lite.buffers.rings.base import Ring, Wait
from fastrl_lite.buffers.rings.view import ViewRing
from fastrl_lite.buffers.span import Span
from fastrl_lite.data import StepBatch
from fastrl_lite.data.schema import Schema
from fastrl_lite.data.step import Device
from fastrl_lite.errors import StorageError
from fastrl_lite.locations import PathOrUrl
from fastrl_lite.places import Reach
from fastrl_lite.samplers import Sampler

_NEVER = Wait.NEVER  # an enum's members are slow to look up


class RingHandle:
    """The state and the checks that reading, writing and drawing share."""

    _view: ViewRing | None = None  # its ring, if it is a view

    def _configure(self, sampler: Sampler | None, seed: int | None, device: Device | None, read_only: bool) -> None:
        """The first half of making a handle. It comes before the ring, so that a bad argument creates nothing."""
        self._draw_state = DrawState(sampler, seed)
        self.device = _checked_device(device)
        self.read_only = read_only
        self._closed = False
        self._owner_process = os.getpid()  # a forked copy must not save the sampler

    def _attach(self, ring: Ring, location: PathOrUrl | None, stored_sampler: bytes | None = None) -> None:
        self._ring = ring
        self._rewinds = ring.rewinds
        self.location = None if location is None else os.fspath(location)
        if ring.reach is Reach.NETWORK and location is not None:
            self.location = ring.name  # which has no password
        self._draw_state.start(ring.capacity, stored_sampler or ring.load_sampler(), ring.sampler_place)

    @property
    def capacity(self) -> int:
        return self._ring.capacity

    @property
    def total_added(self) -> int:
        """The number of rows ever added, which is the next row's key."""
        return self._held(lambda span: span.end, wait=_NEVER)

    @property
    def sampler(self) -> Any:
        """This handle's sampler, for changing its settings."""
        return self._draw_state.sampler

    @property
    def frames(self) -> str | None:
        return self._ring.frames

    @property
    def fields(self) -> tuple[str, ...]:
        """The names of the columns; none before the first write."""
        schema = self._load_schema()
        return () if schema is None else tuple(schema.fields)

    @property
    def reach(self) -> Reach:
        return self._ring.reach

    def row_schema(self) -> Schema | None:
        """The layout of the rows; None before the first write."""
        return self._ring.schema or self._load_schema()

    def stored_identity(self) -> str:
        """Equal for handles of the same stored buffer, however its location was spelled."""
        return self._ring.identity

    def __len__(self) -> int:
        return self._held(lambda span: span.end - span.first)

    def open_ring(self) -> Ring:
        """For a view of this buffer."""
        self._check_open()
        return self._ring

    def _held(self, action: Callable[[Span], Result], write: bool = False, wait: Wait = Wait.BRIEFLY) -> Result:
        if self._closed:
            self._check_open()
        return self._ring.at_one_moment(action, write, wait)

    def _restart_if_rewound(self) -> bool:
        """If the ring has been put back to an earlier time, what the sampler knows is of other rows."""
        ring = self._ring
        if ring.rewinds == self._rewinds:
            return False
        self._draw_state.restart(ring.capacity, ring.load_sampler(), ring.sampler_place)
        self._rewinds = ring.rewinds
        return True

    def _encode_sampler(self, with_rng: bool) -> bytes:
        self._restart_if_rewound()
        return self._draw_state.encode(with_rng)

    def _check_not_rewound(self, rewinds: int) -> None:
        if self._ring.rewinds != rewinds:
            raise StorageError(f"{self._ring.name} was put back to an earlier time while it was being read")

    def _load_schema(self) -> Schema | None:
        """Another handle may have made the first write."""
        return self._held(lambda span: self._ring.schema, wait=_NEVER)

    def _on_device(self, batch: StepBatch) -> StepBatch:
        return batch if self.device is None else batch.to(self.device)

    def _check_field(self, name: str) -> None:
        schema = self._ring.schema
        fields = () if schema is None else schema.fields
        if name not in fields:
            raise KeyError(f"this buffer has no field {name!r}; it has {', '.join(fields) or 'none yet'}")

    def _check_open(self) -> None:
        if self._closed:
            raise StorageError(f"{self._ring.name} has been closed")

    def _check_writable(self) -> None:
        if self._closed or self.read_only:
            self._check_open()
            if self._view is not None:
                self._view.refuse()
            raise StorageError(f"{self._ring.name} is open read-only; pass read_only=False to write to it")


def _checked_device(device: Device | None) -> torch.device | None:
    if device is None:
        return None
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(f"device {device!r} cannot be used: {str(error).splitlines()[0]}") from None
