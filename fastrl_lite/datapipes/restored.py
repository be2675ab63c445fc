"""The four pipes that torchdata dropped. Like torch's own, each starts from the beginning at every `iter`."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Iterator

from torch.utils.data import IterDataPipe, MapDataPipe

from fastrl_lite._arguments import check_optional_int
from fastrl_lite._holders import Local
from fastrl_lite.datapipes.pipe import Pipe, method


@method("to_iter_datapipe", on=MapDataPipe)
class MapToIterConverter(Pipe):
    """The items of an indexed pipe, in order or at `indices`."""

    def __init__(self, datapipe: MapDataPipe, indices: Iterable[Hashable] | None = None) -> None:
        if not hasattr(datapipe, "__getitem__") or isinstance(datapipe, IterDataPipe):
            raise TypeError(f"datapipe must be a MapDataPipe, not a {type(datapipe).__name__}")
        self.datapipe = datapipe
        self.indices = None if indices is None else list(indices)

    def iterate(self) -> Iterator[object]:
        indices = range(len(self)) if self.indices is None else self.indices
        for index in indices:
            yield self.datapipe[index]

    def __len__(self) -> int:
        return len(self.datapipe if self.indices is None else self.indices)


@dataclasses.dataclass
class _Cache:
    items: list[object] = dataclasses.field(default_factory=list)
    is_complete: bool = False


@method("in_memory_cache")
class InMemoryCacheHolder(Pipe):
    """Reads its source once, and yields the same objects at every pass. A pickled copy reads it again."""

    def __init__(self, source_datapipe: Iterable[object]) -> None:
        self.source_datapipe = source_datapipe
        self._cache = Local(_Cache)

    def iterate(self) -> Iterator[object]:
        cache = self._cache.value
        return iter(cache.items) if cache.is_complete else self._fill(cache)

    def cached_items(self) -> list[object] | None:
        """All of its items, once it has read them."""
        cache = self._cache.value
        return cache.items if cache.is_complete else None

    def _fill(self, cache: _Cache) -> Iterator[object]:
        yield from cache.items
        for item in itertools.islice(self.source_datapipe, len(cache.items), None):
            cache.items.append(item)
            yield item
        cache.is_complete = True

    def __len__(self) -> int:
        return len(self.source_datapipe)  # type: ignore[arg-type]


@method("cycle")
class Cycler(Pipe):
    """Repeats its source `count` times, or for ever."""

    def __init__(self, source_datapipe: Iterable[object], count: int | None = None) -> None:
        self.source_datapipe = source_datapipe
        self.count = check_optional_int("count", count, 0)

    def iterate(self) -> Iterator[object]:
        for _ in itertools.count() if self.count is None else range(self.count):
            is_empty = True
            for item in self.source_datapipe:
                is_empty = False
                yield item
            if is_empty:
                return  # or it would spin for ever

    def __len__(self) -> int:
        if self.count is None:
            raise TypeError("an endless Cycler has no length")
        return self.count * len(self.source_datapipe)  # type: ignore[arg-type]


@method("header")
class Header(Pipe):
    """The first `limit` items of each pass. It pulls none beyond them."""

    def __init__(self, source_datapipe: Iterable[object], limit: int | None = 10) -> None:
        self.source_datapipe = source_datapipe
        self.limit = check_optional_int("limit", limit, 0)

    def iterate(self) -> Iterator[object]:
        yield from itertools.islice(self.source_datapipe, self.limit)

    def __len__(self) -> int:
        length = len(self.source_datapipe)  # type: ignore[arg-type]
        return length if self.limit is None else min(length, self.limit)
