"""A DataLoader that goes on where it stopped, and whose state dict covers the whole pipeline."""

import functools
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from fastrl_lite._arguments import check_int
from fastrl_lite._interrupts import deferred
from fastrl_lite.data.schema import Leaf
from fastrl_lite.datapipes.pipe import METHODS
from fastrl_lite.datapipes.workarounds import take_redirected
from fastrl_lite.runtime.checkpoint import Checkpoint, read_checkpoint, seal
from fastrl_lite.runtime.demand import Demand, OnDemand
from fastrl_lite.runtime.node import END, Description, ItemKind, Node, State
from fastrl_lite.runtime.node_pipe import deliver
from fastrl_lite.runtime.pool import InProcess, Pool, WorkerPool
from fastrl_lite.runtime.runner import Runner
from fastrl_lite.runtime.sharding import Shard, divide
from fastrl_lite.runtime.whole_episodes import RunsCopies
from fastrl_lite.runtime.worker import Message, WorkerDataset


def data_loader(pipe: Iterable[object], num_workers: int = 0, **kwargs: Any) -> "PipeLoader":
    """A loader that yields the items of `pipe` as they are, with its envs divided among `num_workers`.

    It keeps its workers between passes, goes on after a `break`, and `state_dict()` covers the whole chain.
    `kwargs` are those of torch's DataLoader.
    """
    return PipeLoader(pipe, check_int("num_workers", num_workers, 0), **kwargs)


class PipeLoader(StatefulDataLoader, RunsCopies, OnDemand, Node):
    """See `data_loader`. It is a node too, so that it can be the source of further pipes."""

    def __init__(self, pipe: Iterable[object], num_workers: int, **kwargs: Any) -> None:
        if not kwargs.pop("persistent_workers", True) and num_workers:
            raise ValueError("persistent_workers cannot be False: the workers hold the envs between passes")
        kwargs.pop("snapshot_every_n_steps", None)  # the state is exact whenever it is asked for
        if kwargs.get("pin_memory") and _accelerator_is_mps():
            kwargs["pin_memory"] = False  # it raises there, and the GPU shares the CPU's memory anyway
        batching = {name: kwargs.pop(name) for name in ("batch_size", "drop_last", "collate_fn") if name in kwargs}
        Node.__init__(self)
        self._runner = Runner(pipe, **batching)
        self._in_pass = False
        self._demand: Demand | None = None  # while rows are asked for
        self._loaded: tuple[State, Checkpoint] | None = None  # applied when the next pass starts
        rank = _distributed_rank()
        if num_workers:
            self._runner.check_workers(num_workers * rank.workers)
        elif rank != Shard():
            divide(pipe, rank)
        dataset = WorkerDataset(self._runner, num_workers, rank)
        options = kwargs | {"batch_size": None, "collate_fn": _unchanged, "snapshot_every_n_steps": None}
        options |= {"num_workers": num_workers, "persistent_workers": num_workers > 0}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "'set_vital' is deprecated")  # torchdata's own call
            StatefulDataLoader.__init__(self, dataset, **options)
            warnings.simplefilter("ignore")  # it has said all that the pool's own DataLoader would
            self._pool: Pool = (
                WorkerPool(dataset, num_workers, options) if num_workers else InProcess(self._runner, self.pin_memory)
            )
        weakref.finalize(self, self._pool.close).atexit = False

    def __iter__(self) -> Iterator[Any]:
        redirected = take_redirected(self)
        if redirected is not None:
            return redirected
        with deferred:
            self.ask_for_rows(None)
            self.begin_pass(restart=True)
        return _LoaderIterator(self)

    def __getattr__(self, name: str) -> Any:
        """The methods that build our pipes work on a loader too, as in `loader.rollouts(1024)`."""
        if name not in METHODS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return functools.partial(METHODS[name], self)

    def state_dict(self) -> State:
        """The state of the whole pipeline. It holds pickles, so load only your own."""
        if self._loaded is not None:
            return dict(self._loaded[0])
        with deferred:
            return seal(self._pool.save(self._in_pass), self.num_workers)

    def load_state_dict(self, state_dict: State) -> None:
        """Make the next pass go on from `state_dict`. One that is damaged or of another pipeline changes nothing."""
        if state_dict == {}:
            return
        checkpoint = read_checkpoint(state_dict, self.num_workers, self._runner)
        self.close()
        self._loaded = dict(state_dict), checkpoint

    def close(self) -> None:
        """End the workers now. Their progress goes with them, so take `state_dict()` first to go on later."""
        self._pool.close()
        self._in_pass = False

    def inner_pipeline(self) -> object:
        return self._runner.pipe

    def count_copies(self) -> int:
        return max(1, self.num_workers)

    def has_split_episodes(self) -> bool:
        return self._pool.has_split_episodes

    def steps_on_demand(self) -> bool:
        return self._runner.make_demand().is_heeded

    def ask_for_rows(self, rows: int | None) -> None:
        demand = self._demand or (None if rows is None else self._runner.make_demand())
        if demand is not None:
            self._pool.ask_for_rows(rows, demand)
        self._demand = None if rows is None else demand

    def has_items_waiting(self) -> bool:
        return self._demand is not None and self._pool.has_items_waiting(self._demand)

    def count_given_rows(self) -> int:
        return (self._demand or self._runner.make_demand()).source.count_given_rows()

    def count_envs(self) -> int | None:
        return (self._demand or self._runner.make_demand()).source.count_envs()

    # The contract

    def prepare_pass(self) -> None:
        super().prepare_pass()
        self.ask_for_rows(None)

    def begin_pass(self, restart: bool) -> None:
        resumes_pass = self._loaded is not None and self._loaded[1].in_pass
        self._apply_loaded()
        if not resumes_pass:
            self._pool.begin(restart)
        self._in_pass = True

    def next_item(self) -> object:
        item = self._pool.next_item() if self._in_pass else END
        if item is END:
            self._in_pass = False
        return item

    def put_back(self, item: object) -> None:
        self._pool.put_back(item)

    def goes_on(self) -> bool:
        return True

    def has_limit(self) -> bool:
        return self._runner.has_limits()

    def item_kind(self) -> ItemKind:
        return self._runner.root.item_kind()

    def row_leaves(self) -> Sequence[Leaf]:
        return self._runner.root.row_leaves()

    def describe(self) -> list[Description]:
        own, *inner = self._runner.describe()
        own["settings"]["num_workers"] = self.num_workers
        return [own, *inner]

    def save_state(self) -> State:
        return {"loader": self.state_dict()}

    def load_state(self, state: State) -> None:
        self.load_state_dict(state["loader"])
        self._apply_loaded()

    def _apply_loaded(self) -> None:
        if self._loaded is None:
            return
        checkpoint = self._loaded[1]
        self._pool.load(checkpoint)
        self._loaded, self._in_pass = None, checkpoint.in_pass
        if checkpoint.warnings:
            warnings.warn("; ".join(dict.fromkeys(checkpoint.warnings)), stacklevel=4)


class _LoaderIterator:
    """Not a generator, which would end for good at the first exception."""

    def __init__(self, loader: PipeLoader) -> None:
        self._loader = loader

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> object:
        try:
            item = deliver(self._loader)
        except KeyboardInterrupt as interrupt:
            # A notebook keeps the last traceback. Its frames would keep the loader alive, and so the workers.
            del self
            raise interrupt.with_traceback(None) from None
        if item is END:
            raise StopIteration
        return item


def _accelerator_is_mps() -> bool:
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return accelerator is not None and accelerator.type == "mps"


def _distributed_rank() -> Shard:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return Shard(torch.distributed.get_world_size(), torch.distributed.get_rank())
    return Shard()


def _unchanged(message: Message) -> Message:
    return message
