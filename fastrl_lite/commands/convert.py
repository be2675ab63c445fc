"""`fastrl-lite convert`."""

import os
from contextlib import closing
from typing import Annotated, Any

from fastrl_lite.buffers import ReplayBuffer
from fastrl_lite.buffers.frames import FRAME_MODES
from fastrl_lite.buffers.redis_server import is_redis_url
from fastrl_lite.commands.places import MINARI, open_source, open_target, progress_bar, scan
from fastrl_lite.opening import is_buffer_location


def convert(
    source: str,  # A directory, a Redis or database URL, a .jsonl, .json or .db file, or minari:NAME/ID-v0
    target: str,  # Any of the same. A new buffer is sized to hold all rows; an existing one is continued
    frames: Annotated[str | None, {"choices": FRAME_MODES}] = None,  # For a new directory (default: as the source)
    evict: bool = False,  # Allow evicting the target's earlier rows
) -> None:
    """Copy all rows from one place to another, leaving the source as it is."""
    with closing(open_source(source)) as reader:
        # Counting a store also reads all of it, so a bad row shows before anything is written.
        total = len(reader) if hasattr(reader, "__len__") else sum(map(len, scan(reader)))
        with progress_bar(total) as bar:
            if target.startswith(MINARI):
                from fastrl_lite.interop.minari_export import export

                written, place = export(reader, target.removeprefix(MINARI), bar.update), target
            else:
                if is_buffer_location(target) and not is_redis_url(target) and not os.path.exists(target):
                    frames = frames or getattr(reader, "frames", None)
                with open_target(target, total, None, frames, evict, discard_on_error=True) as writer:
                    written, place = _copy(reader, writer, total, evict, bar.update), writer.location
    print(f"copied {written:,} rows from {reader.location} to {place}")


def _copy(reader: Any, writer: Any, total: int, evict: bool, advance: Any) -> int:
    if _identity(reader) == _identity(writer):
        raise ValueError("source and target are the same place")
    is_buffer, written = isinstance(writer, ReplayBuffer), 0
    if is_buffer and total > writer.capacity and not evict:
        raise ValueError(f"{writer.location} has room for {writer.capacity:,} of {total:,} rows; pass --evict to go on")
    if is_buffer and not writer.total_added:
        writer._ring.notes(
            **(reader._ring.notes() if isinstance(reader, ReplayBuffer) else getattr(reader, "notes", {}))
        )
    for batch in scan(reader):
        batch = batch[: total - written]  # the source may have grown since it was counted
        writer.extend(batch) if is_buffer else writer.write(batch)
        advance(len(batch))
        if (written := written + len(batch)) == total:
            break
    return written


def _identity(place: Any) -> Any:
    if is_redis_url(place.location):
        return place._ring._id
    return os.path.realpath(os.path.expanduser(place.location.removeprefix("sqlite:///")))
