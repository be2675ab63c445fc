"""Pipes over steps and batches."""

from fastrl_lite.data.window_batch import WindowBatch
from fastrl_lite.pipes.batcher import StepBatcher
from fastrl_lite.pipes.nstep import FirstLastMerger, NSkipper, NStepFlattener, NStepper
from fastrl_lite.pipes.reader import StoreReader
from fastrl_lite.pipes.replay import Replay
from fastrl_lite.pipes.sink import StorageSink

__all__ = [
    "FirstLastMerger",
    "NSkipper",
    "NStepFlattener",
    "NStepper",
    "Replay",
    "StepBatcher",
    "StorageSink",
    "StoreReader",
    "WindowBatch",
]
