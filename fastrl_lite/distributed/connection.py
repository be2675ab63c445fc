"""All access to Ray goes through here, since most of its calls would start a cluster if none were connected."""

import os
from typing import Any

from fastrl_lite._optional import require

_connected_pid: int | None = None  # the process that has used Ray; a forked child only seems to be connected


def connected_ray() -> Any:
    """The `ray` module, once the user has connected it."""
    global _connected_pid
    ray = require("ray", "ray")
    if not ray.is_initialized():
        raise RuntimeError("Ray is not running in this process, and fastrl_lite never starts it: call ray.init() first")
    if _connected_pid not in (None, os.getpid()):
        raise RuntimeError("Ray cannot be used in a forked process, such as a DataLoader's worker: use RayCollector")
    _connected_pid = os.getpid()
    return ray


def this_node() -> str:
    return connected_ray().get_runtime_context().get_node_id()
