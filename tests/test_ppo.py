"""examples/ppo.py learns, in each of its forms."""

import functools
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from toy_games import Visits

from fastrl_lite import VectorStepper, evaluate

pytestmark = pytest.mark.filterwarnings("error")
ppo = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / "ppo.py")))
SPREAD = "mpe2.simple_spread.simple_spread"


def test_it_learns_cartpole_in_workers_and_shows_its_curve(capsys):
    ppo.main(steps=4 * ppo.ROLLOUT, workers=2)
    *curve, report = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in curve] == ["2,048", "4,096", "6,144", "8,192"]
    assert float(re.match(r"mean greedy return ([\d.]+) over 100 fresh", report)[1]) > 100  # random actions give 22


class FlatVisits(Visits):
    """Its higher actions pay more."""

    def observation_space(self, agent):
        return gym.spaces.Box(-np.inf, np.inf, (1,))

    def observe(self, agents):
        observations, infos = super().observe(agents)
        return {agent: state[None] % 100 for agent, state in observations.items()}, infos


def test_agents_that_come_and_go_learn_a_shared_policy():
    agent, _ = ppo.train(FlatVisits, 4 * ppo.ROLLOUT)
    best, random = (evaluate(FlatVisits, lambda state, a=a: a, 100, num_envs=100)["return"].mean() for a in (4, 2))
    assert ppo.score(agent, FlatVisits, seed=1) > (best + random) / 2


@pytest.mark.parametrize(
    ("env", "hidden", "recurrent", "width"),
    [("Pendulum-v1", False, False, 3), ("CartPole-v1", True, True, 2), (SPREAD, False, True, 18)],
)
def test_the_learner_sees_the_probabilities_that_the_actor_had(env, hidden, recurrent, width):
    envs = functools.partial(ppo.make_env, env, hidden)
    agent, _ = ppo.train(envs, ppo.ROLLOUT, recurrent=recurrent)
    (rollout,) = VectorStepper(envs, agent, num_envs=3, memory=agent.initial_memory).rollouts(120, count=1)
    (runs,) = rollout.minibatches(120, length=ppo.RUN_LENGTH)
    features = agent.read(runs.state, runs.memory[:, 0].contiguous() if recurrent else None)
    log_prob = agent.choices(features).log_prob(runs.action)
    torch.testing.assert_close(log_prob[runs.sample_mask], runs.log_prob[runs.sample_mask])
    assert runs.state.shape[-1] == width
