"""Keeping a log of cells in step with its ring: replacing cells, and giving back the space of dead ones.

As a ring wraps, its oldest segments die whole, and are simply removed. Updates and assignments leave dead cells among
live ones. Once those waste too much, the emptiest segments have their live cells written again, and go too.
"""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from fastrl_lite.buffers.ragged.log import SEGMENT_SHIFT, SEGMENTS, SMALLEST_SEGMENT, CellLog
from fastrl_lite.buffers.span import Span
from fastrl_lite.data.rows import Rows

_MOST_WASTE = 0.25  # of the live bytes


class RingOfSlots(Protocol):
    capacity: int

    def chunks(self, first: int, end: int) -> Iterator[np.ndarray]: ...

    def fetch(self, keys: np.ndarray) -> tuple[np.ndarray, int]: ...

    def slots_in_place(self, span: Span) -> list[np.ndarray]: ...

    def assign_slots(self, keys: np.ndarray, records: np.ndarray, regroups: bool) -> None: ...

    def has_flushed(self, key: int) -> bool: ...

    def prepare_to_remove_cells(self) -> None: ...


class CellKeeper:
    """One for each handle. All but `forget_removed` is for the holder of the writers' lock."""

    def __init__(self, log: CellLog) -> None:
        self.log = log
        self._swept_at: tuple[int, int] | None = None  # the first key and the log's `bytes_written`, at the last sweep
        self._bytes_replaced = 0  # since then
        self._forgot_at: int | None = None  # the first key at that time

    def forget_removed(self, ring: RingOfSlots, span: Span) -> None:
        """Now and then, let go of the segments that writers have removed."""
        if self._forgot_at is None:
            self._forgot_at = span.first
        elif abs(span.first - self._forgot_at) > ring.capacity // SEGMENTS:
            self._forgot_at = span.first
            self.log.forget_removed()

    def replace_cells(self, ring: RingOfSlots, keys: np.ndarray, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The slots for these rows in place of the stored ones, and the keys of those with a cell that has changed.

        A cell that is the same stays where it is.
        """
        assert rows.cells is not None
        old_slots, _ = ring.fetch(keys)
        is_new = self.log.get(keys, old_slots) != rows.cells
        references = self.log.references(old_slots).copy()
        references[is_new] = self._append_for(ring, keys, rows.cells[is_new])
        self._bytes_replaced += int(self.log.sizes(old_slots)[is_new].sum())
        return self.log.make_slots(rows, references), keys[is_new.any(axis=1)]

    def sweep(self, ring: RingOfSlots, span: Span) -> None:
        """It looks at every slot, so it waits until a segment's worth of cells may have died."""
        if not self._is_due(ring, span):
            return
        log = self.log
        self._swept_at, self._bytes_replaced = (span.first, log.bytes_written), 0
        numbers, sizes, live = self._count_bytes(ring, span)
        log.live_bytes = int(live.sum())
        is_dead = (live == 0) & (numbers < numbers.max(initial=0))
        self._remove(ring, numbers[is_dead])
        sparse = numbers[~is_dead][_choose_sparse(sizes[~is_dead], live[~is_dead])]
        if len(sparse):
            self._move_out_of(ring, span, sparse)
            self._remove(ring, sparse)

    def _is_due(self, ring: RingOfSlots, span: Span) -> bool:
        if self._swept_at is None or span.first == span.end:
            return True
        first, bytes_written = self._swept_at
        changed_bytes = max(self.log.bytes_written - bytes_written, self._bytes_replaced)
        enough_bytes = max(SMALLEST_SEGMENT, self.log.live_bytes // SEGMENTS)
        return span.first - first > ring.capacity // SEGMENTS or changed_bytes >= enough_bytes

    def _count_bytes(self, ring: RingOfSlots, span: Span) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The number of each segment, its size, and how many of its bytes are live."""
        file_sizes = self.log.files.sizes()
        numbers, sizes = np.array(list(file_sizes), np.int64), np.array(list(file_sizes.values()), np.int64)
        live = np.zeros(len(numbers) + 1)  # the first is for empty cells
        for slots in ring.slots_in_place(span):
            segments = np.searchsorted(numbers, self.log.references(slots).ravel() >> SEGMENT_SHIFT, "right")
            live += np.bincount(segments, self.log.sizes(slots).ravel(), len(live))
        return numbers, sizes, live[1:]

    def _move_out_of(self, ring: RingOfSlots, span: Span, numbers: np.ndarray) -> None:
        log = self.log
        log.start_segment()
        for keys in ring.chunks(span.first, span.end):
            slots, _ = ring.fetch(keys)
            is_moved = np.isin(log.references(slots) >> SEGMENT_SHIFT, numbers)
            rows = is_moved.any(axis=1)
            if rows.any():
                keys, slots, is_moved = keys[rows], slots[rows], is_moved[rows]
                log.references(slots)[is_moved] = self._append_for(ring, keys, log.get(keys, slots)[is_moved])
                ring.assign_slots(keys, slots, regroups=False)

    def _append_for(self, ring: RingOfSlots, keys: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """A row that has been flushed must not come to refer to cells that a power cut could take."""
        return self.log.append(cells.tolist(), sync=len(cells) > 0 and ring.has_flushed(int(keys.min())))

    def _remove(self, ring: RingOfSlots, numbers: np.ndarray) -> None:
        if len(numbers):
            ring.prepare_to_remove_cells()
            self.log.remove(numbers.tolist())


def _choose_sparse(sizes: np.ndarray, live: np.ndarray) -> np.ndarray:
    """The positions of the segments to empty. They bring the waste down to half its limit, so that this is rare."""
    waste = sizes - live
    limit = max(_MOST_WASTE * live.sum(), 2 * SMALLEST_SEGMENT)
    emptiest_first = np.argsort(-waste / sizes.clip(min=1))
    if waste.sum() <= limit:
        return emptiest_first[:0]
    return emptiest_first[: np.searchsorted(waste[emptiest_first].cumsum(), waste.sum() - limit / 2) + 1]
