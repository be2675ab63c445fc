"""A zarr store, as a folder or a zip archive. An array whose codec is a pickle is never loaded."""

import functools
import os
import posixpath
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from fastrl_lite._optional import require
from fastrl_lite.tables.arrays import ArrayTable, ChunkedArray, Header, Sliceable
from fastrl_lite.tables.base import DatasetError, StampedFile, Unreadable, reading_as

_ARRAY_FILES = (".zarray", "zarr.json")  # of zarr 2, and of zarr 3, which has one for a group too
_DAMAGE = (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, TypeError, KeyError, RuntimeError)


def is_zarr_folder(path: Path) -> bool:
    return (path / ".zgroup").is_file() or (path / "zarr.json").is_file()


class ZarrTable(ArrayTable):
    def __init__(self, path: str) -> None:
        self.label = path
        self._archive = None if os.path.isdir(path) else StampedFile(path)
        headers: dict[str, Header | Unreadable] = {}
        with self._opened() as store:
            nodes = sorted(self._list_nodes())
            parents = {posixpath.dirname(node) for node in nodes}
            for node in nodes:
                if node not in parents and (header := _header_of(store, node)) is not None:
                    headers[node] = header
        super().__init__(path, headers)

    @contextmanager
    def open_arrays(self, names: Sequence[str]) -> Iterator[Mapping[str, Sliceable]]:
        with self._opened() as store:
            columns = {}
            for name in names:
                if _header_of(store, name) != self.header(name):
                    raise DatasetError(f"{self.label} has changed since it was opened: open it again")
                array = _open_node(store, name)
                columns[name] = ChunkedArray(functools.partial(_read, array), self.header(name), array.chunks[0])
            yield columns

    def _list_nodes(self) -> Iterator[str]:
        if self._archive is not None:
            with zipfile.ZipFile(self.label) as archive:
                files = map(posixpath.split, archive.namelist())
            yield from {folder for folder, name in files if name in _ARRAY_FILES}
            return
        for folder, folders, names in os.walk(self.label):
            if ".zarray" in names:
                folders.clear()
            if not set(names).isdisjoint(_ARRAY_FILES) and folder != self.label:
                yield Path(folder).relative_to(self.label).as_posix()

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        storage = require("zarr.storage", "zarr")
        with reading_as(self.label, "zarr", _DAMAGE):
            if self._archive is None:
                yield storage.LocalStore(self.label, read_only=True)
                return
            store = storage.ZipStore(self._archive.checked_path(), mode="r")
            try:
                yield store
            finally:
                with suppress(AttributeError):  # of a store that was never read
                    store.close()


def _open_node(store: Any, name: str) -> Any:
    return require("zarr", "zarr").open(store=store, path=name, mode="r")


def _header_of(store: Any, name: str) -> Header | Unreadable | None:
    """None for a group."""
    try:
        node = _open_node(store, name)
    except (ValueError, TypeError, KeyError) as error:
        return Unreadable(f"cannot be opened, and its codec may need registering with numcodecs: {error}")
    if not hasattr(node, "shape"):
        return None
    settings = node.metadata.to_dict() | {"attributes": None}
    if "pickle" in repr(settings).lower():
        return Unreadable("is pickled, and pickles are never loaded")
    return Header(node.shape, node.dtype)


def _read(array: Any, start: int, stop: int) -> np.ndarray:
    return np.asarray(array[start:stop])
