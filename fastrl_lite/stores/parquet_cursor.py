"""Batches of the size that a reader asks for, from parts of any size."""

from collections.abc import Callable, Iterator

from fastrl_lite.data.rows import Rows


class RowCursor:
    """Goes through what `open_parts` gives. After an error it is where it was, and opens them again."""

    def __init__(self, open_parts: Callable[[], Iterator[Rows]]) -> None:
        self.rows_taken = 0
        self._open_parts = open_parts
        self._parts: Iterator[Rows] | None = None
        self._rest: Rows | None = None

    def take(self, size: int) -> Rows | None:
        """The next `size` rows, or as many as there are. At the end, the next call looks for more."""
        parts, self._parts = self._parts or self._parts_from(self.rows_taken), None
        taken = [self._rest] if self._rest else []
        self._rest = None
        count = sum(map(len, taken))
        while count < size and (part := next(parts, None)) is not None:
            taken.append(part)
            count += len(part)
        if not count:
            return None
        last = taken.pop()
        used = len(last) - max(0, count - size)
        rows = Rows.join([*taken, last[:used]])
        self.rows_taken += len(rows)
        self._parts, self._rest = parts, last[used:]
        return rows

    def _parts_from(self, skip: int) -> Iterator[Rows]:
        for part in self._open_parts():
            if skip < len(part):
                yield part[skip:]
            skip = max(0, skip - len(part))
