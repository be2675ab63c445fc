"""Going on where a source stopped, also for sources that cannot do so themselves."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fastrl_lite.datapipes.graph import walk

_END = object()


def goes_on(source: Any) -> bool:
    """Whether iterating `source` again goes on where it stopped."""
    return any(getattr(pipe, "_goes_on", False) for pipe in walk(source))


def restores_itself(source: Any) -> bool:
    """Whether a loader's state dict puts `source` back where it was, with no items to skip."""
    return goes_on(source) or any(map(has_state_dict, walk(source)))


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
            return iter(source)
        if self.exhausted and fresh:
            self.taken, self.exhausted = 0, False
        return iter(()) if self.exhausted else self._rest(source, skipped)

    def _rest(self, source: Iterable[Any], skipped: Callable[[Any], Any] | None) -> Iterator[Any]:
        # A datapipe allows one iterator, so ours is stale if anyone has started another.
        if self._live is None or self._live[0] is not source or self._live[1] != _iterator_id(source):
            iterator = self._seek(source, skipped)
            item = next(iterator, _END)
            self._live = (source, _iterator_id(source), iterator)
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


def _iterator_id(source: Any) -> Any:
    return getattr(source, "_valid_iterator_id", None)
