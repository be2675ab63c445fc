"""torch's own DataLoader, which copies a pipeline for its workers and tells it nothing."""

import gc
import multiprocessing
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from toy_envs import collect, count, single_stepper, vector_stepper

import fastrl_lite as fl
from fastrl_lite.datapipes.iter import IterableWrapper
from fastrl_lite.runtime.torch_internals import end_workers

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def plain(pipe, workers=1, **options):
    return DataLoader(pipe, batch_size=None, num_workers=workers, **options)


def filled(**options):
    buffer = fl.ReplayBuffer(99, **options)
    vector_stepper([count(20)], 12).sink(buffer).run()
    return buffer


def dataset():
    states = np.arange(12, dtype=np.float32)
    columns = {"observations": states, "actions": states, "rewards": states, "next_observations": states + 1}
    return fl.DatasetReader(columns | {"terminals": states % 4 == 3, "timeouts": states < 0}, 3)


@pytest.mark.parametrize("holder", ["agent", "map"])
def test_persistent_workers_do_not_keep_old_weights_in_silence(holder):
    net = torch.nn.Linear(3, 1)
    steps = fl.VectorStepper(["Pendulum-v1"], net if holder == "agent" else None, n=2)
    pipe = steps if holder == "agent" else steps.map(lambda rows: net(rows.state).tolist())
    persistent, fresh = plain(pipe, persistent_workers=True), plain(pipe)
    assert list(persistent) and list(persistent) and list(fresh)
    net.bias.data += 1
    for _ in range(2):
        with pytest.raises(ValueError, match="SyncedPolicy"):
            iter(persistent)
    assert list(fresh)
    end_workers(persistent)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_change_in_mid_pass_is_an_error_and_loses_no_row(persistent, monkeypatch):
    net, now = torch.nn.Linear(3, 1), time.monotonic
    items = iter(plain(fl.VectorStepper(["Pendulum-v1"], net, n=6), persistent_workers=persistent))
    first, bias = next(items), net.bias.data.clone()
    net.bias.data += 1
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: now() + 1)
        with pytest.raises(ValueError, match="SyncedPolicy"):
            next(items)
    net.bias.data.copy_(bias)
    assert collect([first, *items]).step_n.tolist() == [1, 2, 3, 4, 5, 6]


def test_a_dropped_pass_ends_its_workers():
    items = iter(plain(fl.VectorStepper(["Pendulum-v1"])))
    worker = int(next(items).proc_id[0])
    del items
    assert worker not in [child.pid for child in multiprocessing.active_children()]


def test_a_dropped_pass_that_its_own_pipe_refers_to_ends_its_workers():
    class Trainer:
        def prepare(self, rows):
            return rows

    trainer = Trainer()
    trainer.items = iter(plain(fl.VectorStepper(["Pendulum-v1"]).map(trainer.prepare)))
    pid = int(next(trainer.items).proc_id[0])
    (worker,) = [child for child in multiprocessing.active_children() if child.pid == pid]
    del trainer
    gc.collect()
    worker.join(10)  # torch may terminate it, and does not wait for that
    assert not worker.is_alive()


PEEKED = {
    "scan": lambda: fl.StoreReader(filled(), 3),
    "scan and windows": lambda: fl.StoreReader(filled(), 3).nstep(2).firstlast().batch_steps(4),
    "dataset": lambda: dataset().nstep(2).firstlast(),
    "list and windows": lambda: IterableWrapper(list(single_stepper([count(20)], 12))).nstep(3).firstlast(),
}


@pytest.mark.parametrize("name", PEEKED)
def test_a_peek_costs_no_epoch_a_row(name):
    pipe = PEEKED[name]()
    next(iter(pipe))
    loader = plain(pipe, 1 if "list" in name else 2)
    assert [sorted(collect(loader).state.flatten().tolist()) for _ in range(2)] == [list(range(12))] * 2


@pytest.mark.parametrize(
    ("build", "remedy"),
    [
        (lambda: fl.SampleReader(filled(sampler=fl.EpochSampler()), 3), "data_loader"),
        (lambda: single_stepper([count(9)]).zip(fl.StoreReader(filled(), 3)), "a pipeline for each"),
    ],
)
def test_a_peek_that_cannot_be_undone_is_refused(build, remedy):
    pipe = build()
    assert len(list(plain(pipe))) == 4
    next(iter(pipe))
    with pytest.raises(ValueError, match=remedy):
        list(plain(pipe))


def test_workers_may_not_read_a_consuming_reader_ahead(tmp_path):
    with fl.SQLExperienceStorage(f"sqlite:///{tmp_path}/rows.db") as store:
        store.write(filled()[:])
        with pytest.raises(ValueError, match=r"data_loader.*consume=False"):
            next(iter(plain(fl.StoreReader(store, 2))))
        assert len(collect(plain(fl.StoreReader(store, 2, consume=False)))) == 12
        assert len(collect(plain(fl.StoreReader(store, 2), workers=0))) == 12


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_dataloader_reads_a_bare_pipe_and_is_refused_at_a_resume(workers):
    loader = StatefulDataLoader(IterableWrapper(range(6)).map(abs), batch_size=None, num_workers=workers)
    items = iter(loader)
    assert [next(items), next(items)] == [0, 1]
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="data_loader"):
        iter(loader)
    del loader, items
    gc.collect()  # the refused iterator's workers
