"""What was stored in version 2 of each format opens whole, and can be added to."""

import json
import shutil
from pathlib import Path

import pytest
import redis
from ragged_rows import three_rows

from fastrl_lite import ReplayBuffer, StepBatch, open_store

FIXTURES = Path(__file__).parents[1] / "fixtures"


def check_ring(buffer):
    assert list(buffer[:]) == list(three_rows()[1:]) and buffer.total_added == 3
    buffer.add(three_rows()[0])
    assert list(buffer[:]) == list(three_rows()[[2, 0]])


def test_redis_keys(redis_server):
    saved = json.loads((FIXTURES / "redis_v2.json").read_text())
    with redis.Redis("127.0.0.1", redis_server.port) as client:
        client.hset("v2:meta", mapping=saved["meta"])
        client.hset("v2:rows", mapping={slot: bytes.fromhex(row) for slot, row in saved["rows"].items()})
    check_ring(ReplayBuffer.open(f"redis://127.0.0.1:{redis_server.port}?name=v2", read_only=False))


@pytest.mark.parametrize("name", ["rows-v2.jsonl", "rows-v2.parquet", "stores-v2.db"])
def test_a_store(name, tmp_path):
    with open_store(path := shutil.copy(FIXTURES / name, tmp_path)) as store:
        store.write(three_rows())
    assert list(StepBatch.cat(open_store(path).scan(9))) == list(three_rows()) * 2
