"""Text and ragged arrays in Parquet, in other people's files, and through the commands."""

import json

import duckdb
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from ragged_rows import TEXTS, episode, three_rows, varied

from fastrl_lite import DatasetReader, ParquetStorage, Ragged, ReplayBuffer, StepBatch, open_store
from fastrl_lite.cli import main
from fastrl_lite.tables import csv


def stored(path):
    with open_store(path, read_only=True) as store:
        return StepBatch.cat(store.scan(7))


@pytest.mark.parametrize("rows", [three_rows, lambda: varied(60)])
def test_parquet_is_exact(tmp_path, rows):
    for _ in range(2):
        with ParquetStorage(tmp_path / "a.parquet") as store:
            store.write(rows())
    assert list(stored(tmp_path / "a.parquet")) == list(rows()) * 2


def test_an_empty_row_takes_the_dtype_of_its_file(tmp_path):
    for writes in ([[1.5], []], [[]]):
        with ParquetStorage(tmp_path / "a.parquet") as store:
            for row in writes:
                store.write({"x": Ragged([row])})
    assert stored(tmp_path / "a.parquet").x.tolist() == [[1.5], [], []]


def test_others_read_plain_strings_and_lists(tmp_path):
    with ParquetStorage(path := tmp_path / "a.parquet") as store:
        store.write(three_rows())
    expected = list(zip(three_rows().tokens.tolist(), three_rows().text))
    assert duckdb.execute("SELECT tokens, text FROM read_parquet(?)", [str(path)]).fetchall() == expected
    pd.read_parquet(path).assign(n=1).to_parquet(path)
    assert list(ParquetStorage(path).read(9).drop("n")) == list(three_rows())


def log():
    """Its first rows have tokens of one length, and texts that look like numbers."""
    steps = range(12)
    return {
        "state": [float(n) for n in steps],
        "action": [f"go {n}" for n in steps],
        "reward": [1.0] * 12,
        "terminated": [n % 6 == 5 for n in steps],
        "said": ["1", "02", "3.0", "4", "", 'é\n,"', *TEXTS[4:], "a ", "b"],
        "tokens": [[n] * (2 if n < 4 else 0 if n < 8 else n % 3) for n in steps],
    }


def as_hdf5(columns, path):
    with h5py.File(path := path / "a.h5", "w") as file:
        for name, column in columns.items():
            if name == "tokens":
                file.create_dataset(name, (12,), h5py.vlen_dtype(np.int64))[:] = [np.array(row) for row in column]
            else:
                file[name] = column
    return path


def saved(method, name, **options):
    def save(columns, folder):
        getattr(pd.DataFrame(columns), method)(folder / name, **options)
        return folder / name

    return save


SOURCES = {
    "mapping": lambda columns, _: columns,
    "Ragged": lambda columns, _: StepBatch(columns | {"tokens": Ragged(columns["tokens"])}),
    "DataFrame": lambda columns, _: pd.DataFrame(columns),
    "Arrow": lambda columns, _: pa.table(columns),
    "Parquet": saved("to_parquet", "a.parquet", row_group_size=4),
    "JSON": saved("to_json", "a.jsonl", orient="records", lines=True),
    "CSV": saved("to_csv", "a.csv", index=False),
    "HDF5": as_hdf5,
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_a_dataset_keeps_its_text_and_ragged_columns(make, tmp_path, monkeypatch):
    monkeypatch.setattr(csv, "_CHUNK_CELLS", 24)
    monkeypatch.setattr(csv, "_CHUNK_ROWS", 1)
    rows = StepBatch.cat(DatasetReader(make(log(), tmp_path), 5))
    assert (rows.action, rows.said, rows.tokens.tolist()) == (log()["action"], log()["said"], log()["tokens"])
    assert str(rows.tokens.dtype) == "torch.int64"


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_next_states_are_derived_for_text_and_ragged_states(tmp_path, name):
    with open_store(tmp_path / name) as store:
        store.write(episode(4).drop("next_state"))
    (rows,) = DatasetReader(tmp_path / name)
    assert rows.next_state["text"] == ["step 2", "step 3", "step 4", "step 4"]
    assert rows.next_state["tokens"].lengths.tolist() == [2, 3, 4, 4]


@pytest.mark.parametrize(
    ("states", "message"),
    [
        (["1", "2", "x"], "row 2.*holds the text 'x'"),
        (["0,5", "1,5", "2,5"], "row 0.*holds the text '0,5'"),
        (["(1. 2.)"] * 3, "row 0.*holds the text"),
        (["[1, 2]", "[1, 2]", "[1]"], "row 2.*differs in shape"),
    ],
)
def test_a_state_with_a_slip_in_it_is_neither_text_nor_ragged(tmp_path, states, message):
    columns = {"state": states, "action": [0] * 3, "reward": [1] * 3, "terminated": [0, 0, 1]}
    with pytest.raises(ValueError, match=message):
        DatasetReader(SOURCES["CSV"](columns, tmp_path))


def test_convert_and_inspect(tmp_path, capsys, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["fastrl-lite", *map(str, arguments)])
        main()
        return capsys.readouterr().out

    with ReplayBuffer(9, source := tmp_path / "first") as buffer:
        buffer.extend(episode(4))
    for name in ("a.jsonl", "a.parquet", "a.db", "last"):
        run("convert", source, source := tmp_path / name)
        assert list(stored(source)) == list(episode(4))
        report = json.loads(run("inspect", source, "--json", "--plot", tmp_path / "plot.png"))
        assert report["mean_return"] == 4 and report["fields"]["state.tokens"] == {"dtype": "int64[*]", "shape": []}
