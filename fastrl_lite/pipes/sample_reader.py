"""Sampling a buffer as a pipe."""

import math
import multiprocessing
from collections.abc import Iterable

import numpy as np

from fastrl_lite._arguments import check_int, check_optional_int
from fastrl_lite._seeding import find_rank
from fastrl_lite.errors import NothingToSample
from fastrl_lite.places import DividedSampler, EpochSource
from fastrl_lite.runtime.pipe import END, ItemKind, Length, Setting, ShardedSource, State
from fastrl_lite.runtime.sharding import RowDivider, Shard
from fastrl_lite.samplers.fields import check_fields, sample_of


class _DividedEpochs:
    """A rank's batches of each epoch. The order follows from a seed and the epoch's number, so ranks need not talk."""

    def __init__(self, buffer: EpochSource, batch_size: int) -> None:
        self.buffer, self._batch_size = buffer, batch_size
        self.position = 0  # the batches of this epoch that all workers have given, as of this one's last turn
        self.epoch: int | None = None
        self._seed = self._batches = 0
        self._rows: int | None = None  # in this epoch, once it has been shuffled
        self._own: np.ndarray | None = None  # this rank's anchors, in order

    def begin_epoch(self, number: int | None = None) -> None:
        self._seed, self.epoch = self.buffer.seed_epoch(number)
        self.position, self._rows, self._own = 0, None, None

    def count_batches(self) -> int:
        """In a whole epoch, on each rank."""
        return self._batches if self._own is not None else self._count_batches(len(self._list_anchors()))

    def find_anchors(self, worker: int, goes_on: bool) -> np.ndarray | None:
        """Those of this worker's next batch. At the epoch's end None, unless it `goes_on` into the next."""
        own = self._shuffled()
        while goes_on and self.position + worker >= self._batches:
            position = self.position - self._batches
            self.begin_epoch()
            self.position, own = position, self._shuffled()
        batch = self.position + worker
        if batch >= self._batches:
            return None
        # Batches are full, as far as that leaves a row for each later one.
        start, stop = (min(at * self._batch_size, len(own) - (self._batches - at)) for at in (batch, batch + 1))
        return own[start:stop]

    def save(self) -> State:
        return {"epoch": self.epoch, "position": self.position, "rows": self._rows}

    def load(self, state: State) -> None:
        self.begin_epoch(state["epoch"])
        self.position, self._rows = state["position"], state["rows"]

    def _shuffled(self) -> np.ndarray:
        if self._own is None:
            anchors, (world_size, rank) = self._list_anchors(), find_rank()
            if not len(anchors):
                raise NothingToSample("cannot sample: the buffer has no rows to give")
            if self._rows not in (None, len(anchors)):
                raise ValueError(
                    f"this epoch of across_ranks had {self._rows} rows at the checkpoint, and the buffer now has "
                    f"{len(anchors)}. Restore the buffer, or start again without the state_dict"
                )
            order = np.random.default_rng([self._seed, self.epoch or 0]).permutation(anchors)
            own, self._batches = order[rank::world_size], self._count_batches(len(order))
            self._rows = len(order)
            self._own = own.copy() if len(own) >= self._batches else np.append(own, order[rank % len(order)])
        return self._own

    def _list_anchors(self) -> np.ndarray:
        anchors = self.buffer.list_anchors()
        assert anchors is not None
        return anchors

    def _count_batches(self, rows: int) -> int:
        return -(-rows // (self._batch_size * find_rank().world_size))


class SampleReader(ShardedSource, RowDivider):
    """Give samples of a buffer, as a pipe. Workers divide a pass; to update priorities, sample in this process.

    Args:
        buffer: A `ReplayBuffer`, a view of one, or a `Mixture`.
        batch_size: The rows in a sample.
        count: The batches in a pass. By default a pass is endless, or under an `EpochSampler` one epoch, with a
            shorter last batch.
        fields: Read only these fields, or dotted parts of fields.
        across_ranks: Under `torch.distributed`, each rank by default draws its own samples from all rows. With True,
            the ranks divide each epoch of an `EpochSampler`, and take equal numbers of batches. No row is left out,
            and one is repeated only where a batch would be empty. Their buffers must have the same rows and `seed`;
            without one, the order is that of seed 0.
    """

    def __init__(
        self,
        buffer: DividedSampler,
        batch_size: int,
        count: int | None = None,
        *,
        fields: str | Iterable[str] | None = None,
        across_ranks: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(buffer, DividedSampler):
            raise TypeError(f"buffer must be a ReplayBuffer, a view or a Mixture, not a {type(buffer).__name__}")
        self.buffer = buffer
        self.batch_size = check_int("batch_size", batch_size)
        self.count = check_optional_int("count", count, 0)
        self.fields = check_fields(fields)
        self.across_ranks = bool(across_ranks)
        self._has_ended = False  # this pass's epoch
        self._epochs: _DividedEpochs | None = None
        if across_ranks:
            if not isinstance(buffer, EpochSource) or buffer.list_anchors() is None:
                raise ValueError(
                    "across_ranks divides an epoch, so it needs a buffer or a view whose sampler is an EpochSampler, "
                    "or has one as its base. Under other samplers, each rank draws its own rows without it"
                )
            self._epochs = _DividedEpochs(buffer, self.batch_size)

    def begin_pass(self, restart: bool) -> None:
        starts_again = restart and self.has_given_all()
        self._has_ended &= not starts_again
        if self._epochs is not None and (starts_again or self._epochs.epoch is None):
            self._epochs.begin_epoch()
        super().begin_pass(restart)

    def set_seed(self, seed: int) -> None:
        """Called by a plain DataLoader as it starts a pass, whose workers may be new copies. The seed is not used."""
        if self._epochs is not None and not self._epochs.position and not multiprocessing.current_process().daemon:
            self._epochs.begin_epoch()

    def items_per_pass(self) -> int | None:
        return None if self.count is None else len(self._shard.envs(self.count))

    def next_item(self) -> object:
        if self._has_ended:
            return END
        if self._epochs is not None:
            return self._next_of_rank(self._epochs)
        left = None if self.count is not None else self.buffer.count_left_in_epoch()
        if left is None:
            return sample_of(self.buffer, self.batch_size, self.fields)
        # A worker's share may be empty.
        batch = sample_of(self.buffer, min(self.batch_size, left), self.fields) if left else END
        self._has_ended = left <= self.batch_size
        return batch

    def _next_of_rank(self, epochs: _DividedEpochs) -> object:
        workers, worker = self._shard
        anchors = epochs.find_anchors(worker, goes_on=self.count is not None)
        batch = END if anchors is None else epochs.buffer.sample_anchors(anchors, self.fields)
        epochs.position += workers
        self._has_ended = self.count is None and epochs.position + worker >= epochs.count_batches()
        return batch

    def rereads(self) -> bool:
        return self.count is None and self.buffer.count_left_in_epoch() is not None

    def may_hold_items(self) -> bool:
        return self._epochs is None and bool(self.outlet.total) and not self._has_ended and self.rereads()

    def end_pass(self) -> None:
        if self.outlet.total and not self._has_ended:
            raise ValueError(
                "this SampleReader is in mid-epoch, so the rows that it has given would be missing from each epoch of "
                "a plain DataLoader. Use data_loader in its place, or finish the epoch first"
            )

    def has_given_all(self) -> bool:
        return self._has_ended and not self.outlet.ready

    def measure_pass(self, shard: Shard) -> Length:
        if self.count is None and self._epochs is not None:
            return Length(len(shard.envs(self._epochs.count_batches())))
        if self.count is None and self.buffer.count_left_in_epoch() is not None:
            return Length()
        batches = math.inf if self.count is None else len(shard.envs(self.count))
        return Length(batches)

    def item_kind(self) -> ItemKind:
        return ItemKind.MANY

    def describe_settings(self) -> dict[str, Setting]:
        of_ranks = {"across_ranks": self.across_ranks, "rank": find_rank().number}
        return {"batch_size": self.batch_size, "count": self.count, **of_ranks}

    def state_dict(self) -> State:
        return self.save_progress(0) | {"draws": self.buffer.save_draws()}

    def load_state_dict(self, state: State) -> None:
        self.buffer.load_draws(state["draws"])
        self._load_progress(state)

    def keep_share(self, shard: Shard) -> None:
        self.buffer.keep_share_of_draws(*shard, restart_count=0)

    def keep_episodes_whole(self, workers: int, in_one_worker: bool) -> None:
        """Samples have no whole episodes to keep."""

    def splits_episodes(self, in_turn: bool) -> bool:
        return False

    def list_places(self) -> list[object]:
        return [self.buffer]

    def save_progress(self, owed_rows: int) -> State:
        return {"has_ended": self._has_ended} | ({} if self._epochs is None else self._epochs.save())

    def take_over(self, life: int, progress: State | None) -> None:
        self.buffer.keep_share_of_draws(*self._shard, life)
        if progress is not None:
            self._load_progress(progress)

    def _load_progress(self, progress: State) -> None:
        self._has_ended = progress["has_ended"]
        if self._epochs is not None:
            self._epochs.load(progress)
