"""Many rows."""

import numbers
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from fastrl_lite.data import display, packing
from fastrl_lite.data.packing import Packed
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.step import SimpleStep, device_of, pack_steps
from fastrl_lite.data.tree import flatten, pick, tree_map, unflatten
from fastrl_lite.data.values import as_tensor, dtype_name


class StepBatch:
    """Many rows, as named columns. `batch.state` is a column, `batch[3]` a step, `batch[mask]` a batch."""

    # Between pipes and buffers, rows travel as packed records (`_packed`). A column is copied out when it is
    # first read; from then on `_columns` is the truth for it, since its reader may have written into it.
    __slots__ = ("_columns", "_length", "_packed")
    _columns: dict[str, Any]
    _length: int
    _packed: Packed | None

    def __init__(self, columns: Mapping[str, Any]) -> None:
        if not isinstance(columns, Mapping):
            raise TypeError(f"columns must map names to tensors or arrays, not be a {type(columns).__name__}")
        tensors = {path: as_tensor(value, path) for path, value in flatten(columns)}
        self._length = packing.row_count({path: tensor.shape for path, tensor in tensors.items()}) if tensors else 0
        self._columns = unflatten(tensors.items())
        self._packed = None

    @staticmethod
    def _wrap(packed: Packed | None, columns: dict[str, Any] | None = None, length: int = 0) -> "StepBatch":
        batch = object.__new__(StepBatch)
        batch._packed = packed
        batch._columns = columns or {}
        batch._length = len(packed[1]) if packed else length
        return batch

    @staticmethod
    def stack(steps: Iterable[Mapping[str, Any]]) -> "StepBatch":
        """A batch of these steps."""
        rows = [step if isinstance(step, SimpleStep) else SimpleStep(step) for step in steps]
        if not rows:
            raise ValueError("steps is empty: there is nothing to stack")
        if all(not row._fields or _is_plain(row._fields) for row in rows):
            return StepBatch._wrap(pack_steps(rows))
        return StepBatch.cat(StepBatch(tree_map(lambda tensor: tensor[None], dict(row))) for row in rows)

    @staticmethod
    def cat(batches: Iterable["StepBatch"]) -> "StepBatch":
        """The rows of these batches in turn. Their fields, shapes and dtypes must be alike."""
        parts = list(batches)
        if not parts:
            raise ValueError("batches is empty: there is nothing to concatenate")
        parts = [part for part in parts if part.fields] or parts[:1]  # a store that had nothing gives no fields
        if all(part._packed and not part._columns for part in parts):
            return StepBatch._wrap(packing.join([part._pack() for part in parts]))
        leaves = parts[0]._leaves()
        for part in parts[1:]:
            packing.check_alike(part._leaves(), leaves)
        joined = [(leaf.path, torch.cat([pick(part, leaf.path) for part in parts])) for leaf in leaves]
        return StepBatch(unflatten(joined))

    @property
    def fields(self) -> tuple[str, ...]:
        """The names of the columns."""
        return tuple({**self._packed[0].fields, **self._columns} if self._packed else self._columns)

    def keys(self) -> tuple[str, ...]:
        """The names of the columns, so that `dict(batch)` works."""
        return self.fields

    def __len__(self) -> int:
        return self._length

    def __contains__(self, name: object) -> bool:
        return name in self._columns or (self._packed is not None and name in self._packed[0].fields)

    def __getattr__(self, name: str) -> Any:
        try:
            if not name.startswith("_"):
                return self._column(name)
        except KeyError as error:
            raise AttributeError(*error.args) from None
        raise AttributeError(name)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return self._column(index)
        if isinstance(index, torch.Tensor | np.ndarray | list | range):
            index = np.array(index.numpy(force=True) if isinstance(index, torch.Tensor) else index, order="C")
            index = index if index.size or index.dtype == bool else index.astype(np.int64)
        if isinstance(index, numbers.Integral) or (isinstance(index, np.ndarray) and not index.ndim):
            if not -self._length <= (at := int(index)) < self._length:
                raise IndexError(f"row {at} is outside a batch of {self._length}")
            return next(iter(self[at : at + 1 or None]))
        if isinstance(index, slice) and (index.step or 1) < 0:
            index = np.arange(*index.indices(self._length))  # torch has no negative strides
        if self._packed is None or isinstance(index, tuple):
            return StepBatch(tree_map(lambda column: column[index], dict(self)))
        columns = tree_map(lambda column: column[index].contiguous(), self._columns)
        return StepBatch._wrap((self._packed[0], np.ascontiguousarray(self._packed[1][index])), columns)

    def __iter__(self) -> Iterator[SimpleStep]:
        if self._packed and not self._columns and self._packed[1].ndim == 2:
            return (SimpleStep._wrap(self._packed[0], row.tobytes()) for row in self._packed[1])
        columns = dict(flatten(dict(self)))
        return (SimpleStep._wrap(None, None, unflatten(zip(columns, row))) for row in zip(*columns.values()))

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.fields]

    def __repr__(self) -> str:
        return display.table_text(f"StepBatch of {display.counted(self._length, 'row')}", self._leaves(), self[:3])

    def _repr_html_(self) -> str:
        return display.table_html(f"StepBatch of {display.counted(self._length, 'row')}", self._leaves(), self[:5])

    def __reduce__(self) -> tuple[Any, ...]:
        # Packed, since each tensor that left a worker would cost a file descriptor.
        return (_unpickle, (self._pack(), device_of(self._columns))) if self.fields else (StepBatch, ({},))

    def replace(self, **columns: Any) -> "StepBatch":
        """A batch with these columns changed or added."""
        given = StepBatch(columns)
        if columns and len(given) != self._length:
            raise ValueError(f"field {given.fields[0]!r} has {len(given)} rows, but the batch has {self._length}")
        return StepBatch._wrap(self._packed, self._columns | given._columns, self._length)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "StepBatch":
        """This batch on `device`."""
        return self._map(lambda column: column.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "StepBatch":
        """This batch in page-locked memory, for quick copies to a GPU."""
        return self._map(torch.Tensor.pin_memory)

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each row; nested fields become columns such as `state.pixels`."""
        from fastrl_lite.interop.dataframes import to_pandas

        return to_pandas(self)

    def to_tensordict(self) -> Any:
        """A TensorDict of the same columns, with nested keys."""
        from fastrl_lite.interop.tensordicts import to_tensordict

        return to_tensordict(self)

    @staticmethod
    def from_tensordict(td: Any) -> "StepBatch":
        """The inverse of `to_tensordict`."""
        from fastrl_lite.interop.tensordicts import from_tensordict

        return from_tensordict(td)

    def to_store(self, **options: Any) -> Any:
        """Upload these rows to a server; see `ReplayBuffer.to_store` for the options."""
        from fastrl_lite.buffers.upload import upload_batch

        return upload_batch(self, **options)

    def _map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "StepBatch":
        return StepBatch._wrap(None, tree_map(function, dict(self)), self._length)

    def _column(self, name: str) -> Any:
        column = self._columns.get(name)
        if column is None:
            if self._packed is None or name not in self._packed[0].fields:
                raise KeyError(f"this batch has no field {name!r}; it has {', '.join(self.fields) or 'none'}")
            column = self._columns[name] = self._packed[0].column(self._packed[1], name)
        return column

    def _leaves(self) -> tuple[Leaf, ...]:
        leaves: list[Leaf] = []
        for name in self.fields:
            if name in self._columns or self._packed is None:
                tensors = flatten(self._columns[name], (name,))
                leaves += [Leaf(path, dtype_name(t.dtype, path), tuple(t.shape[1:])) for path, t in tensors]
            else:
                schema, rows = self._packed
                own = (schema.leaves[at] for at in schema.fields[name])
                leaves += [leaf._replace(shape=rows.shape[1:-1] + leaf.shape) for leaf in own]
        return tuple(leaves)

    def _arrays(self, omit: Collection[str] = ()) -> packing.Arrays:
        """Every leaf as an array, in place where it can be."""
        return packing.overlaid(self._packed, self._columns, omit)

    def _pack(self, schema: Schema | None = None, omit: Collection[str] = ()) -> Packed:
        """These rows as packed records, in `schema` if one is given. The caller must not change them."""
        packed = self._packed
        if packed and packed[1].ndim == 2 and (schema is None or schema == packed[0]):
            untouched = all(name in omit for name in self._columns)
            if untouched and packed[0].fields.keys().isdisjoint(omit):
                return packed
        return packing.pack_arrays(self._arrays(omit), schema)


def _is_plain(values: dict[str, Any]) -> bool:
    """Whether packing would lose neither a device nor a gradient."""
    return all(tensor.is_cpu and not tensor.requires_grad for _, tensor in flatten(values))


def _unpickle(packed: Packed, device: str) -> StepBatch:
    batch = StepBatch._wrap(packed)
    return batch if device == "cpu" else batch.to(device)
