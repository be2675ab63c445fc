"""Rows and processes that the tests of stores share."""

import contextlib
import multiprocessing
import sqlite3
from pathlib import Path

import numpy as np
import psycopg
import torch

from fastrl_lite.data import StepBatch
from fastrl_lite.data.values import NUMPY_DTYPES, to_tensor

FIXTURES = Path(__file__).parent.parent / "fixtures"


def numbered(start, stop, **constants):
    numbers = torch.arange(start, stop)
    extras = {name: torch.full((stop - start,), value) for name, value in constants.items()}
    return StepBatch({"n": numbers, "state": numbers[:, None] * torch.tensor([0.5, -1.0]), **extras})


def awkward():
    nan, inf = float("nan"), float("inf")
    return StepBatch(
        {
            "state": {
                "pixels": np.array([[[255, 0]], [[1, 2]], [[3, 4]]], np.uint8),
                "pair": (torch.tensor([1, 2, 3], dtype=torch.int8), {"0": torch.tensor([[0.1], [-0.0], [1e-45]])}),
            },
            "reward": torch.tensor([nan, inf, -inf]),
            "episode_id": torch.tensor([2**53 + 1, -(2**63), 2**63 - 1]),
            "env_id": np.array([2**64 - 1, 0, 2**63], np.uint64),
            "half": torch.tensor([nan, 0.1, -3e38], dtype=torch.bfloat16),
            "double": np.array([0.1, -nan, 5e-324]),
            "terminated": torch.tensor([True, False, True]),
            "nothing": torch.zeros(3, 0, 2),
            'it\'s "é" {': torch.tensor([1 + 2j, complex(nan, 1), 0]),
        }
    )


def random_bits(count, seed=0):
    """Every dtype, with values drawn from all bit patterns."""
    rng = np.random.default_rng(seed)
    columns = {
        name: to_tensor(rng.integers(0, 256, (count, 2 * dtype.itemsize), np.uint8).view(dtype), name)
        for name, dtype in NUMPY_DTYPES.items()
    }
    return StepBatch(columns | {"bool": rng.random((count, 2)) < 0.5})


def same(got, expected):
    """Whether two batches agree bit for bit."""
    return len(got) == len(expected) and list(got) == list(expected)


def numbers(batches):
    return [n for batch in batches if len(batch) for n in batch.n.tolist()]


def drain(store, size=1000, **options):
    batches = []
    while len(batch := store.read(size, **options)):
        batches.append(batch)
    return batches


def query(url, sql, *parameters):
    """Run a statement on a connection of the test's own. Each `%s` in it stands for a parameter."""
    if url.startswith("sqlite"):
        connection, sql = sqlite3.connect(url.removeprefix("sqlite:///")), sql.replace("%s", "?")
    else:
        connection = psycopg.connect(url)
    with contextlib.closing(connection):
        cursor = connection.execute(sql, parameters) if parameters else connection.execute(sql)
        rows = cursor.fetchall() if cursor.description else None
        connection.commit()
        return rows


def forked(function, *args):
    process = multiprocessing.get_context("fork").Process(target=function, args=args)
    process.start()
    return process


def join(*processes):
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0] * len(processes)


def mutations(data, count, seed):
    """Damaged copies of `data`: cut, overwritten, spliced, or salted with hostile JSON."""
    rng = np.random.default_rng(seed)
    salts = [b"9" * 30, b"9" * 5000, b"-1", b"1e999", b"null", b"[" * 3000, b"{}", b"[]", b'"', b"\n", b"\xff", b"\0"]
    for _ in range(count):
        start = int(rng.integers(len(data)))
        stop = start + int(rng.integers(4))
        middle = [rng.bytes(stop - start), salts[rng.integers(len(salts))], data[rng.integers(len(data)) :][:9], b""]
        yield data[:start] if rng.random() < 0.1 else data[:start] + middle[rng.integers(4)] + data[stop:]
