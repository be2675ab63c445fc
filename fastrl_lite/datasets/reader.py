"""Reading data that others made, as a pipe."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from fastrl_lite._arguments import check_int
from fastrl_lite._holders import Local
from fastrl_lite._process import after_fork
from fastrl_lite.data import StepBatch
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Leaf
from fastrl_lite.datasets.batches import read_batches
from fastrl_lite.datasets.columns import Names
from fastrl_lite.datasets.dataset import Dataset
from fastrl_lite.datasets.ends import TimeLimit
from fastrl_lite.datasets.sources import DataSource
from fastrl_lite.envs.ledger import first_episode_id
from fastrl_lite.runtime.pipe import END, ItemKind, Length, Setting, ShardedSource, State
from fastrl_lite.runtime.sharding import RowDivider, Shard, count_batches


class _Pass:
    """The iterator of the pass under way. It is opened again from the position after a fork or an error."""

    def __init__(self) -> None:
        self.batches: Iterator[tuple[Rows, int]] | None = None
        after_fork(self, _Pass.forget)  # a child would share the position in each open file

    def forget(self) -> None:
        self.batches = None


class DatasetReader(ShardedSource, RowDivider):
    """Yields the steps of a file, a folder, a list of files or a table as standard rows, each episode in order.

    It knows the layouts of D4RL, Stable-Baselines, imitation, RLlib, d3rlpy, OGBench, Dreamer, ExORL, LeRobot,
    robomimic, LIBERO, Isaac Lab, ManiSkill, ALOHA and Diffusion Policy, and each field's usual spellings. Missing
    fields are derived, and one warning counts what was left out. Workers take turns by episode.

    Args:
        source: A path, a list of paths, a DataFrame, an Arrow table, or a mapping of arrays.
        batch_size: The most rows in a batch.
        names: Maps our fields to a column, a list of columns to stack, or a pattern. It works inside any layout.
        drop: Names or patterns of columns to ignore.
        dtype: The type of floating observations, such as `torch.float32`.
        image_size: The `(height, width)` that videos and encoded pictures are scaled to.
        time_limit: For a source with one end flag, or none. An episode that reaches this many steps is truncated,
            and one that ends earlier is terminal. `math.inf` means no limit, and `"all"` that every end is a
            truncation.
    """

    state_is_progress = True

    def __init__(
        self,
        source: DataSource,
        batch_size: int = 4096,
        *,
        names: Names | None = None,
        drop: Sequence[str] = (),
        dtype: torch.dtype | None = None,
        image_size: tuple[int, int] | None = None,
        time_limit: TimeLimit = None,
    ) -> None:
        super().__init__()
        self.batch_size = check_int("batch_size", batch_size)
        self._dataset = Dataset(source, names, drop, dtype=dtype, image_size=image_size, time_limit=time_limit)
        if warning := self._dataset.warning():
            warnings.warn(warning, stacklevel=2)
        self._first_id = first_episode_id()
        self._position = 0  # among the rows of all workers
        self._has_ended = False
        self._pass = Local(_Pass)
        self._gives_all_to_first = self._will_give_all_to_first = False  # in this pass, and from the next on
        self._last_env_id = 0
        self._handed_over: list[int] | None = None  # the episode that was under way as workers started, and its env

    def begin_pass(self, restart: bool) -> None:
        if restart and self._has_ended:
            self._position, self._has_ended, self._handed_over = 0, False, None
            self.outlet.is_drained = False
            self._pass.value.forget()

    def rereads(self) -> bool:
        return True

    def end_pass(self) -> None:
        self._has_ended = True

    def next_item(self) -> object:
        if self._has_ended:
            return END
        this_pass = self._pass.value
        batches = this_pass.batches or self._read_own_batches()
        this_pass.forget()  # a read that raised would only seem to have ended
        rows, self._position = next(batches, (None, self._dataset.row_count))
        if rows is None:
            self._has_ended = True
            return END
        this_pass.batches = batches
        self._last_env_id = int(rows.numbers("env_id", np.int64)[-1])
        return StepBatch.from_rows(rows)

    def _read_own_batches(self) -> Iterator[tuple[Rows, int]]:
        if not self._position:
            self._gives_all_to_first = self._will_give_all_to_first
        runs = self._dataset.runs
        if self._shard.workers > 1:
            turns = np.zeros(len(runs), np.int64) if self._gives_all_to_first else runs["episode"].copy()
            if self._handed_over is not None and not self._gives_all_to_first:
                episode, env_id = self._handed_over
                turns[runs["episode"] == episode] = env_id
            runs = runs[self._shard.owns(turns)]
        return read_batches(self._dataset, runs, self._position, self.batch_size, self._first_id)

    def close_own(self) -> None:
        self._pass.value.forget()

    def item_kind(self) -> ItemKind:
        return ItemKind.MANY

    def row_leaves(self) -> Sequence[Leaf]:
        return self._dataset.schema.leaves

    def rows_per_pass(self) -> int:
        """The rows that a pass gives, over all workers."""
        return self._dataset.row_count

    def measure_pass(self, shard: Shard) -> Length:
        rows = self._dataset.row_count if shard.workers == 1 else None
        return Length(count_batches(rows, self.batch_size, drop_last=False), rows)

    def describe_settings(self) -> dict[str, Setting]:
        return {"batch_size": self.batch_size, "rows": self._dataset.row_count}

    def state_dict(self) -> State:
        return {
            "checksum": self._dataset.checksum,
            "first_id": self._first_id,
            "position": self._position,
            "has_ended": self._has_ended,
            "gives_all_to_first": self._gives_all_to_first,
            "last_env_id": self._last_env_id,
            "handed_over": self._handed_over,
        }

    def load_state_dict(self, state: State) -> None:
        if state["checksum"] != self._dataset.checksum:
            raise ValueError(
                f"this state is of a DatasetReader with other episodes than those of {self._dataset.label}"
            )
        self._first_id, self._position, self._has_ended = state["first_id"], state["position"], state["has_ended"]
        self._gives_all_to_first = state["gives_all_to_first"]
        self._last_env_id, self._handed_over = state["last_env_id"], state["handed_over"]
        self._pass.value.forget()

    def keep_episodes_whole(self, workers: int, in_one_worker: bool) -> None:
        self._will_give_all_to_first |= in_one_worker

    def splits_episodes(self, in_turn: bool) -> bool:
        return False

    def keep_share(self, shard: Shard) -> None:
        """Later pipes shard the rows that they hold by env, so the episode under way goes to its env's worker."""
        if self._position:
            self._handed_over = [int(self._run_before(self._position)["episode"]), self._last_env_id]
        self._gives_all_to_first = self._will_give_all_to_first
        self._pass.value.forget()

    def _run_before(self, position: int) -> np.void:
        runs = self._dataset.runs
        return runs[np.searchsorted(runs["position"], position) - 1]
