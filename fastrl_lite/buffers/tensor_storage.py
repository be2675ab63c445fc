"""A typed array in memory, in shared memory or in a file."""

import mmap
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike

from fastrl_lite._arguments import check_int, check_optional_int
from fastrl_lite._files import File, check_disk, check_memory, replacing, reported, sync_path
from fastrl_lite._finalizer import Finalizer
from fastrl_lite._process import scratch_directory
from fastrl_lite.buffers.blocks import rows_in_chunk
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.spaces import dense_leaves
from fastrl_lite.data.values import NUMPY_DTYPES, TORCH_DTYPES, to_array, to_tensor
from fastrl_lite.errors import StorageError
from fastrl_lite.locations import check_is_path

Index = int | slice | torch.Tensor | np.ndarray


class PytorchTensorStorage:
    """A tensor of values of one Gymnasium space, in memory, in shared memory or in a memory-mapped file.

    `create` and `load_from` allocate one, and the constructor wraps an existing tensor. A `.memmap` file is the raw
    bytes of the values, row-major. For rows with several fields, use `ReplayBuffer`.

    Args:
        single_instance_space: The space of one value. Dict and Tuple spaces are refused.
        data: The values, along the first axis, on any device. It is not copied.
        mutable: Whether writes are allowed.
    """

    backend = torch
    single_file_ext = ".memmap"

    # The values are in `_array`, which maps `_file` if there is one, and `_data` is a tensor made on it when first
    # asked for. A storage around a user's tensor has only `_data`, which may be on any device.
    _array: np.ndarray
    _data: torch.Tensor | None
    _file: File | None
    _finalizer: Finalizer | None = None  # only on a handle that opened a user's file for writing

    def __init__(self, single_instance_space: spaces.Space, data: torch.Tensor, mutable: bool = True) -> None:
        self._start_empty(single_instance_space, mutable=mutable, growable=False, is_memmap=False)
        if not isinstance(data, torch.Tensor):
            raise TypeError(f"data must be a tensor, not a {type(data).__name__}")
        if not data.ndim or data.shape[1:] != self._leaf.shape or data.dtype != TORCH_DTYPES[self._leaf.dtype]:
            raise ValueError(f"data must hold rows of {self._leaf}, but is {data.dtype} of shape {tuple(data.shape)}")
        self._data = data

    def _start_empty(self, space: spaces.Space, *, mutable: bool, growable: bool, is_memmap: bool) -> None:
        if isinstance(space, spaces.Dict | spaces.Tuple):
            raise TypeError(f"single_instance_space must be one array, not a {type(space).__name__}; see ReplayBuffer")
        self.single_instance_space = space
        leaf = dense_leaves(space, ("single_instance_space",), "PytorchTensorStorage")[0]
        self._leaf = Leaf(("value",), leaf.dtype, leaf.shape)
        self._mutable = mutable
        self._growable = growable
        self._is_memmap = is_memmap
        self._closed = False
        self._array = np.empty(0)
        self._data = None
        self._file = None
        self._remove_scratch: Callable[[], object] | None = None  # only on the handle that made a temporary file

    @classmethod
    def create(
        cls,
        single_instance_space: spaces.Space,
        *,
        capacity: int | None,
        is_memmap: bool = True,
        cache_path: str | os.PathLike | None = None,
        multiprocessing: bool = False,
        memmap_existok: bool = True,
    ) -> Self:
        """Allocate a storage of zeros. An existing file keeps its values.

        Args:
            single_instance_space: The space of one value.
            capacity: The number of values, or None for a storage that `extend_length` grows.
            is_memmap: Whether the values are in a memory-mapped file, or else in memory.
            cache_path: That file. By default a temporary one.
            multiprocessing: Without `is_memmap`, use shared memory.
            memmap_existok: Whether `cache_path` may exist already.
        """
        capacity = check_optional_int("capacity", capacity)
        storage: Self = object.__new__(cls)
        storage._start_empty(single_instance_space, mutable=True, growable=capacity is None, is_memmap=is_memmap)
        if is_memmap and cache_path is not None:
            check_is_path(cache_path, "cache_path")
            storage._create_file(Path(cache_path).absolute(), capacity, memmap_existok)
            storage._sync_unless_closed()
        elif is_memmap or multiprocessing:
            storage._create_scratch_file(capacity)
        else:
            storage._resize(capacity or 0)
        return storage

    @classmethod
    def load_from(
        cls,
        path: str | os.PathLike,
        single_instance_space: spaces.Space,
        *,
        is_memmap: bool = True,
        capacity: int | None = None,
        read_only: bool = True,
        multiprocessing: bool = False,
        **kwargs: object,
    ) -> Self:
        """Open a file that `create` or `dumps` wrote.

        Args:
            path: The file.
            single_instance_space: The space of one value, which the file does not record.
            is_memmap: Whether to map the file, or else copy it into memory.
            capacity: The number of values. By default the file's size gives it, and the storage is growable.
            read_only: Whether writes are refused.
            multiprocessing: Without `is_memmap`, copy it into shared memory.
            **kwargs: Ignored.
        """
        capacity = check_optional_int("capacity", capacity)
        growable = capacity is None
        mapped: Self = object.__new__(cls)
        mapped._start_empty(
            single_instance_space, mutable=is_memmap and not read_only, growable=growable, is_memmap=True
        )
        mapped._open_file(Path(path).absolute(), capacity)
        if is_memmap:
            mapped._sync_unless_closed()
            return mapped
        copy: Self = object.__new__(cls)
        copy._start_empty(single_instance_space, mutable=True, growable=growable, is_memmap=False)
        if multiprocessing:
            copy._create_scratch_file(None)
        copy._resize(len(mapped))
        copy._array[...] = mapped._array
        copy._mutable = not read_only
        return copy

    def _sync_unless_closed(self) -> None:
        if self._file is not None and self._mutable:
            path = self._file.path
            self._finalizer = Finalizer(self, lambda storage: sync_path(path), path)

    def __del__(self) -> None:
        if self._finalizer is not None:
            self._finalizer.run(self)

    def _create_file(self, path: Path, capacity: int | None, exist_ok: bool) -> None:
        nbytes = (capacity or 0) * self._leaf.nbytes
        if not path.exists():
            check_disk(path, nbytes)
        elif not exist_ok:
            raise StorageError(f"{path} exists already; pass memmap_existok=True to keep its bytes and go on")
        with reported(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        self._file = File(path, os.O_RDWR | os.O_CREAT)
        self._file.grow(nbytes)
        self._map(self._file, capacity)

    def _create_scratch_file(self, capacity: int | None) -> None:
        directory, self._remove_scratch = scratch_directory(self)
        self._create_file(directory / f"values{self.single_file_ext}", capacity, exist_ok=False)

    def _open_file(self, path: Path, length: int | None) -> None:
        self._file = File(path, os.O_RDWR if self._mutable else os.O_RDONLY)
        self._map(self._file, length)

    @property
    def data(self) -> torch.Tensor:
        """All values, in place. Writes to a read-only file's tensor stay in this process."""
        self._check_open()
        if self._data is None:
            array = self._array
            if self._file is not None and not self._mutable:  # torch has no read-only tensors
                array = self._mapped_array(self._file, len(self), mmap.ACCESS_COPY)
            self._data = to_tensor(array, self._leaf.dtype)
        return self._data

    @property
    def device(self) -> torch.device:
        """The device that the values are on."""
        return torch.device("cpu") if self._data is None else self._data.device

    @property
    def cache_filename(self) -> str | None:
        """The path of the memory-mapped file, or None for a storage in memory."""
        return str(self._file.path) if self._file is not None and self._is_memmap else None

    @property
    def is_mutable(self) -> bool:
        """Whether writes are allowed."""
        return self._mutable

    @property
    def is_multiprocessing_safe(self) -> bool:
        """Whether a copy in another process sees the same values."""
        return self._file is not None or (self._data is not None and self._data.is_shared())

    @property
    def capacity(self) -> int:
        """The number of values; for a growable storage, at present."""
        return len(self._array if self._data is None else self._data)

    @property
    def is_memmap(self) -> bool:
        """Whether it was created or loaded as a memory-mapped file."""
        return self._is_memmap

    def __len__(self) -> int:
        return self.capacity

    def __repr__(self) -> str:
        return f"PytorchTensorStorage({len(self)} x {self._leaf}, {self.cache_filename or 'in memory'})"

    def get(self, index: Index) -> torch.Tensor:
        """A copy of the values at `index`."""
        return self.data[index].clone()

    def set(self, index: Index, value: ArrayLike) -> None:
        """Write `value` at `index`. Floats may be rounded; any other change of value is an error."""
        self._check_mutable()
        array, dtype = to_array(value, self._leaf.path, self._leaf.dtype)
        shape = self.data[index].shape
        if array.ndim and array.shape not in (shape, self._leaf.shape):
            raise ValueError(f"value has shape {array.shape}, where {tuple(shape)} is needed")
        self.data[index] = to_tensor(array.copy(), dtype).to(self.device)

    def clear(self) -> None:
        """Zero a fixed storage, or empty a growable one."""
        self._check_mutable()
        if self._growable:
            self._resize(0)
        else:
            self.data.zero_()

    def extend_length(self, length: int) -> None:
        """Add `length` zeroed values to a growable storage. A fixed one ignores the call."""
        if self._growable:
            self._check_mutable()
            self._resize(len(self) + check_int("length", length, 0))

    def shrink_length(self, length: int) -> None:
        """Drop the last `length` values of a growable storage. A fixed one ignores the call."""
        if self._growable:
            self._check_mutable()
            if check_int("length", length, 0) > len(self):
                raise ValueError(f"length is {length}, but the storage holds only {len(self)} values")
            self._resize(len(self) - length)

    def dumps(self, path: str | os.PathLike) -> None:
        """Write the raw bytes of all values to the file `path`, which is replaced atomically."""
        self._check_open()
        check_is_path(path, "path")
        if self._file is not None and os.path.exists(path) and os.path.samefile(path, self._file.path):
            self._flush()
        else:
            self._dump(Path(path), len(self))

    def close(self) -> None:
        """Flush and close the file, or remove a temporary one. Later reads and writes raise `StorageError`."""
        if self._finalizer is not None:
            self._finalizer.cancel()
        if not self._closed and self._remove_scratch is None:
            self._flush()
        if self._file is not None:
            self._file.close()
        if self._remove_scratch is not None:
            self._remove_scratch()
        self._closed = True
        self._data = None
        self._array = np.empty(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, object]:
        self._check_open()
        if self._file is None:
            return vars(self) | {"_data": self.data, "_array": np.empty(0), "_handle": None}
        # A mapping would be pickled as a private copy, so a file travels as its path.
        left_behind = dict.fromkeys(["_data", "_array", "_file", "_remove_scratch", "_finalizer"])
        return vars(self) | left_behind | {"_handle": (self._file.path, len(self))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        handle = state.pop("_handle")
        vars(self).update(state, _remove_scratch=None)
        if handle is not None:
            path, length = handle
            self._open_file(path, length)

    def _flush(self) -> None:
        if self._file is None or not self._mutable:
            return
        mapping = self._array.base
        if self._data is not None and isinstance(mapping, mmap.mmap):
            mapping.flush()
        self._file.sync()

    def _check_open(self) -> None:
        if self._closed:
            raise StorageError("this storage has been closed")
        if self._file is None:
            return
        if self._growable and self._mutable and os.fstat(self._file.descriptor).st_nlink == 0:
            raise StorageError(f"{self._file.path} has been shrunk or removed by another handle; load it again")
        self._file.check_size(self._array.nbytes)  # touching a mapping past its end would be a bus error

    def _check_mutable(self) -> None:
        self._check_open()
        if not self._mutable:
            raise StorageError(f"{self.cache_filename or 'this storage'} is read-only")

    def _map(self, file: File, length: int | None) -> None:
        """Map `length` values, or with None as many as the file has."""
        if length is None:
            length, rest = divmod(file.size(), max(1, self._leaf.nbytes))
            if rest:
                raise StorageError(f"{file.path} is cut short, or does not hold values of {self._leaf}")
        self._array = self._mapped_array(file, length, mmap.ACCESS_WRITE if self._mutable else mmap.ACCESS_READ)
        self._data = None

    def _mapped_array(self, file: File, length: int, access: int) -> np.ndarray:
        nbytes = length * self._leaf.nbytes
        file.check_size(nbytes)
        with reported(file.path):
            mapping = mmap.mmap(file.descriptor, nbytes, access=access) if nbytes else None  # none can be empty
        return np.ndarray((length, *self._leaf.shape), NUMPY_DTYPES[self._leaf.dtype], mapping)

    def _resize(self, length: int) -> None:
        if self._file is None:
            self._resize_memory(length)
            return
        if length < len(self):
            # A new file, since cutting this one would crash whoever still holds a tensor on it.
            self._dump(self._file.path, length)
            self._file = File(self._file.path, os.O_RDWR)
        self._file.grow(length * self._leaf.nbytes)
        self._map(self._file, length)

    def _resize_memory(self, length: int) -> None:
        check_memory(length * self._leaf.nbytes)
        array = np.zeros((length, *self._leaf.shape), NUMPY_DTYPES[self._leaf.dtype])
        if self._data is not None or self._array.size:
            array[: len(self)] = self.data[:length].numpy()
        self._array = array
        self._data = None

    def _dump(self, path: Path, length: int) -> None:
        with reported(path):
            path.absolute().parent.mkdir(parents=True, exist_ok=True)
        size = rows_in_chunk(self._leaf.nbytes)
        with replacing(path.absolute()) as file:
            for start in range(0, length, size):
                chunk, _ = to_array(self.data[start : min(length, start + size)], self._leaf.path)
                file.write(start * self._leaf.nbytes, chunk.tobytes())
