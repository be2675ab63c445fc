"""The connection to a Redis server. Its password stays in here."""

import os
import secrets
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from fastrl_lite._arguments import check_choice, check_int
from fastrl_lite._files import Result
from fastrl_lite._optional import require
from fastrl_lite.errors import StorageError

DEFAULT_NAME = "fastrl_lite"
_DEFAULTS = {"socket_connect_timeout": 2.0, "socket_timeout": 4.0, "protocol": 2}


def is_redis_url(location: Any) -> bool:
    return isinstance(location, str) and location.startswith(("redis://", "rediss://", "unix://"))


class RedisServer:
    """A URL of redis-py's, in which `?name=` picks one buffer among those in a database."""

    def __init__(self, url: str, options: dict[str, Any] | None = None) -> None:
        self._url, self._options = url, options or {}
        self._redis = redis = require("redis", "redis")
        try:
            parts = urlsplit(url)
            if "@" in parts.fragment or (parts.scheme != "unix" and "@" in parts.path + parts.query.split("=")[0]):
                raise ValueError
            query = parse_qsl(parts.query)
            self.name = dict(query).get("name", DEFAULT_NAME)
            own = urlencode([(key, value) for key, value in query if key != "name"])
            retry = redis.retry.Retry(redis.backoff.NoBackoff(), 0)  # `call` retries, once
            options = _DEFAULTS | {"retry": retry} | self._options | {"decode_responses": False}
            self.client = redis.Redis.from_url(f"{parts.scheme}://{parts.netloc}{parts.path}?{own}", **options)
            self.client.connection_pool.make_connection()  # checks the options, and does not connect yet
        except ValueError:
            # Its own message could quote the password.
            raise ValueError(
                "location is not a valid Redis URL; percent-encode any /, ?, # or @ in a password"
            ) from None
        user, _, host = parts.netloc.rpartition("@")
        user = user.partition(":")[0] if ":" in user else ""  # a lone word may be a password in the wrong place
        public = urlencode([(key, value) for key, value in query if "password" not in key], safe=":/")
        self.location = f"{parts.scheme}://{user and user + '@'}{host}{parts.path}{public and '?' + public}"
        given = [unquote(parts.password or ""), *(v for k, v in [*query, *self._options.items()] if "password" in k)]
        self._passwords = [str(password) for password in given if password]

    @staticmethod
    def fresh(
        backend: str, host: str, port: int, db: int, socket: str | None, prefix: str, options: dict[str, Any]
    ) -> "RedisServer":
        """A name that nobody has, below `prefix`."""
        check_choice("backend", backend, ("redis", "dragonfly"))
        if not isinstance(prefix, str) or not prefix:
            raise ValueError(f"prefix must be a string that is not empty, not {prefix!r}")
        name, db = f"name={quote(f'{prefix}:{secrets.token_hex(8)}', safe=':')}", check_int("db", db, 0)
        if socket is not None:
            return RedisServer(f"unix://{quote(os.path.abspath(socket))}?db={db}&{name}", options)
        options = dict(options)
        scheme, host = "rediss" if options.pop("ssl", False) else "redis", f"[{host}]" if ":" in host else host
        return RedisServer(f"{scheme}://{host}:{check_int('port', port)}/{db}?{name}", options)

    def __reduce__(self) -> tuple[Any, ...]:
        return RedisServer, (self._url, self._options)

    def __repr__(self) -> str:
        return f"RedisServer({self.location!r})"

    def call(self, action: Callable[[Any], Result]) -> Result:
        """Run `action(client)`, which must be safe to repeat: a dropped connection gets one more try."""
        errors = self._redis.exceptions
        try:
            try:
                return action(self.client)
            except errors.ConnectionError:
                return action(self.client)
        except errors.RedisError as error:
            cause = str(error)
            for password in self._passwords:
                cause = cause.replace(password, "***")
            if isinstance(error, errors.AuthenticationError) or "unauthenticated" in cause:
                cause = f"authentication failed, so check the password ({cause})"
            elif "maxmemory" in cause:
                cause = f"the server is full, out of memory ({cause})"
            elif "WRONGTYPE" in cause:
                cause = "its keys hold something that is not a fastrl_lite buffer"
            raise StorageError(f"cannot use {self.location}: {cause}") from None
