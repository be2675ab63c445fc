"""HDF5. Nothing that is kept in another file is opened."""

import functools
import math
import os
import posixpath
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from fastrl_lite._optional import require
from fastrl_lite.data.tree import MAX_DEPTH
from fastrl_lite.tables.arrays import ArrayTable, ChunkedArray, Header, Sliceable
from fastrl_lite.tables.base import CHUNK_BYTES, MAX_COLUMNS, DatasetError, StampedFile, Unreadable, reading_as

if TYPE_CHECKING:
    import h5py

_ELSEWHERE = Unreadable("is kept in another file, and links to other files are not followed")
_DAMAGE = (OSError, RuntimeError, KeyError, TypeError, UnicodeError)
_CACHE_BYTES = 512 << 10
_LINK_BYTES = 16  # at least, so a file with more links than fit in it reaches its groups by many ways


class Hdf5Table(ArrayTable):
    def __init__(self, path: str) -> None:
        self._file = StampedFile(path)
        with self._opened() as file:
            headers = _list_arrays(file, path)
        super().__init__(path, headers)

    @contextmanager
    def open_arrays(self, names: Sequence[str]) -> Iterator[Mapping[str, Sliceable]]:
        with self._opened() as file:
            yield _Arrays(self, file)

    @contextmanager
    def _opened(self) -> Iterator["h5py.File"]:
        path = self._file.checked_path()
        with reading_as(path, "HDF5", _DAMAGE), _h5py().File(path, "r") as file:
            _limit_metadata_cache(file)
            yield file


@functools.cache
def _h5py() -> ModuleType:
    return require("h5py", "hdf5")


def _limit_metadata_cache(file: "h5py.File") -> None:
    """Each array is opened once, so HDF5 would grow its cache in vain, and a large one is slower to fill and free.

    It still grows for a single large entry, such as the names of a great many groups.
    """
    config = file.id.get_mdc_config()
    config.set_initial_size, config.initial_size, config.min_size = True, _CACHE_BYTES, _CACHE_BYTES
    config.incr_mode = config.decr_mode = 0  # neither by its hit rate nor by age
    file.id.set_mdc_config(config)


class _Arrays(dict[str, Sliceable]):
    """Opens an array when it is asked for, and does not keep it: a file of demonstrations has a great many."""

    def __init__(self, table: Hdf5Table, file: "h5py.File") -> None:
        self._table = table
        self._file = file
        self._file_id = file.id

    def __missing__(self, name: str) -> Sliceable:
        h5py, header = _h5py(), self._table.scalars.get(name) or self._table.header(name)
        if header.dtype.kind in "biuf" and math.prod(header.shape) * header.dtype.itemsize <= CHUNK_BYTES:
            array = np.empty(header.shape, header.dtype)
            with self._reading(name, 0):
                h5py.h5d.open(self._file_id, name.encode()).read(h5py.h5s.ALL, h5py.h5s.ALL, array)
            return array
        dataset = self._file[name]
        chunk_rows = dataset.chunks[0] if dataset.chunks else 1
        return ChunkedArray(functools.partial(self._read, name, dataset), header, chunk_rows)

    def _read(self, name: str, dataset: "h5py.Dataset", start: int, stop: int) -> np.ndarray:
        with self._reading(name, start):
            if _h5py().check_string_dtype(dataset.dtype):
                with suppress(UnicodeDecodeError):  # then it is bytes
                    return np.asarray(dataset.asstr("utf-8")[start:stop])
            return np.asarray(dataset[start:stop])

    @contextmanager
    def _reading(self, name: str, start: int) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            label = self._table.label
            raise DatasetError(f"{label}, from row {start}: column {name!r} cannot be read: {error}") from error


def _list_arrays(file: "h5py.File", label: str) -> dict[str, Header | Unreadable]:
    """Through h5py's low-level interface, which takes a third of the time for each array."""
    h5py = _h5py()
    headers: dict[str, Header | Unreadable] = {}
    aliases: dict[str, str] = {}
    groups = deque([("", file["/"].id)])
    links_left = max(MAX_COLUMNS, os.path.getsize(label) // _LINK_BYTES)
    while groups:
        prefix, group = groups.popleft()
        if prefix.count("/") >= MAX_DEPTH:
            raise DatasetError(f"{label}: group {prefix.partition('/')[0]!r} is nested more than {MAX_DEPTH} deep")
        links = _list_links(group)
        links_left -= len(links)
        if links_left < 0:
            raise DatasetError(f"{label} is past the limit of {MAX_COLUMNS:,} columns, by links between its groups")
        for key, link_type in links:
            name = prefix + key.decode()
            if link_type == h5py.h5l.TYPE_SOFT:
                aliases[name] = posixpath.join("/", prefix, group.links.get_val(key).decode())[1:]
            elif link_type != h5py.h5l.TYPE_HARD:
                headers[name] = _ELSEWHERE
            elif isinstance(member := h5py.h5o.open(group, key), h5py.h5g.GroupID):
                groups.append((f"{name}/", member))
            elif isinstance(member, h5py.h5d.DatasetID):
                headers[name] = _header_of(member)
    # A soft link is looked up here and not by HDF5, for which it may lead through another file.
    broken = Unreadable("is a link to no array of this file")
    return headers | {name: headers.get(target, broken) for name, target in aliases.items()}


def _list_links(group: "h5py.h5g.GroupID") -> list[tuple[bytes, int]]:
    """In the order in which they were made, if the file records it, and otherwise by name."""
    h5py = _h5py()
    links: list[tuple[bytes, int]] = []
    is_ordered = group.get_create_plist().get_link_creation_order()
    index = h5py.h5.INDEX_CRT_ORDER if is_ordered else h5py.h5.INDEX_NAME
    group.links.iterate(lambda key, info: links.append((key, info.type)), info=True, idx_type=index)
    return links


def _header_of(dataset: "h5py.h5d.DatasetID") -> Header | Unreadable:
    settings = dataset.get_create_plist()
    if settings.get_layout() == _h5py().h5d.VIRTUAL or settings.get_external_count():
        return _ELSEWHERE
    return Header(dataset.shape or (), dataset.dtype)
