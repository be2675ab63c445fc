"""An env whose observations and actions are of any space, and whose render tells the step."""

import functools

import gymnasium as gym
import numpy as np


class Noise(gym.Env):
    """Random observations; episodes of `length` steps that terminate and truncate in turn. Step k renders as 10k."""

    render_mode = "rgb_array"

    def __init__(self, observation_space, action_space=None, length=3):
        self.observation_space, self.action_space = observation_space, action_space or gym.spaces.Discrete(3)
        self.observation_space.seed(0)
        self.length, self.episode = length, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.k, self.episode = 0, self.episode + 1
        return self.observation_space.sample(), {"lives": 9}

    def step(self, action):
        self.k += 1
        done, odd = self.k == self.length, self.episode % 2 == 1
        return self.observation_space.sample(), self.k / 10, done and odd, done and not odd, {"lives": 9 - self.k}

    def render(self):
        return np.full((32, 40, 3), (10 * self.k, 0, 200), np.uint8)


def noise(*args, **kwargs):
    return functools.partial(Noise, *args, **kwargs)


def pixels(*shape):
    return gym.spaces.Box(0, 255, shape, np.uint8)
