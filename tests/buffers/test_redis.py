import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
import torch
from processes import running
from redis_parts import client, rows
from servers import RedisServer, free_port, wait_until
from toy_envs import assert_same_rows

from fastrl_lite import PrioritizedSampler, ReplayBuffer, StepBatch, StorageError, open_store


@pytest.mark.parametrize("how", ["tcp", "socket", "dragonfly"])
def test_to_store(redis_server, how):
    where = (
        {"unix_socket_path": redis_server.socket}
        if how == "socket"
        else {"host": "127.0.0.1", "port": redis_server.port}
    )
    where |= {"backend": "dragonfly" if how == "dragonfly" else "redis", "db": 2, "prefix": f"{how} *&?#"}
    buffer = ReplayBuffer(4, sampler=PrioritizedSampler())
    buffer.extend(rows(0, 6))
    buffer.update_priorities([2, 3, 4], 0.0)
    one, other = buffer.to_store(**where, client_name="test"), rows(0, 3).to_store(**where, device="meta")
    assert one.location != other.location and other[:].i.is_meta and (len(other), other.capacity) == (3, 3)
    for stored in (one, open_store(one.location)):
        assert_same_rows(stored[:], rows(2, 6))
        assert stored.total_added == 6 and set(stored.sample(20).i.tolist()) == {5}
    assert all(key.startswith(f"{how} *&?#:".encode()) for key in client(redis_server, db=2).keys("*"))
    one.delete()
    assert len(other) == 3
    other.delete()
    assert not client(redis_server, db=2).keys()


def test_large_writes_go_in_pieces_and_stay_atomic(redis_server):
    big = rows(0, 300, width=10_000)
    stored = big.to_store(host="127.0.0.1", port=redis_server.port, db=3)
    stored.extend(big[:250])
    assert_same_rows(stored[:], StepBatch.cat([big[250:], big[:250]]))
    assert not client(redis_server, db=3).keys("*staged*")
    stored.delete()


def test_delete_spares_keys_with_like_names(redis_server):
    base = f"redis://127.0.0.1:{redis_server.port}/4?name="
    client(redis_server, db=4).set("a:mine", "kept")
    buffers = [ReplayBuffer(2, base + name) for name in ("a", "a:rows", "a*")]
    for buffer in buffers:
        buffer.extend(rows(0, 1))
    survivor = pickle.loads(pickle.dumps(buffers[0]))
    buffers[0].delete()
    assert [len(buffer) for buffer in buffers[1:]] == [1, 1] and client(redis_server, db=4).get("a:mine") == b"kept"
    with pytest.raises(StorageError, match="gone"):
        survivor.extend(rows(0, 1))


@pytest.mark.parametrize("lost_replies", [1, 2])
def test_a_retried_append_is_stored_once(redis_server, monkeypatch, lost_replies):
    buffer, evaluate, left = ReplayBuffer(9, redis_server.url()), redis.Redis.eval, [lost_replies]

    def lose_the_reply(*arguments):
        reply = evaluate(*arguments)
        left[0] -= 1
        if left[0] >= 0:
            raise redis.ConnectionError("reset")
        return reply

    monkeypatch.setattr(redis.Redis, "eval", lose_the_reply)
    if lost_replies > 1:
        with pytest.raises(StorageError, match="reset"):
            buffer.extend(rows(0, 2))
    buffer.extend(rows(0, 2))
    assert buffer["i"].tolist() == [0, 1]
    buffer.extend(rows(0, 2))
    assert buffer["i"].tolist() == [0, 1, 0, 1]


def test_a_server_killed_in_mid_write_keeps_whole_appends():
    with RedisServer("--appendonly", "yes", "--appendfsync", "always") as server:
        buffer, acknowledged = ReplayBuffer(10**6, server.url()), 0
        buffer.extend(rows(0, acknowledged := 100))
        threading.Timer(0.2, server.kill).start()
        with pytest.raises(StorageError, match=str(server.port)):
            while True:
                buffer.extend(rows(acknowledged, acknowledged + 100))
                acknowledged += 100
        server.process.wait()
        server.start()
        wait_until(lambda: not client(server).info("persistence")["loading"], "the server to load")
        buffer.extend(rows(acknowledged, acknowledged + 100))
        assert_same_rows(buffer[:], rows(0, acknowledged + 100))


def test_a_killed_writer_holds_nobody_up(redis_server):
    buffer = ReplayBuffer(10**6, redis_server.url())

    def write():
        while True:
            buffer.extend(rows(0, 100))

    def hold():
        buffer._ring.hold(lambda span: signal.pause(), write=True)

    with running(write):
        wait_until(lambda: len(buffer) > 500, "the writer")
    with running(hold):
        wait_until(lambda: client(redis_server).keys("*:lease"), "the lease")
    buffer.extend(rows(0, 100))
    assert (buffer["i"].view(-1, 100) == torch.arange(100)).all()


def test_a_server_that_is_absent_or_hangs():
    with pytest.raises(StorageError, match=r"127\.0\.0\.1"):
        ReplayBuffer(4, f"redis://127.0.0.1:{free_port()}")
    with RedisServer() as server:
        buffer = ReplayBuffer(4, server.url() + "&socket_timeout=0.2")
        server.process.send_signal(signal.SIGSTOP)
        with pytest.raises(StorageError, match="Timeout"):
            len(buffer)


def test_a_full_server():
    with RedisServer("--maxmemory", "4mb") as server:
        buffer, added = ReplayBuffer(10**6, server.url()), 0
        with pytest.raises(StorageError, match="full"):
            while True:
                buffer.extend(rows(added, added + 100, width=100))
                added += 100
        assert_same_rows(ReplayBuffer.from_state_dict(buffer.state_dict())[:], rows(0, added, width=100))
        with pytest.raises(StorageError, match="full"):
            rows(0, 9).to_store(host="127.0.0.1", port=server.port)
        buffer.delete()
        assert not client(server).keys()


@pytest.mark.parametrize("option", ["decode_responses=True", "max_connections=1", "protocol=3"])
def test_options_in_the_url(redis_server, option):
    buffer = ReplayBuffer(400, f"{redis_server.url()}&{option}", sampler=PrioritizedSampler())

    def use(start):
        buffer.extend(rows(start, start + 4))
        buffer.write_notes({str(start): 1})
        buffer.update_priorities(buffer.sample(2).sample_key, 2.0)
        buffer.flush()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(use, range(0, 400, 4)))
    reopened = ReplayBuffer.open(buffer.location)
    assert sorted(reopened["i"].tolist()) == list(range(400)) and len(reopened.read_notes()) == 100


def test_options_of_to_store(redis_server):
    stored = rows(0, 3).to_store(host="127.0.0.1", port=redis_server.port, decode_responses=True, max_connections=1)
    assert_same_rows(stored[:], rows(0, 3))
    with pytest.raises(TypeError, match="no_such_option"):
        rows(0, 3).to_store(host="127.0.0.1", port=redis_server.port, no_such_option=1)


def test_a_cluster_is_refused_by_name():
    with RedisServer("--cluster-enabled", "yes", "--cluster-port", str(free_port())) as server:
        for url in (server.url(), server.url() + "{tag}"):
            for connect in (ReplayBuffer.open, ReplayBuffer.exists, lambda url: ReplayBuffer(4, url)):
                with pytest.raises(StorageError, match="Redis Cluster, which is not supported"):
                    connect(url)


def test_no_password_shows():
    with RedisServer("--requirepass", "s3cret") as server:
        address = f"127.0.0.1:{server.port}"
        buffers = [ReplayBuffer(4, url) for url in (f"redis://:s3cret@{address}", f"redis://{address}?password=s3cret")]
        buffers.append(rows(0, 1).to_store(host="127.0.0.1", port=server.port, password="s3cret"))
        shown = [[b.location, repr(b), b._repr_html_(), len(pickle.loads(pickle.dumps(b)))] for b in buffers]
        for wrong in (f"redis://:s3cret2@{address}", f"redis://{address}", f"redis://:s3cret/x@{address}"):
            with pytest.raises((StorageError, ValueError), match="password") as caught:
                ReplayBuffer(4, wrong)
            shown.append(str(caught.getrepr(style="native", chain=True)).rpartition("\n")[2])
    assert "s3cret" not in str(shown)


def test_foreign_newer_and_damaged_keys(redis_server):
    server, url = client(redis_server), redis_server.url()
    name = url.partition("name=")[2]
    with pytest.raises(StorageError, match="holds no"):
        ReplayBuffer.open(url)
    server.set(f"{name}:rows", "someone else's")
    with pytest.raises(StorageError, match="holds no"):
        ReplayBuffer(4, url)
    assert server.getdel(f"{name}:rows") == b"someone else's"
    ReplayBuffer(4, url).extend(rows(0, 2))
    server.hdel(f"{name}:rows", "1")
    with pytest.raises(StorageError, match="rows are missing"):
        ReplayBuffer.open(url)[:]
    server.hset(f"{name}:meta", "version", 4)
    with pytest.raises(StorageError, match="newer"):
        ReplayBuffer.open(url)
