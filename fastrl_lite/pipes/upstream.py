"""Where the rows that reach a pipe come from."""

from collections.abc import Iterator
from typing import Protocol, runtime_checkable

from torch.utils.data import DataLoader

from fastrl_lite.datapipes.graph import RunsPipeline, depth_first, loaders, sources
from fastrl_lite.pipes.reader import StoreReader
from fastrl_lite.runtime import Stage
from fastrl_lite.runtime.node_pipe import Source


@runtime_checkable
class _Collector(Protocol):
    num_actors: int


def upstream(stage: Stage) -> Iterator[object]:
    """The pipes and loaders that its rows have been through."""
    return depth_first(stage.source_datapipe, _feeders)


def is_fed_by_steppers(stage: Stage) -> bool:
    """Whether all its rows come from envs in this chain, so that nothing has happened to them out of sight."""
    firsts = [part for part in upstream(stage) if not _feeders(part)]
    return all(isinstance(part, Source) and not isinstance(part, StoreReader) for part in firsts)


def readers_in_workers(stage: Stage) -> Iterator[StoreReader]:
    """The readers before it of which several copies run."""
    for part in upstream(stage):
        if _copies_run_by(part) > 1:
            yield from (pipe for pipe in depth_first(part, _feeders) if isinstance(pipe, StoreReader))
        elif isinstance(part, StoreReader) and part.find_shard().workers > 1:
            yield part


def _feeders(part: object) -> list[object]:
    if isinstance(part, Source):
        return []  # what feeds a stepper is envs, and no rows
    if isinstance(part, RunsPipeline):
        return [part.inner_pipeline()]
    if isinstance(part, DataLoader):
        return [part.dataset]
    return [*sources(part), *loaders(part)]


def _copies_run_by(part: object) -> int:
    if isinstance(part, DataLoader):
        return part.num_workers
    return part.num_actors if isinstance(part, RunsPipeline) and isinstance(part, _Collector) else 1
