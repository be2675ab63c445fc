"""Statistics over all rows of a buffer, computed a chunk at a time."""

from collections.abc import Iterable

import numpy as np
import torch

from fastrl_lite.data import StepBatch
from fastrl_lite.data.arrays import number_column
from fastrl_lite.data.columns import leaf_of
from fastrl_lite.data.moments import Moments
from fastrl_lite.data.tree import FieldPath, Tree, flatten, label, unflatten


def mean_and_deviation(batches: Iterable[StepBatch], field: str) -> tuple[Tree, Tree]:
    moments: dict[FieldPath, Moments] = {}
    dtypes: dict[FieldPath, torch.dtype] = {}
    for batch in batches:
        for path, column in flatten({field: batch[field]}):
            if not isinstance(column, torch.Tensor) or column.is_complex():
                raise TypeError(
                    f"stats needs real numbers in a fixed shape, and {label(path)!r} is {leaf_of(column, path)}"
                )
            more = Moments.of(column)
            moments[path] = moments[path].join(more) if path in moments else more
            dtypes[path] = torch.float64 if column.dtype is torch.float64 else torch.float32
    if not moments:
        raise ValueError(f"field {field!r} has no mean, since the buffer is empty")
    means = unflatten((path, found.mean.to(dtypes[path])) for path, found in moments.items())
    deviations = unflatten((path, found.variance.sqrt().to(dtypes[path])) for path, found in moments.items())
    return means[field], deviations[field]


def list_episode_ids(batches: Iterable[StepBatch]) -> np.ndarray:
    """The distinct ids in the order of their first rows. Ids are random, so sorting them would defeat a seed."""
    parts = [_first_of_each(number_column(batch.to_arrays(), "episode_id", np.int64)) for batch in batches]
    return _first_of_each(np.concatenate([np.empty(0, np.int64), *parts]))


def _first_of_each(ids: np.ndarray) -> np.ndarray:
    return ids[np.sort(np.unique(ids, return_index=True)[1])]
