"""Passing a pipe's `needs_whole_episodes` back to the sources of its rows.

It follows pipes and not nodes, since the sources may be behind a loader or a collector, in a tree of their own.
"""

from collections.abc import Iterator

from torch.utils.data import DataLoader

from fastrl_lite.datapipes import iter as pipes
from fastrl_lite.datapipes.display import pipe_name
from fastrl_lite.datapipes.graph import RunsPipeline, depth_first, loaders, sources
from fastrl_lite.runtime.node import Node
from fastrl_lite.runtime.sharding import Divider


class RowDivider:
    """A source whose copies share out rows. A stepper's share out envs, which leaves every episode whole."""

    def keep_episodes_whole(self, workers: int, in_one_worker: bool) -> None:
        """Give all rows of an episode to one of so many workers, or raise. `in_one_worker`: the same one for all."""
        raise NotImplementedError

    def splits_episodes(self, in_turn: bool) -> bool:
        """Whether copies made now would mix up an episode's rows. `in_turn`: an item is taken from each in turn."""
        raise NotImplementedError


class RunsCopies(RunsPipeline):
    """A loader or a collector of ours."""

    def count_copies(self) -> int:
        raise NotImplementedError

    def has_split_episodes(self) -> bool:
        """Whether copies are running that were made while `would_split_episodes`."""
        raise NotImplementedError


def row_feeders(part: object) -> list[object]:
    """The pipes and loaders that `part` takes rows from, in any process."""
    if isinstance(part, Node) and part.starts_rows:
        return []
    if isinstance(part, RunsPipeline):
        return [part.inner_pipeline()]
    if isinstance(part, DataLoader):
        return [part.dataset]
    return [*sources(part), *loaders(part)]


def walk_rows(pipe: object, stop_at: object = None) -> Iterator[object]:
    """`pipe` and all that its rows have been through, not looking past `stop_at`."""
    return depth_first(pipe, lambda part: [] if part is stop_at else row_feeders(part))


def count_copies(part: object) -> int:
    """How many copies of its feeders it runs."""
    if isinstance(part, RunsCopies):
        return part.count_copies()
    return max(1, part.num_workers) if isinstance(part, DataLoader) else 1


def row_dividers(pipe: object) -> list[RowDivider]:
    return [part for part in walk_rows(pipe) if isinstance(part, RowDivider)]


def would_split_episodes(pipe: object, workers: int, in_turn: bool) -> bool:
    return workers > 1 and any(divider.splits_episodes(in_turn) for divider in row_dividers(pipe))


def pass_on_need(node: Node, workers: int = 1) -> None:
    """If `node` needs whole episodes, tell its sources, or raise. So many `workers` are about to get a copy of it."""
    if not node.needs_whole_episodes() or not row_dividers(node):
        return
    workers = max(workers, node.find_shard().workers)
    for part in walk_rows(node):
        if isinstance(part, RunsCopies) and part.has_split_episodes():
            raise ValueError(
                f"{pipe_name(node)} needs whole episodes, but the workers of the {type(part).__name__} before it have "
                "started, and take turns by row. Build the whole chain on a new one before its first pass."
            )
        copies = workers * count_copies(part)
        in_one_worker = _must_stay_in_step(part)
        if part is node or count_copies(part) > 1 or in_one_worker:
            if copies > 1 and any(map(_pairs_by_turn, walk_rows(part))):
                raise ValueError(
                    f"{pipe_name(node)} needs whole episodes, but a zip before it pairs stored rows with the items of "
                    "a sharding_filter, which takes turns. Use one worker, or store the two together."
                )
            for divider in row_dividers(part):
                divider.keep_episodes_whole(copies, in_one_worker)


def _must_stay_in_step(part: object) -> bool:
    """Sources that each went by their own episodes would be paired wrongly, and the shortest would end the rest."""
    if len(row_feeders(part)) < 2 or isinstance(part, pipes.Concater):
        return False
    dividers = [source for source in walk_rows(part) if isinstance(source, Divider)]
    return len(dividers) > 1 and all(isinstance(divider, RowDivider) for divider in dividers)


def _pairs_by_turn(part: object) -> bool:
    if not isinstance(part, pipes.Zipper) or not row_dividers(part):
        return False
    return any(isinstance(source, pipes.ShardingFilter) for source in walk_rows(part))
