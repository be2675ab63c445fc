"""Sources that are easily misread: timeouts that pass for terminal, and numbers that pass for text."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dataset_samples import read

from fastrl_lite import DatasetReader
from fastrl_lite.datasets.tables import csv
from fastrl_lite.stores.parquet.file import ParquetFile

STATES = np.float32([[1, 2], [3, 4], [5, 6]])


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


def test_terminal_ends_at_a_round_longest_length_are_doubted():
    ends = np.isin(np.arange(230), [99, 129, 229])
    source = {"observations": np.arange(230.0), "actions": np.zeros(230), "rewards": np.ones(230), "terminals": ends}
    with pytest.warns(UserWarning, match="2 longest episodes all end at step 100.*'truncated': 'terminals'"):
        DatasetReader(source)
    assert read(source, names={"truncated": "terminals"}).discount.all()


def test_timeouts_that_are_unused_or_always_terminal_are_doubted():
    source = frame(range(4), episode_id=[0, 0, 1, 1], terminated=[0, 1, 0, 1], timeout=[0, 1, 0, 1])
    with pytest.warns(UserWarning, match="'timeout' is not taken for an end"):
        DatasetReader(source)
    with pytest.warns(UserWarning, match="wherever 'timeout' is set, so is 'terminated'"):
        DatasetReader(source, names={"truncated": "timeout"})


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
        [[np.inf, 1e-9]] * 3,
        [{"position": [1, 2]}] * 3,
        [(state, 3) for state in STATES],
        [np.linspace(0, 1, 99)] * 3,
    ],
)
def test_arrays_as_pandas_prints_them_are_no_text(tmp_path, states):
    path = as_csv(frame(states), tmp_path)
    with pytest.raises(ValueError, match=r"row 0 .*: column 'state' holds the text"):
        DatasetReader(path)
    with pytest.warns(UserWarning, match="kept 'state' as text"):
        DatasetReader(pd.read_csv(path))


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
