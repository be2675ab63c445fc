"""Reading a store as a pipe."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastrl_lite._arguments import check_float, check_int
from fastrl_lite.datapipes.pipe import Local
from fastrl_lite.datapipes.sharding import Divided
from fastrl_lite.errors import StoreClosed


class StoreReader(Divided):
    """Yields a store's rows, up to `batch_size` at a time, until a read comes back empty.

    Each read waits up to `timeout` seconds; by default a queue is read until it is closed, and other stores until
    they have no more. With `consume=False`, and for a buffer, each pass scans all rows and marks none.
    """

    def __init__(self, store: Any, batch_size: int, consume: bool = True, *, timeout: float | None = None) -> None:
        super().__init__()
        if not hasattr(store, "scan"):
            raise TypeError(f"store must be a store or a ReplayBuffer, not a {type(store).__name__}")
        self.store = store
        self.batch_size = check_int("batch_size", batch_size)
        self.consume = bool(consume)
        self.timeout = None if timeout is None else check_float("timeout", timeout)
        self._seen, self._ended = 0, False
        self._scan = Local(batches=None)

    def _items(self, fresh: bool) -> Iterator[Any]:
        consuming = self.consume and hasattr(self.store, "read")
        if self._ended and not fresh:
            return
        if self._ended and not consuming:
            self._seen = 0
        self._ended = False
        # Workers that each see every row take turns by row; those that compete for rows need not.
        take_turns = self._shard.workers > 1 and not (consuming and getattr(self.store, "shares_reads", True))
        for rows in self._reads() if consuming else self._scanned():
            own = self._shard.owns(self._seen + np.arange(len(rows)))
            self._seen += len(rows)
            if take_turns:
                rows = list(itertools.compress(rows, own)) if isinstance(rows, list) else rows[own]
            if len(rows):
                yield rows
        self._ended = True

    def _reads(self) -> Iterator[Any]:
        until_closed = self.timeout is None and hasattr(self.store, "get_batch")
        while True:
            try:
                rows = self.store.read(self.batch_size, timeout=1.0 if until_closed else self.timeout or 0)
            except StoreClosed:
                return
            if len(rows):
                yield rows
            elif not until_closed:
                return

    def _scanned(self) -> Iterator[Any]:
        batches = self._scan.batches or self._scan_from(self._seen)
        while True:
            self._scan.batches = None  # a scan that raised would only seem to have ended
            if (rows := next(batches, None)) is None:
                return
            self._scan.batches = batches
            yield rows

    def _scan_from(self, skip: int) -> Iterator[Any]:
        for rows in self.store.scan(self.batch_size):
            if skip < len(rows):
                yield rows[skip:]
            skip = max(0, skip - len(rows))

    def _save(self) -> dict[str, Any]:
        return super()._save() | {"seen": self._seen, "ended": self._ended}

    def _load(self, saved: dict[str, Any]) -> None:
        super()._load(saved)
        self._seen, self._ended, self._scan.batches = saved["seen"], saved["ended"], None
