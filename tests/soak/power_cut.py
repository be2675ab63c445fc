"""A simulated power cut: of all that changed in a directory since its last flush, any part reaches the disk."""

import contextlib
import mmap
import os
from pathlib import Path
from unittest import mock

import numpy as np


def image_of(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@contextlib.contextmanager
def watching_syncs(directory):
    """Gives an image of the directory that has each file as it was at its last `fsync`, and no other."""
    image, fsync = {}, os.fsync

    def note(descriptor):
        fsync(descriptor)
        for path in Path(directory).iterdir():
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(path.stat(), os.fstat(descriptor)):
                    image[path.name] = path.read_bytes()

    with mock.patch("os.fsync", note):
        yield image


def write_after_cut(directory, flushed, latest, rng):
    """`flushed` and `latest` are images. Each page is as in one or the other, and so is each file's size."""
    directory.mkdir()
    share_kept = rng.choice([0, 0.5, 0.9, 0.99])
    for name in sorted(flushed.keys() | latest.keys()):
        old, new = flushed.get(name), latest.get(name)
        if name.endswith((".json", ".sampler", ".new")):  # these are synced, and then renamed into place
            if new is not None:
                (directory / name).write_bytes(new)
            continue
        if old is None or new is None:  # made or removed since
            if (rng.random() < share_kept) == (new is None):
                continue
            old, new = old or b"", new or old or b""
        data = bytearray(old.ljust(len(new), b"\0"))
        for start in np.flatnonzero(rng.random(len(new) // mmap.PAGESIZE + 1) < share_kept) * mmap.PAGESIZE:
            data[start : start + mmap.PAGESIZE] = new[start : start + mmap.PAGESIZE]
        (directory / name).write_bytes(data if rng.random() < 0.7 else data[: len(old)])
