"""Rows and tasks in SQL tables.

A write is one transaction, and so is a read: it locks the oldest unread rows, decodes them, and marks them `consumed`.
Readers that run at once therefore get different rows, and a row that cannot be decoded stays unread.
"""

import functools
import itertools
import operator
import os
import secrets
import tempfile
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, TYPE_CHECKING, ClassVar, NamedTuple, Self

from fastrl_lite._arguments import check_int, check_optional_int
from fastrl_lite._optional import require
from fastrl_lite.data import codec
from fastrl_lite.data.batch import StepBatch
from fastrl_lite.data.convert import RowsLike
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Schema
from fastrl_lite.errors import StorageError
from fastrl_lite.places import Reach, Tasks
from fastrl_lite.stores.base import Batch, Storage
from fastrl_lite.stores.fields import INT64_MAX, check_min_version, fit_next_step_n, pack
from fastrl_lite.stores.sql import columns as sql_columns
from fastrl_lite.stores.sql import loading as sql_loading
from fastrl_lite.stores.sql.columns import Part

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from fastrl_lite.stores.sql.database import Database
    from fastrl_lite.stores.sql.table import RowHead, StoredRow

_MAX_NAME_BYTES = 63  # PostgreSQL's limit
_MAX_BATCH_SIZE = 2**62  # more than any table holds, and within what LIMIT takes
_layout_of = operator.itemgetter(1)  # of a RowHead or a StoredRow


class _Write(NamedTuple):
    write_id: int
    part: Part | None


class SQLStorage(Storage[Batch]):
    """A table in SQLite or PostgreSQL. A write is one transaction, and reading marks rows as `consumed`.

    Args:
        url: A `sqlite://` or `postgresql://` URL, or the path of an SQLite file.
        name: The table's name. The table is created if it is missing.
        read_only: Open an existing table, and change nothing in it.
    """

    location: str
    _KIND: ClassVar[str]
    _COLUMNS: ClassVar[Mapping[str, type]]

    def __init__(self, url: str | os.PathLike[str], name: str, *, read_only: bool = False) -> None:
        _check_name(name)
        require("sqlalchemy", "sql")
        from fastrl_lite.migrations import sql as migrations
        from fastrl_lite.stores.sql.table import StoreTable

        super().__init__()
        self._database = _open_database(url, read_only)
        self._table = StoreTable(self._database, name, self._KIND, self._COLUMNS)
        self._as_sealed = migrations.as_sealed
        self.name = name
        self.location = self._database.location
        self.reach = self._database.reach
        try:
            if not self._table.open() and not read_only:
                migrations.upgrade(self._database, self._table)
            self._table.add_version_index()
        except BaseException:
            self._database.close()
            raise

    def _start_in_this_process(self) -> None:
        super()._start_in_this_process()
        self._failed_write: _Write | None = None  # the last write, if it raised

    @classmethod
    def load_from_dataset(cls, dataset: object, url: str | os.PathLike[str], name: str | None = None) -> Self:
        """The store, after appending a dataset whole, or on an error not at all.

        That is mappings, a DataFrame, a Hugging Face dataset, or the path of a JSON, JSON Lines or Parquet file.
        """
        with tempfile.TemporaryFile() as spool:
            parts = cls._spool(dataset, spool)
            store = cls(url, cls._KIND if name is None else name)
            try:
                store._insert(parts, _new_write_id())
            except BaseException:
                store.close()
                raise
        return store

    def write(self, rows: RowsLike) -> None:
        """Store rows in one transaction."""
        self._check_open()
        part = self._encode(rows)
        failed = self._failed_write
        # A connection can break between a commit and its answer. Writing the same rows again then stores them once.
        if failed is not None and _have_same_rows(failed.part, part):
            write_id = failed.write_id
            if self._was_committed(write_id):
                self._failed_write = None
                return
        else:
            write_id = _new_write_id()
        try:
            self._insert([] if part is None else [part], write_id)
        except BaseException:
            self._failed_write = _Write(write_id, part)
            raise
        self._failed_write = None

    def read(self, batch_size: int, timeout: float | None = 0, min_model_version: int = 0) -> Batch:
        """Mark and return the oldest unread rows, up to `batch_size`. Rows of older versions are left unread."""
        size = min(check_int("batch_size", batch_size), _MAX_BATCH_SIZE)
        min_version = min(check_min_version(min_model_version), INT64_MAX)
        batch = self._poll(functools.partial(self._try_read, size, min_version), timeout)
        return self._empty_batch() if batch is None else batch

    def scan(self, batch_size: int, *, max_bytes: int | None = None) -> Iterator[Batch]:
        """Every row from the first, read or not, up to `batch_size` at a time. Nothing is marked.

        With `max_bytes`, a batch of more than one row is no larger than that.
        """
        size = min(check_int("batch_size", batch_size), _MAX_BATCH_SIZE)
        max_bytes = check_optional_int("max_bytes", max_bytes)
        with self._database.transaction() as connection:
            ids = self._table.id_range(connection)
        return self._scan_range(ids, size, max_bytes)

    @property
    def total_added(self) -> int:
        """The number of rows in the table, read or not."""
        with self._database.transaction() as connection:
            return self._table.count(connection)

    def close(self) -> None:
        """Close this handle's connection. The rows stay."""
        super().close()
        self._database.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.location!r}, name={self.name!r})"

    def __reduce__(self) -> tuple[object, ...]:
        if self.reach is Reach.PROCESS:
            raise TypeError("an in-memory database cannot be copied to another process: use a file, or get_wrapper")
        return functools.partial(type(self), read_only=self._database.read_only), (self._database.address, self.name)

    def _insert(self, parts: Iterable[Part], write_id: int) -> None:
        with self._database.transaction(writing=True) as connection:
            for part in parts:
                self._table.insert(connection, self._admit(connection, part), write_id)

    def _admit(self, connection: "Connection", part: Part) -> Part:
        """Refuse rows that cannot join those in the table, or make them fit."""
        if part.rows is None:
            return part
        if part.rows.schema.gamma is not None:
            self._table.claim_gamma(connection, part.rows.schema.gamma)
        if "step_n" not in part.rows.schema.fields:
            return part
        fitted = fit_next_step_n(part.rows, self._table.last_schema(connection))
        return part if fitted is part.rows else sql_columns.experience_part(fitted)

    def _was_committed(self, write_id: int) -> bool:
        with self._database.transaction() as connection:
            return self._table.has_write(connection, write_id)

    def _try_read(self, size: int, min_version: int, allow_short: bool) -> Batch | None:
        if not allow_short:
            with self._database.transaction() as connection:  # a reader that has to wait takes no locks
                unread = self._table.find_unread(connection, size, min_version, lock=False)
                if not self._choose_ids(connection, unread, size, allow_short):
                    return None
        with self._database.transaction(writing=True) as connection:
            unread = self._table.find_unread(connection, size, min_version, lock=True)
            ids = self._choose_ids(connection, unread, size, allow_short)
            if not ids:
                return None
            batch = self._decode(connection, self._table.fetch(connection, ids))
            self._table.mark_consumed(connection, ids)
        return batch

    def _choose_ids(
        self, connection: "Connection", unread: "Sequence[RowHead]", size: int, allow_short: bool
    ) -> list[int]:
        """The rows of the next batch, or none if it is worth waiting for more."""
        count = self._count_alike(connection, unread)
        fields_change = count < len(unread)
        if count == size or fields_change or allow_short:
            return [row_id for row_id, _ in unread[:count]]
        return []

    def _scan_range(self, ids: range, size: int, max_bytes: int | None) -> Iterator[Batch]:
        while ids:
            batches: list[Batch] = []
            with self._database.transaction() as connection:
                page = self._table.page(connection, ids, size, max_bytes)
                if not page:
                    return
                last_id, _, _ = page[-1]
                while page:
                    count = self._count_alike(connection, page)
                    batches.append(self._decode(connection, page[:count]))
                    page = page[count:]
            yield from batches  # outside the transaction, since the caller may take its time
            ids = range(last_id + 1, ids.stop)

    def _count_alike(self, connection: "Connection", rows: "Sequence[RowHead | StoredRow]") -> int:
        """How many of these rows, from the first, can share a batch."""
        return len(rows)

    @classmethod
    @abstractmethod
    def _spool(cls, dataset: object, spool: IO[bytes]) -> Iterable[Part]:
        """Check all of a dataset now, keeping it in `spool`, and give its parts later."""

    @abstractmethod
    def _encode(self, rows: RowsLike) -> Part | None:
        """What `write` was given, ready to insert. None if it has no rows."""

    @abstractmethod
    def _decode(self, connection: "Connection", rows: "Sequence[StoredRow]") -> Batch:
        """One or more rows that can share a batch."""

    @abstractmethod
    def _empty_batch(self) -> Batch: ...


def _open_database(url: str | os.PathLike[str], read_only: bool) -> "Database":
    from fastrl_lite.stores.sql.url import parse_url

    parsed = parse_url(url)
    if parsed.drivername == "sqlite":
        require("sqlite3", "sql")
        from fastrl_lite.stores.sql.sqlite import SQLiteFile, SQLiteInMemory

        return SQLiteFile(parsed, read_only) if parsed.database else SQLiteInMemory(parsed, read_only)
    require("psycopg", "sql")
    from fastrl_lite.stores.sql.postgres import PostgresDatabase

    return PostgresDatabase(parsed, read_only)


def _check_name(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    if not name.isprintable() or not 1 <= len(name.encode()) <= _MAX_NAME_BYTES:
        raise ValueError(f"name must be 1 to {_MAX_NAME_BYTES} bytes of printable text, not {name!r}")
    if name.lower().startswith(("fastrl_lite_", "sqlite_", "pg_")):
        raise ValueError(f"name must not begin with fastrl_lite_, sqlite_ or pg_, as {name!r} does")
    if "__[POSTCOMPILE_" in name:
        raise ValueError(f"name must not contain __[POSTCOMPILE_, which SQLAlchemy reserves, as {name!r} does")


def _new_write_id() -> int:
    return secrets.randbits(63)


def _have_same_rows(one: Part | None, other: Part | None) -> bool:
    if one is None or other is None:
        return False
    if one.rows is not None and other.rows is not None and one.rows.schema is not other.rows.schema:
        return False
    return one.columns["data"] == other.columns["data"]


class SQLExperienceStorage(SQLStorage[StepBatch]):
    """Rows in a table. `data` holds each row's bytes and checksums; the other columns are copies to query.

    Args:
        url: A `sqlite://` or `postgresql://` URL, or the path of an SQLite file.
        name: The table's name. The table is created if it is missing.
        read_only: Open an existing table, and change nothing in it.
    """

    _KIND = "experience"
    _COLUMNS = sql_columns.EXPERIENCE_COLUMNS

    def __init__(self, url: str | os.PathLike[str], name: str = "experience", *, read_only: bool = False) -> None:
        super().__init__(url, name, read_only=read_only)

    @classmethod
    def _spool(cls, dataset: object, spool: IO[bytes]) -> Iterable[Part]:
        return sql_loading.spool_experience(dataset, spool)

    def _encode(self, rows: RowsLike) -> Part | None:
        def find_schema() -> Schema | None:
            with self._database.transaction() as connection:
                return self._table.last_schema(connection)

        packed = pack(rows, find_schema)
        return None if packed is None else sql_columns.experience_part(packed)

    def _count_alike(self, connection: "Connection", rows: "Sequence[RowHead | StoredRow]") -> int:
        def schema_of(row: "RowHead | StoredRow") -> Schema:
            return self._table.describe(connection, row[1], row[0])[1]

        layouts = list(map(_layout_of, rows))
        for index, layout in enumerate(layouts):
            if layout != layouts[0] and not schema_of(rows[index]).same_fields(schema_of(rows[0])):
                return index
        return len(rows)

    def _decode(self, connection: "Connection", rows: "Sequence[StoredRow]") -> StepBatch:
        runs = itertools.groupby(rows, key=_layout_of)
        return self._to_batch(Rows.join([self._decode_run(connection, list(run)) for _, run in runs]))

    def _empty_batch(self) -> StepBatch:
        return self._to_batch(None)

    def _decode_run(self, connection: "Connection", rows: "Sequence[StoredRow]") -> Rows:
        """Rows of one layout."""
        version, schema = self._table.describe(connection, rows[0][1], rows[0][0])
        stored = [data if type(data) is bytes else b"" for _, _, data in rows]
        ids = (row_id for row_id, _, _ in rows)
        try:
            return codec.unseal(schema, self._as_sealed(version, schema, stored), ids, self._table.place)
        except StorageError as error:
            raise StorageError(f"{error}. No row was marked as read: delete the one with this id to go on") from None


class SQLTaskStorage(SQLStorage[Tasks]):
    """JSON-like task dicts in a table, such as `{"id": "CartPole-v1", "kwargs": {...}}`. Reads give lists.

    Args:
        url: A `sqlite://` or `postgresql://` URL, or the path of an SQLite file.
        name: The table's name. The table is created if it is missing.
        read_only: Open an existing table, and change nothing in it.
    """

    _KIND = "tasks"
    _COLUMNS = sql_columns.TASK_COLUMNS

    def __init__(self, url: str | os.PathLike[str], name: str = "tasks", *, read_only: bool = False) -> None:
        super().__init__(url, name, read_only=read_only)

    @classmethod
    def _spool(cls, dataset: object, spool: IO[bytes]) -> Iterable[Part]:
        return sql_loading.spool_tasks(dataset, spool)

    def _encode(self, rows: RowsLike) -> Part | None:
        is_one_task = hasattr(rows, "keys") and not hasattr(rows, "columns")  # a DataFrame has both
        part = sql_columns.task_part([rows] if is_one_task else sql_loading.rows_of(rows, drop_missing=True))
        return part if part.columns["data"] else None

    def _decode(self, connection: "Connection", rows: "Sequence[StoredRow]") -> Tasks:
        return [codec.parse_json(str(data), f"row {row_id} of {self._table.place}") for row_id, _, data in rows]

    def _empty_batch(self) -> Tasks:
        return []
