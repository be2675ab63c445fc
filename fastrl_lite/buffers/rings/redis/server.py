"""The connection to a Redis server. Its password stays in here."""

import os
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlencode, urlsplit

from fastrl_lite._arguments import check_choice, check_int
from fastrl_lite._optional import require
from fastrl_lite._process import after_fork
from fastrl_lite.errors import StorageError

if TYPE_CHECKING:
    from redis import Redis

DEFAULT_NAME = "fastrl_lite"
_DEFAULT_OPTIONS = {"socket_connect_timeout": 2.0, "socket_timeout": 4.0, "protocol": 2}
_NOT_FOR_THE_CLIENT = ("name", "decode_responses")  # records are bytes, whatever a URL shared with other code says

Argument = str | bytes | memoryview | int


class RedisServer:
    """A URL of redis-py's, in which `?name=` picks one buffer among those in a database."""

    def __init__(self, url: str, options: Mapping[str, object] | None = None) -> None:
        self._url = url
        self._options = dict(options or {})
        self._redis = require("redis", "redis")
        try:
            parts = urlsplit(url)
            _check_password_is_encoded(parts)
            query = parse_qsl(parts.query)
            self._client = self._make_client(parts, query)
        except ValueError:
            # Its own message could quote the password.
            raise ValueError(
                "location is not a valid Redis URL; percent-encode any /, ?, # or @ in a password"
            ) from None
        self.name = dict(query).get("name", DEFAULT_NAME)
        self.location = _without_passwords(parts, query)
        passwords = [value for key, value in [*query, *self._options.items()] if "password" in key]
        self._passwords = [str(password) for password in [unquote(parts.password or ""), *passwords] if password]
        self._make_lock()
        after_fork(self, RedisServer._make_lock)

    def _make_lock(self) -> None:
        self._lock = threading.RLock()  # threads take turns, so that one connection is enough

    @staticmethod
    def with_unused_name(
        backend: str, host: str, port: int, db: int, socket: str | None, prefix: str, options: Mapping[str, object]
    ) -> "RedisServer":
        """A server's address with a new random buffer name that starts with `prefix`."""
        check_choice("backend", backend, ("redis", "dragonfly"))
        if not isinstance(prefix, str) or not prefix:
            raise ValueError(f"prefix must be a string that is not empty, not {prefix!r}")
        name = quote(f"{prefix}:{secrets.token_hex(8)}", safe=":")
        db = check_int("db", db, 0)
        if socket is not None:
            return RedisServer(f"unix://{quote(os.path.abspath(socket))}?db={db}&name={name}", options)
        options = dict(options)
        scheme = "rediss" if options.pop("ssl", False) else "redis"
        if ":" in host:  # IPv6
            host = f"[{host}]"
        return RedisServer(f"{scheme}://{host}:{check_int('port', port)}/{db}?name={name}", options)

    def __reduce__(self) -> tuple[object, ...]:
        return RedisServer, (self._url, self._options)

    def __repr__(self) -> str:
        return f"RedisServer({self.location!r})"

    def call(self, action: Callable[["Redis"], object]) -> Any:
        """The reply to `action(client)`, which must be safe to repeat: a dropped connection gets one more try."""
        errors = self._redis.exceptions
        try:
            with self._lock:
                try:
                    return action(self._client)
                except errors.ConnectionError:
                    return action(self._client)
        except errors.RedisError as error:
            raise StorageError(f"cannot use {self.location}: {self._explain(error)}") from None

    def start_id(self) -> str | None:
        """Differs after each restart. None if the server will not say, as under many an ACL."""

        def ask(client: "Redis") -> object:
            try:
                return client.info("server")
            except self._redis.exceptions.ResponseError:
                return {}

        run_id = self.call(ask).get("run_id")
        return None if run_id is None else str(run_id)

    def run_commands(self, commands: Sequence[Sequence[Argument]], atomic: bool = False) -> list[Any]:
        """The reply to each, in one round trip."""

        def run(client: "Redis") -> object:
            pipeline = client.pipeline(transaction=atomic)
            for command in commands:
                pipeline.execute_command(*command)
            return pipeline.execute()

        return self.call(run)

    def disconnect(self) -> None:
        self._client.connection_pool.disconnect()

    def _make_client(self, parts: SplitResult, query: list[tuple[str, str]]) -> "Redis":
        redis = self._redis
        client_query = urlencode([(key, value) for key, value in query if key not in _NOT_FOR_THE_CLIENT])
        no_retries = redis.retry.Retry(redis.backoff.NoBackoff(), 0)  # `call` retries, once
        options = {**_DEFAULT_OPTIONS, "retry": no_retries, **self._options, "decode_responses": False}
        client = redis.Redis.from_url(f"{parts.scheme}://{parts.netloc}{parts.path}?{client_query}", **options)
        pool = client.connection_pool
        pool.connection_class(**pool.connection_kwargs)  # checks the options, and does not connect yet
        return client

    def _explain(self, error: Exception) -> str:
        cause = str(error)
        for password in self._passwords:
            cause = cause.replace(password, "***")
        errors = self._redis.exceptions
        is_cluster = isinstance(error, errors.ClusterCrossSlotError | errors.AskError | errors.ClusterDownError)
        if is_cluster or "cluster mode" in cause:
            return f"it is a Redis Cluster, which is not supported, so use a single server ({cause})"
        if isinstance(error, errors.AuthenticationError) or "unauthenticated" in cause:
            return f"authentication failed, so check the password ({cause})"
        if "maxmemory" in cause or "Out of memory" in cause:
            return f"the server is full, out of memory ({cause})"
        if "WRONGTYPE" in cause:
            return "its keys hold something that is not a fastrl_lite buffer"
        return cause


def _check_password_is_encoded(parts: SplitResult) -> None:
    """A raw /, ? or # in a password pushes the rest of it, and its @, into a later part of the URL."""
    later_parts = parts.fragment
    if parts.scheme != "unix":  # the path of a socket may hold an @
        first_query_key = parts.query.split("=")[0]
        later_parts += parts.path + first_query_key
    if "@" in later_parts:
        raise ValueError("an @ stands after the host")


def _without_passwords(parts: SplitResult, query: list[tuple[str, str]]) -> str:
    credentials, _, host = parts.netloc.rpartition("@")
    user, colon, _ = credentials.partition(":")
    if user and colon:  # a lone word may be a password in the wrong place
        host = f"{user}@{host}"
    url = f"{parts.scheme}://{host}{parts.path}"
    public_query = urlencode([(key, value) for key, value in query if "password" not in key], safe=":/")
    return f"{url}?{public_query}" if public_query else url
