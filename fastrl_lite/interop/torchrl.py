"""Batches as TensorDicts, and back."""

from typing import TYPE_CHECKING

import torch

from fastrl_lite._optional import require
from fastrl_lite.data import StepBatch
from fastrl_lite.data.cells import TEXT
from fastrl_lite.data.tree import FieldPath, Tree, flatten, label

if TYPE_CHECKING:
    from tensordict import TensorDictBase


def to_tensordict(batch: StepBatch) -> "TensorDictBase":
    """The same tensors. A tuple's parts get the keys `_0`, `_1`, ...; sampled sequences get two batch dimensions."""
    tensordict = require("tensordict", "tensordict")
    for leaf in batch.list_leaves():
        if leaf.varies:
            advice = "leave it out with batch.drop" if leaf.dtype == TEXT else "make it dense with batch.pad"
            raise TypeError(f"a TensorDict takes tensors of a fixed shape, and {leaf.name!r} is {leaf}: {advice}")
    leaves: dict[FieldPath, torch.Tensor] = dict(flatten(dict(batch)))
    devices = {tensor.device for tensor in leaves.values()}
    common_device = devices.pop() if len(devices) == 1 else None
    td = tensordict.TensorDict({}, batch_size=_batch_size(leaves, len(batch)), device=common_device)
    for path, tensor in leaves.items():
        td.set(tuple(map(_td_key, path)), tensor)
    return td


def from_tensordict(td: "TensorDictBase") -> StepBatch:
    """The same tensors, with a row for each entry of the first batch dimension."""
    tensordict = require("tensordict", "tensordict")
    if not isinstance(td, tensordict.TensorDictBase):
        raise TypeError(f"td must be a TensorDict, not a {type(td).__name__}")
    if not td.batch_dims:
        raise ValueError("td has no batch dimension: set its batch_size, or use td.unsqueeze(0) for a single row")
    return StepBatch(_to_tree(td, ()))


def _td_key(key: str | int) -> str:
    return f"_{key}" if isinstance(key, int) else key


def _batch_size(leaves: dict[FieldPath, torch.Tensor], rows: int) -> tuple[int, ...]:
    """The shape of `sample_key`, if every leaf starts with it."""
    keys = leaves.get(("sample_key",))
    if keys is not None and all(tensor.shape[: keys.ndim] == keys.shape for tensor in leaves.values()):
        return tuple(keys.shape)
    return (rows,)


def _to_tree(entry: "TensorDictBase | torch.Tensor", path: FieldPath) -> Tree:
    """An entry as plain dicts and tuples of tensors."""
    tensordict = require("tensordict", "tensordict")
    if isinstance(entry, torch.Tensor) and not entry.is_nested:
        return entry
    is_collection = tensordict.is_tensor_collection(entry) and not tensordict.utils.is_non_tensor(entry)
    if isinstance(entry, torch.Tensor) or not is_collection:
        raise TypeError(f"entry {label(path)!r} is not a tensor of fixed shape; leave it out with td.exclude")

    parts = {}
    for key in entry.keys():  # noqa: SIM118 (iterating a TensorDict gives its rows)
        try:
            part = entry.get(key)
        except RuntimeError as error:  # a lazy stack of unlike shapes
            raise ValueError(f"entry {label((*path, key))!r} cannot be read as one tensor: {error}") from error
        parts[key] = _to_tree(part, (*path, key))

    tuple_keys = [_td_key(position) for position in range(len(parts))]
    if path and parts and set(parts) == set(tuple_keys):
        return tuple(parts[key] for key in tuple_keys)
    return parts
