"""Many windows of rows."""

import itertools
from collections.abc import Iterator

import numpy as np

from fastrl_lite.data.batch import StepBatch
from fastrl_lite.data.kernels import kernel
from fastrl_lite.data.raw_memory import copy_span
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.step import SimpleStep


class WindowBatch:
    """The windows that a batch released. Iterating gives each as a tuple of steps."""

    def __init__(self, parts: list[Rows], following: np.ndarray, firsts: np.ndarray, lengths: np.ndarray) -> None:
        # Windows overlap, so they are links and not copies: `following[i]` comes after row i. The rows are those
        # held from earlier batches and then the new ones, in two parts, since joining them would copy them all.
        self.parts = parts
        self.following = following
        self.firsts = firsts
        self.lengths = lengths

    def __len__(self) -> int:
        return len(self.firsts)

    def __iter__(self) -> Iterator[tuple[SimpleStep, ...]]:
        steps = iter(self.flatten())
        return (tuple(itertools.islice(steps, length)) for length in self.lengths.tolist())

    def __repr__(self) -> str:
        return f"WindowBatch of {len(self):,} windows"

    def flatten(self) -> StepBatch:
        """The steps of each window in turn."""
        return StepBatch.from_rows(pick_rows(self.parts, self.members()))

    def members(self) -> np.ndarray:
        """The rows of each window in turn."""
        members = np.empty(self.lengths.sum(), np.int32)
        _list_members(self.following, self.firsts, self.lengths, members)
        return members

    def env_ids(self) -> np.ndarray:
        return np.concatenate([part.numbers("env_id", np.int64) for part in self.parts])[self.firsts]

    def select(self, mask: np.ndarray) -> "WindowBatch":
        return WindowBatch(self.parts, self.following, self.firsts[mask], self.lengths[mask])


def pick_rows(parts: list[Rows], picks: np.ndarray) -> Rows:
    """Some rows of two parts, which are numbered as if they were joined."""
    held, new = parts
    records = np.empty((len(picks), held.schema.row_bytes), np.uint8)
    _pick(held.records, new.records, picks, records)
    return Rows(held.schema, records, pick_cells(parts, picks))


def pick_cells(parts: list[Rows], picks: np.ndarray) -> np.ndarray | None:
    cells = [part.cells for part in parts if part.cells is not None]
    return np.concatenate(cells)[picks] if cells else None


@kernel
def _list_members(following: np.ndarray, firsts: np.ndarray, lengths: np.ndarray, members: np.ndarray) -> None:
    """Fill in the rows of each window in turn."""
    count = 0
    for window in range(len(firsts)):
        row = firsts[window]
        for _ in range(lengths[window]):
            members[count] = row
            count += 1
            row = following[row]


@kernel
def _pick(held: np.ndarray, new: np.ndarray, picks: np.ndarray, out: np.ndarray) -> None:
    width = out.shape[1]
    for position in range(len(picks)):
        row = picks[position]
        if row < len(held):
            copy_span(out, position * width, held, row * width, width)
        else:
            copy_span(out, position * width, new, (row - len(held)) * width, width)
