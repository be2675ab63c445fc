"""A PostgreSQL server that is busy is waited for, and one that has stopped answering is not."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psycopg
import pytest
from servers import wait_until
from store_samples import drain, numbered, numbers

from fastrl_lite import SQLExperienceStorage, StorageError
from fastrl_lite.stores.sql import postgres as postgres_database


@pytest.fixture(autouse=True)
def short_limit(monkeypatch):
    monkeypatch.setattr(postgres_database, "SILENCE_SECONDS", 0.3)


def driver_of(store):
    with store._database.transaction() as connection:
        return connection.connection.driver_connection


@contextlib.contextmanager
def stopped(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def test_a_large_write_waits_behind_a_lock_for_longer_than_any_limit(postgres_server):
    store = SQLExperienceStorage(url := postgres_server.url())
    store.write(rows := {"n": np.arange(28), "wide": np.ones((28, 1_000_000), np.uint8)})
    assert "tcp_user_timeout" not in driver_of(store).info.get_parameters()
    with ThreadPoolExecutor() as pool, psycopg.connect(url) as blocker:
        blocker.execute("LOCK TABLE experience")
        writing = pool.submit(store.write, rows)
        wait_until(lambda: blocker.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchone(), "the write")
        with pytest.raises(TimeoutError):
            writing.result(1.5)
    writing.result()
    assert numbers(store.scan(9)) == list(range(28)) * 2


@pytest.mark.timeout(60)
def test_a_server_that_never_answers_is_an_error(postgres_server):
    store = SQLExperienceStorage(postgres_server.url() + "&connect_timeout=2")
    with stopped(postgres_server.process.pid, driver_of(store).info.backend_pid), pytest.raises(StorageError):
        store.write(numbered(0, 2))
    store.write(numbered(0, 2))
    assert numbers(drain(store)) == [0, 1]


@pytest.mark.timeout(60)
def test_a_connection_that_falls_silent_in_mid_write_is_given_up(postgres_server, monkeypatch):
    def stop_and_insert(*arguments):
        stops.enter_context(stopped(arguments[0].connection.driver_connection.info.backend_pid))
        insert(*arguments)

    store = SQLExperienceStorage(postgres_server.url())
    insert = store._table.insert
    with contextlib.ExitStack() as stops, monkeypatch.context() as patch:
        patch.setattr(store._table, "insert", stop_and_insert)
        with pytest.raises(StorageError, match=r"has not answered for 0\.3 seconds"):
            store.write(numbered(0, 2))
    store.write(numbered(0, 2))
    assert numbers(drain(store)) == [0, 1]


@pytest.mark.timeout(60)
def test_ctrl_c_ends_the_wait_for_a_lock(postgres_server):
    def press_ctrl_c():
        wait_until(lambda: blocker.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchone(), "the write")
        os.kill(os.getpid(), signal.SIGINT)

    store = SQLExperienceStorage(url := postgres_server.url())
    with ThreadPoolExecutor() as pool, psycopg.connect(url) as blocker, pytest.raises(KeyboardInterrupt):
        blocker.execute("LOCK TABLE experience")
        pool.submit(press_ctrl_c)
        store.write(numbered(0, 2))
    store.write(numbered(2, 4))
    assert numbers(drain(store)) == [2, 3]


def test_ctrl_c_in_the_middle_of_an_exchange_stays_a_ctrl_c_and_the_handle_goes_on(postgres_server, monkeypatch):
    def interrupted(connection, exchange, *args, **kwargs):
        try:
            next(exchange)
        except StopIteration as end:  # nothing was sent
            return end.value
        monkeypatch.undo()
        raise KeyboardInterrupt

    with SQLExperienceStorage(postgres_server.url()) as store:
        monkeypatch.setattr(postgres_database._WatchedConnection, "wait", interrupted)
        with pytest.raises(KeyboardInterrupt):
            store.write({"x": [1]})
        store.write({"x": [2]})
        assert store.read(5).x.tolist() == [2]
