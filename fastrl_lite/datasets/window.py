"""Rows of the source in any order, from one forward read of it."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastrl_lite.data.tree import FieldPath

Columns = dict[FieldPath, np.ndarray]


class Piece(NamedTuple):
    """The fields of the source's rows from `start` up to `stop`."""

    start: int
    stop: int
    columns: Columns


class Window:
    """Holds the pieces from the first row that is still wanted to the last that was asked for."""

    def __init__(self, pieces: Iterator[Piece]) -> None:
        self._unread = pieces
        self._held: deque[Piece] = deque()
        self._first_wanted = 0

    def release_before(self, row: int) -> None:
        self._first_wanted = row
        while self._held and self._held[0].stop <= row:
            self._held.popleft()

    def take(self, rows: np.ndarray, paths: Sequence[FieldPath]) -> Columns:
        """Not to be changed."""
        lowest, highest = int(rows.min()), int(rows.max())
        while not self._held or self._held[-1].stop <= highest:
            piece = next(self._unread)
            if piece.stop > self._first_wanted:
                self._held.append(piece)
        pieces = [piece for piece in self._held if piece.start <= highest and piece.stop > lowest]
        if highest - lowest + 1 == len(rows) and (rows[1:] > rows[:-1]).all():
            cuts = [(columns, slice(max(0, lowest - start), highest + 1 - start)) for start, _, columns in pieces]
            parts = {path: [columns[path][cut] for columns, cut in cuts] for path in paths}
            return {path: part[0] if len(part) == 1 else np.concatenate(part) for path, part in parts.items()}
        if len(pieces) > 1:
            return _gather(pieces, rows, paths)
        start, _, columns = pieces[0]
        return {path: columns[path].take(rows - start, axis=0) for path in paths}


def _gather(pieces: list[Piece], rows: np.ndarray, paths: Sequence[FieldPath]) -> Columns:
    models = pieces[0].columns
    taken = {path: np.empty((len(rows), *models[path].shape[1:]), models[path].dtype) for path in paths}
    order = np.argsort(rows, kind="stable")
    bounds = np.searchsorted(rows[order], [piece.start for piece in pieces[1:]])
    for piece, places in zip(pieces, np.split(order, bounds)):
        if len(places):
            for path in paths:
                taken[path][places] = piece.columns[path].take(rows[places] - piece.start, axis=0)
    return taken
