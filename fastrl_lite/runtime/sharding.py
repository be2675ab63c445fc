"""Dividing a pipeline among workers: its envs, the rows that it holds, and the rows of a store."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, get_worker_info

from fastrl_lite._seeding import find_rank, is_distributed
from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.episodes.windows import WindowBatch
from fastrl_lite.runtime.graph import RunsPipeline, pipe_name, row_feeders, walk, walk_rows


class Shard(NamedTuple):
    """One worker among several. Envs are dealt out in turn: env `i` belongs to worker `i % workers`."""

    workers: int = 1
    worker: int = 0

    def envs(self, count: int) -> range:
        return range(self.worker, count, self.workers)

    def owns(self, env_id: int | np.ndarray) -> bool | np.ndarray:
        return env_id % self.workers == self.worker

    def share(self, rows: int, envs: int) -> int:
        """This worker's part of `rows`, when each of `envs` envs gets an equal one."""
        return sum(rows // envs + (env < rows % envs) for env in self.envs(envs))

    def keep(self, items: Iterable[object]) -> list:
        """This worker's part of some steps, windows and batches. What belongs to no env goes to the first worker."""
        if isinstance(items, Mapping | StepBatch):
            raise TypeError("keep takes a list of items; for what is kept by env, ask shard.owns(env_id) of each")
        parts = (self._part_of(item) for item in items)
        return [part for found in parts for part in found]

    def _part_of(self, item: object) -> list[object]:
        part: WindowBatch | StepBatch
        if isinstance(item, WindowBatch):
            part = item.select(np.asarray(self.owns(item.env_ids())))
            return [part] if len(part) else []
        if isinstance(item, StepBatch) and "env_id" in item:
            env_ids = _env_ids(item)
            part = item[self.owns(env_ids[:, 0] if env_ids.ndim > 1 else env_ids)]  # a sequence is of one env
            return [part] if len(part) else []
        # Anything else cannot be split, so it goes whole to the owner of its first row.
        first = item[0] if isinstance(item, tuple | list) and item else item
        env_ids = np.zeros(1, np.int64)
        if isinstance(first, Mapping | StepBatch) and "env_id" in first:
            env_ids = _env_ids(first)
        return [item] if env_ids.size and self.owns(env_ids.flat[0]) else []


def without_ranks(instances: int, instance: int) -> Shard:
    """The arguments of `apply_sharding` as a shard. torch's DataLoader counts ranks in, but each runs all of a pipe."""
    worker = get_worker_info()
    if worker is not None and instances % worker.num_workers == 0:
        ranks = instances // worker.num_workers
        if instance // ranks == worker.id:
            return Shard(worker.num_workers, worker.id)
    return Shard() if is_distributed() and (instances, instance) == find_rank() else Shard(instances, instance)


def _env_ids(rows: Mapping[str, object] | StepBatch) -> np.ndarray:
    if isinstance(rows, SimpleStep | StepBatch):
        return rows.to_arrays()["env_id",][0]  # which leaves them packed
    return np.asarray(rows["env_id"])


def count_batches(items: float | None, size: int, drop_last: bool) -> float | None:
    """How many batches so many items make."""
    if items is None or items == math.inf:
        return items
    return items // size if drop_last else -(-items // size)


def is_divider(pipe: object) -> bool:
    """Whether it gives each worker a part of its items, as our steppers and readers and `sharding_filter` do."""
    return hasattr(type(pipe), "apply_sharding")


def dividers(pipe: object) -> list[Any]:
    """The last pipes that divide this pipeline."""
    found = list(filter(is_divider, walk(pipe, stop_at=is_divider)))
    for last in found:
        if any(is_divider(part) for feeder in row_feeders(last) for part in walk(feeder)):
            raise ValueError("this pipeline is divided among workers already: remove its sharding_filter")
    return found


def divide(pipe: object, shard: Shard) -> None:
    """Do what a DataLoader does in each worker. Pipes further on take their share when the next pass starts."""
    for divider in dividers(pipe):
        divider.apply_sharding(*shard)


def duplication_error(name: str, remedy: str) -> ValueError:
    return ValueError(
        f"{name} holds items from before the workers started, and each worker would give them again. "
        f"Start the workers on a pipeline that has not run, or {remedy}."
    )


class RowDivider:
    """A source whose copies share out rows. A stepper's share out envs, which leaves every episode whole."""

    def keep_episodes_whole(self, workers: int, in_one_worker: bool) -> None:
        """Give all rows of an episode to one of so many workers, or raise. `in_one_worker`: the same one for all."""
        raise NotImplementedError

    def splits_episodes(self, in_turn: bool) -> bool:
        """Whether copies made now would mix up an episode's rows. `in_turn`: an item is taken from each in turn."""
        raise NotImplementedError


def count_copies(part: object) -> int:
    """How many copies of its feeders it runs."""
    if isinstance(part, RunsPipeline):
        return part.count_copies()
    return max(1, part.num_workers) if isinstance(part, DataLoader) else 1


def row_dividers(pipe: object) -> list[RowDivider]:
    return [part for part in walk_rows(pipe) if isinstance(part, RowDivider)]


def would_split_episodes(pipe: object, workers: int, in_turn: bool) -> bool:
    return workers > 1 and any(divider.splits_episodes(in_turn) for divider in row_dividers(pipe))


def demand_whole_episodes(node: object, workers: int) -> None:
    """Tell the readers behind `node` to give each episode to one worker, or raise. It runs in so many `workers`."""
    if not row_dividers(node):
        return
    for part in walk_rows(node):
        if isinstance(part, RunsPipeline) and part.has_split_episodes():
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
    if len(row_feeders(part)) < 2 or pipe_name(part) == "Concater":
        return False
    found = list(filter(is_divider, walk_rows(part)))
    return len(found) > 1 and all(isinstance(divider, RowDivider) for divider in found)


def _pairs_by_turn(part: object) -> bool:
    if pipe_name(part) != "Zipper" or not row_dividers(part):
        return False
    return any(pipe_name(source) == "ShardingFilter" for source in walk_rows(part))
