"""A real disk that fills up."""

import ctypes
import shutil
import subprocess

import pytest
from processes import run_together


def on_small_disk(directory, work, megabytes=1):
    """Run `work` in a child that alone sees a disk of that size at `directory`."""
    new_mount_namespace = 0x20000
    probe = ["unshare", "--mount", "mount", "-t", "tmpfs", "tmpfs", directory]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this user cannot have a mount namespace")

    def child():
        assert ctypes.CDLL(None).unshare(new_mount_namespace) == 0
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", directory], check=True)
        work()

    run_together(child)
