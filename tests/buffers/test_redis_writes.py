"""A write to Redis is all or nothing, however large, and wherever it is cut short."""

import itertools
import os
import signal

import numpy as np
import pytest
import redis
import torch
from processes import run_together, running
from redis_parts import around_scripts, before_each_read, client, cut_short, name_of, rows
from servers import RedisServer
from toy_envs import assert_same_rows

from fastrl_lite import PrioritizedSampler, ReplayBuffer, StorageError, _interrupts
from fastrl_lite.buffers.rings.redis import journal as redis_journal
from fastrl_lite.buffers.rings.redis import scripts as redis_scripts
from fastrl_lite.buffers.rings.redis import writer as redis_writer


@pytest.fixture
def small_batches(monkeypatch):
    """A write of more than four rows is then a large one."""
    monkeypatch.setattr(redis_journal, "BATCH_ROWS", 4)
    monkeypatch.setattr(redis_journal, "_BLOCK_BYTES", 88)
    monkeypatch.setattr(redis_writer, "BATCH_ROWS", 4)


@pytest.fixture(scope="module")
def server():
    with RedisServer("--hash-max-listpack-entries", "0") as server:  # so that a scan gives a small hash in pages
        yield server


def extend(count):
    return lambda buffer: buffer.extend(rows(100, 100 + count))


def assign(count):
    return lambda buffer: buffer.__setitem__(slice(1, 1 + count), rows(100, 100 + count))


def save_priorities(buffer):
    buffer.update_priorities(np.arange(3, 14), 0.0)
    buffer.flush()


WRITES = {
    "append": extend(3),
    "large append": extend(9),
    "append past the capacity": extend(15),
    "assignment": assign(3),
    "large assignment": assign(9),
    "sampler": save_priorities,
}


def filled(location):
    buffer = ReplayBuffer(12, location, sampler=PrioritizedSampler())
    buffer.extend(rows(0, 15))
    buffer.update_priorities([3], 2.0)
    buffer.flush()
    return buffer


def contents(location):
    """All that a fresh handle finds."""
    buffer = ReplayBuffer.open(location, seed=0)
    return buffer.total_added, buffer["i"].tolist(), buffer["wide"].tolist(), buffer.sample(20).i.tolist()


def check_all_or_nothing(url, tmp_path, write, fault):
    """A directory, which meets no fault, says what is right."""
    buffer, oracle = filled(url), filled(tmp_path / name_of(url))
    before = contents(url)
    write(oracle)
    try:
        with fault():
            write(buffer)
    except StorageError:
        assert contents(url) == before
        write(buffer)
    assert contents(url) == contents(oracle.location)
    ReplayBuffer(12, url).extend(rows(200, 202))
    oracle.extend(rows(200, 202))
    assert contents(url) == contents(oracle.location)


@pytest.mark.parametrize("write", WRITES)
def test_a_script_cut_short_at_each_write(server, small_batches, tmp_path, write):
    for writes in itertools.count():
        url = server.url()
        check_all_or_nothing(url, tmp_path, WRITES[write], lambda writes=writes: cut_short(server, writes))
        assert not client(server).exists(f"{name_of(url)}:journal", f"{name_of(url)}:lease")
        if int(client(server).get("writes-left")) >= 0:
            break
    assert writes > 4


@pytest.mark.parametrize("write", WRITES)
def test_a_script_cut_short_by_an_acl(server, small_batches, tmp_path, write):
    admin = client(server)

    class Forbidden:
        def __init__(self, *rules):
            self.rules = rules

        def __enter__(self):
            admin.execute_command("ACL", "SETUSER", "default", *self.rules)

        def __exit__(self, *error):
            admin.execute_command("ACL", "SETUSER", "default", "+@all", "clearselectors")

    commands = ["set", "del", "unlink", "rename", "persist", "hdel", "rpush", "ltrim", "expire"]
    faults = [Forbidden(f"-{command}") for command in commands]
    hashes = {"~*:meta", "~*:rows", "~*:journal", "~*:staged-*"}
    faults += [Forbidden("-hset", f"(+hset {' '.join(hashes - {pattern})})") for pattern in sorted(hashes)]
    for fault in faults:
        url = server.url()
        check_all_or_nothing(url, tmp_path, WRITES[write], lambda fault=fault: fault)
        admin.flushall()  # a lease that could not be returned


@pytest.mark.parametrize("write", ["large append", "append past the capacity", "large assignment"])
def test_a_writer_killed_after_each_script(server, small_batches, tmp_path, write):
    oracle = filled(tmp_path)
    before = contents(tmp_path)
    WRITES[write](oracle)
    found = []
    for scripts in itertools.count():
        url = server.url()
        buffer, sent = filled(url), itertools.count()

        def send_some(send, script, scripts=scripts, sent=sent):
            return send(script) if next(sent) < scripts else os._exit(9)

        def write_and_die(buffer=buffer, send_some=send_some):
            with around_scripts(send_some):
                WRITES[write](buffer)

        with running(write_and_die) as writer:
            writer.join()
        found.append(contents(url))
        if writer.exitcode == 0:
            break
    after = contents(tmp_path)
    assert found == [before] * found.count(before) + [after] * found.count(after)
    assert found.count(before) and found.count(after) > 1  # so at least one died after its commit


def test_an_open_journal_is_read_and_its_loss_is_noticed(server, small_batches):
    url, admin = server.url(), client(server)
    buffer = filled(url)
    with around_scripts(lambda send, script: send(script if script != redis_scripts.FINISH else "error('no')")):
        buffer.extend(rows(15, 24))
    assert_same_rows(buffer[:], rows(12, 24))
    admin.delete(f"{name_of(url)}:journal")
    for use in (lambda: buffer[:], lambda: buffer.extend(rows(0, 1))):
        with pytest.raises(StorageError, match="rows are missing"):
            use()


@pytest.mark.parametrize("write", ["large append", "large assignment"])
def test_a_journal_that_opens_during_a_read(server, small_batches, write):
    url = server.url()
    writer, reader, expected = filled(url), ReplayBuffer.open(url), filled(None)
    WRITES[write](expected)
    steps = [WRITES[write]]

    def move_one_batch(send, script):
        reply = send(script)
        if script == redis_scripts.FINISH:
            raise redis.TimeoutError
        return reply

    with around_scripts(move_one_batch), before_each_read(lambda: steps and steps.pop()(writer)):
        assert_same_rows(reader[:], expected[:])


def test_a_large_append_keeps_each_script_short(server):
    url, admin = server.url(), client(server)
    buffer, other = ReplayBuffer(150_000, url), ReplayBuffer.open(url)
    lengths, slots = set(), [0]

    def look(send, script):
        reply = send(script)
        slots.append(admin.hlen(f"{name_of(url)}:rows"))
        lengths.add(len(other))
        batch = other.sample(16)
        assert torch.equal(batch.i, batch.sample_key)
        return reply

    with around_scripts(look):
        buffer.extend({"i": np.arange(160_000)})
    assert lengths == {150_000}
    assert np.diff(slots).max() < 100_000  # a server takes the size of a batch only as a hint
    assert torch.equal(buffer["i"], torch.arange(10_000, 160_000))
    buffer.delete()
    assert not admin.keys(f"{name_of(url)}*")


def test_large_writers_take_turns(server, small_batches):
    buffer = ReplayBuffer(1000, server.url())

    def write(start):
        for at in range(start, start + 300, 10):
            buffer.extend(rows(at, at + 10))

    run_together(*(lambda start=start: write(start) for start in (0, 300, 600)))
    stored = buffer["i"]
    assert sorted(stored.tolist()) == list(range(900)) and (stored.view(-1, 10).diff() == 1).all()


def test_a_large_write_to_a_full_server_changes_nothing():
    with RedisServer("--maxmemory", "12mb") as server:
        buffer = ReplayBuffer(10**6, server.url())
        buffer.extend(rows(0, 10, width=1000))
        with pytest.raises(StorageError, match="full"):
            buffer.extend(rows(10, 3000, width=1000))
        assert len(client(server).keys()) == 2
        assert_same_rows(buffer[:], rows(0, 10, width=1000))


def test_an_assignment_whose_answer_is_lost_is_made_once(server):
    url = server.url()
    buffer, other, losses = filled(url), ReplayBuffer(12, url), [1]

    def lose_the_answer(send, script):
        reply = send(script)
        if script == redis_scripts.ASSIGN and losses:
            losses.pop()
            other.extend(rows(15, 16))
            raise redis.ConnectionError
        return reply

    with around_scripts(lose_the_answer):
        buffer[[-1, -1]] = rows(98, 100)
    assert buffer["i"][-3:].tolist() == [13, 99, 15]


def test_an_assignment_that_outlives_its_lease_undoes_no_other(server):
    url = server.url()
    buffer, other, delays = filled(url), ReplayBuffer(12, url), [1]

    def let_the_lease_run_out(send, script):
        if script == redis_scripts.ASSIGN and delays:
            delays.pop()
            client(server).delete(f"{name_of(url)}:lease")
            other[0:1] = rows(77, 78)
        return send(script)

    with around_scripts(let_the_lease_run_out):
        buffer["i"] = np.zeros(12, np.int64)
    assert not buffer["i"].any() and buffer["wide"][0].tolist() == [77] * 4


def test_notes_written_at_once_are_all_kept(server):
    url = server.url()
    buffer, other, changes = filled(url), ReplayBuffer(12, url), [{"theirs": 1}]

    def overtake(send, script):
        if changes:
            other.write_notes(changes.pop())
        return send(script)

    with around_scripts(overtake):
        buffer.write_notes({"mine": 2})
    assert buffer.read_notes() == {"theirs": 1, "mine": 2}


@pytest.mark.parametrize("write", ["append", "assignment", "sampler"])
def test_a_wait_for_the_lease_warns_and_ends_on_ctrl_c(server, monkeypatch, write):
    url = server.url()
    buffer = filled(url)
    before, sent = contents(url), itertools.count()
    client(server).set(f"{name_of(url)}:lease", "another", ex=20)
    monkeypatch.setattr(redis_writer, "LONG_WAIT_SECONDS", 0.0)

    def press_ctrl_c(send, script):
        if next(sent) == 2:
            signal.raise_signal(signal.SIGINT)
        return send(script)

    with pytest.warns(UserWarning, match="still waiting"), pytest.raises(KeyboardInterrupt):  # noqa: SIM117
        with around_scripts(press_ctrl_c), _interrupts.never_forced():
            WRITES[write](buffer)
    assert contents(url) == before and client(server).get(f"{name_of(url)}:lease") == b"another"
