"""Where a ring on this machine keeps the text and ragged values of its rows."""

from fastrl_lite.buffers.ragged.log import CellLog, slot_bytes
from fastrl_lite.buffers.ragged.store import CellStore, MemoryCells

__all__ = ["CellLog", "CellStore", "MemoryCells", "slot_bytes"]
