"""The items of a queue, in three orders at once.

Each order is a heap of `(key, serial)`. Removing an item leaves its entries in the heaps: they are skipped when they
come to the top, and swept out once they are the majority.
"""

import heapq
from dataclasses import dataclass

from fastrl_lite.data.rows import Rows

Heap = list[tuple[float, int]]

_SWEEP_MARGIN = 64  # so that a small heap is not swept at every turn


@dataclass(slots=True)
class Item:
    """One batch in a queue."""

    rows: Rows
    version: float
    priority: float = 0.0
    use_count: int = 0
    serial: int = 0  # rises with each arrival
    rows_read: int = 0
    wanted: bool = True  # what the priority function said: whether to queue it
    reusable: bool = True


class Ranking:
    """Finds the best, the worst and the stalest item in logarithmic time. Ties go to the oldest."""

    def __init__(self) -> None:
        self._items: dict[int, Item] = {}  # by serial
        self._best: Heap = []
        self._worst: Heap = []
        self._stalest: Heap = []

    def __len__(self) -> int:
        return len(self._items)

    def add(self, item: Item) -> None:
        self._items[item.serial] = item
        self._push(self._best, -item.priority, item.serial)
        self._push(self._worst, item.priority, item.serial)
        self._push(self._stalest, item.version, item.serial)

    def remove(self, item: Item) -> None:
        del self._items[item.serial]

    def best(self) -> Item:
        return self._top(self._best)

    def worst(self) -> Item:
        return self._top(self._worst)

    def stalest(self) -> Item:
        return self._top(self._stalest)

    def best_first(self) -> list[Item]:
        return sorted(self._items.values(), key=lambda item: (-item.priority, item.serial))

    def _push(self, heap: Heap, key: float, serial: int) -> None:
        heapq.heappush(heap, (key, serial))
        if len(heap) > 2 * len(self._items) + _SWEEP_MARGIN:
            heap[:] = [entry for entry in heap if entry[1] in self._items]
            heapq.heapify(heap)

    def _top(self, heap: Heap) -> Item:
        while True:
            _, serial = heap[0]
            if serial in self._items:
                return self._items[serial]
            heapq.heappop(heap)
