"""Rows: single steps, batches, their schema and their bytes."""

from fastrl_lite.data import pytrees as pytrees
from fastrl_lite.data.batch import StepBatch
from fastrl_lite.data.ragged import Ragged
from fastrl_lite.data.step import SimpleStep

__all__ = ["Ragged", "SimpleStep", "StepBatch"]
