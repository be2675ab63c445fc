"""Rows as bytes, and the checks that every stored format shares. Nothing here trusts its input.

An encoded batch is `FRLB`, the version and the header's length as little-endian uint32, a JSON header, and the
packed records. With text or ragged fields, it has its number of rows as a uint64 before the records, and all cells
after them, row by row.

Redis and SQL keep the header once, and each row apart, *sealed*: its record, the record's checksums, and its cells.
The record holds the checksum of each cell.
"""

import functools
import json
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from fastrl_lite.data.cells import cell_array, sizes_in, split_cells, stubs_of
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import ALIGNMENT, Schema
from fastrl_lite.errors import StorageError

VERSION = 3
MAX_HEADER_BYTES = 4 << 20
_MAGIC = b"FRLB"
_PREFIX = struct.Struct("<4sII")
_COUNT = struct.Struct("<Q")


def encode(rows: Rows) -> bytes:
    header = encode_schema(rows.schema).encode()
    padding = -(_PREFIX.size + len(header)) % ALIGNMENT  # keeps the records aligned
    header += b" " * padding
    prefix = _PREFIX.pack(_MAGIC, VERSION, len(header))
    if rows.cells is None:
        return b"".join([prefix, header, rows.records.tobytes()])
    return b"".join([prefix, header, _COUNT.pack(len(rows)), rows.records.tobytes(), *rows.cells.flat])


def decode(data: bytes, place: str) -> Rows:
    """The inverse of `encode`. `place` says where the bytes came from, for errors."""
    if len(data) < _PREFIX.size or data[: len(_MAGIC)] != _MAGIC:
        raise StorageError(f"{place} does not hold fastrl_lite rows")
    _, version, header_bytes = _PREFIX.unpack_from(data)
    check_version(version, VERSION, place)
    records_start = _PREFIX.size + header_bytes
    if records_start > len(data):
        raise StorageError(f"{place} is cut short")
    schema = decode_schema(data[_PREFIX.size : records_start], place)
    if schema.cell_count:
        return _decode_with_cells(schema, data, records_start, place)
    return Rows(schema, decode_records(schema, memoryview(data)[records_start:], place))


def _decode_with_cells(schema: Schema, data: bytes, start: int, place: str) -> Rows:
    records_start = start + _COUNT.size
    cells_start = records_start + int.from_bytes(data[start:records_start], "little") * schema.row_bytes
    if cells_start > len(data):
        raise StorageError(f"{place} is cut short")
    records = decode_records(schema, data[records_start:cells_start], place)
    return with_cells(Rows(schema, records), data, cells_start, place)


def with_cells(rows: Rows, data: bytes, start: int, place: str) -> Rows:
    """These records, and the cells that fill `data` from `start` on."""
    stubs = rows.schema.stubs(rows.records)
    sizes = sizes_in(stubs)
    if start + sizes.sum() != len(data):
        raise StorageError(f"{place} is damaged: its text and ragged values are not as long as its rows say")
    cells = cell_array(split_cells(data, sizes, start), sizes.shape)
    if (stubs_of(cells) != stubs).any():
        raise StorageError(f"{place} is damaged: a text or ragged value does not match its checksum")
    return Rows(rows.schema, rows.records, cells)


def seal(rows: Rows) -> list[bytes]:
    """Each row with its checksums, to be stored apart."""
    slots = rows.schema.sections.seal(rows.records)
    sealed: list[bytes] = slots.view(f"V{slots.shape[1]}")[:, 0].tolist()
    if rows.cells is None:
        return sealed
    return [b"".join([slot, *cells]) for slot, cells in zip(sealed, rows.cells.tolist())]


def unseal(schema: Schema, sealed: Sequence[bytes], keys: Iterable[int], place: str) -> Rows:
    """The inverse of `seal`. A damaged row is a `StorageError` that gives its entry of `keys`."""
    rows = _try_unseal(schema, sealed)
    if rows is None:
        key = next(key for key, row in zip(keys, sealed) if _try_unseal(schema, [row]) is None)
        raise StorageError(f"{place} is damaged: row {key} does not match its checksum")
    return rows


def _try_unseal(schema: Schema, sealed: Sequence[bytes]) -> Rows | None:
    """None if any row is damaged."""
    width = schema.sections.slot_bytes
    data = bytearray().join([row[:width] for row in sealed] if schema.cell_count else sealed)
    if len(data) != len(sealed) * width:
        return None
    slots = np.ndarray((len(sealed), width), np.uint8, data)
    if schema.sections.first_damaged(slots) is not None:
        return None
    records = slots[:, : schema.row_bytes].copy()
    if not schema.cell_count:
        return Rows(schema, records)
    stubs = schema.stubs(records)
    sizes = sizes_in(stubs)
    if (width + sizes.sum(axis=1)).tolist() != list(map(len, sealed)):
        return None
    cells = cell_array(split_cells(b"".join([memoryview(row)[width:] for row in sealed]), sizes), sizes.shape)
    return Rows(schema, records, cells) if (stubs_of(cells) == stubs).all() else None


@functools.lru_cache(maxsize=64)
def encode_schema(schema: Schema) -> str:
    header = {"version": VERSION, "fields": schema.to_json(), "gamma": schema.gamma}
    return json.dumps(header, separators=(",", ":"))


def decode_schema(text: str | bytes, place: str) -> Schema:
    header = parse_json(text, place)
    check_version(header.get("version"), VERSION, place)
    with damaged(place):
        return Schema.from_json(header.get("fields"), header.get("gamma"))


def decode_records(schema: Schema, data: bytes | memoryview, place: str) -> np.ndarray:
    if len(data) % schema.row_bytes:
        raise StorageError(f"{place} is damaged: {len(data)} bytes are not whole rows of {schema.row_bytes}")
    return np.frombuffer(data, np.uint8).reshape(-1, schema.row_bytes)


def parse_json(text: str | bytes, place: str) -> dict[str, Any]:
    """A JSON object of bounded size."""
    if len(text) > MAX_HEADER_BYTES:
        raise StorageError(f"{place} is damaged: it is past the limit of {MAX_HEADER_BYTES:,} bytes")
    with damaged(place):
        parsed = json.loads(text)
        if not isinstance(parsed, dict):
            raise ValueError("it is not a JSON object")
    return parsed


def check_version(found: object, newest: int, place: str) -> None:
    if type(found) is not int or found < 1:
        raise StorageError(f"{place} is damaged: it has no valid format version")
    if found > newest:
        raise StorageError(f"{place} has format version {found}, newer than this release reads ({newest}): upgrade")


@contextmanager
def damaged(place: str) -> Iterator[None]:
    """Turn an error in parsing stored data into a `StorageError` that names `place`."""
    try:
        yield
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise StorageError(f"{place} is damaged: {cause}") from error
