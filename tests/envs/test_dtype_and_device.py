"""`dtype=` and `device=` on every stepper."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from stepping import KINDS, make_stepper, nested
from toy_envs import Count, collect, count
from toy_games import Visits

from fastrl_lite import GymTransformBlock, SyncedPolicy, VectorStepper, data_loader

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Thirds(Count):
    observation_space = gym.spaces.Dict(
        {"at": gym.spaces.Box(-1e300, 1e300, (1,), np.float64), "k": gym.spaces.Box(0, 9, (), np.int64)}
    )

    def observe(self):
        return {"at": np.array([(100 * self.episode + self.k) / 3]), "k": np.array(self.k)}


def stepper_of(kind, envs, agent, **options):
    return GymTransformBlock(agent, **options)(envs) if kind == "block" else make_stepper(kind, envs, agent, **options)


def first_rows(stepper, count=4):
    return collect(itertools.islice(stepper, count))[:count]


@pytest.mark.parametrize("kind", [*KINDS, "block"])
def test_dtype_is_that_of_floating_observations_for_the_agent_and_the_rows(kind):
    seen = set()

    def agent(state):
        seen.add((state["at"].dtype, state["k"].dtype))
        return 0

    rows = first_rows(stepper_of(kind, [lambda: Thirds(2)], agent, dtype=torch.float32))
    assert seen == {(torch.float32, torch.int64)}
    assert torch.equal(rows.state["at"][:, 0], (torch.tensor([0, 1, 100, 101]).double() / 3).float())
    assert torch.equal(rows.next_state["at"][:, 0], (torch.tensor([1, 2, 101, 102]).double() / 3).float())
    assert rows.state["k"].dtype == torch.int64 and rows.reward.dtype == torch.float32


def test_dtype_shows_in_the_space_and_applies_to_games_and_tuples():
    stepper = VectorStepper([nested(count(3))], dtype=torch.float16, n=3)
    assert stepper.observation_space["rest"][0].dtype == np.float16
    assert collect(stepper).next_state["rest"][0].dtype == torch.float16
    rows = collect(VectorStepper([Visits], dtype=torch.float64, n=3))
    assert rows.state.dtype == rows.next_state.dtype == torch.float64


def test_an_observation_that_overflows_dtype_is_an_error():
    with pytest.raises(ValueError, match="float16"):
        collect(VectorStepper([count(1)], dtype=torch.float16, n=700))


def test_a_checkpoint_of_another_dtype_is_refused():
    state = data_loader(VectorStepper([count(3)], n=2)).state_dict()
    with pytest.raises(ValueError, match="dtype"):
        data_loader(VectorStepper([count(3)], n=2, dtype=torch.float64)).load_state_dict(state)


@pytest.mark.parametrize("kind", ["single", "list", "block"])
def test_bad_values_are_refused_at_once(kind):
    for name, value in [("dtype", torch.int32), ("dtype", torch.bfloat16), ("dtype", "f4"), ("device", "gpu")]:
        with pytest.raises((TypeError, ValueError), match=name):
            stepper_of(kind, [count(3)], None, **{name: value})
    with pytest.raises(ValueError, match="device"):
        stepper_of(kind, [count(3)], SyncedPolicy(torch.nn.Linear(1, 1)), device="meta")


@pytest.mark.parametrize("kind", ["single", "list", "next step", "block"])
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_gpu)])
def test_the_agent_gets_all_its_inputs_on_device(kind, device):
    seen = set()

    def agent(state, step, memory):
        seen.update(part.device.type for part in (state["rest"][0], step.next_state["at"], step.reward, memory))
        return 0, {"next_memory": torch.ones(1, 2)}

    rows = first_rows(stepper_of(kind, [nested(count(3))], agent, device=device, memory=torch.zeros(2)))
    assert seen == {device} and rows.state["at"].tolist() == [0, 1, 2, 100]


class Watching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.seen = torch.nn.Sequential(torch.nn.Linear(1, 1)), []

    def forward(self, state):
        self.seen.append(state.device.type)
        return 0


@pytest.mark.parametrize("as_agent", [lambda module: module, lambda module: module.forward])
def test_a_module_gets_its_inputs_where_its_weights_are_by_now(as_agent):
    module = Watching()
    stepper = VectorStepper([count(3)], as_agent(module), n=1)
    collect(stepper), module.to("meta"), collect(stepper)
    collect(VectorStepper([count(3)], as_agent(module), n=1, device="cpu"))
    collect(VectorStepper([count(3)], lambda state: module(state), n=1))
    assert module.seen == ["cpu", "meta", "cpu", "cpu"]


@needs_gpu
def test_a_module_on_a_gpu_acts_with_no_argument():
    module = torch.nn.Linear(3, 1).cuda()
    rows = collect(VectorStepper("Pendulum-v1", module, num_envs=2, n=8))
    torch.testing.assert_close(rows.action, module(rows.state.cuda()).cpu())
