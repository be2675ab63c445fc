"""Replay buffers, in memory, in files or on a Redis server, and mixtures of them."""

from fastrl_lite.buffers.mixture import Mixture
from fastrl_lite.buffers.replay_buffer import ReplayBuffer
from fastrl_lite.buffers.tensor_storage import PytorchTensorStorage
from fastrl_lite.samplers import PrioritizedSampler, RingView, Sampler, SequenceSampler, UniformSampler

__all__ = [
    "Mixture",
    "PrioritizedSampler",
    "PytorchTensorStorage",
    "ReplayBuffer",
    "RingView",
    "Sampler",
    "SequenceSampler",
    "UniformSampler",
]
