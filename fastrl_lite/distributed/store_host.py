"""The Ray actor that holds a store, and the way to call it.

A call is a method of `StoreHost` with its arguments. Calls and answers travel as bytes, which pin nothing in Ray's
object store, and an error comes back as itself, not wrapped by Ray.
"""

import asyncio
import inspect
import itertools
import os
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar

import cloudpickle

from fastrl_lite.data import StepBatch
from fastrl_lite.distributed.connection import connected_ray, this_node
from fastrl_lite.errors import StorageError
from fastrl_lite.places import Tasks
from fastrl_lite.stores import Storage

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_UNLIMITED = 10**6  # calls at once; at any limit that can be reached, waiting readers would shut the writers out

_kept_actors: "set[ActorHandle]" = set()  # Ray would end an actor with its first handle, whoever else used its name


class StoreHost:
    """One store and its scans in progress, inside the actor."""

    def __init__(self) -> None:
        self._opening = threading.Lock()
        self._store: Storage | None = None
        self._arguments: dict[str, object] = {}  # that the store was built with, defaults included
        self._scans: dict[int, Iterator[StepBatch | Tasks]] = {}
        self._scan_numbers = itertools.count()

    def open(
        self, kind: type[Storage], args: tuple[object, ...], kwargs: Mapping[str, object], directory: str
    ) -> str | None:
        """Build the store, or check that it is the one that the caller means. Returns its location."""
        bound = inspect.signature(kind).bind_partial(*args, **kwargs)
        with self._opening:
            store = self._store
            # A closed queue stays closed: that is how its readers learn of the end.
            if store is None or (store.was_closed() and not store.ends_when_closed):
                os.chdir(directory)  # so that a relative path means what it does to the caller
                store = self._store = kind(*args, **kwargs)
                bound.apply_defaults()
                self._arguments = bound.arguments
            elif type(store).__qualname__ != kind.__qualname__:
                raise ValueError(f"actor_name is taken by a {type(store).__name__}")
            for name, value in bound.arguments.items():
                if _comparable(value) != _comparable(self._arguments.get(name)):
                    raise ValueError(f"actor_name is taken by a {kind.__name__} with another {name}")
            return store.location

    def use(self, name: str, /, *args: object, **kwargs: object) -> Any:
        """Call the store's method of this name, or read its attribute."""
        member = getattr(self._opened_store(), name)
        return member(*args, **kwargs) if callable(member) else member

    def start_scan(self, batch_size: int) -> int:
        number = next(self._scan_numbers)
        self._scans[number] = self._opened_store().scan(batch_size)
        return number

    def continue_scan(self, number: int) -> StepBatch | Tasks | None:
        return next(self._scans[number], None)

    def end_scan(self, number: int) -> None:
        del self._scans[number]

    def _opened_store(self) -> Storage:
        if self._store is None:
            raise StorageError("the actor hosts no store yet: call get_wrapper")
        return self._store


def _comparable(value: object) -> object:
    """Functions and objects arrive as copies, so only their names can be compared."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, dict):
        return {key: _comparable(part) for key, part in value.items()}
    if inspect.isclass(value) or inspect.isroutine(value):
        return value.__qualname__
    return type(value).__qualname__ if hasattr(value, "__dict__") else value


class _StoreActor:
    """Runs each call in a thread of its own, since a store's methods block."""

    def __init__(self) -> None:
        self._host = StoreHost()
        self._threads = ThreadPoolExecutor(_UNLIMITED)

    async def call_store(self, request: bytes) -> bytes:
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._answer, request)

    def _answer(self, request: bytes) -> bytes:
        try:
            method, args, kwargs = pickle.loads(request)
            return cloudpickle.dumps((method(self._host, *args, **kwargs), None))
        except Exception as error:
            return cloudpickle.dumps((None, error))


class Answer(Generic[Result]):
    """What a call will give. It can be waited for again after an interrupt."""

    def __init__(self, reference: "ObjectRef[bytes]", description: str) -> None:
        self._reference = reference
        self._description = description

    def wait(self) -> Result:
        ray = connected_ray()
        try:
            result, error = pickle.loads(ray.get(self._reference))
        except ray.exceptions.RayError as death:
            cause = f"its actor has ended ({type(death).__name__})"
            raise StorageError(f"{self._description} is out of reach: {cause}") from death
        if error is not None:
            raise error
        return result


class HostClient:
    """Calls the host of a name. It pickles as that name, and a copy finds the actor when it is first used."""

    def __init__(self, actor_name: str, namespace: str, description: str) -> None:
        self.description = description  # of the store, for errors
        self._actor_name = actor_name
        self._namespace = namespace
        self._actor: ActorHandle | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return HostClient, (self._actor_name, self._namespace, self.description)

    def start_actor(self) -> None:
        """Start the actor on this node, unless there is one of this name."""
        ray = connected_ray()
        on_this_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(this_node(), soft=False)
        actor_class = ray.remote(_StoreActor).options(
            name=self._actor_name,
            get_if_exists=True,
            num_cpus=0,
            max_concurrency=_UNLIMITED,
            scheduling_strategy=on_this_node,
        )
        actor = actor_class.remote()
        if not hasattr(actor, "call_store"):
            raise ValueError(f"actor_name {self._actor_name!r} is taken by an actor that hosts no store")
        _kept_actors.add(actor)
        self._actor = actor

    def send(
        self,
        method: Callable[Concatenate[StoreHost, Arguments], Result],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Answer[Result]:
        request = cloudpickle.dumps((method, args, kwargs))
        return Answer(self._find_actor().call_store.remote(request), self.description)

    def _find_actor(self) -> "ActorHandle":
        ray = connected_ray()
        if self._actor is None:
            try:
                self._actor = ray.get_actor(self._actor_name, self._namespace)
            except ValueError:
                raise StorageError(f"{self.description} is out of reach: no actor has that name") from None
        return self._actor
