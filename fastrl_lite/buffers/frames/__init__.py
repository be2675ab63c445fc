"""Storing each frame of a stacked observation once.

Frames go into a log, and in their place a record holds a reference for each. Frames are matched by their bytes and
never by their place in an episode, so rows come back exact whatever was written.
"""

from fastrl_lite.buffers.frames.layout import stored_schema
from fastrl_lite.buffers.frames.log import FileFrameLog, FrameLog
from fastrl_lite.buffers.frames.store import FRAME_MODES, FrameStore, PreparedRows

__all__ = ["FRAME_MODES", "FileFrameLog", "FrameLog", "FrameStore", "PreparedRows", "stored_schema"]
