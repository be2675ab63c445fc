"""What a column holds: numbers of one shape, text or ragged arrays; or why it can be no field."""

from typing import NamedTuple

import numpy as np

from fastrl_lite.data.cells import TEXT
from fastrl_lite.data.ragged import ragged_name
from fastrl_lite.data.schema import MAX_AXES
from fastrl_lite.data.values import NUMPY_DTYPES
from fastrl_lite.datasets.tables.base import Unreadable, Values


class Kind(NamedTuple):
    """`dtype` is None for ragged arrays that are all empty. `shape` lacks a ragged array's first axis."""

    dtype: str | None
    shape: tuple[int, ...]
    is_ragged: bool = False

    @property
    def varies(self) -> bool:
        return self.is_ragged or self.dtype == TEXT

    def dtype_name(self, name: str) -> str:
        """As a `Leaf` has it."""
        dtype = self.dtype or "int64"
        return ragged_name(dtype, self.shape, (name,)) if self.is_ragged else dtype


def numbers_in(values: Values, is_needed: bool, shape: tuple[int, ...] | None = None) -> Values:
    """The values as numbers of one shape, or why they are not."""
    if isinstance(values, Unreadable):
        if is_needed or values.with_nans is None:
            return values
        values = values.with_nans
    if values.dtype.name not in NUMPY_DTYPES:
        return why_not_numbers(values)
    if values.ndim - 1 > MAX_AXES:
        return Unreadable(f"is past the limit of {MAX_AXES} axes")
    if shape is not None and values.shape[1:] != shape:
        return _other_shape(values.shape[1:], shape)
    return values


def kind_of(values: Values, is_needed: bool) -> Kind | Unreadable:
    numbers = numbers_in(values, is_needed)
    if not isinstance(numbers, Unreadable):
        return Kind(numbers.dtype.name, numbers.shape[1:])
    if isinstance(values, Unreadable) or values.dtype.kind not in "OUT" or not values.size:
        return numbers
    if all(isinstance(value, str) for value in values.flat):
        return Kind(TEXT, values.shape[1:])
    if values.ndim > 1 or not all(_is_array_of_numbers(value) for value in values):
        return numbers
    filled = [value for value in values if len(value)]
    if len({value.shape[1:] for value in filled}) > 1 or not all(value.size for value in filled):
        return numbers
    if not filled:
        return Kind(None, (), is_ragged=True)
    return Kind(np.result_type(*{value.dtype for value in filled}).name, filled[0].shape[1:], is_ragged=True)


def join_kinds(earlier: Kind, later: Kind, may_be_ragged: bool, numbers_may_be_text: bool) -> Kind | Unreadable:
    """What suits the rows of both."""
    if TEXT in (earlier.dtype, later.dtype):
        text = earlier if earlier.dtype == TEXT else later
        return text if earlier == later or numbers_may_be_text else Unreadable("holds text in some rows only", 0)
    if earlier.shape != later.shape or earlier.is_ragged or later.is_ragged:
        lists = [_as_ragged(kind) for kind in (earlier, later) if kind.is_ragged or kind.shape]
        filled = [kind for kind in lists if kind.dtype is not None] or lists
        if not may_be_ragged or len(lists) < 2 or filled[0].shape != filled[-1].shape or 0 in filled[0].shape:
            return _other_shape(later.shape, earlier.shape)
        earlier, later = filled[0], filled[-1]
    if earlier.dtype is None or later.dtype is None:
        return earlier
    return earlier._replace(dtype=np.result_type(earlier.dtype, later.dtype).name)


def _as_ragged(kind: Kind) -> Kind:
    if kind.is_ragged:
        return kind
    return Kind(kind.dtype, kind.shape[1:], is_ragged=True) if kind.shape[0] else Kind(None, (), is_ragged=True)


def _is_array_of_numbers(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.name in NUMPY_DTYPES and 1 <= value.ndim <= MAX_AXES


def _other_shape(shape: tuple[int, ...], earlier: tuple[int, ...]) -> Unreadable:
    return Unreadable(f"has shape {shape} here, and {earlier} in earlier rows", 0)


def why_not_numbers(values: np.ndarray) -> Unreadable:
    if values.dtype != object:
        return Unreadable("holds text" if values.dtype.kind in "UT" else f"holds values of type {values.dtype}")
    cells = values.reshape(len(values), -1)[:, :1].ravel().tolist()
    if cells and all(isinstance(cell, np.ndarray) for cell in cells):
        row = next((row for row, cell in enumerate(cells) if cell.shape != cells[0].shape), 0)
        return Unreadable("differs in shape from row to row", row)
    row = next((row for row, cell in enumerate(cells) if not _is_number(cell)), 0)
    if cells and isinstance(cells[row], str):
        return Unreadable(f"holds the text {cells[row][:30]!r}, not a number", row)
    if cells and isinstance(cells[row], bytes):
        return Unreadable("holds bytes, which are never decoded or unpickled", row)
    return Unreadable("holds other things than numbers", row)


def _is_number(cell: object) -> bool:
    """Or reads as one, as most cells do in a text column with one slip in it."""
    if not isinstance(cell, str):
        return isinstance(cell, int | float)
    try:
        float(cell)
    except ValueError:
        return cell.lower() in ("true", "false")
    return True
