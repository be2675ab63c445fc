"""What batches and steps do to an unpacked leaf, whichever of the three kinds it is: a tensor, text or `Ragged`.

Text is a `str`, or plain lists of them. No other leaf is a list, so an empty one is text too.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from fastrl_lite.data.cells import TEXT
from fastrl_lite.data.ragged import Ragged, is_marked, mark_ragged, ragged_dtype, unchecked_ragged
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.texts import holds_text, text_array, texts_as_array, texts_as_lists
from fastrl_lite.data.tree import FieldPath, Tree, flatten, label, tree_map
from fastrl_lite.data.values import as_tensor, dtype_name

Column = torch.Tensor | Ragged | list[Any] | str
_LOAD_STATE = getattr(torch.serialization, "_serialization_tls", None)


def as_column(value: object, path: FieldPath) -> Column:
    if isinstance(value, Ragged):
        return value
    if holds_text(value):
        return texts_as_lists(text_array(value, path))
    return as_tensor(value, path)


def shape_of(column: Column) -> tuple[int, ...]:
    """The axes that do not vary."""
    if isinstance(column, torch.Tensor):
        return tuple(column.shape)
    return tuple(column.lengths.shape) if isinstance(column, Ragged) else texts_as_array(column).shape


def leaf_of(column: Column, path: FieldPath) -> Leaf:
    if isinstance(column, torch.Tensor):
        return Leaf(path, dtype_name(column.dtype, path), tuple(column.shape[1:]))
    dtype = ragged_dtype(column.values, path) if isinstance(column, Ragged) else TEXT
    return Leaf(path, dtype, shape_of(column)[1:])


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], tree: Tree) -> Tree:
    """Move or copy every tensor. Text is copied."""

    def apply(column: Column) -> Column:
        if isinstance(column, torch.Tensor):
            return mark_ragged(function(column)) if is_marked(column) else function(column)
        if isinstance(column, Ragged):
            return column.map_tensors(function)
        return column if torch.compiler.is_dynamo_compiling() else texts_as_lists(texts_as_array(column))

    return tree_map(apply, tree)


def move(fields: Tree, device: torch.device | str | int, non_blocking: bool = False) -> Tree:
    """Every tensor on `device`. If that cannot hold the dtype of a field, the error names the field."""
    try:
        return map_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking), fields)
    except (TypeError, RuntimeError) as error:
        for path, column in flatten(fields) if str(device).startswith("mps") else ():
            if getattr(column, "dtype", None) in (torch.float64, torch.complex128):
                raise TypeError(
                    f"field {label(path)!r} is {column.dtype}, which MPS does not have. "
                    "Store it as float32, or cast or drop it before the move"
                ) from error
        raise


def loaded_device(saved: str) -> str:
    """Where rows that were pickled on the device `saved` go: there, or where `torch.load`'s `map_location` says.

    Packed rows hold no tensor for torch to map, so this reads the argument where torch keeps it during a load.
    """
    target = getattr(_LOAD_STATE, "map_location", None)
    if target is None:
        return saved
    if isinstance(target, dict):
        return str(target.get(saved, saved))
    if callable(target):
        storage = target(torch.UntypedStorage(0), saved)
        return saved if storage is None else str(storage.device)
    return str(target)


def clone(tree: Tree) -> Tree:
    return map_tensors(torch.clone, tree)


def select(column: Column | np.ndarray, index: Any) -> Any:
    """A contiguous copy of some rows."""
    if isinstance(column, Ragged | np.ndarray):
        return column[index]
    if not isinstance(column, torch.Tensor):
        return texts_as_lists(np.asarray(texts_as_array(column)[index], object))
    selected = column[index]
    is_copy = isinstance(index, np.ndarray)
    return selected.contiguous() if is_copy else selected.clone(memory_format=torch.contiguous_format)


def concatenate(columns: list[Any]) -> Column:
    """Columns of one kind, in turn."""
    if isinstance(columns[0], torch.Tensor):
        return torch.cat(columns)
    if isinstance(columns[0], Ragged):
        filled = [column for column in columns if len(column.values)] or columns[:1]  # others may be of any dtype
        values = torch.cat([column.values for column in filled])
        return unchecked_ragged(values, torch.cat([column.lengths.to(values.device) for column in columns]))
    return texts_as_lists(np.concatenate(list(map(texts_as_array, columns))))


def rows_in(column: Column) -> Iterable[Column]:
    """Each row, as a step shows it."""
    if isinstance(column, Ragged) and column.lengths.ndim == 1:
        return map(mark_ragged, column)
    return column


def one_row(value: Column) -> Column:
    """The inverse: what a step shows, as a column of one row."""
    if isinstance(value, Ragged):
        return unchecked_ragged(value.values, value.lengths[None])
    if not isinstance(value, torch.Tensor):
        return [value]
    if is_marked(value):
        return unchecked_ragged(value, torch.tensor([len(value)], device=value.device))
    return value[None]


def for_packing(tree: Tree) -> Tree:
    """These columns, in a form in which text of no rows is still seen to be text."""
    return tree_map(lambda column: texts_as_array(column) if type(column) is list else column, tree)


def tensors_in(tree: Tree) -> Iterable[torch.Tensor]:
    for _, column in flatten(tree):
        if isinstance(column, torch.Tensor | Ragged):
            yield column.values if isinstance(column, Ragged) else column


def device_of(tree: Tree) -> str:
    return next((str(tensor.device) for tensor in tensors_in(tree)), "cpu")
