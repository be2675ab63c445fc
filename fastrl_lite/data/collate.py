"""Teaches torch's default collate about steps and batches."""

from torch.utils.data._utils.collate import default_collate_fn_map

from fastrl_lite.data.batch import StepBatch
from fastrl_lite.data.step import SimpleStep


def _collate_steps(steps: list[SimpleStep], **_: object) -> SimpleStep:
    batch = StepBatch.stack(steps)
    return SimpleStep.from_tensors(dict(batch), is_collated=True, gamma=batch.merged_gamma)


def _collate_batches(batches: list[StepBatch], **_: object) -> StepBatch:
    return StepBatch.cat(batches)


default_collate_fn_map.update({SimpleStep: _collate_steps, StepBatch: _collate_batches})
