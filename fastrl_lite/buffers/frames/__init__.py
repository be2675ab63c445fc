"""Storing each frame of a stacked observation once.

Frames go into a log that only grows. In a stack's place, a record holds a reference for each frame, and then their
joint checksum. Frames are matched by their bytes and never by their place in an episode, so rows come back exact
whatever was written.
"""

from fastrl_lite.buffers.frames.layout import FrameLayout
from fastrl_lite.buffers.frames.store import FRAME_MODES, FrameStore, PreparedRows

__all__ = ["FRAME_MODES", "FrameLayout", "FrameStore", "PreparedRows"]
