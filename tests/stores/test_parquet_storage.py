import gc
import os
import pickle
import resource
import signal

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from store_samples import FIXTURES, awkward, drain, forked, join, mutations, numbered, numbers, random_bits, same

from fastrl_lite import ParquetStorage, StepBatch, StorageError, StoreClosed, StoreReader, VectorStepper, data_loader
from fastrl_lite.stores.parquet import writer as parquet_writer


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows.parquet"


def write(path, *batches):
    with ParquetStorage(path) as store:
        for batch in batches:
            store.write(batch)


def stored(path):
    return StepBatch.cat(ParquetStorage(path, read_only=True).scan(1000))


def alike_names():
    return StepBatch({"a": {"b": [1, 2]}, "a.b": [3, 4], "c": np.zeros((2, 2, 0), np.complex64)})


@pytest.mark.parametrize("rows", [awkward, lambda: random_bits(3000), alike_names], ids=["awkward", "random", "dots"])
def test_rows_come_back_bit_for_bit(path, rows):
    write(path, rows())
    assert same(stored(path), rows()) and stored(path).fields == rows().fields


def test_a_file_of_version_1():
    assert same(stored(FIXTURES / "rows-v1.parquet"), awkward())


def test_pandas_and_duckdb_read_it(path):
    rows = next(iter(VectorStepper("CartPole-v1", num_envs=4, seed=0).batch_steps(40)))
    write(path, rows.replace(pair={"grid": torch.arange(160).reshape(40, 2, 2)}))
    frame = pd.read_parquet(path)
    assert np.array_equal(np.stack(frame["state"]), rows.state) and frame["step_n"].tolist() == rows.step_n.tolist()
    query = 'SELECT sum(reward), max(state[1]), max("pair.grid"[2][1]) FROM read_parquet(?)'
    assert duckdb.connect().execute(query, [str(path)]).fetchone() == (40, rows.state[:, 0].max().item(), 158)


def test_reads_are_cut_by_size_alone(path, monkeypatch):
    monkeypatch.setattr(parquet_writer, "_ROW_GROUP_BYTES", 64)
    write(path, numbered(0, 9), numbered(9, 10)[0], {"state": numbered(10, 12).state, "n": [10, 11]}, [])
    store = ParquetStorage(path)
    assert pq.ParquetFile(path).num_row_groups == 3 and store.count_rows() == 12
    assert [len(batch) for batch in store.scan(5)] == [5, 5, 2] and same(stored(path), numbered(0, 12))
    assert numbers([store.read(7)]) == list(range(7)) and store.tell() == 7
    assert numbers(drain(store, 2)) == list(range(7, 12)) and store.read(1).fields == ("n", "state")
    write(path, numbered(12, 13))
    assert numbers(drain(store)) == [12] and numbers(drain(pickle.loads(pickle.dumps(store)))) == list(range(13))


def test_the_file_appears_at_close_or_not_at_all(path):
    with pytest.raises(KeyError), ParquetStorage(path) as store:
        store.write(numbered(0, 3))
        raise KeyError
    assert not os.listdir(path.parent)
    store = ParquetStorage(path)
    store.write(numbered(0, 3))
    assert not path.exists()
    store.close()
    store.close()
    assert os.listdir(path.parent) == [path.name] and same(stored(path), numbered(0, 3))
    with pytest.raises(StoreClosed):
        store.write(numbered(3, 4))


def test_a_killed_writer_or_a_full_disk_leaves_the_file_as_it_was(path):
    def out_of_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        store = ParquetStorage(path)
        with pytest.raises(StorageError, match="too large"):
            store.write(rows)
        with pytest.raises(StorageError, match="an earlier write"):
            store.close()

    write(path, numbered(0, 3))
    before = path.read_bytes()
    rows = {"n": np.arange(2_000_000), "state": np.zeros((2_000_000, 2), np.float32)}
    join(forked(out_of_room))
    assert os.listdir(path.parent) == [path.name]
    child = forked(lambda: ((store := ParquetStorage(path)).write(rows), store, os.kill(os.getpid(), signal.SIGKILL)))
    child.join()
    assert child.exitcode == -signal.SIGKILL and path.read_bytes() == before


def test_writers_continue_a_file_and_lose_none_of_each_others_rows(path):
    write(path)
    assert not list(ParquetStorage(path, read_only=True).scan(5))
    first, second = ParquetStorage(path), ParquetStorage(path)
    first.write(numbered(2, 4))
    second.write(numbered(0, 2))
    second.close()
    first.close()
    join(*(forked(write, path, {"n": [n], "state": np.zeros((1, 2), np.float32)}) for n in range(4, 8)))
    found = numbers([stored(path)])
    assert found[:4] == [0, 1, 2, 3] and sorted(found) == list(range(8))


def test_rows_with_other_fields_are_refused_and_the_rest_kept(path):
    for start in (0, 2):
        with ParquetStorage(path) as store:
            if not start:
                store.write(numbered(0, 1))
            with pytest.raises(ValueError, match="'extra' is not in the other rows"):
                store.write(numbered(0, 1, extra=1))
            store.write(numbered(max(1, start), start + 2))
    assert same(stored(path), numbered(0, 4))


def test_a_forked_child_cannot_spoil_the_draft(path):
    def child():
        gc.collect()
        with pytest.raises(StorageError, match="only in the process"):
            store.write({"n": [9]})
        store.close()

    with ParquetStorage(path) as store:
        store.write(numbered(0, 3))
        join(forked(child))
        store.write(numbered(3, 5))
    assert same(stored(path), numbered(0, 5))


def test_workers_read_it_and_resume_but_may_not_write(path):
    write(path, numbered(0, 20))
    loader, resumed = (data_loader(StoreReader(ParquetStorage(path), 4), 2) for _ in range(2))
    first = next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(numbers([first, *resumed])) == list(range(20))
    with pytest.raises(ValueError, match="ParquetStorage lives in one process"):
        list(data_loader(VectorStepper("CartPole-v1", num_envs=2, n=4).sink(ParquetStorage(path)), 2))
    loader.close()
    resumed.close()


def test_a_file_that_another_program_wrote_or_edited_is_read_and_never_written(path):
    write(path, numbered(0, 3))
    pq.write_table(pq.read_table(path).drop_columns("n").append_column("m", pa.array([0.5, 1, 2])), path)
    before = path.read_bytes()
    assert stored(path).fields == ("state", "m") and stored(path).m.tolist() == [0.5, 1, 2]
    with pytest.raises(StorageError, match="another program"):
        write(path, stored(path))
    assert path.read_bytes() == before
    pq.write_table(pa.table({"n": [1, None]}), path)
    with pytest.raises(StorageError, match="row 1: column 'n' has no value"):
        stored(path)


def test_a_foreign_column_is_ragged_even_if_only_its_last_rows_are_empty(path):
    pq.write_table(pa.table({"points": [[[1.0, 2.0]], [[3.0, 4.0]], [], []]}), path, row_group_size=2)
    assert stored(path).points.lengths.tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("column", [["a", "b", None], [[1], [1, 2], None], [[1], [2], None]])
def test_a_missing_text_or_list_in_a_foreign_file_is_named_by_its_row(path, column):
    pq.write_table(pa.table({"x": column}), path)
    with pytest.raises(StorageError, match="row 2: column 'x' has no value"):
        stored(path)


def test_a_newer_or_damaged_file_is_an_error_that_names_it(path):
    with pytest.raises(StorageError, match=r"rows\.parquet is missing"):
        stored(path)
    pq.write_table(pa.table({"n": [1]}).replace_schema_metadata({"fastrl_lite": '{"version": 4}'}), path)
    with pytest.raises(StorageError, match="upgrade"):
        stored(path)
    path.unlink()
    write(path, numbered(0, 500))
    refused = 0
    for data in mutations(path.read_bytes(), 200, seed=0):
        path.write_bytes(data)
        try:
            assert torch.equal(stored(path).n, torch.arange(500))
        except StorageError as error:
            assert "rows.parquet" in str(error)
            refused += 1
    assert refused > 150
