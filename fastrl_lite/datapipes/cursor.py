"""Going on where a source stopped, also for sources that cannot do so themselves."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fastrl_lite.datapipes import graph
from fastrl_lite.datapipes.iter import Filter, IterableWrapper, Mapper
from fastrl_lite.datapipes.pipe import Pipe

_END = object()


def parts_here(source: Any) -> Iterator[Any]:
    """The pipes and loaders that feed `source`, less those whose state a loader keeps elsewhere."""
    return graph.through_loaders(
        source, lambda loader: not has_state_dict(loader) and not getattr(loader, "num_workers", 1)
    )


def goes_on(source: Any) -> bool:
    """Whether iterating `source` again goes on where it stopped."""
    parts = graph.through_loaders(
        source, lambda loader: not getattr(loader, "num_workers", 0) or loader.persistent_workers
    )
    return any(getattr(part, "_goes_on", False) for part in parts)


def restores_itself(source: Any) -> bool:
    """Whether a loader's state dict puts `source` back where it was, with no items to skip."""
    return goes_on(source) or any(map(has_state_dict, parts_here(source)))


def has_state_dict(pipe: Any) -> bool:
    return hasattr(pipe, "state_dict") and hasattr(pipe, "load_state_dict")


class Cursor:
    """A place in a source. It keeps the live iterator, and without one it skips what it has had."""

    def __init__(self) -> None:
        self.taken = 0
        self.exhausted = False
        self._live: tuple[Any, Any, Iterator[Any]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_live": None}

    def open(self, source: Iterable[Any], fresh: bool, skipped: Callable[[Any], Any] | None = None) -> Iterator[Any]:
        """The rest of `source`; all of it again for a fresh pass after its end. `skipped` sees items passed over."""
        if goes_on(source):
            if not _may_hold_items(source):
                return iter(source)
            self.exhausted = False
            for pipe in graph.walk(source):
                if isinstance(pipe, IterableWrapper) and goes_on(pipe):
                    pipe.deepcopy = False  # a copy would start from the same place at each pass
                elif isinstance(pipe, Pipe) and fresh:
                    pipe._pass.start = pipe._pass.total  # a live iterator will not begin a pass by itself
        if self.exhausted and fresh:
            self.taken, self.exhausted = 0, False
        return iter(()) if self.exhausted else self._rest(source, skipped)

    def _rest(self, source: Iterable[Any], skipped: Callable[[Any], Any] | None) -> Iterator[Any]:
        if self._live is None or self._live[0] is not source or self._live[1] != _circumstances(source):
            iterator = self._seek(source, skipped)
            item = next(iterator, _END)
            self._live = (source, _circumstances(source), iterator)
        else:
            iterator = self._live[2]
            item = self._next(iterator)
        while item is not _END:
            self.taken += 1
            yield item
            item = self._next(iterator)
        self.exhausted, self._live = True, None

    def _next(self, iterator: Iterator[Any]) -> Any:
        try:
            return next(iterator, _END)
        except BaseException:
            self._live = None  # a generator that raised would only seem to have ended
            raise

    def _seek(self, source: Iterable[Any], skipped: Callable[[Any], Any] | None) -> Iterator[Any]:
        iterator = iter(source)
        left = 0 if isinstance(source, Iterator) or restores_itself(source) else self.taken
        while left and (item := next(iterator, _END)) is not _END:
            if skipped:
                skipped(item)
            left -= 1
            left %= getattr(source, "_period", None) or left + 1
        return iterator


def _circumstances(source: Any) -> tuple[Any, ...]:
    """An iterator is stale once anyone has started another, or has edited a pipeline, or in a forked worker."""
    return getattr(source, "_valid_iterator_id", None), graph.edits, os.getpid()


def _may_hold_items(source: Any) -> bool:
    """Whether a pipe of torch's or the user's, such as `unbatch`, may have items in its generator after a `break`."""

    def is_ours(pipe: Any) -> bool:
        return getattr(pipe, "_goes_on", False)

    return not all(is_ours(pipe) or isinstance(pipe, Pipe | Mapper | Filter) for pipe in graph.walk(source, is_ours))
