"""Dividing envs, and rows that were held before the workers started, among workers."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.datapipes.graph import walk
from fastrl_lite.datapipes.iter import ShardingFilter
from fastrl_lite.episodes.windows import WindowBatch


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


def _env_ids(rows: Mapping[str, object] | StepBatch) -> np.ndarray:
    if isinstance(rows, SimpleStep | StepBatch):
        return rows.to_arrays()["env_id",][0]  # which leaves them packed
    return np.asarray(rows["env_id"])


@runtime_checkable
class Divider(Protocol):
    """torch's word for a pipe that gives each worker a part of its items: our sources, and `sharding_filter`."""

    def apply_sharding(self, num_of_instances: int, instance_id: int) -> None: ...


def dividers(pipe: object) -> list[Divider]:
    """The last pipes that divide this pipeline."""
    found = [part for part in walk(pipe, stop_at=_is_divider) if isinstance(part, Divider)]
    for last in found:
        if isinstance(last, ShardingFilter) and any(map(_is_divider, walk(last.source_datapipe))):
            raise ValueError("this pipeline is divided among workers already: remove its sharding_filter")
    return found


def divide(pipe: object, shard: Shard) -> None:
    """Do what a DataLoader does in each worker. Pipes further on take their share when the next pass starts."""
    for divider in dividers(pipe):
        divider.apply_sharding(*shard)


def _is_divider(pipe: object) -> bool:
    return isinstance(pipe, Divider)
