"""Records as the blocks of a journal on a Redis server, and back. `redis_scripts` says what the journal is for."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastrl_lite.buffers.blocks import rows_in_chunk
from fastrl_lite.buffers.rings.journal import Journal
from fastrl_lite.buffers.rings.redis_server import Argument

BATCH_ROWS = 16_384  # in one script, during which the server answers nobody
_BLOCK_BYTES = 16 << 10  # a reader fetches a whole block for one row of it


class Blocks(NamedTuple):
    """The records of one change. Each block has `block_rows` of them, but for the last."""

    names: np.ndarray
    records: np.ndarray
    block_rows: int

    @staticmethod
    def of_append(records: np.ndarray) -> "Blocks":
        block_rows = max(1, min(BATCH_ROWS, _BLOCK_BYTES // records.shape[1]))
        return Blocks(np.arange(0, len(records), block_rows), records, block_rows)

    @staticmethod
    def of_assignment(keys: np.ndarray, records: np.ndarray) -> "Blocks":
        return Blocks(*Journal.of(keys, records), block_rows=1)

    def batches(self) -> Iterator[list[Argument]]:
        """Names and blocks in turn, as many at a time as one command should carry."""
        row_bytes = self.records.shape[1]
        block_bytes = self.block_rows * row_bytes
        size = max(1, min(BATCH_ROWS, rows_in_chunk(row_bytes)) // self.block_rows)
        data = self.records.reshape(-1).data
        for start in range(0, len(self.names), size):
            batch: list[Argument] = []
            for number, name in enumerate(self.names[start : start + size].tolist(), start):
                batch += name, data[number * block_bytes : (number + 1) * block_bytes]
            yield batch


class OpenJournal(NamedTuple):
    """A change that counts, though some of its records have yet to reach their slots."""

    end: int
    edits: int
    base: int
    block_rows: int
    row_bytes: int

    @staticmethod
    def parse(text: bytes) -> "OpenJournal":
        return OpenJournal(*map(int, text.split()))

    def block_names(self, keys: np.ndarray) -> list[int]:
        """The blocks that may hold records of these keys."""
        offsets = keys[keys >= self.base] - self.base
        return np.unique(offsets - offsets % self.block_rows).tolist()

    def overlay(self, keys: np.ndarray, records: list[bytes | None], blocks: dict[int, bytes | None]) -> None:
        """Replace the records that were read from slots. A block that is not there has been moved to them."""
        for at, key in enumerate(keys.tolist()):
            row = (key - self.base) % self.block_rows
            block = blocks.get(key - self.base - row)
            if block is not None:
                records[at] = block[row * self.row_bytes : (row + 1) * self.row_bytes]
