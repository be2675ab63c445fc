"""N-step rows that are merged as they are drawn."""

import numpy as np

from fastrl_lite._arguments import check_float, check_int
from fastrl_lite.data import StepBatch
from fastrl_lite.data.kernels import kernel
from fastrl_lite.episodes.folding import fold_windows, layout_of
from fastrl_lite.episodes.foreign import missing_fields_error
from fastrl_lite.episodes.window_batch import WindowBatch
from fastrl_lite.samplers.anchored import RowBuilder
from fastrl_lite.samplers.base import Sampler
from fastrl_lite.samplers.episode_index import FOLLOWS, EpisodeIndex
from fastrl_lite.samplers.ring_view import PADDING, RingView


class NStepSampler(RowBuilder):
    """From single steps, the rows that `.nstep(n).firstlast(gamma)` would have stored.

    They are shorter where later steps are not there yet. `n` and `gamma` may be set at any time.
    """

    def __init__(self, n: int, gamma: float = 0.99, *, base: Sampler | None = None) -> None:
        super().__init__(base)
        self.n, self.gamma = n, gamma

    @property
    def n(self) -> int:
        return self._n

    @n.setter
    def n(self, value: int) -> None:
        self._n, self.changed = check_int("n", value), True

    @property
    def gamma(self) -> float:
        return self._gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._gamma, self.changed = check_float("gamma", value, 0, 1), True

    def settings(self) -> dict[str, object]:
        return {"n": self.n, "gamma": self.gamma} | super().settings()

    def _check_fields(self, rows: RingView) -> None:
        schema = rows.ring.stored_schema
        if not layout_of(schema).can_merge:
            raise missing_fields_error(schema)

    def _build_around(
        self, rows: RingView, index: EpisodeIndex, anchors: np.ndarray, rng: np.random.Generator
    ) -> StepBatch:
        ring = rows.ring
        keys = index.walk(rows, anchors, 0, self._n, 1 << FOLLOWS)
        following, (firsts, lengths) = np.empty(keys.size, np.int32), np.empty((2, len(keys)), np.int32)
        _list_windows(keys, following, firsts, lengths)
        # Records are merged as they are stored, so that only the frames of the result are read.
        steps = ring.stored_rows(keys.reshape(-1))
        windows = WindowBatch([steps[:0], steps], following, firsts, lengths)
        return ring.unpack(fold_windows(windows, self._gamma), anchors)


@kernel
def _list_windows(keys: np.ndarray, following: np.ndarray, firsts: np.ndarray, lengths: np.ndarray) -> None:
    """Describe the runs of `keys`, laid end to end, as a `WindowBatch` has them."""
    n = keys.shape[1]
    for window in range(len(keys)):
        firsts[window], lengths[window] = window * n, 0
        for step in range(n):
            following[window * n + step] = window * n + step + 1
            lengths[window] += keys[window, step] != PADDING
