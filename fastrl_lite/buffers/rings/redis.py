"""A ring on a Redis server.

Every change is one script, so writers need no lock. Readers take none either: they read, and then check that their
rows are still in the span. An assignment takes a lease, which holds writers off until it expires.

An append is stored once, however often it is sent: the server keeps the serial number of each writer's last one.
"""

import hashlib
import json
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fastrl_lite._files import Result
from fastrl_lite.buffers.blocks import CHUNK_BYTES, rows_in_chunk
from fastrl_lite.buffers.rings import redis_scripts as scripts
from fastrl_lite.buffers.rings.base import Evicted, Ring
from fastrl_lite.buffers.rings.redis_server import Argument, RedisServer
from fastrl_lite.buffers.span import MAX_CAPACITY, Span
from fastrl_lite.data import codec
from fastrl_lite.data.rows import Rows
from fastrl_lite.errors import StorageError
from fastrl_lite.places import Reach

FORMAT = "fastrl_lite.redis"
VERSION = 1
MAX_ROW_BYTES = 64 << 20
_LEASE_MS = 3000
_STAGED_SECONDS = 600
_RETRY_SECONDS = 0.002
_ROWS_AN_ASSIGNMENT = 4096
_LUA_INTEGER_LIMIT = 2**53


class RingKeys(NamedTuple):
    meta: str  # a hash with the manifest and the span
    rows: str  # a hash from slot to record
    writers: str  # a hash from each writer to the serial number of its last append
    sampler: str  # a list of pieces
    lease: str  # expires
    staged: str  # a hash with the pieces of this writer's large append; expires

    @staticmethod
    def of(name: str, writer: str) -> "RingKeys":
        endings = ("meta", "rows", "writers", "sampler", "lease", f"staged-{writer}")
        return RingKeys(*(f"{name}:{ending}" for ending in endings))


class RedisRing(Ring):
    """With a `capacity`, a ring that is not there is created, and its keys start at `first`."""

    reach = Reach.NETWORK

    def __init__(
        self, server: RedisServer, capacity: int | None = None, first: int = 0, expected_id: bytes | None = None
    ) -> None:
        self._server = server
        self.name = server.location
        super().__init__()
        if capacity is not None:
            self._create_if_absent(capacity, first)
        stored_format, version, stored_id, stored_capacity = self._read_meta("format", "version", "id", "capacity")
        if stored_format != FORMAT.encode():
            raise StorageError(f"{self.name} holds no fastrl_lite buffer")
        with codec.damaged(self.name):
            codec.check_version(int(version), VERSION, self.name)
            self._id: bytes = expected_id or stored_id
            self.capacity = int(stored_capacity)
            if not self._id or not 1 <= self.capacity <= MAX_CAPACITY:
                raise ValueError("its id or capacity is malformed")
        self._read_span()

    @staticmethod
    def exists(server: RedisServer) -> bool:
        return bool(server.call(lambda client: client.exists(f"{server.name}:meta")))

    def __reduce__(self) -> tuple[object, ...]:
        return RedisRing, (self._server, None, 0, self._id)

    @property
    def identity(self) -> str:
        return self._id.decode()

    def _start_in_this_process(self) -> None:
        super()._start_in_this_process()
        self._writer = secrets.token_hex(8)
        self._serial = 0
        self._has_lease = False
        self._unconfirmed: bytes | None = None  # the digest of an append that failed, but may have been stored
        self._keys = RingKeys.of(self._server.name, self._writer)

    def _create_if_absent(self, capacity: int, first: int) -> None:
        meta: dict[str, Argument] = {
            "format": FORMAT,
            "version": VERSION,
            "id": secrets.token_hex(8),
            "capacity": capacity,
            "first": first,
            "end": first,
            "edits": 0,
            "notes": "{}",
        }
        lasting_keys = self._keys.meta, self._keys.rows, self._keys.writers, self._keys.sampler
        self._server.run_script(scripts.CREATE, lasting_keys, [part for pair in meta.items() for part in pair])

    def _run(self, script: str, *arguments: Argument, wait: bool = True) -> int:
        """Run a script behind the guard, and with `wait` again for as long as another handle has the lease."""
        while True:
            outcome = self._server.run_script(scripts.GUARD + script, self._keys, (self._id, self._writer, *arguments))
            if outcome == scripts.GONE:
                raise self._gone()
            if outcome != scripts.WAIT or not wait:
                return outcome
            time.sleep(_RETRY_SECONDS)

    def _gone(self) -> StorageError:
        return StorageError(f"the buffer at {self.name} is gone: deleted, or lost by the server")

    def _read_meta(self, *fields: str) -> list[bytes]:
        """A field that is not there reads None, which `codec.damaged` reports where it is needed."""
        return self._server.call(lambda client: client.hmget(self._keys.meta, fields))

    def _read_span(self) -> Span:
        """Also takes up the schema, if this handle has yet to see one."""
        fields = ["id", "first", "end", "edits"]
        if self.schema is None:
            fields.append("schema")
        stored_id, first, end, edits, *schema = self._read_meta(*fields)
        if stored_id != self._id:
            raise self._gone()
        if schema and schema[0] is not None:
            self.schema = codec.decode_schema(schema[0], self.name)
        with codec.damaged(self.name):
            span = Span(int(first), int(end), int(edits))
            most_rows = 0 if self.schema is None else self.capacity
            if not 0 <= span.first <= span.end <= span.first + most_rows < _LUA_INTEGER_LIMIT:
                raise ValueError("its span does not fit its capacity")
        return span

    def hold(self, action: Callable[[Span], Result], write: bool = False) -> Result:
        with self._lock:
            if not write or self._has_lease:
                return action(self._read_span())
            with suppress(StorageError):  # a full server grants no lease, but takes no appends either
                self._has_lease = self._run(scripts.LEASE, _LEASE_MS) == scripts.DONE
            try:
                return action(self._read_span())
            finally:
                self._has_lease = False
                with suppress(StorageError):
                    self._run(scripts.LEASE, 0, wait=False)

    def append(self, rows: Rows) -> None:
        row_bytes = rows.schema.row_bytes
        if row_bytes > MAX_ROW_BYTES:
            raise ValueError(f"a row of {row_bytes:,} bytes is past Redis's limit here of {MAX_ROW_BYTES:,}")
        with self._lock:
            # After a failure the server may have the rows all the same. Their retry keeps its serial number.
            is_retry = self._unconfirmed is not None and self._unconfirmed == _digest(rows)
            if not is_retry:
                self._serial += 1
            try:
                while self._send(rows) == scripts.OTHER_SCHEMA:
                    rows = self._in_stored_schema(rows)
            except BaseException:
                self._unconfirmed = _digest(rows)
                raise
            self._unconfirmed = None
            self.schema = rows.schema

    def _in_stored_schema(self, rows: Rows) -> Rows:
        """For when another writer made the first write, with another layout."""
        self.schema = None
        self._read_span()
        if self.schema is None or self.schema == rows.schema:
            raise StorageError(f"{self.name} is damaged: its schema is not as it was written")
        return rows.repack(self.schema)

    def _send(self, rows: Rows) -> int:
        """All pieces but the last are staged on the server first, and one script then stores them together."""
        records = rows.records[-self.capacity :]
        skipped = len(rows) - len(records)
        row_bytes = rows.schema.row_bytes
        size = rows_in_chunk(row_bytes)
        *staged, last = (records[start : start + size].reshape(-1).data for start in range(0, len(records), size))
        try:
            for number, piece in enumerate(staged):
                self._stage(number, piece)
            schema = codec.encode_schema(rows.schema)
            return self._run(scripts.APPEND, self._serial, schema, row_bytes, skipped, len(staged), last)
        except StorageError:
            if staged:
                with suppress(StorageError):
                    self._server.call(lambda client: client.unlink(self._keys.staged))
            raise

    def _stage(self, number: int, piece: memoryview) -> None:
        key = self._keys.staged
        self._server.run_commands([("HSET", key, number, piece), ("EXPIRE", key, _STAGED_SECONDS)], atomic=True)

    def fetch(self, keys: np.ndarray) -> tuple[np.ndarray, int]:
        assert self.schema is not None
        row_bytes = self.schema.row_bytes
        records = np.zeros((*keys.shape, row_bytes), np.uint8)
        is_real = keys >= 0
        real_keys = keys[is_real]
        if not len(real_keys):
            return records, 0
        size = rows_in_chunk(row_bytes)
        chunks = (self._fetch(real_keys[start : start + size]) for start in range(0, len(real_keys), size))
        parts, trusted_from = zip(*chunks)
        data = b"".join(parts)
        if len(data) != len(real_keys) * row_bytes:
            raise StorageError(f"{self.name} is damaged: a row has the wrong size")
        records[is_real] = codec.decode_records(self.schema, data, self.name)
        return records, max(trusted_from)

    def _fetch(self, keys: np.ndarray) -> tuple[bytes, int]:
        commands: list[tuple[Argument, ...]] = [
            ("HMGET", self._keys.rows, *(keys % self.capacity).tolist()),
            ("HMGET", self._keys.meta, "id", "first"),  # after the rows, so that it vouches for them
        ]
        if self._has_lease:
            commands.append(("PEXPIRE", self._keys.lease, _LEASE_MS))
        records, (stored_id, first), *_ = self._server.run_commands(commands)
        if stored_id != self._id:
            raise self._gone()
        if None in records:
            raise StorageError(f"{self.name} is damaged: rows are missing, as when the server evicts keys")
        return b"".join(records), int(first) if keys.min() < int(first) else 0

    def assign(self, keys: np.ndarray, records: np.ndarray) -> None:
        size = min(_ROWS_AN_ASSIGNMENT, rows_in_chunk(records.shape[1]))
        for start in range(0, len(keys), size):
            chunk = keys[start : start + size]
            slots_and_records: list[Argument] = []
            for slot, record in zip((chunk % self.capacity).tolist(), records[start : start + size]):
                slots_and_records += [slot, record.tobytes()]
            if self._run(scripts.ASSIGN, int(chunk.min()), *slots_and_records) == scripts.EVICTED:
                raise Evicted(f"writers evicted rows of {self.name} while they were being assigned")

    def read_notes(self) -> dict[str, object]:
        (stored,) = self._read_meta("notes")
        return codec.parse_json(stored or "{}", self.name)

    def write_notes(self, changes: Mapping[str, object]) -> None:
        if changes:
            self._run(scripts.SET_NOTES, json.dumps({**self.read_notes(), **changes}))

    def load_sampler(self) -> bytes | None:
        pieces = self._server.call(lambda client: client.lrange(self._keys.sampler, 0, -1))
        return b"".join(pieces) or None

    def save_sampler(self, state: bytes) -> None:
        pieces = [state[start : start + CHUNK_BYTES] for start in range(0, len(state), CHUNK_BYTES)]
        self._run(scripts.SET_SAMPLER, *pieces)

    def flush(self) -> None:
        """The server has every row already; what reaches its disk is for its own settings to say."""

    def close(self) -> None:
        self._server.disconnect()

    def delete(self) -> None:
        self._run(scripts.DELETE)


def _digest(rows: Rows) -> bytes:
    return hashlib.blake2b(rows.records.data).digest()
