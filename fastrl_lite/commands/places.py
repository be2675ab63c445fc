"""Where commands read and write."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fastrl_lite.buffers import ReplayBuffer, manifest
from fastrl_lite.buffers.redis_ring import RedisRing
from fastrl_lite.buffers.redis_server import RedisServer, is_redis_url
from fastrl_lite.data import StepBatch
from fastrl_lite.opening import is_buffer_location, open_store

MINARI = "minari:"
_STORE_BATCH = 256  # a store's rows can be of any size, so few at a time


def open_source(location: str) -> Any:
    if location.startswith(MINARI):
        from fastrl_lite.interop.minari_import import MinariSource

        return MinariSource(location.removeprefix(MINARI))
    return open_store(location, read_only=True)


def scan(source: Any) -> Iterator[StepBatch]:
    return source.scan() if isinstance(source, ReplayBuffer) else source.scan(_STORE_BATCH)


def progress_bar(total: int | None) -> tqdm:
    return tqdm(total=total, unit="row", unit_scale=True, disable=None)  # shown only on a terminal


@contextmanager
def open_target(
    location: str, rows: int, capacity: int | None, frames: str | None, evict: bool, discard_on_error: bool = False
) -> Iterator[Any]:
    """A buffer or store about to get up to `rows` rows. If it is new and the command fails early, it goes again."""
    if location.startswith(MINARI):
        raise ValueError("a Minari dataset is written by convert: collect into a directory first")
    is_buffer = is_buffer_location(location)
    if not is_buffer and (capacity or frames):
        raise ValueError("--capacity and --frames are for buffers, not for a file or a database")
    path = Path(location.removeprefix("sqlite:///")).expanduser().absolute()
    new_paths = (
        [] if "://" in location.removeprefix("sqlite:///") else [p for p in (path, *path.parents) if not p.exists()]
    )
    is_new = not _holds_buffer(location) if is_buffer else bool(new_paths)
    if not is_buffer:
        target = open_store(location)
    elif capacity is None and not is_new:
        with ReplayBuffer.open(location) as existing:
            target = ReplayBuffer(existing.capacity, location, frames=frames)
    else:
        target = ReplayBuffer(max(1, rows) if capacity is None else capacity, location, frames=frames)
    try:
        if is_buffer and len(target) and len(target) + rows > target.capacity and not evict:
            raise ValueError(
                f"{target.location} holds {len(target):,} of {target.capacity:,} rows, so up to {rows:,} more would "
                "evict earlier ones. Pass --evict to allow that, or choose another place."
            )
        yield target
    except Exception:
        with suppress(Exception):
            if is_new and (discard_on_error or next(target.scan(1), None) is None):
                _discard(target, new_paths)
        raise
    finally:
        target.close()


def _holds_buffer(location: str) -> bool:
    if is_redis_url(location):
        return RedisRing.exists(RedisServer(location))
    return (Path(location).expanduser() / manifest.NAME).exists()


def _discard(target: Any, new_paths: list[Path]) -> None:
    if isinstance(target, ReplayBuffer):
        target.delete()
    target.close()
    for path in filter(Path.exists, new_paths):
        path.rmdir() if path.is_dir() else path.unlink()
