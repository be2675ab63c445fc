"""Pipes that are indexed. They are torch's own, and so is any other name, such as `Zipper`, if this torch has it."""

from typing import Any

from torch.utils.data import MapDataPipe
from torch.utils.data.datapipes import map as torch_pipes
from torch.utils.data.datapipes.map import Mapper, SequenceWrapper

__all__ = ["MapDataPipe", "Mapper", "SequenceWrapper"]


def __getattr__(name: str) -> Any:
    if name not in torch_pipes.__all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(torch_pipes, name)
