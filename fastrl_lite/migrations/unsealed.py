"""Rows as versions 1 and 2 kept them in Redis and SQL: a record and then its cells, with no checksums between."""

from collections.abc import Sequence

import numpy as np

from fastrl_lite.data.cells import sizes_in
from fastrl_lite.data.schema import Schema


def add_checksums(schema: Schema, stored: Sequence[bytes]) -> list[bytes]:
    """Seal each row that has exactly the size of an unsealed one.

    Any other is sealed already or damaged, and stays as it is. So a second call changes nothing, and damage that could
    be detected before still is.
    """
    width, rows = schema.row_bytes, list(stored)
    positions = [at for at, row in enumerate(rows) if len(row) >= width]
    records = np.ndarray((len(positions), width), np.uint8, bytearray().join([rows[at][:width] for at in positions]))
    sizes = width + sizes_in(schema.stubs(records)).sum(axis=1)
    slots = schema.sections.seal(records)
    for at, size, slot in zip(positions, sizes.tolist(), slots.view(f"V{slots.shape[1]}")[:, 0].tolist()):
        if len(rows[at]) == size:
            rows[at] = slot + rows[at][width:]
    return rows
