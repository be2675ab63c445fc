"""A buffer's rows in Minari's order: episode by episode, each from its first step to its last.

Minari keeps one observation between two steps. So each row must be a single step that follows the one before it, and
whose `state` is that row's `next_state`, or one of the two would be lost. Anything else is refused, with its step.
"""

from collections.abc import Iterator

import numpy as np

from fastrl_lite.buffers import ReplayBuffer
from fastrl_lite.data import StepBatch
from fastrl_lite.data.merged import NEXT_STEP_N, check_single_steps
from fastrl_lite.interop.reading import next_path, numpy_leaves, read_in_pieces

SCALAR_FIELDS = ("episode_id", "step_n", "reward", "terminated", "truncated", "discount")


class EpisodeOrder:
    """Holds only the small fields of the rows. Every array with an entry a row is in Minari's order."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self._buffer = buffer
        fields = [name for name in (*SCALAR_FIELDS, NEXT_STEP_N) if name in buffer.fields]
        self._first_key, batch = buffer.read_columns(fields)
        stored = {path[0]: column for path, column in numpy_leaves(batch).items()}

        # Episodes come in the order of their first rows.
        _, first_rows, episode_of_row = np.unique(stored["episode_id"], return_index=True, return_inverse=True)
        self.positions = np.lexsort((stored["step_n"], first_rows[episode_of_row]))  # of each row in the buffer
        self.is_interleaved = bool((np.diff(self.positions) < 0).any())

        self._ids = stored["episode_id"][self.positions]
        self._step_n = stored["step_n"][self.positions].astype(np.int64)
        self.has_next = np.append(self._ids[1:] == self._ids[:-1], False)  # whether its episode has a later row
        is_end = (stored["terminated"] != 0) | (stored["truncated"] != 0) | (stored["discount"] == 0)
        is_end = is_end[self.positions]
        if NEXT_STEP_N in stored:
            self._refuse(stored[NEXT_STEP_N][self.positions] != self._step_n + 1, "spans several steps")
        else:
            check_single_steps(batch.merged_gamma, stored["discount"], "Minari")
        self._check_steps(stored["discount"][self.positions], is_end)

        lasts = np.flatnonzero(~self.has_next)
        self.lengths = np.diff(lasts, prepend=-1)
        firsts = lasts - self.lengths + 1
        self.missing_end = int((~is_end[lasts]).sum())
        self.missing_start = int((self._step_n[firsts] > 1).sum())

    def batches(self) -> Iterator[StepBatch]:
        """The whole rows in this order, a few at a time. Their observations are checked on the way."""
        rows_read = 0
        row_before: list[StepBatch] = []  # the last row of the batch before, so that the seam is checked too
        for batch in read_in_pieces(self._buffer, self._first_key + self.positions):
            self._check_observations(StepBatch.cat([*row_before, batch]), start=rows_read - len(row_before))
            yield batch
            rows_read += len(batch)
            row_before = [batch[-1:]]

    def _check_steps(self, discount: np.ndarray, is_end: np.ndarray) -> None:
        later_step = np.roll(self._step_n, -1)
        self._refuse((discount != 0) & (discount != 1), "has a discount that is neither 0 nor 1")
        self._refuse(self.has_next & (later_step == self._step_n), "is there twice")
        self._refuse(self.has_next & (later_step != self._step_n + 1), "is not followed by the next")
        self._refuse(self.has_next & is_end, "ends it before its last step")

    def _check_observations(self, batch: StepBatch, start: int) -> None:
        leaves = numpy_leaves(batch)
        has_next = self.has_next[start : start + len(batch) - 1]
        for path, states in leaves.items():
            if path[0] != "state":
                continue
            differs = (_bytes(leaves[next_path(path)])[:-1] != _bytes(states)[1:]).any(axis=1)
            self._refuse(has_next & differs, "has a next_state that is not the next step's state", start)

    def _refuse(self, is_wrong: np.ndarray, reason: str, start: int = 0) -> None:
        """Raise for the first wrong row, if there is one. `is_wrong` covers the rows from `start` on."""
        if is_wrong.any():
            row = start + int(is_wrong.argmax())
            raise ValueError(
                f"Minari needs unmerged steps, but step {self._step_n[row]} of episode {self._ids[row]} {reason}. "
                "Collect without n-step windows or skips (--nsteps 1 --nskips 1)."
            )


def _bytes(array: np.ndarray) -> np.ndarray:
    """Each row's bytes, in which a NaN equals itself."""
    return np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8)
