"""A store's table, and every statement that is run on it.

`fastrl_lite_tables` lists our tables, each with its kind and format version. `fastrl_lite_layouts` holds the codec's
headers; a row's `layout` names the one that describes its `data`. `fastrl_lite_gammas` has the gamma of each table's
merged rows. This module imports SQLAlchemy, so it is itself imported late.
"""

import functools
import hashlib
import itertools
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

import sqlalchemy as sa

from fastrl_lite.data import codec
from fastrl_lite.data.merged import joint_gamma
from fastrl_lite.data.schema import Schema
from fastrl_lite.errors import StorageError
from fastrl_lite.stores.sql.columns import Part
from fastrl_lite.stores.sql.database import ID_BLOCK, Database

_VERSIONS = {"experience": codec.VERSION, "tasks": 1}  # of each kind of table
_CACHED_LAYOUTS = 256
_PROBED_ROWS = 256  # a read by version looks at so many of the oldest unread rows before it asks the index of versions

RowHead = tuple[int, int]  # a row's id and layout
StoredRow = tuple[int, int, object]  # with its data, which others may have damaged

_CATALOG = sa.MetaData()
_TABLES = sa.Table(
    "fastrl_lite_tables",
    _CATALOG,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("kind", sa.Text),
    sa.Column("version", sa.Integer),
)
_LAYOUTS = sa.Table(
    "fastrl_lite_layouts",
    _CATALOG,
    sa.Column("id", sa.BigInteger, nullable=False),
    sa.Column("header", sa.Text, nullable=False),
    # Not unique: a writer would wait for another's uncommitted copy of the same layout, and copies do no harm.
    sa.Index("fastrl_lite_layouts_id", "id"),
)
_GAMMAS = sa.Table(
    "fastrl_lite_gammas",
    _CATALOG,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("gamma", sa.DOUBLE_PRECISION),
)
_FIND_HEADER = sa.select(_LAYOUTS.c.header).where(_LAYOUTS.c.id == sa.bindparam("layout")).limit(1)

_SQL_TYPES = {int: sa.BigInteger, float: sa.DOUBLE_PRECISION, bool: sa.Boolean, bytes: sa.LargeBinary, str: sa.Text}
_ID_TYPE = sa.BigInteger().with_variant(sa.Integer(), "sqlite")  # only an INTEGER key is SQLite's own row id
# SQLite uses a partial index only if a query spells the condition alike. A Boolean column would give `consumed = 0`.
_IS_UNREAD: sa.ColumnElement[bool] = sa.not_(sa.column("consumed"))
_COUNT = sa.bindparam("count", type_=sa.BigInteger)
_MIN_VERSION = sa.bindparam("min_version", type_=sa.BigInteger)
_STAND_IN_NAME = "fastrl_lite_stand_in"


class _IdList(sa.types.UserDefinedType[Sequence[int]]):
    """Ids that are written into a statement, since there may be more of them than it can have parameters."""

    cache_ok = True

    def literal_processor(self, dialect: sa.Dialect) -> Callable[[Sequence[int]], str]:
        return lambda ids: ",".join(f"{row_id:d}" for row_id in ids)


class StoreTable:
    """One table of a kind. `own_columns` gives the Python type of each column that its kind adds, `data` included."""

    def __init__(self, database: Database, name: str, kind: str, own_columns: Mapping[str, type]) -> None:
        self.place = f"table {name!r} of {database.location}"
        self._database = database
        self._name = name
        self._kind = kind
        self._column_types = own_columns
        self.definition = table = _define_table(name, own_columns)
        self._version_index = next(index for index in table.indexes if index.columns[0].name == "model_version")
        self._has_version_index = False
        self._inserts: dict[tuple[tuple[str, ...], int], str] = {}  # compiled, by their columns and rows
        self._layouts: dict[int, tuple[int, Schema]] = {}

        # The statements of a read are built once, since building one takes longer than running it.
        column = table.c
        data: sa.ColumnClause[object] = sa.column("data")  # untyped, so that damaged data comes back as it is
        select_rows = sa.select(column.id, column.layout, data).order_by(column.id)
        is_chosen = column.id.in_([sa.bindparam("ids", type_=_IdList(), literal_execute=True)])
        self._fetch = select_rows.where(is_chosen)
        self._mark_consumed = sa.update(table).where(is_chosen).values(consumed=sa.true())
        self._page = select_rows.where(column.id.between(sa.bindparam("first"), sa.bindparam("last"))).limit(_COUNT)
        self._page_sizes = self._page.with_only_columns(sa.func.coalesce(sa.func.length(column.data), 0))
        self._last_row = sa.select(column.id, column.layout).order_by(column.id.desc()).limit(1)
        self._find_gamma = sa.select(_GAMMAS.c.gamma).where(_GAMMAS.c.name == name)
        self._share_gamma = self._find_gamma.where(_GAMMAS.c.gamma == sa.bindparam("gamma")).with_for_update(read=True)

    def open(self) -> bool:
        """Check that the table is ours and of this kind, or create it if there is none. False if it is outdated."""
        with self._database.transaction() as connection:
            version = self._stored_version(connection)
        if version is None:
            if self._database.read_only:
                raise StorageError(f"{self.place} does not exist")
            with self._database.transaction(writing=True) as connection:
                self._database.lock_for_creation(connection)
                version = self._stored_version(connection)
                if version is None:
                    self.definition.create(connection)
                    self.register(connection)
        return version in (None, _VERSIONS[self._kind])

    def add_version_index(self) -> None:
        """Unless the table has it. Reads are only slower without, so one that cannot be changed is left as it is."""

        def has_index(connection: sa.Connection) -> bool:
            indexes = sa.inspect(connection).get_indexes(self._name)
            return any(index["column_names"] == ["model_version", "id"] for index in indexes)

        with suppress(StorageError):
            with self._database.transaction() as connection:
                is_missing = not has_index(connection)
            if is_missing:
                with self._database.transaction(writing=True) as connection:
                    self._database.lock_for_creation(connection)
                    if not has_index(connection):
                        self._version_index.create(connection)
            self._has_version_index = True

    def register(self, connection: sa.Connection) -> None:
        """List the table with the current version. The caller holds `lock_for_creation`."""
        _CATALOG.create_all(connection)
        connection.execute(sa.delete(_TABLES).where(_TABLES.c.name == self._name))
        connection.execute(sa.insert(_TABLES).values(name=self._name, kind=self._kind, version=_VERSIONS[self._kind]))
        if connection.execute(self._find_gamma).first() is None:
            connection.execute(sa.insert(_GAMMAS).values(name=self._name))

    def claim_gamma(self, connection: sa.Connection, gamma: float) -> None:
        """Refuse a gamma that differs from that of the stored rows. Otherwise it is the table's, and stays so at least
        until this transaction ends: its writers share a lock, and a change waits for them.
        """
        if connection.execute(self._share_gamma, {"gamma": gamma}).first() is not None:
            return
        for query in (self._find_gamma, self._find_gamma.with_for_update()):  # most refusals need not wait
            noted = connection.execute(query).first()
            if noted is None:
                raise StorageError(f"{self.place} is damaged: it is not in fastrl_lite_gammas")
            if noted.gamma not in (None, gamma) and self._has_merged_rows(connection):  # people may delete rows
                joint_gamma([noted.gamma, gamma], self.place)
        connection.execute(sa.update(_GAMMAS).where(_GAMMAS.c.name == self._name).values(gamma=gamma))

    def last_schema(self, connection: sa.Connection) -> Schema | None:
        """That of the newest row, unless there is none or its layout is damaged."""
        row = connection.execute(self._last_row).first()
        try:
            return None if row is None else self.describe(connection, row.layout, row.id)[1]
        except StorageError:
            return None

    def insert(self, connection: sa.Connection, part: Part, write_id: int) -> None:
        count = len(part.columns["data"])
        columns: dict[str, Iterable[object]] = {"write_id": itertools.repeat(write_id, count)}
        for name, cells in part.columns.items():
            columns[name] = self._database.bindable(cells, self._column_types[name])
        if part.rows is not None:
            columns["layout"] = itertools.repeat(store_header(connection, part.rows.schema), count)
        ids = self._database.reserve_ids(connection, self._name, count)
        if ids is not None:
            columns["id"] = ids
        rows = list(zip(*columns.values()))
        size = self._database.rows_an_insert
        grouped = count - count % size
        groups = [tuple(itertools.chain(*rows[start : start + size])) for start in range(0, grouped, size)]
        if groups:
            connection.exec_driver_sql(self._compiled_insert(tuple(columns), size), groups)
        if grouped < count:
            connection.exec_driver_sql(self._compiled_insert(tuple(columns), 1), rows[grouped:])

    def has_write(self, connection: sa.Connection, write_id: int) -> bool:
        query = sa.select(self.definition.c.id).where(self.definition.c.write_id == write_id).limit(1)
        return connection.execute(query).first() is not None

    def find_unread(self, connection: sa.Connection, count: int, min_version: int, lock: bool) -> Sequence[RowHead]:
        """The oldest unread rows. With `lock`, they are kept from other readers, and theirs are passed over."""
        first = 0
        if min_version > 0 and self._has_version_index:
            first = connection.scalar(_select_first_fresh(self.definition), {"min_version": min_version})
            if first is None:
                return []
        query = _select_unread(self.definition, by_version=min_version > 0, lock=lock)
        return connection.execute(query, {"count": count, "min_version": min_version, "first": first}).all()

    def fetch(self, connection: sa.Connection, ids: Sequence[int]) -> Sequence[StoredRow]:
        return connection.execute(self._fetch, {"ids": ids}).all()

    def mark_consumed(self, connection: sa.Connection, ids: Sequence[int]) -> None:
        connection.execute(self._mark_consumed, {"ids": ids})

    def count(self, connection: sa.Connection) -> int:
        return connection.execute(sa.select(sa.func.count()).select_from(self.definition)).scalar_one()

    def id_range(self, connection: sa.Connection) -> range:
        # Two queries: SQLite answers each from the key, but would scan the table for both at once.
        first = connection.scalar(sa.select(sa.func.min(self.definition.c.id)))
        last = connection.scalar(sa.select(sa.func.max(self.definition.c.id)))
        if first is None or last is None:
            return range(0)
        return range(first, last + 1)

    def page(self, connection: sa.Connection, ids: range, count: int, max_bytes: int | None) -> Sequence[StoredRow]:
        """The first `count` rows with these ids, read or not; or as many as fit in `max_bytes`, and at least one."""
        bounds = {"first": ids[0], "last": ids[-1], "count": count}
        if max_bytes is not None:
            running_totals = itertools.accumulate(connection.scalars(self._page_sizes, bounds))
            bounds["count"] = max(1, sum(total <= max_bytes for total in running_totals))
        rows = connection.execute(self._page, bounds).all()
        if rows and rows[-1].id < ids[0]:  # a scan would never end
            raise StorageError(f"{self.place} is damaged: its rows are out of order")
        return rows

    def describe(self, connection: sa.Connection, layout: int, row_id: int) -> tuple[int, Schema]:
        """The codec's version and the schema of a row's layout."""
        if layout not in self._layouts:
            header = connection.scalar(_FIND_HEADER, {"layout": layout})
            if not isinstance(header, str) or _layout_id(header) != layout:
                cause = "is not in fastrl_lite_layouts, or was changed there"
                raise StorageError(f"{self.place} is damaged: the layout of row {row_id} {cause}")
            if len(self._layouts) >= _CACHED_LAYOUTS:
                self._layouts.clear()
            place = f"a layout of {self.place}"
            schema = codec.decode_schema(header, place)
            self._layouts[layout] = codec.parse_json(header, place)["version"], schema
        return self._layouts[layout]

    def _has_merged_rows(self, connection: sa.Connection) -> bool:
        headers = connection.execute(sa.select(_LAYOUTS))
        merged = [layout for layout, header in headers if codec.parse_json(header, self.place).get("gamma") is not None]
        column = self.definition.c
        return connection.execute(sa.select(column.id).where(column.layout.in_(merged)).limit(1)).first() is not None

    def _stored_version(self, connection: sa.Connection) -> int | None:
        """None if there is no table of this name. One that this store cannot use is an error."""
        inspector = sa.inspect(connection)
        if not inspector.has_table(self._name):
            return None
        foreign = StorageError(f"{self.place} was not made by fastrl_lite: choose another name")
        if not inspector.has_table(_TABLES.name):
            raise foreign
        listed = connection.execute(sa.select(_TABLES).where(_TABLES.c.name == self._name)).first()
        if listed is None:
            raise foreign
        if listed.kind != self._kind:
            raise StorageError(f"{self.place} holds {listed.kind}, not {self._kind}")
        codec.check_version(listed.version, _VERSIONS[self._kind], self.place)
        found_columns = {column["name"] for column in inspector.get_columns(self._name)}
        if not found_columns.issuperset(self.definition.c.keys()):
            raise foreign
        return int(listed.version)

    def _compiled_insert(self, names: tuple[str, ...], rows: int) -> str:
        """An INSERT of so many rows that takes tuples, which a driver binds much sooner than SQLAlchemy's dicts."""
        if (names, rows) not in self._inserts:
            dialect = self._database.positional_dialect()
            # The table's name goes in last, since SQLAlchemy would take a "%(x)s" in it for a parameter.
            stand_in = sa.table(_STAND_IN_NAME, *map(sa.column, names))
            statement = str(sa.insert(stand_in).compile(dialect=dialect))
            placeholders = statement.rpartition(" VALUES ")[2]
            statement += f", {placeholders}" * (rows - 1)
            quoted_name = dialect.identifier_preparer.format_table(self.definition)
            self._inserts[names, rows] = statement.replace(_STAND_IN_NAME, quoted_name)
        return self._inserts[names, rows]


def _define_table(name: str, own_columns: Mapping[str, type]) -> sa.Table:
    index_name = f"fastrl_lite_unread_{secrets.token_hex(8)}"  # the table's own name may leave no room for a suffix
    has_version = sa.and_(_IS_UNREAD, sa.column("model_version").is_not(None))
    return sa.Table(
        name,
        sa.MetaData(),
        sa.Column("id", _ID_TYPE, sa.Identity(increment=ID_BLOCK), primary_key=True),
        sa.Column("consumed", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("write_id", sa.BigInteger),
        sa.Column("layout", sa.BigInteger),
        *(sa.Column(column, _SQL_TYPES[kind], nullable=column != "data") for column, kind in own_columns.items()),
        sa.Index(index_name, "id", "model_version", sqlite_where=_IS_UNREAD, postgresql_where=_IS_UNREAD),
        sa.Index(f"{index_name}_v", "model_version", "id", sqlite_where=has_version, postgresql_where=has_version),
        quote=True,
    )


@functools.lru_cache(maxsize=64)
def _select_unread(table: sa.Table, by_version: bool, lock: bool) -> sa.Select:
    query = sa.select(table.c.id, table.c.layout).where(_IS_UNREAD).order_by(table.c.id).limit(_COUNT)
    if by_version:
        # The sum keeps the planner from the index of versions, with which it would sort all rows that are new enough.
        query = query.where(table.c.id >= sa.bindparam("first"), table.c.model_version + 0 >= _MIN_VERSION)
    if lock:
        query = query.with_for_update(skip_locked=True)
    return query


@functools.lru_cache(maxsize=64)
def _select_first_fresh(table: sa.Table) -> sa.Select:
    """The id of the oldest unread row of at least a version, without a pass over the stale rows before it.

    Unless it is among the oldest, it is the least of the first ids of those versions, each one step in their index.
    """

    def first_of_next_version(rows: sa.FromClause, is_fresh: sa.ColumnElement[bool]) -> sa.ScalarSelect[int]:
        query = sa.select(rows.c.id).where(_IS_UNREAD, is_fresh).order_by(rows.c.model_version, rows.c.id)
        return query.limit(1).correlate_except(rows).scalar_subquery()

    oldest = sa.select(table.c.id, table.c.model_version).where(_IS_UNREAD).order_by(table.c.id).limit(_PROBED_ROWS)
    probed = oldest.subquery()
    among_oldest = sa.select(sa.func.min(probed.c.id)).where(probed.c.model_version >= _MIN_VERSION)
    start = first_of_next_version(table, table.c.model_version >= _MIN_VERSION)
    heads = sa.select(start.label("id")).cte("fastrl_lite_heads", recursive=True)
    head, later = table.alias("fastrl_lite_head"), table.alias("fastrl_lite_later")
    following = first_of_next_version(later, later.c.model_version > head.c.model_version)
    heads = heads.union_all(sa.select(following).select_from(heads.join(head, head.c.id == heads.c.id)))
    return sa.select(
        sa.func.coalesce(among_oldest.scalar_subquery(), sa.select(sa.func.min(heads.c.id)).scalar_subquery())
    )


def _layout_id(header: str) -> int:
    return int.from_bytes(hashlib.sha256(header.encode()).digest()[:8]) >> 1


def store_header(connection: sa.Connection, schema: Schema) -> int:
    """The id of a layout, which is 63 bits of its header's hash."""
    header = codec.encode_schema(schema)
    layout = _layout_id(header)
    if connection.scalar(_FIND_HEADER, {"layout": layout}) is None:
        connection.execute(sa.insert(_LAYOUTS), {"id": layout, "header": header})
    return layout
