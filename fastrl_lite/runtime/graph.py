"""Finding and changing the pipes of a pipeline. Unlike torch's helpers, these read attributes and pickle nothing."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe

DataPipe = IterDataPipe | MapDataPipe
Graph = dict[int, tuple[DataPipe, "Graph"]]  # as torch has it: id(pipe) -> (pipe, the graph of its sources)
PipeType = TypeVar("PipeType")
_PIPES = (IterDataPipe, MapDataPipe)


class RunsPipeline:
    """Something of ours that yields the items of a pipeline which may run elsewhere: a loader, or a collector."""

    def inner_pipeline(self) -> object:
        """The pipeline that it runs."""
        raise NotImplementedError

    def count_copies(self) -> int:
        """How many copies of the pipeline run side by side."""
        raise NotImplementedError

    def has_split_episodes(self) -> bool:
        """Whether copies are running that deal out stored rows one by one, so that none has whole episodes."""
        raise NotImplementedError


def traverse(datapipe: DataPipe) -> Graph:
    """The graph of `datapipe` and every pipe that feeds it, agent pipes included."""
    if not isinstance(datapipe, _PIPES):
        raise TypeError(f"datapipe must be an IterDataPipe or a MapDataPipe, not a {type(datapipe).__name__}")
    return _graph(datapipe, frozenset())


def find_dps(graph: Graph | DataPipe, dp_type: type[PipeType], include_subclasses: bool = True) -> list[PipeType]:
    """List every pipe of a class in a pipeline, from its end back to its source.

    Args:
        graph: The last pipe of a pipeline, or the result of `traverse`.
        dp_type: The class to look for.
        include_subclasses: Whether its subclasses match too.
    """
    found = [pipe for pipe in walk(_end(graph)) if isinstance(pipe, dp_type)]
    return found if include_subclasses else [pipe for pipe in found if type(pipe) is dp_type]


def find_dp(graph: Graph | DataPipe, dp_type: type[PipeType], include_subclasses: bool = True) -> PipeType:
    """Return the only pipe of a class in a pipeline.

    It raises `LookupError` if there is none, and `ValueError` if there are several, which `find_dps` would list.

    Args:
        graph: The last pipe of a pipeline, or the result of `traverse`.
        dp_type: The class to look for.
        include_subclasses: Whether its subclasses match too.
    """
    found = find_dps(graph, dp_type, include_subclasses)
    if not found:
        raise LookupError(f"the pipeline has no {dp_type.__name__}")
    if len(found) > 1:
        raise ValueError(f"the pipeline has {len(found)} pipes of type {dp_type.__name__}: find_dps lists them all")
    return found[0]


def replace_dp(graph: Graph | DataPipe, old_datapipe: DataPipe, new_datapipe: DataPipe) -> Graph:
    """Replace one pipe of a pipeline, in place, and return the new graph.

    Args:
        graph: The last pipe of a pipeline, or the result of `traverse`.
        old_datapipe: The pipe to take out.
        new_datapipe: The pipe that its readers will read instead.
    """
    end = _end(graph)
    traverse(new_datapipe)
    if not any(pipe is old_datapipe for pipe in walk(end)):
        raise ValueError(f"this {type(old_datapipe).__name__} is not in the pipeline")

    def swap(part: object) -> object:
        return new_datapipe if part is old_datapipe else part

    # The new pipe's own sources keep their links, since it may be built on the old one.
    kept = {id(pipe) for pipe in [*walk(new_datapipe), *walk(old_datapipe)]}
    for pipe in [pipe for pipe in walk(end) if id(pipe) not in kept]:
        for name, value in list(vars(pipe).items()):
            if not any(part is old_datapipe for part in _pipes_in(value)):
                continue
            if type(value) is dict:
                setattr(pipe, name, {key: swap(part) for key, part in value.items()})
            elif type(value) in (list, tuple):
                setattr(pipe, name, type(value)(map(swap, value)))
            else:
                setattr(pipe, name, new_datapipe)
    return traverse(new_datapipe if end is old_datapipe else end)


def remove_dp(graph: Graph | DataPipe, datapipe: DataPipe) -> Graph:
    """Take one pipe out of a pipeline, in place, and return the new graph.

    Args:
        graph: The last pipe of a pipeline, or the result of `traverse`.
        datapipe: The pipe to take out. It must have one source, which its readers will read instead.
    """
    feeding = sources(datapipe)
    if len(feeding) != 1:
        raise ValueError(f"only a pipe with one source can be removed; {type(datapipe).__name__} has {len(feeding)}")
    return replace_dp(graph, datapipe, feeding[0])


def insert_dp(graph: Graph | DataPipe, on_datapipe: DataPipe, insert_datapipe: DataPipe) -> Graph:
    """Insert a pipe into a pipeline, in place, and return the new graph.

    Args:
        graph: The last pipe of a pipeline, or the result of `traverse`.
        on_datapipe: The pipe after which it goes.
        insert_datapipe: The new pipe, which must be built on `on_datapipe`.
    """
    if not any(pipe is on_datapipe for pipe in walk(insert_datapipe)):
        raise ValueError("insert_datapipe must be built on on_datapipe")
    return replace_dp(graph, on_datapipe, insert_datapipe)


def sources(pipe: object) -> list[DataPipe]:
    """The pipes that `pipe` holds directly."""
    if not isinstance(pipe, _PIPES):
        return []
    found = {id(part): part for value in vars(pipe).values() for part in _pipes_in(value)}
    return list(found.values())


def loaders(pipe: object) -> list[DataLoader]:
    """The loaders that `pipe` holds directly."""
    if not isinstance(pipe, _PIPES):
        return []
    return [value for value in vars(pipe).values() if isinstance(value, DataLoader)]


def walk(pipe: object, stop_at: Callable[[object], bool] = lambda pipe: False) -> Iterator[object]:
    """`pipe` and all that feed it, once each, not looking past those for which `stop_at` holds."""
    return depth_first(pipe, lambda part: [] if stop_at(part) else sources(part))


def row_feeders(part: object) -> list[object]:
    """The pipes and loaders that `part` takes rows from, in any process. What feeds a stepper gives it envs."""
    if isinstance(part, RunsPipeline):
        return [part.inner_pipeline()]
    if isinstance(part, DataLoader):
        return [part.dataset]
    return [] if getattr(type(part), "starts_rows", False) else [*sources(part), *loaders(part)]


def feeders_of(part: object) -> list[object]:
    """The pipes and loaders that something which is not ours reads in this process."""
    if isinstance(part, DataLoader):
        return [part.dataset] if not part.num_workers and isinstance(part.dataset, IterableDataset) else []
    if isinstance(part, DataPipe):
        return [*sources(part), *loaders(part)]
    return [value for value in getattr(part, "__dict__", {}).values() if isinstance(value, DataPipe | DataLoader)]


def walk_rows(pipe: object) -> Iterator[object]:
    """`pipe` and all that its rows have been through, once each."""
    return depth_first(pipe, row_feeders)


def pipe_name(pipe: object) -> str:
    """The name by which its class is imported: `Mapper`, where torch says `MapperIterDataPipe`."""
    name = type(pipe).__name__
    return name.removesuffix("IterDataPipe").removesuffix("MapDataPipe") or name


def depth_first(end: PipeType, sources_of: Callable[[PipeType], Sequence[PipeType]]) -> Iterator[PipeType]:
    """`end` and all that can be reached from it, once each."""
    seen: set[int] = set()
    waiting = [end]
    while waiting:
        part = waiting.pop()
        if id(part) not in seen:
            seen.add(id(part))
            yield part
            waiting += reversed(sources_of(part))


class Links:
    """Which pipe fed which at one moment. Whoever keeps an iterator alive asks it whether that is out of date."""

    def __init__(self, end: object) -> None:
        pipes = [pipe for pipe in walk(end) if isinstance(pipe, _PIPES)]
        self._links = [(pipe, name, value) for pipe in pipes for name, value in vars(pipe).items() if _pipes_in(value)]

    def have_changed(self) -> bool:
        return any(vars(pipe).get(name) is not value for pipe, name, value in self._links)


def _pipes_in(value: object) -> list[DataPipe]:
    """The value if it is a pipe, or else the pipes in a plain list, tuple or dict."""
    parts: Iterable[object] = (value,)
    if type(value) is dict:
        parts = value.values()
    elif type(value) is list or type(value) is tuple:
        parts = value
    # Looking at the first part only spares a scan of every list of data.
    if not isinstance(next(iter(parts), None), _PIPES):
        return []
    return [part for part in parts if isinstance(part, _PIPES)]


def _graph(pipe: DataPipe, downstream: frozenset[int]) -> Graph:
    feeding: Graph = {}
    for source in sources(pipe):
        if id(source) not in downstream:
            feeding |= _graph(source, downstream | {id(pipe)})
    return {id(pipe): (pipe, feeding)}


def _end(graph: Graph | DataPipe) -> DataPipe:
    if isinstance(graph, dict) and len(graph) == 1:
        return next(iter(graph.values()))[0]
    if isinstance(graph, _PIPES):
        return graph
    raise TypeError(f"graph must be a pipe or the result of traverse(pipe), not a {type(graph).__name__}")
