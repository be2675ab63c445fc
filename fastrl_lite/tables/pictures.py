"""Columns of JPEG or PNG files, or of frames of videos, decoded by PyAV to uint8 `[3, height, width]`.

A table gives such a column undecoded, so a row that is not wanted costs nothing.
"""

import functools
import os
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastrl_lite._optional import require
from fastrl_lite.tables.base import DatasetError, StampedFile, Unreadable

if TYPE_CHECKING:
    import av

_CODECS = {b"\xff\xd8\xff": "mjpeg", b"\x89PN": "png"}  # by a file's first bytes
_CONTAINERS = {"format_whitelist": "mp4,matroska,avi"}  # not playlists, which lead to other files and to URLs
_SEEK_SECONDS = 2.0  # a shorter way forward is decoded, since a seek goes back to a keyframe
_inherited: list[object] = []


class Video(NamedTuple):
    file: StampedFile
    fps: float


class Frame:
    """A cell that stands for the picture at a time of a video."""

    __slots__ = ("seconds", "video")

    def __init__(self, video: Video, seconds: float) -> None:
        self.video = video
        self.seconds = seconds


@functools.cache
def _av() -> ModuleType:
    return require("av", "video")


def picture_shape(values: np.ndarray) -> tuple[int, ...] | Unreadable | None:
    """The shape of the first row, decoded. None if the column holds no pictures."""
    if not len(values) or not (isinstance(values[0], Frame) or _codec_of(values[0])):
        return None
    with PictureDecoder() as decoder:
        frame = decoder.frame_of(values[0])
    if isinstance(frame, Unreadable):
        return None if values.dtype == np.uint8 else frame  # numbers may begin as a JPEG does by chance
    if max(component.bits for component in frame.format.components) > 8 and not isinstance(values[0], Frame):
        return Unreadable("holds pictures of more than 8 bits a channel, which uint8 cannot hold", 0)
    return 3, frame.height, frame.width


def _codec_of(cell: object) -> str | None:
    if isinstance(cell, np.ndarray) and cell.dtype == np.uint8 and cell.ndim == 1:
        cell = cell[:3].tobytes()
    return _CODECS.get(cell[:3]) if isinstance(cell, bytes) else None


class PictureDecoder:
    """Decodes one column. It keeps its place in a video, so frames that are asked for in order are decoded once."""

    def __init__(self, swaps_red_and_blue: bool = False) -> None:
        self._format = "bgr24" if swaps_red_and_blue else "rgb24"
        self._pid = os.getpid()
        self._cursor: _VideoCursor | None = None
        self._scaler = _av().video.reformatter.VideoReformatter()

    def __enter__(self) -> "PictureDecoder":
        return self

    def __exit__(self, *_: object) -> None:
        if os.getpid() != self._pid:
            _inherited.append(self)  # freeing it would wait for threads that only the parent has
        elif self._cursor is not None:
            self._cursor.close()

    def decode(self, cells: np.ndarray, shape: tuple[int, ...], may_scale: bool) -> np.ndarray | Unreadable:
        pictures = np.empty((len(cells), *shape), np.uint8)
        _, height, width = shape
        for row, cell in enumerate(cells):
            frame = self.frame_of(cell)
            if isinstance(frame, Unreadable):
                return frame._replace(row=row)
            if not may_scale and (frame.height, frame.width) != (height, width):
                sizes = f"{frame.height}x{frame.width} here, and {height}x{width} in earlier rows"
                return Unreadable(f"has a picture of {sizes}. Scale them with image_size=", row)
            pictures[row] = self._scaler.reformat(frame, width, height, self._format).to_ndarray().transpose(2, 0, 1)
        return pictures

    def frame_of(self, cell: Any) -> "av.VideoFrame | Unreadable":
        if not isinstance(cell, Frame):
            return _decode_file(cell)
        path = cell.video.file.path
        try:
            if self._cursor is None or self._cursor.path != path:
                if self._cursor is not None:
                    self._cursor.close()
                self._cursor = _VideoCursor(cell.video)
            return self._cursor.frame_at(cell.seconds)
        except _av().FFmpegError as error:
            raise DatasetError(f"{path} cannot be read as a video, and may be cut short: {error.strerror}") from error


def _decode_file(cell: Any) -> "av.VideoFrame | Unreadable":
    av, name = _av(), _codec_of(cell)
    if name is None:
        return Unreadable("holds no JPEG or PNG picture", 0)
    codec = av.CodecContext.create(name, "r")  # one that had seen a PNG would take the next for a difference from it
    codec.thread_count, codec.options = 1, {"err_detect": "explode"}  # or a cut JPEG would be filled with grey
    try:
        frames = codec.decode(av.Packet(bytes(cell)))
    except av.FFmpegError:
        frames = []
    return frames[0] if frames else Unreadable("holds a picture that is damaged or cut short", 0)


class _VideoCursor:
    def __init__(self, video: Video) -> None:
        self.path = video.file.checked_path()
        self._tolerance = 0.5 / video.fps
        self._container = _av().open(self.path, container_options=_CONTAINERS)
        if not self._container.streams.video:
            raise DatasetError(f"{self.path} holds no video")
        self._stream = self._container.streams.video[0]
        self._frames: Iterator[av.VideoFrame] = self._container.decode(self._stream)
        self._frame: av.VideoFrame | None = None
        self._seconds = -self._tolerance  # of that frame

    def frame_at(self, seconds: float) -> "av.VideoFrame":
        """The one within half a frame's time of it."""
        if not -self._tolerance <= seconds - self._seconds <= _SEEK_SECONDS + 2 * self._tolerance:
            self._seek(seconds)
        self._decode_to(seconds)
        if self._frame is None:
            raise DatasetError(f"{self.path} has too few frames, and may be cut short: it ends before {seconds:g} s")
        if self._seconds > seconds + self._tolerance:
            raise DatasetError(f"{self.path} has no frame at {seconds:g} s: the next is at {self._seconds:g} s")
        return self._frame

    def _seek(self, seconds: float) -> None:
        """In an open GOP, the frames just before a keyframe are stored after it, and need the keyframe before."""
        margin = self._tolerance
        while True:
            self._container.seek(int(max(0, seconds - margin) / self._stream.time_base), stream=self._stream)
            self._frames = self._container.decode(self._stream)
            self._decode_next(seconds)
            if margin >= seconds or (self._frame is not None and self._seconds <= seconds + self._tolerance):
                return
            margin *= 2

    def _decode_to(self, seconds: float) -> None:
        if self._frame is None:
            self._decode_next(seconds)
        while self._frame is not None and self._seconds < seconds - self._tolerance:
            self._decode_next(seconds)

    def _decode_next(self, wanted: float) -> None:
        self._frame = next(self._frames, None)
        if self._frame is not None:
            if self._frame.time is None or self._frame.is_corrupt:
                raise DatasetError(f"{self.path} is damaged at or before {wanted:g} s")
            self._seconds = self._frame.time

    def close(self) -> None:
        self._container.close()
