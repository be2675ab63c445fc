"""Pipes over steps and batches."""

from fastrl_lite.episodes.windows import WindowBatch
from fastrl_lite.pipes.advantages import GAE, VTrace
from fastrl_lite.pipes.batcher import StepBatcher
from fastrl_lite.pipes.episode_hook import EpisodeHook
from fastrl_lite.pipes.grouper import RowGrouper
from fastrl_lite.pipes.nstep import FirstLastMerger, NSkipper, NStepFlattener, NStepper
from fastrl_lite.pipes.prefetch import Prefetcher
from fastrl_lite.pipes.reader import StoreReader
from fastrl_lite.pipes.replay import Replay
from fastrl_lite.pipes.returns import ReturnsToGo, RewardScaler
from fastrl_lite.pipes.rollouts import Rollouts
from fastrl_lite.pipes.sample_reader import SampleReader
from fastrl_lite.pipes.sink import StorageSink

__all__ = [
    "GAE",
    "EpisodeHook",
    "FirstLastMerger",
    "NSkipper",
    "NStepFlattener",
    "NStepper",
    "Prefetcher",
    "Replay",
    "ReturnsToGo",
    "RewardScaler",
    "Rollouts",
    "RowGrouper",
    "SampleReader",
    "StepBatcher",
    "StorageSink",
    "StoreReader",
    "VTrace",
    "WindowBatch",
]
