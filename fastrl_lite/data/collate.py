"""Teaches torch's default collate about steps and batches."""

from typing import Any

from torch.utils.data._utils.collate import default_collate_fn_map

from fastrl_lite.data.batch import StepBatch
from fastrl_lite.data.step import SimpleStep


def _collate_steps(steps: list[SimpleStep], **_: Any) -> SimpleStep:
    return SimpleStep._wrap(None, None, dict(StepBatch.stack(steps)), collated=True)


def _collate_batches(batches: list[StepBatch], **_: Any) -> StepBatch:
    return StepBatch.cat(batches)


default_collate_fn_map.update({SimpleStep: _collate_steps, StepBatch: _collate_batches})
