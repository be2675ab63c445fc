"""What every place does with a secret, a private file, a large float and a row that it cannot hold."""

import io
import os
import socket
import stat
import traceback
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import sqlalchemy
import torch
from gymnasium import spaces

import fastrl_lite as fl
from fastrl_lite import ReplayBuffer, SimpleStep, StepBatch, open_store
from fastrl_lite.cli import main

PRICE = 20000000.25
MISTYPED = [
    " redis://ann:s3cret@127.0.0.1",
    '"redis://ann:s3cret@127.0.0.1"',
    "'postgresql://ann:s3cret@127.0.0.1/rows.db'",
    "REDIS://ann:s3cret@127.0.0.1",
    "redis//ann:s3cret@127.0.0.1",
    "ann:s3cret@127.0.0.1",
    "//ann:s3cret/x@127.0.0.1/rows.jsonl",
    ":s3cret@127.0.0.1/0",
    "dbname=x password=s3cret",
    "127.0.0.1?password=s3cret",
    Path("redis://ann:s3cret@127.0.0.1"),
    Path("runs") / "redis://ann:s3cret@127.0.0.1",
    b"redis://ann:s3cret@127.0.0.1",
]
OPENERS = [
    lambda at: ReplayBuffer(2, at),
    lambda at: ReplayBuffer(2).save(at),
    lambda at: open_store(at, capacity=2),
    lambda at: fl.QueueStorage(2, at),
    lambda at: fl.PytorchTensorStorage.create(spaces.Discrete(2), capacity=1, cache_path=at),
    ReplayBuffer.open,
    ReplayBuffer.exists,
    fl.FileStorage,
    fl.ParquetStorage,
    fl.SQLExperienceStorage,
    fl.SQLTaskStorage,
    fl.DatasetReader,
]


@pytest.fixture(params=["memory", "directory", "redis", "x.jsonl", "x.parquet", "x.db", "postgres", "queue"])
def place(request, tmp_path):
    """A function that writes a mapping of columns or a list of rows, and one that then gives all rows."""
    kind = request.param
    if kind in ("memory", "queue"):
        handle = ReplayBuffer(9) if kind == "memory" else fl.QueueStorage(9)
    else:
        at = request.getfixturevalue(f"{kind}_server").url() if kind in ("redis", "postgres") else tmp_path / kind
        handle = open_store(at, capacity=9)

    def read():
        if kind == "x.parquet":
            handle.close()
            return open_store(at).read(9)
        return next(handle.scan(9))

    yield (handle.extend if isinstance(handle, ReplayBuffer) else handle.write), read
    handle.close()


@pytest.mark.parametrize("location", MISTYPED, ids=range(len(MISTYPED)))
def test_a_mistyped_url_is_refused_and_never_quoted(location, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it connected"))
    monkeypatch.setattr("psycopg.Connection.connect", lambda *_, **__: pytest.fail("it connected"))
    for use in OPENERS:
        with pytest.raises((ValueError, TypeError)) as caught:
            use(location)
        assert "s3cret" not in "".join(traceback.format_exception(caught.value))
    if isinstance(location, str):
        assert main(["inspect", location]) == main(["collect", "CartPole-v1", "--steps=2", "--out", location]) == 1
        assert "s3cret" not in str(capsys.readouterr())
    assert not os.listdir()


@pytest.mark.parametrize(
    "name", ["runs/12:30:00", "ann@lab/run", "lr=0.1,seed=3", "runs/12:30/ann@lab", "./a:b@c", "./dbname=a/run:1234"]
)
def test_unusual_paths_are_still_paths(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ReplayBuffer(2, name).close()
    assert Path(name, "manifest.json").exists()


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_a_snapshot_keeps_its_mode_also_while_it_is_written(tmp_path, monkeypatch, mode):
    def modes():
        return {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}

    buffer, seen, fsync = ReplayBuffer(4), set(), os.fsync
    buffer.add({"x": 1, "text": "private"})
    buffer.save(tmp_path)
    for path in tmp_path.iterdir():
        path.chmod(mode)
    monkeypatch.setattr(os, "fsync", lambda descriptor: (seen.update(modes()), fsync(descriptor)))
    buffer.save(tmp_path)
    assert modes() == {mode} and seen <= {mode, mode | 0o600}


@pytest.mark.parametrize("first", [[], [{"x": 1}]])
def test_a_parquet_file_and_its_draft_keep_its_mode(tmp_path, first):
    path = tmp_path / "x.parquet"
    with open_store(path) as store:
        store.write(first)
    path.chmod(0o600)
    with open_store(path) as store:
        store.write({"x": 2})
        assert [stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()] == [0o600, 0o600]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("first", "later", "dtype"),
    [(PRICE, 0.1, np.float64), (0.1, PRICE, np.float32), (2.0**40, 0.1, np.float32), (1e40, 0.1, np.float64)],
)
def test_the_first_write_decides_the_type_of_python_floats(place, first, later, dtype):
    write, read = place
    write([{"price": first, "state": {"x": [0.5, first]}}])
    write({"price": [later], "state": {"x": [[0.5, later]]}})
    rows, expected = read(), torch.from_numpy(np.array([first, later], dtype))
    for column in (rows.price, rows.state["x"][:, 1]):
        assert column.dtype == expected.dtype and torch.equal(column, expected)


@pytest.mark.parametrize("name", ["x.jsonl", "x.parquet", "x.db", "queue"])
def test_total_added_counts_the_rows_of_all_handles_read_or_not(tmp_path, name):
    with fl.QueueStorage(9) if name == "queue" else open_store(tmp_path / name) as store:
        for count in (2, 4):
            store.write({"x": [1, 2]})
            store.read(1)
            assert store.total_added == count
    if name != "queue":
        with open_store(tmp_path / name) as other:
            other.write({"x": 3})
        assert open_store(tmp_path / name, read_only=True).total_added == 5


def test_large_numbers_keep_their_digits_in_any_form(tmp_path):
    buffer = ReplayBuffer(2)
    buffer.add({"price": PRICE})
    assert buffer[0].price.item() == SimpleStep(price=PRICE).price.item() == PRICE
    (buffer := ReplayBuffer(2)).extend([{"price": 0.1}, {"price": 2**24 + 1}])
    assert buffer["price"].tolist() == [0.1, 2**24 + 1]
    (tmp_path / "x.csv").write_text(f"state,action,reward,terminated\n0.5,0.25,1,0\n{PRICE},0.5,1,1\n")
    (rows,) = fl.DatasetReader(tmp_path / "x.csv")
    assert rows.state.tolist() == [0.5, PRICE] and rows.action.dtype == torch.float32


@pytest.mark.parametrize("name", ["sample_weight", "sample_mask"])
def test_a_samplers_name_is_left_out_of_a_sample_and_refused_elsewhere(place, name):
    write, read = place
    columns = {"reward": [1.0], name: [3.0]}
    for rows in (columns, StepBatch(columns), list(StepBatch(columns)), [{"reward": 1.0, name: 3.0}]):
        with pytest.raises(ValueError, match=name):
            write(rows)
    write(columns | {"sample_key": [7]})
    assert read().fields == ("reward",)


@pytest.mark.parametrize("key", ["shard-7", 0.5, True, np.int32(7), np.uint64(7)])
def test_a_sample_key_that_no_sampler_made_is_refused(place, key):
    write, _ = place
    columns = {"reward": [1.0], "sample_key": [key]}
    for rows in (columns, StepBatch(columns), list(StepBatch(columns)), [{"reward": 1.0, "sample_key": key}]):
        with pytest.raises(ValueError, match="sample_key"):
            write(rows)


def test_a_value_that_holds_itself_is_refused(place):
    once, twice, tree = [], [], {}
    once.append(once)
    twice += [twice, twice]
    tree.update(dict.fromkeys("abcdefghij", tree))
    for value in (once, twice, tree):
        for use in (place[0], lambda row: place[0]([row]), ReplayBuffer(2).add, SimpleStep):
            with pytest.raises(ValueError, match="'x'"):
                use({"x": value})


@pytest.mark.parametrize(("mebibytes", "dtype"), [(65, np.uint8), (65, np.float64), (33, np.uint8), (13, np.bool_)])
def test_a_row_that_is_too_long_for_json_is_refused_before_it_is_text(tmp_path, mebibytes, dtype):
    store, row = open_store(tmp_path / "x.jsonl"), {"i": 0, "x": np.zeros(mebibytes << 20, np.uint8).view(dtype)}
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="limit"):
            store.write(row)
        assert tracemalloc.get_traced_memory()[1] < 3 * row["x"].nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_reads_by_version_give_what_a_naive_search_does(database, request, tmp_path):
    store = open_store(tmp_path / "x.db" if database == "sqlite" else request.getfixturevalue("postgres_server").url())
    rng = np.random.default_rng(0)
    versions = np.concatenate([np.zeros(600, int), rng.integers(0, 40, 300)])
    store.write({"i": np.arange(900), "model_version": versions})
    unread = list(range(900))
    for least in [*rng.integers(1, 45, 40).tolist(), 0, 1]:
        expected = [i for i in unread if versions[i] >= least][:10]
        assert [int(row.i) for row in store.read(10, min_model_version=least)] == expected
        unread = [i for i in unread if i not in expected]


def test_stale_rows_add_no_work_to_a_read_by_version(tmp_path):
    def count_instructions(stale):
        store, ticks = open_store(tmp_path / f"{stale}.db"), []
        store.write({"model_version": np.repeat([0, 1], [stale, stale])})

        def watch(connection, cursor, *_):
            cursor.connection.set_progress_handler(lambda: ticks.append(0), 100)

        sqlalchemy.event.listen(store._database.engine, "before_cursor_execute", watch)
        assert len(store.read(10, min_model_version=1)) == 10
        return len(ticks)

    assert count_instructions(20_000) < 1.5 * count_instructions(2_000)


@pytest.mark.parametrize("rows", [StepBatch({"x": [1.5]}), SimpleStep(x=1.5)], ids=["batch", "step"])
def test_map_location_is_honoured(rows, monkeypatch):
    def load(saved, map_location):
        return torch.load(io.BytesIO(saved.getvalue()), map_location, weights_only=False).x

    torch.save(rows, on_cpu := io.BytesIO())
    for module in ("columns", "step"):  # so that it is saved as rows on a GPU are
        monkeypatch.setattr(f"fastrl_lite.data.{module}.device_of", lambda tree: "cuda:7")
    torch.save(rows, on_gpu := io.BytesIO())
    for to_cpu in ("cpu", torch.device("cpu"), {"cuda:7": "cpu"}, lambda storage, location: storage):
        assert load(on_gpu, to_cpu).is_cpu and load(on_gpu, to_cpu).item() == 1.5
    assert load(on_cpu, "meta").is_meta and load(on_cpu, None).is_cpu


@pytest.mark.parametrize("make", [StepBatch, SimpleStep])
def test_a_move_to_mps_names_a_float64_field(make):
    with pytest.raises(TypeError, match=r"'state\.x' is torch\.float64"):
        make({"reward": [1.0], "state": {"x": np.zeros(1)}}).to("mps")


def test_a_directorys_new_segments_are_as_private_as_its_rows(tmp_path):
    with ReplayBuffer(4, tmp_path) as buffer:
        buffer.add({"text": "private"})
        for path in tmp_path.iterdir():
            path.chmod(0o600)
        before = set(tmp_path.iterdir())
        for _ in range(8):
            buffer.add({"text": "x" * 2**20})
        assert {stat.S_IMODE(path.stat().st_mode) for path in set(tmp_path.iterdir()) - before} == {0o600}
