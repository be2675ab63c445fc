"""Running the pipes before it in a thread."""

import atexit
import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fastrl_lite import _interrupts
from fastrl_lite._arguments import check_int
from fastrl_lite._holders import Local
from fastrl_lite.pipes.advantages import GAE, VTrace
from fastrl_lite.runtime.copies import holds_module
from fastrl_lite.runtime.foreign import as_nodes
from fastrl_lite.runtime.graph import pipe_name, walk, walk_rows
from fastrl_lite.runtime.pipe import END, ItemKind, Length, Node, Producer, Source, State, list_limits, walk_nodes
from fastrl_lite.runtime.sharding import Shard
from fastrl_lite.runtime.torch_internals import tree_map_only

_WAIT_SECONDS = 0.05  # between looks for a Ctrl-C


class _Thread:
    """What the thread and its reader share, besides the items. `changed` guards all of it."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.running: threading.Thread | None = None
        self.should_stop = False
        self.error: BaseException | None = None  # it comes after the queued items


class Prefetcher(Source):
    """Run the pipes before it in a thread, up to `n` items ahead. The thread lives only while a loop reads this pipe.

    For a checkpoint, put it inside a loader: `data_loader(pipe.prefetch()).state_dict()` also saves the queued items.

    Args:
        pipe: A pipe, a loader or any other iterable.
        n: The most items that are ready or in the making.
        device: Where to move each item's tensors, through pinned memory if it is a GPU.
    """

    def __init__(self, pipe: Iterable[Any], n: int = 2, device: torch.device | str | int | None = None) -> None:
        if not isinstance(pipe, Iterable):
            raise TypeError(f"pipe must be iterable, not a {type(pipe).__name__}")
        super().__init__()
        self.source_datapipe = pipe
        self.n = check_int("n", n)
        self.device = None if device is None else torch.device(device)
        self._queue: deque[tuple[object, list[int]]] = deque()  # each item, and the totals of `_limits` before it
        self._has_ended = False
        self._thread = Local(_Thread)
        self.check_chain()

    def check_chain(self) -> None:
        for part in walk_rows(self.source_datapipe):
            if isinstance(part, Producer) and part.consumes_rows():
                raise ValueError(
                    f"prefetch reads ahead, so rows that it takes from this {pipe_name(part)} would be lost when the "
                    "program ends. Leave it out, or pass consume=False"
                )
            if hasattr(type(part), "agent_seconds") and any(map(holds_module, walk(part))):
                raise ValueError(
                    f"prefetch would run the agent of this {pipe_name(part)} while its weights are being trained. "
                    "Give the stepper SyncedPolicy(module), and call its publish()"
                )
            if isinstance(part, GAE | VTrace) and holds_module(part):
                raise ValueError(
                    f"prefetch would put the critic of this {pipe_name(part)} in eval mode while it is being trained. "
                    "Put prefetch before that pipe"
                )

    def check_workers(self, workers: int) -> None:
        raise ValueError("workers run ahead already. Put prefetch after them, as in data_loader(pipe, n).prefetch()")

    def list_inputs(self) -> list[Node]:
        self._pause()  # whoever asks is about to look at them
        return as_nodes(self, [self.source_datapipe])

    def prepare_pass(self) -> None:
        (source,) = self.list_inputs()
        self._limits, self._kind = list_limits(source), source.item_kind()
        queue, thread = self._queue, self._thread.value
        for node in walk_nodes(source):  # not a method, whose cycle would keep a dropped loader's workers alive
            node.outlet.is_read_ahead = lambda: bool(queue or thread.running)
        # Resolved here, since "cuda" means another device in a new thread.
        self._device = None if self.device is None else torch.empty(0, device=self.device).device

    def begin_pass(self, restart: bool) -> None:
        super().begin_pass(restart)
        self._has_ended = False
        if self._queue and len(totals := self._queue[0][1]) == len(self._limits):  # or else it has been edited
            for limit, total in zip(self._limits, totals):  # what is queued counts against this pass
                limit.start = total

    def next_item(self) -> object:
        thread = self._thread.value
        with thread.changed:
            while not (self._queue or self._has_ended or thread.error):
                if self.outlet.stopwatch is not None:  # a profile can time only one thread
                    self._fetch()
                    continue
                self._start()
                thread.changed.wait(_WAIT_SECONDS)
                _interrupts.check_overdue()
            if self._queue:
                if self.outlet.stopwatch is None:
                    self._start()
                thread.changed.notify_all()
                return self._queue.popleft()[0]
            error, thread.error = thread.error, None
        if error is not None:
            raise error
        return END

    def _pause(self) -> None:
        """End the thread, once it has finished its item. The next item that is asked for starts another."""
        thread = self._thread.value
        running = thread.running
        if running is not None and running is not threading.current_thread():
            with thread.changed:
                thread.should_stop = True
                thread.changed.notify_all()
            running.join()
            thread.running = None
            atexit.unregister(self._pause)

    def _start(self) -> None:
        thread = self._thread.value
        if not (self._has_ended or thread.error or (thread.running and thread.running.is_alive())):
            thread.should_stop = False
            run = functools.partial(self._run, torch.is_grad_enabled())
            thread.running = threading.Thread(target=run, name="fastrl_lite prefetch", daemon=True)
            thread.running.start()
            atexit.register(self._pause)  # torch aborts the process if a thread is cut off inside it

    def _run(self, is_grad_enabled: bool) -> None:
        torch.set_grad_enabled(is_grad_enabled)  # which each thread has of its own
        thread = self._thread.value
        while True:
            with thread.changed:
                thread.changed.wait_for(lambda: thread.should_stop or len(self._queue) < self.n)
                if thread.should_stop or self._has_ended or thread.error:
                    return
            self._fetch()

    def _fetch(self) -> None:
        thread, totals = self._thread.value, [limit.total for limit in self._limits]
        try:
            item = self.outlet.chains[0].next_item()
            if item is END:
                self._has_ended = True
            else:
                self._queue.append((_moved(item, self._device), totals))
        except BaseException as error:
            thread.error = error
        with thread.changed:
            thread.changed.notify_all()

    def list_pauses(self) -> list[Callable[[], None]]:
        return [self._pause]

    def goes_on(self) -> bool:
        return self.list_inputs()[0].goes_on()

    def item_kind(self) -> ItemKind:
        """A later pipe may ask at each item, which must not end the thread."""
        return self._kind if self._thread.value.running else self.list_inputs()[0].item_kind()

    def measure_pass(self, shard: Shard) -> Length:
        return self.list_inputs()[0].measure_pass(shard)

    def held_items(self) -> list[object]:
        return [item for item, _ in self._queue]

    def discard_items(self) -> None:
        self._pause()
        self._queue.clear()
        self._has_ended, self._thread.value.error = False, None
        super().discard_items()

    def check_checkpoint(self) -> list[str]:
        self._pause()
        thread = self._thread.value
        if thread.running is not None:
            raise RuntimeError("a pipe before prefetch cannot take a checkpoint: call state_dict() after it")
        if thread.error is not None:
            raise RuntimeError("a pipe before prefetch has failed, which a resume would hide") from thread.error
        return []

    def state_dict(self) -> State:
        self._pause()
        return {"queue": list(self._queue), "has_ended": self._has_ended}

    def load_state_dict(self, state: State) -> None:
        self.refuse_loading_alone()
        self.discard_items()
        self._queue.extend((_moved(item, self.device), totals) for item, totals in state["queue"])
        self._has_ended = state["has_ended"]

    def close_own(self) -> None:
        self._pause()

    def __getstate__(self) -> dict[str, object]:
        self._pause()
        return super().__getstate__()


def _moved(item: object, device: torch.device | None) -> object:
    def move(tensor: torch.Tensor) -> torch.Tensor:
        is_upload = tensor.is_cpu and device is not None and device.type == "cuda"
        return (tensor.pin_memory() if is_upload else tensor).to(device, non_blocking=is_upload)

    return item if device is None else tree_map_only(torch.Tensor, move, item)
