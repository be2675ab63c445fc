"""Padding ragged columns into dense tensors with masks."""

import numbers
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from fastrl_lite.data.cells import item_of
from fastrl_lite.data.ragged import Ragged
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.tree import FieldPath, label
from fastrl_lite.data.values import NUMPY_DTYPES, dtype_name, to_array, to_tensor

Padded = tuple[torch.Tensor, torch.Tensor]  # the padded values, and a mask of the real ones

# torch cannot assign through a mask in these dtypes, so their bits are assigned as signed integers.
_AS_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def check_padding(value: object, side: str) -> None:
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}")
    if not isinstance(value, numbers.Number | np.bool_):
        raise TypeError(f"value must be a number, not a {type(value).__name__}")


def leaves_to_pad(leaves: Sequence[Leaf], fields: Iterable[str] | str | None) -> list[Leaf]:
    """The ragged leaves at or below these names, which may be dotted."""
    ragged = [leaf for leaf in leaves if leaf.is_ragged]
    if fields is None:
        return ragged
    chosen: dict[Leaf, None] = {}
    for name in [fields] if isinstance(fields, str) else fields:
        found = [leaf for leaf in ragged if leaf.name == name or leaf.name.startswith(f"{name}.")]
        if not found:
            known = ", ".join(leaf.name for leaf in ragged) or "none"
            raise ValueError(f"{name!r} is no ragged field of this batch; it has {known}")
        chosen |= dict.fromkeys(found)
    return list(chosen)


def mask_path(path: FieldPath, leaves: Sequence[Leaf]) -> FieldPath:
    """`state.tokens` gets `state.tokens_mask`. A tuple cannot grow, so `state.0` gets `state_0_mask`."""
    named = max(depth for depth, key in enumerate(path) if isinstance(key, str))
    mask = (*path[:named], "_".join([*map(str, path[named:]), "mask"]))
    if any(leaf.path[: len(mask)] == mask for leaf in leaves):
        raise ValueError(f"padding {label(path)!r} would overwrite the field {label(mask)!r}: drop or rename that")
    return mask


def pad_column(column: Ragged, value: float, side: str, path: FieldPath) -> Padded:
    """Pad to the longest row, on the column's device and keeping its gradient."""
    lengths, values = column.lengths, column.values
    width = int(lengths.max()) if lengths.numel() else 0
    places = torch.arange(width, device=column.device)
    mask = (places if side == "right" else places.flip(0)) < lengths[..., None]
    filler = to_tensor(*to_array(value, path, dtype_name(values.dtype, path))).to(column.device)
    padded = filler.expand(*mask.shape, *values.shape[1:]).clone(memory_format=torch.contiguous_format)
    if signed := _AS_SIGNED.get(values.dtype):
        padded.view(signed)[mask] = values.view(signed)
    else:
        padded[mask] = values
    return padded, mask


def pad_cells(cells: np.ndarray, dtype: str, value: float, side: str, path: FieldPath) -> Padded:
    """The same for a field that is still packed, as in a sampled batch. Each byte is written once."""
    item = item_of(dtype)
    listed = cells.ravel().tolist()
    sizes = list(map(len, listed))
    widest = max(sizes, default=0)
    number = to_array(value, path, item.dtype)[0].tobytes()
    filler = memoryview(number * (widest // len(number)))
    pieces = listed * 2
    first, second = (0, 1) if side == "right" else (1, 0)
    pieces[first::2] = listed
    pieces[second::2] = [filler[size:] for size in sizes]
    width = widest // item.nbytes
    padded = np.ndarray((*cells.shape, width, *item.shape), NUMPY_DTYPES[item.dtype], bytearray().join(pieces))
    lengths = np.array(sizes, np.int64).reshape(cells.shape) // item.nbytes
    return to_tensor(padded, item.dtype), torch.from_numpy(_masks(lengths, width, side))


def _masks(lengths: np.ndarray, width: int, side: str) -> np.ndarray:
    """Each row's mask is a window on one array that is half true and half false. Copying is faster than comparing."""
    is_right = side == "right"
    line = bytes([is_right]) * width + bytes([not is_right]) * width
    windows = np.ndarray((width + 1, width), bool, line, strides=(1, 1))
    return windows[width - lengths if is_right else lengths]
