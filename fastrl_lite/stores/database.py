"""One connection to SQLite or PostgreSQL, safe across threads and forks.

SQLAlchemy writes the SQL. What is left to each kind of database here is how to connect, how writers take turns, and
what a fork needs. This module imports SQLAlchemy, so it is itself imported late.
"""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING
from urllib.parse import quote

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import SQLAlchemyError, StatementError

from fastrl_lite._optional import require
from fastrl_lite._process import after_fork
from fastrl_lite.errors import StorageError, StoreClosed
from fastrl_lite.locations import PathOrUrl
from fastrl_lite.places import Reach
from fastrl_lite.stores.sql_url import mask_secrets, parse_url, without_secrets

if TYPE_CHECKING:
    import psycopg

SQLITE_WAIT_SECONDS = 30
ID_BLOCK = 1_000_000  # the step of a PostgreSQL table's sequence
_CREATION_LOCK = 0x46524C42
_POSTGRES_TIMEOUTS = {
    "connect_timeout": 5,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 4,
    "keepalives_interval": 2,
    "keepalives_count": 3,
}


def open_database(url: PathOrUrl, read_only: bool) -> "Database":
    parsed = parse_url(url)
    if parsed.drivername == "sqlite":
        return SQLiteDatabase(parsed, read_only)
    return PostgresDatabase(parsed, read_only)


class Database(ABC):
    """Runs transactions one at a time, and reports each failure as a `StorageError` with no password in it."""

    reach: Reach
    address: str  # what opens this database again; unlike `location`, it holds the password

    def __init__(self, url: sa.URL, read_only: bool) -> None:
        self.location = without_secrets(url)
        self.read_only = read_only
        self._url = url
        self._pid = os.getpid()
        self._closed = False
        self._lock = threading.RLock()
        self.engine = self._create_engine()
        weakref.finalize(self, _dispose_if_creator, self.engine, self._pid)

    @contextmanager
    def transaction(self, writing: bool = False) -> Iterator[sa.Connection]:
        if self.reach is Reach.PROCESS and os.getpid() != self._pid:
            raise StorageError("an in-memory database lives in the process that made it: use a file, or get_wrapper")
        if writing and self.read_only:
            raise StorageError(f"{self.location} was opened read-only: it can be scanned, but not written or read")
        with self._lock:
            if self._closed:
                raise StoreClosed(f"{self.location} is closed")
            try:
                with self.engine.begin() as connection:
                    self._begin(connection, writing)
                    yield connection
            except (SQLAlchemyError, UnicodeError) as error:
                raise StorageError(f"{self.location}: {self._cause_of(error)}") from None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self.engine.dispose()

    @abstractmethod
    def positional_dialect(self) -> sa.Dialect:
        """Compiles statements whose parameters the driver takes as tuples."""

    @abstractmethod
    def lock_for_creation(self, connection: sa.Connection) -> None:
        """Keep others from creating tables until this writing transaction ends."""

    @abstractmethod
    def reserve_ids(self, connection: sa.Connection, table: str, count: int) -> Sequence[int] | None:
        """Ids that keep `count` new rows together, or None if the database's own would do that."""

    @abstractmethod
    def _create_engine(self) -> sa.Engine: ...

    @abstractmethod
    def _begin(self, connection: sa.Connection, writing: bool) -> None:
        """Start a transaction, if the driver does not."""

    def _cause_of(self, error: Exception) -> str:
        # SQLAlchemy's own message would add the statement and its parameters.
        cause = error.orig if isinstance(error, StatementError) and error.orig else error
        return mask_secrets(" ".join(str(cause).split()), self._url)


def _dispose_if_creator(engine: sa.Engine, creator: int) -> None:
    if os.getpid() == creator:
        engine.dispose()


class SQLiteDatabase(Database):
    """A writing transaction locks the whole file, so writers need nothing more to take turns."""

    def __init__(self, url: sa.URL, read_only: bool) -> None:
        self.reach = Reach.MACHINE if url.database else Reach.PROCESS
        self.address = url.database or ":memory:"
        super().__init__(url, read_only)
        _fork_gate.add(self._lock)

    def positional_dialect(self) -> sa.Dialect:
        return sqlite.dialect(paramstyle="qmark")

    def lock_for_creation(self, connection: sa.Connection) -> None:
        pass

    def reserve_ids(self, connection: sa.Connection, table: str, count: int) -> None:
        return None

    def _create_engine(self) -> sa.Engine:
        sqlite3 = require("sqlite3", "sql")
        uri = self._prepare_file(self._url.database) if self._url.database else ":memory:"
        options = {"uri": True, "timeout": SQLITE_WAIT_SECONDS, "isolation_level": None, "check_same_thread": False}
        return sa.create_engine(
            "sqlite://",
            creator=lambda: sqlite3.connect(uri, **options),
            poolclass=sa.StaticPool,
            paramstyle="named",  # by position, SQLAlchemy would take "%(x)s" in a table's name for a parameter
        )

    def _prepare_file(self, path: str) -> str:
        """The URI that opens `path`."""
        if self.read_only:
            if not os.path.exists(path):
                raise StorageError(f"{self.location} does not exist")
            return f"file:{quote(path)}?mode=rw"  # for writing where it may, to roll back what a killed writer left
        with suppress(OSError):  # connecting reports it
            os.makedirs(os.path.dirname(path), exist_ok=True)
        return f"file:{quote(path)}?mode=rwc"

    def _begin(self, connection: sa.Connection, writing: bool) -> None:
        # A writer takes the lock at once: one that had read first could be refused it without waiting.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writing else "BEGIN")


class _ForkGate:
    """Makes a fork wait for all SQLite transactions to end.

    SQLite tracks its file locks in process memory, so a child forked in mid-transaction would wait for ever on a lock
    that nobody holds. An idle connection holds none, and the child goes on using it.
    """

    def __init__(self) -> None:
        self._transaction_locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()
        self._guard = threading.RLock()
        self._held = ExitStack()
        os.register_at_fork(before=self._hold_all, after_in_parent=self._release_all, after_in_child=self._release_all)

    def add(self, transaction_lock: "threading.RLock") -> None:
        with self._guard:
            self._transaction_locks.add(transaction_lock)

    def _hold_all(self) -> None:
        self._guard.acquire()
        for lock in list(self._transaction_locks):
            self._held.enter_context(lock)

    def _release_all(self) -> None:
        self._held.close()
        self._guard.release()


_fork_gate = _ForkGate()


class PostgresDatabase(Database):
    """Writers work at once, and a forked child makes connections of its own."""

    reach = Reach.NETWORK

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
        require("psycopg", "sql")
        engine = sa.create_engine(
            self._url.set(drivername="postgresql+psycopg"),
            connect_args={key: value for key, value in _POSTGRES_TIMEOUTS.items() if key not in self._url.query},
            isolation_level="READ COMMITTED",
            pool_pre_ping=True,
        )
        connections = self._connections  # not through `self`, which the engine must not keep alive
        sa.event.listen(engine, "connect", lambda connection, _: connections.add(connection))
        return engine

    def _begin(self, connection: sa.Connection, writing: bool) -> None:
        pass

    def _leave_parent(self) -> None:
        self._lock = threading.RLock()
        for connection in list(self._connections):
            if not connection.closed:
                # Closing it would end the parent's session; keeping it would keep a killed parent's transaction open.
                with open(os.devnull) as nothing:
                    os.dup2(nothing.fileno(), connection.fileno(), inheritable=False)
        self._connections.clear()
        self.engine.dispose(close=False)
