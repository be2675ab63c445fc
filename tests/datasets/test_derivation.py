"""Episodes in any order and across files, against a plain loop."""

import random

import h5py
import numpy as np
import pytest
from dataset_samples import NAMES, columns_of, d4rl, episodes_of, naive, read, save, steps
from toy_envs import table

from fastrl_lite import DatasetReader
from fastrl_lite.datasets import batches
from fastrl_lite.tables import arrays, csv


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(arrays, "_MAX_CHUNK_ROWS", 5)
    monkeypatch.setattr(csv, "_CHUNK_CELLS", 30)
    monkeypatch.setattr(csv, "_CHUNK_ROWS", 1)
    monkeypatch.setattr(batches, "_BLOCK_BYTES", 600)


def interleaved(rows, rng):
    queues = {}
    for row in rows:
        queues.setdefault(row["run"], []).append(row)
    return [queues[row["run"]].pop(0) for row in rng.sample(rows, len(rows))]


def in_files(rows, columns, kind, folder, rng):
    cuts = sorted(rng.sample(range(1, len(rows)), 2))
    parts = [rows[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(rows)])]
    return [save(columns_of(part, *columns), kind, folder, f"part-{at}") for at, part in enumerate(parts)]


@pytest.mark.parametrize("kind", ["npz", "h5", "csv", "parquet", "jsonl"])
@pytest.mark.parametrize("order", ["in turn", "interleaved", "shuffled", "by flags", "by steps", "by starts"])
def test_any_order_gives_the_rows_of_a_plain_loop(order, kind, tmp_path):
    for seed in range(6):
        rng = random.Random(f"{seed} {kind}")
        rows = steps([rng.choice([1, 2, 3, 12]) for _ in range(8)] + [3])
        has_next = seed % 2
        names = NAMES | ({"next_state": "next x"} if has_next else {})
        given = rows
        if order in ("interleaved", "by flags"):
            given = interleaved(rows, rng)
        if order == "shuffled":
            given = rng.sample(rows, len(rows))
        if order == "by flags":
            names = {field: name for field, name in names.items() if field != "step_n"} | {"truncated": "late"}
        if order in ("by steps", "by starts"):
            del names["episode_id"]
        if order == "by starts":
            given = [row | {"t": row["t"] == 0} for row in rows]
            names["episode_start"] = names.pop("step_n")
        got = read(in_files(given, names.values(), kind, tmp_path, rng), rng.choice([1, 3, 100]), names=names)
        assert episodes_of(got) == naive(rows, has_next)
        assert got.episode_n.unique_consecutive().tolist() == list(range(1, len(naive(rows, has_next)) + 1))


@pytest.mark.parametrize("marks", [("run", "t", "over"), ("run", "over"), ("run",), ("over", "late")])
@pytest.mark.parametrize("lengths", [[3], [3, 3], [2, 4, 3]])
def test_files_that_each_count_from_the_same_id_share_no_episode(marks, lengths, tmp_path):
    first, second = steps(lengths, first=1), steps(lengths, first=11)
    if "over" not in marks:
        first, second = ([row | {"over": False} for row in rows] for rows in (first, second))
    names = {field: name for field, name in (NAMES | {"truncated": "late"}).items() if name in ("x", "a", "r", *marks)}
    for stem, rows in (("a", first), ("b", second)):
        save(columns_of(rows, *names.values()) | {"run": columns_of(first)["run"]}, "npz", tmp_path, stem)
    options = {"names": names, "time_limit": None if "over" in marks else "all"}
    got = read(tmp_path, drop=[] if "run" in marks else ["run"], **options)
    assert episodes_of(got) == naive(first + second)
    assert not set(got.episode_id.tolist()) & set(read(tmp_path, **options).episode_id.tolist())


def test_a_file_of_flags_that_just_stops_is_not_joined_to_the_next(tmp_path):
    files = [save(d4rl(timeouts=np.zeros(6, bool)), "npz", tmp_path, stem) for stem in "ab"]
    assert table(read(files)) == 2 * table(read(d4rl()))


def test_an_id_without_steps_goes_on_in_the_next_file(tmp_path):
    rows, names = steps([2, 5, 2]), {field: name for field, name in NAMES.items() if name != "t"}
    files = [save(columns_of(part, *names.values()), "npz", tmp_path, len(part)) for part in (rows[:4], rows[4:])]
    assert episodes_of(read(files, names=names)) == naive(rows)


def test_envs_that_take_turns_are_told_apart_by_env_id():
    columns = {"state": [0, 10, 1, 11, 100, 12, 101], "action": [0] * 7, "reward": [1] * 7}
    rows = read(columns | {"env_id": [0, 1, 0, 1, 0, 1, 0], "terminated": [0, 0, 1, 0, 0, 1, 1]})
    assert table(rows, "state", "next_state", "env_id") == [
        *[(0, 1, 0), (1, 1, 0)],
        *[(10, 11, 1), (11, 12, 1), (12, 12, 1)],
        *[(100, 101, 0), (101, 101, 0)],
    ]


def test_a_column_that_looks_like_an_id_keeps_episodes_apart():
    columns = d4rl(episode=np.array(["a b", "a  b", "a b ", "c", "c", "c"]))
    assert table(read({name: values[[0, 3, 1, 4, 2, 5]] for name, values in columns.items()})) == table(read(d4rl()))


def test_compressed_hdf5_whose_chunks_are_not_ours(tmp_path):
    rows = steps([9, 14, 3])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for height, (name, values) in enumerate(columns_of(rows, "x", "a", "r", "over", "late").items()):
            file.create_dataset(name, data=values, chunks=(13 - 3 * height,), compression="gzip")
    names = {"state": "x", "action": "a", "reward": "r", "terminated": "over", "truncated": "late"}
    assert episodes_of(read(tmp_path / "a.h5", names=names)) == naive(rows)


def test_a_source_may_lose_all_its_rows():
    with pytest.warns(UserWarning, match="left out 6 rows of 6"):
        assert not list(DatasetReader(d4rl(terminals=np.zeros(6), timeouts=np.ones(6))))


def test_no_next_state_is_taken_across_a_missing_step():
    given = columns_of([row for row in steps([7]) if row["t"] != 3], *NAMES.values())
    with pytest.warns(UserWarning, match="left out 1 row of 6"):
        (rows,) = DatasetReader(given, names=NAMES)
    assert table(rows, "state", "next_state", "step_n") == [(0, 1, 1), (1, 2, 2), (4, 5, 5), (5, 6, 6), (6, 6, 7)]
    assert not rows.truncated.any() and len(rows.episode_id.unique()) == 1


def test_an_end_flag_within_an_id_ends_the_episode():
    given = columns_of(steps([3, 4]), "x", "a", "r", "over") | {"run": np.zeros(7), "t": np.arange(7)}
    assert episodes_of(read(given, names=NAMES)) == naive(steps([3, 4]))


def test_a_row_with_both_flags_is_terminal():
    rows = read(d4rl(terminals=np.arange(6) % 3 == 2))
    assert table(rows, "state", "next_state", "discount", "terminated", "truncated")[-1] == (102, 102, 0, 1, 1)


def test_a_nan_reward_stays_within_its_episode():
    totals = read(d4rl(rewards=np.array([1, np.nan, 1, 1e-3, 1e-3, 1]))).total_reward
    assert totals[1:3].isnan().all() and totals[3:].tolist() == pytest.approx([1e-3, 2e-3])
