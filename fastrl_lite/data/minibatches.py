"""Which rows go into each minibatch, and the padding of runs."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from fastrl_lite.data.columns import Column, concatenate, select, shape_of
from fastrl_lite.data.links import NO_ROW
from fastrl_lite.data.ragged import Ragged, unchecked_ragged
from fastrl_lite.data.rows import Rows


def shuffled_groups(count: int, size: int, epochs: int, seed: int | None) -> Iterator[np.ndarray]:
    """For each epoch, the numbers below `count` in even groups of at most `size`."""
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    for _ in range(epochs if count else 0):
        order = torch.randperm(count, generator=generator, device="cpu").numpy()
        yield from np.array_split(order, math.ceil(count / size))


def padded_rows(rows: Rows, runs: np.ndarray) -> Rows:
    padded = rows[runs]
    padded.records[runs == NO_ROW] = 0
    if padded.cells is not None:
        padded.cells[runs == NO_ROW] = b""
    return padded


def padded_column(column: Column, runs: np.ndarray) -> Column:
    if not isinstance(column, torch.Tensor):
        return select(concatenate([column, _blank_row(column)]), np.where(runs == NO_ROW, len(column), runs))
    positions = torch.from_numpy(runs).to(column.device)
    is_real = (positions != NO_ROW).reshape(*runs.shape, *[1] * (column.ndim - 1))
    return torch.where(is_real, column[positions], column.new_zeros(()))


def _blank_row(column: Column) -> Column:
    shape = (1, *shape_of(column)[1:])
    if isinstance(column, Ragged):
        return unchecked_ragged(column.values[:0], column.lengths.new_zeros(shape))
    return list(np.full(shape, "", object).tolist())
