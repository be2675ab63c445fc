"""Queues of batches for asyncio. `QueueStorage` drives the same queues from threads."""

import asyncio
import contextlib
import dataclasses
import itertools
import math
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any

from fastrl_lite._arguments import check_float, check_int
from fastrl_lite.data.batch import StepBatch
from fastrl_lite.data.packing import Packed
from fastrl_lite.errors import StoreClosed
from fastrl_lite.stores.base import lowest_version, pack
from fastrl_lite.stores.priority import make_priority_fn
from fastrl_lite.stores.ranking import Item, Ranking


class _Done(Coroutine[Any, Any, None]):
    """The result of a call that has already had its effect, so that awaiting it is optional."""

    def send(self, value: Any) -> None:
        raise StopIteration

    def throw(self, error: Any, *rest: Any) -> None:
        raise error

    def close(self) -> None:
        pass

    def __await__(self) -> Any:
        return iter(())


class QueueBuffer(ABC):
    """A bounded queue whose items are batches. It keeps a copy of each."""

    def __init__(self, capacity: int) -> None:
        self.capacity = check_int("capacity", capacity)
        self.min_model_version = 0
        self._ranking, self._serials = Ranking(), itertools.count()
        self._cooling: deque[tuple[float, Item]] = deque()  # (when it returns, item)
        self._drops = {"full": 0, "stale": 0, "refused": 0}
        self._closed = False
        self._changed = threading.Condition()  # guards all of the above
        self._sleepers: set[asyncio.Future[None]] = set()

    @staticmethod
    def get_queue(
        capacity: int,
        priority_fn: Any = None,
        priority_fn_args: Mapping[str, Any] | None = None,
        reuse_cooldown_time: float | None = None,
    ) -> "QueueBuffer":
        """An `AsyncPriorityQueue` if there is a `priority_fn`, and otherwise an `AsyncQueue`."""
        if priority_fn is not None:
            return AsyncPriorityQueue(capacity, reuse_cooldown_time, priority_fn, priority_fn_args)
        if priority_fn_args or reuse_cooldown_time is not None:
            raise ValueError("priority_fn_args and reuse_cooldown_time need a priority_fn, such as 'linear_decay'")
        return AsyncQueue(capacity)

    async def put(self, batch: Any) -> None:
        """Add a batch. Raises `StoreClosed` once the queue is closed."""
        item = self._new_item(pack(batch))

        def attempt() -> bool:
            if ready := self._accepts(item):
                self._insert(item)
            return ready

        await self._retry(attempt)

    async def get(self) -> StepBatch:
        """Wait for the next batch. Raises `StoreClosed` once the queue is closed and drained."""

        def attempt() -> Packed | None:
            if self._ranking:
                self._finish(item := self._ranking.best())
                return item.packed
            if self._closed:
                raise StoreClosed("the queue is closed, and all of it has been read")
            return None

        return StepBatch._wrap(await self._retry(attempt))

    def qsize(self) -> int:
        """The number of batches that can be read now."""
        with self._changed:
            self._return_cooled()
            return len(self._ranking)

    def set_min_model_version(self, min_model_version: int) -> Awaitable[None]:
        """Discard batches older than this, now and as they arrive. Awaiting the result is optional."""
        with self._changed:
            self.min_model_version = check_int("min_model_version", min_model_version, least=-(2**63))
            self._discard_older(self.min_model_version)
        return _Done()

    def close(self) -> Awaitable[None]:
        """Refuse more batches and wake all waiters; what is queued can still be read. Awaiting is optional."""
        with self._changed:
            self._return_cooled()
            self._cooling.clear()
            self._closed = True
            self._wake()
        return _Done()

    def stopped(self) -> bool:
        """Whether the queue is closed and drained."""
        return self._closed and not self._ranking

    @property
    def dropped(self) -> int:
        """The number of batches that were discarded."""
        return sum(self._drops.values())

    def drop_counts(self) -> dict[str, int]:
        """Discarded batches by cause: the queue was `full`, they were `stale`, or `refused` by `priority_fn`."""
        return dict(self._drops)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self._ranking)} of {self.capacity} batches, {self.dropped} dropped)"

    @abstractmethod
    def _has_room(self) -> bool:
        """Whether a put can go ahead without waiting."""

    def _rank(self, item: Item) -> bool:
        """Set the item's priority, and say whether it belongs in the queue."""
        return True

    def _new_item(self, packed: Packed | None) -> Item | None:
        if packed is None:
            return None
        item = Item(packed, lowest_version(packed))
        item.reusable = self._rank(item)
        return item

    # The methods below are called with `_changed` held, `_retry` apart.

    def _accepts(self, item: Item | None) -> bool:
        if self._closed:
            raise StoreClosed("the queue is closed, and takes no more batches")
        return item is None or self._has_room()

    def _insert(self, item: Item | None) -> None:
        if item is None:
            return
        if not item.reusable:
            self._drops["refused"] += 1
            return
        item.serial = next(self._serials)
        self._ranking.add(item)
        self._discard_older(self.min_model_version)
        if len(self._ranking) > self.capacity:
            self._make_room()
        self._wake()

    def _make_room(self) -> None:  # noqa: B027
        """Called when the queue holds more than its capacity."""

    def _finish(self, item: Item) -> None:
        """Take out an item that has been read to its last row."""
        self._ranking.remove(item)
        self._wake()

    def _discard_older(self, version: int) -> None:
        while version > 0 and self._ranking and (item := self._ranking.stalest()).version < version:
            self._ranking.remove(item)
            self._drops["stale"] += 1
            self._wake()

    def _return_cooled(self) -> None:
        while self._cooling and self._cooling[0][0] <= time.monotonic():
            self._insert(self._cooling.popleft()[1])

    def _longest_sleep(self) -> float:
        return min(self._cooling[0][0] - time.monotonic(), 3600) if self._cooling else 3600

    def _wake(self) -> None:
        self._changed.notify_all()
        while self._sleepers:
            sleeper = self._sleepers.pop()
            with contextlib.suppress(RuntimeError):  # its loop has closed
                sleeper.get_loop().call_soon_threadsafe(sleeper.set_result, None)

    async def _retry(self, attempt: Callable[[], Any]) -> Any:
        # Nothing is held across an await, so a cancelled call loses nothing.
        while True:
            with self._changed:
                self._return_cooled()
                if result := attempt():
                    return result
                self._sleepers.add(sleeper := asyncio.get_running_loop().create_future())
                longest = self._longest_sleep()
            try:
                await asyncio.wait([sleeper], timeout=longest)
            finally:
                with self._changed:
                    self._sleepers.discard(sleeper)


class AsyncQueue(QueueBuffer):
    """First in, first out. `put` waits while the queue is full."""

    def _has_room(self) -> bool:
        return len(self._ranking) < self.capacity


class AsyncPriorityQueue(QueueBuffer):
    """Highest priority first, and oldest first among equals. When full it drops the lowest, perhaps the newcomer.

    With `reuse_cooldown_time`, a batch returns that many seconds after each `get`, while `priority_fn` keeps it.
    """

    def __init__(
        self,
        capacity: int,
        reuse_cooldown_time: float | None = None,
        priority_fn: Any = "linear_decay",
        priority_fn_args: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(capacity)
        cooldown = reuse_cooldown_time
        self.reuse_cooldown_time = None if cooldown is None else check_float("reuse_cooldown_time", cooldown)
        self.priority_fn = make_priority_fn(priority_fn, priority_fn_args)

    @property
    def priority_groups(self) -> dict[float, list[StepBatch]]:
        """A snapshot of the queued batches by priority, lowest first; in each group the oldest is first."""
        with self._changed:
            self._return_cooled()
            groups = itertools.groupby(self._ranking.best_first(), lambda item: item.priority)
            return dict(reversed([(key, [StepBatch._wrap(item.packed) for item in group]) for key, group in groups]))

    def _has_room(self) -> bool:
        return True

    def _make_room(self) -> None:
        self._ranking.remove(self._ranking.worst())
        self._drops["full"] += 1

    def _rank(self, item: Item) -> bool:
        result = self.priority_fn(StepBatch._wrap(item.packed), item.use_count)
        try:
            priority, keep = result
            item.priority = float(priority)
        except (TypeError, ValueError):
            raise TypeError(f"priority_fn must return (priority, put_into_queue), not {result!r}") from None
        if math.isnan(item.priority):
            raise ValueError("priority_fn gave the priority NaN, which cannot be ranked")
        return bool(keep)

    def _finish(self, item: Item) -> None:
        if self.reuse_cooldown_time is not None and item.reusable and not self._closed:
            again = dataclasses.replace(item, use_count=item.use_count + 1, start=0)
            if self._rank(again):
                self._cooling.append((time.monotonic() + self.reuse_cooldown_time, again))
        super()._finish(item)
