"""A ring on a Redis server."""

from fastrl_lite.buffers.rings.base import Ring
from fastrl_lite.buffers.rings.redis.ring import RedisRing
from fastrl_lite.buffers.rings.redis.server import RedisServer


def open_redis(url: str, read_only: bool) -> Ring:
    """The ring at `url`, which must exist. Unless `read_only`, one of an older format is upgraded."""
    return RedisRing(RedisServer(url))


def open_or_create_redis(url: str, capacity: int) -> Ring:
    """The ring at `url`, whatever its capacity, or else a new one."""
    return RedisRing(RedisServer(url), capacity)


def redis_exists(url: str) -> bool:
    return RedisRing.exists(RedisServer(url))
