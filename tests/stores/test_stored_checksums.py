"""A changed byte in a row on Redis or in SQL is an error that names the row, and costs no other."""

import numpy as np
import pytest
import redis
from ragged_rows import three_rows
from store_samples import numbered, query, same

from fastrl_lite import ReplayBuffer, SQLExperienceStorage, StepBatch, StorageError

each_kind = pytest.mark.parametrize(
    "rows",
    [lambda: numbered(0, 3), three_rows, lambda: StepBatch({"n": [0, 1, 2], "wide": np.ones((3, 1024), np.uint8)})],
    ids=["plain", "text", "wide"],
)


def damaged_copies(row):
    """With each byte changed in turn, but for the middle of a wide array; and shorter, longer and as zeros."""
    positions = [at for at in range(len(row)) if not 20 < at < len(row) - 40]
    flipped = [row[:at] + bytes([row[at] ^ 16]) + row[at + 1 :] for at in positions]
    return [*flipped, row[:-1], row[:-4], row + b"\0", bytes(len(row)), b""]


@each_kind
def test_redis(redis_server, rows):
    buffer, client = ReplayBuffer(3, url := redis_server.url()), redis.Redis("127.0.0.1", redis_server.port)
    buffer.extend(rows())
    buffer.extend(rows())
    key = url.partition("name=")[2] + ":rows"
    for damaged in damaged_copies(client.hget(key, "1")):
        client.hset(key, "1", damaged)
        with pytest.raises(StorageError, match="row 4 "):
            buffer[:]
    assert same(buffer[[0, 2]], rows()[[0, 2]])


@each_kind
@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_sql(kind, rows, request, tmp_path):
    url = f"sqlite:///{tmp_path}/rows.db" if kind == "sqlite" else request.getfixturevalue("postgres_server").url()
    with SQLExperienceStorage(url) as store:
        store.write(rows())
        ((sound,),) = query(url, "SELECT data FROM experience WHERE id = 2")
        for damaged in damaged_copies(sound)[:: 1 if kind == "sqlite" else 7]:
            query(url, "UPDATE experience SET data = %s WHERE id = 2", damaged)
            for read in (lambda: store.read(3), lambda: list(store.scan(3))):
                with pytest.raises(StorageError, match="row 2 "):
                    read()
        query(url, "UPDATE experience SET data = %s, layout = layout - 1 WHERE id = 2", sound)
        with pytest.raises(StorageError, match="row 2 "):
            store.read(3)
        query(url, "DELETE FROM experience WHERE id = 2")
        assert same(store.read(3), rows()[[0, 2]])


def test_a_changed_layout_is_damage(tmp_path):
    SQLExperienceStorage(url := f"sqlite:///{tmp_path}/rows.db").write(numbered(0, 1))
    query(url, "UPDATE fastrl_lite_layouts SET header = replace(header, 'float32', 'int32')")
    with pytest.raises(StorageError, match="layout of row 1 "):
        SQLExperienceStorage(url).read(1)
