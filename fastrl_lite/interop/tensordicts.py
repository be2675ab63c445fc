"""Batches as TensorDicts, and back."""

from typing import Any

import torch

from fastrl_lite._optional import require
from fastrl_lite.data import StepBatch
from fastrl_lite.data.tree import FieldPath, flatten, label


def to_tensordict(batch: StepBatch) -> Any:
    """The same tensors. A tuple's parts get the keys `_0`, `_1`, ...; sampled sequences get two batch dimensions."""
    tensordict = require("tensordict", "tensordict")
    leaves = dict(flatten(dict(batch)))
    size = tuple(leaves["sample_key",].shape) if ("sample_key",) in leaves else (len(batch),)
    if any(tensor.shape[: len(size)] != size for tensor in leaves.values()):
        size = (len(batch),)
    devices = {tensor.device for tensor in leaves.values()}
    result = tensordict.TensorDict({}, batch_size=size, device=devices.pop() if len(devices) == 1 else None)
    for path, tensor in leaves.items():
        result.set(tuple(f"_{key}" if isinstance(key, int) else key for key in path), tensor)
    return result


def from_tensordict(td: Any) -> StepBatch:
    """The same tensors, with a row for each entry of the first batch dimension."""
    tensordict = require("tensordict", "tensordict")
    if not isinstance(td, tensordict.TensorDictBase):
        raise TypeError(f"td must be a TensorDict, not a {type(td).__name__}")
    if not td.batch_dims:
        raise ValueError("td has no batch dimension: set its batch_size, or use td.unsqueeze(0) for a single row")

    def plain(value: Any, path: FieldPath) -> Any:
        if isinstance(value, torch.Tensor) and not value.is_nested:
            return value
        if not tensordict.is_tensor_collection(value) or tensordict.utils.is_non_tensor(value):
            raise TypeError(f"entry {label(path)!r} is not a tensor of fixed shape; leave it out with td.exclude")
        parts = {key: plain(_entry(value, key, path), (*path, key)) for key in value.keys()}  # noqa: SIM118
        positions = [f"_{at}" for at in range(len(parts))]
        return tuple(map(parts.get, positions)) if path and parts and set(parts) == set(positions) else parts

    return StepBatch(plain(td, ()))


def _entry(td: Any, key: str, path: FieldPath) -> Any:
    try:
        return td.get(key)
    except RuntimeError as error:  # a lazy stack of unlike shapes
        raise ValueError(f"entry {label((*path, key))!r} cannot be read as one tensor: {error}") from error
