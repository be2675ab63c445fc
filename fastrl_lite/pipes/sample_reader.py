"""Sampling a buffer as a pipe."""

import warnings
from collections import deque

from fastrl_lite._arguments import check_int, check_optional_int
from fastrl_lite.places import DividedSampler
from fastrl_lite.runtime.node import END, ItemKind, Limit, Setting, State
from fastrl_lite.runtime.node_pipe import Source
from fastrl_lite.runtime.sharding import Shard
from fastrl_lite.runtime.whole_episodes import RowDivider


class SampleReader(Source, RowDivider):
    """Yields samples of a buffer, a view or a mixture.

    A pass is `count` batches. Without it, a pass is one epoch under an `EpochSampler`, with a shorter last batch, and
    otherwise endless. Workers divide a pass; each has a copy of a buffer in memory, as it was when they started.
    """

    def __init__(self, buffer: DividedSampler, batch_size: int, count: int | None = None) -> None:
        super().__init__()
        if not isinstance(buffer, DividedSampler):
            raise TypeError(f"buffer must be a ReplayBuffer, a view or a Mixture, not a {type(buffer).__name__}")
        self.buffer = buffer
        self.batch_size = check_int("batch_size", batch_size)
        self.count = check_optional_int("count", count, 0)
        self._given = Limit()
        self._ready: deque[object] = deque()
        self._has_ended = False  # this pass's epoch

    def begin_pass(self, restart: bool) -> None:
        self._given.refresh()
        self._has_ended &= not (restart and not self._ready)

    def next_item(self) -> object:
        if self.count is not None and self._given.used >= len(self._shard.envs(self.count)):
            return END
        item = self._ready.popleft() if self._ready else self._draw()
        if item is not END:
            self._given.total += 1
        return item

    def _draw(self) -> object:
        if self._has_ended:
            return END
        left = None if self.count is not None else self.buffer.count_left_in_epoch()
        if left is None:
            return self.buffer.sample(self.batch_size)
        batch = self.buffer.sample(min(self.batch_size, left)) if left else END  # a worker's share may be empty
        self._has_ended = left <= self.batch_size
        return batch

    def put_back(self, item: object) -> None:
        self._ready.appendleft(item)
        self._given.total -= 1

    def has_given_all(self) -> bool:
        return self._has_ended and not self._ready

    def pass_limit(self) -> Limit | None:
        return None if self.count is None else self._given

    def item_kind(self) -> ItemKind:
        return ItemKind.MANY

    def describe_settings(self) -> dict[str, Setting]:
        return {"batch_size": self.batch_size, "count": self.count}

    def save_state(self) -> State:
        return self.save_progress(0) | {"ready": list(self._ready), "draws": self.buffer.save_draws()}

    def load_state(self, state: State) -> None:
        self.buffer.load_draws(state["draws"])
        self._given.load(state["given"])
        self._ready, self._has_ended = deque(state["ready"]), state["has_ended"]

    def check_workers(self, workers: int) -> None:
        if self.buffer.has_priorities():
            warnings.warn(
                "each worker samples with a copy of the priorities, which update_priorities will not change. "
                "To update them, sample in this process.",
                stacklevel=2,
            )

    def restrict_to(self, shard: Shard) -> None:
        self.buffer.keep_share_of_draws(*shard, restart_count=0)
        if shard.worker:
            self._ready.clear()

    def keep_episodes_whole(self, workers: int, in_one_worker: bool) -> None:
        """Samples have no whole episodes to keep."""

    def splits_episodes(self, in_turn: bool) -> bool:
        return False

    def list_places(self) -> list[object]:
        return [self.buffer]

    def save_progress(self, owed_rows: int) -> State:
        return {"given": self._given.save(), "has_ended": self._has_ended}

    def take_over(self, restart_count: int, progress: State | None) -> None:
        self.buffer.keep_share_of_draws(*self._shard, restart_count)
        self._ready.clear()
        if progress is not None:
            self._given.load(progress["given"])
            self._has_ended = progress["has_ended"]
