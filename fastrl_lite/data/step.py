"""`SimpleStep`: one row, as a mapping of fields."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from fastrl_lite._core.rows import unpack_step
from fastrl_lite._core.steps import StepRecord, new_step, set_step_class
from fastrl_lite.data import display
from fastrl_lite.data.arrays import Arrays, column_arrays, only_row, row_arrays
from fastrl_lite.data.assignment import StepField
from fastrl_lite.data.cells import raw_bytes
from fastrl_lite.data.columns import Column, as_column, clone, device_of, loaded_device, map_tensors, move, one_row
from fastrl_lite.data.merged import NEXT_STEP_N, joint_gamma, mark_gamma, recover_gamma
from fastrl_lite.data.ragged import is_marked, mark_ragged
from fastrl_lite.data.rows import Record, Rows, record_cells
from fastrl_lite.data.schema import Schema
from fastrl_lite.data.tree import FieldPath, Tree, flatten, tree_map, unflatten

Device = torch.device | str | int
PackedStep = tuple[Schema, Record]


class SimpleStep(StepRecord, Mapping[str, Tree]):
    """One row. `step.reward` and `step["reward"]` are tensors, and text is a `str`. Nested fields stay nested.

    Args:
        fields: Tensors, arrays, numbers or text by name, which may be nested in dicts and tuples.
        **named: More fields, as keywords.
    """

    __slots__ = ()
    _traced_fields = property(unpack_step)

    state = StepField()
    action = StepField()
    next_state = StepField()
    reward = StepField()
    total_reward = StepField()
    terminated = StepField()
    truncated = StepField()
    discount = StepField()
    env_id = StepField()
    proc_id = StepField()
    step_n = StepField()
    next_step_n = StepField()
    episode_n = StepField()
    episode_id = StepField()
    image = StepField()

    def __init__(self, fields: Mapping[str, object] | None = None, /, **named: object) -> None:
        given = {**(fields or {}), **named}
        self.unpacked_fields, self._gamma = _owned(given), gamma_of(fields if _has_gamma(fields) else given)

    from_record = staticmethod(new_step)

    @classmethod
    def from_tensors(cls, fields: dict[str, Tree], is_collated: bool = False, gamma: float | None = None) -> Self:
        """A step of these very tensors, unchecked."""
        step: Self = StepRecord.__new__(cls)
        step.unpacked_fields, step.is_collated, step._gamma = fields, is_collated, gamma
        return step

    def to_rows(self, schema: Schema | None = None, omit: Collection[str] = ()) -> Rows:
        """This step as one packed row, less the fields `omit`, and in `schema` if one is given."""
        own = self._schema
        if own is None or self.unpacked_fields:
            return Rows.from_arrays(self.to_arrays(omit), schema, self.merged_gamma)
        rows = Rows.from_records(own, (self._record,))
        return rows if schema is own else rows.repack(schema, omit)

    def to_arrays(self, omit: Collection[str] = ()) -> Arrays:
        """Every leaf as a column of one row, in place where it can be."""
        columns = {name: tree_map(one_row, value) for name, value in self.unpacked_fields.items()}
        if self._schema is None:
            return column_arrays({name: column for name, column in columns.items() if name not in omit})
        return Rows.from_records(self._schema, [self._record]).arrays(columns, omit)

    def __getitem__(self, name: str) -> Tree:
        if is_dynamo_compiling() and self._schema is not None:
            return self._traced_fields[name]
        value = self.unpacked_fields.get(name)
        if value is None:
            schema = self._schema
            if schema is None or name not in schema.fields:
                raise KeyError(name)
            if name in schema.array_fields:
                value = torch.from_numpy(schema.array_fields[name].value(self._record))
            else:
                cells = record_cells(schema, self._record) if schema.cell_count else None
                value = schema.column(np.frombuffer(self._record, np.uint8, schema.row_bytes), name, cells)
            self.unpacked_fields[name] = value
        return mark_gamma(value, self.merged_gamma) if name == NEXT_STEP_N else value

    def __getattr__(self, name: str) -> Tree:
        if name.startswith("_") or name not in self:
            raise AttributeError(f"this step has no field {name!r}")
        return self[name]

    def __contains__(self, name: object) -> bool:
        if is_dynamo_compiling():
            return name in self._names()
        return (self._schema is not None and name in self._schema.fields) or name in self.unpacked_fields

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
        standard = {name for name, member in vars(SimpleStep).items() if isinstance(member, StepField)}
        absent = {name for name in standard - set(self) if not hasattr(self, name)}
        return list({*super().__dir__(), *self} - absent)

    def __repr__(self) -> str:
        return display.step_text(dict(self.replace()))

    def __reduce__(self) -> tuple[object, ...]:
        # Packed, since each tensor that left a worker would cost a file descriptor.
        return _unpickle, (*self.to_record(), self.is_collated, device_of(self.unpacked_fields))

    @property
    def merged_gamma(self) -> float | None:
        """The gamma that this row was merged with, or None if it is a single step."""
        return self._gamma if self._schema is None else self._schema.gamma

    @property
    def fields(self) -> tuple[str, ...]:
        """The names of the fields."""
        return tuple(self)

    def replace(self, **fields: Any) -> "SimpleStep":
        """A step with these fields changed or added. The others are copies.

        A new `step_n` moves `next_step_n` along. Adding a `next_step_n` of `step_n + 1` declares a single step, which
        has no gamma.
        """
        unpacked = replaced(self.unpacked_fields, _owned(fields, self._ragged_paths()) if fields else {})
        schema, gamma = self._schema, self.merged_gamma
        if "step_n" in fields or NEXT_STEP_N in fields:
            gamma = settle_span(self, fields, unpacked)
            schema = schema and schema.with_gamma(gamma)
        step = new_step(schema, self._record)
        step.unpacked_fields, step.is_collated = unpacked, self.is_collated
        step._gamma = gamma  # noqa: SLF001
        return step

    def to(self, device: Device, non_blocking: bool = False) -> "SimpleStep":
        """This step on `device`. `non_blocking` is as in `Tensor.to`."""
        return self._with_tensors(move(dict(self), device, non_blocking))

    def pin_memory(self) -> "SimpleStep":
        """This step in page-locked memory."""
        return self._with_tensors(map_tensors(torch.Tensor.pin_memory, dict(self)))

    def _with_tensors(self, fields: dict[str, Tree]) -> "SimpleStep":
        return SimpleStep.from_tensors(fields, self.is_collated, self.merged_gamma)

    def _ragged_paths(self) -> set[FieldPath]:
        """A field that is ragged stays so when it is given another array."""
        paths = {path for path, value in flatten(self.unpacked_fields) if is_marked(value)}
        if self._schema is not None and self._schema.cell_count:
            paths.update(leaf.path for leaf in self._schema.leaves if leaf.is_ragged)
        return paths

    def _names(self) -> Mapping[str, object]:
        if self._schema is None:
            return self.unpacked_fields
        return self._traced_fields if is_dynamo_compiling() else self._schema.fields | self.unpacked_fields


set_step_class(SimpleStep)


def gamma_of(rows: object) -> float | None:
    """That of a step, a batch, or a plain mapping of their fields."""
    if _has_gamma(rows):
        return rows.merged_gamma  # type: ignore[attr-defined]
    return recover_gamma(rows) if isinstance(rows, Mapping) and NEXT_STEP_N in rows else None


def _has_gamma(rows: object) -> bool:
    return hasattr(type(rows), "merged_gamma")


def pack_steps(steps: Sequence[SimpleStep], schema: Schema | None = None, omit: Collection[str] = ()) -> Rows:
    schemas, records = zip(*map(SimpleStep.to_record, steps))
    if len(set(schemas)) == 1:
        return Rows.from_records(schemas[0], records).repack(schema, omit)
    if schema is not None or len({NEXT_STEP_N in own.fields for own in schemas}) > 1:
        return Rows.join([step.to_rows(schema, omit) for step in steps])
    mixed = [{name: value for name, value in step.replace().items() if name not in omit} for step in steps]
    gamma = joint_gamma((own.gamma for own in schemas), "one batch")
    return Rows.from_arrays(row_arrays(mixed), gamma=gamma)  # a field that is 1 here and 0.5 there becomes a float


def replaced(unpacked: Mapping[str, Tree], changes: Mapping[str, Tree]) -> dict[str, Tree]:
    """`unpacked` with these changes. What is kept is copied, just as a field that is still packed will be."""
    return {name: changes[name] if name in changes else clone(unpacked[name]) for name in {**unpacked, **changes}}


def settle_span(rows: Any, changed: Collection[str], unpacked: dict[str, Tree]) -> float | None:
    """For a `replace` of a step's or a batch's counters: keep each row's span in `unpacked`, and return the gamma."""
    gamma: float | None = rows.merged_gamma
    if NEXT_STEP_N not in changed:
        if NEXT_STEP_N in rows and "step_n" in rows:
            start, old_start, old_end = unpacked["step_n"], rows["step_n"], rows[NEXT_STEP_N]
            if _are_counters(start, old_start, old_end):
                unpacked[NEXT_STEP_N] = start + (old_end - old_start).to(start.device)
    elif gamma is not None and NEXT_STEP_N not in rows and ("step_n" in changed or "step_n" in rows):
        start, end = unpacked["step_n"] if "step_n" in changed else rows["step_n"], unpacked[NEXT_STEP_N]
        if _are_counters(start, end) and (end.cpu() - start.cpu() == 1).all():
            return None
    return gamma


def _are_counters(*columns: Tree) -> bool:
    """Whether all are integer tensors of one shape."""
    return all(
        isinstance(column, torch.Tensor) and "int" in str(column.dtype) and column.shape == columns[0].shape
        for column in columns
    )


def _owned(fields: Mapping[str, object], ragged: Collection[FieldPath] = ()) -> dict[str, Tree]:
    leaves: list[tuple[FieldPath, Column]] = []
    for path, value in flatten(fields):
        if isinstance(value, list) and any(isinstance(part, torch.Tensor | Mapping) for part in _telling(value)):
            # A DataLoader hands the tuples of a Tuple space back as lists.
            parts = _owned({str(position): part for position, part in enumerate(value)})
            leaves += flatten(tuple(parts.values()), path)
        else:
            column = as_column(value.copy() if isinstance(value, np.ndarray) else only_row(value), path)
            if path in ragged and isinstance(column, torch.Tensor) and column.ndim:
                column = mark_ragged(column[:])  # a view, so that the caller's tensor is not marked
            leaves.append((path, column))
    return unflatten(leaves)


def _telling(values: list[object]) -> list[object]:
    """The parts of a list that tell whether it was a tuple: the first, or all if that is text."""
    return values if values and isinstance(values[0], str) else values[:1]


def _bits(step: SimpleStep) -> dict[FieldPath, tuple[str, tuple[int, ...], object]]:
    return {path: (dtype, array.shape, raw_bytes(array)) for path, (array, dtype) in step.to_arrays().items()}


def _unpickle(schema: Schema, record: Record, is_collated: bool, device: str) -> SimpleStep:
    # Steps that users have saved with `torch.save` name this function.
    step = SimpleStep.from_record(schema, record)
    step.is_collated = is_collated
    device = loaded_device(device)
    return step if device == "cpu" else step.to(device)
