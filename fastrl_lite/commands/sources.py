"""Where a command reads: any location that `open_store` takes, or a Minari dataset."""

from typing import Protocol

from fastrl_lite.interop.minari_import import MinariSource
from fastrl_lite.interop.sources import BatchSource
from fastrl_lite.locations import PathOrUrl
from fastrl_lite.opening import open_store

_MINARI_PREFIX = "minari:"


class Place(BatchSource, Protocol):
    """An open buffer, store or Minari dataset."""

    @property
    def location(self) -> PathOrUrl | None:
        """With no password in it, so that it can be shown."""

    def close(self) -> None: ...


def minari_id(location: str) -> str | None:
    """The id of the Minari dataset that `location` names, if it names one."""
    return location.removeprefix(_MINARI_PREFIX) if location.startswith(_MINARI_PREFIX) else None


def open_source(location: str) -> Place:
    dataset_id = minari_id(location)
    if dataset_id is not None:
        return MinariSource(dataset_id)
    return open_store(location, read_only=True)
