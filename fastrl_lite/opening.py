"""Choosing a buffer or a store by its path or URL."""

import os
from typing import Any

from fastrl_lite.buffers import ReplayBuffer
from fastrl_lite.datasets.store import DatasetStorage, is_dataset
from fastrl_lite.errors import StorageError
from fastrl_lite.locations import Backend, Location, parse_location
from fastrl_lite.stores import FileStorage, ParquetStorage, SQLExperienceStorage


# The location decides the class. A union would make every typed caller narrow what it knows already.
def open_store(location: str | os.PathLike, *, read_only: bool = False, capacity: int | None = None) -> Any:
    """The buffer or store at `location`.

    A `.jsonl` or `.json` file is a `FileStorage`; a `.parquet` file a `ParquetStorage`; a database URL or a `.db` file
    an `SQLExperienceStorage`; and a directory or a Redis URL a `ReplayBuffer`, which must exist unless a `capacity` is
    given. A data file that another program made, or a folder of them, is a store of a `DatasetReader`'s rows.
    """
    parsed = parse_location(location)
    if (capacity is None or read_only) and is_dataset(parsed):
        return DatasetStorage.open(parsed)
    if not parsed.is_buffer:
        return open_own_store(parsed, read_only)
    wrong_format = parsed.wrong_format()
    if capacity is None or read_only:
        if wrong_format:
            raise StorageError(wrong_format)
        return ReplayBuffer.open(location, read_only=read_only)
    if wrong_format:
        raise ValueError(wrong_format)
    return ReplayBuffer(capacity, location)


def open_own_store(location: Location, read_only: bool = False) -> FileStorage | ParquetStorage | SQLExperienceStorage:
    """For a location that is no buffer."""
    if location.backend is Backend.JSON:
        return FileStorage(location.text, read_only=read_only)
    if location.backend is Backend.PARQUET:
        return ParquetStorage(location.text, read_only=read_only)
    return SQLExperienceStorage(location.text, read_only=read_only)
