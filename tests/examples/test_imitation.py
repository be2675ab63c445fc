"""examples/imitation.py learns to steer a drifting puck, whose speed shows only in two observations."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

pytestmark = pytest.mark.filterwarnings("error")
imitation = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "imitation.py")))


class Puck(gym.Env):
    """Actions and gusts push a puck with no friction. Each of 40 steps pays 1 if the puck is near the target."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))  # the way to the target
    action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.way, self.speed, self.steps = self.np_random.uniform(-1, 1, 2), np.zeros(2), 0
        return self.way.astype(np.float32), {}

    def step(self, action):
        self.speed = self.speed + 0.1 * action + self.np_random.normal(0, 0.004, 2)
        self.way, self.steps = self.way - self.speed, self.steps + 1
        return self.way.astype(np.float32), float(np.abs(self.way).max() < 0.1), False, self.steps == 40, {}


@pytest.fixture
def puck():
    gym.register("Puck-v0", Puck)
    yield "Puck-v0"
    del gym.registry["Puck-v0"]


def demonstrate(path, episodes):
    env, rows = Puck(), []
    for episode in range(episodes):
        (state, _), is_over = env.reset(seed=1000 + episode), False
        while not is_over:
            action = (state - 5 * env.speed).clip(-1, 1).astype(np.float32)
            next_state, reward, terminated, is_over, _ = env.step(action)
            rows.append((state, action, reward, next_state, terminated, is_over))
            state = next_state
    names = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    np.savez(path, **dict(zip(names, map(np.array, zip(*rows)))))


def test_the_policy_comes_near_its_demonstrations_and_a_later_run_needs_only_the_buffer(tmp_path, puck, capsys):
    demonstrate(tmp_path / "a.npz", 200)
    report = imitation.train(tmp_path / "a.npz", tmp_path / "buffer", puck, updates=1000)
    assert report.cloned_return > 0.9 * report.demonstrated_return > 28

    (tmp_path / "a.npz").unlink()
    imitation.main(str(tmp_path / "a.npz"), str(tmp_path / "buffer"), puck, updates=1)
    printed = {line[:20].strip(): float(line[20:]) for line in capsys.readouterr().out.splitlines()[:-1]}
    assert printed["cloned return"] < 0.3 * printed["demonstrated return"]
    assert printed["held-out loss"] > 2 * report.held_out_loss
