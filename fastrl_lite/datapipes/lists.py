"""Sources that give the same items at each pass. Iterated directly, each starts from its beginning, as a list does."""

import copy
import dataclasses
import itertools
import warnings
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, MapDataPipe

from fastrl_lite._holders import Local
from fastrl_lite.runtime.foreign import IteratorSource, is_ours
from fastrl_lite.runtime.graph import pipe_name, walk_rows
from fastrl_lite.runtime.pipe import END, Description, Length, Node, rewind, walk_nodes
from fastrl_lite.runtime.sharding import Shard


class IterableWrapper(IteratorSource):
    """Any iterable as a pipe.

    Args:
        iterable: A list, a generator, a loader or the like.
        deepcopy: Whether each pass gives copies of the items, so that later pipes cannot change the originals. Pipes
            and loaders are never copied, and neither are the envs of a stepper.
    """

    gives_envs = False  # set by a stepper

    def __init__(self, iterable: Iterable[Any], deepcopy: bool = True) -> None:
        super().__init__(iterable)
        self.deepcopy = deepcopy

    def iterate(self) -> Iterator[object]:
        if self.deepcopy and not (self.gives_envs or self.list_inputs() or isinstance(self.iterable, Iterator)):
            try:
                return iter(copy.deepcopy(self.iterable))
            except TypeError:
                warnings.warn("these items cannot be copied, so the originals are given", stacklevel=2)
        return iter(self.iterable)


class MapToIterConverter(IteratorSource):
    """The items of an indexed pipe.

    Args:
        datapipe: A `MapDataPipe` or a list.
        indices: Which items to give. By default, all in order.
    """

    def __init__(self, datapipe: MapDataPipe, indices: Iterable[Hashable] | None = None) -> None:
        if not hasattr(datapipe, "__getitem__") or isinstance(datapipe, IterableDataset):
            raise TypeError(f"datapipe must be a MapDataPipe, not a {type(datapipe).__name__}")
        super().__init__(datapipe)
        self.indices = None if indices is None else list(indices)

    @property
    def datapipe(self) -> Any:
        return self.iterable

    def iterate(self) -> Iterator[object]:
        return (self.iterable[index] for index in (range(len(self.iterable)) if self.indices is None else self.indices))

    def measure_pass(self, shard: Shard) -> Length:
        return super().measure_pass(shard) if self.indices is None else Length(len(self.indices))


MapDataPipe.register_function("to_iter_datapipe", MapToIterConverter)


@dataclasses.dataclass(slots=True)
class _Cache:
    items: list[object] = dataclasses.field(default_factory=list)
    is_complete: bool = False
    rest: Iterator[object] | None = None


class InMemoryCacheHolder(IteratorSource):
    """Reads its source once, and gives the same objects at every pass. A pickled copy or a resume reads it again.

    Args:
        source_datapipe: A pipe, a loader or any other iterable.
    """

    def __init__(self, source_datapipe: Iterable[Any]) -> None:
        super().__init__(source_datapipe)
        self._cache = Local(_Cache)

    @property
    def source_datapipe(self) -> Iterable[Any]:
        return self.iterable

    def find_parts(self) -> tuple[list[object], list[Node]]:
        return [], []  # its source runs once, outside any pass

    def iterate(self) -> Iterator[object]:
        cache = self._cache.value
        return iter(cache.items) if cache.is_complete else self._fill(cache)

    def _fill(self, cache: _Cache) -> Iterator[object]:
        yield from cache.items
        source = self.iterable
        while not cache.is_complete:
            rest, cache.rest = cache.rest, None  # a generator that raised would only seem to have ended
            if rest is None and is_ours(source):
                rewind(source)
                rest = itertools.islice(source, 0 if source.goes_on() else len(cache.items), None)
            rest = rest or itertools.islice(source, len(cache.items), None)
            item = next(rest, END)
            cache.is_complete = item is END
            if item is not END:
                cache.items.append(item)
                cache.rest = rest
                yield item

    def describe(self) -> list[Description]:
        behind = walk_nodes(IteratorSource(self.iterable))
        return super().describe() + [entry for node in behind for entry in node.describe()]

    def check_checkpoint(self) -> list[str]:
        for part in walk_rows(self.iterable):
            if pipe_name(part) == "Shuffler" or (isinstance(part, Node) and part.starts_rows):
                raise ValueError(
                    f"this pipeline cannot be resumed: an InMemoryCacheHolder after a {pipe_name(part)} would fill "
                    "again with other items. Pass a list of them, or hold them in a Stage"
                )
        return []
