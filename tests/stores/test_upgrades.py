"""What the released commits stored opens whole, and is upgraded once. `make_fixtures` says what the fixtures hold."""

import contextlib
import itertools
import json
import os
import pickle
import shutil
import signal
import sqlite3

import pytest
import redis
import sqlalchemy
from make_fixtures import steps
from servers import RedisServer
from store_samples import FIXTURES, drain, forked, join, numbers, query, same

from fastrl_lite import ReplayBuffer, SQLExperienceStorage, StepBatch, StorageError, VectorStepper, open_store
from fastrl_lite.migrations import redis as redis_migration
from fastrl_lite.migrations import sql as sql_migration

RINGS = [(1, "plain"), (2, "plain"), (2, "text"), (2, "appending"), (2, "appending-text"), (2, "assigning")]


def current_steps(start, stop, text=False):
    rows = steps(start, stop, text)
    return rows.replace(next_step_n=rows.step_n + 1)


def merged(gamma):
    return StepBatch.cat(VectorStepper("CartPole-v1", seed=0, n=2).nstep(2).firstlast(gamma))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class OldServer:
    def __init__(self, server):
        self.port = server.port
        self.client = redis.Redis("127.0.0.1", server.port)

    def load(self, version, name):
        """Empty the server, put one ring of a fixture on it, and give its URL."""
        self.client.flushall()
        for key, value in json.loads((FIXTURES / f"stores_v{version}" / "redis.json").read_text()).items():
            if key.partition(":")[0] != name:
                continue
            if isinstance(value, dict):
                self.client.hset(key, mapping={field: text.encode("latin-1") for field, text in value.items()})
            elif isinstance(value, list):
                self.client.rpush(key, *(text.encode("latin-1") for text in value))
            else:
                self.client.set(key, value)
        return f"redis://127.0.0.1:{self.port}/0?name={name}"

    def changes(self):
        return self.client.info("persistence")["rdb_changes_since_last_save"]


@pytest.fixture(scope="module")
def old():
    with RedisServer("--hash-max-listpack-entries", "0") as server:
        yield OldServer(server)


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(redis_migration, "BATCH_ROWS", 2)
    monkeypatch.setattr(sql_migration, "_PAGE_ROWS", 3)


def check_upgraded_ring(old, url, name):
    """It takes new rows at once, and each of its older rows has a checksum."""
    with ReplayBuffer.open(url, read_only=False) as buffer:
        assert same(buffer[:], steps(2, 8, "text" in name))
        buffer.extend(current_steps(8, 9, "text" in name))
        assert same(buffer[:], steps(3, 9, "text" in name)) and buffer.total_added == 9
    assert {key.decode().partition(":")[2] for key in old.client.scan_iter()} <= {"meta", "rows", "sampler"}
    assert old.client.hget(f"{name}:meta", "version") == b"3"
    changes = old.changes()
    buffer = ReplayBuffer.open(url, read_only=False)
    assert old.changes() == changes
    for key in range(3, 9):
        row = old.client.hget(*(slot := (f"{name}:rows", str(key % 6))))
        old.client.hset(*slot, row[:17] + bytes([row[17] ^ 1]) + row[18:])
        with pytest.raises(StorageError, match=f"row {key} "):
            buffer[key - 3]
        old.client.hset(*slot, row)


@pytest.mark.parametrize(("version", "name"), RINGS)
def test_a_ring_is_read_unchanged_and_then_upgraded_under_its_reader(old, version, name):
    url, changes = old.load(version, name), old.changes()
    reader = ReplayBuffer.open(url)
    for handle in (reader, pickle.loads(pickle.dumps(reader))):
        assert same(handle[:], steps(2, 8, "text" in name)) and handle.total_added == 8
    with pytest.raises(ValueError, match="capacity"):
        ReplayBuffer(7, url)
    assert old.changes() == changes
    ReplayBuffer(6, url).close()
    assert same(reader[:], steps(2, 8, "text" in name))
    check_upgraded_ring(old, url, name)
    assert reader.total_added == 9 and reader[-1].n == 8


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("read_only", [True, False])
def test_priorities_wide_arrays_and_a_ring_with_no_rows(old, version, read_only):
    assert set(ReplayBuffer.open(old.load(version, "plain"), read_only=read_only).sample(30).n.tolist()) == {7}
    assert same(ReplayBuffer.open(old.load(version, "wide"), read_only=read_only)[:], steps(101, 103))
    buffer = ReplayBuffer.open(url := old.load(version, "unwritten"), read_only=read_only)
    assert not len(buffer)
    ReplayBuffer(6, url).extend(current_steps(0, 2))
    assert same(buffer[:], current_steps(0, 2))


@pytest.mark.parametrize(("version", "name"), [(1, "collected"), (2, "collected"), (2, "merged")])
def test_a_rings_gamma_comes_from_its_notes(old, version, name):
    url = old.load(version, name)
    for read_only in (True, False):
        rows = ReplayBuffer.open(url, read_only=read_only)[:]
        assert rows.merged_gamma == 0.5 and rows.reward[0] == 1.75 and "next_step_n" not in rows.fields
    buffer = ReplayBuffer.open(url, read_only=False)
    with pytest.raises(ValueError, match=r"gamma 0\.5.*gamma 0\.9"):
        buffer.extend(merged(0.9))
    assert same(buffer[:], rows) and buffer.gamma == 0.5


def test_a_ring_that_was_cleared_has_no_gamma(old):
    buffer = ReplayBuffer(8, old.load(2, "cleared"))
    assert buffer.gamma is None
    buffer.extend(merged(0.9))
    assert buffer[:].merged_gamma == 0.9


@pytest.mark.parametrize(("version", "name"), [(1, "plain"), (2, "appending-text"), (2, "assigning")])
def test_a_rings_upgrade_killed_before_each_script(old, small_batches, version, name):
    def upgrade(scripts):
        evaluate, sent = redis.Redis.eval, itertools.count()
        redis.Redis.eval = lambda *arguments: evaluate(*arguments) if next(sent) < scripts else die()
        ReplayBuffer.open(url, read_only=False)

    for scripts in itertools.count():
        url = old.load(version, name)
        (process := forked(upgrade, scripts)).join()
        changes = old.changes()
        assert same(ReplayBuffer.open(url)[:], steps(2, 8, "text" in name)) and old.changes() == changes
        check_upgraded_ring(old, url, name)
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
    assert scripts >= 4


def test_an_upgrade_that_is_overtaken_undoes_no_write(old, small_batches, monkeypatch):
    evaluate = redis.Redis.eval
    for overtaken in range(4):
        url, sent = old.load(2, "plain"), itertools.count()

        def send(*arguments, overtaken=overtaken, url=url, sent=sent):
            if next(sent) == overtaken:
                ReplayBuffer(6, url).extend(steps(8, 14))
            return evaluate(*arguments)

        monkeypatch.setattr(redis.Redis, "eval", send)
        assert same(ReplayBuffer(6, url)[:], steps(8, 14))


def test_processes_that_open_an_older_ring_at_once(old, small_batches):
    url = old.load(2, "appending")
    join(*[forked(lambda n: ReplayBuffer(6, url).extend(steps(n, n + 1)), n) for n in (8, 9, 10)])
    assert sorted(ReplayBuffer.open(url)["n"].tolist()) == list(range(5, 11))


def test_an_upgrade_shuts_out_older_handles_and_hides_no_damage(old):
    url = old.load(2, "plain")
    old_id = old.client.hget("plain:meta", "id")  # which each of their reads and scripts compares
    old.client.hdel("plain:rows", "2")
    old.client.hset("plain:rows", "3", old.client.hget("plain:rows", "3")[:-1])
    buffer = ReplayBuffer(6, url)
    assert old.client.hget("plain:meta", "id") != old_id and same(buffer[2:], steps(4, 8))
    for position, cause in enumerate(["missing", "row 3 "]):
        with pytest.raises(StorageError, match=cause):
            buffer[position]


@pytest.mark.parametrize(
    "name", ["1/plain.jsonl", "2/plain.jsonl", "2/text.jsonl", "2/plain.parquet", "2/text.parquet"]
)
def test_a_file_is_read_as_it_is_and_continued_without_next_step_n(name, tmp_path):
    path, text = tmp_path / name[2:], "text" in name
    path.write_bytes(before := (FIXTURES / f"stores_v{name}").read_bytes())
    for read_only in (True, False):
        with open_store(path, read_only=read_only) as store:
            assert same(store.read(99), steps(0, 8, text))
    assert path.read_bytes() == before
    with open_store(path) as store:
        store.write(current_steps(8, 10, text))
    assert same(open_store(path).read(99), steps(0, 10, text))


@pytest.fixture(params=["sqlite", "postgres"])
def old_table(request, tmp_path):
    """Gives the URL of a new copy of a fixture. For PostgreSQL, its rows go into tables of the same columns."""
    copies = itertools.count()

    def load(name):
        path = shutil.copy(FIXTURES / f"stores_v{name}.db", tmp_path / f"{next(copies)}.db")
        if request.param == "sqlite":
            return f"sqlite:///{path}"
        SQLExperienceStorage(url := request.getfixturevalue("postgres_server").url()).close()
        query(url, "DROP TABLE fastrl_lite_gammas; UPDATE fastrl_lite_tables SET version = 1")
        with contextlib.closing(sqlite3.connect(path)) as source:
            for layout in source.execute("SELECT id, header FROM fastrl_lite_layouts"):
                query(url, "INSERT INTO fastrl_lite_layouts VALUES (%s, %s)", *layout)
            for row in source.execute("SELECT consumed, layout, data FROM experience"):
                query(url, "INSERT INTO experience (consumed, layout, data) VALUES (%s = 1, %s, %s)", *row)
        return url

    return load


def contents(url):
    return query(url, "SELECT * FROM fastrl_lite_tables"), query(url, "SELECT * FROM experience ORDER BY id")


def check_upgraded_table(url, text):
    with SQLExperienceStorage(url) as store:
        store.write(current_steps(8, 10, text))
        assert same(store.read(99), steps(2, 10, text)) and same(next(store.scan(99)), steps(0, 10, text))
    assert query(url, "SELECT version FROM fastrl_lite_tables") == [(3,)]
    headers = query(url, "SELECT header FROM fastrl_lite_layouts WHERE id IN (SELECT layout FROM experience)")
    assert {json.loads(header)["version"] for (header,) in headers} == {3}  # so each row was read with its checksum


@pytest.mark.parametrize("name", ["1/plain", "2/plain", "2/text"])
def test_a_table_is_read_unchanged_and_then_upgraded_under_its_reader(old_table, name):
    before = contents(url := old_table(name))
    with SQLExperienceStorage(url, read_only=True) as reader:
        assert same(next(reader.scan(99)), steps(0, 8, "text" in name)) and contents(url) == before
        check_upgraded_table(url, "text" in name)
        assert numbers(reader.scan(4)) == list(range(10))


def test_a_tables_upgrade_killed_before_each_commit(old_table, small_batches):
    def upgrade(commits):
        made = itertools.count()
        sqlalchemy.event.listen(sqlalchemy.Engine, "commit", lambda _: next(made) < commits or die())
        SQLExperienceStorage(url)

    for commits in itertools.count(2):  # the first two only read
        url = old_table("2/text")
        (process := forked(upgrade, commits)).join()
        with SQLExperienceStorage(url, read_only=True) as reader:
            assert same(next(reader.scan(99)), steps(0, 8, text=True))
        check_upgraded_table(url, text=True)
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
    assert commits >= 6


def test_processes_that_open_an_older_table_at_once(old_table, small_batches):
    url = old_table("1/plain")
    join(*[forked(SQLExperienceStorage, url) for _ in range(3)])
    check_upgraded_table(url, text=False)


def test_a_row_from_an_older_handle_after_the_upgrade_is_read(tmp_path):
    path = shutil.copy(FIXTURES / "stores_v2" / "plain.db", tmp_path)
    (row,) = query(url := f"sqlite:///{path}", "SELECT layout, data FROM experience WHERE id = 1")
    store = SQLExperienceStorage(url)
    query(url, "INSERT INTO experience (layout, data) VALUES (%s, %s)", *row)
    assert numbers(drain(store)) == [2, 3, 4, 5, 6, 7, 0]
