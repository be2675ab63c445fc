"""A ring on a Redis server.

Each change is made by one command of a script, so appends need no lock. Readers take none either: they read rows, and
then the meta hash, which tells whether those rows were evicted, assigned or lost in a restart meanwhile. A handle that
reads in order to write takes a lease, which holds other writers off until it expires. So does a reader that
assignments keep overtaking.
"""

import hashlib
import json
import math
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fastrl_lite._files import Result
from fastrl_lite.buffers.blocks import CHUNK_BYTES, rows_in_chunk
from fastrl_lite.buffers.rings.base import Ring, Wait
from fastrl_lite.buffers.rings.redis import scripts
from fastrl_lite.buffers.rings.redis.history import History, Mark
from fastrl_lite.buffers.rings.redis.journal import OpenJournal
from fastrl_lite.buffers.rings.redis.scripts import RingKeys
from fastrl_lite.buffers.rings.redis.server import Argument, RedisServer
from fastrl_lite.buffers.rings.redis.writer import RedisWriter, gamma_text, gone
from fastrl_lite.buffers.span import MAX_CAPACITY, UPDATE_EDITS, Span
from fastrl_lite.data import codec
from fastrl_lite.data.merged import joint_gamma, stored_gamma
from fastrl_lite.data.rows import Rows, check_row_sizes
from fastrl_lite.errors import StorageError
from fastrl_lite.places import Reach

FORMAT = "fastrl_lite.redis"
VERSION = codec.VERSION
MAX_ROW_BYTES = 64 << 20
PATIENCE_SECONDS = 2.0  # for which a read starts again when assignments come between its commands
_LEASING_SECONDS = 10.0  # after that has not been enough, for which reads take the lease
_OVERTAKEN_SECONDS = 30.0  # after which an action that is still overtaken fails
_ROWS_A_READ = 65_536  # in one command, during which the server answers nobody
_TRIES_A_READ = 20
_LUA_INTEGER_LIMIT = 2**53
_STATE_FIELDS = (b"id", b"first", b"end", b"edits", b"run", b"journal", b"closed", b"gamma")


class _Overtaken(StorageError):
    """What has been read no longer fits what the ring holds, so the action must start again."""


class _State(NamedTuple):
    """The meta hash at one moment."""

    span: Span = Span()
    journal: OpenJournal | None = None
    closed: bytes | None = None  # the last journal that stayed open beyond one script


class RedisRing(Ring):
    """With a `capacity`, a ring that is not there is created, and its keys start at `first`."""

    reach = Reach.NETWORK

    def __init__(
        self,
        server: RedisServer,
        capacity: int | None = None,
        first: int = 0,
        expected_id: bytes | None = None,
        history: History | None = None,
    ) -> None:
        self._server = server
        self._keys = RingKeys.of(server.name)
        self.name = server.location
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
        super().__init__()
        self._history = history or History(server)
        self._state = _State()
        self._state_reply: Sequence[bytes] = ()  # from which the state was parsed
        self._edits_read: int | None = None  # the count of edits when this action began to read rows
        self._leasing_until = 0.0
        self._read_span()

    @staticmethod
    def exists(server: RedisServer) -> bool:
        return bool(server.call(lambda client: client.exists(f"{server.name}:meta")))

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._server, None, 0, self._id, self._history)

    @property
    def identity(self) -> str:
        return self._id.decode()

    def _start_in_this_process(self) -> None:
        super()._start_in_this_process()
        self._writer = RedisWriter(self._server, self._id, self.capacity)
        self._serial = 0  # of this writer's last append
        self._unconfirmed: bytes | None = None  # the digest of an append that failed, but may have been stored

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
        keys = [key for key in self._keys if key not in (self._keys.lease, self._keys.staged)]  # those two expire
        arguments = [part for pair in meta.items() for part in pair]
        self._server.call(lambda client: client.eval(scripts.CREATE, len(keys), *keys, *arguments))

    # The state of the ring

    def _read_meta(self, *fields: str | bytes) -> list[bytes]:
        """A field that is not there reads None, which `codec.damaged` reports where it is needed."""
        return self._server.call(lambda client: client.execute_command("HMGET", self._keys.meta, *fields))

    def _state_fields(self) -> tuple[str | bytes, ...]:
        fields = *_STATE_FIELDS, *self._history.fields()
        return fields if self.schema is not None else (*fields, "schema")

    def _read_span(self) -> Span:
        while not self._take_state(self._read_meta(*self._state_fields())):
            pass
        return self._state.span

    def _take_state(self, reply: Sequence[bytes]) -> bool:
        """From the values of `_state_fields`. False if the ring has gone back, and they must be read again."""
        if reply == self._state_reply:
            return True
        stored_id, first, end, edits, run, journal_text, closed, gamma_field, reached, forgotten, *schema = reply
        if stored_id != self._id:
            raise gone(self._server)
        if schema and schema[0] is not None:
            self.schema = codec.decode_schema(schema[0], self.name)
        with codec.damaged(self.name):
            journal = OpenJournal.parse(journal_text) if journal_text else None
            span = Span(int(first), *(journal[:2] if journal else (int(end), int(edits))))
            most_rows = 0 if self.schema is None else self.capacity
            if not 0 <= span.first <= span.end <= span.first + most_rows < _LUA_INTEGER_LIMIT:
                raise ValueError("its span does not fit its capacity")
            gamma = stored_gamma(float(gamma_field)) if gamma_field else None
            if gamma_text(gamma).encode() != (gamma_field or b""):
                raise ValueError("its gamma is malformed")
            if self.schema is not None:
                self.schema = self.schema.with_gamma(gamma if span.first < span.end else None)
            latest = Mark((run or b"").decode(), span.end + span.edits)
            has_gone_back = self._history.has_gone_back(latest, reached, forgotten)
        if has_gone_back:
            self.rewinds += 1
            self.schema = None  # even the first write may be lost
            self._state_reply = ()
            self._history.seen = Mark()
            return False
        self._state = _State(span, journal, closed)
        self._history.seen = latest
        self._state_reply = reply
        return True

    def at_one_moment(self, action: Callable[[Span], Result], write: bool = False, wait: Wait = Wait.BRIEFLY) -> Result:
        with self._lock:
            first_failure = math.inf
            while True:
                try:
                    return super().at_one_moment(action, write or time.monotonic() < self._leasing_until, wait)
                except _Overtaken:
                    now = time.monotonic()
                    first_failure = min(first_failure, now)
                    if now - first_failure > _OVERTAKEN_SECONDS:
                        raise
                    if now - first_failure > PATIENCE_SECONDS:
                        self._leasing_until = now + _LEASING_SECONDS

    def hold(self, action: Callable[[Span], Result], write: bool = False) -> Result:
        with self._lock:
            if write:
                with self._writer.lease():
                    return self.hold(action)
            rewinds = self.rewinds
            span = self._read_span()
            if self._oldest is None:
                self._edits_read = None
            elif self.rewinds != rewinds:  # the copy of the oldest rows is from before
                raise self._gone_back()
            return action(span)

    def _gone_back(self) -> _Overtaken:
        return _Overtaken(f"{self.name} was put back to an earlier time while it was being used")

    # Reading

    def fetch_rows(self, keys: np.ndarray) -> tuple[Rows, int]:
        rows = Rows.zeros(self.stored_schema, len(keys))
        is_real = keys >= 0
        real_keys = keys[is_real]
        if not len(real_keys):
            return rows, 0
        size = min(_ROWS_A_READ, rows_in_chunk(rows.schema.likely_bytes))
        chunks = (self._fetch(real_keys[start : start + size]) for start in range(0, len(real_keys), size))
        parts, trusted_from = zip(*chunks)
        rows.fill_rows(is_real, Rows.join([part.with_gamma(None) for part in parts]))
        return rows.with_gamma(parts[-1].schema.gamma), max(trusted_from)

    def _fetch(self, keys: np.ndarray) -> tuple[Rows, int]:
        self._writer.renew_lease()
        edits_before = self._state.span.edits
        tries = (self._try_to_fetch(keys) for _ in range(_TRIES_A_READ))
        data = next((data for data in tries if data is not None), None)
        if data is None:
            raise _Overtaken(f"large assignments to {self.name} leave no time to read it")
        span = self._state.span
        if self._edits_read is None:
            self._edits_read = edits_before
        elif self._edits_read != span.edits:
            raise _Overtaken(f"rows of {self.name} were assigned while they were being read")
        return data, span.first if keys.min() < span.first else 0

    def _try_to_fetch(self, keys: np.ndarray) -> Rows | None:
        """None if a journal that may hold these keys has been opened or closed since the state was last read."""
        span, journal, closed = self._state
        if journal and keys.max() < journal.base:  # it is of a later append
            journal = None
        slots = [b"%d" % slot for slot in (keys % self.capacity).tolist()]  # redis-py is slower to format them
        commands: list[tuple[Argument, ...]] = [
            ("HMGET", self._keys.rows, *slots),
            ("HMGET", self._keys.meta, *self._state_fields()),  # after the rows, so that it vouches for them
        ]
        if journal:  # before the rows, since a record is in its slot by the time it leaves the journal
            names = journal.block_names(keys)
            commands.insert(0, ("HMGET", self._keys.journal, scripts.SEAL, *names))
        *from_journal, records, state = self._server.run_commands(commands)
        if not self._take_state(state):
            raise self._gone_back()
        may_be_affected = journal is not None or self._state.span.edits != span.edits
        if may_be_affected and (self._state.journal, self._state.closed) != (journal, closed):
            return None
        if journal:
            seal, *blocks = from_journal[0]
            if seal is None:
                raise self._rows_missing()
            journal.overlay(keys, records, dict(zip(names, blocks)))
        evicted = np.flatnonzero(keys < self._state.span.first).tolist()  # their slots may hold anything, or nothing
        if evicted:
            (zeros,) = codec.seal(Rows.zeros(self.stored_schema, 1))
            for position in evicted:
                records[position] = zeros
        if None in records:
            raise self._rows_missing()
        return self._unseal(keys, records)

    def _unseal(self, keys: np.ndarray, records: list[bytes]) -> Rows:
        return codec.unseal(self.stored_schema, records, keys, self.name)

    def _rows_missing(self) -> StorageError:
        return StorageError(f"{self.name} is damaged: rows are missing, as when the server evicts keys")

    # Writing

    def append(self, rows: Rows) -> None:
        check_row_sizes(rows, MAX_ROW_BYTES, "Redis's limit here")
        with self._lock:
            # After a failure the server may have the rows all the same. Their retry keeps its serial number.
            is_retry = self._unconfirmed is not None and self._unconfirmed == _digest(rows)
            if not is_retry:
                self._serial += 1
            try:
                while (outcome := self._writer.append(rows, self._serial)) != scripts.DONE:
                    rows = self._refit(rows, outcome)
            except BaseException:
                self._unconfirmed = _digest(rows)
                raise
            self._unconfirmed = None
            self.schema = self.schema or rows.schema

    def _refit(self, rows: Rows, outcome: int) -> Rows:
        """For rows that the server turned away: repack them in the stored layout, or refuse their gamma."""
        self.schema, self._state_reply = None, ()
        self._read_span()
        stored = self.schema or rows.schema
        joint_gamma([stored.gamma, rows.schema.gamma], self.name)
        if outcome == scripts.OTHER_SCHEMA and stored.plain is rows.schema.plain:
            raise StorageError(f"{self.name} is damaged: its schema is not as it was written")
        return rows.repack(stored)

    def assign(self, keys: np.ndarray, rows: Rows, regroups: bool = True) -> None:
        check_row_sizes(rows, MAX_ROW_BYTES, "Redis's limit here")
        seen_edits = self._state.span.edits if self._edits_read is None else self._edits_read
        edits = seen_edits, 1 if regroups else UPDATE_EDITS
        outcome = self._writer.assign(keys, rows, *edits, self._history.seen)
        if outcome == scripts.OTHER_GAMMA:
            self._refit(rows, outcome)
        if outcome != scripts.DONE:
            raise _Overtaken(f"other writers changed the rows of {self.name} while they were being assigned")

    def clear(self) -> None:
        self.hold(lambda span: self._writer.clear(span.end))

    def read_notes(self) -> dict[str, object]:
        (stored,) = self._read_meta("notes")
        return codec.parse_json(stored or "{}", self.name)

    def write_notes(self, changes: Mapping[str, object]) -> None:
        outcome = scripts.OUTDATED
        while changes and outcome == scripts.OUTDATED:
            (stored,) = self._read_meta("notes")
            notes = {**codec.parse_json(stored or "{}", self.name), **changes}
            outcome = self._writer.run(scripts.SET_NOTES, stored or "", json.dumps(notes))

    def load_sampler(self) -> bytes | None:
        pieces = self._server.call(lambda client: client.lrange(self._keys.sampler, 0, -1))
        return b"".join(pieces) or None

    def save_sampler(self, state: bytes) -> None:
        pieces = [state[start : start + CHUNK_BYTES] for start in range(0, len(state), CHUNK_BYTES)]
        if self._writer.run(scripts.SET_SAMPLER, *self._history.seen, *pieces) == scripts.OUTDATED:
            raise self._gone_back()

    def flush(self) -> None:
        """The server has every row already; what reaches its disk is for its own settings to say."""

    def close(self) -> None:
        self._server.disconnect()

    def delete(self) -> None:
        self._writer.run(scripts.DELETE)


def _digest(rows: Rows) -> bytes:
    return hashlib.blake2b(codec.encode(rows)).digest()
