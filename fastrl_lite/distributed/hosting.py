"""A store in a named Ray actor, and the proxy through which any process of the cluster uses it."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import os
import pickle
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import cloudpickle

from fastrl_lite._arguments import check_int
from fastrl_lite.data import StepBatch
from fastrl_lite.distributed.connection import connected_ray, this_node
from fastrl_lite.errors import StorageError, StoreClosed
from fastrl_lite.places import Reach
from fastrl_lite.stores import QueueStorage, SQLStorage, SQLTaskStorage, Storage
from fastrl_lite.stores.base import deadline_of, pack

_UNLIMITED = 10**6  # calls at once; at any limit that can be reached, waiting readers would shut the writers out
_WAIT_SECONDS = 0.5  # of one call. A longer one would go on taking rows for a reader that has died.

_hosts: dict[str, Any] = {}  # Ray would end an actor with its first handle, whoever else still used its name


def host(cls: type[Storage], args: tuple[Any, ...], kwargs: dict[str, Any], actor_name: str) -> "HostedStorage":
    """A proxy of `cls(*args, **kwargs)`, which the first caller with this `actor_name` builds, on its own node."""
    if not isinstance(actor_name, str):
        raise TypeError(f"actor_name must be a string, not {actor_name!r}")
    if not actor_name:
        raise ValueError("actor_name is empty")
    inspect.signature(cls).bind_partial(*args, **kwargs)
    ray = connected_ray()
    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(this_node(), soft=False)
    options = {"get_if_exists": True, "num_cpus": 0, "max_concurrency": _UNLIMITED, "scheduling_strategy": here}
    actor = ray.remote(_Host).options(name=actor_name, **options).remote()
    if not hasattr(actor, "call_store"):
        raise ValueError(f"actor_name {actor_name!r} is taken by an actor that hosts no store")
    _hosts.setdefault(actor._actor_id.hex(), actor)
    proxy = HostedStorage(cls, actor_name, ray.get_runtime_context().namespace, None)
    proxy._actor = actor
    proxy.location = proxy._call("_open", cls, args, kwargs, os.getcwd())
    return proxy


class _Host:
    """Runs each call in a thread of its own. Calls and answers are bytes, which pin nothing in the object store."""

    def __init__(self) -> None:
        self._threads, self._opening = ThreadPoolExecutor(_UNLIMITED), threading.Lock()
        self._store: Any = None
        self._arguments: dict[str, Any] = {}
        self._scans: dict[int, Iterator[Any]] = {}
        self._scan_numbers = itertools.count()

    async def call_store(self, request: bytes) -> bytes:
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._answer, request)

    def _answer(self, request: bytes) -> bytes:
        try:
            name, args, kwargs = pickle.loads(request)
            member = getattr(self if name.startswith("_") else self._store, name)
            return cloudpickle.dumps((member(*args, **kwargs) if callable(member) else member, None))
        except Exception as error:
            return cloudpickle.dumps((None, error))

    def _open(self, cls: type[Storage], args: tuple[Any, ...], kwargs: dict[str, Any], directory: str) -> str | None:
        bound = inspect.signature(cls).bind_partial(*args, **kwargs)
        with self._opening:
            store = self._store
            # A closed queue stays closed: that is how its readers learn of the end.
            if store is None or (store._closed and not isinstance(store, QueueStorage)):
                os.chdir(directory)
                self._store = cls(*args, **kwargs)
                bound.apply_defaults()
                self._arguments = bound.arguments
            elif type(store).__qualname__ != cls.__qualname__:
                raise ValueError(f"actor_name is taken by a {type(store).__name__}")
            for name, value in bound.arguments.items():
                if _comparable(value) != _comparable(self._arguments.get(name)):
                    raise ValueError(f"actor_name is taken by a {cls.__name__} with another {name}")
            return self._store.location

    def _start_scan(self, batch_size: int) -> int:
        self._scans[number := next(self._scan_numbers)] = self._store.scan(batch_size)
        return number

    def _next_of_scan(self, number: int) -> Any:
        return next(self._scans[number], None)

    def _end_scan(self, number: int) -> None:
        del self._scans[number]


def _comparable(value: Any) -> Any:
    """Functions and objects arrive as copies, so only their names can be compared."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, dict):
        return {key: _comparable(part) for key, part in value.items()}
    return getattr(value, "__qualname__", type(value).__qualname__) if hasattr(value, "__dict__") else value


@Storage.register
class HostedStorage:
    """Has the methods of the store that it stands for, and pickles as a handle to the same one."""

    reach = Reach.NETWORK
    shares_reads = True

    def __init__(self, kind: type[Storage], actor_name: str, namespace: str, location: str | None) -> None:
        self._kind, self._actor_name, self._namespace, self.location = kind, actor_name, namespace, location
        self.ends_when_closed = kind.ends_when_closed
        self._actor: Any = None
        self._unread: deque[Any] = deque()  # rows that a read had taken when it was interrupted

    def write(self, rows: Any) -> None:
        """As the store's `write`."""
        if issubclass(self._kind, SQLTaskStorage):
            self._call("write", list(rows) if isinstance(rows, Iterator) else rows)
        else:
            self._call("write", [] if (packed := pack(rows)) is None else StepBatch._wrap(packed))

    def read(self, batch_size: int, timeout: float | None = 0, *args: Any, **kwargs: Any) -> Any:
        """As the store's `read`."""
        wanted, deadline = check_int("batch_size", batch_size), deadline_of(timeout)
        parts: list[Any] = []
        try:
            while True:
                began = time.monotonic()
                wait = min(max(0, deadline - began), _WAIT_SECONDS)
                try:
                    rows, stopped_early = self._unread.popleft(), False
                except IndexError:
                    rows = self._take(wanted, wait, *args, **kwargs)
                    stopped_early = not wait or time.monotonic() - began < wait
                if len(rows) and parts and _fields(rows) != _fields(parts[0]):
                    self._unread.appendleft(rows)
                    break
                if len(rows) > wanted:
                    self._unread.appendleft(rows[wanted:])
                parts += [rows[:wanted]] if len(rows) else []
                if (wanted := wanted - len(rows)) <= 0 or stopped_early:
                    break
        except BaseException as error:
            if not (parts and isinstance(error, StoreClosed)):
                self._unread.extendleft(reversed(parts))
                raise
        if len(parts) < 2:
            return parts[0] if parts else rows
        return list(itertools.chain(*parts)) if isinstance(parts[0], list) else StepBatch.cat(parts)

    def scan(self, batch_size: int) -> Iterator[Any]:
        """As the store's `scan`."""
        number = self._call("_start_scan", batch_size)

        def pages() -> Iterator[Any]:
            try:
                while (rows := self._call("_next_of_scan", number)) is not None:
                    yield rows
            finally:
                with contextlib.suppress(Exception):  # the host or Ray may be gone
                    self._send("_end_scan", number)

        return pages()

    def __getattr__(self, name: str) -> Any:
        if name == "name" and issubclass(self._kind, SQLStorage):
            return self._call(name)
        if name.startswith("_") or not hasattr(self._kind, name):
            raise AttributeError(f"a hosted store has no attribute {name!r}")
        if name in ("put_batch", "get_batch"):
            return self.write if name == "put_batch" else self.read
        member = getattr(self._kind, name)
        if inspect.ismethod(member):
            return member  # of the class, not of this store
        return functools.partial(self._call, name) if callable(member) else self._call(name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{self._kind.__name__}(hosted as {self._actor_name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return HostedStorage, (self._kind, self._actor_name, self._namespace, self.location)

    def _take(self, *args: Any, **kwargs: Any) -> Any:
        answer = self._send("read", *args, **kwargs)
        try:
            return self._receive(answer)
        except KeyboardInterrupt:
            with contextlib.suppress(Exception):
                self._unread.append(self._receive(answer))
            raise

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._receive(self._send(name, *args, **kwargs))

    def _send(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        ray = connected_ray()
        if self._actor is None:
            try:
                self._actor = ray.get_actor(self._actor_name, self._namespace)
            except ValueError:
                raise StorageError(f"{self!r} is out of reach: no actor has that name") from None
        return self._actor.call_store.remote(cloudpickle.dumps((name, args, kwargs)))

    def _receive(self, answer: Any) -> Any:
        ray = connected_ray()
        try:
            result, error = pickle.loads(ray.get(answer))
        except ray.exceptions.RayError as death:
            raise StorageError(f"{self!r} is out of reach: its actor has ended ({type(death).__name__})") from death
        if error is not None:
            raise error
        return result


def _fields(rows: Any) -> Any:
    return None if isinstance(rows, list) else set(rows._leaves())
