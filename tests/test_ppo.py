"""examples/ppo.py learns, in each of its forms."""

import functools
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fastrl_lite import VectorStepper

ppo = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / "ppo.py")))


def test_it_learns_cartpole_in_workers_and_shows_its_curve(capsys):
    ppo.main(steps=4 * ppo.ROLLOUT, workers=2)
    *curve, report = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in curve] == ["2,048", "4,096", "6,144", "8,192"]
    assert float(re.match(r"mean greedy return ([\d.]+) over 100 fresh", report)[1]) > 100  # random actions give 22


@pytest.mark.parametrize(("env", "hidden", "recurrent"), [("Pendulum-v1", False, False), ("CartPole-v1", True, True)])
def test_the_learner_sees_the_probabilities_that_the_actor_had(env, hidden, recurrent):
    envs = functools.partial(ppo.make_env, env, hidden)
    agent, _ = ppo.train(envs, ppo.ROLLOUT, recurrent=recurrent)
    (rollout,) = VectorStepper(envs, agent, num_envs=3, memory=agent.initial_memory).rollouts(120, count=1)
    (runs,) = rollout.minibatches(120, length=ppo.RUN_LENGTH)
    features = agent.read(runs.state, runs.memory[:, 0].contiguous() if recurrent else None)
    log_prob = agent.choices(features).log_prob(runs.action)
    torch.testing.assert_close(log_prob[runs.sample_mask], runs.log_prob[runs.sample_mask])
    assert runs.state.shape[-1] == (2 if hidden else 3)
