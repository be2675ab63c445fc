"""A DataLoader that goes on where it stopped, and whose state dict covers the whole pipeline."""

import math
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torchdata.stateful_dataloader import StatefulDataLoader

from fastrl_lite._arguments import check_int
from fastrl_lite._core.chain import Pass
from fastrl_lite._interrupts import deferred
from fastrl_lite._seeding import find_rank
from fastrl_lite.data.schema import Leaf
from fastrl_lite.runtime.checkpoint import Checkpoint, read_checkpoint, seal
from fastrl_lite.runtime.demand import Demand, OnDemand
from fastrl_lite.runtime.frameworks import find_lightning_epoch, find_lightning_resume, is_called_by_lightning
from fastrl_lite.runtime.function_state import stop_recursion
from fastrl_lite.runtime.graph import RunsPipeline, walk_rows
from fastrl_lite.runtime.pipe import END, Description, ItemKind, Length, Producer, State, chain_to, has_limits
from fastrl_lite.runtime.pool import InProcess, WorkerPool
from fastrl_lite.runtime.runner import Runner
from fastrl_lite.runtime.sharding import Shard
from fastrl_lite.runtime.trust import Admitted
from fastrl_lite.runtime.worker import Message, WorkerDataset


def data_loader(pipe: Iterable[object], num_workers: int = 0, *, trust: bool = False, **kwargs: Any) -> "PipeLoader":
    """Run a pipeline, in worker processes or in this one, and yield its items as they are.

    The loader keeps its workers between passes and goes on after a `break`. Its `state_dict()` is an exact checkpoint
    of the whole pipeline. It has the methods of a pipe, as in `loader.rollouts(1024)`.

    Args:
        pipe: The pipeline.
        num_workers: The processes among which its envs are divided. With 0, it runs in this one.
        trust: As in `load_state_dict`, for a framework such as Lightning that makes that call itself.
        **kwargs: Those of torch's `DataLoader`.
    """
    return PipeLoader(pipe, check_int("num_workers", num_workers, 0), bool(trust), **kwargs)


class PipeLoader(Producer, StatefulDataLoader, RunsPipeline, OnDemand):
    """See `data_loader`. It is a node too, so that it can be the source of further pipes."""

    def __init__(self, pipe: Iterable[object], num_workers: int, trust: bool = False, **kwargs: Any) -> None:
        if not kwargs.pop("persistent_workers", True) and num_workers:
            raise ValueError("persistent_workers cannot be False: the workers hold the envs between passes")
        kwargs.pop("snapshot_every_n_steps", None)  # the state is exact whenever it is asked for
        if kwargs.get("pin_memory") and _accelerator_is_mps():
            kwargs["pin_memory"] = False  # it raises there, and the GPU shares the CPU's memory anyway
        batching = {name: kwargs.pop(name) for name in ("batch_size", "drop_last", "collate_fn") if name in kwargs}
        Producer.__init__(self)
        self._runner = Runner(pipe, **batching)
        self._in_pass = False
        self._trust = trust
        self._reading = threading.Lock()  # held inside `next_item`
        self._lightning_epoch: float | None = None  # see `find_lightning_epoch`
        self._is_new_loop = False
        self._fetched_ahead: list[object] = []  # the item that Lightning holds, and has not trained on
        self._demand: Demand | None = None  # while rows are asked for
        self._loaded: tuple[State, Checkpoint] | None = None  # applied when the next pass starts
        if num_workers:
            self._runner.check_workers(num_workers)
        dataset = WorkerDataset(self._runner, num_workers)
        options = kwargs | {"batch_size": None, "collate_fn": _unchanged, "snapshot_every_n_steps": None}
        options |= {"num_workers": num_workers, "persistent_workers": num_workers > 0}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "'set_vital' is deprecated")  # torchdata's own call
            StatefulDataLoader.__init__(self, dataset, **options)
            warnings.simplefilter("ignore")  # it has said all that the pool's own DataLoader would
            self._pool: InProcess | WorkerPool = (
                WorkerPool(dataset, num_workers, options) if num_workers else InProcess(self._runner, self.pin_memory)
            )
        weakref.finalize(self, self._pool.close).atexit = False

    def __iter__(self) -> Iterator[Any]:
        if resume := find_lightning_resume(self):
            self.load_state_dict(resume.skipped_state)
            if resume.is_closing_epoch and self._loaded and (resume.had_last_batch or not self._loaded[1].in_pass):
                return iter(())
        self._take_back_item(self._fetched_ahead)
        self._lightning_epoch = None
        chain = self._begin_chain()  # at once, so that the workers start
        self._is_new_loop = True
        return Pass(lambda: chain)

    def state_dict(self) -> State:
        """The checkpoint of the whole pipeline.

        A `ValueError` names any pipe that could not be resumed. In the middle of an item, as from a signal handler, it
        is a `RuntimeError`.
        """
        stop_recursion(self)
        if self.outlet.is_read_ahead and self.outlet.is_read_ahead() and not self.outlet.is_saving:
            raise ValueError(
                "prefetch reads ahead of this loader, so a resume from its state_dict would skip the queued items. "
                "Use the state_dict of data_loader(loader.prefetch()), which has them"
            )
        state = self._save() if self._loaded is None else dict(self._loaded[0])
        if find_rank().world_size > 1 and is_called_by_lightning():  # which asks every rank, and saves only rank 0's
            states = [state] * dist.get_world_size()
            dist.all_gather_object(states, state)
            return {"ranks": states}
        return state

    def _save(self) -> State:
        with deferred:
            if self._reading.locked() and not any(getattr(part, "in_callback", False) for part in walk_rows(self)):
                raise RuntimeError(
                    "this loader is in the middle of an item, so its state_dict would resume with a wrong row. In a "
                    "signal handler or another thread, set a flag, and call state_dict() in the loop that reads it"
                )
            self._runner.check_checkpoint()
            outlet, ahead, in_pass = self.outlet, self._fetched_ahead, self._in_pass
            given = outlet.total - outlet.start - len(ahead)
            if given == self._lightning_epoch:  # it will go on with a new epoch, and has not seen the end of this one
                self._end_taken_pass(chain_to(self))
                in_pass = False
            if not outlet.is_running:  # or else a later pipe is at work on that item
                self._take_back_item(outlet.ready)
            for item in ahead:
                self._pool.put_back(item)
            try:
                state = self._pool.save(in_pass)  # which leaves the workers paused
            finally:
                for _ in ahead:
                    self._pool.next_item()
            return seal(state, self.num_workers, given + len(outlet.ready), self._runner.count_stored_rows())

    def load_state_dict(self, state_dict: State, trust: bool = False) -> None:
        """Make the next pass go on from `state_dict`. One that is damaged or of another pipeline changes nothing.

        If the target of a sink has had other rows since, steppers start new episodes, and readers are refused.

        Args:
            state_dict: What `state_dict()` gave.
            trust: Whether its pickles may run any code. By default they may hold only plain data, arrays, random
                generators, and the classes that this pipeline and its envs hold when they are new.
        """
        admitted = self.admit_state(state_dict, trust)
        if admitted:
            self.close()
            self._loaded = admitted["state"], admitted["checkpoint"]

    def admit_state(self, state: State, trust: bool) -> State:
        if isinstance(state, Admitted) or state == {}:
            return state
        if isinstance(state, dict) and "ranks" in state:
            (world_size, rank), states = find_rank(), state["ranks"]
            if len(states) != world_size:
                raise ValueError(f"state_dict was taken with {len(states)} ranks, but this run has {world_size}")
            state = states[rank]
        checkpoint = read_checkpoint(state, self.num_workers, self._runner, trust or self._trust)
        self._runner.plan_restart(checkpoint.stored)
        return Admitted(state=dict(state), checkpoint=checkpoint)

    def close(self) -> None:
        """End the workers now. Their progress goes with them, so take `state_dict()` first to go on later."""
        self._take_back_item(self._fetched_ahead)
        self._take_back_item(self.outlet.ready)
        self._pool.close()
        self._in_pass = False

    def inner_pipeline(self) -> object:
        return self._runner.pipe

    def count_copies(self) -> int:
        return max(1, self.num_workers)

    def has_split_episodes(self) -> bool:
        return self._pool.has_split_episodes

    def steps_on_demand(self) -> bool:
        return Demand(self._runner.root).is_heeded

    def ask_for_rows(self, rows: int | None, exact: bool = False) -> None:
        demand = self._demand or (None if rows is None else Demand(self._runner.root))
        if demand is not None:
            self._pool.ask_for_rows(rows, exact, demand)
        self._demand = None if rows is None else demand

    def has_items_waiting(self) -> bool:
        return self._demand is not None and self._pool.has_items_waiting(self._demand)

    def count_given_rows(self) -> int:
        return (self._demand or Demand(self._runner.root)).source.count_given_rows()

    def count_envs(self) -> int | None:
        return (self._demand or Demand(self._runner.root)).source.count_envs()

    # The hooks of a node

    def forget_demand(self) -> None:
        self.ask_for_rows(None)

    def prepare_pass(self) -> None:
        if self._loaded is None:
            return
        checkpoint, outlet = self._loaded[1], self.outlet
        self._pool.load(checkpoint, self._runner.plan_restart(checkpoint.stored))
        self._loaded = None
        self._in_pass = outlet.continues_pass = checkpoint.in_pass
        outlet.start = outlet.total - checkpoint.given
        if checkpoint.warnings:
            warnings.warn("; ".join(dict.fromkeys(checkpoint.warnings)), stacklevel=4)

    def begin_pass(self, restart: bool) -> None:
        outlet = self.outlet
        continues_pass, outlet.continues_pass = outlet.continues_pass, False
        if continues_pass:
            return
        self._take_back_item(outlet.ready)
        self._pool.begin(restart)
        self._in_pass, outlet.start, outlet.is_drained = True, outlet.total, False

    def next_item(self) -> object:
        if self._is_new_loop:
            self._is_new_loop, self._lightning_epoch = False, find_lightning_epoch()
        try:
            with self._reading:
                item = self._pool.next_item() if self._in_pass else END
        except KeyboardInterrupt as interrupt:
            # A notebook keeps the last traceback. Its frames would keep the loader alive, and so the workers.
            del self
            raise interrupt.with_traceback(None) from None
        if item is END:
            self._in_pass = False
        if self._lightning_epoch == math.inf:
            self._fetched_ahead = [] if item is END else [item]
        return item

    def _take_back_item(self, items: MutableSequence[object]) -> None:
        """Lightning, Ctrl-C or a failed pipe may have left one unused. The pool counts it against the next pass."""
        while items:
            self._pool.put_back(items.pop())

    def list_pauses(self) -> list[Callable[[], None]]:
        return [pause for node in self._runner.nodes() for pause in node.list_pauses()]

    def has_limit(self) -> bool:
        return has_limits(self._runner.root)

    def measure_pass(self, shard: Shard) -> Length:
        shards = [self.dataset.shard_of(worker) for worker in range(self.num_workers)]
        lengths: list[Any] = list(map(self._runner.root.measure_pass, shards or [self._runner.root.find_shard()]))
        return Length(*(None if None in counts else sum(counts) for counts in zip(*lengths)))

    def item_kind(self) -> ItemKind:
        return self._runner.root.item_kind()

    def row_leaves(self) -> Sequence[Leaf]:
        return self._runner.root.row_leaves()

    def describe(self) -> list[Description]:
        own, *inner = self._runner.describe()
        own["settings"]["num_workers"] = self.num_workers
        return [own, *inner]

    def consumes_rows(self) -> bool:
        return any(producer.consumes_rows() for producer in self._runner.producers())

    def repeats_rows(self) -> bool:
        return any(producer.repeats_rows() for producer in self._runner.producers())

    def take_over(self, life: int, progress: State | None) -> None:
        self._pool.start_new_episodes(life)


def _accelerator_is_mps() -> bool:
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return accelerator is not None and accelerator.type == "mps"


def _unchanged(message: Message) -> Message:
    return message
