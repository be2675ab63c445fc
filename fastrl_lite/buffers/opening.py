"""Opening or creating the ring at a location. Anything but a Redis URL is a directory, whatever its suffix."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path

from fastrl_lite.buffers import snapshot
from fastrl_lite.buffers.rings.base import Ring
from fastrl_lite.buffers.rings.directory import housekeeping
from fastrl_lite.buffers.rings.directory.manifest import Manifest, OlderFormat
from fastrl_lite.buffers.rings.directory.ring import DirectoryRing
from fastrl_lite.buffers.rings.redis import open_or_create_redis, open_redis, redis_exists
from fastrl_lite.errors import StorageError
from fastrl_lite.locations import Backend, PathOrUrl, backend_of_scheme, parse_location


def open_ring(location: PathOrUrl, read_only: bool) -> tuple[Ring, bytes | None]:
    """The ring, and its stored sampler. Unless it is `read_only`, one of an older format is upgraded."""
    if _is_redis(location):
        remote = open_redis(os.fspath(location), read_only)
        return remote, remote.load_sampler()
    directory = directory_of(location)
    while True:
        manifest = Manifest.read(directory)
        try:
            with ExitStack() as on_error:
                ring = on_error.enter_context(closing(_open_directory(directory, read_only)))
                sampler = ring.load_sampler()
                on_error.pop_all()
            return ring, sampler
        except StorageError:
            if not manifest.was_replaced_in(directory):
                raise


def _open_directory(directory: Path, read_only: bool) -> Ring:
    try:
        ring = DirectoryRing.open(directory, read_only)
    except OlderFormat:
        from fastrl_lite.migrations import buffers as migration

        if read_only:
            return migration.OldRing(directory)
        migration.upgrade_directory(directory)
        ring = DirectoryRing.open(directory, read_only)
    if not read_only:
        housekeeping.remove_leftovers(directory, ring.manifest)
    return ring


def open_state_dict(state: Mapping[str, object]) -> tuple[Ring, bytes]:
    """A ring in memory, and its stored sampler."""
    try:
        return snapshot.from_state_dict(state)
    except OlderFormat:
        from fastrl_lite.migrations import buffers as migration

        return snapshot.from_state_dict(migration.upgrade_state_dict(state))


def open_or_create_ring(location: PathOrUrl, capacity: int, frames: str | None) -> tuple[Ring, bytes | None]:
    """As `open_ring`. A ring that is there already must have this capacity, and these frames if any are given."""
    if _is_redis(location):
        if frames is not None:
            raise ValueError("frames is for local buffers, not for Redis")
        ring = open_or_create_redis(os.fspath(location), capacity)
        _check_arguments(ring, ring.name, capacity, frames)
        return ring, ring.load_sampler()
    directory = directory_of(location)
    DirectoryRing.create_if_absent(directory, capacity, frames)
    _check_arguments(Manifest.read(directory), str(directory), capacity, frames)
    return open_ring(directory, read_only=False)


def _check_arguments(stored: Ring | Manifest, name: str, capacity: int, frames: str | None) -> None:
    for argument, given, found in (("capacity", capacity, stored.capacity), ("frames", frames, stored.frames)):
        if given is not None and given != found:
            raise ValueError(f"{argument} is {given!r}, but the buffer at {name} has {argument} {found!r}")


def ring_exists(location: PathOrUrl) -> bool:
    parsed = parse_location(location)
    if parsed.backend is Backend.REDIS:
        return redis_exists(parsed.text)
    return parsed.path is not None and Manifest.exists(parsed.path)


def directory_of(location: PathOrUrl) -> Path:
    _check_type(location)
    parsed = parse_location(location)
    if parsed.path is None or backend_of_scheme(parsed.text):
        scheme = parsed.text.partition("/")[0]
        raise ValueError(f"location must be a directory, or start with redis://, rediss:// or unix://, not {scheme}//")
    return parsed.path


def _is_redis(location: PathOrUrl) -> bool:
    _check_type(location)
    return parse_location(location).backend is Backend.REDIS


def _check_type(location: object) -> None:
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        given = "empty" if location == "" else f"a {type(location).__name__}"  # its text may hold a password
        raise TypeError(f"location must be a directory or a Redis URL, not {given}")
