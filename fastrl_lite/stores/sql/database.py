"""One connection to SQLite or PostgreSQL, safe across threads and forks.

SQLAlchemy writes the SQL. What is left to each kind of database is how to connect, how writers take turns, and
what a fork needs. This module imports SQLAlchemy, so it is itself imported late.
"""

import os
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import ClassVar

import sqlalchemy as sa
from sqlalchemy.exc import SQLAlchemyError, StatementError

from fastrl_lite.errors import StorageError, StoreClosed
from fastrl_lite.places import Reach
from fastrl_lite.stores.sql.url import mask_secrets, without_secrets

ID_BLOCK = 1_000_000  # the step of a PostgreSQL table's sequence


class Database(ABC):
    """Runs transactions one at a time, and reports each failure as a `StorageError` with no password in it."""

    reach: Reach
    address: str  # what opens this database again; unlike `location`, it holds the password
    rows_an_insert: ClassVar[int]  # how many rows one INSERT should take
    _DRIVER_ERROR: ClassVar[type[Exception]]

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
                with self._keeping_interrupts(), self._transaction(writing) as connection:
                    yield connection
            except (SQLAlchemyError, self._DRIVER_ERROR, UnicodeError, OSError) as error:
                raise StorageError(f"{self.location}: {self._cause_of(error)}") from None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self.engine.dispose()

    def bindable(self, cells: Sequence[object], kind: type) -> Iterable[object]:
        """A column of this Python type, in the form that the driver binds soonest."""
        return cells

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
    def _transaction(self, writing: bool) -> AbstractContextManager[sa.Connection]:
        """Commits at its end, or on an error rolls back."""

    @contextmanager
    def _keeping_interrupts(self) -> Iterator[None]:
        being_handled = sys.exception()
        try:
            yield
        except BaseException as error:
            interrupt = _interrupt_behind(error, being_handled)
            if interrupt is None:
                raise
            self._recover_from_interrupt()
            raise interrupt from None

    @abstractmethod
    def _recover_from_interrupt(self) -> None:
        """End whatever a Ctrl-C may have left half done."""

    def _cause_of(self, error: Exception) -> str:
        # SQLAlchemy's own message would add the statement and its parameters.
        cause = error.orig if isinstance(error, StatementError) and error.orig else error
        return mask_secrets(" ".join(str(cause).split()), self._url)


def _interrupt_behind(error: BaseException | None, older: BaseException | None) -> KeyboardInterrupt | None:
    """A Ctrl-C inside the driver can make its tidying up fail, and that error then takes the Ctrl-C's place."""
    while error is not None and error is not older:
        if isinstance(error, KeyboardInterrupt):
            return error
        error = error.__context__
    return None


def _dispose_if_creator(engine: sa.Engine, creator: int) -> None:
    if os.getpid() == creator:
        engine.dispose()
