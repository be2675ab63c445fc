"""A typed array in memory, in shared memory or in a file."""

import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from fastrl_lite._arguments import check_int, check_optional_int
from fastrl_lite._files import File, check_disk, check_memory, replacing, reported
from fastrl_lite._process import scratch_directory
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.spaces import space_leaves
from fastrl_lite.data.values import NUMPY_DTYPES, TORCH_DTYPES, to_array, to_tensor
from fastrl_lite.errors import StorageError

Index = int | slice | torch.Tensor | np.ndarray
CHUNK_BYTES = 8 << 20  # what is held at a time while streaming


class PytorchTensorStorage:
    """`capacity` values of one Gymnasium space. Its `.memmap` file is their raw bytes, row-major."""

    backend = torch
    single_file_ext = ".memmap"

    def __init__(self, single_instance_space: spaces.Space, data: torch.Tensor, mutable: bool = True) -> None:
        self._start(single_instance_space, mutable)
        if not isinstance(data, torch.Tensor):
            raise TypeError(f"data must be a tensor, not a {type(data).__name__}")
        if not data.ndim or data.shape[1:] != self._leaf.shape or data.dtype != TORCH_DTYPES[self._leaf.dtype]:
            raise ValueError(f"data must hold rows of {self._leaf}, but is {data.dtype} of shape {tuple(data.shape)}")
        self._data: torch.Tensor | None = data

    def _start(self, space: spaces.Space, mutable: bool) -> None:
        if isinstance(space, spaces.Dict | spaces.Tuple):
            raise TypeError(f"single_instance_space must be one array, not a {type(space).__name__}; see ReplayBuffer")
        self.single_instance_space = space
        self._leaf: Leaf = space_leaves(space, ("single_instance_space",))[0]._replace(path=("value",))
        self._mutable, self._growable, self._is_memmap, self._closed = mutable, False, False, False
        self._data, self._array = None, np.empty(0)
        self._file: File | None = None
        self._discard: Any = None

    @classmethod
    def _blank(cls, space: spaces.Space, mutable: bool, growable: bool, is_memmap: bool) -> "PytorchTensorStorage":
        storage = object.__new__(cls)
        storage._start(space, mutable)
        storage._growable, storage._is_memmap = growable, is_memmap
        return storage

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
    ) -> "PytorchTensorStorage":
        """A zeroed storage; `capacity=None` makes it growable. An existing file keeps its bytes, if it is allowed.

        Without `is_memmap` it is in memory, which `multiprocessing` makes shared. A memmap without a `cache_path`
        is temporary.
        """
        capacity = check_optional_int("capacity", capacity)
        storage = cls._blank(single_instance_space, True, capacity is None, is_memmap)
        if not is_memmap and not multiprocessing:
            storage._resize(capacity or 0)
            return storage
        if not is_memmap or cache_path is None:
            directory, storage._discard = scratch_directory(storage)
            cache_path = directory / f"values{cls.single_file_ext}"
        path = Path(cache_path).absolute()
        if path.exists() and not memmap_existok:
            raise StorageError(f"{path} exists already; pass memmap_existok=True to keep its bytes and go on")
        if not path.exists():
            check_disk(path, (capacity or 0) * storage._leaf.nbytes)
        with reported(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        storage._file = File(path, os.O_RDWR | os.O_CREAT)
        storage._file.grow((capacity or 0) * storage._leaf.nbytes)
        storage._map(capacity or storage._rows_in_file())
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
        **kwargs: Any,
    ) -> "PytorchTensorStorage":
        """Map a file, or without `is_memmap` copy it to memory. Without a `capacity`, its size gives the length."""
        capacity = check_optional_int("capacity", capacity)
        storage = cls._blank(single_instance_space, is_memmap and not read_only, capacity is None, True)
        storage._file = File(Path(path).absolute(), os.O_RDWR if storage._mutable else os.O_RDONLY)
        storage._map(capacity or storage._rows_in_file())
        if is_memmap:
            return storage
        copy = cls.create(single_instance_space, capacity=None, is_memmap=False, multiprocessing=multiprocessing)
        copy._resize(len(storage))
        copy._array[...] = storage._array
        copy._mutable, copy._growable = not read_only, capacity is None
        return copy

    @property
    def data(self) -> torch.Tensor:
        """All values, in place. Writes to a read-only file's tensor stay in this process."""
        self._check_open()
        if self._data is None:
            private = self._file is not None and not self._mutable
            self._data = to_tensor(
                self._mapping(len(self), mmap.ACCESS_COPY) if private else self._array, self._leaf.dtype
            )
        return self._data

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self._data is None else self._data.device

    @property
    def cache_filename(self) -> str | None:
        return str(self._file.path) if self._file is not None and self._is_memmap else None

    @property
    def is_mutable(self) -> bool:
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
        return self._is_memmap

    def __len__(self) -> int:
        return self.capacity

    def __repr__(self) -> str:
        return f"PytorchTensorStorage({len(self)} x {self._leaf}, {self.cache_filename or 'in memory'})"

    def get(self, index: Index) -> torch.Tensor:
        """A copy of the values at `index`."""
        return self.data[index].clone()

    def set(self, index: Index, value: Any) -> None:
        """Write values. Floats may be rounded; any other change of value is an error."""
        self._check_mutable()
        array, dtype = to_array(value, self._leaf.path, self._leaf.dtype)
        shape = self.data[index].shape
        if array.ndim and array.shape not in (shape, self._leaf.shape):
            raise ValueError(f"value has shape {array.shape}, where {tuple(shape)} is needed")
        self.data[index] = to_tensor(array.copy(), dtype).to(self.device)

    def clear(self) -> None:
        """Zero a fixed storage, or empty a growable one."""
        self._check_mutable()
        self._resize(0) if self._growable else self.data.zero_()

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
        """Write the raw bytes to `path`, which changes in one step."""
        self._check_open()
        if self._file is not None and os.path.exists(path) and os.path.samefile(path, self._file.path):
            return self._flush()
        self._dump(Path(path), len(self))

    def close(self) -> None:
        if not self._closed and self._discard is None:
            self._flush()
        self._release()

    def __enter__(self) -> "PytorchTensorStorage":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        # A mapping would be pickled as a private copy, so a file travels as its path.
        self._check_open()
        if self._file is None:
            return vars(self) | {"_data": self.data, "_array": np.empty(0), "_handle": None}
        return (
            vars(self)
            | dict.fromkeys(["_data", "_array", "_file", "_discard"])
            | {"_handle": (self._file.path, len(self))}
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        handle = state.pop("_handle")
        vars(self).update(state)
        if handle is not None:
            self._file = File(handle[0], os.O_RDWR if self._mutable else os.O_RDONLY)
            self._map(handle[1])

    def _read(self, start: int, into: np.ndarray) -> None:
        if self._file is None:
            into[...] = self._array[start : start + len(into)]
        elif into.size:
            self._file.read(start * self._leaf.nbytes, into)

    def _write(self, start: int, values: np.ndarray) -> None:
        """Write contiguous values that are known to fit."""
        if self._file is None:
            self._array[start : start + len(values)] = values
        else:
            self._file.write(start * self._array.strides[0], values)

    def _flush(self) -> None:
        if self._file is not None and self._mutable:
            if self._data is not None and self._array.size:
                self._array.base.flush()  # type: ignore[union-attr]
            self._file.sync()

    def _release(self) -> None:
        if self._file is not None:
            self._file.close()
        if self._discard is not None:
            self._discard()
        self._closed, self._data, self._array = True, None, np.empty(0)

    def _check_open(self) -> None:
        if self._closed:
            raise StorageError("this storage has been closed")
        if self._growable and self._file is not None and self._mutable and not os.fstat(self._file.descriptor).st_nlink:
            raise StorageError(f"{self._file.path} has been shrunk or removed by another handle; load it again")
        # Touching a mapping past the end of its file would be a bus error.
        if self._file is not None and (size := self._file.size()) < self._array.nbytes:
            raise StorageError(f"{self._file.path} is cut short: it has {size:,} of {self._array.nbytes:,} bytes")

    def _check_mutable(self) -> None:
        self._check_open()
        if not self._mutable:
            raise StorageError(f"{self.cache_filename or 'this storage'} is read-only")

    def _rows_in_file(self) -> int:
        assert self._file is not None
        rows, rest = divmod(self._file.size(), max(1, self._leaf.nbytes))
        if rest:
            raise StorageError(f"{self._file.path} is cut short, or does not hold values of {self._leaf}")
        return rows

    def _mapping(self, rows: int, access: int) -> np.ndarray:
        assert self._file is not None
        shape, dtype, nbytes = (rows, *self._leaf.shape), NUMPY_DTYPES[self._leaf.dtype], rows * self._leaf.nbytes
        if (size := self._file.size()) < nbytes:
            raise StorageError(f"{self._file.path} is cut short: it has {size:,} of {nbytes:,} bytes")
        with reported(self._file.path):
            return np.ndarray(shape, dtype, mmap.mmap(self._file.descriptor, nbytes, access=access) if nbytes else None)

    def _map(self, rows: int) -> None:
        self._data, self._array = None, self._mapping(rows, mmap.ACCESS_WRITE if self._mutable else mmap.ACCESS_READ)

    def _resize(self, rows: int) -> None:
        if self._file is None:
            check_memory(rows * self._leaf.nbytes)
            array = np.zeros((rows, *self._leaf.shape), NUMPY_DTYPES[self._leaf.dtype])
            if self._data is not None or self._array.size:
                array[: len(self)] = self.data[:rows].numpy()
            self._data, self._array = None, array
            return
        if rows < len(self):
            # A new file, since cutting this one would crash whoever still holds a tensor on it.
            self._dump(self._file.path, rows)
            self._file = File(self._file.path, os.O_RDWR)
        self._file.grow(rows * self._leaf.nbytes)
        self._map(rows)

    def _dump(self, path: Path, rows: int) -> None:
        with reported(path):
            path.absolute().parent.mkdir(parents=True, exist_ok=True)
        step = max(1, CHUNK_BYTES // max(1, self._leaf.nbytes))
        with replacing(path.absolute()) as file:
            for start in range(0, rows, step):
                chunk = to_array(self.data[start : min(rows, start + step)], self._leaf.path)[0]
                file.write(start * self._leaf.nbytes, chunk.tobytes())
