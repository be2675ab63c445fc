"""Runs of successive rows around each anchor."""

import warnings

import numpy as np

from fastrl_lite._arguments import check_choice, check_int
from fastrl_lite.data.kernels import kernel
from fastrl_lite.errors import NothingToSample
from fastrl_lite.samplers.anchored import Alias, AnchoredSampler, Anchors, draw_anchors
from fastrl_lite.samplers.base import KeysAndColumns, Restrictable, Sampler
from fastrl_lite.samplers.episode_index import GAP, NEXT_EPISODE, WITHIN_STRETCH, EpisodeIndex, episode_index
from fastrl_lite.samplers.ring_view import PADDING, RingView
from fastrl_lite.samplers.uniform import UniformSampler
from fastrl_lite.samplers.whole_runs import UniformAmongAdmitted, WholeRuns

_WEIGHT_OF_LARGEST = 0.9  # in a run's priority, beside the mean's, as R2D2 has it
_FRUITLESS_DRAWS = 50  # times the draws that one whole run should take; then a base is taken to have none


class SequenceSampler(AnchoredSampler):
    """Gives columns of shape `[batch, before + length, ...]`: `before` rows ahead of an anchor, then `length` from it.

    Missing rows ahead are padded. Only with `pad` may rows be missing after the anchor too. Padding is zeros, or with
    `edge="repeat"` the nearest real row, and `sample_mask` marks the real ones. With `cross_episodes`, a run follows
    its env into the next episode, and `sample_first` marks each row that does not follow the one before it.

    A run stops at a gap in its episode. With none of the keyword arguments, it goes on, and the first gets a warning.
    """

    before = Alias("rows_before")
    _has_warned = False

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
        self.rows_before = check_int("before", before, 0)
        self._edge = check_choice("edge", edge, ("zero", "repeat"))
        self._cross_episodes = bool(cross_episodes)
        self._is_plain = not (before or edge != "zero" or cross_episodes or base is not None)
        self._link_kinds = WITHIN_STRETCH
        if self._is_plain:  # as release 0.1.0 had it
            self._link_kinds |= 1 << GAP
        if cross_episodes:
            self._link_kinds |= 1 << NEXT_EPISODE

    @property
    def length(self) -> int:
        return self._length

    @property
    def pad(self) -> bool:
        return self._pad

    def settings(self) -> dict[str, object]:
        settings: dict[str, object] = {"length": self.length, "pad": self.pad}
        if self._is_plain:  # as release 0.1.0 reads them
            return settings
        settings |= {"before": self.rows_before, "edge": self._edge, "cross_episodes": self._cross_episodes}
        return settings | super().settings()

    def start(self, capacity: int) -> None:
        super().start(capacity)
        self._starts = UniformAmongAdmitted()  # of whole runs
        self._whole_runs: WholeRuns | None = None
        if not self._pad:
            self._starts.start(capacity)
            samplers = [sampler for sampler in (self._starts, self.base_sampler) if isinstance(sampler, Restrictable)]
            self._whole_runs = WholeRuns(capacity, self._length, self._link_kinds, samplers)

    def catch_up(self, rows: RingView) -> EpisodeIndex:
        index = episode_index(rows)
        if self._whole_runs is not None:
            self._whole_runs.catch_up(rows, index)
        if self._is_plain and index.newest_gap >= rows.first and self._length > 1 and not self._has_warned:
            self._warn_of_gap(rows, index)
        return index

    def draw(self, rows: RingView, batch_size: int, rng: np.random.Generator) -> np.ndarray | KeysAndColumns:
        index = self.catch_up(rows)
        if self._pad:
            anchors, columns = draw_anchors(self.base_sampler, rows, batch_size, rng)
            keys = self._walk(rows, index, anchors)
        else:
            keys, columns = self._draw_whole_runs(rows, index, batch_size, rng)
        if self._is_plain and not self._pad:
            return keys
        is_real = columns["sample_mask"] = keys != PADDING
        if self._cross_episodes:
            is_first = index.kinds_before(keys) == NEXT_EPISODE
            is_first[:, 0] = True
            is_first[:, 1:] |= ~is_real[:, :-1]
            columns["sample_first"] = is_first & is_real
        if self._edge == "zero":
            return keys, columns
        # The keys that come back still show the padding, so that nothing is written to a row for its copies.
        nearest = np.arange(keys.shape[1]).clip(*_real_bounds(is_real))
        return np.take_along_axis(keys, nearest, axis=1), columns | {"sample_key": keys}

    def reduce_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From the keys of a sample, and a priority for each run or each step: the anchors, and one for each."""
        runs, width = keys.shape
        if width != self.rows_before + self._length:
            raise ValueError(f"keys must be a sample's, with {self.rows_before + self._length} a run, not {keys.shape}")
        anchors = np.ascontiguousarray(keys[:, self.rows_before])
        if not priorities.ndim or priorities.size == runs:
            return anchors, np.full(runs, priorities.reshape(-1))
        if priorities.shape[:2] != keys.shape or priorities.size != keys.size:
            raise ValueError(
                f"priorities must have one value for each run, ({runs},), or for each step, {keys.shape}, "
                f"not the shape {priorities.shape}"
            )
        reduced = np.empty(runs)
        _reduce(
            np.ascontiguousarray(keys), np.ascontiguousarray(priorities).reshape(keys.shape), self.rows_before, reduced
        )
        return anchors, reduced

    def _draw_whole_runs(self, rows: RingView, index: EpisodeIndex, count: int, rng: np.random.Generator) -> Anchors:
        """A base of the user's knows nothing of runs, so it is asked again for each anchor that starts none."""
        whole_runs = self._starts.count_admitted(rows)
        if not whole_runs:
            raise NothingToSample(f"no episode in the buffer has {self._length} successive rows; try pad=True")
        # Each of these starts is sure to be whole. Only a link between episodes can be taken back.
        if type(self.base_sampler) is UniformSampler and not self._cross_episodes:
            return self._walk(rows, index, self._starts.draw(rows, count, rng)), {}
        parts: list[Anchors] = []
        missing, fruitless = count, 0
        while missing:
            anchors, columns = self._draw_starts(rows, missing, rng)
            keys = self._walk(rows, index, anchors)
            is_whole = keys[:, -1] != PADDING
            found = int(np.count_nonzero(is_whole))
            if found == count:
                return keys, columns
            parts.append((keys[is_whole], {name: column[is_whole] for name, column in columns.items()}))
            missing, fruitless = missing - found, 0 if found else fruitless + missing
            if fruitless > _FRUITLESS_DRAWS * (20 + len(rows) / whole_runs):
                raise NothingToSample(f"the base chose no row that starts {self._length} successive rows; try pad=True")
        joined = {name: np.concatenate([columns[name] for _, columns in parts]) for name in parts[0][1]}
        return np.concatenate([keys for keys, _ in parts]), joined

    def _walk(self, rows: RingView, index: EpisodeIndex, anchors: np.ndarray) -> np.ndarray:
        return index.walk(rows, anchors, self.rows_before, self._length, self._link_kinds)

    def _draw_starts(self, rows: RingView, count: int, rng: np.random.Generator) -> Anchors:
        if type(self.base_sampler) is UniformSampler:
            return self._starts.draw(rows, count, rng), {}
        return draw_anchors(self.base_sampler, rows, count, rng)

    def _warn_of_gap(self, rows: RingView, index: EpisodeIndex) -> None:
        pair = np.array([index.key_before(index.newest_gap), index.newest_gap])
        if pair[0] < rows.first:
            return
        (step_before, step_n), (episode_id, _) = rows.columns(pair, "step_n", "episode_id")
        self._has_warned = True
        warnings.warn(
            f"episode {episode_id} goes from step {step_before} to step {step_n}, and SequenceSampler's runs cross "
            "such gaps. To stop them there, pass base=UniformSampler(). Or store every step, or skip with "
            "accumulate=True; a sample's step_n shows where steps are missing.",
            stacklevel=2,
        )


def _real_bounds(is_real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last real position of each run, as columns."""
    first = is_real.argmax(axis=1, keepdims=True)
    return first, first + is_real.sum(axis=1, keepdims=True) - 1


@kernel
def _reduce(keys: np.ndarray, priorities: np.ndarray, before: int, reduced: np.ndarray) -> None:
    for run in range(len(keys)):
        largest, total, count = 0.0, 0.0, 0
        for step in range(before, keys.shape[1]):
            priority = priorities[run, step]
            if keys[run, step] == PADDING:
                continue
            if not priority >= 0:  # it must reach the base, which refuses it
                largest, total, count = priority, priority, 1
                break
            largest = priority if priority > largest else largest
            total += priority
            count += 1
        reduced[run] = _WEIGHT_OF_LARGEST * largest + (1 - _WEIGHT_OF_LARGEST) * total / count if count else 0.0
