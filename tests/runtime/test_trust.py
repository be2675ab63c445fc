"""A checkpoint runs no code that came with it, unless it is trusted."""

import collections
import functools
import itertools
import random
from fractions import Fraction
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from checkpoint_fixtures import CASES, fixture_path
from toy_envs import Count, assert_same_rows, collect, single_stepper, table, vector_stepper

from fastrl_lite import GymStepper, Stage, VectorStepper, data_loader

IDS = ("proc_id", "episode_id")


class Toucher:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return touch, (self.path,)


def touch(path):
    Path(path).touch()
    return Toucher(path)


class Holding(Count):
    def __init__(self, held=None):
        super().__init__(5)
        self.held = held


class Keeping(Stage):
    def __init__(self, source, kept=None):
        super().__init__(source)
        self.kept = kept

    def describe_settings(self):
        return {}

    def state_dict(self):
        return {"kept": self.kept}


def holding(held):
    return [functools.partial(Holding, held)] * 2


def taken_after(loader, items=3):
    list(itertools.islice(loader, items))
    return loader.state_dict()


PLACES = {
    "an env": lambda held: data_loader(vector_stepper(holding(held), 12, seed=0)),
    "an env of a GymStepper": lambda held: data_loader(single_stepper(holding(held), 12, seed=0)),
    "an env in a worker": lambda held: data_loader(vector_stepper(holding(held), 12, seed=0), 2),
    "an inner loader": lambda held: data_loader(data_loader(vector_stepper(holding(held), 12, seed=0), 1).map(same)),
    "a pipe": lambda held: data_loader(Keeping(vector_stepper(holding(None), 12, seed=0), held)),
}


def same(rows):
    return rows


@pytest.mark.parametrize("build", PLACES.values(), ids=PLACES)
def test_a_function_is_refused_by_name_before_anything_changes_and_runs_if_trusted(build, tmp_path):
    touched, expected = tmp_path / "touched", list(build(None))
    torch.save(taken_after(build(Toucher(touched))), tmp_path / "state.pt")
    touched.unlink(missing_ok=True)
    state, loader = torch.load(tmp_path / "state.pt", weights_only=True), build(None)
    items = iter(loader)
    first = next(items)
    with pytest.raises(ValueError, match=r"test_trust\.touch.*trust=True"):
        loader.load_state_dict(state)
    assert_same_rows(collect([first, *items]), collect(expected), IDS)
    assert not touched.exists()
    loader.load_state_dict(state, trust=True)
    assert_same_rows(collect(loader), collect(expected[3:]), IDS)
    assert touched.exists()


def test_a_bare_stepper_is_as_careful(tmp_path):
    state = taken_after(vector_stepper(holding(Toucher(tmp_path / "touched")), 12, seed=0))
    stepper = vector_stepper(holding(None), 12, seed=0)
    with pytest.raises(ValueError, match="trust=True"):
        stepper.load_state_dict(state)
    assert not (tmp_path / "touched").exists()
    stepper.load_state_dict(state, trust=True)
    assert next(iter(stepper)).state.tolist()[0] == 101


def test_a_prefetched_item_is_checked_too():
    def build():
        return data_loader(vector_stepper(holding(None)).map(lambda rows: random.SystemRandom), 1)

    states = map(taken_after, itertools.repeat(build()))
    with pytest.raises(ValueError, match=r"SystemRandom.*trust=True"):
        build().load_state_dict(next(state for state in states if b"SystemRandom" in state["undelivered"]))


def test_a_pickle_inside_a_tensor_is_not_trusted_either(tmp_path):
    class Storage:
        def __reduce__(self):
            torch.save(Toucher(str(tmp_path / "touched")), tmp_path / "inner.pt")
            return torch.storage._load_from_bytes, ((tmp_path / "inner.pt").read_bytes(),)

    with pytest.raises(ValueError, match="state_dict"):
        PLACES["a pipe"](None).load_state_dict(taken_after(PLACES["a pipe"](Storage())))
    assert not (tmp_path / "touched").exists()


def test_a_class_loads_only_into_a_pipeline_that_holds_it_and_a_lambda_into_none():
    build = PLACES["an env"]
    state = taken_after(build(collections.UserList([1])))
    build(collections.UserList()).load_state_dict(state)
    with pytest.raises(ValueError, match=r"collections\.UserList.*trust=True"):
        build(None).load_state_dict(state)
    with pytest.raises(ValueError, match=r"lambda.*trust=True"):
        build(lambda: 0).load_state_dict(taken_after(build(lambda: 0)))


def test_data_and_random_generators_need_no_trust():
    data = [1j, range(3), Fraction(1, 3), Path("a"), collections.Counter("aa"), collections.defaultdict(list, a=[1])]
    data += [np.float32(2), np.arange(6)[::2], np.array(["a"]), np.dtype("f2"), torch.ones(2).bfloat16()]
    data += [torch.float16, torch.device("cpu"), torch.Size([2]), torch.nn.Linear(1, 1).state_dict()]
    generators = random.Random(1), np.random.RandomState(1), np.random.default_rng(1), torch.Generator().manual_seed(1)
    pipe = Keeping(range(5))
    loader = data_loader(pipe)
    loader.load_state_dict(taken_after(data_loader(Keeping(range(5), [data, generators]))))
    assert list(loader) == [3, 4] and repr(pipe.kept[0]) == repr(data)
    for got, saved in zip(pipe.kept[1][:3], generators):
        assert got.random() == saved.random()
    assert torch.equal(pipe.kept[1][3].get_state(), generators[3].get_state())


def wrapped():
    env = gym.wrappers.FrameStackObservation(gym.wrappers.RecordEpisodeStatistics(gym.make("Pendulum-v1")), 2)
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env))


ENVS = {
    "a vector form": ("gymnasium", lambda: VectorStepper("CartPole-v1", num_envs=2, seed=0, n=40, rollout_len=2)),
    "a sync vector env": ("gymnasium", lambda: vector_stepper([lambda: gym.make_vec("Acrobot-v1", 2)], 40, seed=0)),
    "wrappers": ("gymnasium", lambda: vector_stepper([wrapped], 20, seed=0)),
    "envs of two kinds": ("gymnasium", lambda: single_stepper([functools.partial(Count, 3), Holding], 9, seed=0)),
    "a cycle": ("gymnasium", lambda: GymStepper(itertools.cycle([gym.make("CartPole-v1")]), seed=0).header(20)),
    "MuJoCo": ("mujoco", lambda: vector_stepper(["Hopper-v5"], 20, seed=0)),
    "ALE": ("ale_py", lambda: vector_stepper(["ALE/Pong-v5"], 12, seed=0)),
    "MiniGrid": ("minigrid", lambda: vector_stepper(["MiniGrid-DoorKey-5x5-v0"], 20, seed=0)),
    "BabyAI": ("minigrid", lambda: vector_stepper(["BabyAI-GoToLocal-v0"], 20, seed=0)),
}


@pytest.mark.parametrize(("package", "build"), ENVS.values(), ids=ENVS)
def test_common_envs_need_no_trust(package, build):
    pytest.importorskip(package)
    first, resumed = data_loader(build()), data_loader(build())
    resumed.load_state_dict(taken_after(first))
    got, expected = (list(collect(itertools.islice(loader, 3)).drop(*IDS)) for loader in (resumed, first))
    assert got == expected


@pytest.mark.parametrize("version", [1, 2])
def test_a_state_of_an_earlier_release_is_checked_too(version):
    state = torch.load(fixture_path("vector", version), weights_only=True)
    other = VectorStepper(
        lambda num_envs: gym.make_vec("CartPole-v1", num_envs), num_envs=3, seed=0, n=31, rollout_len=3
    )
    with pytest.raises(ValueError, match="trust=True"):
        data_loader(other).load_state_dict(state)
    data_loader(CASES["vector"][0]()).load_state_dict(state, trust=True)


SCRIPT = """
import gymnasium as gym

class Walk(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(100)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return 0, {}

    def step(self, action):
        self.place += 1
        return self.place, REWARD, False, False, {}
"""


def test_an_env_of_a_script_resumes_with_the_class_that_the_script_has_now():
    def run_script(reward):
        names = {"__name__": "__main__", "REWARD": reward}
        exec(SCRIPT, names)
        return data_loader(VectorStepper([names["Walk"]], n=2), 1)

    first, resumed = run_script(1.0), run_script(2.0)
    assert table(first, "state", "reward") == [(0, 1), (1, 1)]
    resumed.load_state_dict(first.state_dict())
    assert table(resumed, "state", "reward") == [(2, 2), (3, 2)]
