"""Reading a store as a pipe."""

import dataclasses
import enum
import itertools
from collections.abc import Iterator

import numpy as np
from torch.utils.data import get_worker_info

from fastrl_lite import _interrupts
from fastrl_lite._arguments import check_float, check_int
from fastrl_lite._holders import Local
from fastrl_lite.data import StepBatch
from fastrl_lite.errors import StoreClosed
from fastrl_lite.places import DescribedStream, PositionedStream, RowSource, RowStream, Tasks
from fastrl_lite.runtime.pipe import END, ItemKind, Setting, ShardedSource, State
from fastrl_lite.runtime.sharding import RowDivider, Shard
from fastrl_lite.runtime.worker import WorkerDataset

_QUEUE_WAIT_SECONDS = 1.0  # of one read, after which a queue gives what it has

Part = StepBatch | Tasks


class _Division(enum.StrEnum):
    """How workers that each see every row share them out. It never changes in mid-scan, or rows would be lost."""

    BY_ROW = "row"
    BY_EPISODE = "episode"
    BY_ENV = "env"
    ALL_TO_FIRST = "first"


@dataclasses.dataclass
class _Scan:
    parts: Iterator[Part] | None = None


class StoreReader(ShardedSource, RowDivider):
    """Give a store's rows in batches, until a read comes back empty.

    Workers that each see every row take turns by row, or by episode if a window comes after the reader.

    Args:
        store: A store or a `ReplayBuffer`.
        batch_size: The most rows in a batch.
        consume: Whether rows are taken as `store.read` takes them. A loader or a collector then claims no batch before
            it is asked for one. With False, and for a buffer, each pass scans all rows and marks none.
        timeout: The seconds that each read may wait. By default a queue is read until it is closed, and other stores
            until they have no more.
    """

    state_is_progress = True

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
        self._scan = Local(_Scan)
        self._resume_at: int | None = None  # the row of a file that a resumed run goes on from
        self._stream: RowStream | None = None  # the store, if it is consumed and not scanned
        self._competes = self._waits_for_close = False
        self._division = self._next_division = _Division.BY_ROW  # of this scan, and from the next on

    def _competes_for_rows(self) -> bool:
        """Whether a row that it reads is gone for its copies in other workers."""
        store = self.store
        if not self.consume or not isinstance(store, RowStream):
            return False
        return store.shares_reads if isinstance(store, DescribedStream) else True

    def keep_episodes_whole(self, workers: int, in_one_worker: bool) -> None:
        if max(workers, self._shard.workers) > 1 and self._competes_for_rows():
            raise ValueError(
                f"workers compete for the rows of this {type(self.store).__name__}, so each would get pieces of "
                "every episode, and windows need whole ones. Read it with one worker or with consume=False, or make "
                "the windows before the rows are stored."
            )
        if in_one_worker:
            self._next_division = _Division.ALL_TO_FIRST
        elif self._next_division is _Division.BY_ROW:
            self._next_division = _Division.BY_EPISODE

    def goes_by_episode(self) -> bool:
        """Whether workers must keep each episode whole from its next scan on."""
        return self._next_division is not _Division.BY_ROW

    def splits_episodes(self, in_turn: bool) -> bool:
        keeps_order = in_turn and self.batch_size == 1
        return not self.goes_by_episode() and not keeps_order

    def check_chain(self) -> None:
        worker = get_worker_info()
        if worker and not isinstance(worker.dataset, WorkerDataset) and self._competes_for_rows():
            raise ValueError(
                f"a plain DataLoader's workers read ahead, so rows they take from this {type(self.store).__name__} "
                "would be lost at a break. Use data_loader in its place, or pass consume=False"
            )

    def rereads(self) -> bool:
        return not (self.consume and isinstance(self.store, RowStream))

    def end_pass(self) -> None:
        self._has_ended, self._scan.value.parts = True, None

    def begin_pass(self, restart: bool) -> None:
        if restart and self._has_ended:
            self._has_ended = self.outlet.is_drained = False
            if self._stream is None:
                self._seen = 0

    def next_item(self) -> object:
        while not self._has_ended:
            _interrupts.check_overdue()
            part = self._scan_on() if self._stream is None else self._read(self._stream)
            if part is None:
                self._has_ended = True
            elif len(own := self._own_rows(part)):
                return own
        return END

    def prepare_pass(self) -> None:
        store = self.store
        self._stream = store if self.consume and isinstance(store, RowStream) else None
        self._competes = self._competes_for_rows()
        self._waits_for_close = isinstance(store, DescribedStream) and self.timeout is None and store.ends_when_closed

    def _own_rows(self, part: Part) -> Part:
        first, self._seen = self._seen, self._seen + len(part)
        if not first:
            self._division = self._next_division
        if self._shard.workers == 1 or self._competes or not len(part):
            return part
        if self._division is _Division.ALL_TO_FIRST:
            turns = np.zeros(len(part), np.int64)
        elif self._division is _Division.BY_ROW or isinstance(part, list):
            turns = np.arange(first, self._seen)
        else:
            has_episode_id = self._division is _Division.BY_EPISODE and "episode_id" in part
            turns = _ids(part, "episode_id" if has_episode_id else "env_id")
        is_own = np.asarray(self._shard.owns(turns))
        return list(itertools.compress(part, is_own)) if isinstance(part, list) else part[is_own]

    def _read(self, stream: RowStream) -> Part | None:
        """None at the end. An empty part means that a queue has nothing yet."""
        timeout = _QUEUE_WAIT_SECONDS if self._waits_for_close else self.timeout or 0
        try:
            self._find_place()
            part = stream.read(self.batch_size, timeout=timeout)
        except StoreClosed:
            return None
        return part if len(part) or self._waits_for_close else None

    def _position(self) -> int | None:
        stream = self._stream
        if self._resume_at is not None or self._competes or not isinstance(stream, PositionedStream):
            return self._resume_at
        return stream.tell()

    def _find_place(self) -> None:
        stream, position = self._stream, self._resume_at
        if position is not None and not self._competes and isinstance(stream, PositionedStream):
            if stream.tell() > position:
                stream.rewind()
            while stream.tell() < position and len(stream.read(min(position - stream.tell(), self.batch_size))):
                _interrupts.check_overdue()
        self._resume_at = None

    def _scan_on(self) -> Part | None:
        scan = self._scan.value
        parts = scan.parts or self._scan_from(self._seen)
        scan.parts = None  # a scan that raised would only seem to have ended
        part = next(parts, None)
        if part is not None:
            scan.parts = parts
        return part

    def _scan_from(self, skip: int) -> Iterator[Part]:
        for part in self.store.scan(self.batch_size):
            if skip < len(part):
                yield part[skip:] if skip else part
            skip = max(0, skip - len(part))

    def item_kind(self) -> ItemKind:
        return ItemKind.MANY

    def describe_settings(self) -> dict[str, Setting]:
        return {"batch_size": self.batch_size, "consume": self.consume}

    def state_dict(self) -> State:
        return {
            "seen": self._seen,
            "has_ended": self._has_ended,
            "position": self._position(),
            "division": self._division.value,
        }

    def load_state_dict(self, state: State) -> None:
        self._seen, self._has_ended = state["seen"], state["has_ended"]
        self._scan.value.parts, self._resume_at = None, state["position"]
        self._division = _Division(state["division"])

    def keep_share(self, shard: Shard) -> None:
        self._division = self._next_division
        if self._division is _Division.BY_EPISODE:
            self._division = _Division.BY_ENV  # as the rows are that were read before the workers started

    def list_places(self) -> list[object]:
        return [self.store]

    def consumes_rows(self) -> bool:
        return self._competes_for_rows()

    def repeats_rows(self) -> bool:
        return not self._competes_for_rows()

    def may_wait(self) -> bool:
        return True


def _ids(rows: StepBatch, name: str) -> np.ndarray:
    """Zeros if the rows lack the field, so that one worker gets them all."""
    if name not in rows:
        return np.zeros(len(rows), np.int64)
    ids, _ = rows.to_arrays()[name,]  # which leaves them packed
    return ids.astype(np.int64)
