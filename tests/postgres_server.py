"""A real PostgreSQL server for tests, on loopback and in a temporary directory."""

import contextlib
import glob
import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest
from servers import free_port, unavailable, wait_until


class PostgresServer:
    password = "s3cret-pw"

    def __init__(self):
        initdb = max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None) or shutil.which("initdb")
        if initdb is None:
            unavailable("PostgreSQL is not installed")
        self.programs, self.port = Path(initdb).resolve().parent, free_port()
        self.directory = Path(tempfile.mkdtemp(prefix="postgres-", dir="/tmp"))
        (self.directory / "password").write_text(self.password)
        self.as_owner = {"cwd": self.directory, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            self.as_owner["user"] = "postgres"
            for path in (self.directory, self.directory / "password"):
                shutil.chown(path, "postgres")
        options = ["--username=tester", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C"]
        subprocess.run([initdb, "--no-sync", *options, "data"], check=True, **self.as_owner)
        self.start()

    def start(self):
        command = [self.programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F"]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self.as_owner)
        wait_until(self._ready, "PostgreSQL")

    def _ready(self):
        assert self.process.poll() is None, "PostgreSQL did not start"
        command = [self.programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(self.port), "-U", "tester"]
        return subprocess.run(command).returncode == 0

    def url(self):
        """A location that holds nothing yet: a schema of its own, which is far quicker to make than a database."""
        import psycopg

        base, name = f"postgresql://tester:{self.password}@127.0.0.1:{self.port}/postgres", f"test_{uuid.uuid4().hex}"
        with psycopg.connect(base, autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
        return f"{base}?options=-csearch_path%3D{name}"

    def kill(self):
        """End the server and all its connections at once, with no checkpoint. It recovers when started again."""
        with contextlib.suppress(ProcessLookupError):
            self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
        shutil.rmtree(self.directory)


@pytest.fixture(scope="session")
def postgres_server():
    with PostgresServer() as server:
        yield server
