"""The interface between a buffer and whatever chooses its rows, and uniform replay."""

from collections.abc import Mapping

import numpy as np

from fastrl_lite._core.sampling import uniform_keys
from fastrl_lite.samplers.ring_view import RingView

KeysAndColumns = tuple[np.ndarray, Mapping[str, np.ndarray]]


class Sampler:
    """Chooses the rows that `ReplayBuffer.sample` returns. Subclass it and write `draw`.

    The other methods are for samplers that keep state. A sampler is not notified of writes, since other processes make
    them too: it finds new and evicted rows by comparing the `RingView` of each call with the last.
    """

    changed = False  # set it when the state is worth saving at the next flush

    def start(self, capacity: int) -> None:
        """Reset all state, for a buffer of `capacity` rows. It is called before the first draw."""

    def draw(self, rows: RingView, batch_size: int, rng: np.random.Generator) -> np.ndarray | KeysAndColumns:
        """Choose the keys of one batch, or raise `NothingToSample` if no row will do.

        Args:
            rows: The rows to choose from. There is at least one.
            batch_size: The length of the keys' first axis.
            rng: The buffer's random generator, which its seed and its checkpoints cover.

        Returns:
            Keys of shape `[batch]` or `[batch, length]`, where -1 pads with zeros. Or a pair of the keys and a mapping
                of extra columns for the batch.
        """
        raise NotImplementedError

    def update_priorities(self, rows: RingView, keys: np.ndarray, priorities: np.ndarray) -> None:
        """Receive the priorities of `ReplayBuffer.update_priorities`. By default they are refused.

        Args:
            rows: The rows that the buffer holds now.
            keys: A vector of int64. Some may have been evicted.
            priorities: A float64 for each key.
        """
        raise TypeError(f"{type(self).__name__} has no priorities; build the buffer with sampler=PrioritizedSampler()")

    def settings(self) -> Mapping[str, object]:
        """The arguments that would build this sampler again, as JSON values."""
        return {}

    def state_dict(self) -> dict[str, np.ndarray]:
        """The sampler's state as named arrays, which the buffer's `flush`, `save` and `state_dict` keep."""
        return {}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        """Restore `state`, a result of `state_dict`. It is called after `start`."""

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.settings().items())
        return f"{type(self).__name__}({arguments})"


class UniformSampler(Sampler):
    """Samples rows uniformly, with replacement. It is a buffer's default."""

    def draw(self, rows: RingView, batch_size: int, rng: np.random.Generator) -> np.ndarray:
        return uniform_keys(rng, batch_size, rows.first, rows.end)


class Restrictable(Sampler):
    """A base sampler that can be limited to some rows, so that `SequenceSampler` needs no rejection sampling."""

    def admit_none(self) -> None:
        """Until the next `start`, draw only rows that are admitted from now on."""
        raise NotImplementedError

    def admit(self, rows: RingView, keys: np.ndarray) -> None:
        """Let these rows be drawn, until they are evicted. Only after `admit_none`."""
        raise NotImplementedError

    def renumbered_state(self, keys: np.ndarray, first: int) -> dict[str, np.ndarray]:
        """The `state_dict` for a ring whose rows, from key `first` on, are those of `keys` here. -1 is a new row."""
        raise NotImplementedError
