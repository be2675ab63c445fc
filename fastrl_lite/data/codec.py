"""Rows as bytes, and the checks that every stored format shares. Nothing here trusts its input.

An encoded batch is `FRLB`, the version and the header's length as little-endian uint32, a JSON header, and the
packed records. Stores that keep rows apart keep the header once, and a packed record for each row.
"""

import functools
import json
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import ALIGNMENT, Schema
from fastrl_lite.errors import StorageError

VERSION = 1
MAX_HEADER_BYTES = 4 << 20
_MAGIC = b"FRLB"
_PREFIX = struct.Struct("<4sII")


def encode(rows: Rows) -> bytes:
    header = encode_schema(rows.schema).encode()
    padding = -(_PREFIX.size + len(header)) % ALIGNMENT  # keeps the records aligned
    header += b" " * padding
    return b"".join([_PREFIX.pack(_MAGIC, VERSION, len(header)), header, rows.records.tobytes()])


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
    return Rows(schema, decode_records(schema, memoryview(data)[records_start:], place))


@functools.lru_cache(maxsize=64)
def encode_schema(schema: Schema) -> str:
    return json.dumps({"version": VERSION, "fields": schema.to_json()}, separators=(",", ":"))


def decode_schema(text: str | bytes, place: str) -> Schema:
    header = parse_json(text, place)
    check_version(header.get("version"), VERSION, place)
    with damaged(place):
        return Schema.from_json(header.get("fields"))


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
    """Report whatever goes wrong while making sense of stored data as damage to `place`."""
    try:
        yield
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise StorageError(f"{place} is damaged: {cause}") from error
