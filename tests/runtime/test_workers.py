import itertools
import os
import resource
import signal
import subprocess
import sys

import gymnasium as gym
import pytest
import torch
from processes import run_together
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from toy_envs import Count, assert_same_rows, by_env, collect, count, single_stepper, table, vector_stepper

import fastrl_lite.datapipes as dp
from fastrl_lite import GymTransformBlock, ReplayBuffer, SyncedPolicy, VectorStepper, data_loader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def block(envs, steps=None, agent=None, **options):
    return GymTransformBlock(agent, n=steps and steps * len(envs), bs=3, terminate_on_truncation=False, **options)(envs)


def plain_loader(pipe, workers, **options):
    return DataLoader(pipe, batch_size=None, num_workers=workers, **options)


every_source = pytest.mark.parametrize("source", [single_stepper, vector_stepper, block])
both_loaders = pytest.mark.parametrize("loader", [plain_loader, data_loader])


def in_env_order(items):
    rows = collect(items)
    return rows[rows.env_id.argsort(stable=True)]


@every_source
@both_loaders
@pytest.mark.parametrize("workers", [2, 4])
def test_each_envs_rows_are_the_same_under_any_number_of_workers(source, loader, workers):
    rows = in_env_order(loader(source(["CartPole-v1"] * 3, 40, seed=0), workers))
    assert_same_rows(rows, in_env_order(source(["CartPole-v1"] * 3, 40, seed=0)), ignore=("proc_id", "episode_id"))
    assert len(rows.proc_id.unique()) == min(workers, 3) and os.getpid() not in rows.proc_id
    assert len(rows.episode_id.unique()) == len(set(table(rows, "env_id", "episode_n")))


@every_source
@both_loaders
def test_a_worker_makes_only_its_own_envs(source, loader):
    made = ReplayBuffer(99, shared=True)

    def factory(index):
        return lambda: made.add({"env_id": index, "proc_id": os.getpid()}) or Count(3)

    rows = collect(loader(source([factory(index) for index in range(5)], 2), 2))
    assert sorted(table(made[:], "env_id", "proc_id")) == sorted(set(table(rows, "env_id", "proc_id")))


@every_source
def test_an_endless_pipeline_with_an_idle_worker(source):
    assert len(list(itertools.islice(data_loader(source([count(3)]), 2), 9))) == 9


@both_loaders
@pytest.mark.parametrize("envs", ["CartPole-v1", lambda num_envs: gym.make_vec("CartPole-v1", num_envs, "sync")])
def test_a_vector_form_is_divided(loader, envs):
    rows = collect(loader(VectorStepper(envs, num_envs=5, seed=0, n=1001), 2))
    assert len(rows) == len(rows.state.unique(dim=0)) == 1001 and rows.env_id.unique().tolist() == [0, 1, 2, 3, 4]


def test_a_factory_that_cannot_be_divided_runs_once():
    rows = collect(data_loader(VectorStepper(lambda: gym.make_vec("CartPole-v1", 3), n=100), 2))
    assert len(rows) == 100 and rows.env_id.unique().tolist() == [0, 1, 2] and len(rows.proc_id.unique()) == 1


@both_loaders
def test_what_cannot_work_in_a_worker_is_refused(loader):
    with pytest.raises(ValueError, match=r"live VectorEnv.*num_envs"):
        list(loader(VectorStepper(gym.make_vec("CartPole-v1", 2), n=9), 1))
    with pytest.raises(ValueError, match="shared=True"):
        list(loader(vector_stepper([count(3)], 3).sink(ReplayBuffer(9)), 1))
    with pytest.raises((ValueError, RuntimeError), match=r"sharding_filter|Sharding twice"):
        list(loader(vector_stepper([count(3)], 3).sharding_filter(), 1))


@both_loaders
@pytest.mark.parametrize("source", [single_stepper, vector_stepper])
@pytest.mark.parametrize("make_buffer", ["shared", "memmap", "redis"], indirect=True)
def test_no_lost_writes(source, loader, make_buffer):
    buffer = make_buffer(300)
    list(loader(source([count(500)] * 2, 100).sink(buffer), 2))
    assert by_env(buffer[:], "state") == {env: [(k,) for k in range(100)] for env in (0, 1)}


@both_loaders
@pytest.mark.parametrize("source", [single_stepper, vector_stepper])
def test_rows_held_in_the_parent_come_out_of_one_worker(source, loader):
    pipe = source([count(500)] * 3, 9).nstep(3).firstlast().batch_steps(4)
    rows = collect([next(iter(pipe)), *loader(pipe, 2)])
    assert all(states == [(k,) for k in range(len(states))] for states in by_env(rows, "state").values())
    assert len(rows) >= 27


NOTEBOOK = """
import gymnasium as gym, multiprocessing, torch
from torch.utils.data import DataLoader
import fastrl_lite as fl, fastrl_lite.datapipes as dp

class Echo(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(9), gym.spaces.Discrete(9)
    def reset(self, *, seed=None, options=None): return 0, {}
    def step(self, action): return action, 1.0, False, False, {}

class Weight(torch.nn.Module):
    def forward(self, obs): return 5

class Mine(dp.iter.IterDataPipe):
    def __init__(self, source): self.source = source
    def __iter__(self): yield from self.source

gym.register("Echo-v0", Echo)
buffer, policy = fl.ReplayBuffer(99, shared=True), fl.SyncedPolicy(Weight())
policy.publish()

def everything():
    envs = fl.TypeTransformer(dp.map.Mapper([lambda: Echo()] * 2), [fl.GymTypeTransform]).to_iter_datapipe().cycle(2)
    block = fl.GymTransformBlock(policy, n=4, item_tfms=[lambda step: step])(["Echo-v0", Echo])
    steppers = fl.VectorStepper("Echo-v0", policy, num_envs=2, n=4), fl.GymStepper(envs, policy)
    return block.concat(*steppers).sink(buffer)

multiprocessing.set_forkserver_preload(["fastrl_lite"])  # each spawned worker takes seconds to import torch
for context, workers in [("forkserver", 2), ("spawn", 1)]:
    list(DataLoader(everything(), batch_size=None, num_workers=workers, multiprocessing_context=context))
    list(fl.data_loader(Mine(everything()), workers, multiprocessing_context=context))
    assert buffer[-24:].env_id.bincount().tolist() == [12, 12], buffer["env_id"]
assert len(buffer) == 48
assert set(buffer["next_state"].tolist()) == {5} and set(buffer["model_version"].tolist()) == {1}
"""


def test_classes_from_a_notebook_reach_fresh_workers():
    # As in a notebook, `__main__` has no file that a worker could import.
    subprocess.run([sys.executable, "-c", NOTEBOOK], check=True)


@both_loaders
@pytest.mark.parametrize("source", [single_stepper, vector_stepper])
def test_items_hold_no_descriptors(source, loader):
    def keep_many():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        pipe = source([count(7)] * 2).map(lambda rows: rows.replace(twice=rows.reward * 2))
        kept = list(
            itertools.islice(loader(pipe, 2), 5000 if loader is data_loader and source is vector_stepper else 600)
        )
        assert len(kept) >= 600 and all(rows.twice.equal(rows.reward * 2) for rows in kept)

    run_together(keep_many)


class Weights(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Parameter(torch.zeros(50_000)), torch.nn.Parameter(torch.zeros(1))

    def forward(self, obs):
        return self.last.expand(len(obs)), {"agree": (self.first == self.last).all()}


@both_loaders
def test_published_weights_reach_running_workers_whole(loader):
    policy, seen = SyncedPolicy(module := Weights()), []
    for rows in loader(vector_stepper([count(9)] * 2, 120, policy), 2):
        seen.append(rows)
        if policy.model_version < 100:
            module.first.data += 1
            module.last.data += 1
            policy.publish()
    rows = collect(seen)
    assert rows.agree.all() and rows.action.equal(rows.model_version)
    assert [versions[-1] for versions in by_env(rows, "model_version").values()] == [(100,), (100,)]


@every_source
@pytest.mark.parametrize("context", ["fork", "persistent"])
def test_later_passes_of_a_plain_loader_take_fresh_seeds_and_ids(source, context):
    def passes():
        loader = plain_loader(source(["CartPole-v1"] * 2, 5, seed=3), 2, persistent_workers=context == "persistent")
        return [in_env_order(loader) for _ in range(3)]

    rows = collect(found := passes())
    assert len(rows.state.unique(dim=0)) == len(set(table(rows, "episode_id", "step_n"))) == len(rows) == 30
    assert table(found[0], "state") == table(in_env_order(source(["CartPole-v1"] * 2, 5, seed=3)), "state")
    assert table(passes(), "state") == table(rows, "state")


@both_loaders
def test_what_a_worker_would_keep_to_itself_is_refused(loader):
    log, steps = [], vector_stepper([count(3)], 3)
    with pytest.raises(ValueError, match=r"data_loader\(.*\)\.on_episode\(fn\).*in_workers=True"):
        list(loader(steps.on_episode(log.append), 1))
    with pytest.raises(ValueError, match=r"data_loader\(.*\)\.rollouts\(size\)"):
        list(loader(steps.rollouts(2), 1))
    lengths = ReplayBuffer(9, shared=True)
    list(loader(steps.on_episode(lambda episode: lengths.add({"n": episode["length"]}), in_workers=True), 1))
    assert lengths["n"].tolist() == [3]


@pytest.mark.parametrize("source", [vector_stepper, block])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("in_order", [True, False])
def test_a_break_loses_nothing_and_the_next_pass_has_a_fresh_limit(source, workers, in_order):
    loader, seen = data_loader(source([count(900)] * 3, 12), workers, in_order=in_order), []
    assert isinstance(loader, StatefulDataLoader)
    for take in (1, 3, 0, 5):
        seen += itertools.islice(loader, take)
        if take != 3:
            seen += (whole := list(loader))
            assert len(collect(whole)) == 36
    assert all(states == [(k,) for k in range(len(states))] for states in by_env(seen, "state").values())


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_goes_on_after_an_error_and_after_ctrl_c(workers):
    def agent(obs):
        if (obs == 3).any():
            raise ZeroDivisionError("in the agent")
        return 0

    loader, seen, errors = data_loader(single_stepper([count(50)] * 2, None, agent), workers), [], 0
    while len(seen) < 30:
        try:
            seen += [next(iter(loader))]
        except ZeroDivisionError:
            errors += 1
        if workers and len(seen) == 10:
            os.kill(int(seen[-1].proc_id), signal.SIGINT)
    assert errors == max(1, workers) and by_env(seen, "state")[0][:5] == [(0,), (1,), (2,), (100,), (101,)]


def test_other_pipes_are_divided_shuffled_and_batched_as_torch_would():
    loader = data_loader(dp.iter.IterableWrapper(range(20)).shuffle().sharding_filter(), 2, batch_size=5)
    passes = [torch.cat(list(loader)).tolist() for _ in range(2)]
    assert sorted(passes[0]) == sorted(passes[1]) == list(range(20)) and passes[0] != passes[1]
