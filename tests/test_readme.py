"""The README's recipes run as they are written, with no warning."""

import re
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from mpe2 import simple_spread_v4
from stable_baselines3 import SAC

import fastrl_lite as fl
from fastrl_lite.interop import sb3
from fastrl_lite.stores import SQLExperienceStorage

pytestmark = pytest.mark.filterwarnings("error")
CHECKOUT = Path(__file__).parents[1]
README = (CHECKOUT / "README.md").read_text()


@pytest.fixture
def names(tmp_path, monkeypatch):
    """What the recipes leave to the reader."""
    monkeypatch.chdir(tmp_path)
    given = {"value": lambda state: state.sum(1), "policy": lambda state: torch.zeros(len(state), dtype=torch.long)}
    given |= {"steps": fl.VectorStepper("CartPole-v1", num_envs=8, seed=0), "buffer": fl.ReplayBuffer(10_000)}
    return vars(fl) | given | {"simple_spread_v4": simple_spread_v4}


def gists(job):
    (row,) = re.findall(rf"^\| \[{job}\]\S* \| (.*?) \|", README, re.MULTILINE)
    return re.findall("`(.*?)`", row)


def test_the_first_program_runs_as_it_stands(names):
    (program,) = re.findall("```python\n(.*?)```", README, re.DOTALL)
    exec(program, defined := {})
    assert defined["target"].shape == (256,)


def test_its_links_lead_to_files():
    links = re.findall(r"\]\((?!http)([^)#]+)", README)
    assert links and [link for link in links if not (CHECKOUT / link).exists()] == []


def test_on_policy(names):
    rollouts, minibatches = gists("on-policy")
    rollout = next(iter(eval(rollouts, names)))
    assert sum(len(batch.advantage) for batch in eval(minibatches, {"rollout": rollout})) == len(rollout) >= 1024


def test_off_policy(names):
    assert len(next(iter(eval(*gists("off-policy"), names)))) == 256


def test_offline(names):
    with h5py.File("hopper.hdf5", "w") as file:
        states, steps = np.arange(22, dtype=np.float32).reshape(11, 2), np.arange(10)
        file.update(observations=states[:-1], next_observations=states[1:], actions=steps, rewards=steps / 2)
        file.update(terminals=steps == 3, timeouts=steps == 9)
    assert eval(*gists("offline"), names) == 10


def test_robot_data(names):
    buffer = fl.ReplayBuffer(100, sampler=eval(*gists("robot data"), names))
    names["steps"].header(1).sink(buffer).run()
    assert buffer.sample(5).action.shape == (5, 16)


def test_language_models(names):
    groups, pad = gists("language models")
    with SQLExperienceStorage("run.db") as store:
        store.write({"prompt": ["a"] * 8, "tokens": fl.Ragged([torch.arange(n + 1) for n in range(8)])})
        (group,) = eval(groups, names | {"store": store})
    assert eval(pad, {"group": group}).tokens.shape == (8, 8)


def test_games(names):
    assert next(iter(eval(*gists("games"), names))).agent_id.unique().tolist() == [0, 1, 2]


def test_other_learners():
    model = eval(*gists("other learners"), {"SAC": SAC, "sb3": sb3})
    assert len(model.learn(5).replay_buffer.buffer) == 5


def test_scaling_up(names):
    with eval(*gists("scaling up"), names) as steps:
        assert next(iter(steps)).env_id.unique().tolist() == list(range(16))


def test_surviving_a_crash(names):
    first = next(iter(names["steps"]))
    resumed = fl.data_loader(fl.VectorStepper("CartPole-v1", num_envs=8, seed=0).sink(fl.ReplayBuffer(10_000)))
    resumed.load_state_dict(eval(*gists("surviving a crash"), names))
    assert torch.equal(next(iter(resumed)).state, next(iter(names["steps"])).state) and len(first)
