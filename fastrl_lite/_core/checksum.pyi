from collections.abc import Iterable

import numpy as np

def crc32c(data: bytes | bytearray | memoryview | np.ndarray, crc: int = 0, *, portable: bool = False) -> int:
    """The CRC-32C of `data`, continuing from `crc`. `portable` forces the code for processors with no instruction."""

class Sections:
    """The parts of a record that each have a checksum: all narrow fields together, and then each wide array.

    A *slot* is a record followed by one uint32 for each section: the CRC-32C of the row's key, as an int64, and the
    section's bytes. `wide` gives the offset and size of each wide array.
    """

    row_bytes: int
    slot_bytes: int
    count: int

    def __init__(self, row_bytes: int, wide: Iterable[tuple[int, int]] = ()) -> None: ...
    def seal(self, records: np.ndarray) -> np.ndarray:
        """Slots for these records, under the key 0. It is for a server, which assigns keys after the rows are sent."""

    def first_damaged(self, slots: np.ndarray) -> int | None:
        """The position of the first slot from `seal` that fails a checksum."""

    def touched_by(self, offset: int, size: int) -> set[int]:
        """The sections that have any of these bytes. The narrow one is 0."""
