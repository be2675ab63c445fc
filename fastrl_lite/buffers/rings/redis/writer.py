"""Sending changes to a ring on a Redis server.

A change is stored once, however often it is sent: its commit leaves a receipt, with a serial number that only grows.
"""

import secrets
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from fastrl_lite._files import LONG_WAIT_SECONDS
from fastrl_lite._waiting import check_wait
from fastrl_lite.buffers.blocks import CHUNK_BYTES
from fastrl_lite.buffers.rings.redis import scripts
from fastrl_lite.buffers.rings.redis.history import Mark
from fastrl_lite.buffers.rings.redis.journal import BATCH_ROWS, Blocks
from fastrl_lite.buffers.rings.redis.scripts import RingKeys
from fastrl_lite.buffers.rings.redis.server import Argument, RedisServer
from fastrl_lite.data import codec
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.errors import StorageError

LEASE_SECONDS = 3.0
_STAGED_SECONDS = 600
_RETRY_SECONDS = 0.002


def gone(server: RedisServer) -> StorageError:
    return StorageError(f"the buffer at {server.location} is gone: deleted, or lost by the server")


def gamma_text(gamma: float | None) -> str:
    """The field `gamma` of the meta hash, which scripts compare as text."""
    return "" if gamma is None else repr(abs(gamma))


def _describe(schema: Schema) -> tuple[str, str]:
    return codec.encode_schema(schema.plain), gamma_text(schema.gamma)


class RedisWriter:
    """What one handle writes with, in one process. Its threads must take turns."""

    def __init__(self, server: RedisServer, ring_id: bytes, capacity: int) -> None:
        self._server = server
        self._ring_id = ring_id
        self._capacity = capacity
        self._name = secrets.token_hex(8)
        self._keys = RingKeys.of(server.name)
        self._assignments = 0
        self._last_change: Mark | None = None  # None unless the next change may go on with its run
        self._leased_at: float | None = None

    def append(self, rows: Rows, serial: int) -> int:
        """Returns DONE, OTHER_SCHEMA or OTHER_GAMMA."""
        kept = rows[-self._capacity :]
        details = *_describe(rows.schema), len(rows) - len(kept), len(kept)
        return self._change(scripts.APPEND, f"append:{self._name}", serial, Blocks.of_append(kept), details)

    def assign(self, keys: np.ndarray, rows: Rows, seen_edits: int, more_edits: int, seen: Mark) -> int:
        """Returns DONE, unless the ring is no longer as it was seen, or has another gamma."""
        self._assignments += 1
        blocks = Blocks.of_assignment(keys, rows)
        details = *_describe(rows.schema), int(keys.min()), seen_edits, *seen, more_edits
        return self._change(scripts.ASSIGN, f"assign:{self._name}", self._assignments, blocks, details)

    def clear(self, end: int) -> None:
        """Evict the rows before `end`. Sent twice, it takes none that were added in between."""
        self._in_turn(lambda: self.run(scripts.CLEAR, end))

    def run(self, script: str, *arguments: Argument) -> Any:
        return self._run(script, self._keys, lambda: arguments)

    @contextmanager
    def lease(self) -> Iterator[None]:
        """Other writers wait, for as long as this one keeps in touch with the server."""
        if self._leased_at is not None:
            yield
            return
        try:
            with suppress(StorageError):  # a full server grants no lease, but takes no appends either
                self._in_turn(self._take_lease)
            yield
        finally:
            self._leased_at = None
            with suppress(StorageError):
                self.run(scripts.RETURN_LEASE)

    def renew_lease(self) -> None:
        if self._leased_at is not None and time.monotonic() - self._leased_at > LEASE_SECONDS / 3:
            with suppress(StorageError):
                self._take_lease()

    def _take_lease(self) -> int:
        outcome = self.run(scripts.TAKE_LEASE, int(LEASE_SECONDS * 1000))
        if outcome == scripts.DONE:
            self._leased_at = time.monotonic()
        return outcome

    def _change(self, script: str, receipt: str, serial: int, blocks: Blocks, details: Sequence[Argument]) -> int:
        """All batches but the last are staged on the server, and the last goes with the commit."""
        keys = self._keys
        staged_blocks = 0
        batches = blocks.batches()
        batch = next(batches)
        outcome = None
        try:
            for next_batch in batches:
                if keys is self._keys:  # a new name, so that no restart can mix in blocks of another change
                    keys = RingKeys.of(self._server.name, secrets.token_hex(8))
                self._stage(keys.staged, batch)
                staged_blocks += len(batch) // 2
                batch = next_batch
            arguments = staged_blocks, blocks.block_rows, blocks.row_bytes, *details, *batch
            outcome = self._in_turn(lambda: self._commit(script, keys, receipt, serial, arguments))
        finally:
            if keys is not self._keys:
                with suppress(StorageError):  # if the commit was made, the change counts whatever happens here
                    self._server.call(lambda client: client.unlink(keys.staged))
        if staged_blocks and outcome == scripts.DONE:
            with suppress(StorageError):
                self.finish_journal()
        return outcome

    def _stage(self, key: str, batch: list[Argument]) -> None:
        self._server.run_commands([("HSET", key, *batch), ("EXPIRE", key, _STAGED_SECONDS)], atomic=True)
        self.renew_lease()

    def _commit(self, script: str, keys: RingKeys, receipt: str, serial: int, arguments: Sequence[Argument]) -> int:
        before = Mark()

        def for_each_try() -> Sequence[Argument]:
            # A try that gets no answer ends its run: readers may have seen it, and a restart may then have lost it.
            nonlocal before
            before = self._last_change or Mark(secrets.token_hex(8))
            self._last_change = None
            return receipt, serial, *before, *arguments

        outcome = scripts.RUN_BROKEN
        while outcome == scripts.RUN_BROKEN:
            outcome = self._run(script, keys, for_each_try)
        is_position = outcome >= 0
        self._last_change = Mark(before.run, outcome) if is_position else before
        return scripts.DONE if is_position else outcome

    def _in_turn(self, attempt: Callable[[], int]) -> int:
        """Try until no other handle has the lease, and no earlier change is left in the journal."""
        started = time.monotonic()
        has_warned = False

        def heed_interrupt() -> None:
            check_wait(time.monotonic() - started)

        while (outcome := attempt()) in (scripts.WAIT, scripts.UNFINISHED):
            heed_interrupt()
            if outcome == scripts.UNFINISHED:
                self.finish_journal(heed_interrupt)
                continue
            if time.monotonic() - started > LONG_WAIT_SECONDS and not has_warned:
                has_warned = True
                warnings.warn(f"still waiting for the handle that is writing {self._server.location}", stacklevel=2)
            time.sleep(_RETRY_SECONDS)
        return outcome

    def finish_journal(self, between_batches: Callable[[], None] = lambda: None) -> None:
        """Move the records of an open journal to their slots."""
        cursor = b"0"
        while (cursor := self.run(scripts.FINISH, cursor, BATCH_ROWS, CHUNK_BYTES)) != scripts.DONE:
            between_batches()

    def _run(self, script: str, keys: RingKeys, arguments: Callable[[], Sequence[Argument]]) -> Any:
        """`arguments` is called again if the script has to be sent again."""
        guard = self._ring_id, self._name
        reply = self._server.call(lambda client: client.eval(script, len(keys), *keys, *guard, *arguments()))
        if reply == scripts.GONE:
            raise gone(self._server)
        return reply
