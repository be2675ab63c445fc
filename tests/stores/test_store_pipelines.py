"""Every store and buffer as the target of a sink and the source of a pipeline."""

import pytest
from store_samples import awkward, numbered, numbers, random_bits, same

from fastrl_lite import (
    FileStorage,
    GymStepper,
    GymTypeTransform,
    QueueStorage,
    ReplayBuffer,
    SQLExperienceStorage,
    SQLTaskStorage,
    StepBatch,
    StorageError,
    StorageSink,
    StoreReader,
    TypeTransformer,
    VectorStepper,
    data_loader,
)
from fastrl_lite import datapipes as dp

SHARED = ["file", "sqlite", "postgres", "shared memory", "memmap", "redis"]


@pytest.fixture(params=[*SHARED, "memory", "queue", "priority queue"])
def place(request, tmp_path):
    make = {
        "file": lambda: FileStorage(tmp_path / "rows.jsonl"),
        "sqlite": lambda: SQLExperienceStorage(tmp_path / "rows.db"),
        "postgres": lambda: SQLExperienceStorage(request.getfixturevalue("postgres_server").url()),
        "queue": lambda: QueueStorage(1000),
        "priority queue": lambda: QueueStorage(1000, priority_fn="linear_decay"),
        "memory": lambda: ReplayBuffer(1000),
        "shared memory": lambda: ReplayBuffer(1000, shared=True),
        "memmap": lambda: ReplayBuffer(1000, tmp_path / "buffer"),
        "redis": lambda: ReplayBuffer(1000, request.getfixturevalue("redis_server").url()),
    }
    with make[request.param]() as made:
        yield made


def fill(place, *items):
    return StorageSink(dp.iter.IterableWrapper(items, deepcopy=False), place).run()


def reader(place, batch_size=16, **options):
    return StoreReader(place, batch_size, timeout=0, **options)


@pytest.mark.parametrize("rows", [awkward, lambda: random_bits(40)], ids=["awkward", "random"])
def test_batches_steps_and_lists_come_back_bit_for_bit(place, rows):
    assert fill(place, rows(), rows()[0], list(rows()[1:])) == 2 * len(rows())
    assert same(StepBatch.cat(reader(place)), StepBatch.cat([rows(), rows()]))


def test_a_pipeline_gives_the_same_rows_through_a_store(place):
    steps = StepBatch.cat(VectorStepper("CartPole-v1", num_envs=3, seed=0, n=100, rollout_len=8).sink(place))
    direct = dp.iter.IterableWrapper([steps]).nstep(3).firstlast()
    through, direct = StepBatch.cat(reader(place).nstep(3).firstlast()), StepBatch.cat(direct)
    assert len(through) == 100
    assert all(same(through[through.env_id == env], direct[direct.env_id == env]) for env in range(3))


def test_a_scan_marks_nothing_and_a_break_loses_nothing(place):
    fill(place, numbered(0, 10))
    scanning, consuming = reader(place, 4, consume=False), reader(place, 4)
    assert [numbers(scanning), numbers(scanning)] == [list(range(10))] * 2
    assert numbers([next(iter(consuming)), *consuming]) == list(range(10))
    assert numbers(consuming) == (list(range(10)) if isinstance(place, ReplayBuffer) else [])


@pytest.mark.parametrize("place", SHARED, indirect=True)
def test_two_workers_write_and_read_each_row_once(place):
    pipe = VectorStepper(["CartPole-v1"] * 2, seed=0, n=200).sink(place)
    written = StepBatch.cat(data_loader(pipe, 2, multiprocessing_context="fork"))
    read = StepBatch.cat(data_loader(reader(place), 2, multiprocessing_context="fork"))
    keys = [sorted(zip(rows.episode_id.tolist(), rows.step_n.tolist())) for rows in (written, read)]
    assert keys[0] == keys[1] and len(set(keys[1])) == 200


def test_a_failed_write_opens_the_next_pass(tmp_path):
    queue = QueueStorage(9, path := tmp_path / "record.jsonl")
    sink = VectorStepper("CartPole-v1", num_envs=1, seed=0, n=4, rollout_len=2).sink(queue)
    path.unlink()
    with pytest.raises(StorageError):
        sink.run()
    path.touch()
    sink.run()
    assert queue.read(4).step_n.tolist() == FileStorage(path).read(4).step_n.tolist() == [1, 2, 3, 4]


def test_tasks_feed_the_env_factory():
    store = SQLTaskStorage("sqlite://")
    store.write([{"id": "CartPole-v1", "kwargs": {"max_episode_steps": limit}} for limit in (2, 3)])
    tasks = [task for batch in StoreReader(store, 1) for task in batch]
    factory = TypeTransformer(dp.map.SequenceWrapper(tasks), [GymTypeTransform])
    envs = dp.iter.InMemoryCacheHolder(dp.iter.MapToIterConverter(factory)).cycle(count=3)
    for steps in (StepBatch.stack(GymStepper(envs, seed=0)), StepBatch.cat(VectorStepper(tasks, seed=0, n=6))):
        assert steps.step_n[steps.truncated].tolist() == [2, 3]
