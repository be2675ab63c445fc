"""A callback for each finished episode.

An episode is reported as the first row that ends it passes, whose `next_step_n` gives its length. Rows without that
field may be n-step rows, of which several end one episode and only the latest has its length. So their ending waits
until its env has gone on to another episode, or the source has ended.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fastrl_lite._holders import Portable
from fastrl_lite.data import SimpleStep, StepBatch
from fastrl_lite.data.arrays import Arrays, number_column, require_fields
from fastrl_lite.data.merged import NEXT_STEP_N
from fastrl_lite.data.tree import tree_map
from fastrl_lite.episodes.links import LINK_FIELDS, EpisodeKey, ends_episode, is_terminal
from fastrl_lite.episodes.windows import step_fields
from fastrl_lite.pipes.items import as_batch
from fastrl_lite.runtime import Stage
from fastrl_lite.runtime.pipe import ItemKind, Length, Setting, State
from fastrl_lite.runtime.sharding import Shard

Episode = dict[str, Any]

_KEYS = ("episode_id", "env_id", "agent_id", "length", "return", "end", "rows_seen")
_NEEDED = (*LINK_FIELDS, "total_reward", "terminated", "truncated")
_REMEMBERED = 1024  # reported episodes, whose rows may yet come late


class EpisodeHook(Stage):
    """Passes items on, and calls `fn` once for each finished episode.

    Args:
        pipe: Steps or batches.
        fn: It gets a dict of the columns of `buffer.episodes()`: `episode_id`, `env_id`, `length`, `return` and `end`,
            with `agent_id` in a game. The length counts steps from `step_n` 1, also where rows are merged or skipped.
            It also has `rows_seen`, for a logger's step: the rows that have passed this pipe in all passes, with the
            whole batch in which the episode ended.
        info: Names of fields, such as a stepper's `info_keys`. The dict has the last row's `next_NAME` as `NAME`, in
            Python's numbers and lists.
        in_workers: Whether it may run in workers, where each has its own copy of `fn` and of all that it changes.
    """

    retries_failed_item = True  # an error in `fn` costs no row

    in_callback = False  # a loader allows `state_dict` meanwhile, since it resumes exactly from here

    def __init__(
        self,
        pipe: Iterable[object],
        fn: Callable[[Episode], object],
        info: Iterable[str] = (),
        *,
        in_workers: bool = False,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function of one episode, not a {type(fn).__name__}")
        self.info = _check_info(info)
        super().__init__(pipe)
        self._rows_seen = 0
        self._fn = Portable(fn)
        self.in_workers = bool(in_workers)
        self._waiting: dict[EpisodeKey, Episode] = {}
        self._reported: dict[EpisodeKey, None] = {}  # oldest first

    def check_workers(self, workers: int) -> None:
        if not self.in_workers:
            raise ValueError(
                "each worker would call its own copy of on_episode's function, and this process would see nothing. "
                "Write data_loader(steps, num_workers).on_episode(fn), or pass in_workers=True if that is meant"
            )

    def measure_pass(self, shard: Shard) -> Length:
        return self.source_length(shard)

    def needs_whole_episodes(self) -> bool:
        return True

    def push(self, item: object) -> list[object]:
        if self._rows_seen and not self._waiting and _is_in_mid_episode(item):
            self._rows_seen += 1
        elif len(batch := as_batch(item)):
            self._take_in(batch)
            self._rows_seen += len(batch)  # only now, since an item on which `fn` fails is pushed again
        return [item]

    def flush(self) -> tuple[()]:
        self._report(list(self._waiting), self._rows_seen)
        self._reported.clear()  # a store gives the same episodes in each pass
        return ()

    def _take_in(self, batch: StepBatch) -> None:
        arrays = batch.to_arrays()
        require_fields(arrays, _NEEDED, "EpisodeHook")
        twins = [f"next_{name}" for name in self.info]
        if twins:
            require_fields(arrays, twins, "on_episode's info, which a stepper's info_keys can supply,")
        ends = np.flatnonzero(ends_episode(arrays))
        episodes = _list_endings(arrays, ends) if len(ends) else []
        if twins and episodes:
            for episode, row in zip(episodes, batch[ends].select(*twins)):
                episode.update(zip(self.info, tree_map(_as_python, tuple(row[twin] for twin in twins))))
        for episode in episodes:
            key = episode["env_id"], episode["episode_id"]
            if key not in self._reported and episode["length"] >= self._waiting.get(key, episode)["length"]:
                self._waiting[key] = episode
        due = list(self._waiting)
        if due and (NEXT_STEP_N,) not in arrays:
            latest = dict(zip(*(number_column(arrays, name, np.int64).tolist() for name in ("env_id", "episode_id"))))
            due = [(env_id, episode_id) for env_id, episode_id in due if latest.get(env_id, episode_id) != episode_id]
        self._report(due, self._rows_seen + len(batch))

    def _report(self, keys: list[EpisodeKey], rows_seen: int) -> None:
        for key in keys:
            self._reported[key] = None
            self.in_callback = True
            try:
                self._fn.value(self._waiting.pop(key) | {"rows_seen": rows_seen})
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
        return {"waiting": dict(self._waiting), "reported": list(self._reported), "rows_seen": self._rows_seen}

    def load_state_dict(self, state: State) -> None:
        self._waiting, self._reported = dict(state["waiting"]), dict.fromkeys(state["reported"])
        self._rows_seen = state["rows_seen"]


def _check_info(info: Iterable[str]) -> tuple[str, ...]:
    names = tuple(info) if isinstance(info, Iterable) and not isinstance(info, str) else (info,)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"info must be names of fields, not {name!r}")
        if name in _KEYS:
            raise ValueError(f"info cannot hold {name!r}, since each episode has a key of that name already")
    return tuple(dict.fromkeys(names))


def _as_python(value: Any) -> object:
    return value if isinstance(value, str | list) else value.tolist()


def _is_in_mid_episode(item: object) -> bool:
    """The quick answer for a single step. False for anything else."""
    if type(item) is not SimpleStep or item.is_collated or "terminated" not in item:
        return False
    schema, record = item.to_record()
    _, _, ends = step_fields(schema).read(record)
    return not ends


def _list_endings(arrays: Arrays, ends: np.ndarray) -> list[Episode]:
    """What each of these rows says of the episode that it ends."""

    def column(name: str, dtype: type[np.generic] = np.int64) -> np.ndarray:
        return number_column(arrays, name, dtype)[ends]

    terminal = is_terminal(column("terminated", np.bool_), column("discount", np.float64))
    columns = {
        "episode_id": column("episode_id"),
        "env_id": column("env_id"),
        **({"agent_id": column("agent_id")} if ("agent_id",) in arrays else {}),
        "length": column(NEXT_STEP_N) - 1 if (NEXT_STEP_N,) in arrays else column("step_n"),
        "return": column("total_reward", np.float64),
        "end": np.where(terminal, "terminated", "truncated"),
    }
    return [dict(zip(columns, row)) for row in zip(*(values.tolist() for values in columns.values()))]
