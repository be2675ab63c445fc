"""Queues of batches for asyncio."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Coroutine, Generator, Mapping
from typing import NoReturn

from fastrl_lite.data.batch import StepBatch
from fastrl_lite.data.convert import RowsLike, to_rows
from fastrl_lite.stores.fields import check_min_version
from fastrl_lite.stores.queues.core import PriorityPolicy, QueueCore, refuse_priority_options
from fastrl_lite.stores.queues.priority import PriorityLike, Ranker


class _Done(Coroutine[None, None, None]):
    """The result of a call that has already had its effect. Unlike a real coroutine, it need not be awaited."""

    def send(self, value: None) -> NoReturn:
        raise StopIteration

    def throw(self, error: BaseException | type[BaseException], *details: object) -> NoReturn:
        raise error

    def close(self) -> None:
        pass

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


class QueueBuffer(ABC):
    """A bounded queue whose items are batches. It keeps a copy of each."""

    @abstractmethod
    def __init__(self, capacity: int) -> None:
        self._core = QueueCore(capacity)

    @staticmethod
    def get_queue(
        capacity: int,
        priority_fn: PriorityLike | None = None,
        priority_fn_args: Mapping[str, object] | None = None,
        reuse_cooldown_time: float | None = None,
    ) -> "QueueBuffer":
        """An `AsyncPriorityQueue` if there is a `priority_fn`, and otherwise an `AsyncQueue`."""
        if priority_fn is not None:
            return AsyncPriorityQueue(capacity, reuse_cooldown_time, priority_fn, priority_fn_args)
        refuse_priority_options(priority_fn_args, reuse_cooldown_time)
        return AsyncQueue(capacity)

    async def put(self, batch: RowsLike) -> None:
        """Add a batch. Raises `StoreClosed` once the queue is closed."""
        await self._core.put_async(self._core.new_item(to_rows(batch)))

    async def get(self) -> StepBatch:
        """Wait for the next batch. Raises `StoreClosed` once the queue is closed and drained."""
        return StepBatch.from_rows(await self._core.take_batch_async())

    def qsize(self) -> int:
        """The number of batches that can be read now."""
        return self._core.size()

    def set_min_model_version(self, min_model_version: int) -> Awaitable[None]:
        """Discard batches older than this, now and as they arrive. Awaiting the result is optional."""
        self._core.set_min_model_version(check_min_version(min_model_version))
        return _Done()

    def close(self) -> Awaitable[None]:
        """Refuse more batches and wake all waiters; what is queued can still be read. Awaiting is optional."""
        self._core.close()
        return _Done()

    def stopped(self) -> bool:
        """Whether the queue is closed and drained."""
        return self._core.is_drained()

    @property
    def dropped(self) -> int:
        """The number of batches that were discarded."""
        return sum(self.drop_counts().values())

    def drop_counts(self) -> dict[str, int]:
        """Discarded batches by cause: the queue was `full`, they were `stale`, or `refused` by `priority_fn`."""
        return self._core.drop_counts()

    @property
    def capacity(self) -> int:
        """The most batches that the queue holds."""
        return self._core.capacity

    @capacity.setter
    def capacity(self, capacity: int) -> None:
        self._core.capacity = capacity

    @property
    def min_model_version(self) -> int:
        """Batches older than this are discarded."""
        return self._core.min_model_version

    @min_model_version.setter
    def min_model_version(self, version: int) -> None:
        self._core.min_model_version = version

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._core.summary()})"


class AsyncQueue(QueueBuffer):
    """First in, first out. `put` waits while the queue is full."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)


class AsyncPriorityQueue(QueueBuffer):
    """An asyncio queue of batches that gives the highest priority first, and the oldest among equals.

    Args:
        capacity: The most batches queued. When full, it drops the lowest, which may be the new one.
        reuse_cooldown_time: Seconds after each `get` at which the batch is queued again, for as long as `priority_fn`
            keeps it. By default a batch is given once.
        priority_fn: `"linear_decay"`, `"decay_limit_randomization"`, a `PriorityFunction` class, or a callable
            `(batch, use_count) -> (priority, put_into_queue)`.
        priority_fn_args: Keywords for a `priority_fn` that is given by name or class.
    """

    def __init__(
        self,
        capacity: int,
        reuse_cooldown_time: float | None = None,
        priority_fn: PriorityLike = "linear_decay",
        priority_fn_args: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__(capacity)
        self._policy = PriorityPolicy.from_arguments(priority_fn, priority_fn_args, reuse_cooldown_time)
        self._core.policy = self._policy

    @property
    def priority_groups(self) -> dict[float, list[StepBatch]]:
        """A snapshot of the queued batches by priority, lowest first; in each group the oldest is first."""
        groups: dict[float, list[StepBatch]] = {}
        for priority, rows in self._core.snapshot():
            groups.setdefault(priority, []).append(StepBatch.from_rows(rows))
        return dict(reversed(groups.items()))

    @property
    def priority_fn(self) -> Ranker:
        """The function that ranks batches."""
        return self._policy.priority_fn

    @priority_fn.setter
    def priority_fn(self, priority_fn: Ranker) -> None:
        self._policy.priority_fn = priority_fn

    @property
    def reuse_cooldown_time(self) -> float | None:
        """The seconds after which a batch that was read returns, or None if it does not."""
        return self._policy.reuse_cooldown_time

    @reuse_cooldown_time.setter
    def reuse_cooldown_time(self, seconds: float | None) -> None:
        self._policy.reuse_cooldown_time = seconds
