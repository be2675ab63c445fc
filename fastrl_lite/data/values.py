"""Single values: moving between Python, NumPy and torch without changing them."""

from typing import Any

import numpy as np
import torch

from fastrl_lite.data.tree import FieldPath, label

_SHARED = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
# Dtypes go by name. NumPy has no bfloat16, so arrays hold its bits as uint16.
NUMPY_DTYPES: dict[str, np.dtype] = {name: np.dtype(name) for name in _SHARED.split()} | {"bfloat16": np.dtype("u2")}
TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in NUMPY_DTYPES}
_NAMES: dict[Any, str] = {np.dtype(name): name for name in _SHARED.split()} | {t: n for n, t in TORCH_DTYPES.items()}


def dtype_name(dtype: Any, path: FieldPath) -> str:
    if dtype not in _NAMES:
        kind = "text" if getattr(dtype, "kind", None) in ("U", "S") else f"values of type {dtype}"
        raise TypeError(f"field {label(path)!r} holds {kind}; only numbers, booleans and arrays of them can be stored")
    return _NAMES[dtype]


def to_array(value: Any, path: FieldPath, dtype: str | None = None) -> tuple[np.ndarray, str]:
    """`value` as an array, perhaps sharing its memory, and the name of its dtype; with `dtype`, cast by `cast`."""
    if isinstance(value, torch.Tensor):
        found = dtype_name(value.dtype, path)
        array = (value.detach().view(torch.uint16) if found == "bfloat16" else value).numpy(force=True)
    elif isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        array = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
        found = dtype_name(array.dtype, path)
    elif isinstance(value, list) and value and isinstance(value[0], torch.Tensor | np.ndarray | np.generic):
        array, found = stack(value, path, dtype)
    else:
        try:
            array = np.asarray(value)
        except ValueError:
            raise ValueError(f"field {label(path)!r} is ragged: its parts differ in shape") from None
        found = dtype_name(array.dtype, path)
        if dtype is None and found == "float64":
            dtype = "float32"  # what a Python float means
        elif dtype is not None and found == "float64" and "int" in dtype:
            cast(array, found, dtype, path)  # checks the floats; large integers beside them must not pass through one
            return np.array(value, dtype), dtype
    return (array, found) if dtype in (None, found) else (cast(array, found, dtype, path), dtype)


def stack(values: list[Any], path: FieldPath, dtype: str | None = None) -> tuple[np.ndarray, str]:
    """Stack values along a new first axis, in `dtype` or else one that suits them all."""
    parts = [to_array(value, path, dtype) for value in values]
    if len(shapes := {array.shape for array, _ in parts}) > 1:
        raise ValueError(f"field {label(path)!r} has rows of different shapes: {sorted(shapes)}")
    if len(found := {name for _, name in parts}) > 1:
        return stack(values, path, common_dtype(found))
    return np.stack([array for array, _ in parts]), parts[0][1]


def common_dtype(names: set[str]) -> str:
    """The dtype for a mix. As in torch, integers do not widen floats."""
    names = {name for name in names if is_inexact(name)} or names
    if len(names) == 1:
        return next(iter(names))
    return np.result_type(*("float32" if name == "bfloat16" else name for name in names)).name


def is_inexact(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def cast(array: np.ndarray, source: str, target: str, path: FieldPath) -> np.ndarray:
    """Cast, letting floats round to another float type and refusing any other change of value."""
    if source == "bfloat16":
        array = widen_bfloat16(array)
    usable = array if "complex" in target else array.real
    with np.errstate(all="ignore"):
        if target == "bfloat16":
            stored = torch.tensor(usable.astype(np.float64)).bfloat16().view(torch.uint16).numpy()
            result = widen_bfloat16(stored)
        else:
            stored = result = usable.astype(target)
        if is_inexact(source) and is_inexact(target):
            changed = np.isfinite(array) != np.isfinite(result)
        else:
            changed = (result.real.astype(usable.dtype) != usable) | ((result.real < 0) != (usable.real < 0))
        if "complex" in source and "complex" not in target:
            changed = changed | (array.imag != 0)
    if changed.any():
        raise ValueError(f"field {label(path)!r} is {target}, which cannot hold {array[changed].flat[0]}")
    return stored


def widen_bfloat16(bits: np.ndarray) -> np.ndarray:
    return np.asarray(bits.astype(np.uint32) << 16).view(np.float32)


def to_tensor(array: np.ndarray, dtype: str) -> torch.Tensor:
    """A tensor on the memory of a writable array."""
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if dtype == "bfloat16" else tensor


def as_tensor(value: Any, path: FieldPath) -> torch.Tensor:
    """A contiguous tensor, sharing memory with `value` where it can."""
    if isinstance(value, torch.Tensor):
        dtype_name(value.dtype, path)
        return value.contiguous()
    array, dtype = to_array(value, path)
    return to_tensor(np.require(array, requirements=["C", "W", "A"]), dtype)
