"""Where a command writes.

A command that fails takes away only what it made itself: the buffer or the file, and the directories that lead to it.
Whatever was there before stays, and so do the rows that were written before a Ctrl-C. Only a Parquet file is
converted whole or not at all.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from fastrl_lite.buffers import ReplayBuffer
from fastrl_lite.commands.sources import Place, minari_id
from fastrl_lite.errors import StorageError
from fastrl_lite.interop.sources import gamma_of
from fastrl_lite.locations import Location, parse_location
from fastrl_lite.opening import open_own_store
from fastrl_lite.places import RowSink
from fastrl_lite.stores import ParquetStorage


class Store(Place, RowSink, Protocol):
    """An open file or database."""

    @property
    def total_added(self) -> int: ...


Target = ReplayBuffer | Store


@contextmanager
def open_target(
    location: str,
    rows: int,
    *,
    gamma: float | None = None,
    capacity: int | None = None,
    frames: str | None = None,
    evict: bool = False,
    discard_on_error: bool = False,
) -> Iterator[Target]:
    """A buffer or a store that is about to get up to `rows` rows, merged with `gamma` if there is one.

    On an error, a new one is removed again if it is still empty; with `discard_on_error`, also if it is not.
    """
    if minari_id(location) is not None:
        raise ValueError("a Minari dataset is written by convert: collect into a directory first")
    parsed = parse_location(location)
    if wrong_format := parsed.wrong_format():
        raise ValueError(wrong_format)
    new_paths = _missing_paths(parsed)
    target: Target
    if parsed.is_buffer:
        is_new = not ReplayBuffer.exists(location)
        if capacity is None:
            capacity = max(1, rows) if is_new else _stored_capacity(location)
        target = ReplayBuffer(capacity, location, frames=frames)
    else:
        if capacity or frames:
            raise ValueError("--capacity and --frames are for buffers, not for a file or a database")
        is_new = bool(new_paths)
        target = open_own_store(parsed)

    try:
        if gamma is not None and not is_new:
            _check_gamma(target, gamma)
        if isinstance(target, ReplayBuffer) and not evict:
            _check_room(target, rows)
        yield target
    except BaseException as error:
        with suppress(Exception):  # the first error is the one to report
            if isinstance(target, ParquetStorage):
                _end_parquet(target, new_paths, discard_on_error)
            elif isinstance(error, Exception) and is_new and (discard_on_error or _is_empty(target)):
                _discard(target, new_paths)
        raise
    finally:
        target.close()


def has_rows(location: str) -> bool:
    with _existing(location) as place:
        return place is not None and not _is_empty(place)


def count_rows_added(location: str) -> int:
    """The rows that a place has had, evicted ones included."""
    with _existing(location) as place:
        return 0 if place is None else place.total_added


@contextmanager
def _existing(location: str) -> Iterator[Target | None]:
    """The place, read-only. None if it cannot be opened so, which leaves any fault for `open_target` to report."""
    parsed = parse_location(location)
    place: Target | None = None
    with suppress(StorageError):
        place = ReplayBuffer.open(location) if parsed.is_buffer else open_own_store(parsed, read_only=True)
    try:
        yield place
    finally:
        if place is not None:
            place.close()


def _missing_paths(location: Location) -> list[Path]:
    """What opening `location` will make on the disk, innermost first."""
    if location.path is None:
        return []
    return [path for path in (location.path, *location.path.parents) if not path.exists()]


def _stored_capacity(location: str) -> int:
    with ReplayBuffer.open(location) as buffer:
        return buffer.capacity


def _check_gamma(target: Target, gamma: float) -> None:
    """The target would refuse such rows itself, but only when they come, and after any single steps before them."""
    held = gamma_of(target)
    if held not in (None, gamma):
        raise ValueError(
            f"{target.location} holds rows that were merged with gamma {held}, and cannot take those of gamma {gamma}. "
            f"Collect them with --gamma {held}, or choose another place."
        )


def _check_room(buffer: ReplayBuffer, rows: int) -> None:
    held = len(buffer)
    if held and held + rows > buffer.capacity:
        raise ValueError(
            f"{buffer.location} holds {held:,} of {buffer.capacity:,} rows, so up to {rows:,} more would "
            "evict earlier ones. Pass --evict to allow that, or choose another place."
        )


def _is_empty(target: Target) -> bool:
    return next(target.scan(1), None) is None


def _end_parquet(target: ParquetStorage, new_paths: list[Path], discard: bool) -> None:
    if discard:
        target.discard()
    target.close()
    if not target.count_rows():
        _discard(target, new_paths)


def _discard(target: Target, new_paths: list[Path]) -> None:
    if isinstance(target, ReplayBuffer):
        target.delete()
    target.close()
    for path in new_paths:
        if path.is_dir():
            path.rmdir()
        else:
            path.unlink(missing_ok=True)
