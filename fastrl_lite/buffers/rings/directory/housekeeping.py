"""Locking a buffer's directory while a buffer is made there, and removing the data files in it.

No other file is ever touched.
"""

import os
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from fastrl_lite._core.cursor import empty_cursor
from fastrl_lite._files import File, LockedFile, replacing, reported
from fastrl_lite.buffers.rings.directory.manifest import DATA_FILE, MANIFEST_NAME, Manifest
from fastrl_lite.errors import StorageError

_CLUTTER = {".DS_Store", "lost+found", ".gitkeep", ".gitignore", ".ipynb_checkpoints", f"{MANIFEST_NAME}.new"}


def with_directory_locked(directory: Path, action: Callable[[], None]) -> None:
    """Make the directory and call `action`, while nobody else creates or saves a buffer in it."""
    if directory.is_file():
        raise StorageError(f"{directory} is a file, and a buffer needs a directory")
    with reported(directory):
        directory.mkdir(parents=True, exist_ok=True)
    with closing(LockedFile(directory, os.O_RDONLY)) as lock:
        lock.hold(True, lambda file: action())


def create_cursor(directory: Path, manifest: Manifest, sync: bool) -> None:
    with replacing(directory / manifest.file_name("cursor"), sync) as file:
        file.write(0, empty_cursor())


def check_only_leftovers(directory: Path) -> None:
    """A directory with no manifest may hold nothing but what a killed creation or save left."""
    names = sorted(set(os.listdir(directory)) - _CLUTTER)
    for name in names:
        match = DATA_FILE.fullmatch(name)
        if match is None:
            raise StorageError(f"{directory} is not empty and holds no buffer: it has {name!r} and no {MANIFEST_NAME}")
        if match["kind"] != "cursor" and f"{match['id']}.saving" not in names:
            raise StorageError(f"{directory / MANIFEST_NAME} is missing, though the rows of a buffer are there")


def remove_leftovers(directory: Path, kept: Manifest) -> None:
    """Remove the files of a killed upgrade. Not beside a snapshot, where they may be those of a save under way."""
    matches = filter(None, map(DATA_FILE.fullmatch, os.listdir(directory)))
    if not kept.is_snapshot and any(match["id"] != kept.id for match in matches):
        with_directory_locked(directory, lambda: remove_other_data(directory, Manifest.read(directory)))


def remove_other_data(directory: Path, kept: Manifest | None) -> None:
    remove_data(directory, lambda buffer_id: kept is None or buffer_id != kept.id)


def remove_data(directory: Path, should_remove: Callable[[str], bool]) -> None:
    """Remove the data files of the buffers whose ids `should_remove` accepts."""
    # A `saving` marker goes last, since it is what shows the others to be leftovers.
    for name in sorted(os.listdir(directory), key=lambda name: name.endswith(".saving")):
        match = DATA_FILE.fullmatch(name)
        if match is None or not should_remove(match["id"]):
            continue
        path = directory / name
        if match["kind"] == "cursor":
            with suppress(StorageError), File(path, os.O_WRONLY) as file:
                file.write(file.size(), b"\1")  # so that those who still have it open stop writing
        with reported(path):
            path.unlink(missing_ok=True)
