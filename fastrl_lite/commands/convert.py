"""`fastrl-lite convert`."""

import os
from collections.abc import Sized
from contextlib import closing
from typing import Annotated

from tqdm import tqdm

from fastrl_lite.buffers import ReplayBuffer
from fastrl_lite.buffers.frames import FRAME_MODES
from fastrl_lite.commands.progress import progress_bar
from fastrl_lite.commands.sources import Place, minari_id, open_source
from fastrl_lite.commands.targets import Target, has_rows, open_target
from fastrl_lite.data.display import printable
from fastrl_lite.data.merged import joint_gamma
from fastrl_lite.interop.minari.export import export
from fastrl_lite.interop.minari.source import MinariSource
from fastrl_lite.interop.sources import frames_of, gamma_of, notes_of, scan, scan_to_copy
from fastrl_lite.locations import Backend, parse_location
from fastrl_lite.stores.sequential import PartsStorage


def convert(
    source: str,  # A directory, a Redis or database URL, a store's or a dataset's file, or minari:NAME/ID-v0
    target: str,  # The same, but as a file .parquet, .jsonl or .db. A new buffer holds all rows
    frames: Annotated[str | None, {"choices": FRAME_MODES}] = None,  # For a new directory (default: as the source)
    append: bool = False,  # Allow a target that has rows, and add to them
    evict: bool = False,  # Allow evicting the target's earlier rows
    names: str | None = None,  # A data file's columns for our fields, as in state=x,y,action=a,episode_id=run
    drop: str | None = None,  # A data file's columns to ignore, with commas between
    derive: bool = False,  # Read a JSON or Parquet file of ours as a data file too, deriving the fields it lacks
    time_limit: str | None = None,  # For a data file with one end flag or none: the env's limit in steps, inf or all
    image_size: str | None = None,  # The size that a dataset's videos and encoded pictures get, as HEIGHTxWIDTH
) -> None:
    """Copy all rows from one place to another, leaving the source as it is."""
    dataset_id = minari_id(target)
    if dataset_id is None and (wrong_format := parse_location(target).wrong_format()):
        raise ValueError(wrong_format)  # before a large source is read
    with closing(open_source(source, names, drop, derive, time_limit, image_size)) as reader:
        if dataset_id is None and not append and has_rows(target):
            raise ValueError("the target has rows already; pass --append to add to them, or choose another place")
        total, gamma = _survey(reader, must_check=dataset_id is not None or not _is_new(target))
        with progress_bar(total) as bar:
            if dataset_id is not None:
                written = export(reader, dataset_id, bar.update)
                written_to = target
            else:
                if frames is None and _is_new_directory(target):
                    frames = frames_of(reader)
                opening = open_target(target, total, gamma=gamma, frames=frames, evict=evict, discard_on_error=True)
                with opening as writer:
                    _check_can_copy(reader, writer, total, evict)
                    written = _copy(reader, writer, total, bar)
                    written_to = str(writer.location)  # with no password
    print(printable(f"copied {written:,} rows from {reader.location} to {written_to}"))


def _survey(reader: Place, must_check: bool) -> tuple[int, float | None]:
    """Its number of rows and, with `must_check`, their gamma.

    Counting a store also reads all of it, so a bad row shows before anything is written.
    """
    if isinstance(reader, Sized):
        return len(reader), gamma_of(reader) if must_check and not isinstance(reader, MinariSource) else None
    known = reader.count_rows() if isinstance(reader, PartsStorage) else None
    if known is not None and not must_check:
        return known, None
    total, gamma = 0, None
    with progress_bar(known, "checking") as bar:
        for batch in scan(reader):
            total, gamma = total + len(batch), joint_gamma([gamma, batch.merged_gamma], "one place")
            bar.update(len(batch))
    return total, gamma


def _is_new(location: str) -> bool:
    """Whether it is known to be, so that an error can take it away again."""
    path = parse_location(location).path
    return path is not None and not path.exists()


def _is_new_directory(location: str) -> bool:
    return parse_location(location).backend is Backend.DIRECTORY and _is_new(location)


def _check_can_copy(reader: Place, writer: Target, total: int, evict: bool) -> None:
    if _identity(reader) == _identity(writer):
        raise ValueError("source and target are the same place")
    if isinstance(writer, ReplayBuffer) and total > writer.capacity and not evict:
        raise ValueError(f"{writer.location} has room for {writer.capacity:,} of {total:,} rows; pass --evict to go on")


def _identity(place: Place) -> str:
    """Equal for two handles of one place, however each was spelled."""
    if isinstance(place, ReplayBuffer):
        return place.stored_identity()
    location = parse_location(str(place.location))
    return location.text if location.path is None else os.path.realpath(location.path)


def _copy(reader: Place, writer: Target, total: int, bar: tqdm) -> int:
    """Copy the first `total` rows, since the source may have grown after it was counted."""
    if isinstance(writer, ReplayBuffer) and not writer.total_added:
        writer.write_notes(notes_of(reader))
    write = writer.extend if isinstance(writer, ReplayBuffer) else writer.write
    written = 0
    for batch in scan_to_copy(reader):
        batch = batch[: total - written]
        write(batch)
        written += len(batch)
        bar.update(len(batch))
        if written == total:
            break
    return written
