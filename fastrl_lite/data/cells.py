"""Text and ragged arrays in packed rows.

Such a value is a *cell*: its UTF-8, or its array's bytes. A record has a fixed size, so in the cell's place it holds a
*stub*, which is the cell's size and CRC-32 as two uint32. Code that moves or compares records thus treats these fields
like any other, and a record of zeros is a row of empty values. The cells go beside the records, in arrays of `bytes`.
"""

import functools
import itertools
import re
import struct
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fastrl_lite.data.ragged import Ragged, alike_tensors, mark_ragged, ragged_dtype, row_at, unchecked_ragged
from fastrl_lite.data.texts import text_array, texts_as_lists
from fastrl_lite.data.tree import FieldPath
from fastrl_lite.data.values import NUMPY_DTYPES, TORCH_DTYPES, to_array, to_tensor, widen_bfloat16

TEXT = "text"
STUB = np.dtype(np.uint64)
MAX_CELL_BYTES = 64 << 20
LIKELY_CELL_BYTES = 4096
_STUB_PARTS = struct.Struct("<II")
_RAGGED_NAME = re.compile(r"(\w+)\[\*((?:,[1-9][0-9]{0,7}){0,15})\]")


class Item(NamedTuple):
    """What a ragged array has any number of."""

    dtype: str
    shape: tuple[int, ...]
    nbytes: int


def varies(dtype: str) -> bool:
    """Whether values of this type are cells."""
    return dtype == TEXT or dtype.endswith("]")


@functools.lru_cache(maxsize=256)
def item_of(dtype: str) -> Item:
    """The parts of a name such as `float32[*,3]`."""
    match = _RAGGED_NAME.fullmatch(dtype)
    if match is None or match[1] not in NUMPY_DTYPES:
        raise ValueError(f"{dtype!r} is no ragged dtype")
    shape = tuple(int(size) for size in match[2].split(",")[1:])
    nbytes = functools.reduce(int.__mul__, shape, NUMPY_DTYPES[match[1]].itemsize)
    if nbytes > MAX_CELL_BYTES:
        raise ValueError(f"one item of {dtype!r} is past the limit of {MAX_CELL_BYTES:,} bytes")
    return Item(match[1], shape, nbytes)


def text_cells(value: object, path: FieldPath) -> np.ndarray:
    texts = text_array(value, path)
    cells = []
    for position, text in enumerate(texts.flat):
        try:
            cells.append(text.encode())
        except UnicodeEncodeError as error:
            place = row_at(path, texts.shape, position)
            raise ValueError(f"{place} cannot be stored as UTF-8: character {error.start} is a surrogate") from None
    return checked_cells(cells, texts.shape, path)


def ragged_cells(column: Ragged, path: FieldPath) -> tuple[np.ndarray, str]:
    """The cells of a column, and the name of its dtype."""
    dtype = ragged_dtype(column.values, path)
    data = to_array(column.values, path)[0].tobytes()
    sizes = column.lengths.numpy(force=True) * item_of(dtype).nbytes
    return checked_cells(split_cells(data, sizes), sizes.shape, path), dtype


def array_cells(rows: Sequence[object], path: FieldPath, dtype: str | None) -> tuple[np.ndarray, str]:
    """The same for a list of arrays, which must be of the ragged `dtype` if there is one."""
    like = None
    if dtype is not None:
        item = item_of(dtype)
        like = torch.empty((0, *item.shape), dtype=TORCH_DTYPES[item.dtype], device="cpu")
    tensors = alike_tensors(list(rows), path, like)
    cells = [to_array(tensor, path)[0].tobytes() for tensor in tensors]
    return checked_cells(cells, (len(cells),), path), dtype or ragged_dtype(tensors[0], path)


def checked_cells(cells: list[bytes], shape: tuple[int, ...], path: FieldPath) -> np.ndarray:
    if max(map(len, cells), default=0) > MAX_CELL_BYTES:
        position = next(position for position, cell in enumerate(cells) if len(cell) > MAX_CELL_BYTES)
        size = f"{len(cells[position]):,} bytes"
        raise ValueError(
            f"{row_at(path, shape, position)} has {size}, past the limit of {MAX_CELL_BYTES:,} for a value"
        )
    return cell_array(cells, shape)


def blank(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Zeros, or empty cells."""
    return np.full(shape, b"", object) if varies(dtype) else np.zeros(shape, NUMPY_DTYPES[dtype])


def raw_bytes(array: np.ndarray) -> bytes | list[bytes]:
    """All that an array holds, in a form that compares bit for bit: its bytes, or its cells."""
    return array.ravel().tolist() if array.dtype.hasobject else array.tobytes()


def as_shown(array: np.ndarray, dtype: str) -> Any:
    """A copy as users see it: a tensor, lists of `str` or a `Ragged`."""
    return read_cells(array, dtype) if array.dtype.hasobject else to_tensor(array.copy(), dtype)


def cell_array(cells: Sequence[bytes], shape: tuple[int, ...]) -> np.ndarray:
    return np.fromiter(cells, object, len(cells)).reshape(shape)


def split_cells(data: bytes, sizes: np.ndarray, start: int = 0) -> list[bytes]:
    """The cells that lie end to end in `data`."""
    bounds = itertools.accumulate(sizes.ravel().tolist(), initial=start)
    return [data[begin:end] for begin, end in itertools.pairwise(bounds)]


def stubs_of(cells: np.ndarray) -> np.ndarray:
    return np.frombuffer(stubs_as_bytes(cells.ravel().tolist()), STUB).reshape(cells.shape)


def stubs_as_bytes(cells: list[bytes]) -> bytes:
    return b"".join(map(_STUB_PARTS.pack, map(len, cells), map(zlib.crc32, cells)))


def sizes_in(stubs: np.ndarray) -> np.ndarray:
    return stubs.view(np.int64) & 0xFFFFFFFF


def read_cells(cells: np.ndarray, dtype: str) -> Any:
    """Cells as users see them: lists of `str` or a `Ragged`, and for a single cell a `str` or a tensor."""
    listed = cells.ravel().tolist()
    if dtype == TEXT:
        texts = [cell.decode() for cell in listed]
        return texts if cells.ndim == 1 else texts_as_lists(np.array(texts, object).reshape(cells.shape))
    item = item_of(dtype)
    joined = bytearray().join(listed)
    array = np.frombuffer(joined, NUMPY_DTYPES[item.dtype]).reshape(-1, *item.shape)
    values = to_tensor(array, item.dtype)
    if not cells.ndim:
        return mark_ragged(values)
    sizes = np.fromiter(map(len, listed), np.int64, len(listed))
    return unchecked_ragged(values, torch.from_numpy((sizes // item.nbytes).reshape(cells.shape)))


def cell_values(cells: np.ndarray, dtype: str) -> np.ndarray:
    """An array of objects: a `str` or a read-only array for each cell."""
    if dtype == TEXT:
        values = [cell.decode() for cell in cells.flat]
    else:
        item = item_of(dtype)
        values = [np.frombuffer(cell, NUMPY_DTYPES[item.dtype]).reshape(-1, *item.shape) for cell in cells.flat]
    return np.fromiter(values, object, len(values)).reshape(cells.shape)


def as_numpy(array: np.ndarray, dtype: str) -> np.ndarray:
    """In NumPy's own dtypes, for other libraries: bfloat16 becomes the float32 that holds it, and cells objects."""
    if not varies(dtype):
        return widen_bfloat16(array) if dtype == "bfloat16" else array
    values = cell_values(array, dtype)
    if dtype != TEXT:
        for position, value in np.ndenumerate(values):
            values[position] = as_numpy(value.copy(), item_of(dtype).dtype)
    return values
