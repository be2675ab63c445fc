"""A pipeline that runs in Ray actors."""

import contextlib
import pickle
import warnings
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn, Self

import cloudpickle
import torch

from fastrl_lite._arguments import check_int
from fastrl_lite.agents.synced import SyncedPolicy, channel_for_copies
from fastrl_lite.datapipes.graph import walk
from fastrl_lite.datapipes.pipe import Pipe, torch_is_traversing
from fastrl_lite.datapipes.sharding import Shard
from fastrl_lite.distributed.actor import Actor, Chunk, Job, ObjectStoreChannel, Standing
from fastrl_lite.distributed.connection import connected_ray, this_node
from fastrl_lite.loader import check_can_run_in_workers
from fastrl_lite.pipes import StorageSink, StoreReader
from fastrl_lite.places import Reach

_PULLS_AHEAD = 2  # so that an actor has its next call before it has finished this one
_CLOSING_SECONDS = 2.0
_OWN_OPTIONS = ("name", "get_if_exists", "lifetime", "max_task_retries", "max_concurrency", "max_pending_calls")


class RayCollector(Pipe):
    """Runs `pipe` in `num_actors` Ray actors, with its envs divided among them, and yields items as they come.

    `ray_options` go to each actor, as in `num_cpus=1`. An actor that dies is replaced up to `max_restarts` times
    (3 by default), with new episodes for the rows that it still owed.
    """

    _goes_on = True

    def __init__(self, pipe: Iterable[Any], num_actors: int, **ray_options: Any) -> None:
        super().__init__()
        if not isinstance(pipe, Iterable) or isinstance(pipe, Iterator):
            raise TypeError(f"pipe must be a pipe that can be copied to actors, not a {type(pipe).__name__}")
        self.num_actors = check_int("num_actors", num_actors)
        max_restarts = check_int("max_restarts", ray_options.pop("max_restarts", 3), 0)
        if taken := [name for name in _OWN_OPTIONS if name in ray_options]:
            raise ValueError(f"{taken[0]} cannot be among ray_options: the collector runs and ends its actors itself")
        check_can_run_in_workers(pipe)
        if "placement_group" not in ray_options:
            ray_options.setdefault("scheduling_strategy", "SPREAD")
        # On a plain object, so that the pipes after this one do not take `pipe` for a part of their own process.
        self._crew = _Crew(pipe, self.num_actors, max_restarts, connected_ray().remote(Actor).options(**ray_options))
        weakref.finalize(self, self._crew.kill)

    @property
    def _pipeline(self) -> Any:
        return self._crew.pipe

    def _items(self, fresh: bool) -> Iterator[Any]:
        crew = self._crew
        crew.begin()
        while not crew.closed and (crew.ready or crew.receive()):
            if crew.ready:
                crew.speaker.taken += 1
                yield crew.ready.popleft()

    def close(self) -> None:
        """Close the envs and end the actors. A pass that another thread is in ends too."""
        self._close()

    def _close(self) -> None:
        self._crew.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _save(self) -> NoReturn:
        raise TypeError("a RayCollector has no state dict: its envs are in the actors")

    def __getstate__(self) -> dict[str, Any]:
        if torch_is_traversing():
            return {}
        raise TypeError("a RayCollector cannot be copied to another process: give it more actors instead")


class _Seat:
    """One share of the envs, through the lives of the actors that hold it."""

    def __init__(self, shard: Shard) -> None:
        self.shard, self.life, self.standing = shard, 0, Standing()
        self.actor: Any = None
        self.pulls: deque[tuple[int, Any]] = deque()  # (the pass that it was asked in, the reply)
        self.taken = self.taken_before_pass = 0
        self.ended = False


class _Crew:
    """The driver's side. It opens a reply only when the last is used up, so that all it has opened is delivered."""

    def __init__(self, pipe: Any, size: int, max_restarts: int, actor_class: Any) -> None:
        self.pipe, self.max_restarts, self.actor_class = pipe, max_restarts, actor_class
        self.seats = [_Seat(Shard(size, worker)) for worker in range(size)]
        self.ready: deque[Any] = deque()
        self.speaker = self.seats[0]  # whose items those are
        self.closed = False
        self._pass_n = 0
        self._job: Any = None
        self._error: Any = None  # comes after the items in `ready`
        self._answered: deque[_Seat] = deque()
        self._policies: list[SyncedPolicy] = []
        self._publications: dict[int, tuple[int, Any]] = {}

    def begin(self) -> None:
        if self.closed:
            raise ValueError("this RayCollector has been closed")
        if self._job is None:
            self._start()
        self._pass_n += 1
        for seat in self.seats:
            seat.taken_before_pass, seat.ended = seat.taken, False
            if seat is not self.speaker or not self.ready:
                self._ask(seat)

    def receive(self) -> bool:
        """Open the next reply of any actor. False once all have ended the pass."""
        ray = connected_ray()
        if self._error is not None:
            error, self._error = self._error, None
            error.reraise()
        self._ask(self.speaker)  # not sooner, so that it gets the weights that its last items led to
        if not self._answered:
            for seat in self.seats:
                self._ask(seat)
            if not (waiting := {seat.pulls[0][1]: seat for seat in self.seats if not seat.ended}):
                return False
            ray.wait(list(waiting), timeout=1)  # an endless wait would swallow what signal handlers raise
            # A round takes one reply from each that has one, or the first actor would starve the rest.
            self._answered += [
                waiting[reply] for reply in ray.wait(list(waiting), num_returns=len(waiting), timeout=0)[0]
            ]
            return True
        seat = self.speaker = self._answered.popleft()
        asked_in, reply = seat.pulls[0]
        try:
            pickled = ray.get(reply)
        except ray.exceptions.RayError as death:
            self._replace(seat, death)
            return True
        chunk: Chunk = pickle.loads(pickled)
        items = deque(chunk.items)
        seat.pulls.popleft()
        self.ready, self._error, seat.standing = items, chunk.error, chunk.standing
        seat.ended = chunk.ended and asked_in == self._pass_n
        return True

    def close(self) -> None:
        was_closed, self.closed = self.closed, True
        try:
            if not was_closed:
                with contextlib.suppress(Exception):  # Ray may have been shut down
                    ray = connected_ray()
                    closing = [seat.actor.close.remote() for seat in self.seats if seat.actor is not None]
                    ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_SECONDS)
        finally:
            self.kill()

    def kill(self) -> None:
        self.closed = True
        for seat in self.seats:
            if seat.actor is not None:
                with contextlib.suppress(Exception):
                    connected_ray().kill(seat.actor)

    def _start(self) -> None:
        ray = connected_ray()
        check_can_run_in_workers(self.pipe)
        stores = [part.target for part in walk(self.pipe) if isinstance(part, StorageSink)]
        stores += [part.store for part in walk(self.pipe) if isinstance(part, StoreReader)]
        local = next((repr(store) for store in stores if getattr(store, "reach", None) is Reach.MACHINE), None)
        token = channel_for_copies.set(self._channel_for)
        try:
            pipeline = cloudpickle.dumps(self.pipe)
        finally:
            channel_for_copies.reset(token)
        self._job = ray.put(Job(pipeline, int(torch.randint(2**62, ())), local, this_node()))
        for seat in self.seats:
            self._hire(seat)
        if local:  # before any actor has written a row
            for answer in [seat.actor.refusal.remote() for seat in self.seats]:
                with contextlib.suppress(ray.exceptions.RayError):  # its first pull will find it dead
                    if refusal := ray.get(answer):
                        self.kill()
                        raise ValueError(refusal)

    def _channel_for(self, policy: SyncedPolicy) -> ObjectStoreChannel:
        if policy not in self._policies:
            self._policies.append(policy)
        return ObjectStoreChannel(self._policies.index(policy))

    def _hire(self, seat: _Seat) -> None:
        seat.actor = self.actor_class.remote(self._job, seat.shard, seat.life, seat.standing)

    def _ask(self, seat: _Seat) -> None:
        while not seat.ended and len(seat.pulls) < _PULLS_AHEAD:
            ray = connected_ray()
            for number, policy in enumerate(self._policies):
                if news := policy._channel.newer_than(self._publications.get(number, (-1,))[0]):
                    self._publications[number] = news[0], ray.put(news[1])
            reply = seat.actor.pull.remote(self._pass_n, seat.taken_before_pass, seat.taken, self._publications)
            seat.pulls.append((self._pass_n, reply))

    def _replace(self, seat: _Seat, death: Exception) -> None:
        if self.closed:
            return
        name = f"actor {seat.shard.worker} of this RayCollector"
        if seat.life >= self.max_restarts:
            self.kill()
            raise RuntimeError(f"{name} has died, and its max_restarts={self.max_restarts} are used up") from death
        connected_ray().kill(seat.actor)  # it may only be out of reach
        seat.life += 1
        seat.pulls.clear()
        self._hire(seat)
        if self.closed:  # by another thread, which may have missed this actor
            return self.kill()
        warnings.warn(
            f"{name} has died; restart {seat.life} of {self.max_restarts} starts new episodes for the rows that it "
            f"still owed. Ray says: {death}",
            stacklevel=2,
        )
