"""A simulated power cut: of all that changed in a directory since its last flush, any part reaches the disk."""

import mmap

import numpy as np


def image_of(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def write_after_cut(directory, flushed, latest, rng):
    """`flushed` and `latest` are images. Each page is as in one or the other, and so is each file's size."""
    directory.mkdir()
    share_kept = rng.choice([0, 0.5, 0.9, 0.99])
    for name in sorted(flushed.keys() | latest.keys()):
        old, new = flushed.get(name), latest.get(name)
        if old is None or new is None:  # made or removed since
            if (rng.random() < share_kept) == (new is None):
                continue
            old, new = old or b"", new or old
        if name.endswith((".json", ".sampler")):  # these are synced, and then renamed into place
            (directory / name).write_bytes(new)
            continue
        data = bytearray(old.ljust(len(new), b"\0"))
        for start in np.flatnonzero(rng.random(len(new) // mmap.PAGESIZE + 1) < share_kept) * mmap.PAGESIZE:
            data[start : start + mmap.PAGESIZE] = new[start : start + mmap.PAGESIZE]
        (directory / name).write_bytes(data if rng.random() < 0.7 else data[: len(old)])
