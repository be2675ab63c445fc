"""What a ring asks of the place where its cells lie, and that place for a ring in memory."""

import abc
import itertools

import numpy as np

from fastrl_lite.buffers.span import Span
from fastrl_lite.data.rows import Rows


class CellStore(abc.ABC):
    """A *slot* is a record as the ring holds it, with whatever this store adds to find its cells again."""

    @abc.abstractmethod
    def put(self, keys: np.ndarray, rows: Rows) -> np.ndarray:
        """Keep the cells of new rows, and return their slots. No row in the ring is touched."""

    @abc.abstractmethod
    def get(self, keys: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """`object[rows, cells]`. A negative key has a slot of zeros, and empty cells."""


class MemoryCells(CellStore):
    """The very `bytes` that came in, by their row's key. So a draw copies none, and evicted ones are freed at once."""

    def __init__(self, cell_count: int) -> None:
        self._padding = (b"",) * cell_count
        self._by_key: dict[int, tuple[bytes, ...]] = {}
        self._first: int | None = None  # no lower key is held

    def put(self, keys: np.ndarray, rows: Rows) -> np.ndarray:
        assert rows.cells is not None
        if self._first is None:
            self._first = int(keys[0])
        self._by_key.update(zip(keys.tolist(), map(tuple, rows.cells.tolist())))
        return rows.records

    def get(self, keys: np.ndarray, slots: np.ndarray) -> np.ndarray:
        rows = map(self._by_key.get, keys.tolist(), itertools.repeat(self._padding))
        shape = len(keys), len(self._padding)
        return np.fromiter(itertools.chain.from_iterable(rows), object, shape[0] * shape[1]).reshape(shape)

    def release(self, span: Span) -> None:
        """Let go of the rows before `span`."""
        if self._first is not None:
            for key in range(self._first, span.first):
                self._by_key.pop(key, None)
            self._first = max(self._first, span.first)
