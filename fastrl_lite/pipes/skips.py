"""Which steps a skip keeps, and so which gaps are made on purpose."""

from typing import NamedTuple

import numpy as np

from fastrl_lite.data.kernels import shared_with_kernels

ANY_STRIDE = 0
_ROUNDING = 1e-5  # a merged discount is stored as float32


class Skips(NamedTuple):
    """What the skips before a window do to its rows. The default is none."""

    stride: int = 1
    accumulates: bool = False
    gamma: float = 1.0


@shared_with_kernels
def is_kept(step_n: int | np.ndarray, ends: bool | np.ndarray, n: int) -> bool | np.ndarray:
    """Whether skipping by `n` keeps this step."""
    return (step_n == 1) | (step_n % n == 0) | ends


@shared_with_kernels
def only_skipped(
    step_before: int, discount_before: float, step_n: int, stride: int, accumulates: bool, gamma: float
) -> bool:
    """Whether the steps between two rows are only those that `Skips` dropped, or merged into the first row."""
    if stride == ANY_STRIDE:
        return True
    if not accumulates:
        next_kept = (step_before // stride + 1) * stride
        return step_n <= next_kept
    last_merged = (step_before + stride - 1) // stride * stride
    if step_before == 1 or step_n != last_merged + 1:
        return False
    # A row that a gap cut short has merged fewer steps, and so is discounted less.
    return discount_before <= gamma ** (last_merged - step_before) * (1 + _ROUNDING)
