"""NumPy's `.npz`. A column is loaded whole, and an object array never is."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from fastrl_lite.tables.arrays import ArrayTable, Header, Sliceable
from fastrl_lite.tables.base import DatasetError, StampedFile, Unreadable, reading_as

_DAMAGE = (zipfile.BadZipFile, zlib.error, tokenize.TokenError, OSError, EOFError, ValueError, RuntimeError)


class NpzTable(ArrayTable):
    def __init__(self, path: str) -> None:
        self._file = StampedFile(path)
        with self._opened() as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            headers = {member.filename.removesuffix(".npy"): _read_header(archive, member) for member in members}
        super().__init__(path, headers)

    @contextmanager
    def open_arrays(self, names: Sequence[str]) -> Iterator[Mapping[str, Sliceable]]:
        arrays = {}
        with self._opened() as archive:
            for name in names:
                with archive.open(f"{name}.npy") as member:
                    arrays[name] = np.lib.format.read_array(member, allow_pickle=False)
        yield arrays

    @contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        path = self._file.checked_path()
        try:
            with reading_as(path, ".npz", _DAMAGE), zipfile.ZipFile(path) as archive:
                yield archive
        except MemoryError as error:
            raise DatasetError(f"{path} does not fit in memory, as an .npz has to: {error}") from error


def _read_header(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Header | Unreadable:
    with archive.open(member) as stream:
        is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, _, dtype = read(stream)
    if dtype.hasobject:
        return Unreadable(
            "is an object array, and pickles are never loaded. If you trust it, load it yourself, and give "
            "DatasetReader a mapping of plain arrays"
        )
    if math.prod(shape) * dtype.itemsize > member.file_size:
        return Unreadable(f"is cut short of its shape {shape}")
    return Header(shape, dtype)
