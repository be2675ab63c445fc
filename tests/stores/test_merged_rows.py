"""Every store, and a Redis ring, keeps the gamma of merged rows and what `next_step_n` says of their span."""

import asyncio
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet as pq
import pytest
import sqlalchemy
from servers import wait_until
from store_samples import drain, forked, join, numbers, query

from fastrl_lite import (
    AsyncQueue,
    FileStorage,
    ParquetStorage,
    QueueStorage,
    ReplayBuffer,
    SQLExperienceStorage,
    StepBatch,
    open_store,
)

SHARED = ["rows.jsonl", "rows.parquet", "rows.db", "postgres", "redis"]
TWO_GAMMAS = r"gamma 0\.9.*gamma 0\.8"


def row(n, gamma=None, has_span=True, discount=1.0):
    span = {"next_step_n": [n + (1 if gamma is None else 3)]} if has_span else {}
    batch = StepBatch({"n": [n], "step_n": [n], "discount": [discount], **span})
    return StepBatch.from_rows(batch.to_rows().with_gamma(gamma))


class Place:
    """Each call opens a handle of its own, but for a queue."""

    def __init__(self, location):
        self.location = location
        self.queue = QueueStorage(99) if location == "queue" else None
        self.is_ring = str(location).startswith("redis")

    def open(self):
        return open_store(self.location, capacity=99 if self.is_ring else None)

    def write(self, *batches):
        handle = self.queue or self.open()
        try:
            for batch in batches:
                (handle.extend if self.is_ring else handle.write)(batch)
        finally:
            if handle is not self.queue:
                handle.close()

    def read(self):
        if self.queue:
            return next(self.queue.scan(99))
        with self.open() as handle:
            return handle[:] if self.is_ring else next(handle.scan(99))


@pytest.fixture(params=[*SHARED, "queue"])
def place(request, tmp_path):
    if request.param in ("postgres", "redis"):
        return Place(request.getfixturevalue(f"{request.param}_server").url())
    return Place("queue" if request.param == "queue" else tmp_path / request.param)


def only(*places):
    return pytest.mark.parametrize("place", places, indirect=True)


@pytest.mark.parametrize("one_handle", [True, False])
def test_a_place_keeps_one_gamma_and_single_steps_go_with_it(place, one_handle):
    batches = [row(0), row(1, 0.9), row(2), row(3, 0.9), row(4), row(5, 0.8)]
    with pytest.raises(ValueError, match=TWO_GAMMAS):
        for group in [batches] if one_handle else zip(batches):
            place.write(*group)
    assert place.read().n.tolist() == [0, 1, 2, 3, 4] and place.read().merged_gamma == 0.9


@pytest.mark.parametrize("gamma", [None, 0.0, 1.0, 1 / 3])
def test_a_gamma_comes_back_exactly(place, gamma):
    place.write(row(0, gamma))
    place.write(row(1, gamma))
    assert place.read().merged_gamma == gamma and len(place.read()) == 2


@only(*SHARED)
def test_of_processes_that_race_with_two_gammas_only_one_kind_gets_in(place):
    def write(n):
        handle = place.open()
        barrier.wait()
        try:
            (handle.extend if place.is_ring else handle.write)(row(n, gammas[n]))
            handle.close()
        except ValueError as error:
            assert "gamma" in str(error)

    gammas, barrier = [0.9, 0.8, 0.9, 0.8], multiprocessing.get_context("fork").Barrier(4)
    join(*[forked(write, n) for n in range(4)])
    stored = place.read()
    assert sorted(stored.n.tolist()) == [n for n in range(4) if gammas[n] == stored.merged_gamma]


def test_a_gamma_that_is_not_yet_committed_counts(postgres_server):
    def start_the_other(connection):
        racing.append(pool.submit(other.write, row(1, 0.8)))
        wait_until(lambda: query(url, "SELECT 1 FROM pg_locks WHERE NOT granted"), "the other writer")

    url, racing = postgres_server.url(), []
    with SQLExperienceStorage(url) as one, SQLExperienceStorage(url) as other, ThreadPoolExecutor() as pool:
        for _ in range(2):  # the second time, the table has been emptied and has this gamma already
            sqlalchemy.event.listen(one._database.engine, "commit", start_the_other, once=True)
            one.write(row(0, 0.9))
            with pytest.raises(ValueError, match=TWO_GAMMAS):
                racing.pop().result(30)
            sqlalchemy.event.remove(one._database.engine, "commit", start_the_other)
            query(url, "DELETE FROM experience")


@only("rows.jsonl", "rows.db", "postgres", "redis")
def test_an_emptied_place_takes_any_gamma_through_a_handle_from_before(place):
    with place.open() as handle:
        write = handle.extend if place.is_ring else handle.write
        write(row(0, 0.9))
        if place.is_ring:
            place.open().clear()
        elif isinstance(handle, FileStorage):
            place.location.write_text("")
        else:
            query(place.location if "://" in str(place.location) else handle.location, "DELETE FROM experience")
        write(row(1))
        assert place.read().merged_gamma is None
        write(row(2, 0.8))
    assert place.read().n.tolist() == [1, 2] and place.read().merged_gamma == 0.8


def test_rows_without_next_step_n_get_it_or_are_refused(place):
    place.write(row(0))
    place.write(row(1, has_span=False))
    for unknown in (row(2, 0.9, has_span=False), row(2, has_span=False, discount=0.5)):
        with pytest.raises(ValueError, match="next_step_n"):
            place.write(unknown)
    assert place.read().next_step_n.tolist() == [1, 2] and place.read().merged_gamma is None


def test_a_place_made_without_next_step_n_leaves_it_out(place):
    place.write(row(0, has_span=False), row(1))
    place.write(row(2, 0.9))
    stored = place.read()
    assert stored.n.tolist() == [0, 1, 2] and "next_step_n" not in stored.fields and stored.merged_gamma == 0.9


def test_an_assignment_on_redis_keeps_to_the_gamma(redis_server):
    buffer = ReplayBuffer(9, redis_server.url())
    buffer.extend(StepBatch.cat([row(0), row(1)]))
    buffer[:1] = row(2, 0.9)
    with pytest.raises(ValueError, match=TWO_GAMMAS):
        ReplayBuffer(9, buffer.location)[1:] = row(3, 0.8)
    buffer["n"] = buffer["n"] + 10
    assert buffer[:].n.tolist() == [12, 11] and buffer.sample(2).merged_gamma == 0.9


def test_joined_json_files_are_read_a_gamma_at_a_time_and_take_neither(tmp_path):
    for name, rows in (("a", row(0, 0.9)), ("b", row(1, 0.8))):
        FileStorage(tmp_path / name).write(rows)
    (path := tmp_path / "both").write_text((tmp_path / "a").read_text() + (tmp_path / "b").read_text(), "utf-16")
    assert [batch.merged_gamma for batch in drain(FileStorage(path))] == [0.9, 0.8]
    with pytest.raises(ValueError, match="gamma"):
        FileStorage(path).write(row(2, 0.8))


def test_a_json_header_is_found_far_from_the_end(tmp_path):
    FileStorage(path := tmp_path / "rows.jsonl").write(row(0, 0.9))
    FileStorage(path).write({"text": ["fastrl_lite", "x" * (3 << 20)]})
    with pytest.raises(ValueError, match=TWO_GAMMAS):
        FileStorage(path).write(row(1, 0.8))


def test_a_parquet_file_keeps_its_gamma_through_an_edit_and_a_load(tmp_path):
    Place(path := tmp_path / "rows.parquet").write(row(0), row(1, 0.9))
    pq.write_table(pq.read_table(path).drop_columns("discount"), path)
    assert ParquetStorage(path).read(9).merged_gamma == 0.9
    assert SQLExperienceStorage.load_from_dataset(path, tmp_path / "rows.db").read(9).merged_gamma == 0.9


def test_a_queue_takes_another_gamma_once_it_holds_none_of_the_first():
    reusing = QueueStorage(9, priority_fn="linear_decay", reuse_cooldown_time=600)
    reusing.write(row(0, 0.9))
    assert reusing.read(1).merged_gamma == 0.9
    with pytest.raises(ValueError, match=TWO_GAMMAS):  # the first will return
        reusing.write(row(1, 0.8))
    queue = QueueStorage(9)
    queue.write(row(0, 0.9))
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(queue.read, 2, None)
        wait_until(lambda: not queue.length(), "the reader")
        queue.write(row(1, 0.8))
        batches = [reading.result(30), queue.read(2)]
    assert numbers(batches) == [0, 1] and [batch.merged_gamma for batch in batches] == [0.9, 0.8]


def test_an_async_queue():
    async def use(queue):
        await queue.put(row(0, 0.9))
        with pytest.raises(ValueError, match=TWO_GAMMAS):
            await queue.put(row(1, 0.8))
        return await queue.get()

    assert asyncio.run(use(AsyncQueue(1))).merged_gamma == 0.9
