"""The numbered files of a log in a buffer's directory."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fastrl_lite._files import reported, sync_path
from fastrl_lite.errors import StorageError


class SegmentFiles:
    """Any of them may be removed by a writer at any time."""

    def __init__(self, prefix: Path) -> None:
        self._prefix = prefix

    def name(self, number: int) -> str:
        return f"{self._prefix}{number}"

    def numbers(self) -> list[int]:
        with reported(self._prefix.parent):
            names = os.listdir(self._prefix.parent)
        prefix = self._prefix.name
        endings = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
        return sorted(int(ending) for ending in endings if ending.isdecimal())

    def sizes(self) -> dict[int, int]:
        """By number, rising."""
        sizes = {}
        for number in self.numbers():
            with reported(self.name(number)), suppress(FileNotFoundError):
                sizes[number] = os.path.getsize(self.name(number))
        return sizes

    def remove(self, numbers: Iterable[int]) -> None:
        for number in sorted(numbers):
            with suppress(OSError):  # the rows are in already, and the next sweep tries again
                os.unlink(self.name(number))

    def sync(self) -> None:
        for number in self.numbers():
            path = Path(self.name(number))
            try:
                sync_path(path)
            except StorageError:
                if path.exists():  # or else another writer has just evicted it
                    raise
