"""tools/offline, and the library in a process that has no Ray running."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from servers import unavailable

LAUNCHER = Path(__file__).resolve().parents[2] / "tools" / "offline"
WITHOUT_INIT = """
import sys
from fastrl_lite import QueueStorage, RayCollector, VectorStepper
assert "ray" not in sys.modules
steps = VectorStepper("CartPole-v1")
for build in (lambda: RayCollector(steps, 2), lambda: QueueStorage.get_wrapper(4, actor_name="queue")):
    try:
        build()
    except RuntimeError as error:
        print(error)
assert not sys.modules["ray"].is_initialized()
"""


def run(*command, **environment):
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_a_command_sees_only_loopback_and_keeps_its_exit_code():
    if (check := run(LAUNCHER, "--check")).returncode:
        unavailable(check.stderr.strip())
    script = '"$0" --inside && id -u && PATH=$PATH:/usr/sbin:/sbin ip -brief link show up && exit 7'
    done = run(LAUNCHER, "sh", "-c", script, LAUNCHER, FASTRL_LITE_OFFLINE="")
    user, *links = done.stdout.splitlines()
    assert (done.returncode, int(user), [link.split()[0] for link in links]) == (7, os.geteuid(), ["lo"])


def test_the_marker_is_needed_and_is_not_enough():
    unmarked = run(LAUNCHER, "--inside", FASTRL_LITE_OFFLINE="")
    assert unmarked.returncode == 1 and "tools/offline" in unmarked.stderr
    if any(name.startswith(("eth", "en")) for _, name in socket.if_nameindex()):
        assert run(LAUNCHER, "--inside", FASTRL_LITE_OFFLINE="1").returncode == 1


@pytest.mark.usefixtures("offline")
def test_the_library_neither_imports_nor_starts_ray_unasked():
    done = run(sys.executable, "-c", WITHOUT_INIT)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("call ray.init() first") == 2
