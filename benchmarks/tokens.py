"""Rows of a language model: tokens and their log-probabilities, from 16 to 2,048 of each and mostly few."""

import pickle
import random
import sqlite3
import tempfile
import tracemalloc
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from harness import OURS, Result, memmap, race, repeating, result, timed
from torch.nn.utils.rnn import pad_sequence

from fastrl_lite import Ragged, ReplayBuffer, StepBatch
from fastrl_lite.stores import SQLExperienceStorage

ROWS, BATCH = 10_000, 64
Row = dict[str, torch.Tensor]


def make_rows(count: int, seed: int = 0) -> list[Row]:
    """The lengths are log-normal, with a median of 150 and a mean of about 240."""
    rng = np.random.default_rng(seed)
    lengths = rng.lognormal(np.log(150), 1, count).clip(16, 2048).astype(int).tolist()
    return [
        {"tokens": torch.randint(50_000, (n,)), "log_probs": -torch.rand(n), "reward": torch.rand(())} for n in lengths
    ]


def as_batch(rows: list[Row]) -> StepBatch:
    columns = {name: Ragged([row[name] for row in rows]) for name in ("tokens", "log_probs")}
    return StepBatch(columns | {"reward": torch.stack([row["reward"] for row in rows])})


def space() -> Iterator[Result]:
    def wrap_ten_times(buffer: ReplayBuffer) -> int:
        for number in range(10 * ROWS // BATCH):
            buffer.extend(batches[number % len(batches)])
        return sum(
            rows.tokens.values.nbytes + rows.log_probs.values.nbytes + rows.reward.nbytes for rows in buffer.scan()
        )

    batches = [as_batch(make_rows(BATCH, seed)) for seed in range(97)]
    work = "bytes of token rows after ten laps"
    with memmap(ROWS) as buffer:
        payload = wrap_ten_times(buffer)
        on_disk = sum(path.stat().st_blocks * 512 for path in Path(buffer.location).iterdir())
    yield result(f"{work}, in a directory", "the live payload", on_disk / payload, at_most=1.5)
    tracemalloc.start()
    payload = wrap_ten_times(buffer := ReplayBuffer(ROWS))
    in_memory, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    yield result(f"{work}, in memory", "the live payload", in_memory / payload, at_most=1.5)


def drawing() -> Iterator[Result]:
    from torchrl.data import ListStorage
    from torchrl.data import ReplayBuffer as TorchRLBuffer

    def pad(drawn: list[Row]) -> tuple[torch.Tensor, ...]:
        """With one mask, where ours makes one for each field."""
        tokens = pad_sequence([row["tokens"] for row in drawn], batch_first=True)
        log_probs = pad_sequence([row["log_probs"] for row in drawn], batch_first=True)
        lengths = torch.tensor([len(row["tokens"]) for row in drawn])
        mask = torch.arange(tokens.shape[1]) < lengths[:, None]
        return tokens, log_probs, mask, torch.stack([row["reward"] for row in drawn])

    def draw(buffer: ReplayBuffer) -> tuple[torch.Tensor, ...]:
        batch = buffer.sample(BATCH).pad()
        return batch.tokens, batch.log_probs, batch.tokens_mask, batch.reward

    rows = make_rows(ROWS)
    torchrl = TorchRLBuffer(storage=ListStorage(ROWS), collate_fn=pad)
    torchrl.extend(rows)
    peers = {
        "a list, and pad_sequence": repeating(lambda: pad(random.choices(rows, k=BATCH)), 300),
        "TorchRL's ListStorage": repeating(lambda: torchrl.sample(BATCH), 300),
    }
    with memmap(ROWS) as on_disk:
        for place, buffer in (("in memory", ReplayBuffer(ROWS)), ("from a directory", on_disk)):
            buffer.extend(as_batch(rows))
            rivals = {OURS: repeating(lambda buffer=buffer: draw(buffer), 300), **peers}
            yield from race(
                f"draw and pad 64 token rows, {place}", "batches/s", rivals, {"a list, and pad_sequence": 2}
            )


def sqlite() -> Iterator[Result]:
    """Both sides start from a list of rows and end with their tensors, 64 rows a transaction."""
    groups = [make_rows(BATCH, seed) for seed in range(30)]

    def ours(path: Path) -> None:
        with SQLExperienceStorage(path) as store:
            for rows in groups:
                store.write(as_batch(rows))
            while len(batch := store.read(BATCH)):
                assert len(batch.tokens) == len(batch.log_probs) == len(batch.reward)

    def pickled(path: Path) -> None:
        with closing(sqlite3.connect(path)) as database:
            database.execute("CREATE TABLE rows (id INTEGER PRIMARY KEY, consumed INTEGER DEFAULT 0, data BLOB)")
            database.execute("CREATE INDEX unread ON rows (id) WHERE NOT consumed")
            for rows in groups:
                with database:
                    database.executemany("INSERT INTO rows (data) VALUES (?)", [(pickle.dumps(row),) for row in rows])
            query = f"SELECT id, data FROM rows WHERE NOT consumed ORDER BY id LIMIT {BATCH}"
            while found := database.execute(query).fetchall():
                with database:
                    database.executemany("UPDATE rows SET consumed = 1 WHERE id = ?", [(row[0],) for row in found])
                assert all(len(pickle.loads(data)) == 3 for _, data in found)

    def rival(work):
        def run() -> float:
            with tempfile.TemporaryDirectory() as directory:
                return timed(lambda: work(Path(directory) / "rows.db"), BATCH * len(groups))

        return run

    rivals = {OURS: rival(ours), "a pickle for each row": rival(pickled)}
    yield from race("write and read token rows through SQLite", "rows/s", rivals, {"a pickle for each row": 1})
