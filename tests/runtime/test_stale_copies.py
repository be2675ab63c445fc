"""What workers hold a copy of cannot be changed in silence."""

import functools
import itertools
import time

import numpy as np
import pytest
import torch
from toy_envs import collect, count, vector_stepper

import fastrl_lite as fl
from fastrl_lite import PrioritizedSampler, ReplayBuffer, SampleReader, StepBatch, SyncedPolicy, data_loader

ENVS = [count(4), count(5)]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.zeros(()))

    def forward(self, state):
        return state * 0 + self.bias

    def act(self, state):
        return self(state)


NET = Net()


def global_agent(state):
    return NET(state)


class Trainer:
    def __init__(self, net, policy):
        self.net, self.policy = net, policy

    def act_with_net(self, state):
        return self.net(state)

    def __call__(self, state):
        return self.policy(state)


class Scaling(fl.Stage):
    def __init__(self, source, by):
        super().__init__(source)
        self.factor = by

    def push(self, rows):
        return [rows.replace(reward=rows.reward * self.factor)]


def steps(agent=None):
    return vector_stepper(ENVS, 4, agent, seed=0)


def piped(model):
    return fl.AgentHead(fl.SimpleModelRunner(fl.StepFieldSelector(fl.AgentBase(model))))


HOLDERS = {
    "bare": steps,
    "method": lambda net: steps(net.act),
    "lambda": lambda net: steps(lambda state: net(state)),
    "global": lambda net: steps(global_agent),
    "partial": lambda net: steps(functools.partial(Net.act, net)),
    "object": lambda net: steps(Trainer(None, net)),
    "method of an object": lambda net: steps(Trainer(net, None).act_with_net),
    "agent pipes": lambda net: steps(piped(net)),
    "critic": lambda net: steps().gae(net),
    "map": lambda net: steps().map(lambda rows: rows.replace(value=net(rows.state).detach())),
    "inner loader": lambda net: data_loader(steps(net)).map(len),
}


def assert_stale_after(change, pipe, remedy, **options):
    loader = data_loader(pipe, 1, **options)
    assert list(loader) and list(loader)  # what never changes keeps working
    change()
    for _ in range(2):
        with pytest.raises(ValueError, match=remedy):
            next(iter(loader))
    return loader


@pytest.mark.parametrize("build", HOLDERS.values(), ids=HOLDERS)
def test_changed_weights_are_an_error(build):
    assert_stale_after(lambda: NET.bias.data.add_(1), build(NET), "SyncedPolicy")


@pytest.mark.parametrize("context", ["spawn", "forkserver"])
def test_under_other_start_methods_even_shared_weights_are_a_copy(context):
    net = Net().share_memory()
    assert_stale_after(lambda: net.bias.data.add_(1), steps(net), "SyncedPolicy", multiprocessing_context=context)


def test_forked_workers_follow_shared_weights():
    net = Net().share_memory()
    loader = data_loader(steps(net), 1, multiprocessing_context="fork")
    list(loader)
    net.bias.data.add_(1)
    assert set(collect(loader).action.tolist()) == {1}


def test_one_row_of_a_large_embedding_counts():
    table = torch.nn.Embedding(10**5, 1).requires_grad_(False)
    assert_stale_after(lambda: table.weight[1].add_(1), steps().map(lambda rows: table.embedding_dim), "SyncedPolicy")


def test_a_change_in_mid_pass_is_an_error_and_loses_no_row(monkeypatch):
    net, now = Net(), time.monotonic
    loader = data_loader(steps(net), 1)
    items = iter(loader)
    first = next(items)
    net.bias.data.add_(1)
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: now() + 1)
        with pytest.raises(ValueError, match="SyncedPolicy"):
            next(items)
    loader.load_state_dict(loader.state_dict())  # new workers take the new weights
    assert len(collect([first, *loader])) == 8
    assert set(collect(loader).action.tolist()) == {1}


@pytest.mark.parametrize("wrap", [lambda net, policy: policy, lambda net, policy: piped(policy), Trainer])
def test_a_synced_policy_is_the_remedy(wrap):
    net = Net()
    policy = SyncedPolicy(net)
    loader = data_loader(steps(wrap(net, policy)), 1)
    list(loader)
    net.bias.data.add_(1)
    policy.publish()
    assert set(collect(loader).action.tolist()) == {1}


def test_a_changed_setting_is_an_error():
    noise = fl.NormalExploration(
        fl.StepFieldSelector(fl.AgentBase(None)).map(lambda state: state[:, :1]), sigma=np.array([0.1])
    )
    noisy = fl.VectorStepper(["Pendulum-v1"], fl.AgentHead(noise), n=4)
    assert_stale_after(lambda: noise.sigma.fill(0.2), noisy, r"NormalExploration\.sigma.*num_workers=0")
    assert_stale_after(lambda: setattr(noise, "sigma", 0.3), noisy, "sigma")
    scaling = Scaling(steps(), 2.0)
    assert_stale_after(lambda: setattr(scaling, "factor", 3.0), scaling, "factor")
    stepper = steps()
    assert_stale_after(lambda: setattr(stepper, "agent", Net()), stepper, "agent")


def test_an_edited_pipeline_is_an_error():
    scaling = Scaling(steps(), 2.0)
    end = scaling.map(len)
    assert_stale_after(lambda: fl.remove_dp(end, scaling), end, "new workers")


def test_running_the_same_agent_here_changes_nothing():
    agent = fl.AgentHead(fl.EpsilonSelector(fl.StepFieldSelector(fl.AgentBase(None), "env_id")))
    loader = data_loader(steps(agent), 1)
    assert list(loader) and list(steps(agent)) and list(loader)


def filled(**options):
    buffer = ReplayBuffer(32, **options)
    buffer.extend(StepBatch({"x": np.arange(8)}))
    return buffer


CHANGES = {
    "add": (lambda buffer: buffer.add({"x": 9}), "shared=True"),
    "clear": (lambda buffer: buffer.clear(), "shared=True"),
    "priorities": (lambda buffer: buffer.update_priorities([0], [5.0]), "priorities"),
    "beta": (lambda buffer: setattr(buffer.sampler, "beta", 1.0), "priorities"),
}


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize(("change", "remedy"), CHANGES.values(), ids=CHANGES)
def test_a_changed_buffer_is_an_error(change, remedy, is_mixed):
    buffer = filled(sampler=PrioritizedSampler())
    source = fl.Mixture([buffer, filled(sampler=PrioritizedSampler())], [1, 1]) if is_mixed else buffer
    assert_stale_after(lambda: change(buffer), SampleReader(source, 4, count=2), remedy)


def test_a_private_buffer_that_is_scanned_or_in_a_closure_counts_too():
    buffer = filled()
    for pipe in fl.StoreReader(buffer, 4), steps().map(lambda rows: buffer.sample(2)):
        assert_stale_after(lambda: buffer.add({"x": 9}), pipe, "shared=True")


def test_shared_rows_and_the_priorities_of_a_sinks_target_may_change():
    with ReplayBuffer(64, shared=True, sampler=PrioritizedSampler()) as buffer:
        writer, reader = data_loader(steps().sink(buffer), 1), data_loader(SampleReader(buffer, 2, count=2), 1)
        for _ in itertools.chain(writer, reader, writer, reader):
            buffer.sample(2)
        buffer.update_priorities([0], [5.0])
        assert list(writer) and len(buffer) == 24
        with pytest.raises(ValueError, match="priorities"):
            list(reader)
