"""Episodes, from rows in any order, single or merged.

Each batch is reduced to one summary for each `episode_id`, and a temporary SQLite database merges the summaries, so
memory stays bounded however many episodes there are.

Merging steps gives an episode several rows that end it, far apart if others write too. So the row that speaks for an
episode is its latest: one that ends it before one that does not, and then the highest `step_n`. That row's `step_n`
and `total_reward` are the episode's length and return. Rows that lack those fields are counted and summed instead.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, NamedTuple, TypedDict

import numpy as np

from fastrl_lite.buffers import ReplayBuffer
from fastrl_lite.data import StepBatch
from fastrl_lite.interop.reading import numpy_leaves

if TYPE_CHECKING:
    import pandas as pd

FIELDS = ("episode_id", "env_id", "step_n", "reward", "total_reward", "terminated", "truncated", "discount")


class Statistics(TypedDict):
    """Of the finished episodes, but for `rows` and `unfinished`. What the rows do not tell is None."""

    rows: int
    episodes: int
    terminated: int
    truncated: int
    mean_return: float | None
    min_return: float | None
    max_return: float | None
    mean_length: float | None
    unfinished: int


class _Summaries(NamedTuple):
    """An entry for each episode of one batch. These are also the columns of the table `summaries`."""

    episode_id: np.ndarray
    row_count: np.ndarray
    reward_sum: np.ndarray
    position: np.ndarray  # of its last row in the source
    # Of its latest row:
    env_id: np.ndarray
    finished: np.ndarray
    terminated: np.ndarray
    step_n: np.ndarray
    total_reward: np.ndarray


_CREATE = """
CREATE TABLE summaries (
    episode_id INTEGER PRIMARY KEY, row_count, reward_sum, position, env_id, finished, terminated, step_n, total_reward
);
CREATE VIEW episodes AS SELECT
    episode_id, position, env_id, finished, terminated,
    IIF(step_n > 0, step_n, row_count) AS length,
    COALESCE(total_reward, reward_sum) AS "return"
FROM summaries
"""
_IS_LATER = "(excluded.finished, excluded.step_n) >= (finished, step_n)"
_MERGE = f"""
INSERT INTO summaries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (episode_id) DO UPDATE SET
    row_count = row_count + excluded.row_count,
    reward_sum = reward_sum + excluded.reward_sum,
    position = excluded.position,
    finished = IIF({_IS_LATER}, excluded.finished, finished),
    terminated = IIF({_IS_LATER}, excluded.terminated, terminated),
    step_n = IIF({_IS_LATER}, excluded.step_n, step_n),
    total_reward = IIF({_IS_LATER}, excluded.total_reward, total_reward)
"""
_LIST = """
SELECT
    episode_id, IFNULL(env_id, 0) AS env_id, length, "return",
    CASE WHEN NOT finished THEN 'unfinished' WHEN terminated THEN 'terminated' ELSE 'truncated' END AS end
FROM episodes ORDER BY position
"""
_AGGREGATE = """
SELECT
    COUNT(*), COUNT(NULLIF(terminated, 0)), COUNT(NULLIF(terminated, 1)),
    AVG("return"), MIN("return"), MAX("return"), AVG(length)
FROM episodes WHERE finished
"""


def episodes(buffer: ReplayBuffer) -> "pd.DataFrame":
    """A DataFrame with a row an episode, in the order of their last rows.

    `end` is "terminated", "truncated" or "unfinished". `length` and `return` also count steps that have been evicted.
    """
    import pandas as pd

    if buffer.fields and "episode_id" not in buffer.fields:
        raise ValueError("episodes need the field 'episode_id', which these rows lack")
    dtypes = {"episode_id": "int64", "env_id": "int64", "length": "int64", "return": "float64"}
    with episode_database(buffer.scan(fields=FIELDS)) as (database, _):
        return pd.read_sql_query(_LIST, database, dtype=dtypes)


def statistics(batches: Iterable[StepBatch]) -> Statistics:
    """Counts and returns of the finished episodes, in one pass and bounded memory."""
    with episode_database(batches) as (database, rows):
        finished, terminated, truncated, mean, lowest, highest, mean_length = database.execute(_AGGREGATE).fetchone()
        (unfinished,) = database.execute("SELECT COUNT(*) FROM episodes WHERE NOT finished").fetchone()
    return Statistics(
        rows=rows,
        episodes=finished,
        terminated=terminated,
        truncated=truncated,
        mean_return=mean,
        min_return=lowest,
        max_return=highest,
        mean_length=mean_length,
        unfinished=unfinished,
    )


@contextmanager
def episode_database(batches: Iterable[StepBatch]) -> Iterator[tuple[sqlite3.Connection, int]]:
    """A database with the view `episodes`, and the number of rows seen."""
    with closing(sqlite3.connect("")) as database:  # with no name, it moves to a temporary file as it grows
        database.executescript(_CREATE)
        rows = 0
        for batch in filter(len, batches):
            columns = [column.tolist() for column in _summarize(batch, first_position=rows)]
            database.executemany(_MERGE, zip(*columns))
            rows += len(batch)
        yield database, rows


def _summarize(batch: StepBatch, first_position: int) -> _Summaries:
    scalars = {path[0]: array for path, array in numpy_leaves(batch).items() if len(path) == array.ndim == 1}

    def column(name: str, default: np.ndarray | float | None) -> np.ndarray:
        if name in scalars:
            return scalars[name].real
        return np.broadcast_to(np.asarray(default), len(batch))

    # The flag alone may come from terminate_on_truncation, and a zero discount alone from merging with gamma 0.
    flagged_terminal = column("terminated", default=column("discount", default=1) == 0) != 0
    terminated = flagged_terminal & (column("discount", default=0) == 0)
    finished = flagged_terminal | (column("truncated", default=False) != 0)
    positions = first_position + np.arange(len(batch))
    ids = column("episode_id", default=-1 - positions).astype(np.int64)  # with no ids, each row stands alone
    step_n = column("step_n", default=0).astype(np.int64)

    order = np.lexsort((step_n, finished, ids))  # by episode, each with its latest row last
    starts = np.flatnonzero(np.append(True, np.diff(ids[order]) != 0))
    row_counts = np.diff(starts, append=len(batch))
    latest = order[starts + row_counts - 1]
    with np.errstate(all="ignore"):
        reward_sums = np.add.reduceat(column("reward", default=np.nan)[order].astype(np.float64), starts)
    summaries = _Summaries(
        episode_id=ids[latest],
        row_count=row_counts,
        reward_sum=reward_sums,
        position=np.maximum.reduceat(positions[order], starts),
        env_id=column("env_id", default=None)[latest],
        finished=finished[latest],
        terminated=terminated[latest],
        step_n=step_n[latest],
        total_reward=column("total_reward", default=None)[latest],
    )
    if "episode_id" in scalars:
        return summaries

    # Each row that ends an episode then counts as one, with nothing to add up.
    unknown = np.full(len(latest), None)
    summaries = summaries._replace(row_count=unknown, reward_sum=unknown)
    return _Summaries(*(values[summaries.finished] for values in summaries))
