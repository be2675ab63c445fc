"""One row."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fastrl_lite.data import display
from fastrl_lite.data.packing import Arrays, Packed, join, overlaid, pack_arrays, row_arrays
from fastrl_lite.data.schema import Schema
from fastrl_lite.data.tree import FieldPath, flatten, tree_map, unflatten
from fastrl_lite.data.values import as_tensor


class SimpleStep(Mapping[str, Any]):
    """One row. `step.reward` and `step["reward"]` are tensors; Dict and Tuple fields stay nested."""

    # Tensors are slow to build, so between pipes a step is a packed `_record`, which nobody changes. A field is
    # copied out when it is first read; from then on `_fields` is the truth for it, since its reader may write into it.
    __slots__ = ("_collated", "_fields", "_record", "_schema")
    _collated: bool  # by a DataLoader, so that each field has a leading axis and this is really several rows
    _fields: dict[str, Any]
    _record: Any
    _schema: Any

    def __init__(self, fields: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        self._fields, self._record, self._schema = _owned({**(fields or {}), **named}), None, None
        self._collated = False

    @staticmethod
    def _wrap(
        schema: Schema | None, record: Any, fields: dict[str, Any] | None = None, collated: bool = False
    ) -> "SimpleStep":
        step = object.__new__(SimpleStep)
        step._schema, step._record, step._fields, step._collated = schema, record, fields or {}, collated
        return step

    def _names(self) -> Mapping[str, Any]:
        return self._fields if self._schema is None else self._schema.fields | self._fields

    def _arrays(self, omit: Collection[str] = ()) -> Arrays:
        """Every leaf as a column of one row, in place where it can be."""
        return overlaid(self._schema and (self._schema, self._rows()), tree_map(_as_column, self._fields), omit)

    def _rows(self) -> np.ndarray:
        return np.ndarray((1, len(self._record)), np.uint8, self._record)

    def _pack(self, schema: Schema | None = None, omit: Collection[str] = ()) -> Packed:
        own = self._schema
        if (
            own is not None
            and not self._fields
            and (own is schema or (not schema and own.fields.keys().isdisjoint(omit)))
        ):
            return own, self._rows()
        return pack_arrays(self._arrays(omit), schema)

    def _sealed(self) -> "SimpleStep":
        """An equal step that is nothing but a record, and that no reader of this one can change."""
        if self._schema is not None and not self._fields:
            return SimpleStep._wrap(self._schema, self._record)
        schema, rows = self._pack()
        return SimpleStep._wrap(schema, rows.tobytes())

    def __getitem__(self, name: str) -> Any:
        value = self._fields.get(name)
        if value is None:
            if self._schema is None or name not in self._schema.fields:
                raise KeyError(name)
            value = self._fields[name] = self._schema.column(np.frombuffer(self._record, np.uint8), name)
        return value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self:
            raise AttributeError(f"this step has no field {name!r}")
        return self[name]

    def __contains__(self, name: object) -> bool:
        return name in self._fields or (self._schema is not None and name in self._schema.fields)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())

    def __eq__(self, other: object) -> bool:
        """Whether both hold the same fields, bit for bit."""
        if not isinstance(other, SimpleStep):
            return NotImplemented
        return _bits(self) == _bits(other)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self]

    def __repr__(self) -> str:
        return display.step_text(dict(self.replace()))

    def __reduce__(self) -> tuple[Any, ...]:
        # Packed, since each tensor that left a worker would cost a file descriptor.
        sealed = self._sealed()
        return _unpickle, (sealed._schema, sealed._record, self._collated, device_of(self._fields))

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(self)

    def replace(self, **fields: Any) -> "SimpleStep":
        """A step with these fields changed or added."""
        return SimpleStep._wrap(self._schema, self._record, self._fields | _owned(fields), self._collated)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "SimpleStep":
        """This step on `device`."""
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "SimpleStep":
        """This step in page-locked memory."""
        return self._map(torch.Tensor.pin_memory)

    def _map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "SimpleStep":
        return SimpleStep._wrap(None, None, tree_map(function, dict(self)), self._collated)


def pack_steps(steps: Sequence[SimpleStep], schema: Schema | None = None, omit: Collection[str] = ()) -> Packed:
    own = steps[0]._schema
    if own is not None and all(step._schema is own and not step._fields for step in steps):
        rows = np.ndarray((len(steps), own.row_bytes), np.uint8, bytearray().join(step._record for step in steps))
        if schema in (None, own) and own.fields.keys().isdisjoint(omit):
            return own, rows
        return pack_arrays(overlaid((own, rows), {}, omit), schema)
    parts = [step._pack(schema, omit) for step in steps]
    if all(part[0] is parts[0][0] for part in parts):
        return join(parts)
    mixed = [{name: value for name, value in step.replace().items() if name not in omit} for step in steps]
    return pack_arrays(row_arrays(mixed))  # a field that is 1 here and 0.5 there becomes a float


def device_of(fields: Mapping[str, Any]) -> str:
    return next((str(tensor.device) for _, tensor in flatten(fields)), "cpu")


def _owned(fields: Mapping[str, Any]) -> dict[str, Any]:
    leaves: list[tuple[FieldPath, Any]] = []
    for path, value in flatten(fields):
        if isinstance(value, list) and value and isinstance(value[0], torch.Tensor | Mapping):
            # A DataLoader hands the tuples of a Tuple space back as lists.
            parts = _owned({str(position): part for position, part in enumerate(value)})
            leaves += flatten(tuple(parts.values()), path)
        else:
            leaves.append((path, as_tensor(value.copy() if isinstance(value, np.ndarray) else value, path)))
    return unflatten(leaves)


def _as_column(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[None]


def _bits(step: SimpleStep) -> dict[FieldPath, tuple[Any, ...]]:
    return {path: (dtype, array.shape, array.tobytes()) for path, (array, dtype) in step._arrays().items()}


def _unpickle(schema: Schema, record: bytes, collated: bool, device: str) -> SimpleStep:
    step = SimpleStep._wrap(schema, record, None, collated)
    return step if device == "cpu" else step.to(device)
