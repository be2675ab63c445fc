"""Database URLs. They may hold a password, so no error here repeats one.

This module imports SQLAlchemy, so it is itself imported late.
"""

import os
import re

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from fastrl_lite.locations import PathOrUrl, check_is_path, sqlite_path, sqlite_url

_SECRET_OPTIONS = ("password", "sslpassword")
_SCHEME_WITHOUT_SLASHES = re.compile(r"(sqlite|postgres(ql)?)(\+\w+)?:(?!//)")  # a typo, which must not become a file
_URL_FORMS = "url must be a file's path, sqlite:///path or postgresql://user:password@host/database"


def parse_url(given: PathOrUrl) -> URL:
    """A `postgresql` URL, or an `sqlite` one with an absolute path or none. Neither names a driver."""
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"{_URL_FORMS}, not a {type(given).__name__}")
    text = os.fspath(given)
    if not text or "\0" in text or _SCHEME_WITHOUT_SLASHES.match(text):
        raise ValueError(_URL_FORMS)
    if "://" not in text:
        check_is_path(text, "url")
    try:
        url = make_url(text) if "://" in text else URL.create("sqlite", database=text)
    except (ArgumentError, ValueError):
        raise ValueError(_URL_FORMS) from None
    backend = url.get_backend_name().lower()
    if backend in ("postgresql", "postgres"):
        if "@" in f"{url.host}{url.database}":
            raise ValueError("url has an @ in its password: write it as %40")
        return url.set(drivername="postgresql")
    if backend != "sqlite" or url.host or url.username or url.query:
        raise ValueError(f"{_URL_FORMS}; other databases, and options for SQLite, are not supported")
    path = sqlite_path(text) if "://" in text else text
    if path is None or path == ":memory:":
        return URL.create("sqlite")
    return URL.create("sqlite", database=os.path.abspath(os.path.expanduser(path)))


def without_secrets(url: URL) -> str:
    if url.drivername == "sqlite" and url.database:
        return sqlite_url(url.database)
    query = url.difference_update_query(_SECRET_OPTIONS).query
    return URL.create(url.drivername, url.username, None, url.host, url.port, url.database, query).render_as_string()


def mask_secrets(message: str, url: URL) -> str:
    """A driver's message, less the passwords that it quotes."""
    for secret in [url.password, *map(url.query.get, _SECRET_OPTIONS)]:
        if secret:
            message = message.replace(f'"{secret}"', '"***"')
    return message
