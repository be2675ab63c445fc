"""The one queue of batches, which `QueueStorage` offers to threads and `QueueBuffer` to asyncio.

One condition guards all state, and every change wakes every waiter, thread or coroutine. There is no timer: each call
first brings back the items whose cooldown is over, and no waiter sleeps past the next cooldown's end.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from fastrl_lite import _interrupts
from fastrl_lite._arguments import check_float, check_int
from fastrl_lite.data.batch import StepBatch
from fastrl_lite.data.merged import joint_gamma
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.errors import StoreClosed
from fastrl_lite.stores.fields import fit_next_step_n, gammas_differ, lowest_version
from fastrl_lite.stores.queues.priority import PriorityLike, Ranker, make_priority_fn
from fastrl_lite.stores.queues.ranking import Item, Ranking

Result = TypeVar("Result")

_LONGEST_SLEEP_SECONDS = 3600  # a lock cannot wait for infinity
_DRAINED = "the queue is closed, and all of it has been read"


@dataclasses.dataclass
class PriorityPolicy:
    """What makes a queue a priority queue."""

    priority_fn: Ranker
    reuse_cooldown_time: float | None

    @staticmethod
    def from_arguments(
        priority_fn: PriorityLike, priority_fn_args: Mapping[str, object] | None, reuse_cooldown_time: float | None
    ) -> "PriorityPolicy":
        if reuse_cooldown_time is not None:
            reuse_cooldown_time = check_float("reuse_cooldown_time", reuse_cooldown_time)
        return PriorityPolicy(make_priority_fn(priority_fn, priority_fn_args), reuse_cooldown_time)

    def rank(self, item: Item) -> None:
        """Ask the priority function about an item, and note its answer there."""
        answer = self.priority_fn(StepBatch.from_rows(item.rows), item.use_count)
        try:
            priority, wanted = answer
            item.priority = float(priority)
        except (TypeError, ValueError):
            raise TypeError(f"priority_fn must return (priority, put_into_queue), not {answer!r}") from None
        if math.isnan(item.priority):
            raise ValueError("priority_fn gave the priority NaN, which cannot be ranked")
        item.wanted = bool(wanted)


def refuse_priority_options(priority_fn_args: Mapping[str, object] | None, reuse_cooldown_time: float | None) -> None:
    """The check on the arguments of a queue with no priority function."""
    if priority_fn_args or reuse_cooldown_time is not None:
        raise ValueError("priority_fn_args and reuse_cooldown_time need a priority_fn, such as 'linear_decay'")


class _Cooling(NamedTuple):
    returns_at: float
    item: Item


class QueueCore:
    """Up to `capacity` batches. With no `policy` a writer waits for room; with one, the worst batch is dropped."""

    def __init__(self, capacity: int, policy: PriorityPolicy | None = None) -> None:
        self.capacity = check_int("capacity", capacity)
        self.policy = policy
        self.min_model_version = 0
        self._changed = threading.Condition()
        self._sleepers: set[asyncio.Future[None]] = set()  # one for each waiting coroutine
        self._ranking = Ranking()
        self._serials = itertools.count()
        self._cooling: deque[_Cooling] = deque()
        self._drops = {"full": 0, "stale": 0, "refused": 0}
        self._last_schema: Schema | None = None  # of the latest batch
        self._gamma: float | None = None  # no batch that is held has another
        self._closed = False
        self._is_recording = False  # a batch has been accepted but is not queued yet, so the queue is not drained

    def new_item(self, rows: Rows | None) -> Item | None:
        """Rows made ready for a put. It takes no lock, since a priority function may be slow."""
        if rows is None:
            return None
        item = Item(fit_next_step_n(rows, self._last_schema), lowest_version(rows))
        if self.policy is not None:
            self.policy.rank(item)
        return item

    def put(self, item: Item | None, record: Callable[[StepBatch], None] | None = None) -> None:
        """Wait for room and add `item`, once `record` has taken it without an error. Calls must not overlap."""
        with self._changed:
            while not self._accepts(item):
                _interrupts.check()  # a sink holds Ctrl-C back for as long as a write takes
                self._changed.wait(_interrupts.OVERDUE_SECONDS)
            self._return_cooled()
            if item is None:
                return
            if record is None:
                self._insert(item)
                return
            self._is_recording = True
        was_recorded = False
        try:
            record(StepBatch.from_rows(item.rows))  # outside the lock, so that readers do not wait for a disk
            was_recorded = True
        finally:
            with self._changed:
                self._is_recording = False
                if was_recorded:
                    self._insert(item)
                self._wake()

    def take_rows(self, count: int, deadline: float, min_model_version: int) -> Rows | None:
        """Wait until `deadline` for `count` rows, and stop early where the fields or the gamma change."""
        finished: list[Item] = []
        with self._changed:
            try:
                parts = self._gather(count, deadline, min_model_version, finished)
            except BaseException:  # Ctrl-C while waiting loses no rows
                for item in finished:
                    self._ranking.add(dataclasses.replace(item, reusable=False))  # its reuse is already under way
                self._wake()
                raise
        return Rows.join(parts) if parts else None

    async def put_async(self, item: Item | None) -> None:
        """Wait for room and add `item`."""

        def attempt() -> bool | None:
            if not self._accepts(item):
                return None
            if item is not None:
                self._insert(item)
            return True

        await self._retry(attempt)

    async def take_batch_async(self) -> Rows:
        """Wait for the next batch, and take all of it."""

        def attempt() -> Rows | None:
            if self._ranking:
                item = self._ranking.best()
                self._finish(item)
                return item.rows
            if self._closed:
                raise StoreClosed(_DRAINED)
            return None

        return await self._retry(attempt)

    def size(self) -> int:
        """The number of batches that can be read now."""
        with self._changed:
            self._return_cooled()
            return len(self._ranking)

    def snapshot(self) -> list[tuple[float, Rows]]:
        """The priority and the unread rows of each batch, in the order that reads would give them."""
        with self._changed:
            self._return_cooled()
            return [(item.priority, item.rows[item.rows_read :]) for item in self._ranking.best_first()]

    def set_min_model_version(self, version: int) -> None:
        with self._changed:
            self.min_model_version = version
            self._discard_older(version)

    def close(self) -> None:
        with self._changed:
            self._return_cooled()
            self._cooling.clear()
            self._closed = True
            self._wake()

    def is_drained(self) -> bool:
        """Whether nothing more will ever be read."""
        return self._closed and not self._ranking and not self._is_recording

    def drop_counts(self) -> dict[str, int]:
        return dict(self._drops)

    def summary(self) -> str:
        return f"{len(self._ranking)} of {self.capacity} batches, {sum(self._drops.values())} dropped"

    async def _retry(self, attempt: Callable[[], Result | None]) -> Result:
        """Call `attempt` after each change until it gives something. A cancelled call has taken nothing."""
        while True:
            with self._changed:
                self._return_cooled()
                result = attempt()
                if result is not None:
                    return result
                sleeper = asyncio.get_running_loop().create_future()
                self._sleepers.add(sleeper)
                longest_sleep = self._longest_sleep()
            try:
                await asyncio.wait([sleeper], timeout=longest_sleep)
            finally:
                with self._changed:
                    self._sleepers.discard(sleeper)

    # The methods below are called with `_changed` held.

    def _gather(self, count: int, deadline: float, min_model_version: int, finished: list[Item]) -> list[Rows]:
        # Items leave the queue as they are read, so that a read larger than the queue can still be filled.
        parts: list[Rows] = []
        gamma = None  # the queue may empty during the read, and then take another
        while count:
            self._return_cooled()
            self._discard_older(min_model_version)
            if self._ranking:
                item = self._ranking.best()
                schema = item.rows.schema
                if parts and (not schema.same_fields(parts[0].schema) or gammas_differ(schema.gamma, gamma)):
                    break
                gamma = schema.gamma if gamma is None else gamma
                part = self._read_from(item, count, finished)
                parts.append(part)
                count -= len(part)
            elif self.is_drained():
                if not parts:
                    raise StoreClosed(_DRAINED)
                break
            else:
                seconds_left = deadline - time.monotonic()
                if seconds_left <= 0:
                    break
                self._changed.wait(min(seconds_left, self._longest_sleep()))
        return parts

    def _read_from(self, item: Item, count: int, finished: list[Item]) -> Rows:
        """The next `count` rows of an item, or all that it has left, in which case it joins `finished`."""
        start = item.rows_read
        if start + count < len(item.rows):
            item.rows_read += count
            return item.rows[start : start + count]
        self._finish(item)
        finished.append(item)
        return item.rows[start:] if start else item.rows

    def _accepts(self, item: Item | None) -> bool:
        """Whether a put can go ahead without waiting. One that never can is an error."""
        if self._closed:
            raise StoreClosed("the queue is closed, and takes no more batches")
        if item is not None and item.rows.schema.gamma not in (None, self._gamma):
            held = [*self._ranking.best_first(), *(cooling.item for cooling in self._cooling), item]
            self._gamma = joint_gamma((each.rows.schema.gamma for each in held), "a queue")
        return item is None or self.policy is not None or len(self._ranking) < self.capacity

    def _insert(self, item: Item) -> None:
        if not item.wanted:
            self._drops["refused"] += 1
            return
        self._last_schema = item.rows.schema
        item.serial = next(self._serials)
        self._ranking.add(item)
        self._discard_older(self.min_model_version)
        if self.policy is not None and len(self._ranking) > self.capacity:
            self._ranking.remove(self._ranking.worst())
            self._drops["full"] += 1
        self._wake()

    def _finish(self, item: Item) -> None:
        """Take out an item that has been read to its last row, and start its cooldown if it is to be reused."""
        policy = self.policy
        if policy is not None and policy.reuse_cooldown_time is not None and item.reusable and not self._closed:
            reused = dataclasses.replace(item, use_count=item.use_count + 1, rows_read=0)
            policy.rank(reused)
            if reused.wanted:
                self._cooling.append(_Cooling(time.monotonic() + policy.reuse_cooldown_time, reused))
        self._ranking.remove(item)
        self._wake()

    def _discard_older(self, version: int) -> None:
        while version > 0 and self._ranking:
            stalest = self._ranking.stalest()
            if stalest.version >= version:
                return
            self._ranking.remove(stalest)
            self._drops["stale"] += 1
            self._wake()

    def _return_cooled(self) -> None:
        while self._cooling and self._cooling[0].returns_at <= time.monotonic():
            self._insert(self._cooling.popleft().item)

    def _longest_sleep(self) -> float:
        if not self._cooling:
            return _LONGEST_SLEEP_SECONDS
        return min(self._cooling[0].returns_at - time.monotonic(), _LONGEST_SLEEP_SECONDS)

    def _wake(self) -> None:
        self._changed.notify_all()
        while self._sleepers:
            sleeper = self._sleepers.pop()
            with contextlib.suppress(RuntimeError):  # its loop has closed
                sleeper.get_loop().call_soon_threadsafe(sleeper.set_result, None)
