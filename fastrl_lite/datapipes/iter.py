"""Pipes that are iterated."""

from torch.utils.data import IterDataPipe
from torch.utils.data.datapipes import iter as torch_pipes
from torch.utils.data.datapipes.iter import (
    Batcher,
    Collator,
    Concater,
    Demultiplexer,
    FileLister,
    FileOpener,
    Filter,
    Forker,
    Grouper,
    IterableWrapper,
    Mapper,
    Multiplexer,
    Sampler,
    ShardingFilter,
    Shuffler,
    StreamReader,
    UnBatcher,
    Zipper,
)

from fastrl_lite.datapipes.restored import Cycler, Header, InMemoryCacheHolder, MapToIterConverter

__all__ = [
    "Batcher",
    "Collator",
    "Concater",
    "Cycler",
    "Demultiplexer",
    "FileLister",
    "FileOpener",
    "Filter",
    "Forker",
    "Grouper",
    "Header",
    "InMemoryCacheHolder",
    "IterDataPipe",
    "IterableWrapper",
    "MapToIterConverter",
    "Mapper",
    "Multiplexer",
    "Sampler",
    "ShardingFilter",
    "Shuffler",
    "StreamReader",
    "UnBatcher",
    "Zipper",
]

if hasattr(torch_pipes, "RoutedDecoder"):  # torch 2.16 dropped it
    RoutedDecoder = torch_pipes.RoutedDecoder
    __all__ += ["RoutedDecoder"]
