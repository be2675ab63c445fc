"""Reading a store as a pipe."""

import dataclasses
import itertools
import os
from collections import deque
from collections.abc import Iterator

import numpy as np

from fastrl_lite import _interrupts
from fastrl_lite._arguments import check_float, check_int
from fastrl_lite.data import StepBatch
from fastrl_lite.datapipes.holders import Local
from fastrl_lite.errors import StoreClosed
from fastrl_lite.places import DescribedStream, RowSource, RowStream, Tasks
from fastrl_lite.runtime.node import END, Setting, State
from fastrl_lite.runtime.node_pipe import Source
from fastrl_lite.runtime.sharding import Shard

_QUEUE_WAIT_SECONDS = 1.0  # of one read, after which a queue gives what it has

Part = StepBatch | Tasks


@dataclasses.dataclass
class _Handle:
    """How far this process's handle of the store has got. A copy of a handle starts from the first row."""

    scan: Iterator[Part] | None = None
    rows_read: int = 0
    process: int = dataclasses.field(default_factory=os.getpid)


class StoreReader(Source):
    """Yields a store's rows, up to `batch_size` at a time, until a read comes back empty.

    Each read waits up to `timeout` seconds; by default a queue is read until it is closed, and other stores until
    they have no more. With `consume=False`, and for a buffer, each pass scans all rows and marks none.
    """

    def __init__(
        self, store: RowSource, batch_size: int, consume: bool = True, *, timeout: float | None = None
    ) -> None:
        super().__init__()
        if not isinstance(store, RowSource):
            raise TypeError(f"store must be a store or a ReplayBuffer, not a {type(store).__name__}")
        self.store = store
        self.batch_size = check_int("batch_size", batch_size)
        self.consume = bool(consume)
        self.timeout = None if timeout is None else check_float("timeout", timeout)
        self._seen = 0
        self._has_ended = False
        self._ready: deque[object] = deque()
        self._handle = Local(_Handle)
        self._look_at_store()

    def _look_at_store(self) -> None:
        store = self.store
        self._consumes = self.consume and isinstance(store, RowStream)
        self._competes = self._consumes and (store.shares_reads if isinstance(store, DescribedStream) else True)
        self._waits_for_close = self.timeout is None and isinstance(store, DescribedStream) and store.ends_when_closed

    def prepare_pass(self) -> None:
        self._look_at_store()
        if self._handle.value.process != os.getpid():
            self._handle.value = _Handle()
        super().prepare_pass()

    def begin_pass(self, restart: bool) -> None:
        if restart and self._has_ended:
            self._has_ended = False
            if not self._consumes:
                self._seen = 0

    def next_item(self) -> object:
        if self._ready:
            return self._ready.popleft()
        while not self._has_ended:
            _interrupts.check_overdue()
            part = self._read() if self._consumes else self._scan_on()
            if part is None:
                self._has_ended = True
            elif len(own := self._own_rows(part)):
                return own
        return END

    def put_back(self, item: object) -> None:
        self._ready.appendleft(item)

    def _own_rows(self, part: Part) -> Part:
        """Workers that each see every row take turns by row; those that compete for rows need not."""
        first, self._seen = self._seen, self._seen + len(part)
        if self._shard.workers == 1 or self._competes:
            return part
        is_own = np.asarray(self._shard.owns(np.arange(first, self._seen)))
        return list(itertools.compress(part, is_own)) if isinstance(part, list) else part[is_own]

    def _read(self) -> Part | None:
        """None at the end. An empty part means that there is nothing new yet."""
        store: RowStream = self.store  # type: ignore[assignment]
        handle = self._handle.value
        # A file's new handle gives again what was read before a resume, or before the workers started.
        repeated = 0 if self._competes else max(0, self._seen - handle.rows_read)
        timeout = _QUEUE_WAIT_SECONDS if self._waits_for_close else self.timeout or 0
        try:
            part = store.read(min(repeated, self.batch_size) or self.batch_size, timeout=timeout)
        except StoreClosed:
            return None
        handle.rows_read += len(part)
        if not len(part):
            return part if self._waits_for_close else None
        return part[:0] if repeated else part

    def _scan_on(self) -> Part | None:
        handle = self._handle.value
        scan = handle.scan or self._scan_from(self._seen)
        handle.scan = None  # a scan that raised would only seem to have ended
        part = next(scan, None)
        if part is not None:
            handle.scan = scan
        return part

    def _scan_from(self, skip: int) -> Iterator[Part]:
        for part in self.store.scan(self.batch_size):
            if skip < len(part):
                yield part[skip:] if skip else part
            skip = max(0, skip - len(part))

    def describe_settings(self) -> dict[str, Setting]:
        return {"batch_size": self.batch_size, "consume": self.consume}

    def save_state(self) -> State:
        return self.save_progress(0) | {"ready": list(self._ready)}

    def load_state(self, state: State) -> None:
        self._seen, self._has_ended, self._ready = state["seen"], state["has_ended"], deque(state["ready"])
        self._handle.value.scan = None

    def restrict_to(self, shard: Shard) -> None:
        self._ready = deque(shard.keep(self._ready))

    def list_places(self) -> list[object]:
        return [self.store]

    def may_wait(self) -> bool:
        return True

    def save_progress(self, owed_rows: int) -> State:
        return {"seen": self._seen, "has_ended": self._has_ended}

    def take_over(self, restart_count: int, progress: State | None) -> None:
        self._ready.clear()
        if progress is not None:
            self.load_state(progress | {"ready": []})
