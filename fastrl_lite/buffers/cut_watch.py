"""Noticing that somebody has cut a mapped file short, before touching it would be a bus error.

After a cut, the rest of that page reads as zeros, and later pages fault. So one byte shows it: the last in the file's
last page that is not zero. One system call tries those bytes of all files, where asking for each size would take many.
"""

import mmap
from collections.abc import Collection

from fastrl_lite._files import File
from fastrl_lite.data.raw_memory import can_be_read


class CutWatch:
    """Files go by their numbers."""

    def __init__(self) -> None:
        self._sentinels: dict[int, tuple[memoryview, bytes]] = {}  # each byte in place, and its value
        self._gather()

    def watch(self, number: int, file: File, mapped: memoryview) -> None:
        """`mapped` is all that will be read of the file."""
        page_start = max(0, len(mapped) - 1) // mmap.PAGESIZE * mmap.PAGESIZE
        page = bytearray(len(mapped) - page_start)
        file.read(page_start, page)
        used = page.rstrip(b"\0") or page[:1]
        if used:
            self._sentinels[number] = mapped[page_start + len(used) - 1 :][:1], bytes(used[-1:])
            self._gather()

    def keep_only(self, numbers: Collection[int]) -> None:
        self._sentinels = {number: found for number, found in self._sentinels.items() if number in numbers}
        self._gather()

    def find_cut(self) -> list[int]:
        if _are_unchanged(self._in_place, self._values):
            return []
        return [number for number, (byte, value) in self._sentinels.items() if not _are_unchanged([byte], value)]

    def _gather(self) -> None:
        self._in_place = [byte for byte, _ in self._sentinels.values()]
        self._values = b"".join(value for _, value in self._sentinels.values())


def _are_unchanged(in_place: list[memoryview], values: bytes) -> bool:
    return can_be_read(in_place) and b"".join(in_place) == values
