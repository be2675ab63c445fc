"""From what users pass to a buffer, to keys. Positions count from the oldest row; keys count from the first ever."""

import numbers
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from fastrl_lite.buffers.span import Span
from fastrl_lite.data.values import to_array

RowIndex = int | np.integer | slice | Sequence[int] | np.ndarray | torch.Tensor
SOURCE_SHIFT = 56  # a mixture's key has its buffer's position from this bit up; no buffer's own keys come near it


def is_one_position(index: object) -> bool:
    if isinstance(index, np.ndarray | np.generic | torch.Tensor):
        return index.ndim == 0
    return isinstance(index, numbers.Integral)


def keys_at(index: RowIndex, span: Span) -> np.ndarray:
    length = span.end - span.first
    if isinstance(index, slice):
        return span.first + np.arange(*index.indices(length))
    if isinstance(index, torch.Tensor):
        index = index.cpu()
    positions = np.atleast_1d(np.asarray(index))
    if positions.dtype == bool and positions.shape == (length,):
        return span.first + np.flatnonzero(positions)
    if positions.ndim > 1 or (positions.size and positions.dtype.kind not in "iu"):
        raise IndexError(f"index by a position, a slice, a list of positions, a mask of {length} or a field's name")
    is_outside = (positions < -length) | (positions >= length)
    if is_outside.any():
        raise IndexError(f"row {positions[is_outside][0]} is outside a buffer of {length}")
    return span.first + positions.astype(np.int64) % max(1, length)


def as_keys(keys: ArrayLike) -> np.ndarray:
    if type(keys) is torch.Tensor and keys.dtype is torch.int64 and keys.is_cpu:  # as sampled, and so the usual case
        return keys.numpy()
    return to_array(keys, ("keys",), "int64")[0]


def as_priorities(priorities: ArrayLike) -> np.ndarray:
    if isinstance(priorities, torch.Tensor):
        priorities = priorities.detach().cpu().double().numpy()
    return np.asarray(priorities, np.float64)
