"""examples/sac.py learns in a short run with hindsight, and runs without it."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.filterwarnings("error")
sac = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sac.py")))


def test_hindsight_finds_goals_that_chance_does_not():
    (*_, (steps, _, share_reached)) = sac.train("reach", 4_000, hindsight=True)
    assert steps == 4_000 and share_reached > 0.5
    assert (sac.evaluate(lambda: sac.make_env("reach"), None, 50, seed=0).end == "truncated").all()


def test_it_prints_its_curve_on_pendulum(capsys):
    sac.main(steps=2_000)
    assert re.match(r" *2,000 steps: mean greedy return +-\d+", capsys.readouterr().out)
