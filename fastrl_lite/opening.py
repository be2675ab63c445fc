"""Choosing a buffer or a store by its path or URL."""

import os
from typing import Any

from fastrl_lite.buffers import ReplayBuffer
from fastrl_lite.errors import StorageError
from fastrl_lite.locations import Backend, parse_location
from fastrl_lite.stores import FileStorage, SQLExperienceStorage


# The location decides the class. A union would make every typed caller narrow what it knows already.
def open_store(location: str | os.PathLike, *, read_only: bool = False, capacity: int | None = None) -> Any:
    """The buffer or store at `location`.

    A `.jsonl` or `.json` file is a `FileStorage`; a database URL or a `.db` file an `SQLExperienceStorage`; and a
    directory or a Redis URL a `ReplayBuffer`, which must exist unless a `capacity` is given.
    """
    parsed = parse_location(location)
    if parsed.backend is Backend.JSON:
        return FileStorage(location, read_only=read_only)
    if parsed.backend is Backend.SQL:
        return SQLExperienceStorage(parsed.text, read_only=read_only)
    wrong_format = parsed.wrong_format()
    if capacity is None or read_only:
        if wrong_format:
            raise StorageError(wrong_format)
        return ReplayBuffer.open(location, read_only=read_only)
    if wrong_format:
        raise ValueError(wrong_format)
    return ReplayBuffer(capacity, location)
