"""Normalizing observations inside a policy, so that rows stay raw."""

import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import torch
import torch.distributed as dist
from numpy.typing import ArrayLike

from fastrl_lite._arguments import check_float, check_int
from fastrl_lite.data.moments import Moments

_LEAST_VARIANCE = 1e-8
_WITHOUT_FLOAT64 = ("mps",)  # on these devices, the statistics stay on the CPU


class Normalizer(torch.nn.Module):
    """Normalize inputs by their running mean and standard deviation, as a layer of a policy.

    Only `update` changes the statistics. They are float64 buffers, so they are published and saved with the policy, and
    they keep that precision under `half()` and the like. The output has the module's type, float32 by default.

    Args:
        shape: The last axes of an input, such as an observation's shape.
        clip: The largest size of an output, or None for no limit.
        sync: Under `torch.distributed`, whether `update` merges the batches of all ranks, as `SyncBatchNorm` does.
    """

    mean: torch.Tensor
    variance: torch.Tensor
    count: torch.Tensor
    sync = True
    _output_dtype = torch.float32
    _output_device: torch.device | None = None  # set if the statistics cannot be on the module's device

    def __init__(self, shape: int | Sequence[int], clip: float | None = 10, *, sync: bool = True) -> None:
        super().__init__()
        if not isinstance(shape, Sequence | numbers.Integral):
            raise TypeError(f"shape must be that of one array, not {shape!r}: give each part of a Dict a Normalizer")
        self.shape = tuple(check_int("shape", size) for size in (shape if isinstance(shape, Sequence) else [shape]))
        self.clip = None if clip is None else check_float("clip", clip, _LEAST_VARIANCE)
        self.sync = bool(sync)
        # In float32, a small batch would stop moving the statistics of a long run.
        self.register_buffer("mean", torch.zeros(self.shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(self.shape, dtype=torch.float64))
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x: torch.Tensor | ArrayLike) -> torch.Tensor:
        """Return `(x - mean) / std`, clipped. The last axes of `x` must be `shape`. The statistics do not change."""
        normal = (self._checked(x) - self.mean) * (self.variance + _LEAST_VARIANCE).rsqrt()
        normal = (normal if self.clip is None else normal.clamp(-self.clip, self.clip)).to(self._output_dtype)
        return normal if self._output_device is None else normal.to(self._output_device)

    @torch.no_grad()
    def update(self, x: torch.Tensor | ArrayLike) -> None:
        """Add the batch `x`, with any leading axes, to the statistics. With `sync`, every rank must call it."""
        batch = self._checked(x).reshape(-1, *self.shape)
        parts = [Moments.of(batch)] if len(batch) else []
        if self.sync and dist.is_available() and dist.is_initialized():
            parts = _gather(parts, self.mean.device)
        if not all(part.mean.isfinite().all() and part.variance.isfinite().all() for part in parts):
            raise ValueError("this batch has a NaN or an infinity, which would spoil the statistics for good")
        moments = functools.reduce(Moments.join, parts, Moments(int(self.count), self.mean, self.variance))
        self.count.fill_(moments.rows)
        self.mean.copy_(moments.mean)
        self.variance.copy_(moments.variance)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `half` and the like. A cast changes only the output's type, and the statistics keep theirs."""
        output = fn(torch.empty(0, dtype=self._output_dtype, device=self._output_device or self.mean.device))
        self._output_dtype = output.dtype
        self._output_device = output.device if output.device.type in _WITHOUT_FLOAT64 else None
        for name, before in list(self.named_buffers()):
            after = before.cpu() if self._output_device is not None else fn(before)
            setattr(self, name, after if after.dtype == before.dtype else before.to(after.device))
        return self

    def extra_repr(self) -> str:
        return f"shape={self.shape}, clip={self.clip}"

    def _checked(self, x: torch.Tensor | ArrayLike) -> torch.Tensor:
        if isinstance(x, Mapping):
            raise TypeError("a Normalizer takes one array, not a dict: give each part of a Dict its own")
        if isinstance(x, torch.Tensor):
            x = x.to(self.mean.device)  # before the cast, which its own device may not support
        tensor = torch.as_tensor(x, dtype=self.mean.dtype, device=self.mean.device)
        if tensor.shape[tensor.ndim - len(self.shape) :] != self.shape:
            raise ValueError(f"this Normalizer is for inputs that end in {self.shape}, not for {tuple(tensor.shape)}")
        return tensor


def _gather(parts: list[Moments], device: torch.device) -> list[Moments]:
    """The moments of every rank, in the order of the ranks."""
    by_rank: list[list[Moments]] = [[] for _ in range(dist.get_world_size())]
    dist.all_gather_object(by_rank, [Moments(rows, mean.cpu(), variance.cpu()) for rows, mean, variance in parts])
    return [Moments(rows, mean.to(device), variance.to(device)) for own in by_rank for rows, mean, variance in own]
