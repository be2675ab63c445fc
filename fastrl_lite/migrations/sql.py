"""Tables of experience of version 1, whose rows have no checksums.

A row's layout says whether it has any: headers of versions 1 and 2 describe rows without. So a table can be read at
any point of its upgrade, and so can rows that an earlier release adds through a handle that was open before it.
This module imports SQLAlchemy, so it is itself imported late.
"""

import itertools
import operator
from collections.abc import Sequence

import sqlalchemy as sa

from fastrl_lite.data import codec
from fastrl_lite.data.schema import Schema
from fastrl_lite.errors import StorageError
from fastrl_lite.migrations.unsealed import add_checksums
from fastrl_lite.stores.sql.database import Database
from fastrl_lite.stores.sql.table import StoredRow, StoreTable, store_header

_PAGE_ROWS = 8192
_PAGE_BYTES = 16 << 20


def as_sealed(version: int, schema: Schema, stored: Sequence[bytes]) -> Sequence[bytes]:
    """Rows whose layout has this version, as the current one keeps them."""
    return add_checksums(schema, stored) if version < codec.VERSION else stored


def upgrade(database: Database, table: StoreTable) -> None:
    """Seal a page of rows a transaction, so that others wait for no more than that, and then raise the version."""
    with database.transaction() as connection:
        ids = table.id_range(connection)
    while ids:
        with database.transaction(writing=True) as connection:
            database.lock_for_creation(connection)  # handles that open at once take turns
            page = table.page(connection, ids, _PAGE_ROWS, _PAGE_BYTES)
            for layout, rows in itertools.groupby(page, key=operator.itemgetter(1)):
                _seal_rows(connection, table, layout, list(rows))
        ids = range(page[-1][0] + 1, ids.stop) if page else range(0)
    with database.transaction(writing=True) as connection:
        database.lock_for_creation(connection)
        table.register(connection)


def _seal_rows(connection: sa.Connection, table: StoreTable, layout: int, rows: list[StoredRow]) -> None:
    """Damaged rows stay damaged, for a read to report."""
    try:
        version, schema = table.describe(connection, layout, rows[0][0])
    except StorageError:
        return
    stored = {row_id: data for row_id, _, data in rows if type(data) is bytes}
    if version < codec.VERSION and stored:
        update = sa.update(table.definition).where(table.definition.c.id == sa.bindparam("row_id"))
        update = update.values(layout=store_header(connection, schema), data=sa.bindparam("sealed"))
        sealed = add_checksums(schema, list(stored.values()))
        connection.execute(update, [{"row_id": row_id, "sealed": data} for row_id, data in zip(stored, sealed)])
