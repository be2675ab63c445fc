"""A ring on a Redis server.

`NAME:meta` is a hash with the manifest and the span, `NAME:rows` a hash from slot to record, `NAME:writers` each
writer's last append, and `NAME:sampler` a list of pieces. `NAME:lease`, which expires, holds writers off for a reader.
Every change is one script that declares its keys.
"""

import hashlib
import json
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from fastrl_lite._files import Result
from fastrl_lite._process import after_fork
from fastrl_lite.buffers.redis_server import RedisServer
from fastrl_lite.buffers.ring import MAX_CAPACITY, Evicted, Ring, Span
from fastrl_lite.buffers.tensor_storage import CHUNK_BYTES
from fastrl_lite.data import codec
from fastrl_lite.data.packing import Packed, repack
from fastrl_lite.errors import StorageError
from fastrl_lite.places import Reach

FORMAT = "fastrl_lite.redis"
VERSION = 1
MAX_ROW_BYTES = 64 << 20
_LEASE_MS = 3000
_KEYS = ("meta", "rows", "writers", "sampler", "lease")
_DONE, _WAIT, _GONE, _OTHER_SCHEMA, _EVICTED = range(5)

_CREATE = """
if redis.call('EXISTS', KEYS[1], KEYS[2], KEYS[3], KEYS[4]) == 0 then redis.call('HSET', KEYS[1], unpack(ARGV)) end
"""
# Every other script starts here, with the buffer's id and the caller's lease as its first two arguments.
_GUARD = f"""
local meta = redis.call('HMGET', KEYS[1], 'id', 'capacity', 'first', 'end', 'schema')
if meta[1] ~= ARGV[1] then return {_GONE} end
local capacity, first, last = tonumber(meta[2]), tonumber(meta[3]), tonumber(meta[4])
local lease = redis.call('GET', KEYS[5])
local leased = lease and lease ~= ARGV[2]
local function whole(number) return string.format('%d', number) end
"""
# A full server refuses only a script's first write, so a script is never left half done.
_APPEND = f"""
local writer, serial, schema, width, key = ARGV[3], ARGV[4], ARGV[5], tonumber(ARGV[6]), last + tonumber(ARGV[7])
if redis.call('HGET', KEYS[3], writer) == serial then return {_DONE} end
if leased then return {_WAIT} end
if meta[5] and meta[5] ~= schema then return {_OTHER_SCHEMA} end
local staged = tonumber(ARGV[8])
if redis.call('HLEN', KEYS[6]) < staged then return redis.error_reply('a large append expired before it was whole') end
redis.call('HSET', KEYS[3], writer, serial)
for piece = 0, staged do
  local data = piece < staged and redis.call('HGET', KEYS[6], piece) or ARGV[9]
  for block = 1, #data, 512 * width do
    local fields = {{}}
    for at = block, math.min(#data, block + 512 * width - 1), width do
      fields[#fields + 1] = whole(key % capacity)
      fields[#fields + 1] = string.sub(data, at, at + width - 1)
      key = key + 1
    end
    redis.call('HSET', KEYS[2], unpack(fields))
  end
end
redis.call('DEL', KEYS[6])
redis.call('HSET', KEYS[1], 'schema', schema, 'first', whole(math.max(first, key - capacity)), 'end', whole(key))
return {_DONE}
"""
_ASSIGN = f"""
if leased then return {_WAIT} end
if tonumber(ARGV[3]) < first then return {_EVICTED} end
for at = 4, #ARGV, 2 do redis.call('HSET', KEYS[2], ARGV[at], ARGV[at + 1]) end
redis.call('HINCRBY', KEYS[1], 'edits', 1)
return {_DONE}
"""
_LEASE = f"""
if leased then return {_WAIT} end
if ARGV[3] == '0' then redis.call('DEL', KEYS[5]) else redis.call('SET', KEYS[5], ARGV[2], 'PX', ARGV[3]) end
return {_DONE}
"""
_SET_NOTES = f"redis.call('HSET', KEYS[1], 'notes', ARGV[3]) return {_DONE}"
_SET_SAMPLER = f"""
redis.call('RPUSH', KEYS[4], unpack(ARGV, 3))
redis.call('LTRIM', KEYS[4], 2 - #ARGV, -1)
return {_DONE}
"""
_DELETE = f"redis.call('UNLINK', KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[5], KEYS[6]) return {_DONE}"


class RedisRing(Ring):
    """Readers take no lock: they read, and then check that their rows are still in the span."""

    reach = Reach.NETWORK

    def __init__(
        self, server: RedisServer, capacity: int | None = None, first: int = 0, id: bytes | None = None
    ) -> None:
        self._server, self.name = server, server.location
        self._start_afresh()
        after_fork(self, RedisRing._start_afresh)
        if capacity is not None:
            meta = {"format": FORMAT, "version": VERSION, "id": secrets.token_hex(8), "capacity": capacity}
            meta |= {"first": first, "end": first, "edits": 0, "notes": "{}"}
            server.call(
                lambda client: client.eval(_CREATE, 4, *self._keys[:4], *(x for pair in meta.items() for x in pair))
            )
        found = server.call(lambda client: client.hmget(self._keys[0], "format", "version", "id", "capacity"))
        if found[0] != FORMAT.encode():
            raise StorageError(f"{self.name} holds no fastrl_lite buffer")
        with codec.damaged(self.name):
            codec.check_version(int(found[1]), VERSION, self.name)
            self._id, self.capacity = id or found[2], int(found[3])
            if not self._id or not 1 <= self.capacity <= MAX_CAPACITY:
                raise ValueError("its id or capacity is malformed")
        self._span()

    @staticmethod
    def exists(server: RedisServer) -> bool:
        return bool(server.call(lambda client: client.exists(f"{server.name}:meta")))

    def _start_afresh(self) -> None:
        self._lock, self._writer, self._serial, self._leasing = threading.RLock(), secrets.token_hex(8), 0, False
        self._unconfirmed: bytes | None = None
        self._keys = [f"{self._server.name}:{key}" for key in (*_KEYS, f"staged-{self._writer}")]

    def __reduce__(self) -> tuple[Any, ...]:
        return RedisRing, (self._server, None, 0, self._id)

    def _run(self, script: str, *arguments: Any, wait: bool = True) -> int:
        while True:
            outcome = self._server.call(
                lambda client: client.eval(
                    _GUARD + script, len(self._keys), *self._keys, self._id, self._writer, *arguments
                )
            )
            if outcome == _GONE:
                raise self._gone()
            if outcome != _WAIT or not wait:
                return outcome
            time.sleep(0.002)

    def _gone(self) -> StorageError:
        return StorageError(f"the buffer at {self.name} is gone: deleted, or lost by the server")

    def _span(self) -> Span:
        fields = ["id", "first", "end", "edits"] + ["schema"] * (self.schema is None)
        found = self._server.call(lambda client: client.hmget(self._keys[0], fields))
        if found[0] != self._id:
            raise self._gone()
        if self.schema is None and found[4] is not None:
            self.schema = codec.decode_schema(found[4], self.name)
        with codec.damaged(self.name):
            span = Span(*map(int, found[1:4]))
            if not 0 <= span.first <= span.end <= span.first + (self.capacity if self.schema else 0) < 2**53:
                raise ValueError("its span does not fit its capacity")
        return span

    def hold(self, action: Callable[[Span], Result], write: bool = False, firm: bool = False) -> Result:
        with self._lock:
            if not firm or self._leasing:
                return action(self._span())
            with suppress(StorageError):  # a full server grants no lease, but takes no appends either
                self._leasing = self._run(_LEASE, _LEASE_MS) == _DONE
            try:
                return action(self._span())
            finally:
                self._leasing = False
                with suppress(StorageError):
                    self._run(_LEASE, 0, wait=False)

    def append(self, packed: Packed) -> None:
        if packed[0].row_bytes > MAX_ROW_BYTES:
            raise ValueError(f"a row of {packed[0].row_bytes:,} bytes is past Redis's limit here of {MAX_ROW_BYTES:,}")
        with self._lock:
            # After a failure the server may have the rows all the same. Their retry keeps its serial number.
            if self._unconfirmed is None or self._unconfirmed != _digest(packed):
                self._serial += 1
            try:
                while self._send(packed) == _OTHER_SCHEMA:
                    self.schema = None
                    self._span()
                    if self.schema is None or self.schema == packed[0]:
                        raise StorageError(f"{self.name} is damaged: its schema is not as it was written")
                    packed = self.schema, repack(packed, self.schema)
            except BaseException:
                self._unconfirmed = _digest(packed)
                raise
            self._unconfirmed, self.schema = None, packed[0]

    def _send(self, packed: Packed) -> int:
        schema, rows = packed[0], packed[1][-self.capacity :]
        step = max(1, CHUNK_BYTES // schema.row_bytes)
        *staged, last = (rows[start : start + step].reshape(-1).data for start in range(0, len(rows), step))
        try:
            for number, piece in enumerate(staged):
                self._stage(number, piece)
            described = codec.encode_schema(schema), schema.row_bytes, len(packed[1]) - len(rows), len(staged)
            return self._run(_APPEND, self._writer, self._serial, *described, last)
        except StorageError:
            if staged:
                with suppress(StorageError):
                    self._server.call(lambda client: client.unlink(self._keys[5]))
            raise

    def _stage(self, number: int, piece: memoryview) -> None:
        key = self._keys[5]
        self._server.call(lambda client: client.pipeline().hset(key, str(number), piece).expire(key, 600).execute())

    def records(self, keys: np.ndarray) -> np.ndarray:
        assert self.schema is not None
        real = keys[keys >= 0]
        records = np.zeros((*keys.shape, self.schema.row_bytes), np.uint8)
        if len(real):
            step = max(1, CHUNK_BYTES // self.schema.row_bytes)
            data = b"".join(self._fetch(real[start : start + step]) for start in range(0, len(real), step))
            if len(data) != len(real) * self.schema.row_bytes:
                raise StorageError(f"{self.name} is damaged: a row has the wrong size")
            records[keys >= 0] = codec.decode_records(self.schema, data, self.name)
        return records

    def _fetch(self, keys: np.ndarray) -> bytes:
        def fetch(client: Any) -> list[Any]:
            pipeline = client.pipeline(transaction=False)
            pipeline.execute_command("HMGET", self._keys[1], *(keys % self.capacity).tolist())
            pipeline.execute_command("HMGET", self._keys[0], "id", "first")
            return (pipeline.pexpire(self._keys[4], _LEASE_MS) if self._leasing else pipeline).execute()

        rows, (id, first), *_ = self._server.call(fetch)
        if id != self._id:
            raise self._gone()
        if keys.min() < int(first):
            raise Evicted(f"writers evicted rows of {self.name} while they were being read")
        if None in rows:
            raise StorageError(f"{self.name} is damaged: rows are missing, as when the server evicts keys")
        return b"".join(rows)

    def assign(self, keys: np.ndarray, rows: np.ndarray) -> None:
        step = max(1, min(4096, CHUNK_BYTES // rows.shape[1]))
        for start in range(0, len(keys), step):
            part = keys[start : start + step]
            pairs = zip((part % self.capacity).tolist(), map(bytes, rows[start : start + step]))
            if self._run(_ASSIGN, int(part.min()), *(value for pair in pairs for value in pair)) == _EVICTED:
                raise Evicted(f"writers evicted rows of {self.name} while they were being assigned")

    def notes(self, **changes: Any) -> dict[str, Any]:
        stored = self._server.call(lambda client: client.hget(self._keys[0], "notes"))
        notes = codec.parse_json(stored or "{}", self.name) | changes
        if changes:
            self._run(_SET_NOTES, json.dumps(notes))
        return notes

    def load_sampler(self) -> bytes | None:
        return b"".join(self._server.call(lambda client: client.lrange(self._keys[3], 0, -1))) or None

    def save_sampler(self, state: bytes) -> None:
        self._run(_SET_SAMPLER, *(state[at : at + CHUNK_BYTES] for at in range(0, len(state), CHUNK_BYTES)))

    def flush(self) -> None:
        """The server has every row already; what reaches its disk is for its own settings to say."""

    def close(self) -> None:
        self._server.client.connection_pool.disconnect()

    def delete(self) -> None:
        self._run(_DELETE)

    def abandon(self) -> None:
        """Remove a buffer that could not be finished, if the server still answers."""
        with suppress(StorageError):
            self.delete()
        self.close()


def _digest(packed: Packed) -> bytes:
    return hashlib.blake2b(packed[1].data).digest()
