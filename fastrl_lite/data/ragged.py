"""A column of arrays that differ in length."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch

from fastrl_lite.data.tree import FieldPath, label
from fastrl_lite.data.values import as_tensor, common_dtype, dtype_name, is_typed, to_array, to_tensor

_UNNAMED: FieldPath = ("Ragged",)
_IS_RAGGED = "fastrl_lite_ragged"  # an attribute of the tensors that are one row of a ragged field


class Ragged:
    """A column of arrays that differ in their first axis, and agree in dtype and in their other axes.

    `values` holds the arrays end to end, and `lengths` says how long each is. `column[3]` is a tensor, and
    `column[mask]` another `Ragged`. In sampled sequences, `lengths` has their two axes.

    Args:
        rows: An array, a tensor or a list for each row.
    """

    __slots__ = ("lengths", "values")
    lengths: torch.Tensor
    values: torch.Tensor

    def __init__(self, rows: Iterable[Any]) -> None:
        if isinstance(rows, str | bytes) or not isinstance(rows, Iterable):
            raise TypeError(f"rows must be a list of arrays, not a {type(rows).__name__}")
        tensors = alike_tensors(list(rows), _UNNAMED)
        self.values = torch.cat(tensors) if tensors else torch.zeros(0, dtype=torch.int64)
        self.lengths = torch.tensor([len(row) for row in tensors], dtype=torch.int64, device=self.values.device)

    @staticmethod
    def from_values(values: Any, lengths: Any) -> "Ragged":
        """The column whose rows, of these `lengths`, lie end to end in `values`: `padded[mask]` and `mask.sum(1)`."""
        values = as_tensor(values, ("values",))
        lengths = as_tensor(lengths, ("lengths",))
        if not values.ndim or not lengths.ndim:
            raise ValueError("values and lengths each need an axis")
        if lengths.numel() and (lengths.is_floating_point() or lengths.min() < 0):
            raise ValueError("lengths must be whole numbers, none negative")
        if lengths.sum() != len(values):
            raise ValueError(f"the lengths add up to {int(lengths.sum())}, but there are {len(values)} values")
        return unchecked_ragged(values, lengths.to(values.device, torch.int64))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of `values`."""
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        """The device of `values` and `lengths`."""
        return self.values.device

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) and (index.step or 1) < 0:
            index = np.arange(*index.indices(len(self)))  # torch has no negative strides
        ends = self.lengths.flatten().cumsum(0).reshape(self.lengths.shape)[index]
        lengths = self.lengths[index]
        if not lengths.ndim:
            return self.values[ends - lengths : ends]
        # Each chosen array moves by the gap between where it ended and where it ends now.
        counts = lengths.flatten()
        moves = (ends.flatten() - counts.cumsum(0)).repeat_interleave(counts)
        positions = torch.arange(len(moves), device=self.device) + moves
        return unchecked_ragged(self.values[positions], lengths.clone(memory_format=torch.contiguous_format))

    def __iter__(self) -> Iterator[Any]:
        if not len(self):
            return iter(())
        if self.lengths.ndim == 1:
            return iter(self.values.split(self.lengths.tolist()))
        parts = self.values.split(self.lengths.flatten(1).sum(1).tolist())
        return map(unchecked_ragged, parts, self.lengths)

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        """Or NumPy would take it for a list, and succeed only while the rows happen to be as long."""
        raise TypeError("a Ragged cannot stand where an array of fixed shape is needed: use batch.pad(), or its values")

    def __repr__(self) -> str:
        return f"Ragged({len(self):,} rows of {ragged_dtype(self.values, _UNNAMED)}, {len(self.values):,} in all)"

    def __reduce__(self) -> tuple[object, ...]:
        return Ragged.from_values, (self.values, self.lengths)

    def tolist(self) -> list[Any]:
        """The rows as lists of Python numbers."""
        return [row.tolist() for row in self]

    def clone(self) -> "Ragged":
        """A copy that shares no memory."""
        return self.map_tensors(torch.clone)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Ragged":
        """This column on `device`. `non_blocking` is as in `Tensor.to`."""
        target = torch.device(device)  # refuses a dtype, which `lengths` must not take
        return self.map_tensors(lambda tensor: tensor.to(target, non_blocking=non_blocking))

    def pin_memory(self) -> "Ragged":
        """This column in page-locked memory."""
        return self.map_tensors(torch.Tensor.pin_memory)

    def to_nested(self) -> torch.Tensor:
        """A nested tensor in torch's jagged layout, on the memory of `values`."""
        if self.lengths.ndim > 1:
            raise ValueError("a nested tensor has one axis of rows, and sequences have two: use batch.pad()")
        offsets = torch.cat([self.lengths.new_zeros(1), self.lengths.cumsum(0)])
        shortest, longest = map(int, self.lengths.aminmax()) if len(self) else (0, 0)
        return torch.nested.nested_tensor_from_jagged(self.values, offsets, min_seqlen=shortest, max_seqlen=longest)

    def map_tensors(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Ragged":
        """A column of `function(values)` and `function(lengths)`, unchecked."""
        return unchecked_ragged(function(self.values), function(self.lengths))


def unchecked_ragged(values: torch.Tensor, lengths: torch.Tensor) -> Ragged:
    column = object.__new__(Ragged)
    column.values = values
    column.lengths = lengths
    return column


def mark_ragged(tensor: torch.Tensor) -> torch.Tensor:
    """A step shows a ragged field as a plain tensor. The mark keeps it ragged in `dict(step)`, as in a DataLoader."""
    setattr(tensor, _IS_RAGGED, True)
    return tensor


def is_marked(value: object) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(value, _IS_RAGGED)


def ragged_dtype(values: torch.Tensor, path: FieldPath) -> str:
    """The name of the type of arrays like `values`, of any length: `int64[*]`, `float32[*,3]`."""
    return ragged_name(dtype_name(values.dtype, path), tuple(values.shape[1:]), path)


def ragged_name(dtype: str, other_axes: tuple[int, ...], path: FieldPath) -> str:
    if not math.prod(other_axes):
        raise ValueError(f"field {label(path)!r} is ragged, so only its first axis can be empty, not {other_axes}")
    return f"{dtype}[{','.join(['*', *map(str, other_axes)])}]"


def alike_tensors(rows: list[Any], path: FieldPath, like: torch.Tensor | None = None) -> list[torch.Tensor]:
    """Each row as a tensor, with the dtype and the other axes of `like`, or else of the first row that has its own.

    Python's numbers take any dtype that holds them. An array or a tensor is never cast.
    """
    if like is None:
        like = _first_example(rows, path)
    dtype, expected = dtype_name(like.dtype, path), (like.dtype, like.shape[1:])
    tensors = []
    for position, row in enumerate(rows):
        tensor = _row_tensor(row, path, position, dtype)
        if not len(tensor) and (tensor.ndim == 1 or tensor.shape[1:] == like.shape[1:]):
            tensor = like[:0]  # nothing is lost, whatever its dtype
        if (tensor.dtype, tensor.shape[1:]) != expected:
            found = f"{dtype_name(tensor.dtype, path)}{list(tensor.shape)}"
            raise ValueError(f"{row_of(path, position)} is {found}, where {ragged_dtype(like, path)} is needed")
        tensors.append(tensor)
    return tensors


def row_of(path: FieldPath, position: int) -> str:
    return f"row {position}" if path is _UNNAMED else f"row {position} of field {label(path)!r}"


def row_at(path: FieldPath, shape: tuple[int, ...], position: int) -> str:
    """The same for a flat position in a column of this shape."""
    return row_of(path, int(np.unravel_index(position, shape)[0]) if shape else 0)


def _first_example(rows: list[Any], path: FieldPath) -> torch.Tensor:
    """A tensor with the dtype and the other axes that these rows are to share."""
    tensors = [_row_tensor(row, path, position, None) for position, row in enumerate(rows)]
    typed = [tensor for tensor, row in zip(tensors, rows) if is_typed(row)]
    filled = [tensor for tensor in typed if len(tensor)]
    if filled:
        return filled[0]
    plain = [tensor for tensor in tensors if len(tensor)]
    if typed and not plain:
        return typed[0]
    dtype = common_dtype({dtype_name(tensor.dtype, path) for tensor in plain}) if plain else "int64"
    return torch.zeros((0, *(plain[0].shape[1:] if plain else ())), dtype=getattr(torch, dtype))


def _row_tensor(row: Any, path: FieldPath, position: int, dtype: str | None) -> torch.Tensor:
    try:
        if isinstance(row, torch.Tensor) or is_typed(row):
            tensor = as_tensor(row, path)
        else:
            tensor = to_tensor(*to_array(list(row) if isinstance(row, tuple) else row, path, dtype))
    except (TypeError, ValueError) as error:
        raise type(error)(f"row {position}: {error}") from None
    if not tensor.ndim:
        raise ValueError(f"{row_of(path, position)} is one number, where an array is needed")
    return tensor
