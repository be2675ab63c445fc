"""A handle notices when its server has gone back to an earlier dump, and only then."""

import itertools
import pickle

import numpy as np
import pytest
import redis
import torch
from redis_parts import around_scripts, before_each_read, client, name_of, rows
from servers import RedisServer
from toy_envs import assert_same_rows

from fastrl_lite import PrioritizedSampler, ReplayBuffer, SequenceSampler, StorageError
from fastrl_lite.buffers.rings.redis import scripts as redis_scripts


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


def episodes(first_id, count, length):
    return {
        "episode_id": np.arange(first_id, first_id + count).repeat(length),
        "step_n": np.tile(np.arange(1, length + 1), count),
    }


def favouring(url, key):
    """A learner that draws nothing else, for as long as it keeps its priorities."""
    learner = ReplayBuffer.open(url, read_only=False, sampler=PrioritizedSampler(), seed=0)
    keys = np.arange(learner.total_added)
    learner.update_priorities(keys, keys == key)
    return learner


def drawn(learner):
    return set(learner.sample(400).sample_key.tolist())


@pytest.mark.parametrize("same_writer", [True, False])
@pytest.mark.parametrize("new_episodes", [0, 2, 4, 9], ids=["none", "before", "at", "past the old end"])
def test_an_open_handle_draws_as_a_fresh_one(server, same_writer, new_episodes):
    url = server.url()
    writer = ReplayBuffer(100, url)
    writer.extend(episodes(0, 2, 5))
    client(server).save()
    writer.extend(episodes(2, 2, 6))
    sequences, learner = ReplayBuffer.open(url, sampler=SequenceSampler(3), seed=0), favouring(url, 12)
    sequences.sample(1)
    pickled = pickle.dumps(learner)
    server.restart()
    (writer if same_writer else ReplayBuffer(100, url)).extend(episodes(10, new_episodes, 3))
    batch = sequences.sample(200)
    assert (batch.episode_id == batch.episode_id[:, :1]).all() and (batch.step_n.diff() == 1).all()
    assert drawn(learner) == drawn(pickle.loads(pickled)) == set(range(10 + 3 * new_episodes))
    assert learner._ring.rewinds == sequences._ring.rewinds == 1


def test_the_sampler_goes_back_to_its_stored_state(server):
    url = server.url()
    ReplayBuffer(100, url).extend(rows(0, 10))
    learner = favouring(url, 3)
    learner.flush()
    client(server).save()
    learner[0:1] = rows(50, 51)  # the only change that is lost
    learner.update_priorities([3, 4], [0.0, 1.0])
    server.restart()
    ReplayBuffer(100, url)[1:2] = rows(60, 61)
    assert drawn(learner) == {3}


@pytest.mark.parametrize("lost", ["nothing", "rows that it never saw"])
def test_a_restart_that_took_nothing_from_a_learner_spares_its_priorities(server, lost):
    url = server.url()
    writers = [ReplayBuffer(100, url) for _ in range(2)]
    for writer in writers:
        writer.extend(rows(0, 5))
    learner = favouring(url, 3)
    client(server).save()
    if lost != "nothing":
        writers[1].extend(rows(0, 5))
    server.restart()
    assert drawn(learner) == {3}
    for writer in writers:
        writer.extend(rows(0, 1))
    assert drawn(learner) == {3, 10, 11} and learner._ring.rewinds == 0


@pytest.mark.parametrize("is_in_dump", [True, False])
@pytest.mark.parametrize("retried_by", ["the client", "the user"])
def test_an_append_retried_across_a_restart(server, is_in_dump, retried_by):
    url = server.url()
    writer, other, learners = ReplayBuffer(100, url), ReplayBuffer(100, url), []
    writer.extend(rows(0, 5))
    client(server).save()

    def restart_before_the_answer(send, script):
        reply = send(script)
        if learners:
            return reply
        learners.append(None)
        if is_in_dump:
            client(server).save()
        learners[0] = favouring(url, 7)
        server.restart()
        other.extend(rows(20, 22))
        raise redis.ConnectionError if retried_by == "the client" else redis.TimeoutError

    with around_scripts(restart_before_the_answer):
        if retried_by == "the user":
            with pytest.raises(StorageError):
                writer.extend(rows(5, 10))
        writer.extend(rows(5, 10))
    assert writer["i"][5:].tolist() == ([5, 6, 7, 8, 9, 20, 21] if is_in_dump else [20, 21, 5, 6, 7, 8, 9])
    assert drawn(learners[0]) == ({7, 10, 11} if is_in_dump else set(range(12)))


def test_a_restart_in_the_middle_of_a_read(server):
    url = server.url()
    writer = ReplayBuffer(100, url)
    writer.extend(rows(0, 5))
    client(server).save()
    writer.extend(rows(5, 10))
    learner, reads = favouring(url, 7), itertools.count()
    with before_each_read(lambda: next(reads) == 0 and (server.restart(), writer.extend(rows(20, 25)))):
        assert drawn(learner) == set(range(10))


def test_a_restart_after_the_oldest_rows_were_set_aside(server, monkeypatch):
    url = server.url()
    writer = ReplayBuffer(10, url)
    writer.extend(rows(0, 10))
    client(server).save()
    reader, reads = ReplayBuffer.open(url), itertools.count()
    copy_oldest = reader._ring._copy_oldest

    def copy_and_restart(span, count):
        oldest = copy_oldest(span, count)
        server.restart()
        writer.extend(rows(20, 25))
        return oldest

    monkeypatch.setattr(reader._ring, "_copy_oldest", copy_and_restart)
    with before_each_read(lambda: next(reads) == 0 and writer.extend(rows(10, 15))):
        assert reader["i"].tolist() == [*range(5, 10), *range(20, 25)]


def test_an_upload_that_a_restart_took_rows_from(server):
    steps = [client(server).save, server.restart, lambda: None]

    def lose_the_first_append(send, script):
        if script == redis_scripts.APPEND:
            steps.pop(0)()
        return send(script)

    with around_scripts(lose_the_first_append), pytest.raises(StorageError, match="lost rows"):
        rows(0, 120, width=10_000).to_store(host="127.0.0.1", port=server.port)
    assert not client(server).keys()


@pytest.mark.parametrize("script", ["ASSIGN", "SET_SAMPLER"])
def test_a_restart_between_reading_and_writing(server, script):
    url = server.url()
    writer, restarts = ReplayBuffer(100, url), [1]
    writer.extend(rows(0, 5))
    client(server).save()
    writer.extend(rows(5, 10))
    learner = favouring(url, 7)

    def restart_first(send, text):
        if text == getattr(redis_scripts, script) and restarts:
            restarts.pop()
            server.restart()
            writer.extend(rows(20, 25))
        return send(text)

    with around_scripts(restart_first):
        if script == "ASSIGN":
            learner["i"] = np.zeros(10, np.int64)
        learner.flush()
    assert writer["wide"][5:, 0].tolist() == [20, 21, 22, 23, 24]
    assert drawn(ReplayBuffer.open(url, seed=0)) == set(range(10))


def test_a_restart_from_before_the_first_write(server):
    url = server.url()
    buffer = ReplayBuffer(100, url)
    client(server).save()
    buffer.extend(rows(0, 5))
    assert len(buffer) == 5
    server.restart()
    ReplayBuffer(100, url).extend({"other": np.arange(9)})
    assert torch.equal(buffer[:].other, torch.arange(9))


def test_a_restart_under_a_ring_of_release_0_1_0(server):
    url = server.url()
    writer = ReplayBuffer(100, url)

    def extend_as_released(batch):
        writer.extend(batch)
        meta = f"{name_of(url)}:meta"
        added = [field for field in client(server).hkeys(meta) if b":" in field]
        client(server).hdel(meta, "run", "journal", *added)

    extend_as_released(rows(0, 5))
    client(server).save()
    early = favouring(url, 3)
    extend_as_released(rows(5, 10))
    late = favouring(url, 3)
    server.restart()
    ReplayBuffer(100, url).extend(rows(5, 11))
    assert drawn(early) == {3, *range(5, 11)} and drawn(late) == set(range(11))


@pytest.mark.parametrize("goes_back", [False, True])
def test_many_short_lived_writers_leave_a_bounded_record(server, goes_back):
    url = server.url()
    writer, count = ReplayBuffer(10**4, url), redis_scripts.REMEMBERED_FIELDS // 2 + 100
    writer.extend(rows(0, 5))
    client(server).save()
    writer.extend(rows(5, 10))
    learner = favouring(url, 3)
    if goes_back:
        server.restart()
    start, batch = writer.total_added, rows(0, 1)
    for _ in range(count):
        writer._ring._start_in_this_process()  # as each forked child does
        writer.extend(batch)
    sizes = [client(server).hlen(f"{name_of(url)}:{key}") for key in ("meta", "writers")]
    assert sum(sizes) < redis_scripts.REMEMBERED_FIELDS and len(learner) == start + count
    assert learner._ring.rewinds == goes_back
    assert_same_rows(learner[:5], rows(0, 5))
