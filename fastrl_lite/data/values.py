"""Converting values between Python, NumPy and torch, with casts that refuse to lose data."""

from collections.abc import Sequence

import numpy as np
import torch

from fastrl_lite.data.tree import FieldPath, label

_IN_BOTH = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
# Dtypes go by name. NumPy has no bfloat16, so arrays hold its bits as uint16.
NUMPY_DTYPES: dict[str, np.dtype] = {name: np.dtype(name) for name in _IN_BOTH.split()}
NUMPY_DTYPES["bfloat16"] = np.dtype(np.uint16)
TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in NUMPY_DTYPES}
_NAMES: dict[object, str] = {np.dtype(name): name for name in _IN_BOTH.split()}
_NAMES.update({dtype: name for name, dtype in TORCH_DTYPES.items()})
IF_RAGGED = "If its length is meant to vary, give it as Ragged(rows) from the first row on."
FLOAT32_WHOLE_LIMIT = 2**24  # float32 holds every whole number up to here
_DEEPEST_LIST = 64  # NumPy's limit of axes
_NUMPY_VALUES = (np.ndarray, np.generic)
_TYPED_VALUES = (torch.Tensor, np.ndarray, np.generic)


def dtype_name(dtype: object, path: FieldPath) -> str:
    """The name of a dtype of NumPy or torch, if the field `path` can be stored in it."""
    if dtype not in _NAMES:
        if isinstance(dtype, np.dtype) and dtype.kind in "UT":
            raise TypeError(f"field {label(path)!r} holds text where numbers are needed")
        kind = "bytes" if isinstance(dtype, np.dtype) and dtype.kind == "S" else f"values of type {dtype}"
        raise TypeError(f"field {label(path)!r} holds {kind}; only numbers, booleans, arrays and text can be stored")
    return _NAMES[dtype]


def is_typed(value: object) -> bool:
    """Whether `value` has a dtype of its own, as Python's numbers do not."""
    return isinstance(value[0] if isinstance(value, list | tuple) and value else value, _TYPED_VALUES)


def first_element(value: object, path: FieldPath) -> object:
    """The first scalar of nested lists. It refuses a list that contains itself, on which NumPy would hang."""
    for _ in range(_DEEPEST_LIST):
        if not isinstance(value, list | tuple) or not value:
            return value
        value = value[0]
    raise ValueError(f"field {label(path)!r} is a list that holds itself, or is nested too deep")


def needs_float64(numbers: np.ndarray) -> bool:
    """Whether float32 would round any of the numbers above 2**24, such as a timestamp."""
    large = numbers[np.abs(numbers) > FLOAT32_WHOLE_LIMIT]
    if not large.size:
        return False
    with np.errstate(over="ignore"):
        return bool((large.astype(np.float32).astype(np.float64) != large).any())


def to_array(value: object, path: FieldPath, dtype: str | None = None) -> tuple[np.ndarray, str]:
    """`value` as an array, perhaps sharing its memory, and the name of its dtype; with `dtype`, cast by `cast`."""
    if isinstance(value, torch.Tensor):
        found = dtype_name(value.dtype, path)
        if value.is_nested:
            raise _nested_error(path)
        if found == "bfloat16":
            value = value.detach().view(torch.uint16)
        array = value.numpy(force=True)
    elif isinstance(value, _NUMPY_VALUES):
        array = np.asarray(value)
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        found = dtype_name(array.dtype, path)
    elif isinstance(value, list) and value and isinstance(value[0], _TYPED_VALUES):
        array, found = stack(value, path, dtype)
    else:
        first_element(value, path)
        try:
            array = np.asarray(value)
        except ValueError:
            raise ValueError(f"field {label(path)!r} is ragged: its parts differ in shape. {IF_RAGGED}") from None
        found = dtype_name(array.dtype, path)
        if found == "uint64":
            array = array.view(np.uint64)  # NumPy makes a `ulonglong`, which torch does not know
        if dtype is None and found == "float64":
            dtype = "float64" if needs_float64(array) else "float32"  # what a Python float means
        elif dtype is not None and found == "float64" and "int" in dtype:
            cast(array, found, dtype, path)  # checks the floats; large integers beside them must not pass through one
            return np.array(value, dtype), dtype
    if dtype is None or dtype == found:
        return array, found
    return cast(array, found, dtype, path), dtype


def stack(values: Sequence[object], path: FieldPath, dtype: str | None = None) -> tuple[np.ndarray, str]:
    """Stack values along a new first axis, in `dtype` or else one that suits them all."""
    if any(value is values for value in values):
        raise ValueError(f"field {label(path)!r} is a list that holds itself")
    parts = [to_array(value, path, dtype) for value in values]
    shapes = {array.shape for array, _ in parts}
    if len(shapes) > 1:
        raise ValueError(f"field {label(path)!r} has rows of different shapes: {sorted(shapes)}. {IF_RAGGED}")
    dtypes = {name for _, name in parts}
    if len(dtypes) > 1:
        common = common_dtype(dtypes)
        untyped = (array for value, (array, _) in zip(values, parts) if not is_typed(value))
        return stack(values, path, "float64" if common == "float32" and any(map(needs_float64, untyped)) else common)
    return np.stack([array for array, _ in parts]), dtypes.pop()


def common_dtype(names: set[str]) -> str:
    """The dtype that a mix of these is promoted to. As in torch, integers do not widen floats."""
    inexact = {name for name in names if is_inexact(name)}
    deciding = inexact or names
    if len(deciding) == 1:
        return next(iter(deciding))
    return np.result_type(*map(widened_dtype, deciding)).name


def widened_dtype(dtype: str) -> str:
    """float32 for bfloat16, which NumPy lacks, and otherwise `dtype` itself."""
    return "float32" if dtype == "bfloat16" else dtype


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
            changed = np.isfinite(array) != np.isfinite(result)  # by overflow
        else:
            differs_on_return = result.real.astype(usable.dtype) != usable
            wrapped_around = (result.real < 0) != (usable.real < 0)
            changed = differs_on_return | wrapped_around
        if "complex" in source and "complex" not in target:
            changed = changed | (array.imag != 0)
    if changed.any():
        raise ValueError(f"field {label(path)!r} is {target}, which cannot hold {array[changed].flat[0]}")
    return stored


def widen_bfloat16(bits: np.ndarray) -> np.ndarray:
    """The bits of bfloat16 values as float32, which holds them exactly."""
    return np.asarray(bits.astype(np.uint32) << 16).view(np.float32)


def narrow_bfloat16(widened: np.ndarray) -> np.ndarray:
    """The inverse of `widen_bfloat16`."""
    return (widened.view(np.uint32) >> 16).astype(np.uint16)


def to_tensor(array: np.ndarray, dtype: str) -> torch.Tensor:
    """A tensor on the memory of a writable array."""
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if dtype == "bfloat16" else tensor


def _nested_error(path: FieldPath) -> TypeError:
    return TypeError(f"field {label(path)!r} is a nested tensor: give it as Ragged(tensor)")


def as_tensor(value: object, path: FieldPath) -> torch.Tensor:
    """A contiguous tensor, sharing memory with `value` where it can."""
    if isinstance(value, torch.Tensor):
        dtype_name(value.dtype, path)
        if value.is_nested:
            raise _nested_error(path)
        return value.contiguous()
    array, dtype = to_array(value, path)
    if min(array.strides, default=0) < 0:  # torch refuses them, even on an axis of 1, which `require` keeps
        array = array.copy()
    return to_tensor(np.require(array, requirements=["C", "W", "A"]), dtype)
