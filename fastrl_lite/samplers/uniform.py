"""Uniform replay."""

import numpy as np

from fastrl_lite.data.kernels import kernel
from fastrl_lite.samplers.base import Sampler
from fastrl_lite.samplers.ring_view import RingView


class UniformSampler(Sampler):
    """Every row is as likely as any other, with replacement."""

    def draw(self, rows: RingView, batch_size: int, rng: np.random.Generator) -> np.ndarray:
        keys = np.empty(batch_size, np.int64)
        _scale_to_keys(rng.random(batch_size), rows.first, rows.end, keys)
        return keys


@kernel
def _scale_to_keys(uniforms: np.ndarray, first: int, end: int, keys: np.ndarray) -> None:
    # Several times quicker than `rng.integers`, and uneven by under (end - first) / 2**53.
    for draw in range(len(keys)):
        keys[draw] = first + np.int64(uniforms[draw] * (end - first))
