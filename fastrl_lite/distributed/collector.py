"""A pipeline that runs in Ray actors."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn, Self

from fastrl_lite._arguments import check_int
from fastrl_lite.distributed.actor_pool import ActorPool
from fastrl_lite.runtime.graph import RunsPipeline
from fastrl_lite.runtime.pipe import ItemKind, Source, has_limits
from fastrl_lite.runtime.torch_internals import torch_is_traversing

_OWN_OPTIONS = ("name", "get_if_exists", "lifetime", "max_task_retries", "max_concurrency", "max_pending_calls")


class RayCollector(Source, RunsPipeline):
    """Run a pipeline in Ray actors, with its envs divided among them, and yield their items as they come.

    Call `ray.init()` first. An actor that dies is replaced, and starts new episodes for the rows that it still owed. If
    it held rows of a list or a store, its death is a `RuntimeError`. A collector has no `state_dict`.

    Args:
        pipe: The pipeline, of which each actor gets a copy.
        num_actors: The number of actors.
        **ray_options: Ray's options for each actor, as in `num_cpus=1`. `max_restarts` (3 by default) is how often
            each may be replaced.
    """

    def __init__(self, pipe: Iterable[object], num_actors: int, **ray_options: Any) -> None:
        super().__init__()
        if not isinstance(pipe, Iterable) or isinstance(pipe, Iterator):
            raise TypeError(f"pipe must be a pipe that can be copied to actors, not a {type(pipe).__name__}")
        self.num_actors = check_int("num_actors", num_actors)
        max_restarts = check_int("max_restarts", ray_options.pop("max_restarts", 3), 0)
        for name in _OWN_OPTIONS:
            if name in ray_options:
                raise ValueError(f"{name} cannot be among ray_options: the collector runs and ends its actors itself")
        if "placement_group" not in ray_options:
            ray_options.setdefault("scheduling_strategy", "SPREAD")
        # On a plain object, so that the pipes after this one do not take `pipe` for a part of their own process.
        self._pool = ActorPool(pipe, self.num_actors, max_restarts, ray_options)
        weakref.finalize(self, self._pool.kill)

    def close(self) -> None:
        """Close the envs and end the actors. A pass that another thread is in ends too."""
        self.close_own()

    def close_own(self) -> None:
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, object]:
        if torch_is_traversing():
            return {}
        raise TypeError("a RayCollector cannot be copied to another process: give it more actors instead")

    def inner_pipeline(self) -> object:
        return self._pool.pipe

    def count_copies(self) -> int:
        return self.num_actors

    def has_split_episodes(self) -> bool:
        return self._pool.has_split_episodes

    # The hooks of a node

    def begin_pass(self, restart: bool) -> None:
        while self.outlet.ready:  # which the pool counts against the new pass
            self._pool.put_back(self.outlet.ready.pop())
        self._pool.begin(restart)
        self.outlet.is_drained = False

    def next_item(self) -> object:
        return self._pool.next_item()

    def has_limit(self) -> bool:
        return has_limits(self._pool.runner.root)

    def item_kind(self) -> ItemKind:
        return self._pool.runner.root.item_kind()

    def state_dict(self) -> NoReturn:
        raise TypeError("a RayCollector has no state dict: its envs are in the actors")
