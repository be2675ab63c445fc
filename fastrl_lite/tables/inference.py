"""What a column holds: numbers of one shape, text, pictures or ragged arrays; or why it can be no field.

A `Kind` is found for each chunk of a column, and `join_kinds` gives the one that suits them all.
"""

from typing import NamedTuple

import numpy as np

from fastrl_lite.data.cells import TEXT
from fastrl_lite.data.ragged import ragged_name
from fastrl_lite.data.schema import MAX_AXES
from fastrl_lite.data.values import FLOAT32_WHOLE_LIMIT, NUMPY_DTYPES, common_dtype, needs_float64, widened_dtype
from fastrl_lite.tables.base import Unreadable, Values
from fastrl_lite.tables.pictures import picture_shape


class Kind(NamedTuple):
    """`dtype` is None for ragged arrays that are all empty. `shape` lacks a ragged array's first axis."""

    dtype: str | None
    shape: tuple[int, ...]
    is_ragged: bool = False
    is_picture: bool = False  # encoded, or a frame of a video
    is_wide: bool = False  # whether float32 may change a number by more than its fraction
    is_signed: bool = False  # whether an integer is negative

    @property
    def varies(self) -> bool:
        return self.is_ragged or self.dtype == TEXT

    @property
    def untyped_dtype(self) -> str:
        """For numbers that came with no dtype, as those of a text file do. A float is then float32, as Python's is."""
        return "float32" if self.dtype == "float64" and not self.is_wide else self.dtype or "int64"

    def dtype_name(self, name: str) -> str:
        """The dtype as a `Leaf` spells it."""
        dtype = self.dtype or "int64"
        return ragged_name(dtype, self.shape, (name,)) if self.is_ragged else dtype


def numbers_in(values: Values, is_needed: bool, shape: tuple[int, ...] | None = None) -> Values:
    """The values as numbers of one shape, or why they are not."""
    if isinstance(values, Unreadable):
        with_nans = None if is_needed or values.gaps is None else values.gaps.with_nans()
        if with_nans is None:
            return values
        values = with_nans
    if values.dtype.name not in NUMPY_DTYPES:
        return why_not_numbers(values)
    if values.ndim - 1 > MAX_AXES:
        return Unreadable(f"is past the limit of {MAX_AXES} axes")
    if shape is not None and values.shape[1:] != shape:
        return _other_shape(values.shape[1:], shape)
    return values


def number_kind(values: Values, is_needed: bool, is_typed: bool = True) -> Kind | Unreadable:
    """The kind of a column that must be numbers. Unless it `is_typed`, the values decide which dtype holds them."""
    numbers = numbers_in(values, is_needed)
    if isinstance(numbers, Unreadable):
        return numbers
    kind = Kind(numbers.dtype.name, numbers.shape[1:])
    if is_typed or numbers.dtype.kind not in "iuf":
        return kind._replace(is_wide=numbers.dtype.kind in "iu")
    is_signed = numbers.dtype.kind == "i" and bool((numbers < 0).any())
    return kind._replace(is_wide=needs_float64(numbers), is_signed=is_signed)


_FLAG, _INTEGER, _FLOAT = Kind("bool", ()), Kind("int64", ()), Kind("float64", ())


def kind_of_number(number: float) -> Kind:
    """The kind of one Python number, as JSON gives it."""
    if isinstance(number, bool):
        return _FLAG
    kind = _INTEGER if isinstance(number, int) else _FLOAT
    if not abs(number) > FLOAT32_WHOLE_LIMIT:
        return kind
    if kind is _INTEGER and not -(2**63) <= number < 2**63:
        return Kind("uint64" if number > 0 else "int64", (), is_wide=True)
    return kind._replace(is_wide=needs_float64(np.array([number])))


def kind_of_packed(dtype: str, values: np.ndarray) -> Kind:
    """The kind of a field of packed rows, less its shape. Its integers may be Python's, so their sizes matter."""
    kind = number_kind(values.ravel(), is_needed=True, is_typed=False) if "int" in dtype else None
    return kind if isinstance(kind, Kind) else Kind(dtype, ())


def picture_kind(values: Values) -> Kind | Unreadable | None:
    """None if the column holds no pictures."""
    shape = picture_shape(values) if isinstance(values, np.ndarray) else None
    return shape if shape is None or isinstance(shape, Unreadable) else Kind("uint8", shape, is_picture=True)


def kind_of(values: Values, is_needed: bool, is_typed: bool = True) -> Kind | Unreadable:
    numbers = number_kind(values, is_needed, is_typed)
    if not isinstance(numbers, Unreadable):
        return numbers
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
    dtype = np.result_type(*{value.dtype for value in filled})
    return Kind(dtype.name, filled[0].shape[1:], is_ragged=True, is_wide=dtype.kind in "iu")


def join_kinds(
    earlier: Kind, later: Kind, may_be_ragged: bool = False, numbers_may_be_text: bool = False
) -> Kind | Unreadable:
    """The kind that holds the rows of both. Integers widen floats only if they may be too large for float32."""
    if earlier == later:
        return earlier
    if earlier.is_picture or later.is_picture:
        return Unreadable("holds pictures in some rows only", 0)
    if TEXT in (earlier.dtype, later.dtype):
        text = earlier if earlier.dtype == TEXT else later
        return text if numbers_may_be_text else Unreadable("holds text in some rows only", 0)
    if earlier.shape != later.shape or earlier.is_ragged or later.is_ragged:
        lists = [_as_ragged(kind) for kind in (earlier, later) if kind.is_ragged or kind.shape]
        filled = [kind for kind in lists if kind.dtype is not None] or lists
        if not may_be_ragged or len(lists) < 2 or filled[0].shape != filled[-1].shape or 0 in filled[0].shape:
            return _other_shape(later.shape, earlier.shape)
        earlier, later = filled[0], filled[-1]
    if earlier.dtype is None or later.dtype is None:
        return earlier
    dtypes = {earlier.dtype, later.dtype}
    is_wide, is_signed = earlier.is_wide or later.is_wide, earlier.is_signed or later.is_signed
    dtype = np.result_type(*map(widened_dtype, dtypes)).name if is_wide else common_dtype(dtypes)
    if dtypes == {"int64", "uint64"}:  # of which NumPy makes float64
        if is_signed:
            return Kind(TEXT, ()) if numbers_may_be_text else Unreadable("holds integers that no one dtype holds", 0)
        dtype = "uint64"
    return earlier._replace(dtype=dtype, is_wide=is_wide, is_signed=is_signed)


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
        return Unreadable("holds bytes that are no JPEG or PNG, and pickles are never loaded", row)
    return Unreadable("holds other things than numbers", row)


def _is_number(cell: object) -> bool:
    """Whether a cell is a number or parses as one, so that an error can point at the cell that does not."""
    if not isinstance(cell, str):
        return isinstance(cell, int | float)
    try:
        float(cell)
    except ValueError:
        return cell.lower() in ("true", "false")
    return True
