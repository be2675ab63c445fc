"""examples/dqn.py learns, and goes on after a kill as if there had been none."""

import os
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from fastcore.script import CliError

from fastrl_lite import ReplayBuffer

SCRIPT = Path(__file__).parents[2] / "examples" / "dqn.py"
pytestmark = pytest.mark.filterwarnings("error")
dqn = SimpleNamespace(**runpy.run_path(str(SCRIPT)))

LEARNED, TARGET = 150, 250  # random actions return about 22, and these seeds under 100 before training
NEVER = 501  # above the highest return


def saved(directory):
    return torch.load(directory / "checkpoint.pt")


def kill_after_first_checkpoint(directory, workers):
    flags = ["--checkpoint", str(directory), "--workers", str(workers), "--target", str(NEVER)]
    process = subprocess.Popen([sys.executable, "-W", "error::UserWarning", SCRIPT, *flags], start_new_session=True)
    try:
        while not (directory / "checkpoint.pt").exists():
            assert process.poll() is None
            time.sleep(0.01)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)  # its workers too
    assert process.wait() == -signal.SIGKILL
    return saved(directory)


def assert_parts_agree(state):
    buffer, evaluations = ReplayBuffer.from_state_dict(state["buffer"]), len(state["curve"])
    updates = evaluations * dqn.EVALUATE_EVERY
    assert state["optimizer"]["state"][0]["step"] == updates
    assert state["policy"]["model_version"] == updates // dqn.PUBLISH_EVERY
    torch.testing.assert_close(state["policy"]["weights"], state["actor"], rtol=0, atol=0)
    assert buffer.total_added == state["curve"][-1][0] == len(buffer)
    assert buffer.sampler.beta > 0.4
    assert buffer.sample(256).sample_weight.std() > 0.01  # equal priorities would give equal weights
    rows = buffer[:]
    assert 0 < rows.model_version.max() <= state["policy"]["model_version"]
    assert len(rows.env_id.unique()) == dqn.NUM_ENVS
    for env in range(dqn.NUM_ENVS):  # no step is lost or repeated, and no episode is cut short
        own = rows[rows.env_id == env]
        same_episode = own.episode_n.diff() == 0
        assert (own.step_n.diff()[same_episode] == 1).all()
        assert (own.episode_n.diff()[~same_episode] == 1).all()
        assert (own.terminated | own.truncated)[:-1][~same_episode].all()


def test_it_learns_and_stops_at_the_target(capsys):
    dqn.main(seed=1, target=TARGET, max_steps=30_000)
    report = r"mean greedy return ([\d.]+) over 100 fresh episodes, (\d+) steps, [\d.]+ seconds\n"
    score, steps = re.fullmatch(report, capsys.readouterr().out).groups()
    assert float(score) > LEARNED
    assert int(steps) < 30_000


def test_evaluation_does_not_flatter_a_policy_that_always_pushes_left():
    assert 8 < dqn.score(lambda state: torch.tensor([1.0, 0.0]).expand(len(state), 2), seed=0) < 11


def test_a_killed_run_ends_exactly_as_an_unbroken_one(tmp_path, capsys):
    killed = kill_after_first_checkpoint(tmp_path / "killed", workers=0)
    assert_parts_agree(killed)
    steps = killed["curve"][-1][0]

    for name in ("killed", "unbroken"):
        dqn.train(checkpoint=tmp_path / name, target=NEVER, max_steps=steps + 1)
    assert f"resuming at {steps} steps" in capsys.readouterr().out
    resumed, expected = saved(tmp_path / "killed"), saved(tmp_path / "unbroken")
    assert_parts_agree(resumed)
    assert resumed["curve"] == expected["curve"]
    assert resumed["curve"][:-1] == killed["curve"]
    for part in ("actor", "target_q", "policy"):
        torch.testing.assert_close(resumed[part], expected[part], rtol=0, atol=0)


def test_a_killed_run_with_workers_goes_on_and_learns(tmp_path):
    killed = kill_after_first_checkpoint(tmp_path, workers=2)
    assert_parts_agree(killed)

    _, curve = dqn.train(workers=2, checkpoint=tmp_path, target=NEVER, max_steps=killed["curve"][-1][0] + 1)
    assert curve[:-1] == killed["curve"]
    assert_parts_agree(saved(tmp_path))

    q, _ = dqn.train(workers=2, checkpoint=tmp_path, target=TARGET, max_steps=30_000)
    assert dqn.score(q, seed=1_000) > LEARNED


def test_a_save_that_is_cut_short_leaves_the_last_checkpoint(tmp_path):
    class Interruption:
        def __reduce__(self):
            raise KeyboardInterrupt

    dqn.save(tmp_path, {"flags": "old"})
    with pytest.raises(KeyboardInterrupt):
        dqn.save(tmp_path, {"flags": "new", "rest": Interruption()})
    assert dqn.load(tmp_path, "old") == {"flags": "old"}
    dqn.save(tmp_path, {"flags": "new"})
    assert dqn.load(tmp_path, "new") == {"flags": "new"}


def test_a_checkpoint_of_another_run_is_refused(tmp_path):
    dqn.save(tmp_path, {"flags": "--seed 0 --workers 0"})
    with pytest.raises(CliError, match="with --seed 0 --workers 0, not --seed 1 --workers 0"):
        dqn.train(seed=1, checkpoint=tmp_path)
