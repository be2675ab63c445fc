"""A DataLoader that goes on where it stopped, and whose state dict covers the whole pipeline.

torchdata asks each worker for its state with every item, which would pickle the envs at every step, and it drops
prefetched items at a `break`. Here the workers run in *legs* instead. To pause, the parent ends the leg and keeps
what was prefetched; a state dict is then the workers' states plus those items.
"""

import enum
import multiprocessing
import pickle
import signal
import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory
from torchdata.stateful_dataloader import StatefulDataLoader

from fastrl_lite._arguments import check_int
from fastrl_lite._interrupts import uninterrupted
from fastrl_lite.datapipes.graph import walk
from fastrl_lite.datapipes.runner import END, Runner
from fastrl_lite.datapipes.sharding import Divided, Shard, divide, dividers
from fastrl_lite.pipes import StorageSink

_STATE_VERSION = 1


def data_loader(pipe: Any, num_workers: int = 0, **kwargs: Any) -> StatefulDataLoader:
    """A loader that yields the items of `pipe` as they are, with its envs divided among `num_workers`.

    It keeps its workers between passes, goes on after a `break`, and `state_dict()` covers the whole chain.
    `kwargs` are those of torch's DataLoader.
    """
    return PipeLoader(pipe, check_int("num_workers", num_workers, 0), **kwargs)


def check_can_run_in_workers(pipe: Any) -> None:
    dividers(pipe)
    for part in walk(pipe):
        if isinstance(part, Divided):
            part._check_divisible()
        elif isinstance(part, StorageSink):
            part._check_shared()


class _Order(enum.IntEnum):
    """What the parent wants of a leg."""

    GO_ON = 0
    NEW_PASS = 1
    REPORT = 2


class _Message(NamedTuple):
    worker: int
    kind: str  # "item", "wait", "ended" or "state"
    content: Any = None


class _Legs(IterableDataset):
    """The workers' side. The parent steers it through shared memory, since torch's queues carry only indices."""

    def __init__(self, runner: Runner, workers: int, shard: Shard) -> None:
        self.runner, self.shard = runner, shard
        self.order, self.paused = multiprocessing.RawValue("i"), multiprocessing.RawValue("i")
        self.undelivered, self.turns_behind = (multiprocessing.RawArray("q", workers) for _ in range(2))
        self.restore: list[bytes] | None = None
        self._settled = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"runner": cloudpickle.dumps(self.runner)}  # by value, for pipes defined in a notebook

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, runner=pickle.loads(state["runner"]))

    def __iter__(self) -> Iterator[_Message]:
        info: Any = get_worker_info()
        worker, runner = info.id, self.runner
        try:
            if not self._settled:
                self._settle(worker, info)
            if self.order.value == _Order.REPORT:
                yield _Message(worker, "state", runner.save())
                return
            if self.order.value == _Order.NEW_PASS:
                runner.begin(self.undelivered[worker])
            # Sitting out keeps the workers in step with the parent's turns, and bounds how far they run ahead.
            yield from [_Message(worker, "wait")] * self.turns_behind[worker]
            while not self.paused.value:
                if (item := runner.next()) is END:
                    break
                yield _Message(worker, "item", item)
            else:
                return
        except Exception:
            kind = "state" if self.order.value == _Order.REPORT else "item"
            yield _Message(worker, kind, ExceptionWrapper(where=f"in DataLoader worker process {worker}"))
            if kind == "state":
                return
        yield _Message(worker, "ended")

    def _settle(self, worker: int, info: Any) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent; a notebook will want to go on
        ranks, rank = self.shard
        divide(self.runner.pipe, Shard(ranks * info.num_workers, worker * ranks + rank))
        self.runner.shuffle_seed = info.seed - worker
        if self.restore is not None:
            self.runner.load(self.restore[worker])
        self._settled = True


class PipeLoader(StatefulDataLoader):
    """See `data_loader`."""

    _goes_on = True
    _iterator: Any

    def __init__(self, pipe: Any, num_workers: int, **kwargs: Any) -> None:
        if not kwargs.pop("persistent_workers", True) and num_workers:
            raise ValueError("persistent_workers cannot be False: the workers hold the envs between passes")
        kwargs.pop("snapshot_every_n_steps", None)  # the state is exact whenever it is asked for
        batching = {name: kwargs.pop(name) for name in ("batch_size", "drop_last", "collate_fn") if name in kwargs}
        self._pipeline, self._runner = pipe, Runner(pipe, **batching)
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        shard = Shard(torch.distributed.get_world_size(), torch.distributed.get_rank()) if distributed else Shard()
        if num_workers:
            check_can_run_in_workers(pipe)
        elif distributed:
            divide(pipe, shard)
        self._legs = _Legs(self._runner, num_workers, shard)
        self._forget_workers(num_workers)
        self._restored: dict[str, Any] | None = None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "'set_vital' is deprecated")  # torchdata's own call
            super().__init__(
                self._legs,
                batch_size=None,
                num_workers=num_workers,
                collate_fn=_unchanged,
                persistent_workers=num_workers > 0,
                snapshot_every_n_steps=None,
                **kwargs,
            )

    def __iter__(self) -> Any:
        if not self._restore():
            self._begin_pass()
        self._in_pass = True
        return _Pass(self)

    def state_dict(self) -> dict[str, Any]:
        """Where the whole pipeline stands. It holds pickles, so load only your own."""
        if self._restored is not None:
            return dict(self._restored)
        saved = self._worker_states() if self.num_workers else [self._runner.save()]
        return {
            "version": _STATE_VERSION,
            "num_workers": self.num_workers,
            "pipes": self._runner.names(),
            "in_pass": self._in_pass,
            "turn": self._turn,
            "workers": [state for state, _ in saved],
            "warning": next((warning for _, warning in saved if warning), ""),
            "undelivered": cloudpickle.dumps([list(items) for items in self._undelivered]),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next pass go on from `state_dict`."""
        if state_dict == {}:
            return
        if state_dict.get("version") != _STATE_VERSION:
            raise ValueError("state_dict is not from data_loader, or is from a newer release")
        for name, own in (("num_workers", self.num_workers), ("pipes", self._runner.names())):
            if state_dict[name] != own:
                raise ValueError(f"state_dict was taken with {name} {state_dict[name]}, but this loader has {own}")
        self.close()
        self._restored = dict(state_dict)

    def close(self) -> None:
        """End the workers now. Their progress goes with them, so take `state_dict()` first to go on later."""
        if self._iterator is not None:
            self._iterator._shutdown_workers()
        self._iterator = None
        self._forget_workers(self.num_workers)

    def _forget_workers(self, workers: int) -> None:
        self._undelivered: list[deque[Any]] = [deque() for _ in range(workers)]
        self._ended = [False] * workers
        self._reports: dict[int, Any] = {}
        self._leg: Iterator[_Message] | None = None
        self._turn, self._in_pass = 0, False

    def _restore(self) -> bool:
        """Apply a loaded state, and say whether it was taken during a pass."""
        if (state := self._restored) is None:
            return False
        if self.num_workers:
            self._legs.restore, self._turn = state["workers"], state["turn"]
            self._undelivered = [deque(items) for items in pickle.loads(state["undelivered"])]
        else:
            self._runner.load(state["workers"][0])
        self._restored = None
        if state["warning"]:
            warnings.warn(state["warning"], stacklevel=3)
        return state["in_pass"]

    def _begin_pass(self) -> None:
        if not self.num_workers:
            return self._runner.begin()
        self._pause()
        self._ended = [False] * self.num_workers
        self._start_leg(_Order.NEW_PASS)

    def _next(self) -> Any:
        item = self._next_from_workers() if self.num_workers else self._runner.next()
        if item is END:
            self._turn, self._in_pass = 0, False
        elif isinstance(item, ExceptionWrapper):
            item.reraise()
        elif self.pin_memory and not self.num_workers and torch.accelerator.is_available():
            return pin_memory(item)
        return item

    def _next_from_workers(self) -> Any:
        while True:
            turns = [(self._turn + offset) % self.num_workers for offset in range(self.num_workers)]
            turns = [worker for worker in turns if self._undelivered[worker] or not self._ended[worker]]
            if not turns:
                self._pause()
                return END
            for worker in turns[:1] if self.in_order else turns:
                if self._undelivered[worker]:
                    self._turn = (worker + 1) % self.num_workers
                    return self._undelivered[worker].popleft()
            if self._leg is None:
                self._start_leg(_Order.GO_ON)
            self._receive()

    def _start_leg(self, order: _Order) -> None:
        self._legs.order.value, self._legs.paused.value = order, False
        for worker, items in enumerate(self._undelivered):
            self._legs.undelivered[worker] = len(items)
            self._legs.turns_behind[worker] = len(items) + (worker < self._turn)
        if self._iterator is None and self._legs.restore is None:
            for sink in (part for part in walk(self._pipeline) if isinstance(part, StorageSink)):
                sink._note_worker_start(sink)
        start = super().__iter__
        uninterrupted(lambda: setattr(self, "_leg", start()), may_wait=False)

    def _receive(self) -> None:
        uninterrupted(self._store_message)  # half of a message would be lost, and would garble the next

    def _store_message(self) -> None:
        assert self._leg is not None
        message = next(self._leg, None)
        if message is None:
            if not all(worker.is_alive() for worker in self._iterator._workers):
                raise RuntimeError("a worker of this loader has died; load a state_dict to go on")
            self._leg = None
        elif message.kind == "item":
            self._undelivered[message.worker].append(message.content)
        elif message.kind == "ended":
            self._ended[message.worker] = True
        elif message.kind == "state":
            self._reports[message.worker] = message.content

    def _pause(self) -> None:
        self._legs.paused.value = True
        while self._leg is not None:
            self._receive()

    def _worker_states(self) -> list[tuple[bytes, str]]:
        self._pause()
        self._start_leg(_Order.REPORT)
        self._pause()
        reports = [self._reports.pop(worker) for worker in range(self.num_workers)]
        for report in reports:
            if isinstance(report, ExceptionWrapper):
                report.reraise()
        return reports


class _Pass:
    """Not a generator, which would end for good at the first exception."""

    def __init__(self, loader: PipeLoader) -> None:
        self._loader = loader

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        if (item := self._loader._next()) is END:
            raise StopIteration
        return item


def _unchanged(message: _Message) -> _Message:
    return message
