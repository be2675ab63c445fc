"""The mean and the variance of rows that come a batch at a time."""

from typing import NamedTuple

import torch


class Moments(NamedTuple):
    rows: int
    mean: torch.Tensor
    variance: torch.Tensor

    @staticmethod
    def of(batch: torch.Tensor) -> "Moments":
        """In float64, over the first axis, which must not be empty."""
        variance, mean = torch.var_mean(batch.double(), dim=0, correction=0)
        return Moments(len(batch), mean, variance)

    def join(self, other: "Moments") -> "Moments":
        """No squares are summed, so a large mean costs a small variance no precision."""
        rows = self.rows + other.rows
        share, shift = other.rows / rows, other.mean - self.mean
        variance = (1 - share) * self.variance + share * other.variance + share * (1 - share) * shift**2
        return Moments(rows, self.mean + share * shift, variance)
