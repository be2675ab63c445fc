"""Episodes, from rows in any order, single or merged.

Each batch is reduced to one summary for each `episode_id`, and a temporary SQLite database merges the summaries, so
memory stays bounded however many episodes there are.

Merging steps gives an episode several rows that end it, far apart if others write too. So the row that speaks for an
episode is its latest: one that ends it before one that does not, and then the highest `step_n`. That row's `step_n`
and `total_reward` are the episode's length and return. Rows that lack those fields are counted and summed instead,
but a sum is a return only if the rows are single steps with none missing.

SQLite stores NaN as NULL. So a NULL return is NaN where `knows_return` holds, and otherwise not known.
"""

import math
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


class _Summaries(NamedTuple):
    """An entry for each episode of one batch. These are also the columns of the table `summaries`."""

    episode_id: np.ndarray
    row_count: np.ndarray
    end_count: np.ndarray  # its rows that end it
    reward_sum: np.ndarray
    has_rewards: np.ndarray
    lowest_discount: np.ndarray  # of those that are not 0, as is the highest
    highest_discount: np.ndarray
    first_step: np.ndarray
    first_position: np.ndarray  # of its rows in the source
    position: np.ndarray  # of its last row there
    # Of its latest row:
    env_id: np.ndarray
    finished: np.ndarray
    terminated: np.ndarray
    step_n: np.ndarray
    total_reward: np.ndarray
    has_total: np.ndarray


_CREATE = f"""
CREATE TABLE summaries (episode_id INTEGER PRIMARY KEY, {", ".join(_Summaries._fields[1:])});
CREATE TABLE source (has_step_0, is_summable);

-- Where some steps count from 0, an episode that starts at 1 counts from 1, unless eviction can have taken its first
-- step: that is so for the first episode of each env.
CREATE VIEW numbered AS SELECT summaries.*, is_summable, CASE
    WHEN first_step = 0 THEN 0
    WHEN NOT has_step_0 THEN 1
    WHEN first_step IS NOT 1 THEN 0
    ELSE first_position NOT IN (SELECT MIN(first_position) FROM summaries GROUP BY env_id)
END AS counts_from
FROM summaries, source;

CREATE VIEW judged AS SELECT
    *, has_total OR (has_rewards AND is_summable AND IFNULL(first_step, 0) <= counts_from) AS knows_return
FROM numbered;

CREATE VIEW episodes AS SELECT
    episode_id, position, env_id, finished, terminated, knows_return,
    IIF(step_n > 0, step_n + 1 - counts_from, row_count) AS length,
    CASE WHEN has_total THEN total_reward WHEN knows_return THEN reward_sum END AS "return"
FROM judged
"""
_IS_LATER = "(excluded.finished, excluded.step_n) >= (finished, step_n)"
_MERGE = f"""
INSERT INTO summaries VALUES ({", ".join("?" * len(_Summaries._fields))}) ON CONFLICT (episode_id) DO UPDATE SET
    row_count = row_count + excluded.row_count,
    end_count = end_count + excluded.end_count,
    reward_sum = reward_sum + excluded.reward_sum,
    has_rewards = has_rewards AND excluded.has_rewards,
    lowest_discount = MIN(lowest_discount, excluded.lowest_discount),
    highest_discount = MAX(highest_discount, excluded.highest_discount),
    first_step = MIN(first_step, excluded.first_step),
    position = excluded.position,
    finished = IIF({_IS_LATER}, excluded.finished, finished),
    terminated = IIF({_IS_LATER}, excluded.terminated, terminated),
    step_n = IIF({_IS_LATER}, excluded.step_n, step_n),
    total_reward = IIF({_IS_LATER}, excluded.total_reward, total_reward),
    has_total = IIF({_IS_LATER}, excluded.has_total, has_total)
"""
# One episode that shows merging or a gap speaks for all, since the others went through the same pipes. A discount that
# never varies is the env's own, if there is an end at which merging would have shown.
_JUDGE_SOURCE = """
INSERT INTO source SELECT :has_step_0, NOT EXISTS (
    SELECT 1 FROM summaries WHERE has_rewards AND NOT has_total AND (
        end_count > 1
        OR (step_n > 0 AND row_count != step_n - first_step + 1)
        OR lowest_discount < highest_discount
        OR (lowest_discount < 1 AND NOT EXISTS (SELECT 1 FROM summaries WHERE finished))
    )
)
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
    SUM(knows_return), COUNT("return"), AVG("return"), MIN("return"), MAX("return"), AVG(length)
FROM episodes WHERE finished
"""


def episodes(buffer: ReplayBuffer) -> "pd.DataFrame":
    """A DataFrame with a row an episode, in the order of their last rows.

    `end` is "terminated", "truncated" or "unfinished". `length` and `return` also count steps that have been evicted.
    Without `total_reward`, the return of an episode that has lost its first steps is NaN.
    """
    import pandas as pd

    if buffer.fields and "episode_id" not in buffer.fields:
        raise ValueError("episodes need the field 'episode_id', which these rows lack")
    dtypes = {"episode_id": "int64", "env_id": "int64", "length": "int64", "return": "float64"}
    with episode_database(buffer.scan(fields=FIELDS)) as (database, _):
        if not is_summable(database):
            raise ValueError(
                "these rows have no 'total_reward', and are merged or have gaps, so their rewards do not add up to "
                "the episodes' returns. Keep that field, or store every single step."
            )
        return pd.read_sql_query(_LIST, database, dtype=dtypes)


def statistics(batches: Iterable[StepBatch]) -> Statistics:
    """Counts and returns of the finished episodes, in one pass and bounded memory."""
    with episode_database(batches) as (database, rows):
        finished, terminated, truncated, known, numbers, *returns, mean_length = database.execute(_AGGREGATE).fetchone()
        (unfinished,) = database.execute("SELECT COUNT(*) FROM episodes WHERE NOT finished").fetchone()
    if known and known > numbers:
        returns = [math.nan] * len(returns)
    mean, lowest, highest = returns
    if known and mean is None:  # of both infinities
        mean = math.nan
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


def is_summable(database: sqlite3.Connection) -> bool:
    """False if rows that lack `total_reward` are merged or have gaps."""
    return bool(database.execute("SELECT is_summable FROM source").fetchone()[0])


@contextmanager
def episode_database(batches: Iterable[StepBatch]) -> Iterator[tuple[sqlite3.Connection, int]]:
    """A database with the view `episodes`, and the number of rows seen."""
    with closing(sqlite3.connect("")) as database:  # with no name, it moves to a temporary file as it grows
        database.executescript(_CREATE)
        rows, has_step_0 = 0, False
        for batch in filter(len, batches):
            scalars = {path[0]: array for path, array in numpy_leaves(batch).items() if len(path) == array.ndim == 1}
            columns = [column.tolist() for column in _summarize(scalars, np.arange(rows, rows + len(batch)))]
            database.executemany(_MERGE, zip(*columns))
            rows += len(batch)
            has_step_0 |= "step_n" in scalars and not scalars["step_n"].all()
        database.execute(_JUDGE_SOURCE, {"has_step_0": has_step_0})
        yield database, rows


def _summarize(scalars: dict[str | int, np.ndarray], positions: np.ndarray) -> _Summaries:
    """`scalars` are a batch's fields of one number a row, and `positions` the places of its rows in the source."""

    def column(name: str, default: np.ndarray | float | None) -> np.ndarray:
        if name in scalars:
            return scalars[name].real
        return np.broadcast_to(np.asarray(default), len(positions))

    # The flag alone may come from terminate_on_truncation, and a zero discount alone from merging with gamma 0.
    flagged_terminal = column("terminated", default=column("discount", default=1) == 0) != 0
    terminated = flagged_terminal & (column("discount", default=0) == 0)
    finished = flagged_terminal | (column("truncated", default=False) != 0)
    ids = column("episode_id", default=-1 - positions).astype(np.int64)  # with no ids, each row stands alone
    step_n = column("step_n", default=0).astype(np.int64)

    order = np.lexsort((step_n, finished, ids))  # by episode, each with its latest row last
    starts = np.flatnonzero(np.append(True, np.diff(ids[order]) != 0))
    row_counts = np.diff(starts, append=len(positions))
    latest = order[starts + row_counts - 1]
    with np.errstate(all="ignore"):
        reward_sums = np.add.reduceat(column("reward", default=np.nan)[order].astype(np.float64), starts)
    discounts = column("discount", default=0)[order].astype(np.float64)
    summaries = _Summaries(
        episode_id=ids[latest],
        row_count=row_counts,
        end_count=np.add.reduceat(finished[order].astype(np.int64), starts),
        reward_sum=reward_sums,
        has_rewards=np.full(len(latest), "reward" in scalars),
        lowest_discount=np.minimum.reduceat(np.where(discounts > 0, discounts, np.inf), starts),
        highest_discount=np.maximum.reduceat(discounts, starts),
        first_step=np.minimum.reduceat(step_n[order], starts),
        first_position=np.minimum.reduceat(positions[order], starts),
        position=np.maximum.reduceat(positions[order], starts),
        env_id=column("env_id", default=None)[latest],
        finished=finished[latest],
        terminated=terminated[latest],
        step_n=step_n[latest],
        total_reward=column("total_reward", default=None)[latest],
        has_total=np.full(len(latest), "total_reward" in scalars),
    )
    if "episode_id" in scalars:
        return summaries

    # Each row that ends an episode then counts as one, with nothing to add up.
    unknown = np.full(len(latest), None)
    summaries = summaries._replace(row_count=unknown, first_step=unknown, has_rewards=np.zeros(len(latest), bool))
    return _Summaries(*(values[summaries.finished] for values in summaries))
