"""Choosing a buffer or a store by its path or URL."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fastrl_lite.buffers import ReplayBuffer
from fastrl_lite.buffers.redis_server import is_redis_url
from fastrl_lite.stores import FileStorage, SQLExperienceStorage, is_database_url, is_json_file

_SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")


def open_store(location: str | os.PathLike, *, read_only: bool = False, capacity: int | None = None) -> Any:
    """The buffer or store at `location`.

    A `.jsonl` or `.json` file is a `FileStorage`; a database URL or a `.db` file an `SQLExperienceStorage`; and a
    directory or a Redis URL a `ReplayBuffer`, which must exist unless a `capacity` is given.
    """
    if is_buffer_location(location):
        if capacity is None or read_only:
            return ReplayBuffer.open(location, read_only=read_only)
        return ReplayBuffer(capacity, location)
    if is_database_url(location):
        return SQLExperienceStorage(os.fspath(location), read_only=read_only)
    if is_json_file(location):
        return FileStorage(location, read_only=read_only)
    return SQLExperienceStorage(f"sqlite:///{quote(str(Path(location).expanduser().absolute()))}", read_only=read_only)


def is_buffer_location(location: str | os.PathLike) -> bool:
    if not isinstance(location, str | os.PathLike):
        raise TypeError(f"location must be a path or a URL, not {location!r}")
    if is_redis_url(location) or os.path.isdir(location):
        return True
    return not (is_database_url(location) or is_json_file(location) or str(location).lower().endswith(_SQLITE_SUFFIXES))
