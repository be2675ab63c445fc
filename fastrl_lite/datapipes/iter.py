"""Pipes that are iterated."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import IterDataPipe, MapDataPipe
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

from fastrl_lite._arguments import check_optional_int
from fastrl_lite.datapipes.pipe import Local, Pipe, method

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

_END = object()


@method("to_iter_datapipe", on=MapDataPipe)
class MapToIterConverter(Pipe):
    """The items of an indexed pipe, in order or at `indices`."""

    def __init__(self, datapipe: Any, indices: Iterable[Any] | None = None) -> None:
        super().__init__()
        if not hasattr(datapipe, "__getitem__") or isinstance(datapipe, IterDataPipe):
            raise TypeError(f"datapipe must be a MapDataPipe, not a {type(datapipe).__name__}")
        self.datapipe = datapipe
        self.indices = None if indices is None else list(indices)

    def _items(self, fresh: bool) -> Iterator[Any]:
        for index in range(len(self.datapipe)) if self.indices is None else self.indices:
            yield self.datapipe[index]

    def __len__(self) -> int:
        return len(self.datapipe if self.indices is None else self.indices)


@method("in_memory_cache")
class InMemoryCacheHolder(Pipe):
    """Reads its source once, and yields the same objects at every pass. A pickled copy reads it again."""

    def __init__(self, source_datapipe: Iterable[Any]) -> None:
        super().__init__()
        self.source_datapipe = source_datapipe
        self._cache = Local(items=[], whole=False)

    def _items(self, fresh: bool) -> Iterator[Any]:
        cache = self._cache
        yield from cache.items
        if not cache.whole:
            for item in itertools.islice(self.source_datapipe, len(cache.items), None):
                cache.items.append(item)
                yield item
            cache.whole = True

    def __len__(self) -> int:
        return len(self.source_datapipe)  # type: ignore[arg-type]


@method("cycle")
class Cycler(Pipe):
    """Repeats its source `count` times, or for ever."""

    def __init__(self, source_datapipe: Iterable[Any], count: int | None = None) -> None:
        super().__init__()
        self.source_datapipe = source_datapipe
        self.count = check_optional_int("count", count, 0)

    def _items(self, fresh: bool) -> Iterator[Any]:
        self._period = None
        while self.count is None or self._pass.used < self.count:
            length = 0
            for item in self.source_datapipe:
                length += 1
                yield item
            if not length and fresh:
                return  # an empty source would spin for ever
            fresh = True
            self._pass.total += 1
            self._period = length if self.count is None else None

    def __len__(self) -> int:
        if self.count is None:
            raise TypeError("an endless Cycler has no length")
        return self.count * len(self.source_datapipe)  # type: ignore[arg-type]


@method("header")
class Header(Pipe):
    """The first `limit` items of each pass. It pulls none beyond them."""

    def __init__(self, source_datapipe: Iterable[Any], limit: int | None = 10) -> None:
        super().__init__()
        self.source_datapipe = source_datapipe
        self.limit = check_optional_int("limit", limit, 0)

    def _items(self, fresh: bool) -> Iterator[Any]:
        source = iter(self.source_datapipe)
        while self.limit is None or self._pass.used < self.limit:
            if (item := next(source, _END)) is _END:
                return
            self._pass.total += 1
            yield item

    def __len__(self) -> int:
        length = len(self.source_datapipe)  # type: ignore[arg-type]
        return length if self.limit is None else min(length, self.limit)
