"""Reading from Redis while others write."""

import itertools
import os
import signal
import time

import numpy as np
import pytest
import torch
from processes import running
from redis_parts import before_each_read, client, name_of, rows
from servers import wait_until

from fastrl_lite import ReplayBuffer
from fastrl_lite.buffers.rings.redis import ring as redis_ring


def saved(buffer, server, tmp_path):
    buffer.save(tmp_path / "snapshot")
    return ReplayBuffer.open(tmp_path / "snapshot")[:]


READS = {
    "sample": lambda buffer, *_: buffer.sample(64),
    "slice": lambda buffer, *_: buffer[:],
    "save": saved,
    "state_dict": lambda buffer, *_: ReplayBuffer.from_state_dict(buffer.state_dict())[:],
    "to_store": lambda buffer, server, _: buffer.to_store(host="127.0.0.1", port=server.port)[:],
}


def marked(start, stop, mark=0):
    return {**rows(start, stop), "mark": np.full(stop - start, mark)}


@pytest.mark.parametrize("read", READS)
def test_reads_are_whole_under_fast_writers(redis_server, tmp_path, read):
    """Each assignment marks all rows, and new rows have no mark, so at any moment there is one mark at most."""
    buffer = ReplayBuffer(32, redis_server.url())
    buffer.extend(marked(0, 32))

    def append():
        for start in itertools.count(32, 5):
            buffer.extend(marked(start, start + 5))

    def assign():
        for mark in itertools.count(1):
            buffer["mark"] = np.full(32, mark)
            wait_until(lambda end=buffer.total_added: buffer.total_added > end, "an append")

    with running(append), running(assign):
        wait_until(lambda: buffer.total_added > 100 and buffer["mark"].any(), "the writers")
        for _ in range(15):
            batch = READS[read](buffer, redis_server, tmp_path)
            keys = batch.sample_key if read == "sample" else batch.i[0] + torch.arange(32)
            assert torch.equal(batch.i, keys) and (batch.wide == keys[:, None]).all()
            assert len(set(batch["mark"].tolist()) - {0}) <= 1


@pytest.mark.parametrize("read", READS)
def test_a_stopped_reader_delays_nobody(redis_server, tmp_path, read):
    """It stops before each of its reads, and several times the writer replaces all rows meanwhile."""
    url = redis_server.url()
    buffer = ReplayBuffer(32, url)
    buffer.extend(rows(0, 32))

    def stop_and_read():
        with before_each_read(lambda: signal.raise_signal(signal.SIGSTOP)):
            batch = READS[read](buffer, redis_server, tmp_path)
        assert (batch.wide == batch.i[:, None]).all() and (batch.i >= 4 * 32).all()

    with running(stop_and_read) as reader:
        for stops in itertools.count(1):
            if os.waitid(os.P_PID, reader.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT).si_code != os.CLD_STOPPED:
                break
            assert not client(redis_server).exists(f"{name_of(url)}:lease")
            if stops <= 4:
                buffer.extend(rows(32 * stops, 32 * stops + 32))
            os.kill(reader.pid, signal.SIGCONT)
        reader.join()
        assert reader.exitcode == 0


@pytest.mark.parametrize("read", READS)
def test_an_assignment_between_two_commands_of_a_read(redis_server, tmp_path, monkeypatch, read):
    monkeypatch.setattr(redis_ring, "_ROWS_A_READ", 8)
    writer = ReplayBuffer(32, redis_server.url())
    writer.extend(marked(0, 32))
    reads = itertools.count()
    with before_each_read(lambda: next(reads) == 2 and writer.__setitem__(slice(None), marked(0, 32, mark=1))):
        assert READS[read](ReplayBuffer.open(writer.location), redis_server, tmp_path)["mark"].all()


def test_a_read_is_of_one_moment_though_assignments_never_pause(redis_server, monkeypatch):
    monkeypatch.setattr(redis_ring, "_ROWS_A_READ", 8)
    monkeypatch.setattr(redis_ring, "PATIENCE_SECONDS", 0.05)
    writer = ReplayBuffer(32, redis_server.url())
    writer.extend({"mark": np.zeros(32, int)})
    reader = ReplayBuffer.open(writer.location)
    with running(lambda: [writer.update(np.arange(32), mark=mark) for mark in itertools.count(1)]):
        wait_until(lambda: reader[0].mark, "the first assignment")
        with before_each_read(lambda: time.sleep(0.02)):
            assert len(reader["mark"].unique()) == 1


def test_large_appends_that_evict_nothing_make_no_read_start_again(redis_server, monkeypatch):
    writer = ReplayBuffer(10**6, redis_server.url())
    writer.extend({"x": np.arange(10)})
    reader, run_commands, appends = ReplayBuffer.open(writer.location), redis_ring.RedisServer.run_commands, []

    def append_first(server, *arguments, **options):
        if server is reader._ring._server:
            appends.append(writer.extend({"x": np.zeros(20_000, np.int64)}))
        return run_commands(server, *arguments, **options)

    monkeypatch.setattr(redis_ring.RedisServer, "run_commands", append_first)
    assert reader[:10].x.tolist() == list(range(10)) and len(appends) == 1
