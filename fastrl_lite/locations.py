"""The one parser from a path or a URL to the back end that it names."""

import enum
import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

PathOrUrl = str | os.PathLike[str]


class Backend(enum.Enum):
    DIRECTORY = enum.auto()
    REDIS = enum.auto()
    SQL = enum.auto()
    JSON = enum.auto()
    PARQUET = enum.auto()


_SCHEMES = {
    Backend.REDIS: re.compile(r"(rediss?|unix)://"),
    Backend.SQL: re.compile(r"(sqlite|postgres(ql)?|mysql|mariadb)(\+\w+)?://", re.IGNORECASE),
}
_SUFFIXES = {
    Backend.JSON: (".json", ".jsonl", ".ndjson"),
    Backend.SQL: (".db", ".sqlite", ".sqlite3"),
    Backend.PARQUET: (".parquet",),
}
_OTHER_FORMATS = re.compile(
    r"\.(txt|[ct]sv|xlsx?|np[yz]|h5|hdf5?|arrow|feather|pkl|pickle|gz|bz2|xz|zst|tar|zip)\Z", re.IGNORECASE
)
_SQLITE_FILE = re.compile(r"sqlite(\+\w+)?:///(?P<path>[^?]+)", re.IGNORECASE)
# A URL with a typo, in quotes, made absolute or with no scheme, or libpq's keywords. It may hold a password.
_SERVER_ADDRESS = re.compile(
    r"""://
    | ^\W*(rediss?|unix|postgres(ql)?|sqlite|mysql|mariadb)(\+\w+)?(:/|//.*@)
    | /(rediss?|unix|postgres(ql)?|mysql|mariadb)(\+\w+)?:/
    | ^(\s*['"]?//)?[^/]*:.*@
    | ^[\w.-]+:\d{4,5}(/\d+)?$
    | ^(?!\./).*(password|\bpwd|\bdbname)\s*=""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)


class Location(NamedTuple):
    backend: Backend
    text: str  # as it was given, so it may hold a password
    path: Path | None  # absolute; None for a server

    @property
    def is_buffer(self) -> bool:
        return self.backend in (Backend.DIRECTORY, Backend.REDIS)

    def wrong_format(self) -> str | None:
        """What to tell a user whose path promises a format that is no back end, unless it is a directory already."""
        suffix = _OTHER_FORMATS.search(self.text)
        if suffix is None or self.backend is not Backend.DIRECTORY or (self.path and self.path.is_dir()):
            return None
        return (
            f"{self.text} names a {suffix[0]} file, a format in which fastrl_lite keeps no rows. "
            "Use a .parquet, .jsonl or .db file, or for a buffer's directory drop the suffix or end the name with /"
        )


def parse_location(location: PathOrUrl) -> Location:
    """A scheme decides first, then a directory that exists, then a suffix. Anything else is a directory to be."""
    if not isinstance(location, str | os.PathLike):
        raise TypeError(f"location must be a path or a URL, not a {type(location).__name__}")
    text = os.fspath(location)
    backend = backend_of_scheme(text)
    if backend is not None:
        return Location(backend, text, sqlite_path(text))
    check_is_path(text)
    backend = None if os.path.isdir(text) else backend_of_suffix(text)
    return Location(backend or Backend.DIRECTORY, text, _absolute(text))


def check_is_path(location: PathOrUrl, argument: str = "location") -> None:
    """Refuse a server's address, so that no password becomes a file's name. The error does not quote it."""
    if _SERVER_ADDRESS.search(os.fspath(location)) and not os.path.exists(location):
        raise ValueError(
            f"{argument} is not a path, and no URL that can be used here. A URL is a str that starts with its scheme, "
            "such as redis:// or postgresql://, with no quotes or blanks around it. If it is a new path, start it "
            "with ./"
        )


def backend_of_scheme(text: str) -> Backend | None:
    return next((backend for backend, scheme in _SCHEMES.items() if scheme.match(text)), None)


def backend_of_suffix(text: str) -> Backend | None:
    if "://" in text:
        return None
    return next((backend for backend, suffixes in _SUFFIXES.items() if text.lower().endswith(suffixes)), None)


def sqlite_path(url: str) -> Path | None:
    """The file that an `sqlite:///` URL names. Not left to SQLAlchemy, which decodes `%20` only from 2.1 on."""
    match = _SQLITE_FILE.match(url)
    if match is None:
        return None
    name = unquote(match["path"], errors="surrogateescape")
    if name == ":memory:":
        return None
    decoded, as_written = _absolute(name), _absolute(match["path"])
    was_made_as_written = os.path.exists(as_written) and not os.path.exists(decoded)  # under SQLAlchemy 2.0
    return as_written if was_made_as_written else decoded


def sqlite_url(path: str) -> str:
    """The inverse of `sqlite_path`."""
    return "sqlite:///" + quote(os.fsencode(path), safe=" +/")


def is_database_url(path: PathOrUrl) -> bool:
    """Whether `path` is the URL of an SQL database."""
    return backend_of_scheme(os.fspath(path)) is Backend.SQL


def is_json_file(path: PathOrUrl) -> bool:
    """Whether `path` names a JSON or JSON Lines file."""
    return backend_of_suffix(os.fspath(path)) is Backend.JSON


def _absolute(path: str) -> Path:
    return Path(os.path.expanduser(path)).absolute()
