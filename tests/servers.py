"""Real servers for tests, on loopback and in temporary directories."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import pytest


def unavailable(reason):
    """A missing part skips a test for a user, and fails it in CI."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.01)


class RedisServer:
    """Set REDIS_SERVER to test another server of the same protocol."""

    def __init__(self, *options):
        program = shutil.which(os.environ.get("REDIS_SERVER", "redis-server"))
        if program is None:
            unavailable("redis-server is not installed")
        self.directory = tempfile.mkdtemp(prefix="redis-", dir="/tmp")  # socket paths must be short
        self.port, self.socket = free_port(), f"{self.directory}/socket"
        self.command = [program, "--bind", "127.0.0.1", "--port", str(self.port), "--unixsocket", self.socket]
        self.command += ["--dir", self.directory, "--save", "", *options]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self.command, stdout=subprocess.DEVNULL)
        wait_until(self._listening, "redis-server")

    def _listening(self):
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(self.socket) == 0

    def url(self):
        """A location that holds nothing yet."""
        return f"redis://127.0.0.1:{self.port}/0?name=test-{uuid.uuid4().hex}"

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        """Kill the server, and start it from what it last put on its disk."""
        self.kill()
        self.start()
        wait_until(self._has_loaded, "redis-server to load its data")

    def _has_loaded(self):
        with socket.socket(socket.AF_UNIX) as probe:
            probe.connect(self.socket)
            probe.sendall(b"PING\r\n")
            return not probe.recv(256).startswith(b"-LOADING")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
        shutil.rmtree(self.directory)


@pytest.fixture(scope="session")
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def offline():
    """For what may be started only under tools/offline."""
    tool = Path(__file__).resolve().parents[1] / "tools" / "offline"
    answer = subprocess.run([tool, "--inside"], capture_output=True, text=True)
    if answer.returncode:
        unavailable(answer.stderr.strip())
