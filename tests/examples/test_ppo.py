"""examples/ppo.py learns, in each of its forms."""

import functools
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from toy_games import Visits

from fastrl_lite import VectorStepper, evaluate

pytestmark = pytest.mark.filterwarnings("error")
ROOT = Path(__file__).parents[2]
ppo = SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "ppo.py")))
SPREAD = "mpe2.simple_spread.simple_spread"


def test_it_learns_cartpole_in_workers_and_shows_its_curve(capsys):
    ppo.main(steps=4 * ppo.ROLLOUT, workers=2)
    *curve, report = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in curve] == ["2,048", "4,096", "6,144", "8,192"]
    assert float(re.match(r"mean greedy return ([\d.]+) over 100 fresh", report)[1]) > 100  # random actions give 22


def test_two_ranks_learn_under_torchrun_and_end_with_equal_weights():
    offline = ROOT / "tools" / "offline"  # torchrun's store listens on every interface
    if (answer := subprocess.run([offline, "--check"], capture_output=True, text=True)).returncode:
        pytest.skip(answer.stderr.strip())
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    example = [ROOT / "examples" / "ppo.py", "--steps", str(4 * ppo.ROLLOUT)]
    command, env = [offline, *torchrun, f"--master-port={port}", *example], os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    run = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    first, second = re.search(r"weights by rank: (\w+) (\w+)\n", run.stdout).groups()
    assert first == second
    assert float(re.search(r"mean greedy return ([\d.]+)", run.stdout)[1]) > 100


class FlatVisits(Visits):
    """Its higher actions pay more."""

    state_space = gym.spaces.Box(-np.inf, np.inf, (1,))

    def observation_space(self, agent):
        return gym.spaces.Box(-np.inf, np.inf, (1,))

    def observe(self, agents):
        observations, infos = super().observe(agents)
        return {agent: state[None] % 100 for agent, state in observations.items()}, infos


def test_agents_that_come_and_go_learn_a_shared_policy():
    agent, _ = ppo.train(FlatVisits, 4 * ppo.ROLLOUT)
    best, random = (evaluate(FlatVisits, lambda state, a=a: a, 100, num_envs=100)["return"].mean() for a in (4, 2))
    assert ppo.score(agent, FlatVisits, seed=1) > (best + random) / 2


def test_a_games_critic_is_centralized_and_its_loss_compiles():
    agent, _ = ppo.train(FlatVisits, ppo.ROLLOUT, recurrent=True)
    steps = VectorStepper(FlatVisits, agent, memory=agent.initial_memory, global_state=True)
    (rollout,) = steps.rollouts(22, count=1).gae(agent.value)
    torch.testing.assert_close(rollout.value, agent.value(rollout.state, rollout.memory, rollout.global_state)[:, 0])
    (runs,) = rollout.minibatches(count=1, length=3, cross_episodes=True)
    loss = torch.compile(agent.loss, fullgraph=True, backend="eager")
    torch.testing.assert_close(loss(runs), agent.loss(runs))
    assert loss(runs.replace(global_state=runs.global_state + 100)) != loss(runs)


@pytest.mark.parametrize(
    ("env", "hidden", "recurrent", "width"),
    [("Pendulum-v1", False, False, 3), ("CartPole-v1", True, True, 2), (SPREAD, False, True, 18)],
)
def test_the_learner_sees_the_probabilities_that_the_actor_had(env, hidden, recurrent, width):
    envs = functools.partial(ppo.make_env, env, hidden)
    agent, _ = ppo.train(envs, ppo.ROLLOUT, recurrent=recurrent)
    (rollout,) = VectorStepper(envs, agent, num_envs=3, memory=agent.initial_memory).rollouts(120, count=1)
    (runs,) = rollout.minibatches(count=1, length=ppo.SEQUENCE_LENGTH, cross_episodes=True)
    features = agent.unroll(runs) if recurrent else agent.encode(runs.state, None)
    log_prob = agent.distribution(features).log_prob(runs.action)
    torch.testing.assert_close(log_prob[runs.sample_mask], runs.log_prob[runs.sample_mask])
    assert runs.state.shape[-1] == width
