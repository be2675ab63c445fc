"""The driver's side of a `RayCollector`.

It unpickles a reply only once the previous one has been delivered. So the handover in an actor's last unpickled reply
is exactly where its replacement must continue.
"""

import contextlib
import dataclasses
import pickle
import warnings
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import cloudpickle
import torch

from fastrl_lite import _interrupts
from fastrl_lite._seeding import find_rank
from fastrl_lite.agents.synced import Channel, channel_for_copies
from fastrl_lite.distributed.actor import Actor, Chunk, Handover, Job, ObjectStoreChannel, Publications, Request
from fastrl_lite.distributed.connection import connected_ray, this_node
from fastrl_lite.places import Reach, reach_of
from fastrl_lite.runtime.copies import Copies
from fastrl_lite.runtime.pipe import END
from fastrl_lite.runtime.runner import Runner
from fastrl_lite.runtime.sharding import Shard, would_split_episodes
from fastrl_lite.runtime.torch_internals import ExceptionWrapper

if TYPE_CHECKING:
    from ray import ObjectRef

_PULLS_AHEAD = 2  # so that an actor has its next call before it has finished this one
_WAIT_SECONDS = 0.25  # an endless wait would keep signal handlers from running
_CLOSING_SECONDS = 2.0


@dataclasses.dataclass(eq=False)
class _Worker:
    """One share of the envs, and the actor that has it at present."""

    shard: Shard
    actor: Any = None  # Ray makes up its methods
    restart_count: int = 0
    handover: Handover = dataclasses.field(default_factory=Handover)
    pulls: deque[tuple[int, "ObjectRef"]] = dataclasses.field(default_factory=deque)  # with the pass that each is of
    taken: int = 0
    taken_before_pass: int = 0
    has_ended: bool = True


class ActorPool:
    """Starts the actors, keeps pulls in flight, forwards new weights, and replaces an actor that dies."""

    def __init__(self, pipe: Iterable[object], size: int, max_restarts: int, options: dict[str, object]) -> None:
        self.pipe = pipe
        self.runner = Runner(pipe)
        self.runner.check_workers(size)
        self.has_split_episodes = False
        self._reads_ahead = not any(producer.consumes_rows() for producer in self.runner.producers())
        self._max_restarts = max_restarts
        self._actor_class = connected_ray().remote(Actor).options(**options)
        self._workers = [_Worker(Shard(size, worker)) for worker in range(size)]
        self._answered: deque[_Worker] = deque()
        self._ready: deque[object] = deque()
        self._ready_from = self._workers[0]
        self._error: ExceptionWrapper | None = None  # comes after the items in `_ready`
        self._is_closed = False
        self._pass_n = 0
        self._restart = True
        self._job: ObjectRef | None = None
        self._copies: Copies | None = None
        self._channels: list[Channel] = []  # of the pipeline's policies
        self._publications: Publications = {}

    def begin(self, may_restart: bool) -> None:
        if self._is_closed:
            raise ValueError("this RayCollector has been closed")
        if self._job is None:
            with _interrupts.never_forced():
                self._start()
        elif self._copies is not None:
            self._copies.check()
        self._pass_n += 1
        self._restart = may_restart and not self._ready and all(worker.has_ended for worker in self._workers)
        for worker in self._workers:
            worker.taken_before_pass, worker.has_ended = worker.taken, False
            if worker is not self._ready_from or not self._ready:
                self._ask(worker)

    def next_item(self) -> object:
        if self._copies is not None and not self._is_closed:
            self._copies.check_if_due()
        while not self._is_closed:
            if self._ready:
                self._ready_from.taken += 1
                return self._ready.popleft()
            _interrupts.check_overdue()
            if self._error is not None:
                error, self._error = self._error, None
                error.reraise()
            self._ask(self._ready_from)  # not sooner, so that it gets the weights that its last items led to
            if self._answered:
                self._open_reply(self._answered.popleft())
            elif all(worker.has_ended for worker in self._workers):
                break
            else:
                self._wait()
        return END

    def put_back(self, item: object) -> None:
        self._ready_from.taken -= 1
        self._ready.appendleft(item)

    def close(self) -> None:
        """Let the actors close their envs, and then kill them."""
        was_closed, self._is_closed = self._is_closed, True
        try:
            if not was_closed:
                with contextlib.suppress(Exception):  # Ray may have been shut down
                    ray = connected_ray()
                    closing = [worker.actor.close.remote() for worker in self._workers if worker.actor is not None]
                    ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_SECONDS)
        finally:
            self.kill()

    def kill(self) -> None:
        self._is_closed = True
        for worker in self._workers:
            if worker.actor is not None:
                with contextlib.suppress(Exception):
                    connected_ray().kill(worker.actor)

    def _wait(self) -> None:
        ray = connected_ray()
        active = [worker for worker in self._workers if not worker.has_ended]
        if not self._reads_ahead:
            active = [worker for worker in active if worker.pulls] or [min(active, key=lambda worker: worker.taken)]
        for worker in active:
            self._ask(worker, is_awaited=True)
        waiting = {worker.pulls[0][1]: worker for worker in active}
        ray.wait(list(waiting), timeout=_WAIT_SECONDS)
        # A round takes one reply from each that has one, or the first actor would starve the rest.
        replies, _ = ray.wait(list(waiting), num_returns=len(waiting), timeout=0)
        self._answered += [waiting[reply] for reply in replies]

    def _open_reply(self, worker: _Worker) -> None:
        ray = connected_ray()
        self._ready_from = worker
        asked_in, reply = worker.pulls[0]
        try:
            pickled = ray.get(reply)
        except ray.exceptions.RayError as death:
            self._replace(worker, death)
            return
        chunk: Chunk = pickle.loads(pickled)
        self._ready, self._error = deque(chunk.items), chunk.error
        worker.pulls.popleft()
        worker.handover = chunk.handover
        worker.has_ended = chunk.has_ended and asked_in == self._pass_n

    def _start(self) -> None:
        ray = connected_ray()
        self.runner.check_workers(len(self._workers))
        self.has_split_episodes = would_split_episodes(self.pipe, len(self._workers), in_turn=False)
        places = [place for node in self.runner.nodes() for place in node.list_places()]
        local = next((repr(place) for place in places if reach_of(place) is Reach.MACHINE), None)
        token = channel_for_copies.set(self._channel_for_copy)
        try:
            pipeline = cloudpickle.dumps(self.pipe)
        finally:
            channel_for_copies.reset(token)
        self._job = ray.put(Job(pipeline, int(torch.randint(2**62, ())), local, this_node(), find_rank()))
        self._copies = Copies(self.runner.root)
        for worker in self._workers:
            self._start_actor(worker)
        if local is not None:
            self._check_nodes()

    def _check_nodes(self) -> None:
        """Refuse actors on a node that cannot reach the pipeline's files, before any has written a row."""
        ray = connected_ray()
        for answer in [worker.actor.refusal.remote() for worker in self._workers]:
            with contextlib.suppress(ray.exceptions.RayError):  # its first pull will find it dead
                refusal = ray.get(answer)
                if refusal:
                    self.kill()
                    raise ValueError(refusal)

    def _channel_for_copy(self, channel: Channel) -> ObjectStoreChannel:
        if channel not in self._channels:
            self._channels.append(channel)
        return ObjectStoreChannel(self._channels.index(channel))

    def _start_actor(self, worker: _Worker) -> None:
        worker.actor = self._actor_class.remote(self._job, worker.shard, worker.restart_count, worker.handover)

    def _ask(self, worker: _Worker, is_awaited: bool = False) -> None:
        """Fill up its pulls in flight. A pipeline that consumes a store gets one, and only when it `is_awaited`."""
        most = _PULLS_AHEAD if self._reads_ahead else int(is_awaited)
        while not worker.has_ended and len(worker.pulls) < most:
            self._forward_weights()
            request = Request(self._pass_n, self._restart, worker.taken_before_pass, worker.taken)
            worker.pulls.append((self._pass_n, worker.actor.pull.remote(request, self._publications)))

    def _forward_weights(self) -> None:
        for number, channel in enumerate(self._channels):
            known = self._publications[number][0] if number in self._publications else -1
            publication = channel.newer_than(known)
            if publication is not None:
                serial, weights = publication
                self._publications[number] = serial, connected_ray().put(weights)

    def _replace(self, worker: _Worker, death: Exception) -> None:
        if self._is_closed:
            return
        name = f"actor {worker.shard.worker} of this RayCollector"
        holder = worker.handover.holder if self._reads_ahead else "StoreReader"  # any pull may have consumed rows
        if holder:
            self.kill()
            raise RuntimeError(
                f"{name} has died, and a replacement could not give the rows that its {holder} had taken from a list "
                "or a store. Put pipes that hold rows after the collector, and scan a store with consume=False"
            ) from death
        if worker.restart_count >= self._max_restarts:
            self.kill()
            raise RuntimeError(f"{name} has died, and its max_restarts={self._max_restarts} are used up") from death
        connected_ray().kill(worker.actor)  # it may only be out of reach
        worker.restart_count += 1
        worker.pulls.clear()
        self._start_actor(worker)
        if self._is_closed:  # by another thread, which may have missed this actor
            self.kill()
            return
        warnings.warn(
            f"{name} has died; restart {worker.restart_count} of {self._max_restarts} starts new episodes for the rows "
            f"that it still owed. Ray says: {death}",
            stacklevel=2,
        )
