from typing import Any

import numpy as np

class Field:
    """One array of numbers, at `offset` in records of `row_bytes`."""

    offset: int
    size: int
    row_bytes: int

    def __init__(self, dtype: np.dtype, shape: tuple[int, ...], offset: int, row_bytes: int) -> None: ...
    def column(self, records: np.ndarray) -> np.ndarray:
        """A contiguous copy of this field of `uint8[..., row_bytes]`, with the same leading axes."""

    def value(self, record: bytes | bytearray) -> np.ndarray:
        """A copy of this field of one record."""

class Packer:
    """Packs rows whose values need no conversion: arrays of the stored dtype and shape, and numbers that fit.

    `tree` has the nesting of a row, with a `Field` for each leaf, or None for one that always needs converting.
    """

    row_bytes: int

    def __init__(self, tree: dict[str, Any], row_bytes: int) -> None: ...
    def pack(self, row: object) -> bytes | None:
        """The record of a plain dict. None for anything else, which `to_rows` converts or explains."""

def unpack_batch(batch: Any) -> dict[str, Any]:
    """Every field of a packed batch, as the getter of a property that code under `torch.compile` reads.

    Dynamo cannot trace unpacking. But it takes a property with a builtin getter for plain data, and reads it anew
    before each call of the compiled function, so the tensors become inputs of the graph.
    """

def unpack_step(step: Any) -> dict[str, Any]:
    """The same for a packed step."""
