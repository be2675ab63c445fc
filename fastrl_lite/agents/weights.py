"""Copying a module, and sending its state dict to the copies."""

import copy
import io
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from fastrl_lite.data import StepBatch, codec
from fastrl_lite.data.values import TORCH_DTYPES

Weights = Mapping[str, Any]  # tensors, and whatever `get_extra_state` returns

_PREFIX = "weights."


class _DetachWhenCopied(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: dict[str, object] | None = None
    ) -> object:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copy_module(module: torch.nn.Module) -> torch.nn.Module:
    """A deep copy. torch alone refuses to copy a tensor that is in a graph, such as a last output that was kept."""
    with _DetachWhenCopied():
        return copy.deepcopy(module)


def encode_weights(weights: Weights, version: int) -> bytes:
    """One packed row. What is no plain tensor is pickled, since it passes only between the processes of one run."""
    row: dict[str, object] = {"version": [version]}
    others = {}
    for name, value in weights.items():
        if isinstance(value, torch.Tensor) and value.layout is torch.strided and value.dtype in TORCH_DTYPES.values():
            row[_PREFIX + name] = value.detach()[None]
        else:
            others[name] = value
    if others:
        file = io.BytesIO()
        torch.save(others, file, pickle_module=cloudpickle)
        row["others"] = np.frombuffer(file.getbuffer(), np.uint8)[None]
    return codec.encode(StepBatch(row).to_rows())


def decode_weights(encoded: bytes) -> tuple[Weights, int]:
    """The inverse of `encode_weights`, on the CPU."""
    row = StepBatch.from_rows(codec.decode(encoded, "the published weights"))
    weights = {name.removeprefix(_PREFIX): row[name][0] for name in row.fields if name.startswith(_PREFIX)}
    if "others" in row:
        weights |= torch.load(io.BytesIO(row["others"].numpy().tobytes()), map_location="cpu", weights_only=False)
    return weights, int(row.version)
