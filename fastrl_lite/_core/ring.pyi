import numpy as np

from fastrl_lite._core.checksum import Sections
from fastrl_lite._core.cursor import Cursor
from fastrl_lite._core.rows import Packer
from fastrl_lite._files import File

class Projection:
    """Some bytes of each record, as records of `out_bytes`. A span is its offset in each, and its size."""

    def __init__(self, slots: Slots, out_bytes: int, spans: list[tuple[int, int, int]]) -> None: ...

class Slots:
    """`capacity` records, in private memory or mapped from a `file`. With `sections`, checksums follow each record.

    A file that is cut short, full or broken gives a `StorageError`.
    """

    row_bytes: int
    slot_bytes: int

    def __init__(
        self,
        capacity: int,
        row_bytes: int,
        sections: Sections | None = None,
        file: File | None = None,
        writable: bool = False,
    ) -> None: ...
    def gather(self, keys: np.ndarray, part: Projection | None = None) -> tuple[np.ndarray, int, np.ndarray | None]:
        """Whatever lies in the slots of these int64 keys, or zeros for a negative key.

        With it come the lowest key that is not negative, and None or a flat mask of the rows in which a section that
        was read fails its checksum.
        """

    def overwrite(self, key: int, records: np.ndarray) -> None:
        """Write the slots of successive keys, whatever the cursor says."""

    def append(self, cursor: Cursor, records: np.ndarray, count: int, log_end: int, gamma: float | None) -> None:
        """Retire the oldest rows, write `count` new ones, and publish them. The caller holds the writers' lock.

        `records` may lack the first of those rows, if the ring could not hold them anyway.
        """

class Appender:
    """The ordinary append, from the lock to its release, in one call.

    Each method returns False and changes nothing if the append needs more: a conversion, a wait for the lock, another
    gamma, a higher overwrite limit, or an assignment that has to be finished.
    """

    def __init__(self, slots: Slots, cursor: Cursor, packer: Packer, layout: object = None) -> None: ...
    def enable(self, descriptor: int = -1, valid_until: float = ...) -> None:
        """Allow appends under the `flock` of this descriptor, if any, until that time of `CLOCK_MONOTONIC`."""

    def disable(self) -> None: ...
    def add(self, row: object) -> bool:
        """A dict, or a packed step whose schema is `layout` but for its gamma."""

    def add_records(self, records: np.ndarray, gamma: float | None) -> bool: ...
