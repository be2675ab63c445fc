"""examples/offline.py clones a rule that balances the pole, and takes files without rewards or an env."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from toy_envs import collect

from fastrl_lite import VectorStepper

pytestmark = pytest.mark.filterwarnings("error")
offline = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "offline.py")))


def balance(state):
    return (state[:, 2] + 0.5 * state[:, 3] + 0.05 * state[:, 1] > 0).long()


def test_the_clone_comes_near_the_return_of_its_demonstrations(tmp_path):
    rows = collect(VectorStepper("CartPole-v1", balance, num_envs=10, seed=0, n=5000))
    theirs = {"observations": "state", "actions": "action", "rewards": "reward", "terminals": "terminated"}
    theirs |= {"timeouts": "truncated", "next_observations": "next_state"}
    np.savez(tmp_path / "a.npz", **{name: rows[field] for name, field in theirs.items()}, env_id=rows.env_id)
    report = offline.train(tmp_path / "a.npz", "CartPole-v1", updates=500)
    assert report.held_out_loss < 0.2 and report.cloned_return > 0.9 * report.demonstrated_return > 400


def test_it_regresses_on_named_columns_of_one_episode(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("x,torque,run\n" + "".join(f"{x},{x / 10},a\n" for x in range(20)))
    offline.main(str(tmp_path / "a.csv"), names='{"state": "x", "action": "torque", "episode_id": "run"}', updates=200)
    loss, _ = capsys.readouterr().out.splitlines()
    assert float(loss.removeprefix("training loss")) < 0.01
