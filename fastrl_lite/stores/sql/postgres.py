"""A connection to PostgreSQL, safe across threads and forks.

A call may wait for a lock or a slow query for as long as they take, but not for a server that has stopped answering.
TCP cannot tell the two apart. So after a long silence, a second connection asks the server whether it is working on the
call. This module imports SQLAlchemy and psycopg, so it is itself imported late.
"""

import os
import selectors
import threading
import weakref
from collections.abc import Generator
from contextlib import AbstractContextManager, closing, suppress
from typing import Any, TypeVar

import psycopg
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from fastrl_lite._process import after_fork
from fastrl_lite.places import Reach
from fastrl_lite.stores.sql.database import ID_BLOCK, Database

Result = TypeVar("Result")
Exchange = Generator[Any, Any, Result]  # psycopg's: yields the `selectors` events to wait for, and is sent those ready

SILENCE_SECONDS = 20
_CANCEL_SECONDS = 2
_CREATION_LOCK = 0x46524C42
# No `tcp_user_timeout`: it also ends a large write that the server does not take in while it waits for a lock.
_DEFAULT_OPTIONS = {
    "client_encoding": "utf8",  # from an SQL_ASCII database, text would otherwise come as bytes
    "connect_timeout": 5,
    "keepalives_idle": 4,
    "keepalives_interval": 2,
    "keepalives_count": 3,
}
_IS_WORKING = """
SELECT 1 FROM pg_stat_activity WHERE pid = %s AND state = 'active' AND wait_event_type IS DISTINCT FROM 'Client'
"""


class _WatchedConnection(psycopg.Connection):
    """Gives up on a server that is silent and not working for it."""

    arguments: dict[str, Any] | None = None  # what connects again; None for the connection that only asks

    def wait(self, gen: Exchange[Result], *args: Any, **kwargs: Any) -> Result:
        """In place of psycopg's own, which has no limit."""
        try:
            return self._complete(gen, next(gen))
        except StopIteration as end:  # there was nothing to wait for
            return end.value
        except KeyboardInterrupt:
            if self.pgconn.transaction_status == psycopg.pq.TransactionStatus.ACTIVE:
                self._cancel(gen)
            raise

    def _cancel(self, exchange: Exchange[Result]) -> None:
        try:
            self.cancel_safe(timeout=_CANCEL_SECONDS)
        except psycopg.Error:
            self.pgconn.finish()
            return
        with suppress(psycopg.Error, StopIteration):
            self._complete(exchange, exchange.send(0))

    def _complete(self, exchange: Exchange[Result], events: int) -> Result:
        try:
            while True:
                events = exchange.send(self._await_socket(events))
        except StopIteration as end:
            return end.value

    def _await_socket(self, events: int) -> int:
        """Those of `events` that are ready."""
        with selectors.PollSelector() as selector:
            selector.register(self.fileno(), events)
            while not (found := selector.select(SILENCE_SECONDS)):
                # It may also finish while it is being asked.
                if not self._is_server_working() and not selector.select(0):
                    self.pgconn.finish()
                    raise psycopg.OperationalError(f"the server has not answered for {SILENCE_SECONDS} seconds")
        ((_, ready),) = found
        return ready

    def _is_server_working(self) -> bool:
        if self.arguments is None:
            return False
        try:
            with closing(_WatchedConnection.connect(**self.arguments)) as second:
                return second.execute(_IS_WORKING, [self.info.backend_pid]).fetchone() is not None
        except psycopg.Error:
            return False


def _connect(
    dialect: sa.Dialect, record: object, positional: list[str], arguments: dict[str, Any]
) -> _WatchedConnection:
    connection = _WatchedConnection.connect(*positional, **arguments)
    connection.arguments = dict(arguments)
    return connection


class PostgresDatabase(Database):
    """Writers work at once, and a forked child makes connections of its own."""

    reach = Reach.NETWORK
    rows_an_insert = 1  # psycopg sends many statements at once
    _DRIVER_ERROR = psycopg.Error

    def __init__(self, url: sa.URL, read_only: bool) -> None:
        self.address = url.render_as_string(hide_password=False)
        self._connections: weakref.WeakSet[psycopg.Connection] = weakref.WeakSet()
        super().__init__(url, read_only)
        after_fork(self, PostgresDatabase._leave_parent)

    def positional_dialect(self) -> sa.Dialect:
        return postgresql.dialect(paramstyle="format")

    def lock_for_creation(self, connection: sa.Connection) -> None:
        # Even CREATE TABLE IF NOT EXISTS is not safe against itself.
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_CREATION_LOCK)))

    def reserve_ids(self, connection: sa.Connection, table: str, count: int) -> list[int]:
        sequence = sa.func.pg_get_serial_sequence(sa.func.quote_ident(table), "id")
        ids: list[int] = []
        while len(ids) < count:
            first = connection.execute(sa.select(sa.func.nextval(sequence))).scalar_one()
            ids += range(first, first + min(ID_BLOCK, count - len(ids)))
        return ids

    def _create_engine(self) -> sa.Engine:
        engine = sa.create_engine(
            self._url.set(drivername="postgresql+psycopg"),
            connect_args={key: value for key, value in _DEFAULT_OPTIONS.items() if key not in self._url.query},
            isolation_level="READ COMMITTED",
            pool_pre_ping=True,
        )
        sa.event.listen(engine, "do_connect", _connect)
        connections = self._connections  # not through `self`, which the engine must not keep alive
        sa.event.listen(engine, "connect", lambda connection, _: connections.add(connection))
        return engine

    def _transaction(self, writing: bool) -> AbstractContextManager[sa.Connection]:
        return self.engine.begin()

    def _recover_from_interrupt(self) -> None:
        # A connection may be in the middle of an exchange, even in the pool.
        for connection in list(self._connections):
            connection.close()
        self.engine.dispose()

    def _leave_parent(self) -> None:
        self._lock = threading.RLock()
        for connection in list(self._connections):
            if not connection.closed:
                # Closing it would end the parent's session; keeping it would keep a killed parent's transaction open.
                with open(os.devnull) as nothing:
                    os.dup2(nothing.fileno(), connection.fileno(), inheritable=False)
        self._connections.clear()
        self.engine.dispose(close=False)
