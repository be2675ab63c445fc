import functools
import subprocess

import pytest
import torch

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
    from servers import unavailable  # late, so that pytest loads it as a plugin first

    (mount := tmp_path / "mount").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", mount], capture_output=True).returncode:
        unavailable("mounting a small tmpfs needs root on Linux")
    yield mount
    subprocess.run(["umount", "--lazy", mount], check=True)
