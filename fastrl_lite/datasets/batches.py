"""Building standard rows from a dataset's runs."""

from collections.abc import Iterator

import numpy as np

from fastrl_lite._core.stepping import sum_in_episodes
from fastrl_lite.data.rows import Rows
from fastrl_lite.datasets.dataset import Dataset
from fastrl_lite.datasets.window import Columns, Window

MAX_BATCH_BYTES = 256 << 20
_PICTURE_BYTES, _PICTURE_ROWS = 8 << 20, 64  # a batch of decoded pictures stops at the greater of these
_BLOCK_BYTES = 2 << 20  # built at once, however small the batches are; much more would not fit the cache


def read_batches(
    dataset: Dataset, runs: np.ndarray, position: int, batch_size: int, first_id: int
) -> Iterator[tuple[Rows, int]]:
    """The rows of `runs`, which are whole episodes, from `position` on. Each batch comes with the position after it."""
    stops = runs["position"] + runs["length"]
    first_run = int(np.searchsorted(stops, position, side="right"))
    if first_run == len(runs):
        return
    runs = runs[np.searchsorted(runs["episode"], runs["episode"][first_run]) :]
    given = int(np.clip(position - runs["position"], 0, runs["length"]).sum())

    row_bytes = dataset.schema.likely_bytes
    if any(field.is_picture for field in dataset.fields):
        batch_size = min(batch_size, max(_PICTURE_ROWS, _PICTURE_BYTES // row_bytes))
    batch_size = max(1, min(batch_size, MAX_BATCH_BYTES // row_bytes))
    block_size = batch_size * max(1, _BLOCK_BYTES // (batch_size * row_bytes))
    builder = _RowBuilder(dataset, runs, first_id)
    for start in range(0, given, block_size):
        builder.build(start, min(start + block_size, given))  # for the episode's rewards so far
    for start in range(given, builder.row_count, block_size):
        rows, positions = builder.build(start, min(start + block_size, builder.row_count))
        for first in range(0, len(rows), batch_size):
            batch = rows[first : first + batch_size]
            yield batch, int(positions[first + len(batch) - 1]) + 1


class _RowBuilder:
    """Counts rows from the first of its runs, and has to be asked for them in turn."""

    def __init__(self, dataset: Dataset, runs: np.ndarray, first_id: int) -> None:
        self._dataset = dataset
        self._runs = runs
        self._first_id = first_id
        self._stops = runs["length"].cumsum()
        self.row_count = int(self._stops[-1])
        # For each run, the first row of the source that a later one needs, or that follows its last row.
        needed = np.append(runs["start"][1:], np.iinfo(np.int64).max)
        if dataset.derives_next_state:
            needed = np.minimum(needed, runs["successor"])
        self._needed_later = np.minimum.accumulate(needed[::-1])[::-1]
        self._window = Window(dataset.read_pieces(runs))
        self._copied = [field.leaf.path for field in dataset.fields]
        self._states = [path for path in self._copied if path[0] == "state"]
        self._episode, self._total_reward = -1, 0.0  # of the last row

    def build(self, start: int, stop: int) -> tuple[Rows, np.ndarray]:
        """These rows, and their positions."""
        first, last = np.searchsorted(self._stops, [start, stop - 1], side="right")
        runs, stops = self._runs[first : last + 1], self._stops[first : last + 1]
        starts = stops - runs["length"]
        counts = np.minimum(stops, stop) - np.maximum(starts, start)
        numbers = np.arange(start, stop)

        def count_from(name: str) -> np.ndarray:
            return numbers + np.repeat(runs[name] - starts, counts)

        is_ended = stops <= stop
        ended, last_rows = runs[is_ended], stops[is_ended] - 1 - start
        source_rows = count_from("start")
        self._window.release_before(int(min(source_rows[0], self._needed_later[first])))
        columns = self._window.take(source_rows, self._copied)
        if self._dataset.derives_next_state:
            successors = source_rows + 1
            successors[last_rows] = ended["successor"]
            next_states = self._window.take(successors, self._states)
            columns |= {("next_state", *path[1:]): values for path, values in next_states.items()}

        episodes = np.repeat(runs["episode"], counts)
        terminated, truncated, masked = np.zeros((3, len(numbers)), bool)
        masked[last_rows] = ended["masked"]
        terminated[last_rows], truncated[last_rows] = ended["terminated"], ended["truncated"]
        zeros, step_n = np.zeros(len(numbers), np.int64), count_from("step_n")
        derived: Columns = {
            ("terminated",): terminated,
            ("truncated",): truncated,
            ("discount",): (~(terminated | masked)).astype(np.float32),
            ("env_id",): zeros,
            ("proc_id",): zeros,
            ("step_n",): step_n,
            ("next_step_n",): step_n + np.repeat(runs["span"], counts),
            ("episode_n",): episodes + 1,
            ("episode_id",): episodes + self._first_id,
        }
        if ("reward",) in columns:
            derived["total_reward",] = self._add_up(columns["reward",], episodes)
        columns = derived | columns
        schema = self._dataset.schema
        arrays = {leaf.path: (columns[leaf.path], leaf.dtype) for leaf in schema.leaves}
        return Rows.from_arrays(arrays, schema, schema.gamma), count_from("position")

    def _add_up(self, rewards: np.ndarray, episodes: np.ndarray) -> np.ndarray:
        totals = rewards.astype(np.float64)
        if episodes[0] == self._episode:
            totals[0] += self._total_reward
        sum_in_episodes(totals, episodes)  # differences of one long sum would carry a NaN into every later episode
        self._episode, self._total_reward = int(episodes[-1]), float(totals[-1])
        with np.errstate(over="ignore"):
            return totals.astype(np.float32)
