"""Runs of successive rows around each anchor."""

import numpy as np

from fastrl_lite._arguments import check_choice, check_int
from fastrl_lite._core.linking import Kind
from fastrl_lite._core.sampling import SumTree, reduce_runs
from fastrl_lite.episodes.index import EpisodeIndex, episode_index
from fastrl_lite.errors import NothingToSample
from fastrl_lite.samplers.anchored import AnchoredSampler, Anchors, draw_anchors
from fastrl_lite.samplers.base import KeysAndColumns, Restrictable, Sampler, UniformSampler
from fastrl_lite.samplers.ring_view import PADDING, RingView

_WITHIN_EPISODE = 1 << Kind.FOLLOWS | 1 << Kind.PAST_END | 1 << Kind.SLIDES  # the links that a run goes along
_WEIGHT_OF_LARGEST = 0.9  # in a run's priority, beside the mean's, as R2D2 has it
_FRUITLESS_DRAWS = 50  # times the draws that one whole run should take; then a base is taken to have none
_ROWS_AT_ONCE = 1 << 16


class SequenceSampler(AnchoredSampler):
    """Samples runs of successive rows, as columns of shape `[batch, before + length, ...]`.

    A run goes on to the row of its episode whose `step_n` is one higher, or equals its `next_step_n`. It stops at a
    gap. With any argument but `length`, samples have `sample_mask`, which marks the rows that are not padding.

    Args:
        length: The rows from the anchor on.
        pad: Whether any row may be an anchor, with padding after it. Otherwise only rows that start a whole run are.
        before: The rows ahead of the anchor, as for a burn-in. Missing ones are always padded.
        edge: Padding is `"zero"`, or `"repeat"` for the nearest real row.
        cross_episodes: Whether a run follows its env into the next episode. `sample_first` then marks the starts.
        base: The sampler that chooses the anchors. The default is uniform.
    """

    def __init__(
        self,
        length: int,
        pad: bool = False,
        *,
        before: int = 0,
        edge: str = "zero",
        cross_episodes: bool = False,
        base: Sampler | None = None,
    ) -> None:
        super().__init__(base)
        self._length = check_int("length", length)
        self._pad = bool(pad)
        self._before = check_int("before", before, 0)
        self._edge = check_choice("edge", edge, ("zero", "repeat"))
        self._cross_episodes = bool(cross_episodes)
        self._gives_mask = bool(pad or before or edge != "zero" or cross_episodes or base is not None)
        self._link_kinds = _WITHIN_EPISODE | self._cross_episodes << Kind.NEXT_EPISODE

    @property
    def length(self) -> int:
        """The rows of a run from its anchor on."""
        return self._length

    @property
    def pad(self) -> bool:
        """Whether a run may end early, with padding after it."""
        return self._pad

    @property
    def before(self) -> int:
        """The burn-in rows ahead of the anchor."""
        return self._before

    def settings(self) -> dict[str, object]:
        options = {"before": self._before, "edge": self._edge, "cross_episodes": self._cross_episodes}
        return {"length": self._length, "pad": self._pad} | options | super().settings()

    def start(self, capacity: int) -> None:
        super().start(capacity)
        self._whole_runs = None if self._pad else WholeRuns(capacity, self._length, self._link_kinds, self.base)

    def catch_up(self, rows: RingView) -> EpisodeIndex:
        """Bring the index of episodes, and the starts of whole runs, up to date with `rows`."""
        index = episode_index(rows)
        if self._whole_runs is not None:
            self._whole_runs.catch_up(rows, index)
        return index

    def draw(self, rows: RingView, batch_size: int, rng: np.random.Generator) -> np.ndarray | KeysAndColumns:
        index = self.catch_up(rows)
        if self._whole_runs is None:
            anchors, columns = draw_anchors(self.base, rows, batch_size, rng)
            keys = index.links.walk(anchors, self._before, self._length, self._link_kinds)
        else:
            keys, columns = self._draw_whole_runs(rows, index, self._whole_runs.starts, batch_size, rng)
        if not self._gives_mask:
            return keys
        is_real = columns["sample_mask"] = keys != PADDING
        if self._cross_episodes:
            is_first = index.links.starts_episode(keys)
            is_first[:, 0] = True
            is_first[:, 1:] |= ~is_real[:, :-1]
            columns["sample_first"] = is_first & is_real
        if self._edge == "zero":
            return keys, columns
        # The keys that come back still show the padding, so that nothing is written to a row for its copies.
        nearest = np.arange(keys.shape[1]).clip(*_real_bounds(is_real))
        return np.take_along_axis(keys, nearest, axis=1), columns | {"sample_key": keys}

    def reduce_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The anchor and one priority for each run, from a sample's `keys` and `priorities` by run or by step.

        As in R2D2, a run gets 0.9 of its steps' largest priority plus 0.1 of their mean. Burn-in and padding do not
        count.
        """
        runs, width = keys.shape
        if width != self._before + self._length:
            raise ValueError(f"keys must be a sample's, with {self._before + self._length} a run, not {keys.shape}")
        anchors = np.ascontiguousarray(keys[:, self._before])
        if not priorities.ndim or priorities.size == runs:
            return anchors, np.full(runs, priorities.reshape(-1))
        if priorities.shape[:2] != keys.shape or priorities.size != keys.size:
            raise ValueError(
                f"priorities must have one value for each run, ({runs},), or for each step, {keys.shape}, "
                f"not the shape {priorities.shape}"
            )
        by_step = np.ascontiguousarray(priorities).reshape(keys.shape)
        return anchors, reduce_runs(np.ascontiguousarray(keys), by_step, self._before, _WEIGHT_OF_LARGEST)

    def _draw_whole_runs(
        self, rows: RingView, index: EpisodeIndex, starts: SumTree, count: int, rng: np.random.Generator
    ) -> Anchors:
        """Draws again for each anchor that starts no whole run.

        A base of the user's knows nothing of runs, and a link between episodes is undone if the first of them goes on.
        """
        if not starts.total:
            raise NothingToSample(f"no episode in the buffer has {self._length} successive rows; try pad=True")
        parts: list[Anchors] = []
        missing, fruitless = count, 0
        while missing:
            if type(self.base) is UniformSampler:
                anchors, columns = starts.draw(rng, missing, rows.first)[0], dict[str, np.ndarray]()
            else:
                anchors, columns = draw_anchors(self.base, rows, missing, rng)
            keys = index.links.walk(anchors, self._before, self._length, self._link_kinds)
            is_whole = keys[:, -1] != PADDING
            found = int(np.count_nonzero(is_whole))
            if found == count:
                return keys, columns
            parts.append((keys[is_whole], {name: column[is_whole] for name, column in columns.items()}))
            missing, fruitless = missing - found, 0 if found else fruitless + missing
            if fruitless > _FRUITLESS_DRAWS * (20 + len(rows) / starts.total):
                raise NothingToSample(f"the base chose no row that starts {self._length} successive rows; try pad=True")
        joined = {name: np.concatenate([columns[name] for _, columns in parts]) for name in parts[0][1]}
        return np.concatenate([keys for keys, _ in parts]), joined


class WholeRuns:
    """Tracks the rows from which a run of `length` rows starts, and admits only those to a base that can be told."""

    def __init__(self, capacity: int, length: int, link_kinds: int, base: Sampler) -> None:
        self._length, self._link_kinds = length, link_kinds
        self._base = base if isinstance(base, Restrictable) else None
        self.starts = SumTree(capacity)  # 1 for each such row
        self._run_lengths = np.empty(capacity, np.int32)
        self._index: EpisodeIndex | None = None
        self._first = self._end = 0

    def catch_up(self, rows: RingView, index: EpisodeIndex) -> None:
        if self._index is not index:
            self.starts, self._first, self._end = SumTree(rows.capacity), 0, 0
            if self._base is not None:
                self._base.admit_none()
        elif self._first == rows.first and self._end == rows.end:
            return
        self._index = None  # so that an interruption makes the next call start again
        self.starts.fill(self._first, min(self._end, rows.first), 0.0)
        for start in range(max(self._end, rows.first), rows.end, _ROWS_AT_ONCE):
            stop = min(start + _ROWS_AT_ONCE, rows.end)
            keys = index.links.find_whole_runs(self._run_lengths, start, stop, self._length, self._link_kinds)
            self.starts.set(keys, np.ones(len(keys)))
            if self._base is not None:
                self._base.admit(rows, keys)
        self._index, self._first, self._end = index, rows.first, rows.end


def _real_bounds(is_real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last real position of each run, as columns."""
    first = is_real.argmax(axis=1, keepdims=True)
    return first, first + is_real.sum(axis=1, keepdims=True) - 1
