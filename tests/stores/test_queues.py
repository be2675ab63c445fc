import asyncio
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from store_samples import drain, numbered, numbers

from fastrl_lite import StorageError, StoreClosed
from fastrl_lite.stores import (
    AsyncPriorityQueue,
    AsyncQueue,
    FileStorage,
    LinearDecayPriority,
    LinearDecayUseCountControlPriority,
    PriorityFunction,
    QueueBuffer,
    QueueStorage,
    SQLExperienceStorage,
)


def item(n, version=0, rows=1):
    return numbered(n, n + rows, model_version=version)


async def get_all(queue):
    return numbers([await queue.get() for _ in range(queue.qsize())])


def test_put_waits_for_room_and_a_cancelled_call_loses_nothing():
    async def main():
        queue = AsyncQueue(1)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(queue.get(), 0.01)
        await queue.put(item(0))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(queue.put(item(9)), 0.01)
        waiting = asyncio.create_task(queue.put(item(1, version=5)))
        await asyncio.sleep(0.01)
        assert not waiting.done() and numbers([await queue.get(), await queue.get()]) == [0, 1]
        assert queue.qsize() == queue.dropped == 0

    asyncio.run(main())


@pytest.mark.parametrize("kind", [AsyncQueue, AsyncPriorityQueue])
def test_close_wakes_waiters_and_keeps_what_is_queued(kind):
    async def main():
        empty, full = kind(1), kind(1)
        await full.put(item(0))
        waiters = [asyncio.create_task(empty.get())]
        waiters += [asyncio.create_task(full.put(item(1)))] if kind is AsyncQueue else []
        await asyncio.sleep(0.01)
        await empty.close()
        await asyncio.to_thread(full.close)
        assert all(isinstance(error, StoreClosed) for error in await asyncio.gather(*waiters, return_exceptions=True))
        assert not full.stopped() and await get_all(full) == [0] and full.stopped()

    asyncio.run(main())


def test_the_priority_queue_agrees_with_a_sorted_list():
    async def main():
        rng, queue, model = random.Random(0), AsyncPriorityQueue(8), []
        floor, drops = 0, {"full": 0, "stale": 0, "refused": 0}
        for n in range(2000):
            if (roll := rng.random()) < 0.6:
                model.append((version := rng.randrange(6), n))
                await queue.put(item(n, version))
            elif roll < 0.63:
                await queue.set_min_model_version(floor := rng.randrange(4))
            elif model:
                model.remove(best := min(model, key=lambda entry: (-entry[0], entry[1])))
                assert numbers([await queue.get()]) == [best[1]]
            drops["stale"] += sum(version < floor for version, _ in model)
            model = sorted(entry for entry in model if entry[0] >= floor)
            drops["full"] += len(model) > 8
            model = model[-8:]
            assert (queue.qsize(), queue.drop_counts()) == (len(model), drops)
        assert [(key, n) for key, group in queue.priority_groups.items() for n in numbers(group)] == model
        ranking = queue._core._ranking
        assert max(map(len, (ranking._best, ranking._worst, ranking._stalest))) < 100

    asyncio.run(main())


def test_an_items_version_is_its_lowest_or_zero():
    async def main():
        queue = AsyncQueue(5)
        for batch in (numbered(0, 1), numbered(1, 3).replace(model_version=[9, 1]), item(3, version=2)):
            await queue.put(batch)
        queue.set_min_model_version(2)
        assert await get_all(queue) == [3] and queue.dropped == 2

    asyncio.run(main())


def test_a_used_item_returns_after_its_cooldown():
    async def main():
        queue = AsyncPriorityQueue(4, 0.05, "decay_limit_randomization", {"use_count_limit": 2})
        await queue.put(item(0))
        started = time.monotonic()
        assert numbers([await queue.get(), await queue.get()]) == [0, 0] and time.monotonic() - started >= 0.05
        await asyncio.sleep(0.06)
        assert queue.qsize() == queue.dropped == 0

    asyncio.run(main())


def test_each_use_lowers_the_priority_and_close_ends_reuse():
    store = QueueStorage(4, priority_fn="linear_decay", reuse_cooldown_time=0)
    store.put_batch(item(0, version=5))
    store.put_batch(item(1, version=2))
    assert numbers([store.get_batch(5, 0)]) == [0, 0, 1, 0, 1]  # at priorities 5, 3, 2, 1 and 0
    store.close()
    assert numbers([store.get_batch(9, None)]) == [0, 1]
    with pytest.raises(StoreClosed):
        store.get_batch(1, None)


def test_the_priority_functions():
    batch, limited = item(0, version=7), LinearDecayUseCountControlPriority
    assert LinearDecayPriority()(batch, 2) == (3, True) and LinearDecayPriority.default_config() == {"decay": 2}
    assert [limited(**limited.default_config())(batch, uses) for uses in (2, 3)] == [(3, True), (1, False)]
    assert limited(use_count_limit=0)(batch, 99)[1] and limited(use_count_limit=-1)(batch, 99)[1]
    np.random.seed(0)
    noisy = [limited(sigma=0.5)(batch, 0)[0] for _ in range(1000)]
    assert np.mean(noisy) == pytest.approx(7, abs=0.05) and np.std(noisy) == pytest.approx(0.5, abs=0.05)


class EvenOnly(PriorityFunction):
    def __init__(self, sign):
        self.sign = sign

    def __call__(self, batch, use_count):
        return self.sign * batch.n[0], batch.n[0] % 2 == 0

    @classmethod
    def default_config(cls):
        return {"sign": -1}


@pytest.mark.parametrize(
    ("given", "args", "order"), [(EvenOnly, None, [0, 2]), (EvenOnly, {"sign": 1}, [2, 0]), (EvenOnly(1), None, [2, 0])]
)
def test_a_priority_function_of_ones_own(given, args, order):
    store = QueueStorage(9, None, given, args)
    for n in range(4):
        store.put_batch(item(n))
    assert numbers(drain(store)) == order and store.drop_counts()["refused"] == store.dropped == 2
    assert "2 dropped" in repr(store)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"capacity": 0}, "capacity"),
        ({"path": "rows.csv"}, "path"),
        ({"priority_fn": "best"}, "priority_fn"),
        ({"priority_fn": 3}, "priority_fn"),
        ({"priority_fn": "linear_decay", "priority_fn_args": {"dcay": 1}}, "dcay"),
        ({"priority_fn": EvenOnly(1), "priority_fn_args": {"sign": 1}}, "priority_fn_args"),
        ({"priority_fn": "linear_decay", "reuse_cooldown_time": -1}, "reuse_cooldown_time"),
        ({"reuse_cooldown_time": 1}, "reuse_cooldown_time"),
    ],
)
def test_wrong_arguments(options, named):
    with pytest.raises((TypeError, ValueError), match=named):
        QueueStorage(**{"capacity": 1} | options)


def test_get_queue_picks_the_kind():
    assert type(QueueBuffer.get_queue(1)) is AsyncQueue
    assert type(QueueBuffer.get_queue(1, "linear_decay")) is AsyncPriorityQueue


def test_a_partly_read_batch_keeps_its_rank_and_its_version():
    store = QueueStorage(4, priority_fn="linear_decay")
    store.put_batch(item(0, version=1, rows=4))
    assert numbers([store.get_batch(1, 0)]) == [0] and store.length() == 1
    store.put_batch(item(9, version=2))
    assert numbers(store.scan(9)) == [9, 1, 2, 3] and numbers([store.get_batch(2, 0)]) == [9, 1]
    assert len(store.get_batch(9, 0, min_model_version=2)) == 0 and store.drop_counts()["stale"] == 1


def test_a_read_larger_than_the_queue_is_filled_by_a_waiting_writer():
    store = QueueStorage(1)
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(store.get_batch, 20, None)
        for n in range(0, 21, 3):
            store.put_batch(item(n, rows=3))
        assert numbers([reading.result(30)]) == list(range(20))
        writing = pool.submit(store.put_batch, item(21))
        time.sleep(0.02)
        store.close()
        assert isinstance(writing.exception(30), StoreClosed)
    assert numbers([store.get_batch(20, None)]) == [20]


def test_ctrl_c_while_waiting_loses_no_rows():
    store = QueueStorage(4)
    store.put_batch(item(0, rows=3))
    store.get_batch(1, 0)
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]).start()
    with pytest.raises(KeyboardInterrupt):
        store.get_batch(9, None)
    signal.signal(signal.SIGUSR1, previous)
    assert numbers(drain(store)) == [1, 2]


@pytest.mark.parametrize(("form", "kind"), [("{}/a.jsonl", FileStorage), ("sqlite:///{}/a.db", SQLExperienceStorage)])
def test_the_record_holds_every_write_even_if_dropped(form, kind, tmp_path):
    with QueueStorage(1, path := form.format(tmp_path), "linear_decay") as store:
        for n in range(3):
            store.put_batch(item(n))
    with pytest.raises(StoreClosed):
        store.put_batch(item(3))
    assert numbers([store.get_batch(9, 0)]) == [2] and numbers(drain(kind(path))) == [0, 1, 2]


def test_a_write_that_cannot_be_recorded_is_not_queued(tmp_path):
    store = QueueStorage(4, path := tmp_path / "record.jsonl")
    path.unlink()
    with pytest.raises(StorageError, match="record"):
        store.put_batch(item(0))
    assert store.length() == 0
