"""Rings of rows to sample from."""

from fastrl_lite.buffers.prioritized import PrioritizedSampler
from fastrl_lite.buffers.replay_buffer import ReplayBuffer
from fastrl_lite.buffers.sampler import RingView, Sampler, UniformSampler
from fastrl_lite.buffers.sequence import SequenceSampler
from fastrl_lite.buffers.tensor_storage import PytorchTensorStorage

__all__ = [
    "PrioritizedSampler",
    "PytorchTensorStorage",
    "ReplayBuffer",
    "RingView",
    "Sampler",
    "SequenceSampler",
    "UniformSampler",
]
