"""Episodes, from rows in any order, single or merged.

Each batch is reduced to one summary for each `episode_id`, and a temporary SQLite database merges the summaries, so
memory stays bounded however many episodes there are.

Merging steps gives an episode several rows that end it, far apart if others write too. So the row that speaks for an
episode is its latest: one that ends it before one that does not, and then the highest `step_n`. That row's `step_n`
and `total_reward` are the episode's length and return. Rows that lack those fields are counted and summed instead,
but a sum is a return only if each step is in exactly one row. So rows without `total_reward` also leave a few numbers
each in the table `steps`, from which `_judge` reads them back in their episodes' order.

SQLite stores NaN as NULL. So a NULL return is NaN where `knows_return` holds, and otherwise not known.
"""

import enum
import functools
import math
import sqlite3
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, NamedTuple, TypedDict

import numpy as np

from fastrl_lite.buffers import ReplayBuffer
from fastrl_lite.data import StepBatch
from fastrl_lite.data.schema import Schema
from fastrl_lite.episodes.rules import digest_states, follows, has_states, is_terminal
from fastrl_lite.interop.reading import numeric_leaves

if TYPE_CHECKING:
    import pandas as pd

FIELDS = ("episode_id", "env_id", "step_n", "reward", "total_reward", "terminated", "truncated", "discount")
EPISODE_DTYPES = {"episode_id": "int64", "env_id": "int64", "length": "int64", "return": "float64"}
_STATES = ("state", "next_state")
_STEPS_AT_ONCE = 1 << 14

_Scalars = dict[str | int, np.ndarray]  # a batch's fields of one number a row


class _Sums(enum.IntEnum):
    """Whether rewards add up to returns. One episode speaks for all, since the others went through the same pipes."""

    RIGHT = 0
    DOUBTFUL = 1
    WRONG = 2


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
    reward_sum: np.ndarray
    has_rewards: np.ndarray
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
CREATE TABLE steps (episode_id, step_n, finished, is_discounted, has_states, state, next_state);
CREATE TABLE source (has_step_0, may_be_cut, sums);

-- Where some steps count from 0, an episode that starts at 1 counts from 1, unless eviction can have taken its first
-- step: that is so for the first episode of an env whose second starts at 0.
CREATE VIEW in_envs AS SELECT episode_id, ROW_NUMBER() OVER env AS episode_n, LEAD(first_step) OVER env AS next_start
FROM summaries WINDOW env AS (PARTITION BY env_id ORDER BY first_position);

CREATE VIEW numbered AS SELECT summaries.*, sums = {_Sums.RIGHT} AS is_summable, CASE
    WHEN first_step = 0 THEN 0
    WHEN NOT has_step_0 THEN 1
    WHEN first_step IS NOT 1 THEN 0
    WHEN NOT may_be_cut THEN 1
    ELSE episode_id NOT IN (SELECT episode_id FROM in_envs WHERE episode_n = 1 AND next_start = 0)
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
    reward_sum = reward_sum + excluded.reward_sum,
    has_rewards = has_rewards AND excluded.has_rewards,
    first_step = MIN(first_step, excluded.first_step),
    position = excluded.position,
    finished = IIF({_IS_LATER}, excluded.finished, finished),
    terminated = IIF({_IS_LATER}, excluded.terminated, terminated),
    step_n = IIF({_IS_LATER}, excluded.step_n, step_n),
    total_reward = IIF({_IS_LATER}, excluded.total_reward, total_reward),
    has_total = IIF({_IS_LATER}, excluded.has_total, has_total)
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
    stops = _read_stops(buffer)
    if stops is not None:
        return _list_from_stops(stops)
    fields = FIELDS if "total_reward" in buffer.fields else (*FIELDS, *_STATES)
    with episode_database(buffer.scan(fields=fields), may_be_cut=buffer.total_added > len(buffer)) as (database, _):
        (sums,) = database.execute("SELECT sums FROM source").fetchone()
        if sums == _Sums.DOUBTFUL:
            warnings.warn(
                "these rows have no 'total_reward', and not each is seen to start where the last one ended. Their "
                "rewards are summed, which is wrong if they are merged or have gaps.",
                stacklevel=3,
            )
            database.execute("UPDATE source SET sums = ?", [_Sums.RIGHT])
        elif sums == _Sums.WRONG:
            raise ValueError(
                "these rows have no 'total_reward', and are merged or have gaps, so their rewards do not add up to "
                "the episodes' returns. Keep that field, or store every single step."
            )
        return pd.read_sql_query(_LIST, database, dtype=EPISODE_DTYPES)


def _read_stops(buffer: ReplayBuffer) -> StepBatch | None:
    """The fast path, for rows as steppers make them: the index of episodes knows the few that can be the latest."""
    schema = buffer.row_schema()
    numbers = set() if schema is None else {leaf.name for leaf in schema.leaves if not leaf.shape}
    is_standard = numbers >= set(FIELDS)
    return buffer.read_stops(FIELDS) if is_standard else None


def _list_from_stops(stops: StepBatch) -> "pd.DataFrame":
    import pandas as pd

    scalars = _scalars_of(stops)
    found = _summarize(scalars, np.arange(len(stops)))
    ends = np.array(["unfinished", "truncated", "terminated"], object)[found.finished * (1 + found.terminated)]
    env_id = found.env_id if "env_id" in scalars else 0  # as `episode_database` lists one that is no number
    columns = {"episode_id": found.episode_id, "env_id": np.broadcast_to(env_id, len(ends)), "length": found.step_n}
    columns |= {"return": found.total_reward, "end": ends}
    order = np.argsort(found.position)
    return pd.DataFrame({name: column[order] for name, column in columns.items()}).astype(EPISODE_DTYPES)


def _scalars_of(batch: StepBatch) -> _Scalars:
    return {path[0]: array for path, array in numeric_leaves(batch).items() if len(path) == array.ndim == 1}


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
    """False if rows that lack `total_reward` seem merged or to have gaps."""
    return bool(database.execute("SELECT sums FROM source").fetchone()[0] == _Sums.RIGHT)


@contextmanager
def episode_database(batches: Iterable[StepBatch], may_be_cut: bool = True) -> Iterator[tuple[sqlite3.Connection, int]]:
    """A database with the view `episodes`, and the number of rows seen. `may_be_cut`: some may have been evicted."""
    with closing(sqlite3.connect("")) as database:  # with no name, it moves to a temporary file as it grows
        database.executescript(_CREATE)
        rows, has_step_0 = 0, False
        for batch in filter(len, batches):
            scalars = _scalars_of(batch)
            columns = [column.tolist() for column in _summarize(scalars, np.arange(rows, rows + len(batch)))]
            database.executemany(_MERGE, zip(*columns))
            if "episode_id" in scalars and "reward" in scalars and "total_reward" not in scalars:
                database.executemany("INSERT INTO steps VALUES (?, ?, ?, ?, ?, ?, ?)", _list_steps(batch, scalars))
            rows += len(batch)
            has_step_0 |= "step_n" in scalars and not scalars["step_n"].all()
        database.execute("INSERT INTO source VALUES (?, ?, ?)", [has_step_0, may_be_cut, _judge(database)])
        yield database, rows


def _judge(database: sqlite3.Connection) -> _Sums:
    cursor = database.execute("SELECT * FROM steps ORDER BY episode_id, step_n, rowid")
    sums = _Sums.RIGHT
    steps: list[tuple[int, ...]] = []
    while sums is not _Sums.WRONG and (more := cursor.fetchmany(_STEPS_AT_ONCE)):
        steps = steps[-1:] + more
        sums = max(sums, _judge_steps(np.array(steps, np.int64)))
    return sums


def _judge_steps(steps: np.ndarray) -> _Sums:
    """`steps` are rows of that table, in order. Each is compared with the next of its episode."""
    earlier = np.flatnonzero(steps[:-1, 0] == steps[1:, 0])
    _, step_before, ends, is_discounted, has_next_state, _, next_state = steps[earlier].T
    _, step_n, _, _, has_state, state, _ = steps[earlier + 1].T
    can_compare = (has_next_state & has_state) != 0
    joins = can_compare & (state == next_state)
    step_n = np.where((step_before == 0) & (step_n == 0), 1, step_n)  # rows with no step_n show no gap
    is_next_step = follows(step_before, step_n, False)

    has_gap = np.logical_not(follows(step_before, step_n, joins | ~can_compare))
    has_discounted_rewards = np.logical_not(is_next_step) & (is_discounted != 0) & joins
    # Noise also keeps states from joining, but only a window ends at the state of a row further on.
    overlaps = can_compare & ~joins & np.isin(next_state, state[can_compare])
    if (ends | has_gap | has_discounted_rewards | overlaps).any():
        return _Sums.WRONG
    return _Sums.RIGHT if np.where(can_compare, joins, is_next_step).all() else _Sums.DOUBTFUL


def _list_steps(batch: StepBatch, scalars: _Scalars) -> Iterator[tuple[int, ...]]:
    """The rows for the table `steps`."""
    column = functools.partial(_column, scalars, len(batch))
    ids, step_n = (column(name, default=0).astype(np.int64) for name in ("episode_id", "step_n"))
    finished, _ = _ends(scalars, len(batch))
    states = [np.zeros(len(batch), np.int64)] * 3
    if has_states(Schema.of(batch.list_leaves())):
        arrays = batch.to_arrays()
        states = [np.ones(len(batch), np.int64), *(digest_states(arrays, name, ids) for name in _STATES)]
    return zip(*(values.tolist() for values in (ids, step_n, finished, column("discount", default=1) != 1, *states)))


def _column(scalars: _Scalars, count: int, name: str, default: np.ndarray | float | None) -> np.ndarray:
    return scalars[name].real if name in scalars else np.broadcast_to(np.asarray(default), count)


def _ends(scalars: _Scalars, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Whether each row ends its episode, and whether in a terminal state."""
    column = functools.partial(_column, scalars, count)
    flagged_terminal = column("terminated", default=column("discount", default=1) == 0) != 0
    terminated = np.asarray(is_terminal(flagged_terminal, column("discount", default=0)))
    return flagged_terminal | (column("truncated", default=False) != 0), terminated


def _summarize(scalars: _Scalars, positions: np.ndarray) -> _Summaries:
    """`positions` are the places of a batch's rows in the source."""
    column = functools.partial(_column, scalars, len(positions))
    finished, terminated = _ends(scalars, len(positions))
    ids = column("episode_id", default=-1 - positions).astype(np.int64)  # with no ids, each row stands alone
    step_n = column("step_n", default=0).astype(np.int64)

    order = np.lexsort((step_n, finished, ids))  # by episode, each with its latest row last
    starts = np.flatnonzero(np.append(True, np.diff(ids[order]) != 0))
    row_counts = np.diff(starts, append=len(positions))
    latest = order[starts + row_counts - 1]
    with np.errstate(all="ignore"):
        reward_sums = np.add.reduceat(column("reward", default=np.nan)[order].astype(np.float64), starts)
    summaries = _Summaries(
        episode_id=ids[latest],
        row_count=row_counts,
        reward_sum=reward_sums,
        has_rewards=np.full(len(latest), "reward" in scalars),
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
