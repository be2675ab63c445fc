"""Finding the rows that outlasted a power cut.

Of what was written since the last flush, any part may have reached the disk. So the newest rows may never have arrived,
and the oldest may have been overwritten by rows that the cursor does not show. Only those are checked, and one unbroken
run of the sound ones is kept. Damage to any other row stays an error.
"""

import mmap
import warnings

import numpy as np

from fastrl_lite.buffers.rings.local import LocalRing
from fastrl_lite.buffers.span import Span

_PROBED_BYTES = 1 << 18


def sound_span(ring: LocalRing, span: Span, flushed_end: int, replaced_end: int) -> Span:
    """The run of sound rows that has the newest flushed row, or else the longest.

    Flushed rows below `replaced_end` may have been overwritten.
    """
    oldest_end = min(max(replaced_end, span.first), span.end)
    newest_first = min(max(flushed_end, oldest_end), span.end)
    chunks = [*ring.chunks(span.first, oldest_end), *ring.chunks(newest_first, span.end)]
    bounds = np.concatenate([[span.first - 1], *map(ring.find_unsound, chunks), [span.end]])
    firsts, ends = bounds[:-1] + 1, bounds[1:]
    has_newest_flushed = (firsts < flushed_end) & (flushed_end <= ends)
    best = (has_newest_flushed if has_newest_flushed.any() else ends - firsts).argmax()
    return span._replace(first=int(firsts[best]), end=int(ends[best]))


def find_unpublished(ring: LocalRing, first: int, end: int, slot_bytes: int) -> np.ndarray:
    """The keys from `first` on whose rows lie sound in their slots, though the cursor does not show them.

    They are those of a killed append, or show that the cursor fell behind. The search ends where a stretch has none.
    """
    found = [np.empty(0, np.int64)]
    size = max(2, _PROBED_BYTES // slot_bytes)
    for start in range(first, end, size):
        keys = np.arange(start, min(end, start + size))
        is_damaged = ring.fetch(keys).is_damaged
        found.append(keys if is_damaged is None else keys[~is_damaged])
        if not len(found[-1]):
            break
    return np.concatenate(found)


def rows_in_a_page(slot_bytes: int) -> int:
    """How many rows beside a sound one may have been torn with it."""
    return mmap.PAGESIZE // slot_bytes + 2


def warn_of_power_cut(name: str, span: Span, sound: Span) -> None:
    count, kept = span.end - span.first, sound.end - sound.first
    warnings.warn(
        f"{name} has rows that did not reach the disk whole, as after a power cut. It opens with {kept:,} of its "
        f"{count:,} rows, and leaves out {count - kept:,}",
        stacklevel=2,
    )
