"""Opening a directory with frames or cells after a power cut.

Of what was written since the last flush, any part may have reached the disk. So rows may refer to data that is not
there: the newest, whose data never arrived, and the oldest, which were being replaced. Those are left out. Each flush
notes its span in a file, and where each segment of cells ended, so that flushed data which is missing is still damage.
"""

import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from fastrl_lite._files import File
from fastrl_lite.buffers.frames import FrameStore
from fastrl_lite.buffers.ragged import CellLog, recovery
from fastrl_lite.buffers.ragged.log import OFFSET_MASK, REFERENCE_BYTES, SEGMENT_SHIFT
from fastrl_lite.buffers.rings import cursor
from fastrl_lite.buffers.rings.base import Ring
from fastrl_lite.buffers.span import Span
from fastrl_lite.errors import StorageError

_NEWEST_ROWS = 256

Sizes = dict[int, int]  # of the segments of cells, by number


def note_flush(path: Path, span: Span, more: bytes = b"") -> None:
    with suppress(StorageError), File(path, os.O_WRONLY | os.O_CREAT) as file:  # an older note is only more cautious
        file.write(0, cursor.encode(span) + more)
        file.sync()


def note_flush_of_cells(path: Path, span: Span, sizes: Sizes) -> None:
    """Segments only grow. So no figure of an older note is lowered, which would hide damage done since."""
    older = flushed_sizes(path)
    newest = max(sizes | older, default=0)  # it gives the end of all cells, even if it has been lost
    ends = [(n << SEGMENT_SHIFT) + max(sizes.get(n, 0), older.get(n, 0)) for n in sorted({*sizes, newest})]
    note_flush(path, span._replace(log_end=ends[-1]), np.array(ends, "<i8").tobytes())


def last_flush(path: Path, capacity: int) -> Span | None:
    """None if it is not known, as in a directory of release 0.1.0."""
    with suppress(OSError):
        return cursor.decode(path.read_bytes()[: cursor.SIZE], capacity)
    return None


def flushed_sizes(path: Path) -> Sizes:
    """What is left of an older and longer note still holds, so it is read too."""
    with suppress(OSError):
        data = path.read_bytes()[cursor.SIZE :]
        ends = np.frombuffer(data, "<i8", len(data) // REFERENCE_BYTES).tolist()
        return {end >> SEGMENT_SHIFT: end & OFFSET_MASK for end in sorted(ends)}
    return {}


def part_with_frames(ring: Ring, frames: FrameStore, span: Span, flushed: Span | None) -> Span:
    """The part of `span` whose frames are there. Raises if some are missing that no power cut can have lost."""
    was_written_since = flushed is not None and (span != flushed or frames.log.reaches_past(flushed.log_end))
    try:
        frames.used_segments((records for _, records in _live_rows(ring, span)), span.log_end)
        if was_written_since and span.first < span.end:
            _read_both_ends(ring, frames, span)
        return span
    except StorageError as error:
        damage = error

    broken, blank, beyond_excuse, is_any_newer = [], [], [], False
    log_start = min(frames.log.segment_numbers(), default=0) * frames.log.segment_bytes
    for keys, records in _live_rows(ring, span):
        lowest, highest = frames.reference_bounds(records)
        is_newer = highest >= span.log_end
        is_any_newer |= bool(is_newer.any())
        unreadable = _unreadable(frames, keys[~is_newer], records[~is_newer])
        broken += [*keys[is_newer].tolist(), *unreadable]
        blank += keys[~records.any(axis=1)].tolist()
        if flushed is not None:  # a flushed row is broken only by a later one in its slot, or by its eviction
            was_safe = (keys < flushed.end) & (highest < flushed.log_end) & (lowest >= log_start)
            beyond_excuse += np.intersect1d(keys[was_safe], unreadable).tolist()
    # Beside a live writer, frames also go because their rows have been evicted.
    first_now = ring.hold(lambda now: now.first)
    broken = [key for key in broken if key >= first_now]
    if not broken:
        return span
    if flushed is None or not (was_written_since or is_any_newer) or max(beyond_excuse, default=-1) >= first_now:
        raise damage
    return _best_run(span, flushed, [*broken, *(key for key in blank if key >= flushed.end)])


def may_lack_cells(ring: Ring, log: CellLog, span: Span, flushed: Span) -> bool:
    """A file can have its full size and still lack its bytes. The newest are always among those that it lacks."""
    newest = Span(max(span.first, flushed.end, span.end - _NEWEST_ROWS), span.end)
    with suppress(StorageError):
        is_missing = recovery.missing_cells(log, _live_rows(ring, span))
        return bool(is_missing or recovery.garbled_cells(log, ring.stored_schema, _live_rows(ring, newest)))
    return True


def part_with_cells(ring: Ring, log: CellLog, span: Span, flushed: Span, sizes_at_flush: Sizes) -> Span:
    """As `part_with_frames`, for one who holds writers off. `flushed.log_end` is where the cells then ended."""
    broken = recovery.missing_cells(log, _live_rows(ring, span))
    for keys, slots in _live_rows(ring, span):
        is_suspect = (log.references(slots) >= flushed.log_end).any(axis=1) & ~np.isin(keys, list(broken))
        broken |= recovery.garbled_cells(log, ring.stored_schema, [(keys[is_suspect], slots[is_suspect])])
    sizes = log.files.sizes()
    for key, reference in broken.items():
        if key < flushed.end and 0 < reference < flushed.log_end and _is_damage(reference, sizes, sizes_at_flush):
            raise StorageError(f"{log.files.name(reference >> SEGMENT_SHIFT)} is missing, damaged or cut short")
    return _best_run(span, flushed, list(broken)) if broken else span


def _is_damage(reference: int, sizes: Sizes, sizes_at_flush: Sizes) -> bool:
    """A cell can end beyond a sound file, since a torn slot has one row's sizes and another's references."""
    number, start = reference >> SEGMENT_SHIFT, reference & OFFSET_MASK
    size = sizes.get(number, 0)
    return start >= size or size < sizes_at_flush.get(number, 0)


def _live_rows(ring: Ring, span: Span) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Keys and their records, less those that a writer evicts meanwhile."""
    for keys in ring.chunks(span.first, span.end):
        records, trusted_from = ring.fetch(keys)
        start = max(0, trusted_from - int(keys[0]))
        yield keys[start:], records[start:]


def _read_both_ends(ring: Ring, frames: FrameStore, span: Span) -> None:
    """A file can have its full size and still lack its bytes. The newest are always among those that it lacks."""
    size = len(next(ring.chunks(span.first, span.end)))
    for first in {span.first, span.end - size}:
        for keys, records in _live_rows(ring, Span(first, first + size)):
            frames.read_frames(records, keys)


def _unreadable(frames: FrameStore, keys: np.ndarray, records: np.ndarray) -> list[int]:
    with suppress(StorageError):
        frames.read_frames(records, keys)
        return []
    if len(keys) <= 1:
        return keys.tolist()
    half = len(keys) // 2
    return _unreadable(frames, keys[:half], records[:half]) + _unreadable(frames, keys[half:], records[half:])


def _best_run(span: Span, flushed: Span, broken: list[int]) -> Span:
    """Among the runs of rows between the broken ones: that with the newest flushed row, or else the longest."""
    bounds = [span.first - 1, *sorted(set(broken)), span.end]
    runs = [range(before + 1, after) for before, after in itertools.pairwise(bounds)]
    run = max(runs, key=lambda run: (flushed.end - 1 in run, len(run)))
    first, end = run.start, run.stop
    # An unflushed row beside a broken one may share the page that was lost.
    if flushed.end < end < span.end:
        end = max(first, end - 1)
    if max(flushed.end - 1, span.first) < first:
        first = min(end, first + 1)
    return span._replace(first=first, end=end)
