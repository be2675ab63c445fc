"""Telling whether a ring on a Redis server has been put back to an earlier time, as by a restart from a dump.

A ring's position is its end plus its count of edits, so each change raises it. That alone is not enough, since writers
may pass the old position before a handle looks again. So each change also belongs to a run: a random name for changes
of one writer, each made on top of the one before. A writer starts a new run when the ring lacks its last change, or
when it does not know. The meta hash has the run of the latest change, and the position that each earlier run reached.

A change is therefore still part of the ring exactly if its run has reached its position.
"""

from typing import NamedTuple

from fastrl_lite.buffers.rings.redis.server import RedisServer


class Mark(NamedTuple):
    """One change to a ring. Before the first, the run has no name."""

    run: str = ""
    position: int = 0


class History:
    """The last change that one handle has seen."""

    def __init__(self, server: RedisServer) -> None:
        self.seen = Mark()
        self._server = server
        self._server_start = server.start_id()

    def fields(self) -> tuple[str, str]:
        """The fields of the meta hash that `has_gone_back` needs."""
        return f"run:{self.seen.run}", "forgotten"

    def has_gone_back(self, latest: Mark, reached: bytes | None, forgotten: bytes | None) -> bool:
        """Whether the ring, whose latest change this is, lacks the one that was last seen."""
        if latest.position < self.seen.position:
            return True
        if latest.run == self.seen.run or not self.seen.position:
            return False
        if reached is not None:
            return int(reached) < self.seen.position
        if int(forgotten or 0) < self.seen.position:
            return True
        # So many writers have come since that the run is forgotten. Only a restart can have lost it.
        before, self._server_start = self._server_start, self._server.start_id()
        return before is None or before != self._server_start
