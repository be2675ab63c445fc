"""What every store promises."""

import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from ragged_rows import three_rows, varied
from store_samples import awkward, drain, forked, join, numbered, numbers, random_bits, same

from fastrl_lite import StepBatch, StorageError, StoreClosed
from fastrl_lite.places import DescribedStream, HasReach, Reach, RowSink, RowSource
from fastrl_lite.stores import FileStorage, QueueStorage, SQLExperienceStorage, is_database_url, is_json_file

SHARED = ["file", "sqlite", "postgres"]
STORES = [*SHARED, "memory sqlite", "queue", "priority queue", "recorded queue"]


@pytest.fixture(params=STORES)
def store(request, tmp_path):
    make = {
        "file": lambda: FileStorage(tmp_path / "new" / "rows.jsonl"),
        "sqlite": lambda: SQLExperienceStorage(f"sqlite:///{tmp_path}/new/rows.db"),
        "postgres": lambda: SQLExperienceStorage(request.getfixturevalue("postgres_server").url()),
        "memory sqlite": lambda: SQLExperienceStorage("sqlite://"),
        "queue": lambda: QueueStorage(1000),
        "priority queue": lambda: QueueStorage(1000, priority_fn="linear_decay"),
        "recorded queue": lambda: QueueStorage(1000, tmp_path / "record.jsonl"),
    }
    with make[request.param]() as made:
        yield made


shared = pytest.mark.parametrize("store", SHARED, indirect=True)


@pytest.mark.parametrize(
    "rows",
    [awkward, lambda: random_bits(300), three_rows, lambda: varied(60)],
    ids=["awkward", "random", "ragged", "varied"],
)
def test_rows_come_back_bit_for_bit(store, rows):
    store.write(rows())
    batch = store.read(1000)
    assert same(batch, rows()) and batch.fields == rows().fields


def test_a_store_says_what_kind_of_place_it_is(store):
    assert all(isinstance(store, protocol) for protocol in (HasReach, RowSink, RowSource, DescribedStream))
    assert store.shares_reads != isinstance(store, FileStorage)
    assert store.ends_when_closed == isinstance(store, QueueStorage)


def test_every_form_of_rows_is_taken(store):
    store.write(numbered(0, 2))
    store.write(numbered(2, 3)[0])
    store.write(list(numbered(3, 5)))
    store.write({"state": numbered(5, 7).state, "n": [5, 6]})
    store.write([{"n": 7, "state": [3.5, -7.0], "sample_key": 1}])
    store.write([])
    store.write(numbered(0, 0))
    assert same(store.read(100), numbered(0, 8))


def test_reads_are_cut_by_size_and_by_changes_of_fields(store):
    assert store.read(3).fields == ()
    wider, doubles = numbered(5, 7).replace(state=torch.ones(2, 3)), numbered(7, 8)
    doubles = doubles.replace(state=doubles.state.double())
    for batch in (numbered(0, 2), numbered(2, 5), wider, doubles, numbered(8, 9, extra=1)):
        store.write(batch)
    assert numbers(store.scan(3)) == list(range(9)) and max(map(len, store.scan(3))) == 3
    assert [numbers([store.read(3, timeout=30)]) for _ in range(4)] == [[0, 1, 2], [3, 4], [5, 6], [7]]
    assert numbers([store.read(3)]) == [8]
    assert len(empty := store.read(3)) == 0 and empty.state.shape == (0, 2)


def test_a_bad_write_stores_nothing(store):
    with pytest.raises(TypeError, match="'n'"):
        store.write([{"n": 1}, {"n": "text"}])
    with pytest.raises(ValueError, match="batch_size"):
        store.read(0)
    with pytest.raises(ValueError, match="timeout"):
        store.read(1, timeout=-1)
    assert len(store.read(5)) == 0


def test_rows_are_copied(store):
    batch = numbered(0, 2)
    store.write(batch)
    batch.n.fill_(9)
    next(store.scan(2)).n.fill_(8)
    assert numbers(drain(store)) == [0, 1]


def test_a_read_waits_for_a_full_batch_and_then_settles(store):
    store.write(numbered(0, 1))
    threading.Timer(0.05, store.write, [numbered(1, 4)]).start()
    assert numbers([store.read(3, timeout=None)]) == [0, 1, 2]
    started = time.monotonic()
    assert numbers([store.read(3, timeout=0.05)]) == [3]
    assert time.monotonic() - started >= 0.05


def test_the_last_release_closes_and_wakes_readers(store):
    assert [store.acquire(), store.acquire(), store.release()] == [1, 2, 1]
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(store.read, 1, None)
        time.sleep(0.02)
        assert not store.was_closed() and store.release() == 0 and store.was_closed()
        assert isinstance(waiting.exception(30), StoreClosed)
    with pytest.raises(StoreClosed):
        store.write(numbered(0, 1))


def test_threads_get_each_row_once(store):
    def work(start):
        got = []
        for at in range(start, start + 30, 3):
            store.write(numbered(at, at + 3))
            got.append(store.read(2))
        return got

    with ThreadPoolExecutor(4) as pool:
        batches = [batch for got in pool.map(work, range(0, 120, 30)) for batch in got]
    assert sorted(numbers(batches + drain(store))) == list(range(120))


@shared
def test_forked_and_pickled_handles_reach_the_same_rows(store, monkeypatch):
    def work(handle, start):
        for at in range(start, start + 50, 5):
            handle.write(numbered(at, at + 5, **{f"only_{start}": 1}))

    store.write(numbered(0, 1))
    monkeypatch.chdir("/")
    with pickle.loads(pickle.dumps(store)) as copy:
        children = forked(work, store, 1), forked(work, copy, 51)
        work(store, 101)
        join(*children)
    batches = drain(store)
    assert sorted(numbers(batches)) == list(range(151)) == sorted(numbers(store.scan(7)))
    assert all(len(batch) % 5 == 0 for batch in batches[1:]), "a write was torn"


@shared
def test_a_fork_while_a_thread_writes_leaves_the_child_working(store):
    stop = threading.Event()

    def keep_writing():
        while not stop.wait(0.002):
            store.write(numbered(0, 200))

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(keep_writing)
        children = [forked(store.write, numbered(-n, 1 - n)) for n in range(1, 5)]
        stop.set()
        writing.result()
    join(*children)
    assert sorted(n for n in numbers(store.scan(1000)) if n < 0) == [-4, -3, -2, -1]


@pytest.mark.parametrize("store", ["queue", "memory sqlite"], indirect=True)
def test_a_store_of_one_process_refuses_copies(store):
    def work():
        with pytest.raises(StorageError, match="get_wrapper"):
            store.write(numbered(0, 1))

    assert store.reach is Reach.PROCESS
    with pytest.raises(TypeError, match="get_wrapper"):
        pickle.dumps(store)
    join(forked(work))


@pytest.mark.parametrize("kind", [FileStorage, SQLExperienceStorage])
def test_read_only_creates_and_changes_nothing(kind, tmp_path):
    path = tmp_path / "a ?#% b"
    with pytest.raises(StorageError, match="a "):
        kind(path, read_only=True)
    assert not list(tmp_path.iterdir())
    with kind(path) as store:
        store.write(numbered(0, 3))
    before = path.read_bytes()
    with pickle.loads(pickle.dumps(kind(path, read_only=True))) as store:
        assert same(StepBatch.cat(store.scan(2)), numbered(0, 3))
        with pytest.raises(StorageError, match="read-only"):
            store.write(numbered(0, 1))
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@shared
def test_a_scan_ends_though_the_store_grows(store):
    store.write(numbered(0, 4))
    for batch in store.scan(2):
        store.write(batch)
    assert numbers(drain(store)) == [0, 1, 2, 3] * 2


def test_kinds_of_location():
    places = ["sqlite:///a.json", "postgresql+psycopg://host/db", "a.jsonl", "A.JSON", "runs/sqlite", "redis://host"]
    assert [is_database_url(place) for place in places] == [True, True, False, False, False, False]
    assert [is_json_file(place) for place in places] == [False, False, True, True, False, False]
