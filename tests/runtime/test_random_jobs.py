"""Any source, pipes and sampler together give the same rows when they are resumed again and again as when not.

Each part is held to a naive loop in its own tests, and `test_random_chains.py` does so for whole chains of windows.
"""

import functools
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from ragged_rows import episode
from toy_envs import Count, collect, single_stepper, vector_stepper
from toy_games import Visits

import fastrl_lite as fl
from fastrl_lite.data.tree import flatten

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:RowGrouper dropped")


class Steered(Count):
    """It has goals, text and a sequence, and pays the action."""

    action_space = gym.spaces.Box(-1, 1, (1,))
    observation_space = gym.spaces.Dict(
        achieved_goal=Count.observation_space,
        desired_goal=Count.observation_space,
        mission=gym.spaces.Text(9),
        seen=gym.spaces.Sequence(gym.spaces.Discrete(9), stack=True),
    )

    def observe(self):
        goals = {"achieved_goal": super().observe(), "desired_goal": np.float32(2)}
        return goals | {"mission": f"go {self.k}", "seen": np.arange(self.k)}

    def step(self, action):
        observation, _, terminated, truncated, _ = super().step(action)
        return observation, float(action[0]), terminated, truncated, {}


def critic(state):
    """The first number of any state."""
    (_, column), *_ = (pair for pair in flatten(state) if not isinstance(pair[1], list))
    return (column.lengths if isinstance(column, fl.Ragged) else column).float()


def noisy(noise):
    agent = fl.StepFieldSelector(fl.AgentBase(lambda state: critic(state)[:, None].sin()), field="next_state")
    return fl.AgentHead(fl.ActionClip(noise(fl.SimpleModelRunner(agent), 0.5)))


def steered(stepper, noise):
    envs = [functools.partial(Steered, [4, 2], "terminated"), functools.partial(Steered, 5)]
    return stepper(envs, 14, noisy(noise), seed=0, random_steps=5)


def logged():
    return fl.StepBatch.cat([episode(length, number) for number, length in enumerate([4, 1, 6, 3, 5])])


SOURCES = {
    "single": lambda: steered(single_stepper, fl.NormalExploration),
    "vector": lambda: steered(vector_stepper, fl.OrnsteinUhlenbeck),
    "game": lambda: fl.VectorStepper(Visits, num_envs=2, seed=0, n=32, rollout_len=3),
    "dataset": lambda: fl.DatasetReader(logged().drop("next_state"), 3),
}
PIPES = [
    lambda pipe: pipe.returns_to_go(0.9),
    lambda pipe: pipe.scale_rewards(),
    lambda pipe: pipe.batch_steps(4).gae(critic),
    lambda pipe: (
        pipe.batch_steps(6)
        .map(lambda rows: rows.replace(log_prob=-rows.step_n.float()))
        .vtrace(critic, lambda state, _: -critic(state))
    ),
    lambda pipe: pipe.on_episode(len, in_workers=True),
    lambda pipe: pipe.group_rows("episode_id", 1),
]
SAMPLERS = [
    lambda: None,
    fl.PrioritizedSampler,
    fl.EpochSampler,
    lambda: fl.SequenceSampler(2, pad=True, before=1),
    lambda: fl.NStepSampler(2, base=fl.PrioritizedSampler()),
    lambda: fl.HindsightSampler(lambda achieved, desired, info: achieved == desired, None),
]


def build(seed, buffers):
    """`buffers` are made on the first call, and handed in again at a resume."""
    rng = random.Random(seed)
    name = list(SOURCES)[seed % len(SOURCES)]
    pipe = SOURCES[name]()
    if workers := rng.choice([0, 0, 0, 2]):
        pipe = fl.data_loader(pipe, workers)
    if name in ("single", "vector") and rng.random() < 0.3:
        pipe = pipe.rollouts(5)
    for add in rng.sample(PIPES, rng.randint(0, 2)):
        pipe = add(pipe)
    if rng.random() < 0.3:
        return fl.data_loader(pipe.group_rows("step_n", 2))
    if not buffers:
        make_sampler = rng.choice(SAMPLERS if name in ("single", "vector") else SAMPLERS[:-1])
        buffers += [fl.ReplayBuffer(size, sampler=make_sampler(), seed=size) for size in (9, 40)]
    sampled = fl.Mixture(buffers, [1, 2]) if seed % 3 == 0 else buffers[0]
    return fl.data_loader(pipe.sink(buffers[0]).sink(buffers[1]).replay(sampled, 3, samples_per_insert=1.5, warmup=4))


def rows_of(items):
    return list(collect(items).drop("episode_id", "proc_id"))


@pytest.mark.parametrize("seed", range(48))
def test_resumes_change_no_row(seed):
    torch.manual_seed(seed)
    expected = rows_of(build(seed, []))
    rng, buffers, seen = random.Random(seed), [], []
    loader = build(seed, buffers)
    items = iter(loader)
    while (item := next(items, None)) is not None:
        seen.append(item)
        if rng.random() < 0.3:
            state = loader.state_dict()
            loader.close()
            buffers[:] = [fl.ReplayBuffer.from_state_dict(buffer.state_dict()) for buffer in buffers]
            loader = build(seed, buffers)
            loader.load_state_dict(state)
            items = iter(loader)
    assert rows_of(seen) == expected and len(expected) > 8
