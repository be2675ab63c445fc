"""A loader's worker, and what it sends to the parent. `pool.py` has the parent's side, and says how the two work."""

import dataclasses
import enum
import itertools
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from multiprocessing.reduction import ForkingPickler

import cloudpickle
from torch.utils.data import IterableDataset, get_worker_info

from fastrl_lite._seeding import RankCarrier
from fastrl_lite.runtime.checkpoint import load_runner, save_runner
from fastrl_lite.runtime.demand import Demand
from fastrl_lite.runtime.pipe import END
from fastrl_lite.runtime.runner import Restart, Runner
from fastrl_lite.runtime.sharding import Shard, divide
from fastrl_lite.runtime.torch_internals import ExceptionWrapper, pin_memory

ANY_NUMBER = -1  # of rows or items, when none were asked for
_PARENT_CHECK_SECONDS = 1.0


class Command(enum.IntEnum):
    """What the parent wants of an epoch."""

    CONTINUE = 0
    BEGIN_PASS = 1
    RESTART_PASS = 2
    SAVE = 3


class Kind(enum.Enum):
    ITEM = enum.auto()
    SKIP_TURN = enum.auto()
    PASS_ENDED = enum.auto()
    STATE = enum.auto()


@dataclasses.dataclass
class Message:
    """The worker pickles the content itself, since torch's queue drops what it cannot pickle and the parent hangs."""

    worker: int
    kind: Kind
    pickled: bytes | None = None
    error_class_id: int | None = None
    content: object = None

    def open(self) -> object:
        if self.pickled is not None:
            try:
                self.content = pickle.loads(self.pickled)
            except Exception:
                self.content = ExceptionWrapper(
                    where=f"while reading an item of DataLoader worker process {self.worker}"
                )
            self.pickled = None
            if isinstance(self.content, ExceptionWrapper) and self.content.exc_type is not None:
                self.content.exc_type = _class_with_id(self.content.exc_type, self.error_class_id)
        return self.content

    def pin_memory(self) -> "Message":
        """Called by the DataLoader's own thread."""
        if self.kind is Kind.ITEM:
            self.content = pin_memory(self.open())
        return self


class WorkerDataset(IterableDataset):
    """The parent steers it through shared memory, since torch's queues to the workers carry only indices."""

    def __init__(self, runner: Runner, workers: int) -> None:
        self.runner = runner
        self.command = multiprocessing.RawValue("i")
        self.is_paused = multiprocessing.RawValue("i")
        self.undelivered = multiprocessing.RawArray("q", workers)
        self.turns_to_skip = multiprocessing.RawArray("q", workers)
        self.asked_rows = multiprocessing.RawArray("q", workers)
        self.is_exact = multiprocessing.RawValue("i")  # of the asked rows
        self.most_items = multiprocessing.RawArray("q", workers)  # in this epoch
        self.saved: list[bytes] | None = None  # each worker's state to start from
        self.restart: Restart | None = None  # of that state
        self._rank_carrier = RankCarrier()
        self._is_set_up = False

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"runner": cloudpickle.dumps(self.runner)}  # by value, for pipes defined in a notebook

    def __setstate__(self, state: dict[str, bytes]) -> None:
        vars(self).update(state, runner=pickle.loads(state["runner"]))

    def __iter__(self) -> Iterator[Message]:
        info = get_worker_info()
        assert info is not None
        worker, command = info.id, self.command.value
        try:
            if not self._is_set_up:
                self._set_up(worker, info.seed)
            if command == Command.SAVE:
                yield Message(worker, Kind.STATE, _pickled(save_runner(self.runner)))
            else:
                yield from self._items(worker, command)
        except Exception:
            if command == Command.SAVE:
                yield _error_message(worker, Kind.STATE)
            else:
                yield _error_message(worker, Kind.ITEM)
                yield Message(worker, Kind.PASS_ENDED, content=False)

    def _items(self, worker: int, command: int) -> Iterator[Message]:
        if command != Command.CONTINUE:
            self.runner.begin(command == Command.RESTART_PASS, self.undelivered[worker])
        # Sitting out keeps the workers in step with the parent's turns, and bounds how far they run ahead.
        yield from [Message(worker, Kind.SKIP_TURN)] * self.turns_to_skip[worker]
        asked, most = self.asked_rows[worker], self.most_items[worker]
        exact = bool(self.is_exact.value)
        pulls = itertools.repeat(None) if asked == ANY_NUMBER else Demand(self.runner.root).pulls_for(asked, exact)
        for _ in itertools.islice(pulls, None if most == ANY_NUMBER else most):
            if self.is_paused.value:
                return
            item = self.runner.next_item()
            if item is END:
                yield Message(worker, Kind.PASS_ENDED, content=self.runner.is_exhausted)
                return
            yield Message(worker, Kind.ITEM, _pickled(item))

    def shard_of(self, worker: int) -> Shard:
        return Shard(len(self.asked_rows), worker)

    def _set_up(self, worker: int, seed: int) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent; a notebook will want to go on
        threading.Thread(target=_end_with_parent, args=[os.getppid()], daemon=True).start()
        divide(self.runner.pipe, self.shard_of(worker))
        self.runner.shuffle_seed = seed - worker
        if self.saved is not None:
            load_runner(self.runner, self.saved[worker], self.restart)
        self._is_set_up = True


def _end_with_parent(first_parent: int) -> None:
    """torch looks for a dead parent only between items, which a hanging env never reaches."""
    parent = multiprocessing.parent_process()  # under forkserver, that is not the process that forked this one
    while os.getppid() == first_parent and (parent is None or parent.is_alive()):
        time.sleep(_PARENT_CHECK_SECONDS)
    os._exit(1)


def _pickled(content: object) -> bytes:
    try:
        return bytes(ForkingPickler.dumps(content, pickle.HIGHEST_PROTOCOL))  # tensors go through shared memory
    except (pickle.PicklingError, AttributeError, TypeError):
        pass
    try:
        return cloudpickle.dumps(content)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(f"a worker cannot send this {type(content).__name__} to the loader: {error}") from None


def _error_message(worker: int, kind: Kind) -> Message:
    error = ExceptionWrapper(where=f"in DataLoader worker process {worker}")
    class_id = id(error.exc_type)
    try:
        return Message(worker, kind, _pickled(error), class_id)
    except TypeError:
        error.exc_type = RuntimeError  # its text still has the name and the traceback
        return Message(worker, kind, _pickled(error))


def _class_with_id(copy: type[BaseException], class_id: int | None) -> type[BaseException]:
    """A local class arrives as a copy, which no `except` matches. After a fork, the original is in this process."""
    siblings: Sequence[type[BaseException]] = copy.__bases__[0].__subclasses__()
    return next((kind for kind in siblings if id(kind) == class_id and kind.__name__ == copy.__name__), copy)
