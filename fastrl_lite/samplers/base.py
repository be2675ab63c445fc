"""The interface between a buffer and whatever chooses its rows, and uniform replay."""

from collections.abc import Mapping

import numpy as np

from fastrl_lite._core.sampling import uniform_keys
from fastrl_lite.samplers.ring_view import RingView

KeysAndColumns = tuple[np.ndarray, Mapping[str, np.ndarray]]


class Sampler:
    """Chooses keys. Subclass it and write `draw`; the rest is for samplers that keep state.

    A sampler is never told of writes, since other processes make them too. It finds them in the view at each call.
    """

    changed = False  # set it when the state is worth saving at the next flush

    def start(self, capacity: int) -> None:
        """Begin afresh, for a ring of this capacity."""

    def draw(self, rows: RingView, batch_size: int, rng: np.random.Generator) -> np.ndarray | KeysAndColumns:
        """Keys of shape `[batch]` or `[batch, length]`, where -1 gives zeros; or `(keys, extra columns)`.

        `rows` is never empty. Raise `NothingToSample` if none of them will do.
        """
        raise NotImplementedError

    def update_priorities(self, rows: RingView, keys: np.ndarray, priorities: np.ndarray) -> None:
        """Take int64 keys, some perhaps evicted, and a float64 priority for each."""
        raise TypeError(f"{type(self).__name__} has no priorities; build the buffer with sampler=PrioritizedSampler()")

    def settings(self) -> Mapping[str, object]:
        """The arguments that would build this sampler again, as JSON values."""
        return {}

    def state_dict(self) -> dict[str, np.ndarray]:
        """What `flush`, `save` and the buffer's `state_dict` keep."""
        return {}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        """Called after `start`."""

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.settings().items())
        return f"{type(self).__name__}({arguments})"


class UniformSampler(Sampler):
    """Every row is as likely as any other, with replacement."""

    def draw(self, rows: RingView, batch_size: int, rng: np.random.Generator) -> np.ndarray:
        return uniform_keys(rng, batch_size, rows.first, rows.end)


class Restrictable(Sampler):
    """A base that can keep to some of the rows, so that its other anchors need not be drawn and thrown away."""

    def admit_none(self) -> None:
        """Until the next `start`, draw only rows that are admitted from now on."""
        raise NotImplementedError

    def admit(self, rows: RingView, keys: np.ndarray) -> None:
        """Let these rows be drawn, until they are evicted. Only after `admit_none`."""
        raise NotImplementedError

    def renumbered_state(self, keys: np.ndarray, first: int) -> dict[str, np.ndarray]:
        """The `state_dict` for a ring whose rows, from key `first` on, are those of `keys` here. -1 is a new row."""
        raise NotImplementedError
