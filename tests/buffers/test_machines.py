"""A directory takes writers from one machine at a time. A child process with another identity is a second machine."""

import os
import signal

import pytest
from processes import FORK, kill, running

from fastrl_lite import ReplayBuffer, StorageError
from fastrl_lite.buffers.rings.directory import claim


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(claim, "BEAT_SECONDS", 0.2)


def elsewhere(directory):
    """A running writer on another machine, and a pipe on which it adds the rows that it is sent."""
    ours, theirs = FORK.Pipe()

    def write():
        claim.this_machine = lambda: "0" * 12
        buffer = ReplayBuffer(9, directory)
        while True:
            try:
                n = theirs.recv()
                theirs.send(buffer.close() if n is None else buffer.add({"n": n}))
            except StorageError as error:
                theirs.send(error)

    return running(write), lambda n: (ours.send(n), ours.recv())[1]


@pytest.mark.parametrize("ending", ["close", "kill"])
def test_a_writer_is_refused_until_the_other_machines_has_ended(tmp_path, ending):
    process, add = elsewhere(tmp_path)
    with process as writer:
        assert add(1) is None
        second = ReplayBuffer(9, tmp_path)
        with pytest.raises(StorageError, match=r"another machine.*Redis"):
            second.add({"n": 9})
        assert add(2) is None and ReplayBuffer.open(tmp_path)["n"].tolist() == [1, 2]
        add(None) if ending == "close" else kill(writer)
        second.add({"n": 3})
    second.close()
    assert ReplayBuffer.open(tmp_path)["n"].tolist() == [1, 2, 3] and not list(tmp_path.glob("*.writer-*"))


def test_a_writer_that_was_stopped_and_taken_for_dead_is_refused(tmp_path):
    process, add = elsewhere(tmp_path)
    with process as writer:
        assert add(1) is None and add(2) is None
        os.kill(writer.pid, signal.SIGSTOP)
        second = ReplayBuffer(9, tmp_path)
        second.add({"n": 3})
        os.kill(writer.pid, signal.SIGCONT)
        assert "another machine" in str(add(9))
    assert second["n"].tolist() == [1, 2, 3]
