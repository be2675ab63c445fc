"""One connection to SQLite or PostgreSQL, safe across threads and forks."""

import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

from fastrl_lite._optional import require
from fastrl_lite._process import after_fork
from fastrl_lite.errors import StorageError, StoreClosed
from fastrl_lite.places import Reach

Run = Callable[..., Any]  # run(sql, parameters=()): `?` is a parameter, `{table}` the store's table

SQLITE_WAIT_SECONDS = 30
_POSTGRES_OPTIONS = {"connect_timeout": 5, "tcp_user_timeout": 10_000}
_POSTGRES_OPTIONS |= {"keepalives_idle": 4, "keepalives_interval": 2, "keepalives_count": 3}
_SECRETS = ("password", "sslpassword")
_URL_FORMS = "url must be a file's path, sqlite:///path or postgresql://user:password@host/database"

# SQLite tracks its file locks in process memory, so a child forked in mid-transaction would wait for ever on a lock
# that nobody holds. Forks therefore wait for SQLite transactions to end.
_sqlite_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()
_registry_lock, _paused = threading.RLock(), list[Any]()


def _pause_sqlite() -> None:
    _registry_lock.acquire()
    for database in list(_sqlite_databases):
        database._lock.acquire()
        _paused.append(database._lock)


def _resume_sqlite() -> None:
    while _paused:
        _paused.pop().release()
    _registry_lock.release()


os.register_at_fork(before=_pause_sqlite, after_in_parent=_resume_sqlite, after_in_child=_resume_sqlite)


class Database:
    """Runs transactions one at a time, and reports each failure as a `StorageError` with no password in it."""

    def __init__(self, url: str | os.PathLike[str], table: str, read_only: bool) -> None:
        self._sqlalchemy = sqlalchemy = require("sqlalchemy", "sql")
        self._url = parsed = _parse(sqlalchemy, url)
        self.is_sqlite = parsed.drivername == "sqlite"
        self.reach = Reach.NETWORK if not self.is_sqlite else Reach.MACHINE if parsed.database else Reach.PROCESS
        public = parsed._replace(password=None).difference_update_query(_SECRETS)
        self.location: str = public.render_as_string()
        self.url: str = parsed.database if self.is_sqlite else parsed.render_as_string(hide_password=False)
        self._table = '"' + table.replace('"', '""').replace("%", "%" if self.is_sqlite else "%%") + '"'
        self._read_only, self._closed, self._pid = read_only, False, os.getpid()
        self._lock, self._sockets = threading.RLock(), weakref.WeakSet[Any]()
        self._engine = self._sqlite_engine() if self.is_sqlite else self._postgres_engine()
        self._dispose = weakref.finalize(self, _dispose, self._engine, self._pid)
        after_fork(self, Database._leave_parent)

    def _sqlite_engine(self) -> Any:
        path = self._url.database
        if path and self._read_only and not os.path.exists(path):
            raise StorageError(f"{self.location} does not exist")
        if path and not self._read_only:
            with suppress(OSError):  # connecting reports it
                os.makedirs(os.path.dirname(path), exist_ok=True)
        # Even a read-only handle opens for writing where it may, to roll back what a killed writer left.
        uri = f"file:{quote(path)}?mode={'rw' if self._read_only else 'rwc'}" if path else ":memory:"
        sqlite3 = require("sqlite3", "sql")
        options = {"uri": True, "timeout": SQLITE_WAIT_SECONDS, "isolation_level": None, "check_same_thread": False}
        with _registry_lock:
            _sqlite_databases.add(self)
        return self._sqlalchemy.create_engine(
            "sqlite://", creator=lambda: sqlite3.connect(uri, **options), poolclass=self._sqlalchemy.StaticPool
        )

    def _postgres_engine(self) -> Any:
        require("psycopg", "sql")
        options = {key: value for key, value in _POSTGRES_OPTIONS.items() if key not in self._url.query}
        engine = self._sqlalchemy.create_engine(
            self._url.set(drivername="postgresql+psycopg"),
            connect_args=options,
            isolation_level="READ COMMITTED",
            pool_pre_ping=True,
        )
        sockets = self._sockets
        self._sqlalchemy.event.listen(engine, "connect", lambda connection, _: sockets.add(connection))
        return engine

    def _leave_parent(self) -> None:
        if self.is_sqlite:
            return  # an idle connection holds no lock
        self._lock = threading.RLock()
        for connection in [connection for connection in self._sockets if not connection.closed]:
            # An inherited socket would keep a killed parent's transaction open.
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), connection.fileno(), inheritable=False)
        self._sockets.clear()
        self._engine.dispose(close=False)

    @contextmanager
    def transaction(self, writing: bool = False) -> Iterator[Run]:
        if self.reach is Reach.PROCESS and os.getpid() != self._pid:
            raise StorageError("an in-memory database lives in the process that made it: use a file, or get_wrapper")
        if writing and self._read_only:
            raise StorageError(f"{self.location} was opened read-only: it can be scanned, but not written or read")
        with self._lock:
            if self._closed:
                raise StoreClosed(f"{self.location} is closed")
            try:
                with self._engine.begin() as connection:

                    def run(sql: str, parameters: Any = ()) -> Any:
                        sql = sql if self.is_sqlite else sql.replace("?", "%s")
                        return connection.exec_driver_sql(sql.replace("{table}", self._table), parameters)

                    if self.is_sqlite:
                        run("BEGIN IMMEDIATE" if writing else "BEGIN")
                    yield run
            except (self._sqlalchemy.exc.SQLAlchemyError, UnicodeError) as error:
                raise StorageError(f"{self.location}: {self._cause(error)}") from None

    def columns(self, run: Run, table: str) -> set[str]:
        """The columns of a table; none if it is not there."""
        postgres = "SELECT attname FROM pg_attribute WHERE attrelid = to_regclass(quote_ident(?)) AND attnum > 0"
        return set(run("SELECT name FROM pragma_table_info(?)" if self.is_sqlite else postgres, (table,)).scalars())

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._engine.dispose()

    def _cause(self, error: Exception) -> str:
        cause = " ".join(str(getattr(error, "orig", None) or error).split())
        for secret in filter(None, [self._url.password, *map(self._url.query.get, _SECRETS)]):
            cause = cause.replace(f'"{secret}"', '"***"')
        return cause


def _dispose(engine: Any, creator: int) -> None:
    if os.getpid() == creator:
        engine.dispose()


def _parse(sqlalchemy: Any, url: Any) -> Any:
    """The URL with an absolute path and no driver. Errors never repeat it, since it may hold a password."""
    if not isinstance(url, str | os.PathLike):
        raise TypeError(f"{_URL_FORMS}, not a {type(url).__name__}")
    if not (text := os.fspath(url)) or "\0" in text or re.match(r"(sqlite|postgres(ql)?)(\+\w+)?:(?!//)", text):
        raise ValueError(_URL_FORMS)
    try:
        parsed = sqlalchemy.make_url(text) if "://" in text else sqlalchemy.URL.create("sqlite", database=text)
    except (sqlalchemy.exc.ArgumentError, ValueError):
        raise ValueError(_URL_FORMS) from None
    backend = parsed.get_backend_name().lower()
    if backend in ("postgresql", "postgres"):
        if "@" in f"{parsed.host}{parsed.database}":
            raise ValueError("url has an @ in its password: write it as %40")
        return parsed.set(drivername="postgresql")
    if backend != "sqlite" or parsed.host or parsed.username or parsed.query:
        raise ValueError(f"{_URL_FORMS}; other databases, and options for SQLite, are not supported")
    in_memory = parsed.database in (None, "", ":memory:")
    path = None if in_memory else os.path.abspath(os.path.expanduser(parsed.database))
    return sqlalchemy.URL.create("sqlite", database=path)
