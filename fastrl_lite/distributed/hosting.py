"""The proxy through which any process of a Ray cluster uses a store in a named actor.

A long read is made of short calls, since one long call would go on taking rows for a reader that has died. Rows that
those calls took, but that the read cannot return, stay in the proxy for its next read.
"""

import contextlib
import functools
import inspect
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from fastrl_lite._arguments import check_int
from fastrl_lite.data import StepBatch
from fastrl_lite.data.convert import RowsLike, to_rows
from fastrl_lite.data.step import gamma_of
from fastrl_lite.distributed.connection import connected_ray
from fastrl_lite.distributed.store_host import Answer, HostClient, StoreHost
from fastrl_lite.errors import StoreClosed
from fastrl_lite.places import Reach, Tasks
from fastrl_lite.stores import SQLStorage, SQLTaskStorage, Storage
from fastrl_lite.stores.base import deadline_of
from fastrl_lite.stores.fields import gammas_differ, has_python_floats

ReadResult = StepBatch | Tasks

_CALL_SECONDS = 0.5  # the longest that one call waits for rows


def host(
    kind: type[Storage], args: tuple[object, ...], kwargs: Mapping[str, object], actor_name: str
) -> "HostedStorage":
    """A proxy of `kind(*args, **kwargs)`, which the first caller with this `actor_name` builds, on its own node."""
    if not isinstance(actor_name, str):
        raise TypeError(f"actor_name must be a string, not {actor_name!r}")
    if not actor_name:
        raise ValueError("actor_name is empty")
    inspect.signature(kind).bind_partial(*args, **kwargs)  # a misspelt argument starts no actor
    namespace = connected_ray().get_runtime_context().namespace
    client = HostClient(actor_name, namespace, description=f"{kind.__name__}(hosted as {actor_name!r})")
    client.start_actor()
    location = client.send(StoreHost.open, kind, args, kwargs, os.getcwd()).wait()
    return HostedStorage(kind, client, location)


@Storage.register
class HostedStorage:
    """A proxy of a store in a Ray actor, as `get_wrapper` returns. It has the store's methods, and can be pickled."""

    reach = Reach.NETWORK
    shares_reads = True

    def __init__(self, kind: type[Storage], client: HostClient, location: str | None) -> None:
        self.location = location
        self.ends_when_closed = kind.ends_when_closed
        self._kind = kind
        self._client = client
        self._leftovers: deque[ReadResult] = deque()

    def write(self, rows: RowsLike) -> None:
        """Write these rows to the hosted store, as its own `write` does."""
        rows = list(rows) if isinstance(rows, Iterator) else rows
        # Packed rows are cheaper to send, but only the store knows which dtype Python's floats should take.
        if not issubclass(self._kind, SQLTaskStorage) and not has_python_floats(rows):
            packed = to_rows(rows)
            rows = [] if packed is None else StepBatch.from_rows(packed)
        self._use("write", rows)

    def read(self, batch_size: int, timeout: float | None = 0, *args: object, **kwargs: object) -> ReadResult:
        """Take up to `batch_size` rows, waiting up to `timeout` seconds, as the hosted store's `read` does."""
        size = check_int("batch_size", batch_size)
        deadline = deadline_of(timeout)

        def ask(count: int, seconds: float) -> Answer[ReadResult]:
            return self._client.send(StoreHost.use, "read", count, seconds, *args, **kwargs)

        parts: list[ReadResult] = []
        try:
            self._gather(parts, size, deadline, ask)
        except BaseException as error:
            has_reached_the_end = parts and isinstance(error, StoreClosed)
            if not has_reached_the_end:
                self._leftovers.extendleft(reversed(parts))
                raise
        return _join(parts)

    def scan(self, batch_size: int) -> Iterator[ReadResult]:
        """Give every row, up to `batch_size` at a time, and consume none."""
        return self._scan_batches(self._client.send(StoreHost.start_scan, batch_size).wait())

    def __getattr__(self, name: str) -> Any:
        if name == "name" and issubclass(self._kind, SQLStorage):
            return self._use(name)
        if name.startswith("_") or not hasattr(self._kind, name):
            raise AttributeError(f"a hosted store has no attribute {name!r}")
        if name == "put_batch":
            return self.write
        if name == "get_batch":
            return self.read
        member = getattr(self._kind, name)
        if inspect.ismethod(member):
            return member  # a class method, which needs no store
        if callable(member):
            return functools.partial(self._use, name)
        return self._use(name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return self._client.description

    def __reduce__(self) -> tuple[object, ...]:
        return HostedStorage, (self._kind, self._client, self.location)

    def _use(self, name: str, /, *args: object, **kwargs: object) -> object:
        return self._client.send(StoreHost.use, name, *args, **kwargs).wait()

    def _gather(
        self, parts: list[ReadResult], wanted: int, deadline: float, ask: Callable[[int, float], Answer[ReadResult]]
    ) -> None:
        """Add up to `wanted` rows of like fields to `parts`. If none came, add the store's own empty batch."""
        while wanted > 0:
            try:
                batch, has_stopped = self._leftovers.popleft(), False
            except IndexError:  # not tested beforehand, since threads may share a proxy
                batch, has_stopped = self._call_read(wanted, deadline, ask)
            if len(batch) and parts and not _can_follow(batch, parts):
                self._leftovers.appendleft(batch)
                return
            if len(batch) > wanted:
                self._leftovers.appendleft(batch[wanted:])
                batch = batch[:wanted]
            if len(batch) or (has_stopped and not parts):
                parts.append(batch)
            if has_stopped:
                return
            wanted -= len(batch)

    def _call_read(
        self, wanted: int, deadline: float, ask: Callable[[int, float], Answer[ReadResult]]
    ) -> tuple[ReadResult, bool]:
        """One short call's rows, and whether the whole read stops here: time is up, or the store did not wait."""
        began = time.monotonic()
        seconds = min(max(0, deadline - began), _CALL_SECONDS)
        answer = ask(wanted, seconds)
        try:
            batch = answer.wait()
        except KeyboardInterrupt:  # the store takes the rows all the same
            with contextlib.suppress(Exception):
                self._leftovers.append(answer.wait())
            raise
        returned_early = time.monotonic() - began < seconds
        return batch, seconds == 0 or returned_early

    def _scan_batches(self, number: int) -> Iterator[ReadResult]:
        try:
            while True:
                batch = self._client.send(StoreHost.continue_scan, number).wait()
                if batch is None:
                    return
                yield batch
        finally:
            with contextlib.suppress(Exception):  # the host or Ray may be gone
                self._client.send(StoreHost.end_scan, number)


def _can_follow(batch: ReadResult, parts: list[ReadResult]) -> bool:
    if isinstance(batch, StepBatch) and isinstance(parts[0], StepBatch):
        if any(gammas_differ(batch.merged_gamma, gamma_of(part)) for part in parts):
            return False
        return set(batch.list_leaves()) == set(parts[0].list_leaves())
    return True  # tasks need not be alike


def _join(parts: list[ReadResult]) -> ReadResult:
    if len(parts) == 1:
        return parts[0]
    batches = [part for part in parts if isinstance(part, StepBatch)]
    if batches:
        return StepBatch.cat(batches)
    return [task for part in parts if isinstance(part, list) for task in part]
