import time

import pytest
import torch

from fastrl_lite import RayCollector, VectorStepper

pytestmark = pytest.mark.usefixtures("cluster")


def test_weights_that_change_after_the_actors_started_are_an_error(monkeypatch):
    net, now = torch.nn.Linear(3, 1), time.monotonic
    with RayCollector(VectorStepper("Pendulum-v1", lambda state: net(state), n=8, rollout_len=2), 1) as collector:
        assert list(collector)
        items = iter(collector)
        next(items)
        net.bias.data.add_(1)
        with monkeypatch.context() as patch, pytest.raises(ValueError, match="SyncedPolicy"):
            patch.setattr(time, "monotonic", lambda: now() + 1)
            next(items)
        with pytest.raises(ValueError, match="SyncedPolicy"):
            list(collector)
