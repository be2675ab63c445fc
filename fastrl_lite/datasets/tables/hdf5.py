"""HDF5. Nothing that is kept in another file is opened."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastrl_lite._optional import require
from fastrl_lite.data.tree import MAX_DEPTH
from fastrl_lite.datasets.tables.arrays import ArrayTable, Header, Sliceable
from fastrl_lite.datasets.tables.base import MAX_COLUMNS, DatasetError, StampedFile, Unreadable, check_column_count

if TYPE_CHECKING:
    import h5py

_ELSEWHERE = Unreadable("is kept in another file, and links to other files are not followed")
_DAMAGE = (OSError, RuntimeError, KeyError, TypeError, UnicodeError)


class _Column(NamedTuple):
    dataset: "h5py.Dataset"
    label: str

    def __getitem__(self, rows: slice) -> np.ndarray:  # type: ignore[override]
        try:
            return np.asarray(self.dataset[rows])
        except _DAMAGE as error:
            where = f"{self.label}, from row {rows.start or 0}"
            raise DatasetError(f"{where}: column {self.dataset.name[1:]!r} cannot be read: {error}") from error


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
