"""Stopped readers, full disks, forks, and files that change under an open handle."""

import contextlib
import gc
import itertools
import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import threading
import time
import tracemalloc
import warnings

import numpy as np
import pytest
import sqlalchemy
from processes import FORK, running
from small_disk import on_small_disk
from store_samples import FIXTURES, drain, forked, join, mutations, numbered, numbers

from fastrl_lite import SQLExperienceStorage, StorageError, _interrupts, open_store
from fastrl_lite.interop.sources import scan
from fastrl_lite.stores.sql import sqlite as sqlite_database
from fastrl_lite.stores.sql import table as sql_table
from fastrl_lite.tables.json import entries as json_entries
from fastrl_lite.tables.json import file as json_file


@pytest.fixture(params=["json/rows.jsonl", "rollback/rows.db", "wal/rows.db"])
def path(request, tmp_path):
    (tmp_path / request.param).parent.mkdir()
    return tmp_path / request.param


@pytest.fixture(params=["rollback", "wal"])
def database(request, tmp_path):
    (tmp_path / request.param).mkdir()
    return tmp_path / request.param / "rows.db"


def query(database, statement):
    with contextlib.closing(sqlite3.connect(database)) as connection:
        return connection.execute(statement).fetchall()


def is_wal(path):
    return path.parent.name == "wal"


def opened(path):
    if is_wal(path) and not path.exists():
        query(path, "PRAGMA journal_mode = WAL")
    return open_store(path)


def filled(path, stop, start=0):
    store = opened(path)
    store.write(numbered(start, stop))
    return store


def stored(path):
    with open_store(path, read_only=True) as store:
        return numbers(store.scan(1000))


def stop_after(owner, name):
    """Make this process stop itself as that function returns."""
    function = getattr(owner, name)
    setattr(owner, name, lambda *args: (function(*args), signal.raise_signal(signal.SIGSTOP))[0])


def wait_until_stopped(process):
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])


@pytest.mark.timeout(60)
@pytest.mark.parametrize("path", ["json/rows.jsonl", "wal/rows.db"], indirect=True)
def test_a_stopped_reader_delays_no_writer(path, monkeypatch):
    def read():
        stop_after(json_entries, "_read_lines")
        stop_after(sql_table.StoreTable, "page")
        stored(path)

    monkeypatch.setattr(sqlite_database, "WAIT_SECONDS", 0)
    filled(path, 3).close()
    with running(read) as reader:
        wait_until_stopped(reader)
        filled(path, 5, start=3).close()
        assert stored(path) == list(range(5))
    assert stored(path) == list(range(5))


@pytest.mark.timeout(60)
def test_a_write_that_gives_up_on_a_reader_stores_nothing_and_keeps_no_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite_database, "WAIT_SECONDS", 0)
    store = filled(database := tmp_path / "rows.db", 3)
    with contextlib.closing(sqlite3.connect(database)) as own:
        unfinished = own.execute("SELECT * FROM experience")
        with pytest.raises(StorageError, match="unfinished"):
            store.write(numbered(3, 5))
        assert stored(database) == [0, 1, 2]
        unfinished.close()
    store.write(numbered(3, 5))
    assert stored(database) == list(range(5))


@pytest.mark.timeout(60)
def test_a_write_under_way_is_not_seen_and_delays_no_scan(path):
    def write():
        stop_after(json_file, "_append")
        stop_after(sql_table.StoreTable, "insert")
        store.write(numbered(3, 9))

    store = filled(path, 3)
    with running(write) as writer:
        wait_until_stopped(writer)
        assert stored(path) == numbers(store.scan(9)) == [0, 1, 2]


@pytest.mark.parametrize("has_announcements", [True, False])
def test_readers_see_whole_writes_and_none_that_fail(tmp_path, has_announcements, monkeypatch):
    def write():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        for start in range(5, 150, 5):
            resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 9000, -1))
            with pytest.raises(StorageError):
                store.write(numbered(-900, 0))
            store.write(numbered(start, start + 5))

    def slow_write(descriptor, data, write=os.write):
        time.sleep(0.001)
        return write(descriptor, data[: max(50, len(data) // 9)])

    monkeypatch.setattr(os, "write", slow_write)
    if not has_announcements:
        monkeypatch.setattr(json_file.fcntl, "F_OFD_GETLK", -1, raising=False)
    store, seen = filled(path := tmp_path / "rows.jsonl", 5), []
    with running(write) as writer, warnings.catch_warnings(action="error"):
        while writer.is_alive():
            seen += numbers(drain(store))
            assert len(seen) % 5 == 0
        assert writer.exitcode == 0
    assert seen + numbers(drain(store)) == list(range(150))


def test_the_wait_for_a_consuming_reader_is_bounded_and_ctrl_c_ends_it(database, monkeypatch):
    def consume():
        stop_after(sql_table.StoreTable, "mark_consumed")
        store.read(2)

    store = filled(database, 3)
    with running(consume) as reader:
        wait_until_stopped(reader)
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt) as caught, _interrupts.never_forced():
            store.write(numbered(3, 4))
        assert caught.value.__context__ is None, "the write had given up by itself"
        monkeypatch.setattr(sqlite_database, "WAIT_SECONDS", 0.1)
        with pytest.raises(StorageError, match=r"locked for 0\.1 seconds"):
            store.write(numbered(3, 4))
    store.write(numbered(3, 4))
    assert numbers(drain(store)) == [0, 1, 2, 3]


def test_ctrl_c_in_a_statement_leaves_a_database_in_memory_its_rows():
    def interrupt(*arguments):
        raise KeyboardInterrupt

    store = SQLExperienceStorage(":memory:")
    store.write(numbered(0, 2))
    sqlalchemy.event.listen(store._database.engine, "do_executemany", interrupt)
    with pytest.raises(KeyboardInterrupt):
        store.write(numbered(2, 4))
    assert numbers(drain(store)) == [0, 1]


def test_a_child_writes_after_its_parent_has_closed(database):
    def write():
        store.write(numbered(1, 2))
        turns.wait(), turns.wait()
        for start in range(2, 1002, 100):
            store.write(numbered(start, start + 100))

    store, turns = filled(database, 1), FORK.Barrier(2, timeout=60)
    child = forked(write)
    turns.wait(), store.close(), turns.wait()
    join(child)
    assert stored(database) == list(range(1002))
    assert query(database, "PRAGMA journal_mode") == [("wal" if is_wal(database) else "delete",)]


FATES_OF_A_CONNECTION = [
    "nothing",
    "child collects it",
    "parent closes it",
    "parent closes it and forks again",
    "parent closes the store too",
]


@pytest.mark.parametrize("has_read", [False, True])
@pytest.mark.parametrize(
    ("database", "event"),
    list(itertools.product(["rollback", "wal"], FATES_OF_A_CONNECTION)),
    indirect=["database"],
)
def test_a_child_writes_though_it_inherited_the_users_own_connection(database, has_read, event):
    def write():
        store.write(numbered(1, 2))
        if event == "child collects it":
            own.clear()
            gc.collect()
        turns.wait(), turns.wait()
        store.write(numbered(1000, 1100))

    store, turns = filled(database, 1), FORK.Barrier(2, timeout=60)
    own = [sqlite3.connect(database)]
    if has_read:
        assert own[0].execute("SELECT COUNT(*) FROM experience").fetchall() == [(1,)]
    child = forked(write)
    turns.wait()
    if event.startswith("parent closes"):
        own[0].close()
    if event == "parent closes it and forks again":
        join(forked(lambda: None))
    if event == "parent closes the store too":
        store.close()
    filled(database, 1000, start=2).close()
    turns.wait()
    join(child)
    own[0].close(), store.close()
    assert stored(database) == list(range(1100))
    assert query(database, "PRAGMA integrity_check") == [("ok",)]


def test_a_copy_of_an_open_file_has_every_row_and_its_writers_go_on(path):
    def visit():
        turns.wait()
        stored(path)

    turns = FORK.Barrier(2, timeout=60)
    visitor = forked(visit)
    first, second = filled(path, 2), filled(path, 4, start=2)
    copy = shutil.copy(path, path.with_stem("copy"))  # which drops this process's SQLite locks
    turns.wait()
    join(visitor)  # so that it took itself for the last user, and removed the log
    first.write(numbered(4, 5)), second.write(numbered(5, 6))
    assert stored(copy) == list(range(4)) and stored(path) == list(range(6))


def test_a_write_to_a_removed_file_is_an_error(path):
    store = filled(path, 2)
    path.unlink()
    with pytest.raises(StorageError, match=r"rows\."):
        store.write(numbered(2, 3))
    assert not path.exists()
    filled(path, 9, start=7).close()
    assert stored(path) == [7, 8]


@pytest.mark.parametrize("swap", [os.replace, shutil.copy])
@pytest.mark.parametrize("count", [3, 3000])
def test_a_write_to_a_swapped_file_is_there_or_is_an_error(path, swap, count):
    filled(other := path.with_stem("other"), 1000 + count, start=1000).close()
    store, expected = filled(path, 500), list(range(1000, 1000 + count))
    swap(other, path)
    with contextlib.suppress(StorageError):
        store.write(numbered(0, 1))
        expected.append(0)
    store.close()
    assert stored(path) == expected


def test_a_file_that_is_swapped_in_mid_write_fails_the_write(path, monkeypatch):
    def swapping(function):
        return lambda *args: (function(*args), other.exists() and other.replace(path))

    filled(other := path.with_stem("other"), 9, start=7).close()
    store = filled(path, 2)
    monkeypatch.setattr(json_file, "_append", swapping(json_file._append))
    monkeypatch.setattr(sql_table.StoreTable, "insert", swapping(sql_table.StoreTable.insert))
    with pytest.raises(StorageError, match="replaced"):
        store.write(numbered(2, 3))
    assert stored(path) == [7, 8]


def test_a_json_reader_notices_another_file_and_a_writer_a_foreign_one(tmp_path):
    store = filled(path := tmp_path / "rows.jsonl", 12, start=10)
    drain(store)
    filled(other := path.with_stem("other"), 29, start=20)
    other.replace(path)
    with pytest.raises(StorageError, match="replaced"):
        store.read(9)
    store.rewind()
    assert numbers(drain(store)) == list(range(20, 29))
    path.write_text("a,b\n")
    with pytest.raises(StorageError, match="not JSON"):
        store.write(numbered(0, 1))


def test_zeros_that_a_power_cut_left_are_a_cut_line(tmp_path):
    filled(path := tmp_path / "rows.jsonl", 2)
    os.truncate(path, path.stat().st_size + 5000)
    with pytest.warns(UserWarning, match="line 4: it was cut short"):
        assert stored(path) == [0, 1]
        filled(path, 3, start=2)
        assert stored(path) == [0, 1, 2]


def test_a_failed_write_leaves_every_byte(path):
    def work():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        with open_store(path) as store, pytest.raises(StorageError):
            store.write(numbered(3, 20_000))

    filled(path, 3).close()
    if path.suffix == ".jsonl":
        os.truncate(path, path.stat().st_size - 5)
    before = path.read_bytes()
    join(forked(work))
    assert path.read_bytes() == before


def test_a_full_disk_keeps_exactly_the_writes_that_returned(path):
    def work():
        (spare := path.with_name("spare")).write_bytes(bytes(300_000))
        store, count = opened(path), 0
        with pytest.raises(StorageError, match=r"full|space"):
            while True:
                store.write(numbered(count, count + 700))
                count += 700
        assert count and numbers(store.scan(1000)) == list(range(count))
        store.close()
        assert stored(path) == list(range(count))
        spare.unlink()
        filled(path, count + 700, start=count).close()
        assert stored(path) == list(range(count + 700))

    on_small_disk(path.parent, work)


@pytest.mark.parametrize("state", ["full", "read-only"])
def test_a_disk_that_takes_no_writes_can_be_scanned(path, state):
    def work():
        filled(path, 3).close()
        if state == "full":
            with pytest.raises(OSError, match="space"):
                path.with_name("rest").write_bytes(bytes(2 << 20))
        else:
            subprocess.run(["mount", "-o", "remount,ro", path.parent], check=True)
        with open_store(path) as store:
            assert stored(path) == numbers(store.scan(9)) == [0, 1, 2]
            with pytest.raises(StorageError):
                store.write(numbered(3, 900))
            if state == "full":
                path.with_name("rest").unlink()
                store.write(numbered(3, 4))
                assert stored(path) == [0, 1, 2, 3]

    on_small_disk(path.parent, work)


@pytest.mark.parametrize("kept", [0, 50, 0.5, -3])
def test_a_cut_database_is_an_error(database, kept):
    store, size = filled(database, 2000), database.stat().st_size
    os.truncate(database, int(size * kept) if isinstance(kept, float) else kept % size)
    for call in (lambda: store.write(numbered(0, 1)), lambda: store.read(9000), lambda: stored(database)):
        with pytest.raises(StorageError, match=r"rows\.db"):
            call()


def test_any_bytes_of_a_database_give_rows_or_a_storage_error(tmp_path):
    database = tmp_path / "rows.db"
    whole, outcomes = (FIXTURES / "stores-v1.db").read_bytes(), set()
    in_use = np.flatnonzero(np.frombuffer(whole, np.uint8))
    rng = np.random.default_rng(0)
    flipped = [whole[:at] + rng.bytes(1) + whole[at + 1 :] for at in rng.choice(in_use, 150)]
    for data in [*flipped, *mutations(whole, 20, seed=3)]:
        database.write_bytes(data)
        try:
            with SQLExperienceStorage(database, read_only=True) as store:
                list(scan(store))
            outcomes.add("rows")
        except StorageError:
            outcomes.add("error")
    assert outcomes == {"rows", "error"}


@pytest.mark.parametrize("place", ["rows.jsonl", "rows.db", "postgres"])
def test_a_scan_is_bounded_in_bytes(place, tmp_path, request):
    store = open_store(request.getfixturevalue("postgres_server").url() if place == "postgres" else tmp_path / place)
    store.write(numbered(0, 3))
    store.write({"n": np.arange(3, 10), "wide": np.ones((7, 1000), np.uint8)})
    for max_bytes, largest in ((1, 1), (2500, 2)):
        batches = list(store.scan(9, max_bytes=max_bytes))
        assert numbers(batches) == list(range(10))
        assert max(len(batch) for batch in batches if "wide" in batch.fields) == largest


def test_commands_hold_few_wide_rows_at_a_time(tmp_path):
    store = open_store(tmp_path / "rows.db")
    store.write({"wide": np.ones((64, 1 << 20), np.uint8)})
    tracemalloc.start()
    try:
        assert sum(map(len, scan(store))) == 64
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
