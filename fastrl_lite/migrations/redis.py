"""Redis rings of versions 1 and 2, whose rows have no checksums and whose gamma is in their notes.

An upgrade works in place. Its first command changes the ring's id, which shuts out the open handles of earlier
releases, and sets the field `upgrading` of the meta hash to the first key without checksums. Short scripts then seal
a batch each and advance that field, and the last removes it. No writable handle opens until it is gone, so any number
of processes can do the work at once, or take it up after a kill.
"""

from collections.abc import Sequence

import numpy as np

from fastrl_lite.buffers.blocks import rows_in_chunk
from fastrl_lite.buffers.rings.redis.history import History
from fastrl_lite.buffers.rings.redis.journal import BATCH_ROWS
from fastrl_lite.buffers.rings.redis.ring import FORMAT, VERSION, RedisRing
from fastrl_lite.buffers.rings.redis.scripts import RingKeys
from fastrl_lite.buffers.rings.redis.server import Argument, RedisServer
from fastrl_lite.buffers.rings.redis.writer import RedisWriter, gamma_text
from fastrl_lite.data import codec
from fastrl_lite.data.rows import Rows
from fastrl_lite.migrations.notes import noted_gamma
from fastrl_lite.migrations.unsealed import add_checksums

_OLDER_VERSIONS = (b"1", b"2")
_ID_SUFFIX = b"-3"

# The arguments are the id, schema and notes that were read, and then fields and values for the meta hash.
_BEGIN = """
local meta = redis.call('HMGET', KEYS[1], 'id', 'schema', 'notes', 'first')
if meta[1] ~= ARGV[1] or (meta[2] or '') ~= ARGV[2] or (meta[3] or '') ~= ARGV[3] then return end
redis.call('PERSIST', KEYS[1])  -- even a full Redis allows this write, and then the rest of the script
redis.call('HSET', KEYS[1], 'upgrading', meta[4], unpack(ARGV, 4))
"""

# The arguments are the id, the batch's first key, the next batch's or '', and then slots and their sealed records.
_SEAL_BATCH = """
local meta_key, rows_key, lease_key, writers_key = unpack(KEYS)
local meta = redis.call('HMGET', meta_key, 'id', 'upgrading')
if meta[1] ~= ARGV[1] or meta[2] ~= ARGV[2] then return end
redis.call('PERSIST', meta_key)
for at = 4, #ARGV, 1024 do redis.call('HSET', rows_key, unpack(ARGV, at, math.min(#ARGV, at + 1023))) end
if ARGV[3] ~= '' then return redis.call('HSET', meta_key, 'upgrading', ARGV[3]) end
redis.call('UNLINK', lease_key, writers_key)  -- version 2 held a lease with no expiry while a journal was open
redis.call('HDEL', meta_key, 'upgrading')
"""


class OlderRedisRing(RedisRing):
    """Reads a ring before, during and after its upgrade, and changes nothing."""

    def __init__(
        self,
        server: RedisServer,
        capacity: None = None,
        first: int = 0,
        expected_id: bytes | None = None,
        history: History | None = None,
    ) -> None:
        super().__init__(server, None, first, expected_id or _upgraded_id(*_read_meta(server, "id")), history)

    def _state_fields(self) -> tuple[str | bytes, ...]:
        return *super()._state_fields(), "notes"

    def _take_state(self, reply: Sequence[bytes]) -> bool:
        meta: dict[str | bytes, bytes] = dict(zip(self._state_fields(), reply))
        notes = meta.pop("notes")
        if meta[b"id"] != self._id:
            meta |= {b"id": _upgraded_id(meta[b"id"]), b"gamma": _gamma_field(notes, self.name).encode()}
        return super()._take_state(list(meta.values()))

    def _unseal(self, keys: np.ndarray, records: list[bytes]) -> Rows:
        return super()._unseal(keys, add_checksums(self.stored_schema, records))


def is_older(server: RedisServer) -> bool:
    """Whether there is a ring, and it has yet to be upgraded in whole or in part."""
    stored_format, version, upgrading = _read_meta(server, "format", "version", "upgrading")
    return stored_format == FORMAT.encode() and (version in _OLDER_VERSIONS or upgrading is not None)


def upgrade(server: RedisServer) -> None:
    ring = OlderRedisRing(server)  # refuses a damaged description before anything is changed
    while True:
        version, upgrading, journal = _read_meta(server, "version", "upgrading", "journal")
        if version in _OLDER_VERSIONS:
            _begin(server)
        elif upgrading is None:
            return
        elif journal:
            RedisWriter(server, ring.identity.encode(), ring.capacity).finish_journal()
        else:
            _seal_batch(server, ring, upgrading)


def _begin(server: RedisServer) -> None:
    version, stored_id, header, notes = _read_meta(server, "version", "id", "schema", "notes")
    if version not in _OLDER_VERSIONS:  # another process was first
        return
    changes: list[Argument] = ["version", VERSION, "id", _upgraded_id(stored_id)]
    if header is not None:
        changes += "schema", codec.encode_schema(codec.decode_schema(header, server.location))
        changes += "gamma", _gamma_field(notes, server.location)
    meta_key = RingKeys.of(server.name).meta
    server.call(lambda client: client.eval(_BEGIN, 1, meta_key, stored_id, header or "", notes or "", *changes))


def _seal_batch(server: RedisServer, ring: RedisRing, upgrading: bytes) -> None:
    keys, end = RingKeys.of(server.name), ring.hold(lambda span: span.end)
    with codec.damaged(ring.name):
        start = int(upgrading)
        if not end - ring.capacity <= start <= end and _read_meta(server, "upgrading") == [upgrading]:
            raise ValueError("its upgrade has reached a key that it does not hold")
    stop = end if ring.schema is None else min(end, start + min(BATCH_ROWS, rows_in_chunk(ring.schema.likely_bytes)))
    arguments: list[Argument] = [ring.identity, upgrading, stop if stop < end else ""]
    if ring.schema is not None and start < stop:
        slots = [b"%d" % (key % ring.capacity) for key in range(start, stop)]
        records = server.call(lambda client: client.execute_command("HMGET", keys.rows, *slots))
        for slot, sealed in zip(slots, add_checksums(ring.schema, [record or b"" for record in records])):
            if sealed:  # a missing row stays missing
                arguments += slot, sealed
    names = keys.meta, keys.rows, keys.lease, f"{server.name}:writers"
    server.call(lambda client: client.eval(_SEAL_BATCH, len(names), *names, *arguments))


def _read_meta(server: RedisServer, *fields: str) -> list[bytes]:
    return server.call(lambda client: client.execute_command("HMGET", RingKeys.of(server.name).meta, *fields))


def _upgraded_id(stored_id: bytes | None) -> bytes:
    return stored_id.removesuffix(_ID_SUFFIX) + _ID_SUFFIX if stored_id else b""


def _gamma_field(notes: bytes | None, place: str) -> str:
    return gamma_text(noted_gamma(codec.parse_json(notes or "{}", place)))
