"""The lengths and returns of episodes, from rows in any order, single or merged.

A row is turned into the summary of an episode of which only that row is known, and summaries with one `env_id` and
`episode_id` are merged. So memory grows with the number of episodes, and not with that of rows.

An episode's length comes from its highest `next_step_n`, and its return is the `total_reward` of its latest row. Rows
without `total_reward` have their rewards summed, which is right only if each step is in exactly one row, undiscounted.
"""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypedDict

import numpy as np

from fastrl_lite.data import StepBatch
from fastrl_lite.data.cells import as_numpy, varies
from fastrl_lite.episodes.links import is_terminal

if TYPE_CHECKING:
    import pandas as pd

    from fastrl_lite.buffers import ReplayBuffer

_COUNTERS = ("episode_id", "env_id", "step_n", "next_step_n")
_STANDARD = (*_COUNTERS, "reward", "total_reward", "terminated", "truncated", "discount")
FIELDS = (*_STANDARD, "agent_id")
EPISODE_DTYPES = {"episode_id": "int64", "env_id": "int64", "length": "int64", "return": "float64"}

Summaries = dict[str, np.ndarray]

# How the columns of summaries are merged. Any other takes the value of the episode's latest row.
_MERGES: dict[str, np.ufunc] = {
    "rows": np.add,
    "end_rows": np.add,
    "reward": np.add,
    "coverage": np.add,
    "first_step": np.minimum,
    "stop": np.maximum,
    "position": np.maximum,
    "has_rewards": np.logical_and,
    "is_undiscounted": np.logical_and,
}


class Statistics(TypedDict):
    """Of the finished episodes, but for `rows` and `unfinished`.

    What the rows do not tell is None. If any return is NaN, so are the mean, the lowest and the highest.
    """

    rows: int
    episodes: int
    terminated: int
    truncated: int
    mean_return: float | None
    min_return: float | None
    max_return: float | None
    mean_length: float | None
    unfinished: int


class EpisodeStatistics:
    """The episodes of these batches, as arrays in the order of their last rows. It reads only `FIELDS`.

    A length that is not known is 0, and a return that is not known is NaN. `may_be_cut` says that rows may have been
    evicted. `is_summable` is False if rows lack `total_reward`, and are merged or have gaps.
    """

    def __init__(self, batches: Iterable[StepBatch], may_be_cut: bool = True) -> None:
        self.rows = 0
        parts = [_summarize({}, 0, 0, None)]
        waiting, has_step_0, has_agents = 0, False, False
        for batch in filter(len, batches):
            scalars = _scalars_of(batch)
            parts.append(_merge([_summarize(scalars, len(batch), self.rows, batch.merged_gamma)]))
            has_step_0 |= "step_n" in scalars and not scalars["step_n"].all()
            has_agents |= "agent_id" in scalars
            self.rows += len(batch)
            waiting += len(parts[-1]["id"]) + 100  # a part takes as much memory as that many more episodes
            if waiting > max(1 << 16, len(parts[0]["id"])):
                parts, waiting = [_merge(parts)], 0
        found = _merge(parts)
        order = np.argsort(found["position"])
        found = {name: found.pop(name)[order] for name in list(found)}

        self.ids, self.env_ids, self.positions = found["id"], found["env_id"], found["position"]
        self.agent_ids = found["agent_id"] if has_agents else None
        self.finished, self.terminated = found["end_rows"] > 0, found["terminated"]
        first_step_n = _first_step_n(found, may_be_cut) if has_step_0 else 1
        self.lengths = np.where(found["has_steps"], found["stop"] - first_step_n, found["rows"])

        is_summed = found["has_rewards"] & ~found["has_total"]
        is_covered = found["coverage"] == _hash(found["stop"]) - _hash(found["first_step"])
        is_covered &= ~self.finished | (found["last_stop"] == found["stop"])
        is_sound = found["is_undiscounted"] & (found["end_rows"] <= 1) & (is_covered | ~found["has_steps"])
        self.is_summable = bool(is_sound[is_summed].all())
        is_summed &= self.is_summable & (found["first_step"] <= first_step_n)
        self.knows_return = found["has_total"] | is_summed
        self.returns = np.where(is_summed, found["reward"], found["total_reward"])

    def to_pandas(self) -> "pd.DataFrame":
        import pandas as pd

        if not self.is_summable:
            raise ValueError(
                "these rows have no 'total_reward', and are merged or have gaps, so their rewards do not add up to "
                "the episodes' returns. Keep that field, or store every single step with its 'next_step_n'."
            )
        ends = np.array(["unfinished", "truncated", "terminated"], object)[self.finished * (1 + self.terminated)]
        agents = {} if self.agent_ids is None else {"agent_id": self.agent_ids}
        names = {"episode_id": self.ids, "env_id": self.env_ids} | agents
        return pd.DataFrame(names | {"length": self.lengths, "return": self.returns, "end": ends}).astype(
            EPISODE_DTYPES
        )

    def statistics(self) -> Statistics:
        finished, terminated = int(self.finished.sum()), int((self.finished & self.terminated).sum())
        returns = self.returns[self.finished & self.knows_return]
        lengths = self.lengths[self.finished & (self.lengths > 0)]
        with np.errstate(all="ignore"):
            mean, lowest, highest = (float(of(returns)) if len(returns) else None for of in (np.mean, np.min, np.max))
        return Statistics(
            rows=self.rows,
            episodes=finished,
            terminated=terminated,
            truncated=finished - terminated,
            mean_return=mean,
            min_return=lowest,
            max_return=highest,
            mean_length=float(lengths.mean()) if len(lengths) else None,
            unfinished=len(self.ids) - finished,
        )


def list_episodes(buffer: "ReplayBuffer") -> "pd.DataFrame":
    """What `ReplayBuffer.episodes` returns."""
    schema = buffer.row_schema()
    numbers = set() if schema is None else {leaf.name for leaf in schema.leaves if not leaf.shape and not leaf.varies}
    if schema is not None and "episode_id" not in numbers:
        raise ValueError("episodes need the field 'episode_id', of one number a row, which these rows lack")
    # Of standard rows only each episode's latest counts, and the buffer's index knows the few that can be it.
    stops = buffer.read_stops(numbers & set(FIELDS)) if numbers >= set(_STANDARD) else None
    batches = buffer.scan(fields=FIELDS) if stops is None else [stops]
    return EpisodeStatistics(batches, may_be_cut=buffer.total_added > len(buffer)).to_pandas()


def _scalars_of(batch: StepBatch) -> dict[str, np.ndarray]:
    return {
        str(path[0]): as_numpy(array, dtype).real
        for path, (array, dtype) in batch.to_arrays().items()
        if path[0] in FIELDS and len(path) == array.ndim == 1 and not varies(dtype)
    }


def _summarize(scalars: dict[str, np.ndarray], count: int, first_position: int, gamma: float | None) -> Summaries:
    """A summary for each row. Without ids, each row that ends an episode stands alone, and the others are left out."""

    def column(name: str, default: np.ndarray | float, dtype: type) -> np.ndarray:
        return np.broadcast_to(scalars.get(name, default), count).astype(dtype)

    has_ids, positions = "episode_id" in scalars, np.arange(first_position, first_position + count)
    step_n = column("step_n", 0, np.int64)
    stop = column("next_step_n", step_n + 1, np.int64)
    discount = column("discount", 1, np.float64)
    is_flagged = column("terminated", discount == 0, bool)
    is_end = is_flagged | column("truncated", False, bool)
    if "step_n" in scalars and "next_step_n" in scalars:
        is_undiscounted = (stop == step_n + 1) | (gamma == 1)
    else:
        is_undiscounted = ~((discount > 0) & (discount < 1)) & (gamma is None)
    summaries = {
        "id": column("episode_id", -1 - positions, np.int64),
        "env_id": column("env_id", 0, np.int64),
        "agent_id": column("agent_id", 0, np.int64),
        "position": positions,
        "rows": np.full(count, has_ids, np.int64),
        "end_rows": is_end.astype(np.int64),
        "terminated": is_terminal(is_flagged, column("discount", 0, np.float64)),
        "has_steps": np.full(count, "step_n" in scalars),
        "first_step": step_n,
        "stop": stop,
        "last_stop": stop,
        "coverage": _hash(stop) - _hash(step_n),
        "is_undiscounted": is_undiscounted,
        "has_rewards": np.full(count, has_ids and "reward" in scalars),
        "reward": column("reward", math.nan, np.float64),
        "has_total": np.full(count, "total_reward" in scalars),
        "total_reward": column("total_reward", math.nan, np.float64),
    }
    if has_ids:
        return summaries
    summaries["first_step"] = np.full(count, -1)
    return {name: values[is_end] for name, values in summaries.items()}


def _hash(steps: np.ndarray) -> np.ndarray:
    """A hash. Its differences over rows add up to that over their whole range only if they cover each step once."""
    mixed = steps.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)


def _merge(parts: list[Summaries]) -> Summaries:
    """One for each episode. It empties the parts, a column at a time, so that they are never held twice."""

    def joined(name: str) -> np.ndarray:
        return np.concatenate([part[name] for part in parts])

    order = np.lexsort((joined("last_stop"), joined("end_rows") > 0, joined("env_id"), joined("id")))  # latest row last
    ids, env_ids = joined("id")[order], joined("env_id")[order]
    starts = np.flatnonzero(np.append(len(ids) > 0, (ids[1:] != ids[:-1]) | (env_ids[1:] != env_ids[:-1])))
    latest = order[np.append(starts, len(order))[1:] - 1]
    merged = {}
    for name in list(parts[0]):
        column = np.concatenate([part.pop(name) for part in parts])
        with np.errstate(all="ignore"):
            merged[name] = _MERGES[name].reduceat(column[order], starts) if name in _MERGES else column[latest]
    return merged


def _first_step_n(found: Summaries, may_be_cut: bool) -> np.ndarray:
    """Whether each episode counts its steps from 0 or from 1, given that some count from 0.

    One that starts at 1 counts from 1, unless eviction can have taken its first step. That is so for the first episode
    of an env whose second starts at 0.
    """
    starts_at_0 = found["has_steps"] & (found["first_step"] == 0)
    counts_from = (found["first_step"] == 1).astype(np.int64)
    if may_be_cut and len(counts_from):
        by_env = np.argsort(found["env_id"], kind="stable")
        has_next = np.diff(found["env_id"][by_env]) == 0
        is_first = np.append(True, ~has_next)[:-1]
        counts_from[by_env[:-1][is_first & has_next & starts_at_0[by_env[1:]]]] = 0
    return counts_from
