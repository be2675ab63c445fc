"""Where a ring on this machine keeps the text and ragged values of its rows. Each such value is a *cell*."""

from fastrl_lite.buffers.ragged.compaction import Compactor
from fastrl_lite.buffers.ragged.log import RaggedLog, RaggedMemory, bytes_with_references

__all__ = ["Compactor", "RaggedLog", "RaggedMemory", "bytes_with_references"]
