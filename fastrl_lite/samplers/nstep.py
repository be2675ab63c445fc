"""N-step rows that are merged as they are drawn."""

import numpy as np
import torch

from fastrl_lite._arguments import check_float, check_int
from fastrl_lite._core.linking import Kind
from fastrl_lite.data import StepBatch
from fastrl_lite.data.merged import NEXT_STEP_N
from fastrl_lite.episodes.foreign import FOLDED
from fastrl_lite.episodes.index import EpisodeIndex
from fastrl_lite.episodes.windows import check_can_fold, fold_positions
from fastrl_lite.samplers.anchored import RowBuilder
from fastrl_lite.samplers.base import Sampler
from fastrl_lite.samplers.fields import Fields, keep_only, select_paths
from fastrl_lite.samplers.ring_view import PADDING, RingView

_FOR_MERGING = (*FOLDED, "step_n", NEXT_STEP_N)


class NStepSampler(RowBuilder):
    """Merges n-step rows as it draws them: those that `.nstep(n).firstlast(gamma)` would have stored.

    A row is shorter at an episode's end, at a gap, and where later steps are not there yet; its `discount` says so.
    Rows that overlap, or that were merged with another gamma, are refused.

    Args:
        n: The most rows to merge into one. It may be set at any time.
        gamma: The discount of later rewards. It may be set at any time.
        base: The sampler that chooses each first row. The default is uniform.
    """

    def __init__(self, n: int, gamma: float = 0.99, *, base: Sampler | None = None) -> None:
        super().__init__(base)
        self.n, self.gamma = n, gamma

    @property
    def n(self) -> int:
        """The most rows that are merged into one. It may be set at any time."""
        return self._n

    @n.setter
    def n(self, value: int) -> None:
        self._n, self.changed = check_int("n", value), True

    @property
    def gamma(self) -> float:
        """The discount of later rewards. It may be set at any time."""
        return self._gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._gamma, self.changed = check_float("gamma", value, 0, 1), True

    def settings(self) -> dict[str, object]:
        return {"n": self.n, "gamma": self.gamma} | super().settings()

    def _check_rows(self, rows: RingView, index: EpisodeIndex) -> None:
        index.check_spans_are_known(rows, "NStepSampler")
        if self._n > 1 and index.links.newest_overlap >= rows.first:
            raise ValueError(
                f"NStepSampler would count rewards twice, since row {index.links.newest_overlap} overlaps the next of "
                "its episode, whose step_n is below its next_step_n. Store the steps without nstep and firstlast"
            )
        assert rows.ring.schema is not None
        check_can_fold(rows.ring.schema, self._gamma)

    def _build_around(
        self, rows: RingView, index: EpisodeIndex, anchors: np.ndarray, rng: np.random.Generator, fields: Fields
    ) -> StepBatch:
        ring = rows.ring
        keys = index.links.walk(anchors, 0, self._n, 1 << Kind.FOLLOWS)
        positions = np.arange(keys.size).reshape(keys.shape)
        positions[keys == PADDING] = PADDING
        # Records are merged as they are stored, so that only the frames of the result are read.
        keys_read = keys.reshape(-1)
        steps = ring.stored_rows(keys_read) if fields is None else ring.read_fields(keys_read, fields + _FOR_MERGING)
        merged = fold_positions(steps, positions, self._gamma)
        batch = ring.unpack(merged, anchors)
        if fields is not None:
            batch = keep_only(batch, select_paths(ring.schema, fields))
        lacks_span = self._n > 1 and NEXT_STEP_N not in merged.schema.fields  # merged rows record their span
        if lacks_span and (fields is None or NEXT_STEP_N in fields):
            next_step_n = merged.numbers("step_n", np.int64) + (keys != PADDING).sum(axis=1)
            batch.unpacked_fields[NEXT_STEP_N] = torch.from_numpy(next_step_n)
        return batch
