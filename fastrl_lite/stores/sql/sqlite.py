"""A connection to SQLite, safe across threads and forks.

SQLite assumes that nobody forks, or moves or cuts its files, while it has them open, and would lose writes in silence:
hence the fork gate, and the checks around each transaction.

A new file has SQLite's rollback journal. With a write-ahead log no reader would hold a writer up, but even an idle
connection then holds locks, and a fork cannot close the user's own connections: see `_OpenFiles`. A file that the user
has put in WAL mode stays so. Each write empties its log unless a reader is in the way, so that the file alone has the
rows. This module imports SQLAlchemy, so it is itself imported late.
"""

import fcntl
import multiprocessing
import os
import shutil
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import quote

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from fastrl_lite._waiting import retry_while_busy
from fastrl_lite.errors import StorageError
from fastrl_lite.places import Reach
from fastrl_lite.stores.sql.database import Database

Result = TypeVar("Result")
FileId = tuple[int, int]  # a device and an inode

WAIT_SECONDS = 30
_ROOM_FOR_LOG_INDEX = 1 << 16
_FLAG_NUMBERS = {False: 0, True: 1}
_ERROR_KIND = 0xFF  # the bits of an extended error code that hold the primary one
# The length and start of the bytes that every user of a log locks, in the file and in the log's index. They are format.
_READERS_BYTES, _LOG_USERS_BYTES = (510, (1 << 30) + 2), (1, 128)


def _when_free(statement: Callable[[], Result]) -> Result:
    """Repeat `statement` while another connection is in its way. SQLite's own wait would not heed Ctrl-C."""
    return retry_while_busy(statement, _is_busy, WAIT_SECONDS, _give_up)


def _is_busy(error: Exception) -> bool:
    return isinstance(error, sqlite3.OperationalError) and error.sqlite_errorcode & _ERROR_KIND == sqlite3.SQLITE_BUSY


def _give_up() -> None:
    raise sqlite3.OperationalError(
        f"another connection has kept the database locked for {WAIT_SECONDS} seconds: "
        "is its process stopped, or a query of yours unfinished?"
    )


class _Connection(sqlite3.Connection):
    """Takes its locks at the start and at the end of a transaction, the only places where it may have to wait."""

    def pragma(self, text: str) -> int:
        row = _when_free(lambda: self.execute(f"PRAGMA {text}").fetchone())
        return row[0] if row else 0

    def begin(self, writing: bool) -> None:
        self.pragma("shrink_memory")  # cached pages would hide that the file was cut or overwritten
        # A writer takes the lock at once: one that had read first could be refused it without waiting.
        _when_free(lambda: self.execute("BEGIN IMMEDIATE" if writing else "BEGIN"))
        self.pragma("schema_version")  # takes a reader's lock

    def commit(self) -> None:
        _when_free(super().commit)

    def empty_log(self) -> None:
        with suppress(sqlite3.Error):  # as on a full disk; the rows are safe in the log
            self.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()


def _connect(uri: str) -> _Connection:
    return sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False, factory=_Connection)


class _File:
    """Opens a database's file, and remembers which file and which log it found."""

    def __init__(self, path: str, read_only: bool) -> None:
        self._path = path
        self._read_only = read_only
        self._uri = f"file:{quote(os.fsencode(path))}"
        self._log = os.path.realpath(path) + "-wal"
        self._log_index = os.path.realpath(path) + "-shm"
        self._id: FileId | None = None
        self._log_id: FileId | None = None
        self.frozen_at: int | None = None  # its time of change, if the connection assumes that nobody writes

    def connect(self) -> _Connection:
        _open_files.disconnect_stale()
        self.take_inherited_locks()
        self.frozen_at = None
        if self._cannot_make_log():
            self.frozen_at = _changed_at(self._path)
            return _connect(f"{self._uri}?mode=ro&immutable=1")
        may_create = not self._read_only and self._id is None
        # Even a reader opens it for writing where it may, to roll back what a killed writer left.
        connection = _connect(f"{self._uri}?mode={'rwc' if may_create else 'rw'}")
        try:
            self._id = self._id or _file_id(self._path)
            # Removing the journal is the commit. With FULL, a power cut could bring it back and undo the write.
            connection.pragma("synchronous = EXTRA")
        except BaseException:
            connection.close()
            raise
        return connection

    def take_inherited_locks(self) -> None:
        """If a connection of this process has the log open, hold the locks that SQLite takes it to hold.

        A forked child inherits such a connection and none of its locks, so others would remove the log under it.
        """
        if not self.has_log():
            return
        descriptors = _open_descriptors()
        database, index = (descriptors.get(_file_id(path)) for path in (self._path, self._log_index))
        if database is not None and index is not None:
            with suppress(OSError):  # the log is being removed already, which the next transaction finds
                fcntl.lockf(database, fcntl.LOCK_SH | fcntl.LOCK_NB, *_READERS_BYTES)
                fcntl.lockf(index, fcntl.LOCK_SH | fcntl.LOCK_NB, *_LOG_USERS_BYTES)

    def note_log(self) -> None:
        """Call within a transaction, when the log that is there is the connection's."""
        if self._log_id is None and self.frozen_at is None:
            self._log_id = _file_id(self._log)

    def forget_log(self) -> None:
        self._log_id = None

    def is_gone(self) -> bool:
        return self._id is not None and self._id != _file_id(self._path)

    def has_log(self) -> bool:
        return os.path.exists(self._log)

    def has_lost_log(self) -> bool:
        """As when this process closes a descriptor of the file, which drops its locks, and another then tidies up."""
        return self._log_id is not None and self._log_id != _file_id(self._log)

    def is_stale(self) -> bool:
        """Whether the connection has files that others no longer see as they are."""
        if self.frozen_at is not None:
            return self.frozen_at != _changed_at(self._path)
        return self.is_gone() or self.has_lost_log()

    def is_cut_short(self, connection: _Connection) -> bool:
        """SQLite reads zeros for the missing end of a page. While the log holds pages, the file may well be short."""
        needed = connection.pragma("page_count") * connection.pragma("page_size")
        return not _size(self._log) and 0 < _size(self._path) < needed

    def _cannot_make_log(self) -> bool:
        """Whether it is in WAL mode with no log, on a disk that is read-only or full. Even reading needs a log."""
        if self.has_log() or not _size(self._path):
            return False
        directory = os.path.dirname(self._log)
        is_writable = os.access(self._path, os.W_OK) and os.access(directory, os.W_OK)
        if is_writable and shutil.disk_usage(directory).free >= _ROOM_FOR_LOG_INDEX:
            return False
        try:
            with closing(_connect(f"{self._uri}?mode=ro&nolock=1")) as probe:
                probe.pragma("schema_version")
        except sqlite3.Error as error:
            return error.sqlite_errorcode == sqlite3.SQLITE_CANTOPEN  # only WAL mode refuses to go without locks
        return False


def _file_id(path: str) -> FileId | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _open_descriptors() -> dict[FileId | None, int]:
    descriptors: dict[FileId | None, int] = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # that of the listing itself
            status = os.fstat(descriptor)
            descriptors[status.st_dev, status.st_ino] = descriptor
    return descriptors


def _changed_at(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return -1


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


class SQLiteDatabase(Database):
    """A writing transaction locks the whole database, so writers need nothing more to take turns."""

    rows_an_insert = 64  # starting a statement costs as much as a row does; 999 parameters are allowed everywhere
    _DRIVER_ERROR = sqlite3.Error

    def bindable(self, cells: Sequence[Any], kind: type) -> Iterable[object]:
        # For each bool or bytes, the driver would first look for an adapter, which takes longer than the insert.
        if kind is bool:
            return map(_FLAG_NUMBERS.get, cells)
        return map(bytearray, cells) if kind is bytes else cells

    def positional_dialect(self) -> sa.Dialect:
        return sqlite.dialect(paramstyle="qmark")

    def lock_for_creation(self, connection: sa.Connection) -> None:
        pass

    def reserve_ids(self, connection: sa.Connection, table: str, count: int) -> None:
        return None


def _engine_of(connect: Callable[[], _Connection]) -> sa.Engine:
    engine = sa.create_engine(
        "sqlite://",
        creator=connect,
        poolclass=sa.StaticPool,
        paramstyle="named",  # by position, SQLAlchemy would take "%(x)s" in a table's name for a parameter
    )
    # SQLAlchemy would take a Ctrl-C for a broken connection and close it, and a database in memory with it.
    sa.event.listen(engine, "handle_error", lambda context: setattr(context, "is_disconnect", False))
    return engine


def _driver_of(connection: sa.Connection) -> _Connection:
    driver = connection.connection.driver_connection
    assert isinstance(driver, _Connection)
    return driver


class SQLiteInMemory(SQLiteDatabase):
    reach = Reach.PROCESS
    address = ":memory:"

    def _create_engine(self) -> sa.Engine:
        return _engine_of(lambda: _connect(":memory:"))

    @contextmanager
    def _transaction(self, writing: bool) -> Iterator[sa.Connection]:
        with self.engine.begin() as connection:
            _driver_of(connection).begin(writing)
            yield connection

    def _recover_from_interrupt(self) -> None:
        with self.engine.connect() as connection:  # closing it would lose the database
            _driver_of(connection).rollback()


class SQLiteFile(SQLiteDatabase):
    reach = Reach.MACHINE

    def __init__(self, url: sa.URL, read_only: bool) -> None:
        self.address = str(url.database)
        self._file = _File(self.address, read_only)
        super().__init__(url, read_only)
        if not read_only:
            with suppress(OSError):  # connecting reports it
                os.makedirs(os.path.dirname(self.address), exist_ok=True)
        elif not os.path.exists(self.address):
            raise StorageError(f"{self.location} does not exist")
        _open_files.add(self)

    def close(self) -> None:
        self.join_log()  # the last connection to close removes it, and forked workers end without closing theirs
        super().close()

    def join_log(self) -> None:
        """If the file has a log, be one of its users. No other connection removes it until this one closes."""
        if not self._is_connected and self._file.has_log():
            with suppress(StorageError), self.transaction():
                pass

    def take_inherited_locks(self) -> None:
        self._file.take_inherited_locks()

    @contextmanager
    def disconnected(self) -> Iterator[None]:
        """Keep the connection closed for a while. The next transaction opens another."""
        with self._lock:
            self._disconnect()
            yield

    def disconnect_if_stale(self) -> None:
        # A thread that is in a transaction finds out by itself, and waiting for it could deadlock.
        if self._lock.acquire(blocking=False):
            try:
                if self._is_connected and self._file.is_stale():
                    self._disconnect()
            finally:
                self._lock.release()

    def _create_engine(self) -> sa.Engine:
        self._is_connected = False
        return _engine_of(self._file.connect)

    def _disconnect(self) -> None:
        self.engine.dispose()
        self._file.forget_log()
        self._is_connected = False

    @contextmanager
    def _transaction(self, writing: bool) -> Iterator[sa.Connection]:
        file = self._file
        if file.frozen_at is not None or file.is_stale():
            self._disconnect()
        self._check_present()
        with self.engine.begin() as connection:
            self._is_connected = True
            if writing and file.frozen_at is not None:
                raise StorageError(f"cannot write to {self.location}: it is read-only, or the disk is full")
            driver = _driver_of(connection)
            driver.begin(writing)
            file.note_log()
            if file.is_cut_short(driver):
                raise StorageError(f"{self.location} is damaged: the file is cut short")
            yield connection
            self._check_present()
        if writing and not file.has_lost_log():
            driver.empty_log()  # even if the file has just been replaced, or its successor would get these pages
        if file.is_stale():
            self._disconnect()
            self._check_present()
            raise StorageError(f"{self.location} or its log was changed in the middle of this call; try again")

    def _recover_from_interrupt(self) -> None:
        self._disconnect()

    def _check_present(self) -> None:
        if self._file.is_gone():
            raise StorageError(f"{self.location} was removed or replaced while it was open; open it again")

    def _cause_of(self, error: Exception) -> str:
        cause = super()._cause_of(error)
        looks_damaged = any(text in cause for text in ("disk I/O error", "not a database", "malformed"))
        if looks_damaged and self._file.has_log() and multiprocessing.parent_process() is not None:
            cause += ". In WAL mode, close your own connections to the file before workers are forked"
        if "readonly database" in cause and os.path.exists(f"{self.address}-journal"):
            cause += ". A killed write has to be undone first: open the file, or a copy with its journal, for writing"
        return cause


class _OpenFiles:
    """The handles of this process. SQLite shares its record of locks among them, in memory that a fork copies.

    A child would believe that it holds its parent's locks. The parent, as it closes, would find no other user and
    delete the log that the child writes to. So a fork waits for all transactions to end, and closes all connections.

    The user's own connection stays open. If it has read a file in WAL mode, the child takes that connection's locks
    for itself. The parent connects again, which keeps the log until the child has done so.
    """

    def __init__(self) -> None:
        self._references: list[weakref.ref[SQLiteFile]] = []  # replaced, never changed, so reading needs no lock
        self._guard = threading.RLock()
        self._held = ExitStack()
        os.register_at_fork(before=self._hold_all, after_in_parent=self._rejoin_logs, after_in_child=self._start_child)

    def add(self, database: SQLiteFile) -> None:
        with self._guard:
            self._references = [*map(weakref.ref, self._list()), weakref.ref(database)]

    def _list(self) -> list[SQLiteFile]:
        return [database for reference in self._references if (database := reference()) is not None]

    def disconnect_stale(self) -> None:
        """A new connection would inherit the index of an old log from one that still has it open."""
        for database in self._list():
            database.disconnect_if_stale()

    def _hold_all(self) -> None:
        self._guard.acquire()
        for database in self._list():
            self._held.enter_context(database.disconnected())

    def _release_all(self) -> None:
        self._held.close()
        self._guard.release()

    def _start_child(self) -> None:
        self._release_all()
        for database in self._list():
            database.take_inherited_locks()

    def _rejoin_logs(self) -> None:
        self._release_all()
        for database in self._list():
            database.join_log()


_open_files = _OpenFiles()
