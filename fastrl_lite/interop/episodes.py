"""Episodes, from rows in any order, single or merged."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from fastrl_lite.data import StepBatch
from fastrl_lite.interop.reading import arrays

FIELDS = ("episode_id", "env_id", "step_n", "reward", "total_reward", "terminated", "truncated", "discount")

# Merging gives an episode several rows that end it, far apart if others write too. Its latest step speaks for it.
# Rows that lack `step_n` or `total_reward` are counted and summed instead.
_TABLES = """
CREATE TABLE latest (episode_id INTEGER PRIMARY KEY, rows, rewards, finished, step_n, position, env_id, total, ended);
CREATE VIEW episodes AS SELECT episode_id, position, env_id, finished, ended AS terminated,
    IIF(step_n > 0, step_n, rows) AS length, COALESCE(total, rewards) AS "return" FROM latest"""
_LATER = "(excluded.finished, excluded.step_n) >= (finished, step_n)"
_UPSERT = f"""INSERT INTO latest VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (episode_id) DO UPDATE SET
    rows = rows + excluded.rows, rewards = rewards + excluded.rewards, position = excluded.position,
    {", ".join(f"{n} = IIF({_LATER}, excluded.{n}, {n})" for n in ("finished", "step_n", "total", "ended"))}"""


def episodes(buffer: Any) -> Any:
    """A DataFrame with a row an episode, in the order of their last rows.

    `end` is "terminated", "truncated" or "unfinished". `length` and `return` also count steps that have been evicted.
    """
    import pandas as pd

    if buffer.fields and "episode_id" not in buffer.fields:
        raise ValueError("episodes need the field 'episode_id', which these rows lack")
    end = "CASE WHEN NOT finished THEN 'unfinished' WHEN terminated THEN 'terminated' ELSE 'truncated' END"
    query = f'SELECT episode_id, IFNULL(env_id, 0) AS env_id, length, "return", {end} AS end FROM episodes'
    dtypes = {"episode_id": "int64", "env_id": "int64", "length": "int64", "return": "float64"}
    with episode_table(buffer.scan(fields=FIELDS)) as (table, _):
        return pd.read_sql_query(f"{query} ORDER BY position", table, dtype=dtypes)


def statistics(batches: Iterable[StepBatch]) -> dict[str, Any]:
    """Counts and returns of the finished episodes, in one pass and bounded memory."""
    columns = {
        "episodes": "COUNT(*)",
        "terminated": "COUNT(NULLIF(terminated, 0))",
        "truncated": "COUNT(NULLIF(terminated, 1))",
        "mean_return": 'AVG("return")',
        "min_return": 'MIN("return")',
        "max_return": 'MAX("return")',
        "mean_length": "AVG(length)",
    }
    with episode_table(batches) as (table, rows):
        found = table.execute(f"SELECT {', '.join(columns.values())} FROM episodes WHERE finished").fetchone()
        (unfinished,) = table.execute("SELECT COUNT(*) FROM episodes WHERE NOT finished").fetchone()
    return {"rows": rows, **dict(zip(columns, found)), "unfinished": unfinished}


@contextmanager
def episode_table(batches: Iterable[StepBatch]) -> Iterator[tuple[sqlite3.Connection, int]]:
    """A database with `episodes`, and the number of rows seen. SQLite moves it to a temporary file as it grows."""
    with closing(sqlite3.connect("")) as table:
        table.executescript(_TABLES)
        rows = 0
        for batch in filter(len, batches):
            table.executemany(_UPSERT, _summaries(batch, rows))
            rows += len(batch)
        yield table, rows


def _summaries(batch: StepBatch, position: int) -> Iterable[tuple[Any, ...]]:
    scalars = {path[0]: array for path, array in arrays(batch).items() if len(path) == array.ndim == 1}

    def column(name: str, default: Any) -> np.ndarray:
        return scalars[name].real if name in scalars else np.broadcast_to(default, len(batch))

    # The flag alone may come from terminate_on_truncation, and a zero discount alone from merging with gamma 0.
    flagged = column("terminated", column("discount", 1) == 0) != 0
    finished, terminated = flagged | (column("truncated", False) != 0), flagged & (column("discount", 0) == 0)
    positions = position + np.arange(len(batch))
    ids, step_n = column("episode_id", ~positions).astype(np.int64), column("step_n", 0).astype(np.int64)
    order = np.lexsort((step_n, finished, ids))
    starts = np.flatnonzero(np.append(True, np.diff(ids[order]) != 0))
    rows = np.diff(starts, append=len(batch))
    last = order[starts + rows - 1]
    with np.errstate(all="ignore"):
        rewards = np.add.reduceat(column("reward", np.nan)[order].astype(np.float64), starts)
    values = [ids[last], rows, rewards, finished[last], step_n[last], np.maximum.reduceat(positions[order], starts)]
    values += [column("env_id", None)[last], column("total_reward", None)[last], terminated[last]]
    if "episode_id" not in scalars:  # then each row that ends an episode counts as one, with nothing to add up
        values[1] = values[2] = np.full(len(last), None)
        values = [value[finished[last]] for value in values]
    return zip(*(value.tolist() for value in values))
