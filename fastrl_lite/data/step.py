"""One row."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fastrl_lite.data import display
from fastrl_lite.data.packing import Packed, pack_arrays, row_arrays
from fastrl_lite.data.schema import Schema
from fastrl_lite.data.tree import FieldPath, flatten, pick, tree_map, unflatten
from fastrl_lite.data.values import dtype_name, to_array


class SimpleStep(Mapping[str, Any]):
    """One row. `step.reward` and `step["reward"]` are tensors; Dict and Tuple fields stay nested."""

    # Tensors are slow to build, so `_values` holds NumPy values, which nobody changes and steps may share,
    # until a field is read. `_schema` is set only while all values are still NumPy's and known to fit it.
    __slots__ = ("_schema", "_values")
    _schema: Schema | None
    _values: dict[str, Any]

    def __init__(self, fields: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        self._values = _owned({**(fields or {}), **named})
        self._schema = None

    @staticmethod
    def _wrap(values: dict[str, Any], schema: Schema | None = None) -> "SimpleStep":
        step = object.__new__(SimpleStep)
        step._values = values
        step._schema = schema
        return step

    def __getitem__(self, name: str) -> Any:
        value = self._values[name] = tree_map(_as_own_tensor, self._values[name])
        self._schema = None
        return value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._values:
            raise AttributeError(f"this step has no field {name!r}")
        return self[name]

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __eq__(self, other: object) -> bool:
        """Whether both hold the same fields, bit for bit."""
        if not isinstance(other, SimpleStep):
            return NotImplemented
        return _bits(self) == _bits(other)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._values]

    def __repr__(self) -> str:
        return display.step_text(self._values)

    def __reduce__(self) -> tuple[Any, ...]:
        # Packed, since each tensor that left a worker would cost a file descriptor.
        schema, rows = pack_steps([self])
        return _unpickle, (schema, rows.tobytes(), device_of(self._values))

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(self._values)

    def replace(self, **fields: Any) -> "SimpleStep":
        """A step with these fields changed or added."""
        return SimpleStep._wrap(self._values | _owned(fields))

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "SimpleStep":
        """This step on `device`."""
        return SimpleStep._wrap(tree_map(lambda tensor: tensor.to(device, non_blocking=non_blocking), dict(self)))

    def pin_memory(self) -> "SimpleStep":
        return SimpleStep._wrap(tree_map(torch.Tensor.pin_memory, dict(self)))


def pack_steps(steps: Sequence[SimpleStep], schema: Schema | None = None) -> Packed:
    known = steps[0]._schema
    if known is not None and (schema is known or schema is None or schema == known):
        records = np.zeros(len(steps), known.record)
        for at, step in enumerate(steps):
            if step._schema is not known:
                break
            values = step._values
            records[at] = tuple(values.values() if known.flat else (pick(values, leaf.path) for leaf in known.leaves))
        else:
            return known, np.ndarray((len(steps), known.row_bytes), np.uint8, records)
    return pack_arrays(row_arrays([step._values for step in steps], schema), schema)


def unpack_steps(schema: Schema, rows: np.ndarray) -> Iterator[SimpleStep]:
    columns: list[Any] = [schema.view(rows, position) for position in range(len(schema.leaves))]
    plain = True
    for position, leaf in enumerate(schema.leaves):
        if leaf.dtype == "bfloat16":
            columns[position], plain = schema.tensor(rows, position), False
    for values in zip(*columns):
        fields = dict(zip(schema.fields, values)) if schema.flat else unflatten(zip(schema.positions, values))
        yield SimpleStep._wrap(fields, schema if plain else None)


def device_of(values: Mapping[str, Any]) -> str:
    return next((str(leaf.device) for _, leaf in flatten(values) if isinstance(leaf, torch.Tensor)), "cpu")


def _owned(fields: Mapping[str, Any]) -> dict[str, Any]:
    leaves: list[tuple[FieldPath, Any]] = []
    for path, value in flatten(fields):
        if isinstance(value, list) and value and isinstance(value[0], torch.Tensor | Mapping):
            # A DataLoader hands the tuples of a Tuple space back as lists.
            parts = _owned({str(position): part for position, part in enumerate(value)})
            leaves += flatten(tuple(parts.values()), path)
        elif isinstance(value, torch.Tensor):
            dtype_name(value.dtype, path)
            leaves.append((path, value))
        else:
            leaves.append((path, to_array(value, path)[0].copy()))
    return unflatten(leaves)


def _as_own_tensor(value: Any) -> torch.Tensor:
    return value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value, order="C"))


def _bits(step: SimpleStep) -> dict[FieldPath, tuple[Any, ...]]:
    arrays = row_arrays([step._values])
    return {path: (dtype, array.shape, array.tobytes()) for path, (array, dtype) in arrays.items()}


def _unpickle(schema: Schema, row: bytes, device: str) -> SimpleStep:
    step = next(unpack_steps(schema, np.frombuffer(row, np.uint8)[None]))
    return step if device == "cpu" else step.to(device)
