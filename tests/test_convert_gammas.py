import warnings

import pytest

from fastrl_lite import ReplayBuffer, VectorStepper
from fastrl_lite.commands.collect import collect
from fastrl_lite.commands.convert import convert


def test_convert_and_a_sink_warn_of_a_gamma_that_differs_from_collects(tmp_path):
    a, b, both = (str(tmp_path / name) for name in ("a", "b", "both"))
    ReplayBuffer(99, both).close()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*gamma")
        collect("CartPole-v1", 10, a, nsteps=3, gamma=0.99)
        collect("CartPole-v1", 10, b, nsteps=3, gamma=0.5)
        convert(a, both)
        convert(a, both)
    with pytest.warns(UserWarning, match="gamma 0.99 and with gamma 0.5") as caught:
        convert(b, both)
    assert len(caught) == 1
    with pytest.warns(UserWarning, match="gamma 0.5 and with gamma 0.9,"), ReplayBuffer(99, both) as buffer:
        VectorStepper("CartPole-v1", n=5).nstep(2).firstlast(0.9).sink(buffer).run()


def test_collect_warns_of_another_gamma_once(tmp_path):
    collect("CartPole-v1", 10, str(tmp_path), nsteps=3, gamma=0.99, capacity=99)
    with pytest.warns(UserWarning, match="gamma") as caught:
        collect("CartPole-v1", 10, str(tmp_path), nsteps=3, gamma=0.5)
    assert len(caught) == 1
