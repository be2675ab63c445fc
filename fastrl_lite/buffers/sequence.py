"""Runs of successive rows of one episode."""

from typing import Any

import numpy as np

from fastrl_lite._arguments import check_int
from fastrl_lite.buffers.sampler import RingView, Sampler, UniformSampler, news
from fastrl_lite.buffers.sum_tree import SumTree
from fastrl_lite.data.kernels import kernel
from fastrl_lite.errors import NothingToSample


class SequenceSampler(Sampler):
    """Gives columns of shape `[batch, length, ...]`, uniform over all runs of one `episode_id` with `step_n` rising.

    With `pad`, a run may start at any row; it is filled with zeros, and `sample_mask` marks the real steps.
    """

    _trusted = True

    def __init__(self, length: int, pad: bool = False) -> None:
        self._length, self._pad = check_int("length", length), bool(pad)

    @property
    def length(self) -> int:
        return self._length

    @property
    def pad(self) -> bool:
        return self._pad

    def settings(self) -> dict[str, Any]:
        return {"length": self.length, "pad": self.pad}

    def start(self, capacity: int) -> None:
        # All of this follows from the rows, so none of it is saved.
        self._previous, self._following = np.zeros((2, capacity), np.int64)  # keys within an episode, or -1
        self._starts = SumTree(capacity)  # 1 where a whole run starts
        self._latest: dict[int, tuple[int, int]] = {}  # episode -> the key and step_n of its newest row
        self._prune_at = 1024
        self._seen, self._edits = (0, 0), 0

    def draw(self, rows: RingView, batch_size: int, rng: np.random.Generator) -> Any:
        self._catch_up(rows)
        if self._pad:
            keys = _follow(self._following, UniformSampler().draw(rows, batch_size, rng), self._length)
            return keys, {"sample_mask": keys >= 0}
        if not self._starts.total:
            raise NothingToSample(f"no episode in the buffer has {self._length} successive rows; try pad=True")
        return _follow(self._following, self._starts.draw(rng.random(batch_size), rows.first)[0], self._length)

    def _catch_up(self, rows: RingView) -> None:
        if rows.edits != self._edits:  # an assignment may have moved any row to another episode
            self.start(rows.capacity)
        if self._seen == (rows.first, rows.end):
            return
        gone, new = news(self._seen, rows)
        self._starts.fill(gone, 0.0)
        self._seen, self._edits = (rows.first, new.start), rows.edits
        for keys in rows.chunks(new.start, new.stop):
            episodes, step_n = rows.columns(keys, "episode_id", "step_n")
            self._edits = -1  # until the links are whole, so that an interruption starts them again
            previous = self._predecessors(keys, episodes, step_n, rows.first)
            starts = _link(
                self._previous, self._following, keys, previous, rows.first, 0 if self._pad else self._length
            )
            self._starts.set(starts, 1.0)
            self._seen, self._edits = (rows.first, int(keys[-1]) + 1), rows.edits
        if len(self._latest) > self._prune_at:
            self._latest = {episode: last for episode, last in self._latest.items() if last[0] >= rows.first}
            self._prune_at = 2 * len(self._latest) + 1024

    def _predecessors(self, keys: np.ndarray, episodes: np.ndarray, step_n: np.ndarray, first: int) -> np.ndarray:
        """For each new row, the key of the row that it goes on from, or -1."""
        order = np.argsort(episodes, kind="stable")
        keys, episodes, step_n = keys[order], episodes[order], step_n[order]
        opens = np.flatnonzero(np.append(True, episodes[1:] != episodes[:-1]))
        closes = np.append(opens[1:], len(keys)) - 1
        ids = episodes[opens].tolist()
        before_key, before_step = np.append(-1, keys[:-1]), np.append(0, step_n[:-1])
        before_key[opens], before_step[opens] = zip(*(self._latest.get(episode, (-1, 0)) for episode in ids))
        self._latest.update(zip(ids, zip(keys[closes].tolist(), step_n[closes].tolist())))
        previous = np.empty_like(keys)
        previous[order] = np.where((before_key >= first) & (before_step < step_n), before_key, -1)
        return previous


@kernel
def _link(
    previous: np.ndarray, following: np.ndarray, keys: np.ndarray, before: np.ndarray, first: int, length: int
) -> np.ndarray:
    """Chain new rows on, and return the slots where a run of `length` has now become whole."""
    capacity, starts, count = len(previous), np.empty(len(keys), np.int64), 0
    for at in range(len(keys)):
        key = keys[at]
        previous[key % capacity], following[key % capacity] = before[at], -1
        if before[at] >= 0:
            following[before[at] % capacity] = key
        for _ in range(length - 1):
            key = previous[key % capacity]
            if key < first:
                break
        if length and key >= first:
            starts[count] = key % capacity
            count += 1
    return starts[:count]


@kernel
def _follow(following: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    keys = np.empty((len(starts), length), np.int64)
    keys[:, 0] = starts
    for step in range(1, length):  # all runs a step at a time, so that their cache misses overlap
        for run in range(len(starts)):
            key = keys[run, step - 1]
            keys[run, step] = following[key % len(following)] if key >= 0 else -1
    return keys
