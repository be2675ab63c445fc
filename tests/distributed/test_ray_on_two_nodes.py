"""Collectors and hosted stores on a real cluster. Each actor takes seconds to import torch, so tests share them."""

import functools
import gc
import itertools
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from ragged_rows import varied
from servers import wait_until
from toy_envs import by_env, collect, count, single_stepper, vector_stepper
from user_pipes import CarefulDelay, Delay

from fastrl_lite import (
    AgentBase,
    AgentHead,
    FileStorage,
    QueueStorage,
    RayCollector,
    ReplayBuffer,
    SimpleModelRunner,
    SimpleStep,
    SQLExperienceStorage,
    SQLTaskStorage,
    StepBatch,
    StepFieldSelector,
    Storage,
    StorageError,
    StoreClosed,
    StoreReader,
    SyncedPolicy,
    VectorStepper,
    data_loader,
)

pytestmark = pytest.mark.usefixtures("cluster")
FAR, NEAR = {"resources": {"far": 1}}, {"resources": {"near": 1}}
CARTPOLES = ["CartPole-v1"] * 3
FIELDS = "state", "action", "reward", "next_state", "discount", "step_n", "episode_n"


def numbered(*values):
    return StepBatch({"x": torch.tensor(values)})


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_wrong_arguments_and_private_copies_are_refused_when_built():
    steps = vector_stepper(CARTPOLES, 5)
    for error, words, build in [
        (ValueError, "num_actors", lambda: RayCollector(steps, 0)),
        (TypeError, "pipe", lambda: RayCollector(iter([]), 1)),
        (ValueError, "max_restarts", lambda: RayCollector(steps, 1, max_restarts=-1)),
        (ValueError, "max_task_retries", lambda: RayCollector(steps, 1, max_task_retries=1)),
        (ValueError, "num_cpu", lambda: RayCollector(steps, 1, num_cpu=1)),
        (ValueError, "live VectorEnv", lambda: RayCollector(VectorStepper(gym.make_vec("CartPole-v1", 2)), 2)),
        (ValueError, "one process", lambda: RayCollector(steps.sink(ReplayBuffer(9)), 1)),
        (ValueError, "one process", lambda: RayCollector(steps.sink(QueueStorage(9)), 1)),
        (ValueError, "gamma", lambda: RayCollector(steps.nstep(2).firstlast(0.5), 1).firstlast(0.9)),
        (TypeError, "cannot be copied", lambda: pickle.dumps(RayCollector(steps, 1))),
        (TypeError, "state dict", lambda: data_loader(RayCollector(steps, 1)).state_dict()),
        (ValueError, "actor_name", lambda: QueueStorage.get_wrapper(1, actor_name="")),
        (TypeError, "capacty", lambda: QueueStorage.get_wrapper(capacty=1, actor_name="typo")),
    ]:
        with pytest.raises(error, match=words):
            build()


def test_each_env_gives_the_rows_of_one_process_through_passes_and_breaks():
    def build():
        return VectorStepper(CARTPOLES, seed=3, n=1000, rollout_len=8)

    with RayCollector(build(), 2) as collector:
        first = collect(collector)
        broken = [collect(itertools.islice(collector, items)) for items in (3, 1, 6)]
        buffer = ReplayBuffer(2000)
        assert collector.sink(buffer).run() == len(first) == 1000
        last = collect(collector)
        assert len(collect(collector.nstep(3).firstlast())) == 1000
    assert by_env(first, *FIELDS) == by_env(build(), *FIELDS)
    later = by_env([first, *broken, buffer[:], last], *FIELDS)
    for env, rows in by_env(VectorStepper(CARTPOLES, seed=3, n=6000), *FIELDS).items():
        assert later[env] == rows[: len(later[env])]
    assert first.state.numpy().flags.writeable
    processes = set(first.proc_id.tolist())
    assert len(processes) == 2 and os.getpid() not in processes
    wait_until(lambda: not any(map(is_running, processes)), "the actors of a closed collector to end")
    with pytest.raises(ValueError, match="closed"):
        next(iter(collector))


def test_single_steps_with_more_actors_than_envs_and_a_dropped_collector():
    def build():
        return single_stepper(["CartPole-v1"], 300, seed=1).nstep(3).firstlast()

    collector = RayCollector(build(), 2)
    steps = list(collector)
    assert {type(step) for step in steps} == {SimpleStep}
    assert by_env(steps, *FIELDS) == by_env(build(), *FIELDS)
    del collector
    gc.collect()
    wait_until(lambda: not is_running(int(steps[0].proc_id)), "the actor of a dropped collector to end")


def test_a_slow_consumer_holds_actors_back_and_a_stuck_actor_holds_back_nobody(tmp_path):
    written, gate = ReplayBuffer(10_000, tmp_path / "rows"), tmp_path / "gate"

    def agent(observation, step):
        while step.env_id[0] == 0 and not gate.exists():
            time.sleep(0.01)
        return 0

    steps = VectorStepper([count(9)] * 2, agent, rollout_len=64).sink(written)
    with RayCollector(steps, 2, **NEAR) as collector:  # a directory is fine on the driver's own node
        for _ in range(2):
            assert collect(itertools.islice(collector, 20)).env_id.unique().tolist() == [1]
        time.sleep(0.5)
        assert 40 * 64 <= written.total_added <= 42 * 64
        gate.touch()
        wait_until(lambda: 0 in written["env_id"], "the stuck actor")
        taken = [int(batch.env_id[0]) for batch in itertools.islice(collector, 6) if not time.sleep(0.1)]
        assert set(taken) == {0, 1}


def test_a_directory_is_refused_on_another_node(tmp_path):
    for target in ReplayBuffer(99, tmp_path / "rows"), FileStorage(tmp_path / "rows.jsonl"):
        collector = RayCollector(vector_stepper(CARTPOLES, 5).sink(target), 1, **FAR)
        with pytest.raises(ValueError, match="another node") as refusal:
            next(iter(collector))
        assert str(tmp_path) in str(refusal.value) and not list(target.scan(9))


def test_published_weights_reach_another_node_and_errors_come_back_with_their_traceback():
    class Weight(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.value = torch.nn.Parameter(torch.zeros(()))

        def forward(self, observation):
            return self.value.long().expand(len(observation))

    class Unlucky(Exception):
        pass

    in_pipe, in_closure = SyncedPolicy(Weight()), SyncedPolicy(Weight())

    def look_up_second_weight(batch):
        if (second := int(in_closure(batch.state)[0][0])) == 13:
            raise Unlucky("thirteen")
        # Both nodes have one disk here, so a policy that read the driver's file would seem to work.
        assert in_closure._outbox is None and "File" not in type(in_closure._channel).__name__
        return batch.replace(second=torch.full([len(batch)], second))

    def publish(policy, value):
        policy.module.value.data.fill_(value)
        policy.publish()

    agent = AgentHead(SimpleModelRunner(StepFieldSelector(AgentBase(in_pipe))))
    steps = VectorStepper([count(9)], agent, n=640, rollout_len=64).map(look_up_second_weight)
    with RayCollector(steps, 1, **FAR) as collector:
        seen = []
        for version, batch in enumerate(collector, 1):
            assert batch.action.tolist() == (10 * batch.model_version).tolist()
            seen.append(int(batch.model_version[0]))
            publish(in_pipe, 10 * version)
        assert seen == [0, 0, *range(1, 9)]
        publish(in_closure, 13)
        with pytest.raises(Unlucky, match=r"(?s)in look_up_second_weight.*thirteen"):
            list(collector)
        publish(in_closure, 7)
        assert set(by_env(collector, "action", "second")[0]) == {(100, 7)}


def test_a_killed_actor_is_replaced_a_bounded_number_of_times():
    steps = VectorStepper(CARTPOLES, seed=0, n=3000, rollout_len=16).nstep(3).firstlast().batch_steps(50)
    with RayCollector(steps, 1, max_restarts=1) as collector:
        batches = []
        with pytest.warns(UserWarning, match="has died.*restart 1 of 1"):
            for batch in collector:
                batches.append(batch)
                if len(batches) == 5:
                    os.kill(int(batch.proc_id[0]), signal.SIGKILL)
        rows = collect(batches)
        assert len(rows) == len(rows.state.unique(dim=0)) == 3000
        first, second = (set(rows.episode_id[rows.proc_id == life].tolist()) for life in rows.proc_id.unique())
        assert not first & second
        os.kill(int(rows.proc_id[-1]), signal.SIGKILL)
        with pytest.raises(RuntimeError, match="max_restarts=1"):
            list(collector)


@pytest.mark.parametrize("holder", ["Delay", "StoreReader"])
def test_a_death_that_would_lose_rows_of_a_list_or_a_store_is_an_error(holder, queue):
    if holder == "StoreReader":
        queue.write(numbered(1))
    pipe = Delay(range(9000)) if holder == "Delay" else StoreReader(queue, 1)
    with RayCollector(pipe.map(lambda item: os.getpid()), 1) as collector:
        os.kill(next(items := iter(collector)), signal.SIGKILL)
        with pytest.raises(RuntimeError, match=f"{holder}.*after the collector.*consume=False"):
            list(items)


def test_a_hosted_store_gives_python_floats_the_dtype_of_its_rows(queue):
    queue.write({"x": torch.tensor([0.5], dtype=torch.float64)})
    queue.write(iter([{"x": 0.1}]))
    queue.write({"x": [1e-60]})
    assert queue.read(3).x.tolist() == [0.5, 0.1, 1e-60]


def test_the_actor_of_a_removed_node_goes_on_elsewhere(cluster):
    options = {"num_cpus": 1, "resources": {"spare": 1}, "object_store_memory": 10**8}
    node = cluster.add_node(**options)
    # Batches this large stay in the node's object store, and are lost with it.
    steps = VectorStepper("CartPole-v1", num_envs=64, seed=0, n=40_000)
    with RayCollector(steps, 1, resources={"spare": 1}) as collector, pytest.warns(UserWarning, match="has died"):
        batches = []
        for batch in collector:
            batches.append(batch)
            if len(batches) == 3:
                cluster.add_node(**options)
                cluster.remove_node(node)
    rows = collect(batches)
    assert len(rows) == len(rows.state.unique(dim=0)) == 40_000
    assert len(rows.proc_id.unique()) == 2


@pytest.fixture(scope="module")
def queue(cluster):
    return QueueStorage.get_wrapper(1000, actor_name="queue")


def test_sinks_on_another_node_write_to_redis_postgresql_and_a_hosted_queue(redis_server, postgres_server, queue):
    buffer, table = ReplayBuffer(999, redis_server.url()), SQLExperienceStorage(postgres_server.url())
    steps = VectorStepper(CARTPOLES, seed=0, n=300).sink(buffer).sink(table).sink(queue)
    with RayCollector(steps, 2, **FAR) as collector:
        rows = by_env(collector, *FIELDS)
    assert sum(map(len, rows.values())) == 300
    assert by_env(StoreReader(queue, 70, consume=False), *FIELDS) == rows
    for stored in buffer[:], table.read(999), collect(StoreReader(queue, 70, timeout=0)):
        assert by_env(stored, *FIELDS) == rows


def test_text_and_ragged_arrays_go_through_actors_and_a_hosted_queue(queue):
    rows, buffer = varied(12), ReplayBuffer(12)
    buffer.extend(rows)
    with RayCollector(StoreReader(buffer, 5).sink(queue), 1, **FAR) as collector:
        assert list(StepBatch.cat(collector)) == list(rows)
    assert list(queue.read(99)) == list(rows)


def test_one_actor_serves_every_caller_of_a_name(queue):
    for other in QueueStorage.get_wrapper(capacity=1000, actor_name="queue"), pickle.loads(pickle.dumps(queue)):
        other.put_batch(numbered(1, 2))
        assert queue.length() == 1 and queue.get_batch(5, timeout=0).x.tolist() == [1, 2]
    assert isinstance(queue, Storage) and queue.dropped == 0 and not hasattr(queue, "extend")
    with pytest.raises(ValueError, match="another capacity"):
        QueueStorage.get_wrapper(5, actor_name="queue")
    with pytest.raises(ValueError, match="taken by a QueueStorage"):
        SQLTaskStorage.get_wrapper("sqlite://", actor_name="queue")


def test_waiting_readers_never_block_a_writer(queue):
    with ThreadPoolExecutor(100) as threads:
        reads = [threads.submit(queue.get_batch, 1, timeout=60) for _ in range(100)]
        time.sleep(1)
        queue.put_batch(numbered(*range(100)))
        assert sorted(int(read.result().x) for read in reads) == list(range(100))


def test_a_long_read_fills_up_and_stops_where_fields_change(queue):
    queue.put_batch(numbered(1))
    threading.Timer(0.7, queue.put_batch, [numbered(2)]).start()
    threading.Timer(1.4, queue.put_batch, [StepBatch({"y": torch.tensor([3])})]).start()
    assert queue.get_batch(3, timeout=None).x.tolist() == [1, 2]
    assert queue.get_batch(3, timeout=0).y.tolist() == [3]
    queue.put_batch(numbered(4).replace(model_version=torch.tensor([1])))
    assert not len(queue.get_batch(1, 0, min_model_version=2)) and queue.drop_counts()["stale"] == 1


def test_an_interrupted_read_loses_no_rows(queue):
    queue.put_batch(numbered(1, 2))
    threading.Timer(0.7, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        queue.get_batch(9, timeout=30)
    queue.put_batch(numbered(3))
    assert [queue.get_batch(size, 0).x.tolist() for size in (1, 9)] == [[1], [2, 3]]


def test_the_last_release_closes_a_hosted_queue_which_can_be_drained(queue):
    other = QueueStorage.get_wrapper(actor_name="queue")
    assert (queue.acquire(), other.acquire(), queue.release()) == (1, 2, 1)
    queue.put_batch(numbered(1, 2, 3))
    threading.Timer(0.7, other.release).start()
    assert collect(StoreReader(queue, 2)).x.tolist() == [1, 2, 3]
    for use in functools.partial(queue.put_batch, numbered(1)), functools.partial(other.get_batch, 1, None):
        with pytest.raises(StoreClosed):
            use()


def test_a_hosted_file_takes_the_callers_path_and_reports_its_actors_end(tmp_path, monkeypatch):
    import ray

    monkeypatch.chdir(tmp_path)
    with FileStorage.get_wrapper("rows.jsonl", actor_name="file") as store:
        store.write(numbered(1, 2, 3))
        assert store.location == str(tmp_path / "rows.jsonl") and store.read(2).x.tolist() == [1, 2]
    with pytest.raises(StoreClosed):
        store.read(1)
    assert len(FileStorage.get_wrapper("rows.jsonl", actor_name="file").read(9)) == 3
    ray.kill(ray.get_actor("file"))
    with pytest.raises(StorageError, match="out of reach"):
        wait_until(lambda: store.read(1) is None, "the host to end")


def test_a_hosted_table_keeps_the_types_of_errors_and_shows_no_password(postgres_server):
    url = postgres_server.url()
    with pytest.raises(StorageError) as refusal:
        SQLTaskStorage.get_wrapper(url.replace(postgres_server.password, "wrong-pw"), actor_name="tasks")
    tasks = SQLTaskStorage.get_wrapper(url, actor_name="tasks")
    with pytest.raises(ValueError, match="another url") as mismatch:
        SQLTaskStorage.get_wrapper(postgres_server.url(), actor_name="tasks")
    shown = f"{refusal.value} {mismatch.value} {tasks!r} {tasks.location}"
    assert "wrong-pw" not in shown and postgres_server.password not in shown
    tasks.write({"id": f"env {at}"} for at in range(3))
    assert tasks.name == "tasks" and tasks.read(2) == [{"id": "env 0"}, {"id": "env 1"}]
    assert sum(map(len, tasks.scan(2))) == 3


def test_a_users_stage_runs_in_actors_and_its_held_rows_are_divided():
    held = Delay(vector_stepper([count(99)] * 2, 6))
    next(iter(held))
    with pytest.raises(ValueError, match="Delay holds items"):
        RayCollector(held, 2)
    careful = CarefulDelay(vector_stepper([count(99)] * 2, 6))
    first = next(iter(careful))
    with RayCollector(Delay(careful.batch(2).unbatch()), 2) as collector:
        rows = [first, *itertools.islice(collector, 1), *collector]
    for states in by_env(rows, "state").values():
        assert states == [(k,) for k in range(len(states))] and len(states) >= 10
