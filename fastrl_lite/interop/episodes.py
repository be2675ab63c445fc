"""Episodes, from rows in any order, single or merged."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from fastrl_lite.data import StepBatch

FIELDS = ("episode_id", "env_id", "step_n", "total_reward", "terminated", "truncated", "discount")

# Merging gives an episode several rows that end it, far apart if others write too. Its latest step speaks for it.
_TABLE = """CREATE TABLE episodes (
    episode_id INTEGER PRIMARY KEY, position, env_id, length, "return", finished, terminated)"""
_UPSERT = """INSERT INTO episodes VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
    position = excluded.position, length = excluded.length, "return" = excluded."return",
    finished = excluded.finished, terminated = excluded.terminated
    WHERE (excluded.finished, excluded.length) >= (finished, length)"""


def episodes(buffer: Any) -> Any:
    """A DataFrame with a row an episode, in the order of their last rows.

    `end` is "terminated", "truncated" or "unfinished". `length` and `return` also count steps that have been evicted.
    """
    import pandas as pd

    if buffer.fields and "episode_id" not in buffer.fields:
        raise ValueError("episodes need the field 'episode_id', which these rows lack")
    end = "CASE WHEN NOT finished THEN 'unfinished' WHEN terminated THEN 'terminated' ELSE 'truncated' END"
    query = f'SELECT episode_id, env_id, length, "return", {end} AS end FROM episodes ORDER BY position'
    with _episode_table(buffer.scan(fields=FIELDS)) as (table, _):
        return pd.read_sql_query(query, table, dtype={"episode_id": "int64", "length": "int64", "return": "float64"})


def statistics(batches: Iterable[StepBatch]) -> dict[str, Any]:
    """Counts and returns of the finished episodes, in one pass and bounded memory."""
    columns = {
        "episodes": "COUNT(*)",
        "terminated": "COUNT(NULLIF(terminated, 0))",
        "truncated": "COUNT(NULLIF(terminated, 1))",
        "mean_return": 'AVG("return")',
        "min_return": 'MIN("return")',
        "max_return": 'MAX("return")',
        "mean_length": "AVG(NULLIF(length, 0))",
    }
    with _episode_table(batches) as (table, rows):
        found = table.execute(f"SELECT {', '.join(columns.values())} FROM episodes WHERE finished").fetchone()
        (unfinished,) = table.execute("SELECT COUNT(*) FROM episodes WHERE NOT finished").fetchone()
    return {"rows": rows, **dict(zip(columns, found)), "unfinished": unfinished}


@contextmanager
def _episode_table(batches: Iterable[StepBatch]) -> Iterator[tuple[sqlite3.Connection, int]]:
    """A table of episodes, and the number of rows seen. SQLite moves it to a temporary file as it grows."""
    with closing(sqlite3.connect("")) as table:
        table.execute(_TABLE)
        rows = 0
        for batch in batches:
            table.executemany(_UPSERT, _last_rows(batch, rows))
            rows += len(batch)
        yield table, rows


def _last_rows(batch: StepBatch, position: int) -> Iterable[tuple[Any, ...]]:
    arrays = batch._arrays()

    def column(name: str, default: Any) -> np.ndarray:
        found = arrays.get((name,))
        return found[0] if found is not None and found[0].ndim == 1 else np.broadcast_to(default, len(batch))

    positions = position + np.arange(len(batch))
    flagged = column("terminated", False) != 0
    finished = flagged | (column("truncated", False) != 0)
    ids, step_n = column("episode_id", positions).astype(np.int64), column("step_n", 0)
    order = np.lexsort((step_n, finished, ids))
    last = order[np.append(ids[order][1:] != ids[order][:-1], True)[: len(order)]]
    if "episode_id" not in batch:  # then each row that ends an episode counts as one
        last = last[finished[last]]
    terminated = column("discount", ~flagged) == 0
    values = ids, positions, column("env_id", None), step_n, column("total_reward", np.nan), finished, terminated
    return zip(*(value[last].tolist() for value in values))
