"""The data layer of reinforcement learning in PyTorch."""

import sys as _sys
from importlib import metadata as _metadata

if _sys.platform == "win32":  # before anything fails on a module that Windows lacks
    raise ImportError(
        "fastrl_lite is not supported on Windows, since its buffers need POSIX file locks. "
        "Use Linux or macOS; on Windows, run it in WSL 2 or in a Linux container."
    )

from fastrl_lite.agents import (
    ActionClip,
    AgentBase,
    AgentHead,
    ArgMaxer,
    EpsilonSelector,
    NormalExploration,
    Normalizer,
    OrnsteinUhlenbeck,
    SimpleModelRunner,
    StepFieldSelector,
    SyncedPolicy,
)
from fastrl_lite.block import GymTransformBlock
from fastrl_lite.buffers import (
    Mixture,
    PrioritizedSampler,
    PytorchTensorStorage,
    ReplayBuffer,
    RingView,
    Sampler,
    SequenceSampler,
    UniformSampler,
)
from fastrl_lite.data import Ragged, SimpleStep, StepBatch
from fastrl_lite.datapipes import find_dp, find_dps, insert_dp, remove_dp, replace_dp, traverse
from fastrl_lite.datapipes.iter import Cycler, Header, InMemoryCacheHolder, MapToIterConverter
from fastrl_lite.datasets import DatasetReader
from fastrl_lite.distributed import RayCollector
from fastrl_lite.envs import GymStepper, GymTypeTransform, TypeTransformer, VectorStepper, env_seed
from fastrl_lite.errors import NothingToSample, StorageError, StoreClosed
from fastrl_lite.evaluation import evaluate
from fastrl_lite.opening import open_store
from fastrl_lite.pipes import (
    GAE,
    EpisodeHook,
    FirstLastMerger,
    NSkipper,
    NStepFlattener,
    NStepper,
    Prefetcher,
    Replay,
    ReturnsToGo,
    RewardScaler,
    Rollouts,
    RowGrouper,
    SampleReader,
    StepBatcher,
    StorageSink,
    StoreReader,
    VTrace,
    WindowBatch,
)
from fastrl_lite.runtime import ItemKind, Stage, data_loader
from fastrl_lite.samplers import ChunkSampler, EpochSampler, GoalSampler, HindsightSampler, NStepSampler
from fastrl_lite.stores import (
    AsyncPriorityQueue,
    AsyncQueue,
    FileStorage,
    LinearDecayPriority,
    LinearDecayUseCountControlPriority,
    ParquetStorage,
    PriorityFunction,
    QueueBuffer,
    QueueStorage,
    SQLExperienceStorage,
    SQLStorage,
    SQLTaskStorage,
    Storage,
    is_database_url,
    is_json_file,
)

try:
    __version__ = _metadata.version("fastrl_lite")
except _metadata.PackageNotFoundError:  # run from a checkout that is not installed
    __version__ = "unknown"

__all__ = [
    "GAE",
    "ActionClip",
    "AgentBase",
    "AgentHead",
    "ArgMaxer",
    "AsyncPriorityQueue",
    "AsyncQueue",
    "ChunkSampler",
    "Cycler",
    "DatasetReader",
    "EpisodeHook",
    "EpochSampler",
    "EpsilonSelector",
    "FileStorage",
    "FirstLastMerger",
    "GoalSampler",
    "GymStepper",
    "GymTransformBlock",
    "GymTypeTransform",
    "Header",
    "HindsightSampler",
    "InMemoryCacheHolder",
    "ItemKind",
    "LinearDecayPriority",
    "LinearDecayUseCountControlPriority",
    "MapToIterConverter",
    "Mixture",
    "NSkipper",
    "NStepFlattener",
    "NStepSampler",
    "NStepper",
    "NormalExploration",
    "Normalizer",
    "NothingToSample",
    "OrnsteinUhlenbeck",
    "ParquetStorage",
    "Prefetcher",
    "PrioritizedSampler",
    "PriorityFunction",
    "PytorchTensorStorage",
    "QueueBuffer",
    "QueueStorage",
    "Ragged",
    "RayCollector",
    "Replay",
    "ReplayBuffer",
    "ReturnsToGo",
    "RewardScaler",
    "RingView",
    "Rollouts",
    "RowGrouper",
    "SQLExperienceStorage",
    "SQLStorage",
    "SQLTaskStorage",
    "SampleReader",
    "Sampler",
    "SequenceSampler",
    "SimpleModelRunner",
    "SimpleStep",
    "Stage",
    "StepBatch",
    "StepBatcher",
    "StepFieldSelector",
    "Storage",
    "StorageError",
    "StorageSink",
    "StoreClosed",
    "StoreReader",
    "SyncedPolicy",
    "TypeTransformer",
    "UniformSampler",
    "VTrace",
    "VectorStepper",
    "WindowBatch",
    "data_loader",
    "env_seed",
    "evaluate",
    "find_dp",
    "find_dps",
    "insert_dp",
    "is_database_url",
    "is_json_file",
    "open_store",
    "remove_dp",
    "replace_dp",
    "traverse",
]
