"""A real disk that fills up."""

import contextlib
import subprocess

from processes import run_together


@contextlib.contextmanager
def mounted(directory, megabytes):
    """Gives `directory` with a disk of that size on it, or None for a user who cannot mount one."""
    command = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", directory]
    if subprocess.run(command, capture_output=True).returncode:
        yield None
        return
    try:
        yield directory
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


@contextlib.contextmanager
def required(directory, megabytes=1):
    from servers import unavailable  # late, so that pytest loads it as a plugin first

    with mounted(directory, megabytes) as disk:
        if disk is None:
            unavailable("mounting a small tmpfs needs root on Linux")
        yield disk


def on_small_disk(directory, work, megabytes=1):
    """Run `work` in a child, where a crash is only a failure, with a disk of that size at `directory`."""
    with required(directory, megabytes):
        run_together(work)
