"""The data layer of reinforcement learning in PyTorch."""

from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.errors import NothingToSample, StorageError, StoreClosed

__all__ = ["NothingToSample", "SimpleStep", "StepBatch", "StorageError", "StoreClosed"]
