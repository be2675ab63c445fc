import numpy as np

class Mapping:
    """The first `size` bytes of a file, which need not be that long yet. With no descriptor, zeroed private memory.

    It keeps no descriptor open, and is unmapped when the last reference goes.
    """

    size: int

    def __init__(self, size: int, descriptor: int = -1, writable: bool = False) -> None: ...
    def read(self, offset: int, size: int) -> bytes | None:
        """None if these bytes lie outside the mapping, or on a page that the file lacks."""

    def write(self, offset: int, data: bytes | bytearray | memoryview) -> None:
        """For private memory."""

def read_extents(
    segments: dict[int, Mapping],
    numbers: np.ndarray,
    offsets: np.ndarray,
    sizes: np.ndarray,
    out: np.ndarray | list[bytes] | None = None,
    starts: np.ndarray | None = None,
) -> np.ndarray:
    """The CRC-32C of each run of bytes, given by its segment's number, offset and size, or -1 if it cannot be read.

    Each is also copied to `out`: a uint8 array takes it at its entry of `starts`, and a list is filled with `bytes`.
    The other arrays are int64.
    """
