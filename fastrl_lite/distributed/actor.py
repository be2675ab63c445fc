"""One life of one collecting actor. It works only while a `pull` is asked of it, which is what holds it back."""

import dataclasses
import pickle
import random
import time
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch._utils import ExceptionWrapper

from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.datapipes.pipe import Pipe
from fastrl_lite.datapipes.runner import END, Runner
from fastrl_lite.datapipes.sharding import Shard, divide
from fastrl_lite.distributed.connection import connected_ray, this_node
from fastrl_lite.distributed.progress import Mark, Progress, rows_in

# A call costs as much as dozens of cheap steps, so small items travel together, up to either of these.
_CHUNK_ROWS, _CHUNK_SECONDS = 64, 0.025

_publications: dict[int, tuple[int, Any]] = {}  # in an actor: a policy's number -> its serial, its weights' ObjectRef


class ObjectStoreChannel(NamedTuple):
    """How a `SyncedPolicy` in an actor hears of new weights: each pull says where the last ones are."""

    policy: int

    def newer_than(self, serial: int) -> tuple[int, bytes] | None:
        newest, weights = _publications[self.policy]
        return None if newest == serial else (newest, connected_ray().get(weights))


class Job(NamedTuple):
    """What all the actors of a collector are given."""

    pipeline: bytes
    seed: int
    local_store: str | None  # the name of a buffer or store that only `node` can reach
    node: str


@dataclasses.dataclass
class Standing:
    """All that a life hands on to the next."""

    made: int = 0  # items, over all lives
    pass_n: int = 0
    mark: Mark | None = None


class Chunk(NamedTuple):
    items: Any  # a list, or a StepBatch that stands for its steps
    standing: Standing
    ended: bool
    error: ExceptionWrapper | None


class Actor:
    def __init__(self, job: Job, shard: Shard, life: int, standing: Standing) -> None:
        self.job, self.shard, self.life, self.standing = job, shard, life, dataclasses.replace(standing)
        self.progress: Progress | None = None
        self.failed_pass = 0

    def refusal(self) -> str | None:
        """Why the pipeline must not run here. It is asked before unpickling, which could create the files."""
        if self.job.local_store is None or this_node() == self.job.node:
            return None
        return (
            f"{self.job.local_store} is on the driver's node, but actor {self.shard.worker} runs on another node, "
            "where its name would mean other rows. Use Redis, PostgreSQL or get_wrapper, or sink after the collector."
        )

    def pull(self, pass_n: int, taken_before_pass: int, taken: int, publications: dict[int, tuple[int, Any]]) -> bytes:
        """The next `Chunk` of pass `pass_n`. The counts are of this actor's items that the consumer has had."""
        _publications.update(publications)
        standing, items, ended, error = self.standing, list[Any](), True, None
        try:
            if pass_n != self.failed_pass:
                progress = self.progress = self.progress or self._set_up()
                if pass_n != standing.pass_n:
                    progress.runner.begin(standing.made - taken_before_pass)
                    standing.pass_n = pass_n
                ended = _fill(items, progress)
        except Exception:
            error = self._failure(pass_n)
        made, mark = standing.made + len(items), standing.mark
        if self.progress is not None:
            mark = self.progress.mark(made - taken)
        try:
            reply = cloudpickle.dumps(Chunk(_packed(items), Standing(made, standing.pass_n, mark), ended, error))
            standing.made = made
        except Exception:
            reply = cloudpickle.dumps(Chunk([], standing, True, self._failure(pass_n)))
        return reply

    def close(self) -> None:
        for part in self.progress.parts if self.progress else ():
            if isinstance(part, Pipe):
                part._close()

    def _set_up(self) -> Progress:
        if refusal := self.refusal():
            raise ValueError(refusal)
        runner = Runner(pickle.loads(self.job.pipeline))
        runner.shuffle_seed = self.job.seed
        divide(runner.pipe, self.shard)
        seed = self.job.seed + self.life * self.shard.workers + self.shard.worker
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)
        progress = Progress(runner)
        if self.life:
            progress.take_over(self.life, self.standing.mark)
        return progress

    def _failure(self, pass_n: int) -> ExceptionWrapper:
        self.failed_pass = pass_n  # or the pull that is queued behind this one would report it again
        return ExceptionWrapper(where=f"in RayCollector actor {self.shard.worker}")


def _fill(items: list[Any], progress: Progress) -> bool:
    """Append a chunk's worth, and say whether the pass has ended."""
    rows, deadline = 0, time.monotonic() + _CHUNK_SECONDS
    while (item := progress.runner.next()) is not END:
        items.append(item)
        rows += rows_in(item) or 1
        if rows >= _CHUNK_ROWS or progress.may_block or time.monotonic() > deadline:
            return False
    return True


def _packed(items: list[Any]) -> Any:
    schema = items[0]._schema if items and type(items[0]) is SimpleStep else None
    alike = schema is not None and all(type(item) is SimpleStep and item._schema is schema for item in items)
    return StepBatch.stack(items) if alike else items
