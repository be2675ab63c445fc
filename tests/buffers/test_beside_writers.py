"""Readers of a directory hold no writer up, and meet no torn row."""

import functools
import itertools
import os
import signal
import threading

import numpy as np
import pytest
from processes import FORK, running, start
from servers import wait_until
from soak.ledger import count_torn, rows_of

from fastrl_lite import PrioritizedSampler, ReplayBuffer, Sampler, SequenceSampler, StorageError, VectorStepper, _files
from fastrl_lite.buffers import blocks
from fastrl_lite.buffers.rings import base
from fastrl_lite.buffers.rings.local import LocalRing
from fastrl_lite.data.convert import to_rows

any_frames = pytest.mark.parametrize("frames", [None, "dedupe", "compress"])


def numbered(start, stop):
    serials = np.arange(start, stop)
    return rows_of(serials * 0, serials, width=100) | {"episode_id": serials // 10, "step_n": serials % 10 + 1}


def overtake(monkeypatch, reader, write, times):
    """Have `write` run after `reader` has chosen its rows and before it has copied them."""
    left = iter(range(times))

    def late(gather):
        def gather_late(ring, *arguments):
            if ring is reader._ring and next(left, None) is not None:
                write()
            return gather(ring, *arguments)

        return gather_late

    for name in ("fetch", "_gather_undisturbed"):
        monkeypatch.setattr(LocalRing, name, late(getattr(LocalRing, name)))


def in_snapshot(buffer, tmp_path):
    buffer.save(tmp_path / "snapshot")
    return ReplayBuffer.open(tmp_path / "snapshot")[:]


READS = {
    "slice": lambda buffer, _: buffer[:],
    "state_dict": lambda buffer, _: ReplayBuffer.from_state_dict(buffer.state_dict())[:],
    "save": in_snapshot,
}


@any_frames
@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize(("step", "times"), [(3, 100), (60, 100), (250, 3)])
def test_a_read_that_is_overtaken_gives_the_ring_at_one_moment(tmp_path, monkeypatch, frames, read, step, times):
    writer = ReplayBuffer(200, tmp_path / "buffer", frames=frames)
    writer.extend(numbered(0, 200))
    reader = ReplayBuffer.open(tmp_path / "buffer")
    overtake(monkeypatch, reader, lambda: writer.extend(numbered(writer.total_added, writer.total_added + step)), times)
    rows = READS[read](reader, tmp_path)
    assert not count_torn(rows) and len(rows) == 200 and set(np.diff(rows.serial)) == {1}
    assert rows.serial[0] > 0


@any_frames
@pytest.mark.parametrize("sampler", [lambda: None, PrioritizedSampler, lambda: SequenceSampler(3)])
def test_a_sample_that_is_overtaken_has_the_rows_of_its_keys(tmp_path, monkeypatch, frames, sampler):
    writer = ReplayBuffer(200, tmp_path, frames=frames)
    writer.extend(numbered(0, 200))
    reader = ReplayBuffer.open(tmp_path, sampler=sampler(), seed=0)
    overtake(monkeypatch, reader, lambda: writer.extend(numbered(writer.total_added, writer.total_added + 9)), 10**6)
    for _ in range(5):
        batch = reader.sample(500)
        assert batch.serial.equal(batch.sample_key)
        assert batch.state[..., 0, 0].equal(2 * batch.serial + 1)
    assert writer.total_added > 250


@any_frames
def test_a_stopped_reader_delays_nobody(tmp_path, frames):
    class Stopping(Sampler):
        def draw(self, rows, batch_size, rng):
            if not rows.first:
                os.kill(os.getpid(), signal.SIGSTOP)
            return np.arange(rows.first, rows.first + batch_size)

    def sample():
        batch = ReplayBuffer.open(tmp_path, sampler=Stopping()).sample(5)
        assert not count_torn(batch) and batch.serial.equal(batch.sample_key)

    writer = ReplayBuffer(50, tmp_path, frames=frames)
    writer.extend(numbered(0, 50))
    with running(sample) as reader:
        os.waitpid(reader.pid, os.WUNTRACED)
        for first in range(50, 200, 10):
            writer.extend(numbered(first, first + 10))
        writer.flush()
        os.kill(reader.pid, signal.SIGCONT)
        reader.join(60)
        assert reader.exitcode == 0


def die_at_write(number, action, how=signal.SIGKILL):
    """In a child: do `action`, but stop halfway through that write, counting those of the journal and of the slots."""
    pwrite, overwrite, calls = os.pwrite, LocalRing._overwrite, itertools.count()

    def fatal_pwrite(descriptor, data, offset):
        if next(calls) == number:
            whole = memoryview(data).cast("B")
            pwrite(descriptor, whole[: len(whole) // 2 + 3], offset)
            os.kill(os.getpid(), how)
        return pwrite(descriptor, data, offset)

    def fatal_overwrite(ring, keys, records):
        for at, key in enumerate(keys.tolist()):
            if next(calls) == number:
                half = records[at].tobytes()[: records.shape[1] // 2 + 3]
                pwrite(ring._rows_file.descriptor, half, key % ring.capacity * ring._slots.slot_bytes)
                os.kill(os.getpid(), how)
            overwrite(ring, keys[at : at + 1], records[at : at + 1])

    os.pwrite, LocalRing._overwrite = fatal_pwrite, fatal_overwrite
    action()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_an_assignment_that_is_cut_short_is_whole_or_absent(tmp_path, how):
    stamps = set()
    for number in range(20):
        buffer = ReplayBuffer(9, tmp_path / str(number))
        buffer.extend(numbered(0, 13))
        assign = functools.partial(buffer.__setitem__, "stamp", np.full((9, 100), 7))
        with running(die_at_write, number, assign, how) as child:
            status = os.waitid(os.P_PID, child.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
            reader = ReplayBuffer.open(buffer.location)
            (stamp,) = {*reader[:].stamp.unique().tolist(), *reader["stamp"].unique().tolist()}
            assert reader.sample(50).stamp.unique().tolist() == [stamp]
        stamps.add(stamp)
        buffer.extend(numbered(13, 15))
        assert buffer["stamp"][:, 50].tolist() == [stamp] * 7 + [0, 0] and not count_torn(reader[:])
        if status.si_code == os.CLD_EXITED:
            break
    assert stamps == {0, 7} and 3 < number < 19
    assert not list((tmp_path / str(number)).glob("*.journal"))


def test_no_row_is_torn_beside_a_process_that_assigns(tmp_path):
    buffer = ReplayBuffer(64, tmp_path)
    buffer.extend({"x": np.zeros((64, 4096), np.int64)})

    def assign():
        for value in itertools.count():
            buffer[value % 3 :: 3] = {"x": np.full((len(range(value % 3, 64, 3)), 4096), value)}

    with running(assign):
        seen = set()
        while len(seen) < 300:
            for x in (buffer.sample(32).x, buffer["x"], buffer[:].x):
                assert (x == x[:, :1]).all()
                seen.update(x[:, 0].tolist())


def test_a_key_that_is_assigned_twice_gets_the_last_row(make_buffer):
    buffer = make_buffer(4)
    buffer.extend({"x": range(4)})
    buffer[[2, 0, 2]] = {"x": [7, 8, 9]}
    assert buffer["x"].tolist() == [8, 1, 9, 3]


def test_a_long_wait_on_a_writer_warns_and_ctrl_c_ends_it(tmp_path, monkeypatch):
    monkeypatch.setattr(_files, "LONG_WAIT_SECONDS", 0.05)
    buffer, is_locked = ReplayBuffer(50, tmp_path), FORK.Event()
    pipe = VectorStepper(["MountainCar-v0"], n=8, rollout_len=4).sink(buffer)
    next(iter(pipe))
    with running(buffer._ring.hold, lambda span: (is_locked.set(), signal.pause()), True):
        assert is_locked.wait(60) and len(buffer.sample(3)) == 3
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.warns(UserWarning, match="still waiting"), pytest.raises(KeyboardInterrupt):
            pipe.run()
    assert pipe.run() == 8  # the batch that had to wait opens this pass
    assert buffer["step_n"].tolist() == list(range(1, 13))


@any_frames
@pytest.mark.parametrize("is_stored", [False, True])
def test_closing_beside_a_thread_that_samples(tmp_path, frames, is_stored):
    for trial in range(15):
        buffer = ReplayBuffer(50, tmp_path / str(trial) if is_stored else None, frames=frames)
        buffer.extend(numbered(0, 50))
        outcomes, has_sampled = [], threading.Event()

        def sample(buffer=buffer, outcomes=outcomes, has_sampled=has_sampled):
            try:
                while buffer.sample(64).state.shape == (64, 2, 100):
                    has_sampled.set()
            except StorageError:
                outcomes.append("closed")

        thread = threading.Thread(target=sample)
        thread.start()
        has_sampled.wait(60)
        buffer.close()
        thread.join()
        assert outcomes == ["closed"]


def test_a_snapshot_opens_while_it_is_being_replaced(tmp_path):
    buffer = ReplayBuffer(50, frames="dedupe", sampler=PrioritizedSampler())
    buffer.extend(numbered(0, 60))
    buffer.save(tmp_path)
    saver = start(lambda: [buffer.save(tmp_path) for _ in range(40)])
    while saver.is_alive():
        assert ReplayBuffer.open(tmp_path)[:].serial.tolist() == list(range(10, 60))
    assert saver.exitcode == 0


def test_a_writer_that_replaces_everything_without_a_pause_can_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "_OUTRUN_SECONDS", 0.1)
    buffer, rows = ReplayBuffer(200, tmp_path / "buffer"), to_rows(numbered(0, 200) | {"wide": np.ones((200, 5000))})
    buffer._ring.append(rows)
    with running(lambda: [buffer._ring.append(rows) for _ in itertools.count()]):
        wait_until(lambda: buffer.total_added > 200, "the writer")
        for read in READS.values():
            reader = ReplayBuffer.open(buffer.location)
            assert len(reader.sample(64)) == 64
            assert read(reader, tmp_path).serial.tolist() == list(range(200))


def test_a_copy_waits_for_an_append_and_a_sample_does_not(tmp_path):
    buffer = ReplayBuffer(40, tmp_path)
    buffer.extend(numbered(0, 40))

    def stop_in_append(span):
        buffer._ring.cursor.write(first=10)  # which is how an append of 10 rows begins
        os.kill(os.getpid(), signal.SIGSTOP)
        buffer.extend(numbered(40, 50))

    with running(buffer._ring.hold, stop_in_append, True) as writer:
        os.waitpid(writer.pid, os.WUNTRACED)
        assert buffer.sample(200).serial.min() >= 10 and len(buffer) == 30
        threading.Timer(0.5, os.kill, [writer.pid, signal.SIGCONT]).start()
        assert buffer.state_dict()["span"][:2] == [10, 50]


def test_a_copy_beside_assignments_that_never_pause_is_of_one_moment(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "CHUNK_BYTES", 64)
    writer = ReplayBuffer(2000, tmp_path)
    writer.extend({"x": [0] * 2000})
    reader, seen = ReplayBuffer.open(tmp_path), set()
    with running(lambda: [writer.update(np.arange(2000), x=value) for value in itertools.count()]):
        while len(seen) < 5:
            (value,) = ReplayBuffer.from_state_dict(reader.state_dict())["x"].unique().tolist()
            seen.add(value)


def test_handles_agree_on_an_assignment_after_a_move(tmp_path):
    buffer = ReplayBuffer(9, tmp_path / "buffer")
    buffer.extend(numbered(0, 9))
    (tmp_path / "buffer").rename(tmp_path / "moved")
    moved = ReplayBuffer(9, tmp_path / "moved")
    start(die_at_write, 3, functools.partial(moved.__setitem__, "stamp", np.full((9, 100), 7))).join()
    assert buffer["stamp"].unique().tolist() == [7]
    buffer["stamp"] = buffer["stamp"] + 1
    assert moved["stamp"].unique().tolist() == [8]
