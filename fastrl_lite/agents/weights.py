"""Copying a module, and serializing its state dict for the copies."""

import copy
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.overrides import TorchFunctionMode

Weights = Mapping[str, Any]  # tensors, and whatever `get_extra_state` returns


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


def encode_weights(weights: Weights, version: int) -> list[bytes | memoryview]:
    """The pieces of a message: a header's length, the header, and each plain tensor's bytes, uncopied if on the CPU.

    The header is a pickle, since it passes only between the processes of one run.
    """
    tensors = {name: value for name, value in weights.items() if _is_plain(value)}
    others = io.BytesIO()
    if len(tensors) < len(weights):
        torch.save({name: weights[name] for name in weights.keys() - tensors}, others, pickle_module=cloudpickle)
    layout = [(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()]
    header = pickle.dumps((version, layout, others.getvalue()))
    flat = (tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1) for tensor in tensors.values())
    data = (part.contiguous().as_strided(part.shape, (1,)).view(torch.uint8).numpy().data for part in flat)
    return [len(header).to_bytes(8, "little"), header, *data]


def decode_weights(encoded: bytes) -> tuple[Weights, int]:
    """The inverse of `encode_weights`, on the CPU."""
    offset = 8 + int.from_bytes(encoded[:8], "little")
    version, layout, others = pickle.loads(encoded[8:offset])
    weights = {}
    for name, dtype, shape in layout:
        tensor = weights[name] = torch.empty(shape, dtype=dtype)
        tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(encoded, np.uint8, tensor.nbytes, offset)
        offset += tensor.nbytes
    if others:
        weights |= torch.load(io.BytesIO(others), map_location="cpu", weights_only=False)
    return weights, version


def _is_plain(value: object) -> bool:
    if type(value) is not torch.Tensor:
        return False
    return value.layout is torch.strided and not (value.is_quantized or value.is_nested) and value.numel() > 0
