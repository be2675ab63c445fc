"""Rows and tasks in SQL tables.

`fastrl_lite_tables` lists our tables, each with its kind and format version. `fastrl_lite_layouts` holds the codec's
headers; a row's `layout` names the one that describes its `data`.
"""

import functools
import hashlib
import os
import secrets
import tempfile
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, ClassVar, Self

import numpy as np

from fastrl_lite._arguments import check_int
from fastrl_lite.data import codec
from fastrl_lite.data.batch import StepBatch
from fastrl_lite.data.packing import Packed
from fastrl_lite.data.schema import Schema
from fastrl_lite.errors import StorageError
from fastrl_lite.places import Reach
from fastrl_lite.stores import datasets
from fastrl_lite.stores.base import Storage, joined, numbers_of, pack
from fastrl_lite.stores.database import Database, Run

VERSION = 1
_CREATION_LOCK = 0x46524C42  # PostgreSQL's CREATE TABLE IF NOT EXISTS is not safe against itself
_ID_BLOCK = 1_000_000
_CATALOG = (
    "CREATE TABLE IF NOT EXISTS fastrl_lite_tables (name TEXT PRIMARY KEY, kind TEXT, version INTEGER)",
    # Not unique: a writer would wait for another's uncommitted copy of the same layout, and copies do no harm.
    "CREATE TABLE IF NOT EXISTS fastrl_lite_layouts (id BIGINT NOT NULL, header TEXT NOT NULL)",
    "CREATE INDEX IF NOT EXISTS fastrl_lite_layouts_id ON fastrl_lite_layouts (id)",
)
Part = tuple[str | None, list[list[Any]]]  # a codec header, and the values of a store's own columns


class SQLStorage(Storage):
    """A table in SQLite or PostgreSQL. A write is one transaction, and reading marks rows as `consumed`."""

    location: str
    _KIND: ClassVar[str]
    _COLUMNS: ClassVar[dict[str, str]]  # with their types; `data` is the truth, and the others are copies

    def __init__(self, url: str | os.PathLike[str], name: str, *, read_only: bool = False) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r}")
        if not name.isprintable() or not 1 <= len(name.encode()) <= 63:
            raise ValueError(f"name must be 1 to 63 bytes of printable text, not {name!r}")
        if name.lower().startswith(("fastrl_lite_", "sqlite_", "pg_")):
            raise ValueError(f"name must not begin with fastrl_lite_, sqlite_ or pg_, as {name!r} does")
        super().__init__()
        self._database = database = Database(url, name, read_only)
        self.name, self.location, self.reach, self._read_only = name, database.location, database.reach, read_only
        self._place = f"table {name!r} of {self.location}"
        try:
            self._open_table()
        except BaseException:
            database.close()
            raise

    def _start_in_this_process(self) -> None:
        super()._start_in_this_process()
        self._in_doubt: tuple[int, list[Part]] | None = None  # the last write, if it raised

    @classmethod
    def load_from_dataset(cls, dataset: Any, url: str | os.PathLike[str], name: str | None = None) -> Self:
        """The store, after appending mappings, a DataFrame or a Hugging Face dataset: whole, or not at all."""
        with tempfile.TemporaryFile() as spool:  # so that no transaction is open while the dataset is read
            parts = cls._spool(dataset, spool)
            store = cls(url, cls._KIND if name is None else name)
            try:
                store._insert(parts, secrets.randbits(63))
            except BaseException:
                store.close()
                raise
        return store

    def write(self, rows: Any) -> None:
        """Store rows in one transaction."""
        self._check_open()
        parts, doubt = self._encode(rows), self._in_doubt
        write_id = secrets.randbits(63)
        # A connection can break between a commit and its answer. Writing the same rows again then stores them once.
        if doubt and [(header, columns[-1]) for header, columns in doubt[1]] == [(h, c[-1]) for h, c in parts]:
            write_id = doubt[0]
            with self._database.transaction() as run:
                if run("SELECT 1 FROM {table} WHERE write_id = ? LIMIT 1", (write_id,)).all():
                    self._in_doubt = None
                    return
        try:
            self._insert(parts, write_id)
        except BaseException:
            self._in_doubt = write_id, parts
            raise
        self._in_doubt = None

    def read(self, batch_size: int, timeout: float | None = 0, min_model_version: int = 0) -> Any:
        """Mark and return the oldest unread rows, up to `batch_size`. Rows of older versions are left unread."""
        size = min(check_int("batch_size", batch_size), 2**62)
        oldest = min(check_int("min_model_version", min_model_version, least=-(2**63)), 2**63 - 1)
        unread = "NOT consumed" + (f" AND model_version >= {oldest}" if oldest > 0 else "")
        query = f"SELECT id, layout FROM {{table}} WHERE {unread} ORDER BY id LIMIT {size}"

        def ready(run: Run, query: str, settle: bool) -> list[int]:
            found = run(query).all()
            count = self._count_alike(run, found)
            return [row[0] for row in found[:count]] if settle or count == size or count < len(found) else []

        def attempt(settle: bool) -> Any:
            if not settle:
                with self._database.transaction() as run:  # a reader that waits takes no locks
                    if not ready(run, query, settle):
                        return None
            with self._database.transaction(writing=True) as run:
                if not (
                    ids := ready(run, query if self._database.is_sqlite else f"{query} FOR UPDATE SKIP LOCKED", settle)
                ):
                    return None
                chosen = f"id IN ({','.join(map(str, ids))})"
                rows = self._decode(
                    run, run(f"SELECT id, layout, data FROM {{table}} WHERE {chosen} ORDER BY id").all()
                )
                run(f"UPDATE {{table}} SET consumed = TRUE WHERE {chosen}")
            return rows

        return self._result(self._poll(attempt, timeout))

    def scan(self, batch_size: int) -> Iterator[Any]:
        """Every row from the first, read or not, up to `batch_size` at a time. Nothing is marked."""
        size = min(check_int("batch_size", batch_size), 2**62)
        with self._database.transaction() as run:
            first, last = run("SELECT (SELECT MIN(id) FROM {table}), (SELECT MAX(id) FROM {table})").one()

        def pages(start: int | None) -> Iterator[Any]:
            query = "SELECT id, layout, data FROM {table} WHERE id BETWEEN ? AND ? ORDER BY id LIMIT ?"
            while start is not None and start <= last:
                with self._database.transaction() as run:
                    found, runs = run(query, (start, last, size)).all(), []
                    start = found[-1][0] + 1 if found else None
                    while found:
                        count = self._count_alike(run, found)
                        runs.append(self._decode(run, found[:count]))
                        found = found[count:]
                yield from map(self._result, runs)

        return pages(first)

    def close(self) -> None:
        """Close this handle's connection. The rows stay."""
        super().close()
        self._database.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.location!r}, name={self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        if self.reach is Reach.PROCESS:
            raise TypeError("an in-memory database cannot be copied to another process: use a file, or get_wrapper")
        return functools.partial(type(self), read_only=self._read_only), (self._database.url, self.name)

    def _open_table(self) -> None:
        with self._database.transaction() as run:
            if self._table_exists(run):
                return
        if self._read_only:
            raise StorageError(f"{self._place} does not exist")
        sqlite = self._database.is_sqlite
        with self._database.transaction(writing=True) as run:
            if not sqlite:
                run(f"SELECT pg_advisory_xact_lock({_CREATION_LOCK})")
            if self._table_exists(run):
                return
            for statement in () if self._database.columns(run, "fastrl_lite_tables") else _CATALOG:
                run(statement)
            key = "INTEGER" if sqlite else f"BIGINT GENERATED BY DEFAULT AS IDENTITY (INCREMENT {_ID_BLOCK})"
            own = ", ".join(f"{name} {kind}" for name, kind in self._COLUMNS.items())
            own = own if sqlite else own.replace("BLOB", "BYTEA")
            shared = "consumed BOOLEAN NOT NULL DEFAULT FALSE, write_id BIGINT, layout BIGINT"
            run(f"CREATE TABLE {{table}} (id {key} PRIMARY KEY, {shared}, {own})")
            index = f"fastrl_lite_unread_{secrets.token_hex(8)}"
            run(f"CREATE INDEX {index} ON {{table}} (id, model_version) WHERE NOT consumed")
            run("DELETE FROM fastrl_lite_tables WHERE name = ?", (self.name,))
            run("INSERT INTO fastrl_lite_tables VALUES (?, ?, ?)", (self.name, self._KIND, VERSION))

    def _table_exists(self, run: Run) -> bool:
        if not (columns := self._database.columns(run, self.name)):
            return False
        query = "SELECT kind, version FROM fastrl_lite_tables WHERE name = ?"
        entry = run(query, (self.name,)).first() if self._database.columns(run, "fastrl_lite_tables") else None
        if entry is not None:
            codec.check_version(entry[1], VERSION, self._place)
            if entry[0] != self._KIND:
                raise StorageError(f"{self._place} holds {entry[0]}, not {self._KIND}")
        if entry is None or not columns >= {"id", "consumed", "write_id", "layout", *self._COLUMNS}:
            raise StorageError(f"{self._place} was not made by fastrl_lite: choose another name")
        return True

    def _insert(self, parts: Iterable[Part], write_id: int) -> None:
        with self._database.transaction(writing=True) as run:
            for header, columns in parts:
                layout: Any = "NULL"
                if header is not None:
                    layout = int.from_bytes(hashlib.sha256(header.encode()).digest()[:8]) >> 1
                    if not run("SELECT 1 FROM fastrl_lite_layouts WHERE id = ?", (layout,)).all():
                        run("INSERT INTO fastrl_lite_layouts VALUES (?, ?)", (layout, header))
                names = list(self._COLUMNS)
                if not self._database.is_sqlite:
                    names, columns = [*names, "id"], [*columns, self._reserve_ids(run, len(columns[0]))]
                values = f"{write_id}, {layout}" + ", ?" * len(names)
                run(
                    f"INSERT INTO {{table}} (write_id, layout, {', '.join(names)}) VALUES ({values})",
                    list(zip(*columns)),
                )

    def _reserve_ids(self, run: Run, count: int) -> list[int]:
        """Ids in whole blocks, so that the rows of writers who work at once are not shuffled together."""
        next_block = "SELECT nextval(pg_get_serial_sequence(quote_ident(?), 'id'))"
        ids: list[int] = []
        while len(ids) < count:
            first = run(next_block, (self.name,)).scalar()
            ids += range(first, first + min(_ID_BLOCK, count - len(ids)))
        return ids

    def _count_alike(self, run: Run, found: Sequence[Any]) -> int:
        """How many of these (id, layout, ...) rows, from the first, can share a batch."""
        return len(found)

    @classmethod
    @abstractmethod
    def _spool(cls, dataset: Any, spool: IO[bytes]) -> Iterable[Part]:
        """Check all of a dataset now, keeping it in `spool`, and give its parts later."""

    @abstractmethod
    def _encode(self, rows: Any) -> list[Part]: ...

    @abstractmethod
    def _decode(self, run: Run, found: Sequence[Any]) -> Any: ...

    @abstractmethod
    def _result(self, decoded: Any) -> Any: ...


class SQLExperienceStorage(SQLStorage):
    """Rows in a table. `data` holds each row's bytes; the other columns are copies for people to query."""

    _KIND = "experience"
    _COLUMNS: ClassVar = dict.fromkeys(("episode_id", "env_id", "step_n", "model_version"), "BIGINT")
    _COLUMNS |= {"reward": "DOUBLE PRECISION", "terminated": "BOOLEAN", "truncated": "BOOLEAN", "data": "BLOB NOT NULL"}

    def __init__(self, url: str | os.PathLike[str], name: str = "experience", *, read_only: bool = False) -> None:
        self._layouts: dict[int, Schema] = {}
        super().__init__(url, name, read_only=read_only)

    @classmethod
    def _spool(cls, dataset: Any, spool: IO[bytes]) -> Iterable[Part]:
        return map(cls._part, datasets.spool_rows(dataset, spool))

    def _encode(self, rows: Any) -> list[Part]:
        return [] if (packed := pack(rows)) is None else [self._part(packed)]

    @classmethod
    def _part(cls, packed: Packed) -> Part:
        schema, rows = packed
        copies = [_copy_of(packed, name, kind) for name, kind in cls._COLUMNS.items() if name != "data"]
        return codec.encode_schema(schema), [*copies, rows.view(f"V{schema.row_bytes}")[:, 0].tolist()]

    def _layout(self, run: Run, layout: int) -> Schema:
        if layout not in self._layouts:
            header = run("SELECT header FROM fastrl_lite_layouts WHERE id = ? LIMIT 1", (layout,)).scalar()
            if not isinstance(header, str):
                raise StorageError(f"{self._place} is damaged: layout {layout!r:.40} is not in fastrl_lite_layouts")
            if len(self._layouts) >= 256:
                self._layouts.clear()
            self._layouts[layout] = codec.decode_schema(header, f"a layout of {self._place}")
        return self._layouts[layout]

    def _count_alike(self, run: Run, found: Sequence[Any]) -> int:
        for at, row in enumerate(found):
            if row[1] != found[0][1] and not self._layout(run, row[1]).same_fields(self._layout(run, found[0][1])):
                return at
        return len(found)

    def _decode(self, run: Run, found: Sequence[Any]) -> Packed | None:
        groups: list[tuple[Schema, list[bytes]]] = []
        for row_id, layout, data in found:
            schema = self._layout(run, layout)
            if type(data) is not bytes or len(data) != schema.row_bytes:
                raise StorageError(f"{self._place} is damaged: row {row_id} does not hold {schema.row_bytes} bytes")
            if not groups or groups[-1][0] is not schema:
                groups.append((schema, []))
            groups[-1][1].append(data)
        return joined([(schema, codec.decode_records(schema, b"".join(data), self._place)) for schema, data in groups])

    def _result(self, decoded: Packed | None) -> StepBatch:
        return self._batch(decoded)


def _copy_of(packed: Packed, name: str, kind: str) -> list[Any]:
    """A field as an SQL column: NULL where it is missing, NaN, or not one number that the column can hold."""
    numbers = numbers_of(packed, name)
    if numbers is None or (numbers.shape[1] > 1 and name != "model_version"):
        return [None] * len(packed[1])
    column = numbers.min(axis=1) if numbers.shape[1] > 1 else numbers[:, 0]
    with np.errstate(all="ignore"):
        copy = column.astype({"BIGINT": np.int64, "BOOLEAN": bool}.get(kind, np.float64))
        lost = np.isnan(column)
        if kind == "BIGINT" and column.dtype.kind in "uf":
            lost |= np.abs(column) >= (np.uint64(2**63) if column.dtype.kind == "u" else np.float64(2**63))
    return [None if gone else cell for cell, gone in zip(copy.tolist(), lost)] if lost.any() else copy.tolist()


class SQLTaskStorage(SQLStorage):
    """JSON-like task dicts in a table, such as `{"id": "CartPole-v1", "kwargs": {...}}`. Reads give lists."""

    _KIND = "tasks"
    _COLUMNS: ClassVar = {"model_version": "BIGINT", "data": "TEXT NOT NULL"}

    def __init__(self, url: str | os.PathLike[str], name: str = "tasks", *, read_only: bool = False) -> None:
        super().__init__(url, name, read_only=read_only)

    @classmethod
    def _spool(cls, dataset: Any, spool: IO[bytes]) -> Iterable[Part]:
        return ((None, columns) for columns in datasets.spool_tasks(dataset, spool))

    def _encode(self, rows: Any) -> list[Part]:
        columns = datasets.task_columns([rows] if hasattr(rows, "keys") and not hasattr(rows, "columns") else rows)
        return [(None, columns)] if columns[0] else []

    def _decode(self, run: Run, found: Sequence[Any]) -> list[dict[str, Any]]:
        return [codec.parse_json(str(data), f"row {row_id} of {self._place}") for row_id, _, data in found]

    def _result(self, decoded: list[dict[str, Any]] | None) -> list[dict[str, Any]]:
        return decoded or []
