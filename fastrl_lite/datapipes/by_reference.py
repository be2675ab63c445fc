"""Iterating a pipeline without the deep copy that `IterableWrapper` makes at each pass."""

from collections.abc import Iterable, Iterator

from torch.utils.data.datapipes.iter import IterableWrapper

from fastrl_lite.datapipes.graph import walk
from fastrl_lite.datapipes.pipe import Pipe
from fastrl_lite.datapipes.restored import Cycler, InMemoryCacheHolder
from fastrl_lite.datapipes.workarounds import TORCH_HOOK, Redirect


def by_reference(source: Iterable[object]) -> Iterable[object]:
    """A source that yields the same objects at every pass, where `source` would yield new copies of them."""
    if not _copying_wrappers(source):
        return source
    if type(source) is Cycler:  # kept last, where a resume need not repeat its cycles
        return Cycler(by_reference(source.source_datapipe), source.count)
    return ByReference(source)


class ByReference(Pipe):
    def __init__(self, source_datapipe: Iterable[object]) -> None:
        self.source_datapipe = source_datapipe

    def iterate(self) -> Iterator[object]:
        wrappers = _copying_wrappers(self.source_datapipe)
        redirects = [Redirect(wrapper, wrapper.iterable.__iter__, TORCH_HOOK) for wrapper in wrappers]
        items = iter(self.source_datapipe)
        while True:
            try:
                for redirect in redirects:
                    redirect.start()
                item = next(items)
            except StopIteration:
                return
            finally:
                for redirect in redirects:
                    redirect.stop()
            yield item


def _copying_wrappers(source: object) -> list[IterableWrapper]:
    """Behind a cache, one copy is made and then kept."""
    parts = walk(source, stop_at=lambda part: isinstance(part, InMemoryCacheHolder))
    return [part for part in parts if isinstance(part, IterableWrapper) and part.deepcopy]
