"""Where a loader's items come from: its own process, or a pool of workers.

torchdata asks each worker for its state with every item, which would pickle the envs at every step, and it drops
prefetched items at a `break`. So a pass here is any number of epochs of a torch DataLoader. To pause, the parent ends
the epoch and keeps what was prefetched; a state dict is then the workers' states plus those items. When rows are
asked for, each worker steps its share in one epoch and stops, and only then are the items given. A pipeline that
consumes a store is never read ahead: an epoch is one item of one worker.
"""

import os
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from fastrl_lite import _interrupts
from fastrl_lite.runtime.checkpoint import Checkpoint, Saved, load_runner, save_runner, write_checkpoint
from fastrl_lite.runtime.copies import Copies
from fastrl_lite.runtime.demand import Demand, divide_rows
from fastrl_lite.runtime.pipe import END, State
from fastrl_lite.runtime.runner import Restart, Runner
from fastrl_lite.runtime.sharding import would_split_episodes
from fastrl_lite.runtime.torch_internals import ExceptionWrapper, end_workers, pin_memory, workers_are_alive
from fastrl_lite.runtime.worker import ANY_NUMBER, Command, Kind, Message, WorkerDataset


class InProcess:
    has_split_episodes = False

    def __init__(self, runner: Runner, pins_memory: bool) -> None:
        self._runner = runner
        self._pins_memory = pins_memory and torch.accelerator.is_available()
        self._undelivered: deque[object] = deque()

    def begin(self, may_restart: bool) -> None:
        """Start a pass. Sources that cannot go on start again only if all of the last pass has been delivered."""
        restart = may_restart and not self._undelivered and self._runner.has_given_all()
        self._runner.begin(restart, len(self._undelivered))

    def next_item(self) -> object:
        item = self._undelivered.popleft() if self._undelivered else self._runner.next_item()
        return pin_memory(item) if self._pins_memory and item is not END else item

    def put_back(self, item: object) -> None:
        self._undelivered.appendleft(item)

    def ask_for_rows(self, rows: int | None, exact: bool, demand: Demand) -> None:
        demand.source.ask_for_rows(rows, exact)

    def has_items_waiting(self, demand: Demand) -> bool:
        return bool(self._undelivered) or demand.has_items_waiting()

    def save(self, in_pass: bool) -> State:
        return write_checkpoint([save_runner(self._runner)], [list(self._undelivered)], in_pass, turn=0)

    def load(self, checkpoint: Checkpoint, restart: Restart | None) -> None:
        load_runner(self._runner, checkpoint.workers[0], restart)
        self._undelivered = deque(checkpoint.undelivered[0])

    def start_new_episodes(self, life: int) -> None:
        """Drop all that the pipeline holds. It is called before any item is taken from a loaded state."""
        self._undelivered.clear()
        self._runner.restart(Restart([0], life))

    def close(self) -> None:
        self._runner.nodes()  # there are no workers to end, and this walk ends any thread of `prefetch`


class WorkerPool:
    def __init__(self, dataset: WorkerDataset, size: int, options: dict[str, Any]) -> None:
        self._dataset, self._size = dataset, size
        self._loader = StatefulDataLoader(dataset, **options)
        self._owner = os.getpid()
        self._asked_rows: int | None = None
        self._env_count: int | None = None
        self._reads_ahead = True
        self._forget_workers()

    def _forget_workers(self) -> None:
        self._epoch: Iterator[Message] | None = None
        self._copies: Copies | None = None
        self._are_running = self.has_split_episodes = False
        self._undelivered: list[deque[object]] = [deque() for _ in range(self._size)]
        self._has_ended = [True] * self._size  # this pass, perhaps by an error
        self._is_exhausted = [True] * self._size
        self._states: dict[int, object] = {}
        self._turn = self._last_turn = 0

    def begin(self, may_restart: bool) -> None:
        self._pause()
        if self._copies is not None:
            self._copies.check()
        restart = may_restart and all(self._is_exhausted) and not any(self._undelivered)
        self._has_ended, self._is_exhausted = [False] * self._size, [False] * self._size
        self._start_epoch(Command.RESTART_PASS if restart else Command.BEGIN_PASS)

    def next_item(self) -> object:
        if self._copies is not None:
            self._copies.check_if_due()
        while True:
            if self._asked_rows is not None:
                self._await_asked_rows()
            in_turn = [(self._turn + offset) % self._size for offset in range(self._size)]
            active = [worker for worker in in_turn if self._undelivered[worker] or not self._has_ended[worker]]
            if not active:
                self._pause()
                self._turn = 0
                return END
            must_wait_for_turn = self._loader.in_order and self._asked_rows is None
            for worker in active[:1] if must_wait_for_turn else active:
                if self._undelivered[worker]:
                    return self._take(worker)
            _interrupts.check_overdue()
            if self._epoch is None:
                self._start_epoch(Command.CONTINUE, active[0])
            self._receive()

    def _await_asked_rows(self) -> None:
        """With all of them at hand, their order does not depend on which worker was quicker."""
        if self._dataset.asked_rows[0] == ANY_NUMBER:  # the workers are running ahead, and would never stop
            self._pause()
        while self._epoch is not None:
            _interrupts.check_overdue()
            self._receive()

    def _take(self, worker: int) -> object:
        self._last_turn, self._turn = worker, (worker + 1) % self._size
        item = self._undelivered[worker].popleft()
        if isinstance(item, ExceptionWrapper):
            item.reraise()
        return item

    def put_back(self, item: object) -> None:
        self._turn = self._last_turn
        self._undelivered[self._turn].appendleft(item)

    def ask_for_rows(self, rows: int | None, exact: bool, demand: Demand) -> None:
        self._asked_rows, self._env_count = rows, demand.source.count_envs()
        self._dataset.is_exact.value = exact

    def has_items_waiting(self, demand: Demand) -> bool:
        return any(self._undelivered)

    def save(self, in_pass: bool) -> State:
        self._pause()
        self._start_epoch(Command.SAVE)
        self._pause()
        parts = []
        for worker in range(self._size):
            saved = self._states.pop(worker)
            if isinstance(saved, ExceptionWrapper):
                saved.reraise()
            assert isinstance(saved, Saved)
            parts.append(saved)
        return write_checkpoint(parts, list(map(list, self._undelivered)), in_pass, self._turn)

    def start_new_episodes(self, life: int) -> None:
        self._undelivered = [deque() for _ in range(self._size)]
        self._dataset.restart = Restart([0], life)

    def load(self, checkpoint: Checkpoint, restart: Restart | None) -> None:
        self.close()
        self._dataset.saved, self._dataset.restart = checkpoint.workers, restart
        self._turn = checkpoint.turn
        self._undelivered = list(map(deque, checkpoint.undelivered))
        self._has_ended, self._is_exhausted = (
            [not checkpoint.in_pass] * self._size,
            [not checkpoint.in_pass] * self._size,
        )

    def close(self) -> None:
        if os.getpid() == self._owner:  # the workers of a later loader have a copy of this one
            end_workers(self._loader)
            if self._are_running:
                self._dataset.saved = None
            self._forget_workers()

    def _start_epoch(self, command: Command, awaited: int | None = None) -> None:
        """`awaited` is the worker whose item is wanted next."""
        dataset = self._dataset
        if not self._are_running:
            dataset.runner.check_workers(self._size)
            self.has_split_episodes = would_split_episodes(dataset.runner.pipe, self._size, self._loader.in_order)
            self._reads_ahead = not any(producer.consumes_rows() for producer in dataset.runner.producers())
            dataset.runner.note_workers_start(resumes=dataset.saved is not None)
            self._copies = Copies(dataset.runner.root, self._loader)
        dataset.command.value, dataset.is_paused.value = command, False
        dataset.asked_rows[:] = self._divide_asked_rows(command)
        for worker, items in enumerate(self._undelivered):
            dataset.undelivered[worker] = len(items)
            dataset.turns_to_skip[worker] = len(items) + (worker < self._turn)
            dataset.most_items[worker] = ANY_NUMBER if self._reads_ahead else int(worker == awaited)
        with _interrupts.never_forced():  # workers that were half started could not be ended
            self._epoch, self._are_running = iter(self._loader), True

    def _divide_asked_rows(self, command: Command) -> list[int]:
        if self._asked_rows is None:
            return [ANY_NUMBER] * self._size
        if command is not Command.CONTINUE:  # nothing is stepped until an item is pulled
            return [0] * self._size
        is_active = [int(not has_ended) for has_ended in self._has_ended]
        shards = map(self._dataset.shard_of, range(self._size))
        envs = [len(shard.envs(self._env_count or 0)) * active for shard, active in zip(shards, is_active)]
        return divide_rows(max(1, self._asked_rows), envs if any(envs) else is_active, self._turn)

    def _receive(self) -> None:
        assert self._epoch is not None
        message = next(self._epoch, None)
        if message is None:
            if not workers_are_alive(self._loader):
                raise RuntimeError("a worker of this loader has died; load a state_dict to go on")
            self._epoch = None
        elif message.kind is Kind.ITEM:
            self._undelivered[message.worker].append(message.open())
        elif message.kind is Kind.PASS_ENDED:
            self._has_ended[message.worker], self._is_exhausted[message.worker] = True, bool(message.content)
        elif message.kind is Kind.STATE:
            self._states[message.worker] = message.open()

    def _pause(self) -> None:
        self._dataset.is_paused.value = True
        while self._epoch is not None:
            self._receive()
