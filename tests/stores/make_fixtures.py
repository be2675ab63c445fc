"""Makes `tests/fixtures/stores_v1` or `stores_v2`, with the released code that wrote that version.

Run it in a checkout of commit 7e13582 or 81447c2, as `PYTHONPATH=. python path/to/make_fixtures.py 1` or `2`.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import redis

import fastrl_lite
from fastrl_lite import PrioritizedSampler, ReplayBuffer, StepBatch, VectorStepper

TESTS = Path(__file__).parents[1]


def steps(start, stop, text=False):
    """Single steps as those releases made them, with no `next_step_n`. `wide` has a checksum of its own."""
    n = np.arange(start, stop)
    columns = {"n": n, "step_n": n + 1, "discount": np.ones(len(n), np.float32), "reward": n / 2}
    if text:
        columns |= {"text": ["é\n" * k for k in n], "tokens": fastrl_lite.Ragged([np.arange(k % 3) for k in n])}
    else:
        columns["wide"] = n.astype(np.uint8)[:, None].repeat(1024, 1) if start >= 100 else n[:, None].repeat(2, 1)
    return StepBatch(columns)


def leave_journal_open(buffer, write):
    """As a writer does that is killed after its commit, and after moving some rows to their slots."""
    from fastrl_lite.buffers.rings import redis_journal, redis_scripts, redis_writer

    def move_one_batch(self, between_batches):
        self.run(redis_scripts.FINISH, b"0", 2, 1 << 20)

    redis_journal.BATCH_ROWS, redis_writer.RedisWriter._finish_journal = 2, move_one_batch
    write(buffer)


def make_rings(url, version):
    plain = ReplayBuffer(6, url + "plain", sampler=PrioritizedSampler())
    plain.extend(steps(0, 8))
    plain.update_priorities([2, 3, 4, 5, 6], 0.0)
    plain.flush()
    ReplayBuffer(2, url + "wide").extend(steps(100, 103))
    ReplayBuffer(6, url + "unwritten")
    collect = "collect CartPole-v1 --steps 6 --nsteps 3 --gamma 0.5 --seed 0 --capacity 8 --out"
    subprocess.run([sys.executable, "-m", "fastrl_lite", *collect.split(), url + "collected"], check=True)
    if version == 1:
        return
    merged = VectorStepper("CartPole-v1", seed=0, n=6).nstep(3).firstlast(0.5)
    merged.sink(ReplayBuffer(8, url + "merged")).run()
    merged.sink(cleared := ReplayBuffer(8, url + "cleared")).run()
    cleared.clear()
    ReplayBuffer(6, url + "text").extend(steps(0, 8, text=True))
    rings = [ReplayBuffer(6, url + name) for name in ("appending", "appending-text", "assigning")]
    for ring, rows in zip(rings, [steps(0, 3), steps(0, 3, text=True), steps(10, 18)]):
        ring.extend(rows)
    leave_journal_open(rings[0], lambda ring: ring.extend(steps(3, 8)))
    leave_journal_open(rings[1], lambda ring: ring.extend(steps(3, 8, text=True)))
    leave_journal_open(rings[2], lambda ring: ring.__setitem__(slice(None), steps(2, 8)))


def dump(client):
    """Every key. Its bytes are written as Latin-1."""

    def text(value):
        if isinstance(value, dict):
            return {text(key): text(part) for key, part in sorted(value.items())}
        return [text(part) for part in value] if isinstance(value, list) else value.decode("latin-1")

    read = {b"hash": client.hgetall, b"list": lambda key: client.lrange(key, 0, -1), b"string": client.get}
    return text({key: read[client.type(key)](key) for key in client.scan_iter()})


def main(version):
    sys.path.append(str(TESTS))
    from servers import RedisServer

    folder = TESTS / "fixtures" / f"stores_v{version}"
    folder.mkdir()
    with RedisServer("--hash-max-listpack-entries", "0") as server:
        make_rings(f"redis://127.0.0.1:{server.port}/0?name=", version)
        keys = dump(redis.Redis("127.0.0.1", server.port))
    (folder / "redis.json").write_text(json.dumps(keys, separators=(",", ":")) + "\n")
    names = ["plain.db", "plain.jsonl"]
    if version == 2:
        names += ["plain.parquet", "text.db", "text.jsonl", "text.parquet"]
    for name in names:
        store = fastrl_lite.open_store(folder / name)
        store.write(steps(0, 8, text=name.startswith("text")))
        if name.endswith(".db"):
            store.read(2)
        store.close()


if __name__ == "__main__":
    main(int(sys.argv[1]))
