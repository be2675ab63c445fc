"""A ring on a Redis server."""

from fastrl_lite.buffers.rings.base import Ring
from fastrl_lite.buffers.rings.redis.ring import RedisRing
from fastrl_lite.buffers.rings.redis.server import RedisServer
from fastrl_lite.migrations.redis import OlderRedisRing, is_older, upgrade


def open_redis(url: str, read_only: bool) -> Ring:
    """The ring at `url`, which must exist. Unless `read_only`, one of an older format is upgraded."""
    server = RedisServer(url)
    if is_older(server):
        if read_only:
            return OlderRedisRing(server)
        upgrade(server)
    return RedisRing(server)


def open_or_create_redis(url: str, capacity: int) -> Ring:
    """The ring at `url`, whatever its capacity, or else a new one."""
    server = RedisServer(url)
    if is_older(server):
        older = OlderRedisRing(server)
        if older.capacity != capacity:  # the caller refuses it, and a refusal should change nothing
            return older
        upgrade(server)
    return RedisRing(server, capacity)


def redis_exists(url: str) -> bool:
    return RedisRing.exists(RedisServer(url))
