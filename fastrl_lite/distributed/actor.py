"""A collecting actor. It steps only inside a `pull`, which gives the consumer backpressure."""

import dataclasses
import pickle
import random
import time
from typing import TYPE_CHECKING, NamedTuple

import cloudpickle
import numpy as np
import torch

from fastrl_lite._core.steps import is_one_step
from fastrl_lite._seeding import Rank, adopt_rank
from fastrl_lite.data import StepBatch
from fastrl_lite.distributed.connection import connected_ray, this_node
from fastrl_lite.runtime.pipe import END, Pipe, State
from fastrl_lite.runtime.plain import count_steps
from fastrl_lite.runtime.runner import Runner
from fastrl_lite.runtime.sharding import Shard, divide
from fastrl_lite.runtime.torch_internals import ExceptionWrapper

if TYPE_CHECKING:
    from ray import ObjectRef

# A call costs as much as dozens of cheap steps, so small items travel together, up to either of these.
_CHUNK_ROWS, _CHUNK_SECONDS = 64, 0.025

Publications = dict[int, tuple[int, "ObjectRef"]]  # a policy's number -> the serial of its last weights, and those

_publications: Publications = {}  # in an actor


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
    rank: Rank = Rank()  # the learner's, which the seeds of its actors take in


class Request(NamedTuple):
    """What the driver knows as it asks for a chunk. The counts are of this actor's items that the consumer has had."""

    pass_n: int
    restart: bool  # whether sources that cannot go on start again for this pass
    taken_before_pass: int
    taken: int


@dataclasses.dataclass
class Handover:
    """All that an actor hands on to the one that replaces it."""

    made: int = 0  # items, those of the actors before it included
    pass_n: int = 0
    progress: State | None = None
    holder: str | None = None  # a pipe with rows of a list or a store, which would die with this actor


class Chunk(NamedTuple):
    """An actor's reply to a pull. `has_ended` is of the pass, and `error` is raised after the items."""

    items: list[object] | StepBatch  # a batch stands for its steps
    handover: Handover
    has_ended: bool
    error: ExceptionWrapper | None


class Actor:
    """Runs one shard of a collector's pipeline. It unpickles the pipeline at the first `pull`."""

    def __init__(self, job: Job, shard: Shard, restart_count: int, handover: Handover) -> None:
        self._job, self._shard, self._restart_count = job, shard, restart_count
        self._handover = dataclasses.replace(handover)
        self._runner: Runner | None = None
        self._may_wait = False
        self._failed_pass = 0

    def refusal(self) -> str | None:
        """Why the pipeline must not run here. It is asked before unpickling, which could create the files."""
        if self._job.local_store is None or this_node() == self._job.node:
            return None
        return (
            f"{self._job.local_store} is on the driver's node, but actor {self._shard.worker} runs on another node, "
            "where its name would mean other rows. Use Redis, PostgreSQL or get_wrapper, or sink after the collector."
        )

    def pull(self, request: Request, publications: Publications) -> bytes:
        """The next `Chunk` of the pass that is asked for."""
        _publications.update(publications)
        handover = self._handover
        items: list[object] = []
        has_ended, error = True, None
        try:
            if request.pass_n != self._failed_pass:
                has_ended = self._fill(items, request)
        except Exception:
            error = self._failure(request.pass_n)
        made = handover.made + len(items)
        after = dataclasses.replace(handover, made=made)
        if self._runner is not None:
            after.progress = self._runner.save_progress(made - request.taken)
            after.holder = self._runner.find_irreplaceable()
        try:
            reply = cloudpickle.dumps(Chunk(_packed(items), after, has_ended, error))
            handover.made = made
        except Exception:
            reply = cloudpickle.dumps(Chunk([], handover, True, self._failure(request.pass_n)))
        return reply

    def close(self) -> None:
        if self._runner is not None:
            for node in self._runner.nodes():
                if isinstance(node, Pipe):
                    node.close_own()

    def _fill(self, items: list[object], request: Request) -> bool:
        """Append a chunk's worth, and say whether the pass has ended."""
        runner = self._runner = self._runner or self._set_up()
        if request.pass_n != self._handover.pass_n:
            runner.begin(request.restart and runner.is_exhausted, self._handover.made - request.taken_before_pass)
            self._handover.pass_n = request.pass_n
        rows, deadline = 0, time.monotonic() + _CHUNK_SECONDS
        while (item := runner.next_item()) is not END:
            items.append(item)
            rows += count_steps([item]) or 1
            if rows >= _CHUNK_ROWS or self._may_wait or time.monotonic() > deadline:
                return False
        return True

    def _set_up(self) -> Runner:
        refusal = self.refusal()
        if refusal:
            raise ValueError(refusal)
        adopt_rank(self._job.rank)
        runner = Runner(pickle.loads(self._job.pipeline))
        runner.shuffle_seed = self._job.seed
        divide(runner.pipe, self._shard)
        seed = self._job.seed + self._restart_count * self._shard.workers + self._shard.worker
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)
        if self._restart_count:
            runner.take_over(self._restart_count, self._handover.progress)
        self._may_wait = any(producer.may_wait() for producer in runner.producers())
        return runner

    def _failure(self, pass_n: int) -> ExceptionWrapper:
        self._failed_pass = pass_n  # or the pull that is queued behind this one would report it again
        return ExceptionWrapper(where=f"in RayCollector actor {self._shard.worker}")


def _packed(items: list[object]) -> list[object] | StepBatch:
    """Steps of one schema as one batch, which is far cheaper to send. Other items stay as they are."""
    steps = [item for item in items if is_one_step(item)]
    if not steps or len(steps) < len(items):
        return items
    are_alike = len({step.to_record()[0] for step in steps}) == 1
    return StepBatch.stack(steps) if are_alike else items
