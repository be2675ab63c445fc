"""HDF5. Nothing that is kept in another file is opened."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import numpy as np

from fastrl_lite._optional import require
from fastrl_lite.data.tree import MAX_DEPTH
from fastrl_lite.datasets.tables.arrays import ArrayTable, Header, Sliceable
from fastrl_lite.datasets.tables.base import MAX_COLUMNS, DatasetError, StampedFile, Unreadable, check_column_count

if TYPE_CHECKING:
    import h5py

_ELSEWHERE = Unreadable("is kept in another file, and links to other files are not followed")
_MAX_BLOCK_BYTES = 512 << 20
_DAMAGE = (OSError, RuntimeError, KeyError, TypeError, UnicodeError)


class _Column:
    """Reads on to the end of a stored chunk and keeps the rest, or a tall chunk would be inflated again and again."""

    def __init__(self, dataset: "h5py.Dataset", label: str) -> None:
        self._dataset = dataset
        self._label = label
        chunk_rows = dataset.chunks[0] if dataset.chunks else 1
        row_bytes = Header(dataset.shape, dataset.dtype).row_bytes
        self._block_rows = chunk_rows if chunk_rows * row_bytes <= _MAX_BLOCK_BYTES else 1
        self._start = 0
        self._held = self._read(0, 0)

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(len(self._dataset))
        held = self._held[start - self._start :] if start >= self._start else self._held[:0]
        if len(held) < stop - start:
            fresh = self._read(start + len(held), stop + -stop % self._block_rows)
            held = np.concatenate([held, fresh]) if len(held) else fresh
        self._start, self._held = start, held
        return held[: stop - start]

    def _read(self, start: int, stop: int) -> np.ndarray:
        try:
            if require("h5py", "hdf5").check_string_dtype(self._dataset.dtype):
                with suppress(UnicodeDecodeError):  # then it is bytes
                    return np.asarray(self._dataset.asstr("utf-8")[start:stop])
            return np.asarray(self._dataset[start:stop])
        except _DAMAGE as error:
            name = self._dataset.name[1:]
            raise DatasetError(f"{self._label}, from row {start}: column {name!r} cannot be read: {error}") from error


class Hdf5Table(ArrayTable):
    def __init__(self, path: str) -> None:
        self._file = StampedFile(path)
        with self._opened() as file:
            headers = _list_arrays(file, path)
        super().__init__(path, headers)

    @contextmanager
    def open_arrays(self, names: Sequence[str]) -> Iterator[Mapping[str, Sliceable]]:
        with self._opened() as file:
            yield {name: _Column(file[name], self.label) for name in names}

    @contextmanager
    def _opened(self) -> Iterator["h5py.File"]:
        h5py = require("h5py", "hdf5")
        path = self._file.checked_path()
        try:
            with h5py.File(path, "r") as file:
                yield file
        except _DAMAGE as error:
            raise DatasetError(f"{path} cannot be read as HDF5, and may be cut short: {error}") from error


def _list_arrays(file: "h5py.File", label: str) -> dict[str, Header | Unreadable]:
    h5py = require("h5py", "hdf5")
    headers: dict[str, Header | Unreadable] = {}
    aliases: dict[str, str] = {}
    groups = [("", file)]
    links_seen = 0
    while groups:
        prefix, group = groups.pop(0)
        if prefix.count("/") >= MAX_DEPTH:
            raise DatasetError(f"{label}: group {prefix.partition('/')[0]!r} is nested more than {MAX_DEPTH} deep")
        links_seen += min(len(group), MAX_COLUMNS + 1)
        check_column_count(label, links_seen)
        for key in group:
            link = group.get(key, getlink=True)
            if isinstance(link, h5py.SoftLink):
                aliases[prefix + key] = posixpath.join("/", prefix, link.path)[1:]
            elif not isinstance(link, h5py.HardLink):
                headers[prefix + key] = _ELSEWHERE
            elif isinstance(member := group[key], h5py.Group):
                groups.append((f"{prefix}{key}/", member))
            elif isinstance(member, h5py.Dataset):
                is_elsewhere = member.is_virtual or member.external
                headers[prefix + key] = _ELSEWHERE if is_elsewhere else Header(member.shape or (), member.dtype)
    # A soft link is looked up here and not by HDF5, for which it may lead through another file.
    broken = Unreadable("is a link to no array of this file")
    return headers | {name: headers.get(target, broken) for name, target in aliases.items()}
