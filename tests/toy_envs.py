"""Small envs whose right rows can be worked out by hand."""

import functools
import time

import gymnasium as gym
import numpy as np

import fastrl_lite.datapipes as dp
from fastrl_lite import GymStepper, GymTypeTransform, SimpleStep, StepBatch, TypeTransformer, VectorStepper


class Count(gym.Env):
    """Episode e starts at 100e. Step k gives 100e + k and reward k, and step `length` ends the episode."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (), np.float32)
    action_space = gym.spaces.Discrete(1000)

    def __init__(self, length, end="truncated", reward=None, delay=0):
        self.lengths = length if isinstance(length, list) else [length]
        self.end, self.reward, self.delay, self.episode, self.k = end, reward, delay, -1, 0

    def observe(self):
        return np.array(100 * self.episode + self.k, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.k = self.episode + 1, 0
        return self.observe(), {"mask": self.observe()}

    def step(self, action):
        if self.delay:
            time.sleep(self.delay)
        self.k += 1
        done = self.k == self.lengths[self.episode % len(self.lengths)]
        flags = done and self.end in ("terminated", "both"), done and self.end in ("truncated", "both")
        return self.observe(), self.reward or self.k, *flags, {"mask": self.observe()}


def count(*args, **kwargs):
    """A factory of `Count`."""
    return functools.partial(Count, *args, **kwargs)


def env_source(envs, cycles=None):
    pipe = dp.iter.MapToIterConverter(TypeTransformer(dp.map.Mapper(envs), [GymTypeTransform]))
    return dp.iter.InMemoryCacheHolder(pipe).cycle(cycles)


def single_stepper(envs, steps=None, agent=None, **options):
    """`steps` steps of each env, one at a time."""
    options = {"terminate_on_truncation": False, "seed_mode": "distinct"} | options
    return GymStepper(env_source(envs, steps), agent, **options)


def vector_stepper(envs, steps=None, agent=None, **options):
    """`steps` steps of each env, in batches."""
    return VectorStepper(envs, agent, n=steps and steps * len(envs), rollout_len=2, **options)


def collect(items):
    """All rows of a stream of steps or batches, as one batch."""
    return StepBatch.cat([StepBatch.stack([item]) if isinstance(item, SimpleStep) else item for item in items])


def table(rows, *fields):
    """Rows as tuples; by default (state, reward, next_state, discount)."""
    rows = rows if isinstance(rows, StepBatch) else collect(rows)
    return list(zip(*(rows[name].tolist() for name in fields or ("state", "reward", "next_state", "discount"))))


def by_env(rows, *fields):
    rows = rows if isinstance(rows, StepBatch) else collect(rows)
    return {env: table(rows[rows.env_id == env], *fields) for env in rows.env_id.unique().tolist()}


def assert_same_rows(got, expected, ignore=("proc_id",)):
    """Equal fields, dtypes, shapes and bits."""
    got, expected = (
        StepBatch({name: rows[name] for name in rows.fields if name not in ignore}).to_arrays()
        for rows in (got, expected)
    )
    assert set(got) == set(expected)
    for path, (array, dtype) in expected.items():
        assert (got[path][1], got[path][0].shape) == (dtype, array.shape), path
        assert got[path][0].tobytes() == array.tobytes(), path
