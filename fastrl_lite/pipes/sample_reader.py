"""Sampling a buffer as a pipe."""

import math
import warnings
from collections.abc import Iterable

from fastrl_lite._arguments import check_int, check_optional_int
from fastrl_lite.places import DividedSampler
from fastrl_lite.runtime.pipe import END, ItemKind, Length, Setting, ShardedSource, State
from fastrl_lite.runtime.sharding import RowDivider, Shard
from fastrl_lite.samplers.fields import check_fields, sample_of


class SampleReader(ShardedSource, RowDivider):
    """Yields samples of a buffer, a view or a mixture.

    A pass is `count` batches. Without it, a pass is one epoch under an `EpochSampler`, with a shorter last batch, and
    otherwise endless. Workers divide a pass; each has a copy of a buffer in memory, as it was when they started.
    With `fields`, only those fields, or dotted parts of fields, are read.
    """

    def __init__(
        self,
        buffer: DividedSampler,
        batch_size: int,
        count: int | None = None,
        *,
        fields: str | Iterable[str] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(buffer, DividedSampler):
            raise TypeError(f"buffer must be a ReplayBuffer, a view or a Mixture, not a {type(buffer).__name__}")
        self.buffer = buffer
        self.batch_size = check_int("batch_size", batch_size)
        self.count = check_optional_int("count", count, 0)
        self.fields = check_fields(fields)
        self._has_ended = False  # this pass's epoch

    def begin_pass(self, restart: bool) -> None:
        self._has_ended &= not (restart and self.has_given_all())
        super().begin_pass(restart)

    def items_per_pass(self) -> int | None:
        return None if self.count is None else len(self._shard.envs(self.count))

    def next_item(self) -> object:
        if self._has_ended:
            return END
        left = None if self.count is not None else self.buffer.count_left_in_epoch()
        if left is None:
            return sample_of(self.buffer, self.batch_size, self.fields)
        # A worker's share may be empty.
        batch = sample_of(self.buffer, min(self.batch_size, left), self.fields) if left else END
        self._has_ended = left <= self.batch_size
        return batch

    def has_given_all(self) -> bool:
        return self._has_ended and not self.outlet.ready

    def measure_pass(self, shard: Shard) -> Length:
        if self.count is None and self.buffer.count_left_in_epoch() is not None:
            return Length()
        batches = math.inf if self.count is None else len(shard.envs(self.count))
        return Length(batches)

    def item_kind(self) -> ItemKind:
        return ItemKind.MANY

    def describe_settings(self) -> dict[str, Setting]:
        return {"batch_size": self.batch_size, "count": self.count}

    def state_dict(self) -> State:
        return self.save_progress(0) | {"draws": self.buffer.save_draws()}

    def load_state_dict(self, state: State) -> None:
        self.buffer.load_draws(state["draws"])
        self._has_ended = state["has_ended"]

    def check_workers(self, workers: int) -> None:
        if self.buffer.has_priorities():
            warnings.warn(
                "each worker samples with a copy of the priorities, which update_priorities will not change. "
                "To update them, sample in this process.",
                stacklevel=2,
            )

    def keep_share(self, shard: Shard) -> None:
        self.buffer.keep_share_of_draws(*shard, restart_count=0)

    def keep_episodes_whole(self, workers: int, in_one_worker: bool) -> None:
        """Samples have no whole episodes to keep."""

    def splits_episodes(self, in_turn: bool) -> bool:
        return False

    def list_places(self) -> list[object]:
        return [self.buffer]

    def save_progress(self, owed_rows: int) -> State:
        return {"has_ended": self._has_ended}

    def take_over(self, life: int, progress: State | None) -> None:
        self.buffer.keep_share_of_draws(*self._shard, life)
        if progress is not None:
            self._has_ended = progress["has_ended"]
