"""Any bytes give rows or a StorageError, in bounded memory."""

import contextlib
import json
import sqlite3
import tracemalloc

import pytest
from store_samples import FIXTURES, awkward, mutations

from fastrl_lite import StepBatch, StorageError
from fastrl_lite.data import codec
from fastrl_lite.stores import FileStorage, SQLExperienceStorage, SQLTaskStorage

pytestmark = pytest.mark.filterwarnings("ignore:.*cut short")
ROWS = [{"n": 1, "state": {"x": [[0.5, 1], [2, 3]], "ok": True}}] * 3


def fuzz(read, inputs):
    outcomes = set()
    tracemalloc.start()
    try:
        for data in inputs:
            try:
                for batch in read(data):
                    assert len(batch) and (isinstance(batch, list) or dict(batch))
                outcomes.add("rows")
            except StorageError:
                outcomes.add("error")
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()
    assert outcomes == {"rows", "error"}


def test_the_codec():
    def read(data):
        return filter(len, [StepBatch.from_rows(codec.decode(data, "the sample"))])

    fuzz(read, mutations(codec.encode(awkward().to_rows()), 600, seed=0))


@pytest.mark.parametrize("form", ["ours", "lines", "array", "utf-16"])
def test_the_file_reader(form, tmp_path):
    def read(data):
        path.write_bytes(data)
        return FileStorage(path).scan(2)

    path = tmp_path / "rows.jsonl"
    samples = {
        "ours": (FIXTURES / "rows-v1.jsonl").read_bytes(),
        "lines": "\n".join(map(json.dumps, ROWS)).encode(),
        "array": json.dumps(ROWS, indent=1).encode(),
        "utf-16": json.dumps(ROWS).encode("utf-16"),
    }
    fuzz(read, mutations(samples[form], 200, seed=1))


@pytest.mark.parametrize(
    ("table", "column"),
    [("experience", "data"), ("experience", "layout"), ("fastrl_lite_layouts", "header"), ("tasks", "data")],
)
def test_what_a_database_holds(table, column, tmp_path):
    def read(data):
        connection.execute(f"UPDATE {table} SET {column} = CAST(? AS {cast})", (data,))
        with (SQLTaskStorage if table == "tasks" else SQLExperienceStorage)(path) as store:
            return list(store.scan(2))

    (path := tmp_path / "rows.db").write_bytes((FIXTURES / "stores-v1.db").read_bytes())
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("PRAGMA synchronous = OFF")
        sample, cast = connection.execute(f"SELECT CAST({column} AS BLOB), typeof({column}) FROM {table}").fetchone()
        fuzz(read, [sample, *mutations(sample, 50, seed=2)])
