"""Which rows a buffer gives. A sampler sees keys and a few columns, and knows nothing of where the rows are kept."""

from fastrl_lite.samplers.base import Sampler, UniformSampler
from fastrl_lite.samplers.chunk import ChunkSampler
from fastrl_lite.samplers.epoch import EpochSampler
from fastrl_lite.samplers.goal import GoalSampler
from fastrl_lite.samplers.hindsight import HindsightSampler
from fastrl_lite.samplers.nstep import NStepSampler
from fastrl_lite.samplers.prioritized import PrioritizedSampler
from fastrl_lite.samplers.ring_view import RingView
from fastrl_lite.samplers.sequence import SequenceSampler

__all__ = [
    "ChunkSampler",
    "EpochSampler",
    "GoalSampler",
    "HindsightSampler",
    "NStepSampler",
    "PrioritizedSampler",
    "RingView",
    "Sampler",
    "SequenceSampler",
    "UniformSampler",
]
