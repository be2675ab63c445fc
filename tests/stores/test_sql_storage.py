import contextlib
import multiprocessing
import shutil
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import psycopg
import pytest
import sqlalchemy
import torch
from postgres_server import PostgresServer
from servers import wait_until
from store_samples import FIXTURES, awkward, drain, forked, join, numbered, numbers, query, same

from fastrl_lite import StepBatch, StorageError, open_store
from fastrl_lite.locations import parse_location
from fastrl_lite.stores import SQLExperienceStorage, SQLStorage, SQLTaskStorage

TASKS = [{"id": "CartPole-v1"}, {"id": "Pendulum-v1", "kwargs": {"g": 9.5}}]


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/rows.db"
    return request.getfixturevalue("postgres_server").url()


def before_commit(store, action):
    sqlalchemy.event.listen(store._database.engine, "commit", lambda connection: action(), once=True)


def test_version_1_opens(tmp_path):
    path = shutil.copy(FIXTURES / "stores-v1.db", tmp_path)
    assert same(SQLExperienceStorage(path).read(9), awkward()[1:])
    assert SQLTaskStorage(path).read(9) == TASKS


@pytest.mark.parametrize("made_by", ["version 1", "this code"])
def test_a_read_finds_unread_rows_by_their_index(made_by, tmp_path):
    def explain(connection, cursor, statement, parameters, context, is_many):
        if "LIMIT" in statement and "consumed" in statement:
            plans.extend(cursor.execute(f"EXPLAIN QUERY PLAN {statement}", parameters))

    path = shutil.copy(FIXTURES / "stores-v1.db", tmp_path) if made_by == "version 1" else tmp_path / "new.db"
    store, plans = SQLExperienceStorage(path), []
    sqlalchemy.event.listen(store._database.engine, "before_cursor_execute", explain)
    store.read(1)
    assert "fastrl_lite_unread_" in str(plans)


def test_a_read_of_more_rows_than_a_statement_has_parameters(url):
    store = SQLExperienceStorage(url)
    store.write(numbered(0, 70_000))
    assert numbers([store.read(2**70)]) == list(range(70_000)) and len(store.read(1)) == 0


def test_people_can_query_copies_and_reading_only_marks(url):
    store = SQLExperienceStorage(url)
    store.write(awkward())
    store.write({"reward": [1.5], "model_version": [7]})
    assert isinstance(store, SQLStorage) and len(store.read(2)) == 2
    assert query(url, "SELECT consumed, reward, episode_id, env_id, model_version FROM experience ORDER BY id") == [
        (True, None, 2**53 + 1, None, None),
        (True, float("inf"), -(2**63), 0, None),
        (False, -float("inf"), 2**63 - 1, None, None),
        (False, 1.5, None, None, 7),
    ]
    assert [len(batch) for batch in store.scan(9)] == [3, 1]
    assert same(SQLExperienceStorage(url).read(9), awkward()[2:])


def test_older_versions_are_left_unread(url):
    store = SQLExperienceStorage(url)
    for batch in (numbered(0, 1), numbered(1, 2, model_version=1), numbered(2, 3, model_version=2)):
        store.write(batch)
    assert numbers(drain(store, min_model_version=2)) == [2]
    assert numbers(drain(store)) == [0, 1]


def test_names_are_text(url):
    names = ['x"; DROP TABLE experience; --', "a b.é", "%s %(x)s ? :y {table}", "Select"]
    for number, name in enumerate(["experience", *names]):
        SQLExperienceStorage(url, name).write(numbered(number, number + 1))
    assert [numbers(drain(SQLExperienceStorage(url, name))) for name in ["experience", *names]] == [
        [n] for n in range(5)
    ]
    for name in ("", "x" * 64, "a\0", "fastrl_lite_tables", "__[POSTCOMPILE_ids]"):
        with pytest.raises(ValueError, match="name"):
            SQLExperienceStorage(url, name)


def test_foreign_newer_and_damaged_tables(url):
    query(url, "CREATE TABLE mine (id INTEGER)")
    with pytest.raises(StorageError, match=r"'mine'.*not made by"):
        SQLExperienceStorage(url, "mine")
    with pytest.raises(StorageError, match="does not exist"):
        SQLExperienceStorage(url, read_only=True)
    store = SQLExperienceStorage(url)
    with pytest.raises(StorageError, match="holds experience"):
        SQLTaskStorage(url, "experience")
    store.write(numbered(0, 3))
    query(url, "UPDATE experience SET data = 'short' WHERE id = 2")
    with pytest.raises(StorageError, match="row 2"):
        store.read(3)
    assert numbers([store.read(1)]) == [0]
    query(url, "UPDATE fastrl_lite_tables SET version = 4")
    with pytest.raises(StorageError, match="newer"):
        SQLExperienceStorage(url)


def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    (path := tmp_path / "notes.db").write_text("notes " * 100)
    with pytest.raises(StorageError, match=r"notes\.db.*not a database"):
        SQLExperienceStorage(path)
    assert path.read_text() == "notes " * 100


def test_processes_that_open_a_new_table_together_get_each_row_once(url):
    def work(start):
        store, got = SQLExperienceStorage(url), []
        for at in range(start, start + 40, 4):
            store.write(numbered(at, at + 4))
            got += numbers([store.read(3)])
        results.put(got)

    results = multiprocessing.get_context("fork").SimpleQueue()
    join(*[forked(work, start) for start in (0, 40, 80)])
    got = [n for _ in range(3) for n in results.get()]
    assert sorted(got + numbers(drain(SQLExperienceStorage(url)))) == list(range(120))


def test_writers_that_commit_out_of_order(postgres_server):
    url, got = postgres_server.url(), []
    slow, quick = SQLExperienceStorage(url), SQLExperienceStorage(url)
    before_commit(slow, lambda: (quick.write(numbered(2, 4)), got.extend(drain(quick))))
    slow.write(numbered(0, 2))
    assert numbers(got + drain(quick)) == [2, 3, 0, 1]


def test_a_writer_killed_in_mid_transaction_leaves_nothing(url, tmp_path):
    def work():
        before_commit(store, lambda: ((tmp_path / "inside").touch(), time.sleep(60)))
        store.write({"n": np.arange(40), "large": np.ones((40, 100_000), np.uint8)})  # more than SQLite's cache

    store = SQLExperienceStorage(url)
    store.write(numbered(0, 1))
    writer = forked(work)
    wait_until((tmp_path / "inside").exists, "the transaction")
    writer.kill()
    writer.join()
    assert numbers(SQLExperienceStorage(url, read_only=True).scan(9)) == [0]
    store.write(numbered(1, 2))
    assert numbers(drain(store)) == [0, 1]


def test_a_write_retried_after_an_unanswered_commit_is_stored_once(url, monkeypatch):
    def commit_and_break(connection):
        connection.commit()
        raise dialect.loaded_dbapi.OperationalError("the connection broke")

    store = SQLExperienceStorage(url)
    dialect = store._database.engine.dialect
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="broke"):
        patch.setattr(dialect, "do_commit", commit_and_break)
        store.write(numbered(0, 2))
    store.write(numbered(0, 2))
    assert numbers(drain(store)) == [0, 1]
    store.write(numbered(0, 2))
    assert numbers(drain(store)) == [0, 1]


def test_a_server_killed_in_mid_write():
    with PostgresServer() as server, ThreadPoolExecutor() as pool:
        store = SQLExperienceStorage(url := server.url())
        store.write(numbered(0, 2))
        with contextlib.closing(psycopg.connect(url)) as blocker:
            query(url, "CREATE UNIQUE INDEX ON experience (step_n)")
            blocker.execute("INSERT INTO experience (step_n, data) VALUES (50, '')")  # holds the write up halfway
            writing = pool.submit(store.write, rows := numbered(2, 100).replace(step_n=range(2, 100)))
            wait_until(lambda: query(url, "SELECT 1 FROM pg_locks WHERE NOT granted"), "the write")
            server.kill()
        assert isinstance(writing.exception(30), StorageError)
        for call in (lambda: store.read(1), lambda: SQLExperienceStorage(url)):
            with pytest.raises(StorageError, match=str(server.port)):
                call()
        server.start()
        store.write(rows)
        assert numbers(drain(store)) == list(range(100))


def test_no_password_is_shown(postgres_server):
    url, password = postgres_server.url(), postgres_server.password
    in_query = url.replace(f":{password}", "") + f"&password={password}"
    for store in (SQLExperienceStorage(url), SQLTaskStorage(in_query)):
        assert password not in f"{store!r} {store.location}" and "127.0.0.1" in store.location
    wrong = [(url.replace(password, password + end), error) for end, error in (("x", StorageError), ("@x", ValueError))]
    for bad, error in [*wrong, (url.replace("postgresql", "mysql"), ValueError), (url.replace("//", "/"), ValueError)]:
        with pytest.raises(error) as caught:
            SQLExperienceStorage(bad)
        assert password not in "".join(traceback.format_exception(caught.value))


def test_tasks(url):
    store, odd = SQLTaskStorage(url), {"big": 2**70, "text": "é\0'", "none": None, "model_version": 3}
    store.write(TASKS)
    store.write(odd | {"array": np.arange(2)})
    for bad in ({"id": object()}, {"kwargs": {1: 2}}, "CartPole-v1"):
        with pytest.raises(TypeError, match="task"):
            store.write([TASKS[0], bad])
    assert [len(tasks) for tasks in store.scan(2)] == [2, 1]
    assert store.read(9, min_model_version=1) == [odd | {"array": [0, 1]}]
    assert [store.read(1), store.read(9), store.read(9)] == [TASKS[:1], TASKS[1:], []]


@pytest.fixture(params=["generator", "DataFrame", "Hugging Face"])
def dataset(request):
    if request.param == "Hugging Face":
        datasets = pytest.importorskip("datasets.arrow_dataset")  # `datasets` alone could be our folder of tests
        return lambda rows: datasets.Dataset.from_dict({key: [row.get(key) for row in rows] for key in rows[-1]})
    return iter if request.param == "generator" else pd.DataFrame


def test_datasets_load(dataset, tmp_path):
    rows = [{"n": 2**53 + n, "state": [0.5] * (2 + n // 290), "reward": 1 if n < 299 else 0.5} for n in range(300)]
    short, long = drain(SQLExperienceStorage.load_from_dataset(dataset(rows), tmp_path / "rows.db"))
    assert numbers([short, long]) == [row["n"] for row in rows] and long.state.shape == (10, 3)
    assert torch.cat([short.reward, long.reward]).tolist() == [row["reward"] for row in rows]
    assert SQLTaskStorage.load_from_dataset(dataset(TASKS), tmp_path / "rows.db", name="todo").read(9) == TASKS


@pytest.mark.parametrize("gap", [1, 600])
def test_a_datasets_dtypes_do_not_depend_on_how_far_apart_its_values_are(gap, tmp_path):
    rows = [{"price": 2**24 + 1, "reward": 1}] * gap + [{"price": 0.5, "reward": 0.5}]
    loaded = SQLExperienceStorage.load_from_dataset(rows, tmp_path / "rows.db").read(999)
    assert loaded.price.tolist() == [row["price"] for row in rows] and loaded.reward.dtype == torch.float32


def test_a_dataset_loads_whole_or_not_at_all(url):
    store = SQLExperienceStorage.load_from_dataset(awkward(), url)
    with pytest.raises(TypeError, match=r"row 600.*'n'"):
        SQLExperienceStorage.load_from_dataset([{"n": 1}] * 600 + [{"n": "text"}], url)
    with pytest.raises(ValueError, match="'n'"):
        SQLExperienceStorage.load_from_dataset([{"n": 0.5}] * 600 + [{"n": 2**53 + 1}], url)
    assert same(StepBatch.cat(drain(store)), awkward())


def test_a_database_with_no_encoding(postgres_server):
    with psycopg.connect(url := postgres_server.url(), autocommit=True) as connection:
        connection.execute("CREATE DATABASE plain ENCODING 'SQL_ASCII' TEMPLATE template0")
    url = url.partition("/postgres?")[0] + "/plain"
    SQLExperienceStorage(url, "é").write(awkward())
    SQLTaskStorage(url).write(TASKS)
    assert same(SQLExperienceStorage(url, "é").read(9), awkward()) and SQLTaskStorage(url).read(9) == TASKS


@pytest.mark.parametrize("name", ["my run.db", "my%20run.db", "a?b#c.db", "é+:@.db"])
def test_a_path_is_that_file_and_its_location_opens_it_again(name, tmp_path):
    with open_store(tmp_path / name) as store:
        store.write(numbered(0, 2))
    with open_store(store.location) as again:
        assert numbers(again.scan(9)) == [0, 1]
    assert list(tmp_path.iterdir()) == [tmp_path / name] == [parse_location(store.location).path]


def test_a_url_finds_a_file_that_was_named_without_decoding(tmp_path):
    SQLExperienceStorage(tmp_path / "my%20run.db").write(numbered(0, 2))
    assert numbers(open_store(f"sqlite:///{tmp_path}/my%20run.db").scan(9)) == [0, 1]


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_ctrl_c_that_breaks_sqlalchemys_tidying_up_stays_a_ctrl_c(tmp_path, monkeypatch, in_memory):
    def interrupted_commit(transaction):
        try:
            raise KeyboardInterrupt
        finally:
            raise AssertionError

    with SQLExperienceStorage(":memory:" if in_memory else tmp_path / "rows.db") as store:
        store.write({"x": [1]})
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("sqlalchemy.engine.RootTransaction.commit", interrupted_commit)
            store.write({"x": [2]})
        store.write({"x": [3]})
        assert store.read(5).x.tolist() == [1, 3]
