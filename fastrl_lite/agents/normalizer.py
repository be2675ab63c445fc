"""Normalizing observations inside a policy, so that rows stay raw."""

import numbers
from collections.abc import Mapping, Sequence

import torch
from numpy.typing import ArrayLike

from fastrl_lite._arguments import check_float, check_int
from fastrl_lite.data.moments import Moments

_LEAST_VARIANCE = 1e-8


class Normalizer(torch.nn.Module):
    """Gives `(x - mean) / deviation` as float32, within ±`clip`, for inputs whose last axes are `shape`.

    Only `update` changes the statistics. They are buffers, so they are published and saved with the policy.
    """

    mean: torch.Tensor
    variance: torch.Tensor
    count: torch.Tensor

    def __init__(self, shape: int | Sequence[int], clip: float | None = 10) -> None:
        super().__init__()
        if not isinstance(shape, Sequence | numbers.Integral):
            raise TypeError(f"shape must be that of one array, not {shape!r}: give each part of a Dict a Normalizer")
        self.shape = tuple(check_int("shape", size) for size in (shape if isinstance(shape, Sequence) else [shape]))
        self.clip = None if clip is None else check_float("clip", clip, _LEAST_VARIANCE)
        # In float32, a small batch would stop moving the statistics of a long run.
        self.register_buffer("mean", torch.zeros(self.shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(self.shape, dtype=torch.float64))
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x: torch.Tensor | ArrayLike) -> torch.Tensor:
        normal = (self._checked(x) - self.mean) * (self.variance + _LEAST_VARIANCE).rsqrt()
        return (normal if self.clip is None else normal.clamp(-self.clip, self.clip)).float()

    @torch.no_grad()
    def update(self, x: torch.Tensor | ArrayLike) -> None:
        """Take in a batch, which may have any number of leading axes."""
        batch = self._checked(x).reshape(-1, *self.shape).double()
        if not batch.isfinite().all():
            raise ValueError("this batch has a NaN or an infinity, which would spoil the statistics for good")
        if not len(batch):
            return
        moments = Moments(int(self.count), self.mean, self.variance).join(Moments.of(batch))
        self.count.fill_(moments.rows)
        self.mean.copy_(moments.mean)
        self.variance.copy_(moments.variance)

    def extra_repr(self) -> str:
        return f"shape={self.shape}, clip={self.clip}"

    def _checked(self, x: torch.Tensor | ArrayLike) -> torch.Tensor:
        if isinstance(x, Mapping):
            raise TypeError("a Normalizer takes one array, not a dict: give each part of a Dict its own")
        tensor = torch.as_tensor(x, dtype=self.mean.dtype, device=self.mean.device)
        if tensor.shape[tensor.ndim - len(self.shape) :] != self.shape:
            raise ValueError(f"this Normalizer is for inputs that end in {self.shape}, not for {tuple(tensor.shape)}")
        return tensor
