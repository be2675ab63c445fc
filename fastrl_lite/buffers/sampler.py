"""The interface between a buffer and whatever chooses its rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastrl_lite.buffers.ring import Ring, Span
from fastrl_lite.data.kernels import kernel


class RingView:
    """What a sampler may know: the ring holds the rows whose keys run from `first` up to `end`.

    Keys are never reused, and `key % capacity` is free to index a sampler's own arrays. `edits` counts assignments.
    """

    __slots__ = ("_ring", "capacity", "edits", "end", "first")

    def __init__(self, ring: Ring, span: Span) -> None:
        self._ring, self.capacity = ring, ring.capacity
        self.first, self.end, self.edits = span.first, span.end, span.edits

    def __len__(self) -> int:
        return self.end - self.first

    def columns(self, keys: np.ndarray, *names: str) -> list[np.ndarray]:
        """The named fields of these rows."""
        keys = self._checked(keys)
        for name in names:
            if self._ring.schema is None or (name,) not in self._ring.schema.positions:
                raise ValueError(f"this sampler needs the field {name!r}, which the rows lack")
        arrays = self._ring.columns(keys, names)._arrays()
        return [np.ascontiguousarray(arrays[name,][0]) for name in names]

    def chunks(self, first: int, end: int) -> Iterator[np.ndarray]:
        """The keys of a range, few enough at a time to bound memory."""
        return self._ring.chunks(first, end)

    def _checked(self, keys: Any, padding: bool = False) -> np.ndarray:
        keys = np.asarray(keys)
        if keys.dtype.kind not in "iu" or keys.ndim not in (1, 2):
            raise TypeError(f"a sampler's keys must be integers with one or two axes, not {keys.dtype}{keys.shape}")
        if not (((keys >= self.first) & (keys < self.end)) | ((keys == -1) & padding)).all():
            raise ValueError(f"a sampler asked for keys outside the ring, which has {self.first} to {self.end - 1}")
        return np.ascontiguousarray(keys, np.int64)


class Sampler:
    """Chooses keys. Subclass it and write `draw`; the rest is for samplers that keep state.

    A sampler is never told of writes, since other processes make them too. It finds them in the view at each call.
    """

    changed = False  # set it when the state is worth saving at the next flush
    _trusted = False  # whether its keys need no checking
    _in_use = False

    def start(self, capacity: int) -> None:
        """Begin afresh, for a ring of this capacity."""

    def draw(self, rows: RingView, batch_size: int, rng: np.random.Generator) -> Any:
        """Keys of shape `[batch]` or `[batch, length]`, where -1 gives zeros; or `(keys, extra columns)`.

        `rows` is never empty. Raise `NothingToSample` if none of them will do.
        """
        raise NotImplementedError

    def update_priorities(self, rows: RingView, keys: np.ndarray, priorities: np.ndarray) -> None:
        """Take int64 keys, some perhaps evicted, and a float64 priority for each."""
        raise TypeError(f"{type(self).__name__} has no priorities; build the buffer with sampler=PrioritizedSampler()")

    def settings(self) -> dict[str, Any]:
        """The arguments that would build this sampler again, as JSON values."""
        return {}

    def state_dict(self) -> dict[str, np.ndarray]:
        """What `flush`, `save` and the buffer's `state_dict` keep."""
        return {}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        """Called after `start`."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.settings().items())})"


class UniformSampler(Sampler):
    """Every row is as likely as any other, with replacement."""

    _trusted = True

    def draw(self, rows: RingView, batch_size: int, rng: np.random.Generator) -> np.ndarray:
        keys = np.empty(batch_size, np.int64)
        _scale(rng.random(batch_size), rows.first, rows.end, keys)
        return keys


@kernel
def _scale(uniforms: np.ndarray, first: int, end: int, keys: np.ndarray) -> None:
    # Several times quicker than `rng.integers`, and uneven by under (end - first) / 2**53.
    for at in range(len(keys)):
        keys[at] = first + int(uniforms[at] * (end - first))


def news(seen: tuple[int, int], rows: RingView) -> tuple[range, range]:
    """The keys that have gone and those that have come, since the ring held `seen`."""
    first, end = seen
    if end > rows.end or first > rows.first:  # the state is from a later time than the rows
        return range(first, end), range(rows.first, rows.end)
    return range(first, min(end, rows.first)), range(max(end, rows.first), rows.end)
