"""Keeping the writers of a directory to one machine at a time.

On a network file system, `flock` may be local to each machine, and a mapped cursor always is. Writers on two machines
would then overwrite each other's rows in silence. So each handle that writes keeps an empty file in the directory,
named for its machine, and a thread touches that file every second. A handle that finds another machine's file watches
it: if it is touched, this handle is refused, and if not, its writer has ended and the file is removed.
"""

import functools
import hashlib
import os
import secrets
import socket
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

from fastrl_lite._files import File, reported
from fastrl_lite.errors import StorageError

BEAT_SECONDS = 1.0
# In beats. A writer that was stopped must claim again before another machine can have taken it for dead.
_VALID_BEATS, _WATCHED_BEATS, _LITTER_BEATS = 2, 4, 10

_claims: "weakref.WeakSet[MachineClaim]" = weakref.WeakSet()
_heart: threading.Thread | None = None


@functools.cache
def this_machine() -> str:
    """It names the running kernel, so containers that share locks and mappings count as one machine."""
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    return hashlib.sha256(boot_id.read_bytes() if boot_id.exists() else socket.gethostname().encode()).hexdigest()[:12]


class MachineClaim:
    """One handle's claim. Its file is `prefix`, the machine, a dash and a random name."""

    def __init__(self, prefix: Path) -> None:
        self._prefix = prefix
        self._directory = File(prefix.parent, os.O_RDONLY)  # so that the claim moves with it
        self._file: File | None = None
        self._process = 0
        self._valid_until = 0.0

    def hold(self) -> float:
        """Make sure of the claim, and return the `time.monotonic()` until which it is sure to hold."""
        if self._process != os.getpid() or not (time.monotonic() < self._valid_until or self.beat()):
            self._acquire()
        return self._valid_until

    def beat(self) -> bool:
        """False if the claim has been lost."""
        now, file = time.monotonic(), self._file
        with suppress(OSError):
            if file is not None and self._process == os.getpid():
                os.utime(file.descriptor)
                if os.fstat(file.descriptor).st_nlink:
                    self._valid_until = now + _VALID_BEATS * BEAT_SECONDS
                    return True
        return False

    def release(self) -> None:
        if self._file is not None:
            self._remove_file()
        self._file, self._valid_until = None, 0.0

    def _acquire(self) -> None:
        """Its own file comes first, so that of two machines that start at once, at least one sees the other."""
        self.release()
        path = Path(f"{self._prefix}{this_machine()}-{secrets.token_hex(4)}")
        file = File(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, self._directory)
        self._remove_file = weakref.finalize(self, _remove, path.name, self._directory, os.getpid())
        try:
            with reported(self._prefix.parent):
                self._outwait_other_machines(file)
        except BaseException:
            self._remove_file()
            raise
        self._file, self._process = file, os.getpid()
        self.beat()
        _keep_beating(self)

    def _outwait_other_machines(self, own: File) -> None:
        touched = self._list_claims()
        foreign = {name: at for name, at in touched.items() if this_machine() not in name}
        deadline = time.monotonic() + _WATCHED_BEATS * BEAT_SECONDS
        while foreign and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 4)
            os.utime(own.descriptor)
            latest = self._list_claims()
            if any(latest.get(name, at) != at for name, at in foreign.items()):
                raise StorageError(
                    f"another machine is writing to {self._prefix.parent}, and a directory takes writers from one "
                    "machine at a time. For several, use Redis: ReplayBuffer(capacity, 'redis://host:port')"
                )
            foreign = {name: at for name, at in foreign.items() if name in latest}
        now = touched.get(own.path.name, 0)
        for name, at in touched.items():
            if name in foreign or at < now - _LITTER_BEATS * BEAT_SECONDS:
                _remove(name, self._directory, os.getpid())

    def _list_claims(self) -> dict[str, float]:
        """When each was last touched. Each is opened, which makes a network file system ask its server."""
        touched = {}
        for name in os.listdir(self._directory.descriptor):
            if name.startswith(self._prefix.name):
                with suppress(StorageError), File(self._prefix.with_name(name), os.O_RDONLY, self._directory) as file:
                    touched[name] = os.fstat(file.descriptor).st_mtime
        return touched


def _remove(name: str, directory: File, process: int) -> None:
    if os.getpid() == process:  # a forked child must leave its parent's claim alone
        with suppress(OSError):
            os.unlink(name, dir_fd=directory.descriptor)


def _keep_beating(claim: MachineClaim) -> None:
    global _heart
    _claims.add(claim)
    if _heart is None or not _heart.is_alive():
        _heart = threading.Thread(target=_beat_all, name="fastrl_lite heartbeat", daemon=True)
        _heart.start()


def _beat_all() -> None:
    while True:
        time.sleep(BEAT_SECONDS)
        with suppress(RuntimeError):  # a claim was added meanwhile
            [claim.beat() for claim in list(_claims)]
