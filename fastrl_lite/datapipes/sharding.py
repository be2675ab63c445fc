"""Dividing envs among workers."""

from typing import Any, NamedTuple

from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.datapipes.graph import sources, walk
from fastrl_lite.datapipes.pipe import Pipe


class Shard(NamedTuple):
    """One worker among several. Envs are dealt out in turn: env `i` belongs to worker `i % workers`."""

    workers: int = 1
    worker: int = 0

    def envs(self, count: int) -> range:
        return range(self.worker, count, self.workers)

    def owns(self, env_id: Any) -> Any:
        return env_id % self.workers == self.worker

    def share(self, rows: int, envs: int) -> int:
        """This worker's part of `rows`, when each of `envs` envs gets an equal one."""
        return sum(rows // envs + (env < rows % envs) for env in self.envs(envs))

    def keep(self, items: Any) -> list[Any]:
        """What is this worker's among steps, windows and batches that were held before the pipeline was divided."""
        kept = []
        for item in items:
            head = item[0] if isinstance(item, tuple | list) and item else item
            if hasattr(item, "_only"):
                kept += [part] if len(part := item._only(self)) else []
            elif not isinstance(head, SimpleStep | StepBatch) or "env_id" not in head:
                kept += [item] if self.worker == 0 else []
            elif isinstance(item, StepBatch):
                kept += [part] if len(part := item[self.owns(item._arrays()["env_id",][0])]) else []
            elif self.owns(head._arrays()["env_id",][0]).all():
                kept.append(item)
        return kept


class Divided(Pipe):
    """A source that gives each worker a part of its work."""

    _goes_on = True
    _shard = Shard()
    seed: int | None = None

    def apply_sharding(self, num_of_instances: int, instance_id: int) -> None:
        """Called by a DataLoader in each worker."""
        self._shard = Shard(num_of_instances, instance_id)

    def _check_divisible(self) -> None:
        """Raise if this source cannot run in a worker."""

    def _repeats(self) -> bool:
        """Whether two copies of this source would give the same rows."""
        return False

    def _new_life(self, life: int) -> None:
        """Forget all progress and take other seeds, as the stand-in for a worker that died."""


def shard_of(pipe: Any) -> Shard:
    return next((source._shard for source in walk(pipe) if isinstance(source, Divided)), Shard())


def dividers(pipe: Any) -> list[Any]:
    """The pipes that divide a pipeline among workers: our sources, and torch's `sharding_filter`."""
    found = [part for part in walk(pipe, _divides) if _divides(part)]
    for outer in found:
        inner = (part for source in sources(outer) for part in walk(source) if _divides(part))
        if not isinstance(outer, Divided) and next(inner, None) is not None:
            raise ValueError("this pipeline is divided among workers already: remove its sharding_filter")
    return found


def divide(pipe: Any, shard: Shard) -> None:
    for divider in dividers(pipe):
        divider.apply_sharding(*shard)


def _divides(pipe: Any) -> bool:
    return hasattr(pipe, "apply_sharding")
