"""Kill two writers and a sampler at random moments. No acknowledged row may be lost, and none torn.

`make soak` runs this file; the tests run a short form of it.
"""

import mmap
import multiprocessing
import tempfile
import time

import numpy as np
import torch
from fastcore.script import call_parse
from processes import kill, start

from fastrl_lite import ReplayBuffer

CAPACITY, LARGEST_APPEND, MOST_ROWS = 2000, 40, 200_000_000


def rows_of(writer, serials):
    """Rows whose every byte follows from their writer and serial number."""
    frames = ((serials[:, None] + np.arange(3)) * 2 + writer)[..., None].repeat(200, -1)
    return {
        "writer": np.full(len(serials), writer),
        "state": frames[:, :2],
        "next_state": frames[:, 1:],
        "serial": serials,
    }


def check_whole(rows):
    for writer in (0, 1):
        own = rows[rows.writer == writer]
        for name, expected in rows_of(writer, own.serial.numpy()).items():
            assert np.array_equal(own[name], expected), f"a torn row, in {name}"
    assert ((rows.writer == 0) | (rows.writer == 1)).all(), "a torn row"


class Ledger:
    """What the writers have begun, and what `extend` has acknowledged, in memory that outlives them."""

    def __init__(self):
        self.begun = multiprocessing.RawArray("q", 2)
        self.acknowledged = np.frombuffer(mmap.mmap(-1, 2 * MOST_ROWS), bool).reshape(2, -1)

    def append(self, buffer, writer, count):
        serials = self.begun[writer] + np.arange(count)
        self.begun[writer] += count
        buffer.extend(rows_of(writer, serials))
        self.acknowledged[writer, serials] = True

    def check(self, buffer):
        due = [np.flatnonzero(self.acknowledged[writer, : self.begun[writer]]) for writer in (0, 1)]
        rows, total = buffer._ring.at_one_moment(
            lambda span: (buffer._read_positions(slice(None), span), span.end)
        )  # one moment for both
        check_whole(rows)
        assert sum(map(len, due)) <= total <= sum(self.begun), "the count of rows is off"
        assert len(rows) >= CAPACITY - LARGEST_APPEND, "more was evicted than one append replaces"
        for writer in (0, 1):
            serials = rows.serial[rows.writer == writer].numpy()
            assert (np.diff(serials) > 0).all(), "rows are repeated or out of order"
            # The ring evicts oldest first, so whatever came after this writer's oldest row is still there.
            if len(serials):
                assert np.isin(due[writer][due[writer] >= serials[0]], serials).all(), "an acknowledged row is lost"


def write(directory, ledger, writer, seed):
    buffer, rng = ReplayBuffer(CAPACITY, directory), np.random.default_rng(seed)
    while True:
        ledger.append(buffer, writer, int(rng.integers(1, LARGEST_APPEND)))


def sample(directory):
    buffer = ReplayBuffer.open(directory)
    while True:
        check_whole(buffer.sample(64))


def soak(directory, kills, frames, seed):
    """Returns the number of rows that the children wrote."""
    rng, buffer, ledger = np.random.default_rng(seed), ReplayBuffer(CAPACITY, directory, frames=frames), Ledger()
    for writer in (0, 1):
        ledger.append(buffer, writer, CAPACITY)
    check_whole(ReplayBuffer.open(directory).sample(8))  # loads the kernels once, for every child

    def launch(role):
        return start(sample, directory) if role == 2 else start(write, directory, ledger, role, rng.integers(2**32))

    children = [launch(role) for role in range(3)]
    try:
        for role in rng.integers(3, size=kills):
            time.sleep(rng.uniform(0, 0.06))
            assert all(child.is_alive() for child in children), "a child met a torn row or an error"
            kill(children[role])
            ledger.check(buffer)
            children[role] = launch(role)
    finally:
        for child in children:
            kill(child)
    ledger.check(ReplayBuffer.open(directory))
    return buffer.total_added - 2 * CAPACITY


@call_parse
def main(kills: int = 1000, seed: int = 0):
    """Soak a plain buffer, and one with each kind of frames."""
    torch.set_num_threads(1)
    for frames in (None, "dedupe", "compress"):
        with tempfile.TemporaryDirectory() as directory:
            rows = soak(directory, kills, frames, seed)
        print(f"frames={frames}: {kills:,} kills, {rows:,} rows, none lost, none torn")
