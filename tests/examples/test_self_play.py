"""examples/self_play.py learns tic-tac-toe from both seats."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import torch

self_play = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "self_play.py")))


def test_it_rarely_loses_to_a_random_player_from_either_seat(capsys):
    self_play.main(updates=2_000, games=300)
    results = re.findall(r"won ([\d.]+)% and lost ([\d.]+)% of 300 games", capsys.readouterr().out)
    assert len(results) == 2 and all(float(won) > 75 and float(lost) < 5 for won, lost in results)


def test_a_random_player_scores_as_theory_says():
    """Between random players, the first wins 58.5% of the games and the second 28.8%."""
    torch.manual_seed(0)
    won, lost = self_play.play_random(lambda state: torch.rand(state["action_mask"].shape), seat=1, games=500)
    assert abs(won - 0.288) < 0.07 and abs(lost - 0.585) < 0.07
