import functools

import pytest
import torch
from small_disk import required

from fastrl_lite import ReplayBuffer

pytest_plugins = ["servers", "postgres_server"]

torch.set_num_threads(1)


@pytest.fixture(params=["memory", "shared", "memmap", "redis"])
def make_buffer(request, tmp_path):
    """Builds a buffer on each back end in turn. Within a test, a location stays the same."""
    place = {"shared": request.param == "shared"}
    if request.param in ("memmap", "redis"):
        stored = request.getfixturevalue("redis_server").url() if request.param == "redis" else tmp_path / "buffer"
        place = {"location": stored}
    return functools.partial(ReplayBuffer, **place)


@pytest.fixture
def small_disk(tmp_path):
    (tmp_path / "mount").mkdir()
    with required(tmp_path / "mount") as disk:
        yield disk
