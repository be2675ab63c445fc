"""Writing a Parquet file that appears whole, or not at all.

Rows go to a hidden draft beside the file. Publishing renames it, after putting the rows that the file has by then ahead
of them. Publishers take turns under a lock on the directory, so none loses another's rows.
"""

import os
import secrets
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from fastrl_lite._files import File, LockedFile, mode_of, reported, sync_path
from fastrl_lite._optional import require
from fastrl_lite.data.arrays import check_alike
from fastrl_lite.data.cells import item_of
from fastrl_lite.data.merged import joint_gamma
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.values import is_inexact
from fastrl_lite.errors import StorageError
from fastrl_lite.stores.fields import fit_next_step_n
from fastrl_lite.tables.arrow.columns import arrow, to_arrow
from fastrl_lite.tables.arrow.parquet import ParquetFile, arrow_schema, is_unwritten

_ROW_GROUP_BYTES = 16 << 20
_ROW_GROUP_PARTS = 1 << 16  # a part of one row takes far more memory than its bytes


class _Output:
    """pyarrow ends a file when its writer is collected, which a forked child must not do to its parent's."""

    closed = False

    def __init__(self, path: Path, mode: int | None) -> None:
        self.file = File(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode=mode)
        self.owner: int | None = os.getpid()
        self._size = 0

    def write(self, data: bytes) -> None:
        if self.owner == os.getpid():
            self.file.write(self._size, data)
            self._size += len(data)


class Draft:
    """Rows of one schema on their way to the file `target`."""

    def __init__(self, target: Path, schema: Schema | None) -> None:
        self.schema = schema
        self._gamma = None if schema is None else schema.gamma  # merged rows may come after the header is written
        self.row_count = 0
        self._target = target
        self._path = target.with_name(f".{secrets.token_hex(8)}.draft")
        self._arrow_schema = arrow_schema(schema)
        self._parts: list[Rows] = []
        self._part_bytes = 0
        with reported(target):
            target.parent.mkdir(parents=True, exist_ok=True)
        self._output = _Output(self._path, mode_of(target))
        self._finalizer = weakref.finalize(self, _remove, self._output, self._path)
        self._writer = require("pyarrow.parquet", "parquet").ParquetWriter(
            self._output,
            self._arrow_schema,
            use_dictionary=self._dictionary_columns(),
            write_statistics=self._arrow_schema.names,  # which names no array's elements: no query filters by those
            write_batch_size=1 << 14,
            write_page_checksum=True,
        )

    def _dictionary_columns(self) -> list[str]:
        """A dictionary does not shorten measured floats, and takes all NaNs for one."""
        leaves = () if self.schema is None else self.schema.leaves
        return [
            name + ".list.element" * _list_depth(leaf)
            for name, leaf in zip(self._arrow_schema.names, leaves)
            if not is_inexact(leaf.dtype)
        ]

    def append(self, rows: Rows) -> None:
        assert self.schema is not None
        rows = _in_schema(rows, self.schema)
        self._gamma = joint_gamma([self._gamma, rows.schema.gamma], str(self._target))
        largest_row = self.schema.row_bytes if rows.cells is None else int(rows.row_sizes().max(initial=1))
        group_size = max(1, _ROW_GROUP_BYTES // largest_row)
        with self._discarding_on_error():
            for start in range(0, len(rows), group_size):
                part = rows[start : start + group_size]
                self._parts.append(part)
                self._part_bytes += part.records.nbytes if part.cells is None else int(part.row_sizes().sum())
                if self._part_bytes + self.schema.row_bytes > _ROW_GROUP_BYTES or len(self._parts) >= _ROW_GROUP_PARTS:
                    self._write_row_group()
        self.row_count += len(rows)

    def publish(self) -> None:
        with reported(self._target), self._discarding_on_error():
            self._finish()
            with closing(LockedFile(self._target.parent, os.O_RDONLY)) as directory:
                directory.hold(True, lambda _: self._replace_target())
            sync_path(self._target.parent)
        self.discard()

    def discard(self) -> None:
        self._finalizer.detach()
        _remove(self._output, self._path)

    def _replace_target(self) -> None:
        earlier = _continued_file(self._target)
        files = [earlier] if earlier is not None and len(earlier) else []
        if not files and (self.schema is None or self.schema.gamma == self._gamma):
            self._take_place()
        elif self.schema is not None:
            gamma = joint_gamma([*(file.gamma for file in files), self._gamma], str(self._target))
            files.append(ParquetFile(str(self._path)))
            Draft(self._target, (files[0].schema or self.schema).with_gamma(gamma)).replace_target_with(files)

    def replace_target_with(self, files: list[ParquetFile]) -> None:
        with self._discarding_on_error():
            for file in files:
                for rows in file.rows():
                    self.append(rows)
            self._finish()
            self._take_place()
        self.discard()

    def _take_place(self) -> None:
        if (mode := mode_of(self._target)) is not None:  # which may have changed since the draft was made
            os.chmod(self._path, mode)
        os.replace(self._path, self._target)

    def _write_row_group(self) -> None:
        arrays = Rows.join(self._parts).repack(self.schema).arrays()
        columns = [to_arrow(array, dtype) for array, dtype in arrays.values()]
        self._writer.write_batch(arrow().record_batch(columns, schema=self._arrow_schema))
        self._parts, self._part_bytes = [], 0

    def _finish(self) -> None:
        if self._parts:
            self._write_row_group()
        self._writer.close()
        self._output.file.sync()

    @contextmanager
    def _discarding_on_error(self) -> Iterator[None]:
        """Half a row group cannot be taken back."""
        if not self._finalizer.alive:
            raise StorageError(f"an earlier write to {self._target} failed, so none of this handle's rows are stored")
        try:
            yield
        except TimeoutError:  # of a finalizer's wait for the lock, which leaves the draft whole
            raise
        except BaseException:
            self.discard()
            raise


def _list_depth(leaf: Leaf) -> int:
    return len(leaf.shape) + (1 + len(item_of(leaf.dtype).shape) if leaf.is_ragged else 0)


def _in_schema(rows: Rows, schema: Schema) -> Rows:
    """Their fields must be those of the schema, but for `next_step_n` and the dtype of ragged arrays that are empty."""
    rows = fit_next_step_n(rows, schema)
    leaves = rows.schema.leaves
    empty = {leaf.path for at, leaf in enumerate(leaves) if leaf.is_ragged and not any(rows.leaf(at).flat)}
    stored = {leaf.path: leaf for leaf in schema.leaves if leaf.is_ragged and leaf.path in empty}
    check_alike(tuple(stored.get(leaf.path, leaf) for leaf in leaves), schema.leaves)
    return rows.repack(schema) if stored else rows


def start_draft(target: Path, first: Rows) -> Draft:
    """Refuses now what could not be published later."""
    earlier = _continued_file(target)
    if earlier is not None and earlier.schema is not None:
        gamma = joint_gamma([earlier.gamma, first.schema.gamma], str(target))
        first = _in_schema(first, earlier.schema).with_gamma(gamma)
    return Draft(target, first.schema)


def _continued_file(target: Path) -> ParquetFile | None:
    """The file that is there already, if any."""
    if is_unwritten(target):
        return None
    file = ParquetFile(str(target))
    if not file.is_ours:
        raise StorageError(f"{target} was written by another program, and is left as it is: write to a new file")
    return file


def _remove(output: _Output, path: Path) -> None:
    if output.owner == os.getpid():
        output.owner = None
        output.file.close()
        with suppress(OSError):
            path.unlink()
