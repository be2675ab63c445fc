"""Envs whose observations and actions are text or sequences."""

import functools

import gymnasium as gym
import minigrid  # noqa: F401
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from fastrl_lite import GymStepper, Ragged, ReplayBuffer, StepBatch, VectorStepper, data_loader, env_seed, evaluate
from fastrl_lite.datapipes.iter import IterableWrapper

MINIGRID = "MiniGrid-Fetch-5x5-N2-v0"
ITEM = spaces.Box(0, 9, (2,), np.float32)


class Echo(gym.Env):
    """After step k it shows k items, and what it was last told. It ends after three."""

    def __init__(self):
        self.observation_space = spaces.Dict(heard=spaces.Text(9, min_length=0), items=spaces.Sequence(ITEM))
        picks = spaces.Sequence(spaces.Discrete(9))
        self.action_space = spaces.Dict(say=spaces.Text(9, min_length=0, charset="aé\0"), picks=picks)

    def reset(self, *, seed=None, options=None):
        self.k = 0
        return {"heard": "", "items": ()}, {"mood": "new"}

    def step(self, action):
        assert action in self.action_space
        self.k += 1
        observation = {"heard": action["say"], "items": (np.full(2, self.k, np.float32),) * self.k}
        return observation, float(sum(action["picks"])), self.k == 3, False, {"mood": f"at {self.k}"}


def talker(state, step):
    counts = state["items"].lengths.tolist()
    assert step.action["say"] == state["heard"] and step.next_mood == [f"at {k}" if k else "new" for k in counts]
    action = {"say": [heard + "é" for heard in state["heard"]], "picks": Ragged([[2] * k for k in counts])}
    return action, {"thought": "so", "log_probs": Ragged([torch.zeros(k + 1) for k in counts])}


def vector(mode, kind=SyncVectorEnv, **options):
    return lambda agent: VectorStepper(
        functools.partial(kind, [Echo] * 2, autoreset_mode=mode, **options), agent, n=14, seed=0, **KEYS
    )


KEYS = {"info_keys": ["mood"]}
STEPPERS = {
    "single": lambda agent: (
        GymStepper(IterableWrapper([Echo(), Echo()]).cycle(), agent, 0, **KEYS).header(14).batch_steps(3)
    ),
    "list": lambda agent: VectorStepper([Echo] * 2, agent, n=14, seed=0, rollout_len=2, **KEYS),
    "next step": vector("NextStep"),
    "same step": vector("SameStep"),
    "disabled": vector("Disabled"),
    "processes": vector("NextStep", AsyncVectorEnv, shared_memory=False),
}


@pytest.mark.parametrize("agent", [None, talker])
@pytest.mark.parametrize("make", STEPPERS.values(), ids=STEPPERS)
def test_text_and_sequences_are_stored_as_the_env_had_them(make, agent):
    pipe = make(agent)
    rows = StepBatch.cat(pipe)
    pipe.close()
    steps = rows.step_n.tolist()
    assert len(rows) == 14 and set(steps) == {1, 2, 3}
    assert rows.state["items"].tolist() == [[[k - 1] * 2] * (k - 1) for k in steps]
    assert rows.next_state["items"].tolist() == [[[k] * 2] * k for k in steps]
    assert rows.next_state["heard"] == rows.action["say"]
    assert rows.reward.tolist() == [sum(picks) for picks in rows.action["picks"].tolist()]
    assert rows.next_mood == [f"at {k}" for k in steps] and rows.mood == [
        f"at {k - 1}" if k > 1 else "new" for k in steps
    ]
    if agent is not None:
        assert rows.action["say"] == ["é" * k for k in steps] and rows.state["heard"] == ["é" * (k - 1) for k in steps]
        assert rows.thought == ["so"] * 14 and rows.log_probs.lengths.tolist() == steps


class Words(gym.Space):
    def sample(self, mask=None):
        return "word"


class Showing(gym.Env):
    action_space = spaces.Text(3)

    def __init__(self, space, *shown):
        self.observation_space, self.shown = space, shown

    def reset(self, *, seed=None, options=None):
        return self.shown[0], {}

    def step(self, action):
        return self.shown[-1], 0, False, False, {}


def both(env):
    return [StepBatch.stack(GymStepper([env, env])), StepBatch.cat(VectorStepper([env], lambda _: "go", n=2))]


def test_any_space_of_strings_is_text():
    for rows in both(Showing(Words(), "a", "b")):
        assert (rows.state, rows.next_state) == (["a", "b"], ["b", "b"])


def test_a_stacked_sequence_of_dicts():
    space = spaces.Sequence(spaces.Dict(n=spaces.Discrete(9), at=ITEM), stack=True)
    for rows in both(Showing(space, {"n": [], "at": []}, {"n": [1, 2], "at": np.ones((2, 2))})):
        assert rows.state["n"].tolist() == [[], [1, 2]] and rows.state["at"].values.dtype == torch.float32


@pytest.mark.parametrize(
    ("space", "shown", "message"),
    [
        (ITEM, [np.ones(2), np.ones(3)], r"state has shape \(3,\), but its space says \(2,\)"),
        (spaces.Text(3), [b"a"], "state is of type bytes, but its space says text"),
        (spaces.Text(3), ["\ud800"], "'state' cannot be stored as UTF-8"),
        (spaces.Sequence(ITEM), [np.ones((1, 3))], r"state has shape \(1, 3\)"),
        (spaces.Sequence(spaces.Discrete(3)), [(0.5,)], "cannot hold"),
        (spaces.Sequence(spaces.Discrete(3)), [1], "its space is a Sequence"),
        (spaces.Sequence(spaces.Text(3)), [()], "a Sequence space needs numbers"),
        (spaces.Sequence(spaces.Dict(a=ITEM)), [()], "needs stack=True"),
    ],
)
def test_what_does_not_fit_its_space(space, shown, message):
    for pipe in (GymStepper([Showing(space, *shown)]), VectorStepper([Showing(space, *shown)], n=1)):
        with pytest.raises((TypeError, ValueError), match=message):
            list(pipe)


@pytest.mark.parametrize(("answer", "message"), [([1], "of type int, where text"), (["a", "b"], "2 rows")])
def test_an_action_that_is_not_the_text_of_each_env(answer, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(VectorStepper([Showing(Words(), "a")], lambda _: answer, n=1))


@pytest.mark.parametrize("name", ["single", "list", "same step"])
def test_a_run_resumes(name):
    def rows(batches):
        return list(StepBatch.cat(batches).drop("episode_id"))

    def make():
        return data_loader(STEPPERS[name](None).nstep(2).firstlast().batch_steps(4))

    first, second = make(), make()
    start = next(iter(first))
    second.load_state_dict(first.state_dict())
    assert rows([start, *second]) == rows(make())


def test_evaluation():
    assert (
        evaluate(Echo, lambda state: {"say": "a", "picks": [[1]] * len(state["heard"])}, 3)["return"].tolist()
        == [3] * 3
    )


def test_minigrid_through_two_workers_into_a_directory(tmp_path):
    buffer = ReplayBuffer(2000, tmp_path)
    steps = VectorStepper(MINIGRID, num_envs=2, seed=0, n=600, info_keys=[])
    list(data_loader(steps.nstep(3).firstlast(0.5).sink(buffer), num_workers=2))
    rows = ReplayBuffer.open(tmp_path)[:]
    assert len(rows) == 600 and len(set(rows.state["mission"])) > 2 and len(set(rows.proc_id.tolist())) == 2
    for env_id in range(2):
        own, env = rows[rows.env_id == env_id], gym.make(MINIGRID)
        state, _ = env.reset(seed=env_seed(0, env_id))
        for row in own:
            assert row.state["mission"] == row.next_state["mission"] == state["mission"]
            assert np.array_equal(row.state["image"], state["image"])
            state, _, terminated, truncated, _ = env.step(int(row.action))
            if terminated or truncated:
                state, _ = env.reset()
