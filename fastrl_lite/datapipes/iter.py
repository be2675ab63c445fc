"""Pipes that are iterated. Any other name, such as `FileLister`, is torch's own pipe if this torch has one."""

from typing import Any

from torch.utils.data.datapipes import iter as torch_pipes

from fastrl_lite.datapipes.combining import Branch, Concater, Cycler, Demultiplexer, Forker, Multiplexer, Zipper
from fastrl_lite.datapipes.lists import InMemoryCacheHolder, IterableWrapper, MapToIterConverter
from fastrl_lite.datapipes.transforms import (
    Batcher,
    Collator,
    Filter,
    Header,
    Mapper,
    ShardingFilter,
    Shuffler,
    UnBatcher,
)
from fastrl_lite.runtime.methods import IterDataPipe

__all__ = [
    "Batcher",
    "Branch",
    "Collator",
    "Concater",
    "Cycler",
    "Demultiplexer",
    "Filter",
    "Forker",
    "Header",
    "InMemoryCacheHolder",
    "IterDataPipe",
    "IterableWrapper",
    "MapToIterConverter",
    "Mapper",
    "Multiplexer",
    "ShardingFilter",
    "Shuffler",
    "UnBatcher",
    "Zipper",
]


def __getattr__(name: str) -> Any:
    if name not in torch_pipes.__all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(torch_pipes, name)
