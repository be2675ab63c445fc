import functools
import gc
import multiprocessing
import signal

import pytest
import torch
from small_disk import required

from fastrl_lite import ReplayBuffer

pytest_plugins = ["servers", "postgres_server"]

torch.set_num_threads(1)
multiprocessing.get_start_method()  # which fixes the default, where importing TorchRL would make it spawn
# A shell starts a background job with Ctrl-C ignored, and many tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection():
    gc.disable()


def pytest_collection_finish():
    """The tests import millions of objects, which each collection would walk, and so copy in every forked worker."""
    gc.freeze()
    gc.enable()


@pytest.fixture(params=["memory", "shared", "memmap", "redis"])
def make_buffer(request, tmp_path):
    """Builds a buffer on each back end in turn. Within a test, a location stays the same."""
    place = {"shared": request.param == "shared"}
    if request.param in ("memmap", "redis"):
        stored = request.getfixturevalue("redis_server").url() if request.param == "redis" else tmp_path / "buffer"
        place = {"location": stored}
    return functools.partial(ReplayBuffer, **place)


@pytest.fixture(params=["memory", "memmap", "redis", "dedupe", "view"])
def holding(request, tmp_path):
    """Builds a buffer of some rows on each back end in turn, or a view of them among others."""

    def build(rows, sampler=None, capacity=None):
        capacity = capacity or len(rows)
        if request.param == "view":
            whole = ReplayBuffer(2 * capacity)
            for row in rows:
                whole.extend([row.replace(episode_id=-5), row])
            return whole.view(rows.episode_id, sampler=sampler, seed=0)
        location = None if request.param == "memory" else tmp_path / "buffer"
        if request.param == "redis":
            location = request.getfixturevalue("redis_server").url()
        frames = "dedupe" if request.param == "dedupe" else None
        buffer = ReplayBuffer(capacity, location, sampler=sampler, seed=0, frames=frames)
        buffer.extend(rows)
        return buffer

    return build


@pytest.fixture
def small_disk(tmp_path):
    (tmp_path / "mount").mkdir()
    with required(tmp_path / "mount") as disk:
        yield disk
