"""Keeping a log of cells in step with its ring: replacing cells, and giving back the space of dead ones.

As a ring wraps, its oldest segments die whole, and are simply removed. Updates and assignments leave dead cells among
live ones. Once those waste too much, the emptiest segments have their live cells written again, and go too.
"""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from fastrl_lite.buffers.ragged.log import SEGMENT_SHIFT, SEGMENTS, SMALLEST_SEGMENT, RaggedLog
from fastrl_lite.buffers.span import Span
from fastrl_lite.data.rows import Rows

_MOST_WASTE = 0.25  # of the live bytes


class RingOfRecords(Protocol):
    capacity: int

    def scan_records(self, first: int, end: int) -> Iterator[tuple[np.ndarray, np.ndarray]]: ...

    def assign_records(self, keys: np.ndarray, records: np.ndarray, regroups: bool) -> None: ...


class Compactor:
    """One for each handle, and only for the holder of the writers' lock."""

    def __init__(self, log: RaggedLog) -> None:
        self._log = log
        self._swept_at: tuple[int, int] | None = None  # the first key and the log's `bytes_written`, at the last sweep
        self._bytes_replaced = 0  # since then

    def replace_cells(self, old_records: np.ndarray, rows: Rows) -> np.ndarray:
        """The records for these rows in place of the stored ones. A cell that is the same stays where it is."""
        assert rows.cells is not None
        log = self._log
        references, sizes = log.references(old_records).copy(), log.sizes(old_records)
        old_cells, crcs = log.read(references, sizes)
        is_new = (old_cells != rows.cells) | log.find_damaged(old_records, crcs)[:, None]
        references[is_new] = log.append(rows.cells[is_new].tolist())
        self._bytes_replaced += int(sizes[is_new].sum())
        return log.with_references(rows, references)

    def sweep(self, ring: RingOfRecords, span: Span) -> None:
        """It looks at every row, so it waits until a segment's worth of cells may have died."""
        if not self._is_due(ring, span):
            return
        log = self._log
        self._swept_at, self._bytes_replaced = (span.first, log.bytes_written), 0
        numbers, sizes, live = self._count_bytes(ring, span)
        log.live_bytes = int(live.sum())
        is_dead = (live == 0) & (numbers < numbers.max(initial=0))
        log.segments.remove(numbers[is_dead].tolist())
        sparse = numbers[~is_dead][_choose_sparse(sizes[~is_dead], live[~is_dead])]
        if len(sparse):
            self._move_out_of(ring, span, sparse)
            log.segments.remove(sparse.tolist())
        log.segments.unmap_removed()

    def _is_due(self, ring: RingOfRecords, span: Span) -> bool:
        if self._swept_at is None or span.first == span.end:
            return True
        first, bytes_written = self._swept_at
        changed_bytes = max(self._log.bytes_written - bytes_written, self._bytes_replaced)
        enough_bytes = max(SMALLEST_SEGMENT, self._log.live_bytes // SEGMENTS)
        return span.first - first > ring.capacity // SEGMENTS or changed_bytes >= enough_bytes

    def _count_bytes(self, ring: RingOfRecords, span: Span) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The number of each segment, its size, and how many of its bytes are live."""
        file_sizes = self._log.segments.file_sizes()
        numbers, sizes = np.array(list(file_sizes), np.int64), np.array(list(file_sizes.values()), np.int64)
        live = np.zeros(len(numbers) + 1)  # the first is for empty cells
        for _, records in ring.scan_records(span.first, span.end):
            segments = np.searchsorted(numbers, self._log.references(records).ravel() >> SEGMENT_SHIFT, "right")
            live += np.bincount(segments, self._log.sizes(records).ravel(), len(live))
        return numbers, sizes, live[1:]

    def _move_out_of(self, ring: RingOfRecords, span: Span, numbers: np.ndarray) -> None:
        log = self._log
        log.start_segment()
        for keys, records in ring.scan_records(span.first, span.end):
            is_moved = np.isin(log.references(records) >> SEGMENT_SHIFT, numbers)
            rows = is_moved.any(axis=1)
            if rows.any():
                keys, records, is_moved = keys[rows], records[rows], is_moved[rows]
                log.references(records)[is_moved] = log.append(log.get(keys, records)[is_moved].tolist())
                ring.assign_records(keys, records, regroups=False)


def _choose_sparse(sizes: np.ndarray, live: np.ndarray) -> np.ndarray:
    """The positions of the segments to empty. They bring the waste down to half its limit, so that this is rare."""
    waste = sizes - live
    limit = max(_MOST_WASTE * live.sum(), 2 * SMALLEST_SEGMENT)
    emptiest_first = np.argsort(-waste / sizes.clip(min=1))
    if waste.sum() <= limit:
        return emptiest_first[:0]
    return emptiest_first[: np.searchsorted(waste[emptiest_first].cumsum(), waste.sum() - limit / 2) + 1]
