"""From a location to its ring. Whatever is not a Redis URL is a directory here, whatever its suffix."""

import os
import re
from pathlib import Path

from fastrl_lite.buffers.rings.base import Ring
from fastrl_lite.buffers.rings.directory import DirectoryRing
from fastrl_lite.buffers.rings.manifest import Manifest
from fastrl_lite.buffers.rings.redis import open_or_create_redis, open_redis, redis_exists
from fastrl_lite.errors import StorageError
from fastrl_lite.locations import Backend, PathOrUrl, parse_location

_LOOKS_LIKE_URL = re.compile(r"(rediss?|unix|postgres\w*|sqlite):/|[\w+]+://", re.IGNORECASE)


def open_ring(location: PathOrUrl, read_only: bool) -> tuple[Ring, bytes | None]:
    """The ring, and its stored sampler."""
    if _is_redis(location):
        remote = open_redis(os.fspath(location), read_only)
        return remote, remote.load_sampler()
    while True:
        ring = DirectoryRing.open(directory_of(location), read_only)
        try:
            return ring, ring.load_sampler()
        except StorageError:
            ring.close()
            if not ring.manifest.was_replaced_in(ring.directory):
                raise


def open_or_create_ring(location: PathOrUrl, capacity: int, frames: str | None) -> Ring:
    """A ring that is there already must have this capacity, and these frames if any are given."""
    ring: Ring
    if not _is_redis(location):
        ring = DirectoryRing.open_or_create(directory_of(location), capacity, frames)
    elif frames is None:
        ring = open_or_create_redis(os.fspath(location), capacity)
    else:
        raise ValueError("frames is for local buffers, not for Redis")
    for name, given, found in (("capacity", capacity, ring.capacity), ("frames", frames, ring.frames)):
        if given is not None and given != found:
            ring.close()
            raise ValueError(f"{name} is {given!r}, but the buffer at {ring.name} has {name} {found!r}")
    return ring


def ring_exists(location: PathOrUrl) -> bool:
    parsed = parse_location(location)
    if parsed.backend is Backend.REDIS:
        return redis_exists(parsed.text)
    return parsed.path is not None and Manifest.exists(parsed.path)


def directory_of(location: PathOrUrl) -> Path:
    _check_type(location)
    # A mistyped URL must not become a directory with a password in its name.
    url = _LOOKS_LIKE_URL.match(os.fspath(location))
    if url is not None:
        raise ValueError(f"location must be a directory, or start with redis://, rediss:// or unix://, not {url[0]}")
    path = parse_location(location).path
    assert path is not None  # only a URL has none
    return path


def _is_redis(location: PathOrUrl) -> bool:
    _check_type(location)
    return parse_location(location).backend is Backend.REDIS


def _check_type(location: object) -> None:
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise TypeError(f"location must be a directory or a Redis URL, not {location!r}")
