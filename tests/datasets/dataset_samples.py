"""Small files in each container, and the rows that a plain loop derives from the same episodes."""

import gzip
import json
import warnings

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fastrl_lite import DatasetReader, StepBatch

CONTAINERS = ["npz", "h5", "csv", "tsv.gz", "parquet", "json", "jsonl", "jsonl.gz", "frame", "arrow", "mapping"]
DERIVED = ("state", "reward", "next_state", "discount", "terminated", "truncated", "step_n", "total_reward")


def d4rl(**changes):
    """Two episodes, of which the first terminates and the second times out."""
    columns = {
        "observations": np.array([0, 1, 2, 100, 101, 102], np.float32),
        "actions": np.array([0, 1, 0, 1, 0, 1]),
        "rewards": np.arange(1.0, 7.0),
        "terminals": np.arange(6) == 2,
        "timeouts": np.arange(6) == 5,
    }
    return {name: values for name, values in (columns | changes).items() if values is not None}


def steps(lengths, first=0):
    """Episode e is at 1000e + k in step k, for a reward of k + 1. Even episodes terminate."""
    return [
        {
            "run": f"run {episode}",
            "t": k,
            "x": 1000.0 * episode + k,
            "next x": 1000.0 * episode + k + 1,
            "a": k % 2,
            "r": k + 1.0,
            "over": k == length - 1 and episode % 2 == 0,
            "late": k == length - 1 and episode % 2 == 1,
        }
        for episode, length in enumerate(lengths, first)
        for k in range(length)
    ]


NAMES = {"state": "x", "action": "a", "reward": "r", "terminated": "over", "episode_id": "run", "step_n": "t"}


def columns_of(rows, *names):
    return {name: np.array([row[name] for row in rows]) for name in names or rows[0]}


def naive(rows, has_next=False):
    """The `DERIVED` fields of each episode of `steps`, by its first state."""
    episodes = []
    for run in sorted({row["run"] for row in rows}):
        own = sorted((row for row in rows if row["run"] == run), key=lambda row: row["t"])
        kept = own if has_next or own[-1]["over"] else own[:-1]
        episode, total = [], 0
        for k, row in enumerate(kept):
            total += row["r"]
            next_state = row["next x"] if has_next else own[min(k + 1, len(own) - 1)]["x"]
            truncated = row is kept[-1] and not row["over"]
            episode.append((row["x"], row["r"], next_state, 1 - row["over"], row["over"], truncated, k + 1, total))
        episodes += [episode] if episode else []
    return sorted(episodes)


def episodes_of(rows):
    by_id = {}
    for episode_id, *values in zip(*(rows[name].tolist() for name in ("episode_id", *DERIVED))):
        by_id.setdefault(episode_id, []).append(tuple(values))
    return sorted(by_id.values())


def save(columns, kind, folder, stem="data"):
    """A source with these columns."""
    path = folder / f"{stem}.{kind}"
    cells = {name: np.asarray(values).tolist() for name, values in columns.items()}
    if kind == "mapping":
        return columns
    if kind == "frame":
        return pd.DataFrame(cells)
    if kind == "arrow":
        return pa.table(cells)
    if kind == "npz":
        np.savez(path, **columns)
    elif kind == "h5":
        with h5py.File(path, "w") as file:
            for name, values in columns.items():
                file[name] = values.astype("S") if values.dtype.kind == "U" else values
    elif kind == "parquet":
        pq.write_table(pa.table(cells), path, row_group_size=7)
    elif kind.startswith(("csv", "tsv")):
        pd.DataFrame(cells).to_csv(path, index=False, sep="," if kind == "csv" else "\t")
    else:
        rows = [dict(zip(cells, row)) for row in zip(*cells.values())]
        text = json.dumps(rows) if kind == "json" else "".join(json.dumps(row) + "\n" for row in rows)
        path.write_bytes(gzip.compress(text.encode()) if kind.endswith(".gz") else text.encode())
    return path


def quiet_reader(source, *arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return DatasetReader(source, *arguments, **options)


def read(source, *arguments, **options):
    return StepBatch.cat(quiet_reader(source, *arguments, **options))
