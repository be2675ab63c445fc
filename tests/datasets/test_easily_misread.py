"""Sources that are easily misread: timeouts that pass for terminal, and numbers that pass for text."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from dataset_samples import read, save

from fastrl_lite import DatasetReader
from fastrl_lite.tables import csv
from fastrl_lite.tables.arrow.parquet import ParquetFile

STATES = np.float32([[1, 2], [3, 4], [5, 6]])


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(csv, "_CHUNK_ROWS", 1)


def frame(state=(0.0, 1.0, 2.0), **others):
    columns = {"state": list(state), "action": 0, "reward": 1.0, "terminated": np.arange(len(state)) == len(state) - 1}
    return pd.DataFrame(columns | others)


def as_csv(table, folder):
    table.to_csv(folder / "a.csv", index=False)
    return folder / "a.csv"


@pytest.mark.parametrize("kind", ["frame", "parquet", "csv"])
@pytest.mark.parametrize("no_info", [{}, None])
def test_a_time_limit_that_is_only_written_where_it_is_set(tmp_path, kind, no_info):
    columns = {"obs": [0.0, 1, 2, 3], "new_obs": [1.0, 2, 3, 4], "actions": 0, "rewards": 1.0, "eps_id": [1, 1, 2, 2]}
    infos = [no_info, {"TimeLimit.truncated": True}, no_info, no_info]
    source = pd.DataFrame(columns | {"dones": [False, True] * 2, "infos": infos})
    if kind == "parquet":
        source.to_parquet(source := tmp_path / "a.parquet")
    elif kind == "csv":
        source = as_csv(pd.json_normalize(source.to_dict("records")), tmp_path)
    rows = read(source)
    assert rows.discount.tolist() == [1, 1, 1, 0] and rows.truncated.tolist() == [False, True, False, False]


def test_an_episode_of_one_step_is_not_joined_to_a_timeout_before_it():
    rows = read(frame([0, 1, 100], episode_id=0, step_n=[1, 2, 3], truncated=[0, 1, 0]))
    assert (rows.state.tolist(), rows.next_state.tolist()) == ([0, 100], [1, 100])


def test_a_gamma_in_a_table_read_by_names_is_not_our_discount():
    source = frame(discount=0.99).rename(columns={"state": "x"})
    assert read(source, names={"state": "x"}).discount.tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    "states",
    [
        [list(state) for state in STATES],
        list(STATES > 2),
        [[True, False]] * 3,
        [np.array([-np.inf, 1e-9, np.nan])] * 3,
        [np.arange(99.0) - 9] * 3,
        [np.eye(2, dtype=int)] * 3,
        list(map(repr, STATES)),
    ],
)
def test_arrays_as_numpy_prints_them(tmp_path, states):
    expected = STATES if isinstance(states[0], str) else np.array(states)
    np.testing.assert_allclose(read(as_csv(frame(states), tmp_path)).state, expected, rtol=1e-7)


@pytest.mark.parametrize(
    ("states", "cause"),
    [
        ([{"position": [1, 2]}] * 3, "holds the text"),
        ([(state, 3) for state in STATES], "holds the text"),
        ([np.zeros(2000)] * 3, "NumPy left out"),
        ([np.zeros((50, 50))] * 3, "NumPy left out"),
    ],
)
def test_other_printed_values_are_no_text(tmp_path, states, cause):
    with pytest.raises(ValueError, match=rf"row 0 .*: column 'state' .*{cause}"):
        DatasetReader(as_csv(frame(states), tmp_path))


def test_a_dataframes_strings_stay_text(tmp_path):
    with pytest.warns(UserWarning, match="kept 'state' as text"):
        assert next(iter(DatasetReader(pd.read_csv(as_csv(frame(STATES), tmp_path))))).state[0] == "[1. 2.]"


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
@pytest.mark.parametrize("cells", [1, 1000])
def test_numbers_in_text_stay_exact(tmp_path, monkeypatch, kind, cells):
    monkeypatch.setattr(csv, "_CHUNK_CELLS", cells)
    columns = {"state": [0.5, 20000000.25, 1], "action": [0.1] * 3, "terminated": [0, 0, 1]}
    columns |= {"seed": [2**64 - 1, 2**64 - 2, 3], "code": ["120", "007", "008"]}
    rows = read(save({name: np.array(values, object) for name, values in columns.items()}, kind, tmp_path))
    assert rows.state.tolist() == columns["state"] and rows.action.dtype == torch.float32
    assert rows.seed.tolist() == columns["seed"] and rows.code == columns["code"]


def test_steps_may_have_leading_zeros(tmp_path):
    assert read(as_csv(frame(step_n=["009", "010", "011"]), tmp_path)).step_n.tolist() == [9, 10, 11]


def test_tsv_is_split_at_tabs_and_a_stray_quote_joins_no_rows(tmp_path):
    path = tmp_path / "a.tsv"
    text = "state\taction\tterminated\ta,b,c,d,e\n0\t0\t0\t{}\n1\t0\t0\tx\n2\t0\t1\t{}\n"
    path.write_text(text.format('say "hi', '"two\nlines"'))
    assert read(path)["a,b,c,d,e"] == ['say "hi', "x", "two\nlines"]
    path.write_text(text.format('"hi', 'bye"'))
    with pytest.raises(ValueError, match="line 2: a quote"):
        DatasetReader(path)


def test_json_lines_of_arrays_and_a_text_id_are_rows(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"state": [0.5, 1], "action": [0.25, 1], "episode_id": "a"}\n' * 3)
    assert read(tmp_path / "a.jsonl").state.tolist() == [[0.5, 1]] * 3


def test_a_json_line_for_each_vector_step(tmp_path):
    steps = [{"state": [k, 10 + k], "action": [0, 0], "reward": [1, 1], "terminated": [k == 2] * 2} for k in range(3)]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, steps)))
    with pytest.raises(ValueError, match="env_id"):
        DatasetReader(path)
    path.write_text("\n".join(json.dumps(step | {"env_id": [0, 1]}) for step in steps))
    assert read(path).next_state.tolist() == [1, 2, 2, 11, 12, 12]


def test_very_wide_and_very_sparse_files_are_refused(tmp_path):
    names = ["state", "action", "terminated", *(f"c{at}" for at in range(90_000))]
    (tmp_path / "a.csv").write_text(",".join(names) + "\n" + ",".join("1" * len(names)))
    row = {"state": 0, "action": 0, "terminated": 1}
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps(row | {f"key{at}": 1}) for at in range(3000)))
    for name in ("a.csv", "a.jsonl"):
        with pytest.raises(ValueError, match="drop="):
            DatasetReader(tmp_path / name)
    assert len(read(tmp_path / "a.jsonl", drop=["key*"])) == 3000


@pytest.mark.parametrize("cells", [1, 8, 1000])
def test_text_or_numbers_does_not_depend_on_chunks(tmp_path, monkeypatch, cells):
    monkeypatch.setattr(csv, "_CHUNK_CELLS", cells)
    texts = ["42", " go left", "[1]", "[INST] 2+2 [/INST]", "stop"]
    rows = read(as_csv(frame(texts, note=texts, flag=[None, None, True, False, None]), tmp_path))
    assert rows.state == rows["note"] == texts and rows["flag"].nan_to_num(9).tolist() == [9, 9, 1, 0, 9]
    with pytest.raises(ValueError, match=r"row 2 \(line 4\): column 'state' holds the text 'oops'"):
        DatasetReader(as_csv(frame([1, 2, "oops", 4]), tmp_path))


def test_an_extra_with_a_slip_is_text_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="kept 'battery' as text"):
        DatasetReader(as_csv(frame(battery=[1, "NA", 2], day="2024-01-31"), tmp_path))


def test_a_csv_file_with_blanks_after_its_commas(tmp_path):
    (tmp_path / "a.csv").write_text('state, action, terminated, note\n1, 0, true, "a, b"\n')
    assert read(tmp_path / "a.csv")["note"] == ["a, b"]


def test_a_file_with_only_empty_lists_does_not_cost_the_column(tmp_path):
    frame([0], tokens=[[]]).to_parquet(tmp_path / "a.parquet")
    frame([0, 1], tokens=[[1], [2, 3]]).to_parquet(tmp_path / "b.parquet")
    assert [tokens.tolist() for tokens in read(tmp_path)["tokens"]] == [[], [1], [2, 3]]


def test_a_repeated_text_is_not_inflated_all_at_once(tmp_path):
    prompts = pa.DictionaryArray.from_arrays(np.zeros(20_000, np.int32), ["x" * 1000])
    pq.write_table(pa.table({"prompt": prompts}), tmp_path / "a.parquet", store_schema=False)
    assert max(batch.nbytes for batch in ParquetFile(str(tmp_path / "a.parquet")).batches()) < 5e6
