"""The one parser from a path or a URL to the back end that it names."""

import enum
import os
import re
from pathlib import Path
from typing import NamedTuple

PathOrUrl = str | os.PathLike[str]


class Backend(enum.Enum):
    DIRECTORY = enum.auto()
    REDIS = enum.auto()
    SQL = enum.auto()
    JSON = enum.auto()


_SCHEMES = {
    Backend.REDIS: re.compile(r"(rediss?|unix)://"),
    Backend.SQL: re.compile(r"(sqlite|postgres(ql)?|mysql|mariadb)(\+\w+)?://", re.IGNORECASE),
}
_SUFFIXES = {
    Backend.JSON: (".json", ".jsonl", ".ndjson"),
    Backend.SQL: (".db", ".sqlite", ".sqlite3"),
}
_SQLITE_FILE = "sqlite:///"


class Location(NamedTuple):
    backend: Backend
    text: str  # as it was given, so it may hold a password
    path: Path | None  # absolute; None for a server

    @property
    def is_buffer(self) -> bool:
        return self.backend in (Backend.DIRECTORY, Backend.REDIS)


def parse_location(location: PathOrUrl) -> Location:
    """A scheme decides first, then a directory that exists, then a suffix. Anything else is a directory to be."""
    if not isinstance(location, str | os.PathLike):
        raise TypeError(f"location must be a path or a URL, not {location!r}")
    text = os.fspath(location)
    backend = backend_of_scheme(text)
    if backend is not None:
        is_file = text.startswith(_SQLITE_FILE)
        return Location(backend, text, _absolute(text.removeprefix(_SQLITE_FILE)) if is_file else None)
    backend = None if os.path.isdir(text) else backend_of_suffix(text)
    return Location(backend or Backend.DIRECTORY, text, _absolute(text))


def backend_of_scheme(text: str) -> Backend | None:
    return next((backend for backend, scheme in _SCHEMES.items() if scheme.match(text)), None)


def backend_of_suffix(text: str) -> Backend | None:
    if "://" in text:
        return None
    return next((backend for backend, suffixes in _SUFFIXES.items() if text.lower().endswith(suffixes)), None)


def is_database_url(path: PathOrUrl) -> bool:
    """Whether `path` is the URL of an SQL database."""
    return backend_of_scheme(os.fspath(path)) is Backend.SQL


def is_json_file(path: PathOrUrl) -> bool:
    """Whether `path` names a JSON or JSON Lines file."""
    return backend_of_suffix(os.fspath(path)) is Backend.JSON


def _absolute(path: str) -> Path:
    return Path(os.path.expanduser(path)).absolute()
