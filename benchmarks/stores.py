"""Redis, SQLite and the queues."""

import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing

import torch
from harness import OURS, Result, Rival, race, repeating
from sampling import LEARNER, make_rows, read
from servers import RedisServer

from fastrl_lite import QueueStorage, SQLExperienceStorage, StepBatch, VectorStepper


def redis() -> Iterator[Result]:
    from tensordict import TensorDict

    rows = make_rows(200_000)
    with RedisServer() as server:
        where = {"host": "127.0.0.1", "port": server.port}
        ours, theirs = rows.to_store(**where), TensorDict({n: rows[n] for n in LEARNER}, [len(rows)]).to_store(**where)
        rivals = {
            OURS: repeating(lambda: read(ours.sample(256)), 300),
            "tensordict": repeating(lambda: read(theirs[torch.randint(len(rows), (256,))]), 50),
        }
        yield from race("sample 256 of 200,000 from Redis", "samples/s", rivals, {"tensordict": 4})
        theirs.close()


def bare_writer(connection: sqlite3.Connection, journal_mode: str) -> Rival:
    """Writes the table's present rows again and again."""
    connection.execute(f"PRAGMA journal_mode = {journal_mode}")
    names = [f'"{column[1]}"' for column in connection.execute("PRAGMA table_info(experience)") if not column[5]]
    values = connection.execute(f"SELECT {', '.join(names)} FROM experience").fetchall()
    insert = f"INSERT INTO experience ({', '.join(names)}) VALUES ({', '.join('?' * len(names))})"

    def write() -> None:
        with connection:
            connection.executemany(insert, values)

    return repeating(write, 40)


def sqlite() -> Iterator[Result]:
    batch = next(iter(VectorStepper("CartPole-v1", num_envs=64, seed=0).batch_steps(1024)))
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        store = stack.enter_context(SQLExperienceStorage(f"{directory}/rows.db"))
        store.write(batch)
        rivals = {OURS: repeating(lambda: store.write(batch), 40)}
        for name, mode in (("bare executemany", "DELETE"), ("the same in WAL mode", "WAL")):
            copy = shutil.copy(f"{directory}/rows.db", f"{directory}/{mode}.db")
            rivals[name] = bare_writer(stack.enter_context(closing(sqlite3.connect(copy))), mode)
        yield from race("write 1,024 rows to SQLite", "writes/s", rivals, {"bare executemany": 0.5})


def queues() -> Iterator[Result]:
    items = [StepBatch.stack([{"model_version": version}]) for version in range(97)]

    def holding(count, priority_fn):
        queue, turns = QueueStorage(count + 1, priority_fn=priority_fn), iter(range(10**9))
        for turn in range(count):
            queue.put_batch(items[turn % 97])
        return repeating(lambda: (queue.put_batch(items[next(turns) % 97]), queue.get_batch(1, 0)), 3000)

    for kind, priority_fn in (("first-in first-out", None), ("priority", "linear_decay")):
        rivals = {OURS: holding(100_000, priority_fn), "1,000 items": holding(1000, priority_fn)}
        yield from race(f"put and get, {kind} queue of 100,000", "pairs/s", rivals, {"1,000 items": 0.5})
