"""Records as the blocks of a journal on a Redis server, and back. `scripts` says what the journal is for."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastrl_lite.buffers.blocks import rows_in_chunk
from fastrl_lite.buffers.rings.journal import Journal
from fastrl_lite.buffers.rings.redis.server import Argument
from fastrl_lite.data import codec
from fastrl_lite.data.rows import Rows

BATCH_ROWS = 16_384  # in one script, during which the server answers nobody
_BLOCK_BYTES = 16 << 10  # a reader fetches a whole block for one row of it


class Blocks(NamedTuple):
    """The sealed records of one change. Each block has `block_rows` of them, but for the last.

    Records with cells differ in size, so each is a block of its own, and `row_bytes` is the size of the largest.
    """

    names: np.ndarray
    blocks: Sequence[bytes | memoryview]
    block_rows: int
    row_bytes: int

    @staticmethod
    def of_append(rows: Rows) -> "Blocks":
        fitting = min(BATCH_ROWS, _BLOCK_BYTES // rows.schema.sections.slot_bytes)
        block_rows = max(1, fitting) if rows.cells is None else 1
        return Blocks._of(np.arange(0, len(rows), block_rows), rows, block_rows)

    @staticmethod
    def of_assignment(keys: np.ndarray, rows: Rows) -> "Blocks":
        rising, positions = Journal.of(keys, np.arange(len(keys)))
        return Blocks._of(rising, rows[positions], block_rows=1)

    @staticmethod
    def _of(names: np.ndarray, rows: Rows, block_rows: int) -> "Blocks":
        if rows.cells is not None:
            records = codec.seal(rows)
            return Blocks(names, records, 1, max(map(len, records)))
        sections = rows.schema.sections
        data, size = sections.seal(rows.records).reshape(-1).data, block_rows * sections.slot_bytes
        blocks = [data[start : start + size] for start in range(0, len(data), size)]
        return Blocks(names, blocks, block_rows, sections.slot_bytes)

    def batches(self) -> Iterator[list[Argument]]:
        """Names and blocks in turn, as many at a time as one command should carry."""
        size = max(1, min(BATCH_ROWS, rows_in_chunk(self.row_bytes)) // self.block_rows)
        for start in range(0, len(self.names), size):
            batch: list[Argument] = []
            for name, block in zip(self.names[start : start + size].tolist(), self.blocks[start : start + size]):
                batch += name, block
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
