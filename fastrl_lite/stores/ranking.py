"""The items of a queue, in three orders at once."""

import heapq
from dataclasses import dataclass

from fastrl_lite.data.packing import Packed


@dataclass(slots=True)
class Item:
    """One batch in a queue."""

    packed: Packed
    version: float
    priority: float = 0.0
    use_count: int = 0
    serial: int = 0  # rises with each arrival
    start: int = 0  # rows before this one have been read
    reusable: bool = True


class Ranking:
    """Finds the best, the worst and the stalest item in logarithmic time. Ties go to the oldest."""

    def __init__(self) -> None:
        self.items: dict[int, Item] = {}
        # Removing an item leaves its entries in the heaps; they are skipped, and swept once they are the majority.
        self._heaps: tuple[list[tuple[float, int]], ...] = ([], [], [])

    def __len__(self) -> int:
        return len(self.items)

    def add(self, item: Item) -> None:
        self.items[item.serial] = item
        for heap, key in zip(self._heaps, (-item.priority, item.priority, item.version)):
            heapq.heappush(heap, (key, item.serial))
            if len(heap) > 2 * len(self.items) + 64:
                heap[:] = [entry for entry in heap if entry[1] in self.items]
                heapq.heapify(heap)

    def remove(self, item: Item) -> None:
        del self.items[item.serial]

    def best(self) -> Item:
        return self._top(self._heaps[0])

    def worst(self) -> Item:
        return self._top(self._heaps[1])

    def stalest(self) -> Item:
        return self._top(self._heaps[2])

    def best_first(self) -> list[Item]:
        return sorted(self.items.values(), key=lambda item: (-item.priority, item.serial))

    def _top(self, heap: list[tuple[float, int]]) -> Item:
        while heap[0][1] not in self.items:
            heapq.heappop(heap)
        return self.items[heap[0][1]]
