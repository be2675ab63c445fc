"""The methods of a `ReplayBuffer` that change its rows."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from fastrl_lite._files import as_bytes
from fastrl_lite.buffers import by_key
from fastrl_lite.buffers.handle import RingHandle
from fastrl_lite.buffers.indexing import RowIndex, is_one_position, keys_at
from fastrl_lite.buffers.span import Span
from fastrl_lite.data.convert import Row, RowsLike, to_rows
from fastrl_lite.data.packer import pack_quickly, packed_already
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.tree import Tree
from fastrl_lite.errors import StorageError


class Writing(RingHandle):
    def add(self, row: Row) -> None:
        """Append one step or mapping."""
        if self._closed or self.read_only:
            self._check_writable()
        schema = self._ring.schema or self._load_schema()
        record = None if schema is None else pack_quickly(row, schema)
        if record is not None:
            self._ring.append_records(record)
        else:
            self._append(to_rows(row, schema, single=True))

    def extend(self, rows: RowsLike) -> None:
        """Append a batch, a mapping of columns or a list of rows: all of them, or on an error none."""
        if self._closed or self.read_only:
            self._check_writable()
        schema = self._ring.schema or self._load_schema()
        records = packed_already(rows, schema)
        if records is not None:
            self._ring.append_records(as_bytes(records))
        else:
            self._append(to_rows(rows, schema, single=False))

    def _append(self, rows: Rows | None) -> None:
        if rows is None:
            return
        if rows.schema is self._ring.schema and len(rows) and rows.cells is None:
            self._ring.append_records(as_bytes(rows.records))
        else:
            self._ring.append(rows)

    def __setitem__(self, index: RowIndex | str, rows: Tree) -> None:
        """Overwrite a row, rows or a column."""
        self._check_writable()
        if self.frames:
            raise StorageError(f"a buffer with frames={self.frames!r} refuses assignment, since its rows share frames")

        def write(span: Span) -> None:
            if isinstance(index, str):
                self._check_field(index)
                keys = np.arange(span.first, span.end)
                self._assign(keys, dict(self._ring.read(keys)) | {index: rows}, single=False)
            else:
                self._assign(keys_at(index, span), rows, single=is_one_position(index))

        self._held(write, write=True)

    def _assign(self, keys: np.ndarray, given: RowsLike, single: bool) -> None:
        rows = to_rows(given, self._ring.schema, single)
        count = 0 if rows is None else len(rows)
        if count != len(keys):
            raise ValueError(f"cannot assign {count} rows to {len(keys)} positions")
        if rows is not None:
            self._ring.assign(keys, rows)

    def update(self, keys: ArrayLike, **columns: Tree) -> int:
        """Write some fields of sampled rows, and return how many rows were written: all of them, or on an error none.

        Each column has the axes of `keys` first. Keys that have left the ring are skipped, and so is -1.
        """
        self._check_writable()
        if not columns:
            raise TypeError("update needs the fields to write, as in update(keys, latent=...)")
        key_array = by_key.checked_keys(keys)

        def write(span: Span) -> int:
            return 0 if self._restart_if_rewound() else by_key.write(self._ring, span, key_array, columns)

        return self._held(write, write=True)

    def clear(self) -> None:
        """Evict every row. The fields stay, and keys go on growing."""
        self._check_writable()
        self._ring.clear()

    def write_notes(self, changes: Mapping[str, object]) -> None:
        """Set these keys of the notes, and keep the others."""
        self._check_writable()
        self._ring.write_notes(changes)
