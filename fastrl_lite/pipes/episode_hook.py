"""Hearing of each episode as it ends.

An episode is reported as the first row that ends it passes, whose `next_step_n` gives its length. Rows without that
field may be n-step rows, of which several end one episode and only the latest has its length. So their ending waits
until its env has gone on to another episode, or the source has ended.
"""

import os
from collections.abc import Callable, Iterable
from typing import TypedDict

import numpy as np
from torch.utils.data import get_worker_info

from fastrl_lite._holders import Portable
from fastrl_lite.data import SimpleStep
from fastrl_lite.data.arrays import Arrays, number_column, require_fields
from fastrl_lite.data.merged import NEXT_STEP_N
from fastrl_lite.episodes.links import LINK_FIELDS, EpisodeKey, ends_episode, is_terminal
from fastrl_lite.episodes.windows import step_fields
from fastrl_lite.pipes.items import as_batch
from fastrl_lite.runtime import Stage
from fastrl_lite.runtime.pipe import ItemKind, Length, Setting, State
from fastrl_lite.runtime.sharding import Shard

Episode = TypedDict("Episode", {"episode_id": int, "env_id": int, "length": int, "return": float, "end": str})

_NEEDED = (*LINK_FIELDS, "total_reward", "terminated", "truncated")
_REMEMBERED = 1024  # reported episodes, whose rows may yet come late


class EpisodeHook(Stage):
    """Passes items on, and calls `fn` once for each finished episode.

    Args:
        pipe: Steps or batches.
        fn: It gets a dict of the columns of `buffer.episodes()`: `episode_id`, `env_id`, `length`, `return` and `end`.
            The length counts steps from `step_n` 1, also where rows are merged or skipped.
        in_workers: Whether it may run in workers, where each has its own copy of `fn` and of all that it changes.
    """

    retries_failed_item = True  # an error in `fn` costs no row

    in_callback = False  # a loader allows `state_dict` meanwhile, since it resumes exactly from here

    def __init__(self, pipe: Iterable[object], fn: Callable[[Episode], object], *, in_workers: bool = False) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function of one episode, not a {type(fn).__name__}")
        super().__init__(pipe)
        self._fn = Portable(fn)
        self.in_workers = bool(in_workers)
        self._home = os.getpid()
        self._waiting: dict[EpisodeKey, Episode] = {}
        self._reported: dict[EpisodeKey, None] = {}  # oldest first

    def check_workers(self, workers: int) -> None:
        if not self.in_workers:
            raise ValueError(
                "each worker would call its own copy of on_episode's function, and this process would see nothing. "
                "Write data_loader(steps, num_workers).on_episode(fn), or pass in_workers=True if that is meant"
            )

    def check_chain(self) -> None:
        super().check_chain()
        if self._home != os.getpid() and get_worker_info() is not None:  # a plain DataLoader does not ask
            self.check_workers(1)

    def measure_pass(self, shard: Shard) -> Length:
        return self.source_length(shard)

    def needs_whole_episodes(self) -> bool:
        return True

    def push(self, item: object) -> list[object]:
        if self._waiting or not _is_in_mid_episode(item):
            batch = as_batch(item)
            if len(batch):
                self._take_in(batch.to_arrays())
        return [item]

    def flush(self) -> tuple[()]:
        self._report(list(self._waiting))
        self._reported.clear()  # a store gives the same episodes in each pass
        return ()

    def _take_in(self, arrays: Arrays) -> None:
        require_fields(arrays, _NEEDED, "EpisodeHook")
        for episode in _list_endings(arrays):
            key = episode["env_id"], episode["episode_id"]
            if key not in self._reported and episode["length"] >= self._waiting.get(key, episode)["length"]:
                self._waiting[key] = episode
        due = list(self._waiting)
        if due and (NEXT_STEP_N,) not in arrays:
            latest = dict(zip(*(number_column(arrays, name, np.int64).tolist() for name in ("env_id", "episode_id"))))
            due = [(env_id, episode_id) for env_id, episode_id in due if latest.get(env_id, episode_id) != episode_id]
        self._report(due)

    def _report(self, keys: list[EpisodeKey]) -> None:
        for key in keys:
            self._reported[key] = None
            self.in_callback = True
            try:
                self._fn.value(self._waiting.pop(key))
            finally:
                del self.in_callback
        if len(self._reported) > 2 * _REMEMBERED:
            self._reported = dict.fromkeys(list(self._reported)[-_REMEMBERED:])

    def item_kind(self) -> ItemKind:
        return self.source_kind()

    def keep_share(self, shard: Shard) -> None:
        self._waiting = {key: episode for key, episode in self._waiting.items() if shard.owns(key[0])}

    def describe_settings(self) -> dict[str, Setting]:
        return {}

    def state_dict(self) -> State:
        return {"waiting": dict(self._waiting), "reported": list(self._reported)}

    def load_state_dict(self, state: State) -> None:
        self._waiting, self._reported = dict(state["waiting"]), dict.fromkeys(state["reported"])


def _is_in_mid_episode(item: object) -> bool:
    """The quick answer for a single step. False for anything else."""
    if type(item) is not SimpleStep or item.is_collated or "terminated" not in item:
        return False
    schema, record = item.to_record()
    _, _, ends = step_fields(schema).read(record)
    return not ends


def _list_endings(arrays: Arrays) -> list[Episode]:
    """What each row that ends an episode says of it."""
    ends = np.flatnonzero(ends_episode(arrays))
    if not len(ends):
        return []

    def column(name: str, dtype: type[np.generic]) -> np.ndarray:
        return number_column(arrays, name, dtype)[ends]

    terminal = is_terminal(column("terminated", np.bool_), column("discount", np.float64))
    columns = (
        column("episode_id", np.int64),
        column("env_id", np.int64),
        column(NEXT_STEP_N, np.int64) - 1 if (NEXT_STEP_N,) in arrays else column("step_n", np.int64),
        column("total_reward", np.float64),
        np.where(terminal, "terminated", "truncated"),
    )
    return [
        {"episode_id": episode_id, "env_id": env_id, "length": length, "return": total, "end": end}
        for episode_id, env_id, length, total, end in zip(*(values.tolist() for values in columns))
    ]
