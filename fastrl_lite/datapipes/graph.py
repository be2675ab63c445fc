"""Finding and changing the pipes of a pipeline. Unlike torch's helpers, these read attributes and pickle nothing."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe

Graph = dict[int, tuple[Any, "Graph"]]  # as torch has it: id(pipe) -> (pipe, the graph of its sources)
PipeType = TypeVar("PipeType")
_PIPES = (IterDataPipe, MapDataPipe)
edits = 0  # so far, in any pipeline; whoever keeps an iterator alive drops it when this changes


def traverse(datapipe: Any) -> Graph:
    """The graph of `datapipe` and every pipe that feeds it, agent pipes included."""
    if not isinstance(datapipe, _PIPES):
        raise TypeError(f"datapipe must be an IterDataPipe or a MapDataPipe, not a {type(datapipe).__name__}")
    return _graph(datapipe, frozenset())


def find_dps(graph: Graph | Any, dp_type: type[PipeType], include_subclasses: bool = True) -> list[PipeType]:
    """Every pipe of a type, the last of the pipeline first."""
    pipes = walk(_end(graph))
    return [pipe for pipe in pipes if (isinstance(pipe, dp_type) if include_subclasses else type(pipe) is dp_type)]


def find_dp(graph: Graph | Any, dp_type: type[PipeType], include_subclasses: bool = True) -> PipeType:
    """The one pipe of a type. None is a `LookupError`; of several, the last is returned with a warning."""
    found = find_dps(graph, dp_type, include_subclasses)
    if not found:
        raise LookupError(f"the pipeline has no {dp_type.__name__}")
    if len(found) > 1:
        warnings.warn(f"the pipeline has {len(found)} pipes of type {dp_type.__name__}; using the last", stacklevel=2)
    return found[0]


def replace_dp(graph: Graph | Any, old_datapipe: Any, new_datapipe: Any) -> Graph:
    """Feed what `old_datapipe` fed from `new_datapipe` instead, in place, and return the new graph."""
    global edits
    edits += 1
    end = _end(graph)
    traverse(new_datapipe)
    if not any(pipe is old_datapipe for pipe in walk(end)):
        raise ValueError(f"this {type(old_datapipe).__name__} is not in the pipeline")
    # The new pipe's own sources keep their links, since it may be built on the old one.
    kept = {id(pipe) for pipe in walk(new_datapipe)} | {id(pipe) for pipe in walk(old_datapipe)}
    for pipe in [pipe for pipe in walk(end) if id(pipe) not in kept]:
        for name, value in list(vars(pipe).items()):
            if value is old_datapipe:
                setattr(pipe, name, new_datapipe)
            elif type(value) in (list, tuple) and any(part is old_datapipe for part in value):
                setattr(pipe, name, type(value)(new_datapipe if part is old_datapipe else part for part in value))
            elif type(value) is dict:
                value.update({key: new_datapipe for key, part in value.items() if part is old_datapipe})
    return traverse(new_datapipe if end is old_datapipe else end)


def remove_dp(graph: Graph | Any, datapipe: Any) -> Graph:
    """Take out a pipe that has one source, in place, and return the new graph."""
    if len(feeding := sources(datapipe)) != 1:
        raise ValueError(f"only a pipe with one source can be removed; {type(datapipe).__name__} has {len(feeding)}")
    return replace_dp(graph, datapipe, feeding[0])


def insert_dp(graph: Graph | Any, on_datapipe: Any, insert_datapipe: Any) -> Graph:
    """Put `insert_datapipe`, which is built on `on_datapipe`, right after it, and return the new graph."""
    if not any(pipe is on_datapipe for pipe in walk(insert_datapipe)):
        raise ValueError("insert_datapipe must be built on on_datapipe")
    return replace_dp(graph, on_datapipe, insert_datapipe)


def sources(pipe: Any) -> list[Any]:
    """The pipes that `pipe` holds directly."""
    found: dict[int, Any] = {}
    for value in vars(pipe).values() if isinstance(pipe, _PIPES) else ():
        parts = value.values() if type(value) is dict else value if type(value) in (list, tuple) else (value,)
        # Looking at the first part only spares a scan of every list of data.
        if isinstance(next(iter(parts), None), _PIPES):
            found |= {id(part): part for part in parts if isinstance(part, _PIPES)}
    return list(found.values())


def walk(pipe: Any, stop_at: Callable[[Any], bool] = lambda pipe: False) -> Iterator[Any]:
    """`pipe` and all that feed it, once each, not looking past those for which `stop_at` holds."""
    seen, waiting = set(), [pipe]
    while waiting:
        if id(pipe := waiting.pop()) not in seen:
            seen.add(id(pipe))
            yield pipe
            waiting += [] if stop_at(pipe) else reversed(sources(pipe))


def through_loaders(source: Any, enter: Callable[[Any], bool]) -> Iterator[Any]:
    """As `walk`, with the loaders and collectors that pipes read from, and what is behind those that it may `enter`."""
    for pipe in walk(source):
        attributes = vars(pipe).values() if isinstance(pipe, _PIPES) else ()
        for part in (pipe, *(value for value in attributes if isinstance(value, DataLoader))):
            yield part
            if (isinstance(part, DataLoader) or hasattr(part, "_pipeline")) and enter(part):
                yield from through_loaders(part._pipeline if hasattr(part, "_pipeline") else part.dataset, enter)


def _graph(pipe: Any, downstream: frozenset[int]) -> Graph:
    feeding: Graph = {}
    for source in sources(pipe):
        if id(source) not in downstream:
            feeding |= _graph(source, downstream | {id(pipe)})
    return {id(pipe): (pipe, feeding)}


def _end(graph: Graph | Any) -> Any:
    if isinstance(graph, dict) and len(graph) == 1:
        return next(iter(graph.values()))[0]
    if isinstance(graph, _PIPES):
        return graph
    raise TypeError(f"graph must be a pipe or the result of traverse(pipe), not a {type(graph).__name__}")
