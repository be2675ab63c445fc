"""`StepBatch`: many rows, as named columns."""

import functools
import numbers
from collections.abc import Collection, ItemsView, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from fastrl_lite._arguments import check_float
from fastrl_lite._core.rows import unpack_batch
from fastrl_lite.data import columns as ops
from fastrl_lite.data import display
from fastrl_lite.data.arrays import Arrays, column_arrays, joint_leaves, row_count
from fastrl_lite.data.assignment import refuse_assignment
from fastrl_lite.data.merged import NEXT_STEP_N, joint_gamma, mark_gamma
from fastrl_lite.data.padding import check_padding, leaves_to_pad, mask_path, pad_cells, pad_column
from fastrl_lite.data.rows import Rows
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.step import Device, SimpleStep, gamma_of, pack_steps, replaced, settle_span
from fastrl_lite.data.tree import FieldPath, Tree, flatten, pick, tree_map, unflatten

if TYPE_CHECKING:
    import pandas as pd
    from tensordict import TensorDictBase

    from fastrl_lite.buffers import ReplayBuffer

_set_slot = object.__setattr__  # a batch's own is slower, and only adds a message


class _BatchField:
    """A standard field as an attribute. `__getattr__` serves every name, but only after Python has raised an error."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, batch: "StepBatch | None", owner: type) -> Tree:
        if owner is not StepBatch or batch is None:  # a subclass may have its own `__getattr__`, or a mixin
            return getattr(super(StepBatch, owner if batch is None else batch), self._name)
        try:
            return _column(batch, self._name)
        except KeyError:
            raise AttributeError(self._name) from None  # Python goes on to `__getattr__`


class StepBatch:
    """Many rows, as named columns. `batch.state` is a column, `batch[3]` a step, `batch[mask]` a batch.

    It is a torch pytree, and a function that takes one compiles with `torch.compile(fullgraph=True)`.

    Args:
        columns: Tensors, arrays, text or `Ragged` columns by name, which may be nested in dicts and tuples.
        gamma: The one that the rows were merged with. Columns that come from merged rows bring it along.
    """

    # Between pipes and buffers, a batch is nothing but `packed_rows`. A column is unpacked when it is first read;
    # from then on that tensor is the truth, since its reader may write into it. A batch that is made from another
    # copies such tensors, so that it never matters which columns had been read.
    __slots__ = ("_length", "merged_gamma", "packed_rows", "unpacked_fields")
    _length: int
    merged_gamma: float | None  # the gamma that these rows were merged with; None for single steps
    packed_rows: Rows | None
    unpacked_fields: dict[str, Tree]
    _traced_fields = property(unpack_batch)

    state = _BatchField()
    action = _BatchField()
    next_state = _BatchField()
    reward = _BatchField()
    total_reward = _BatchField()
    terminated = _BatchField()
    truncated = _BatchField()
    discount = _BatchField()
    env_id = _BatchField()
    proc_id = _BatchField()
    step_n = _BatchField()
    next_step_n = _BatchField()
    episode_n = _BatchField()
    episode_id = _BatchField()
    image = _BatchField()
    sample_key = _BatchField()
    sample_weight = _BatchField()
    sample_mask = _BatchField()

    def __init__(self, columns: Mapping[str, Any], *, gamma: float | None = None) -> None:
        if not isinstance(columns, Mapping):
            raise TypeError(f"columns must map names to tensors or arrays, not be a {type(columns).__name__}")
        _fill(self, None, *_checked(columns), gamma_of(columns) if gamma is None else check_float("gamma", gamma, 0, 1))

    @classmethod
    def from_rows(cls, rows: Rows, columns: dict[str, Tree] | None = None) -> Self:
        """A batch over packed rows. The tensors of `columns` are added, or stand in for fields; none is checked."""
        batch: Self = object.__new__(cls)
        _fill(batch, rows, columns or {}, len(rows.records), rows.schema.gamma)
        return batch

    @classmethod
    def from_tensors(cls, columns: dict[str, Tree], length: int, gamma: float | None = None) -> Self:
        """A batch of `length` rows that holds the tensors of `columns` unchecked and uncopied, merged with `gamma`."""
        batch: Self = object.__new__(cls)
        _fill(batch, None, columns, length, gamma)
        return batch

    @staticmethod
    def stack(steps: Iterable[Mapping[str, Any]]) -> "StepBatch":
        """A batch with a row for each of `steps`, which are `SimpleStep`s or dicts with the same fields."""
        rows = [step if isinstance(step, SimpleStep) else SimpleStep(step) for step in steps]
        if not rows:
            raise ValueError("steps is empty: there is nothing to stack")
        if all(not row.unpacked_fields or _can_be_packed(row.unpacked_fields) for row in rows):
            return StepBatch.from_rows(pack_steps(rows))
        return StepBatch.cat(_merged_with(row.merged_gamma, tree_map(ops.one_row, dict(row))) for row in rows)

    @staticmethod
    def cat(batches: Iterable["StepBatch"]) -> "StepBatch":
        """Concatenate the rows of `batches`. Their fields, shapes, dtypes and gammas must be alike."""
        parts = list(batches)
        if not parts:
            raise ValueError("batches is empty: there is nothing to concatenate")
        parts = [part for part in parts if part.fields] or parts[:1]  # a store that had nothing gives no fields
        if all(part.packed_rows is not None and not part.unpacked_fields for part in parts):
            return StepBatch.from_rows(Rows.join([part.to_rows() for part in parts]))
        if len({NEXT_STEP_N in part for part in parts}) > 1:
            joined_rows = Rows.join([part.to_rows() for part in parts])
            return StepBatch.from_rows(joined_rows).to(ops.device_of(parts[0].unpacked_fields))
        gamma = joint_gamma((part.merged_gamma for part in parts if len(part)), "one batch")
        leaves = joint_leaves(
            [part.list_leaves() for part in parts], lambda at, leaf: not len(pick(parts[at], leaf.path).values)
        )
        joined = [(leaf.path, ops.concatenate([pick(part, leaf.path) for part in parts])) for leaf in leaves]
        return _merged_with(gamma, ops.for_packing(unflatten(joined)))

    @property
    def fields(self) -> tuple[str, ...]:
        """The names of the columns."""
        self = _traceable(self)
        if self.packed_rows is None:
            return tuple(self.unpacked_fields)
        return tuple({**self.packed_rows.schema.fields, **self.unpacked_fields})

    def keys(self) -> tuple[str, ...]:
        """The names of the columns, so that `dict(batch)` works."""
        return self.fields

    def items(self) -> ItemsView[str, Tree]:
        """The names of the columns, each with its column."""
        return {name: self[name] for name in self.fields}.items()

    def __len__(self) -> int:
        return self._length

    def __contains__(self, name: object) -> bool:
        self = _traceable(self)
        return name in self.unpacked_fields or (self.packed_rows is not None and name in self.packed_rows.schema.fields)

    def __getattr__(self, name: str) -> Tree:
        try:
            if not name.startswith("_"):
                return _column(self, name)
        except KeyError as error:
            raise AttributeError(*error.args) from None
        raise AttributeError(name)

    def __setattr__(self, name: str, value: object) -> None:
        try:
            super().__setattr__(name, value)
        except AttributeError:
            refuse_assignment("batch", self.unpacked_fields, name, value)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            column = _column(self, index)
            return mark_gamma(column, self.merged_gamma) if index == NEXT_STEP_N else column
        if is_dynamo_compiling() and _can_trace_index(self, index):
            return _merged_with(self.merged_gamma, tree_map(lambda column: column[index].clone(), dict(self.items())))
        if isinstance(index, torch.Tensor | np.ndarray | list | range):
            index = _index_array(index)
        if isinstance(index, numbers.Integral) or (isinstance(index, np.ndarray) and not index.ndim):
            return self._step(int(index))
        if isinstance(index, slice) and (index.step or 1) < 0:
            index = np.arange(*index.indices(self._length))  # torch has no negative strides

        select = functools.partial(ops.select, index=index)
        if self.packed_rows is None or isinstance(index, tuple):
            return _merged_with(self.merged_gamma, ops.for_packing(tree_map(select, dict(self))))
        return StepBatch.from_rows(self.packed_rows[index], tree_map(select, self.unpacked_fields))

    def __iter__(self) -> Iterator[SimpleStep]:
        if is_dynamo_compiling():  # whose `dict(batch)` comes here, and would take the steps for pairs
            raise TypeError("a compiled function cannot iterate over a batch: for its columns, use batch.items()")
        rows = self.packed_rows
        if rows is not None and not self.unpacked_fields and rows.records.ndim == 2:
            records = map(np.ndarray.tobytes, rows.records) if rows.cells is None else rows.to_records()
            return (SimpleStep.from_record(rows.schema, record) for record in records)
        columns = {path: ops.rows_in(column) for path, column in flatten(dict(self.replace()))}
        steps = (unflatten(zip(columns, row)) for row in zip(*columns.values()))
        return (SimpleStep.from_tensors(fields, gamma=self.merged_gamma) for fields in steps)

    def __dir__(self) -> list[str]:
        standard = {name for name, member in vars(StepBatch).items() if isinstance(member, _BatchField)}
        absent = {name for name in standard - set(self.fields) if not hasattr(self, name)}
        return list({*super().__dir__(), *self.fields} - absent)

    def __repr__(self) -> str:
        return display.fields_text(self._title(), self.list_leaves(), self[:3])

    def _repr_html_(self) -> str:
        return display.fields_html(self._title(), self.list_leaves(), self[:5])

    def __reduce__(self) -> tuple[object, ...]:
        if not self.fields:
            return StepBatch, ({},)
        # Packed, since each tensor that left a worker would cost a file descriptor.
        rows = self.to_rows()
        packed = (rows.schema, rows.records) if rows.cells is None else (rows.schema, rows.records, rows.cells)
        return _unpickle, (packed, ops.device_of(self.unpacked_fields))

    def replace(self, **columns: Any) -> "StepBatch":
        """A batch with these columns changed or added. The others are copies.

        A new `step_n` moves `next_step_n` along. Adding a `next_step_n` of `step_n + 1` declares single steps, which
        have no gamma.
        """
        given = _merged_with(None, columns)
        if columns and len(given) != self._length:
            raise ValueError(f"field {given.fields[0]!r} has {len(given)} rows, but the batch has {self._length}")
        return self._with(given.unpacked_fields)

    def select(self, *names: str) -> "StepBatch":
        """A batch of only these fields, as copies."""
        self._check_has(names)
        self = _traceable(self)
        rows, unpacked = self.packed_rows, self.unpacked_fields
        columns = {}
        for name in names:
            if rows is None or name in unpacked:
                columns[name] = ops.clone(unpacked[name])
            else:
                columns[name] = rows.column(name)
        return StepBatch.from_tensors(columns, self._length if columns else 0, self.merged_gamma)

    def drop(self, *names: str) -> "StepBatch":
        """A batch of all other fields, as copies."""
        self._check_has(names)
        return self.select(*(name for name in self.fields if name not in names))

    def pad(self, value: float = 0, side: str = "right", *, fields: Iterable[str] | None = None) -> "StepBatch":
        """A batch whose ragged fields are dense, each as wide as its longest row.

        Each gets a bool field `NAME_mask`, true for its real values.

        Args:
            value: What to fill with.
            side: Where the padding goes: "right" or "left".
            fields: The ragged fields to pad. By default, all.
        """
        check_padding(value, side)
        rows, leaves = self.packed_rows, self.list_leaves()
        padded: dict[FieldPath, torch.Tensor] = {}
        for leaf in leaves_to_pad(leaves, fields):
            if rows is None or leaf.path[0] in self.unpacked_fields:
                dense, mask = pad_column(pick(self.unpacked_fields, leaf.path), value, side, leaf.path)
            else:
                dense, mask = pad_cells(rows.leaf(rows.schema.positions[leaf.path]), leaf.dtype, value, side, leaf.path)
            padded[leaf.path] = dense
            padded[mask_path(leaf.path, leaves)] = mask
        # A field is replaced whole, so a nested one needs its other parts too.
        nested = {str(path[0]) for path in padded if len(path) > 1}
        others = dict(flatten(dict(self.select(*nested)))) if nested else {}
        return self._with(unflatten((others | padded).items()))

    def minibatches(
        self,
        size: int | None = None,
        epochs: int = 1,
        *,
        count: int | None = None,
        length: int | None = None,
        cross_episodes: bool = False,
        seed: int | None = None,
    ) -> Iterator["StepBatch"]:
        """Shuffle the rows into minibatches that are as even as can be, with each row once in each epoch.

        Args:
            size: The most rows in a minibatch, or with `length` the most runs.
            epochs: The number of passes over the rows.
            count: In place of `size`, the exact number of minibatches in each epoch. Under `torch.distributed`,
                `length` needs it, since ranks have different numbers of runs.
            length: For a recurrent policy, cut episodes into runs of up to so many consecutive rows. Columns are then
                `[runs, length, ...]`, padded with zeros, and `sample_mask` marks the real rows.
            cross_episodes: Whether a run follows its env (and agent) into the next episode, so that nothing is padded
                if `length` divides each env's rows. `sample_first` then marks the first row of each run and episode.
            seed: Seeds the order, which by default comes from torch's global generator. Each rank has its own order.
        """
        from fastrl_lite.episodes.minibatches import minibatches

        return minibatches(self, size, epochs, count, length, cross_episodes, seed)

    def to(self, device: Device, non_blocking: bool = False) -> "StepBatch":
        """This batch on `device`. `non_blocking` is as in `Tensor.to`."""
        return StepBatch.from_tensors(
            ops.move(dict(self.items()), device, non_blocking), self._length, self.merged_gamma
        )

    def pin_memory(self) -> "StepBatch":
        """This batch in page-locked memory, for quick copies to a GPU."""
        return StepBatch.from_tensors(
            ops.map_tensors(torch.Tensor.pin_memory, dict(self)), len(self), self.merged_gamma
        )

    def to_pandas(self) -> "pd.DataFrame":
        """A DataFrame with a row for each row; nested fields become columns such as `state.pixels`."""
        from fastrl_lite.interop.pandas import to_pandas

        return to_pandas(self)

    def to_tensordict(self, *, layout: str | None = None) -> "TensorDictBase":
        """A TensorDict of the same columns, with nested keys.

        `layout="torchrl"` gives the keys that TorchRL's losses read: `observation`, `action`, `next` and
        `steps_to_next_obs`. Their targets are then right for merged rows and at a time limit.
        """
        from fastrl_lite.interop.torchrl import to_tensordict

        return to_tensordict(self, layout)

    @staticmethod
    def from_tensordict(td: "TensorDictBase", *, layout: str | None = None) -> "StepBatch":
        """A batch of the TensorDict `td`: the inverse of `to_tensordict`.

        `layout="torchrl"` makes standard rows of a TorchRL collector's batch. Convert each batch in turn, in one
        process: an episode goes on from where the batch before it stopped.
        """
        from fastrl_lite.interop.torchrl import from_tensordict

        return from_tensordict(td, layout)

    def to_store(self, **options: Any) -> "ReplayBuffer":
        """Upload these rows to a server; see `ReplayBuffer.to_store` for the options."""
        from fastrl_lite.buffers.upload import upload_batch

        return upload_batch(self, **options)

    def to_rows(self, schema: Schema | None = None, omit: Collection[str] = ()) -> Rows:
        """These rows packed, less the fields `omit`, and in `schema` if one is given."""
        rows = self.packed_rows
        if rows is not None and rows.records.ndim == 2 and all(name in omit for name in self.unpacked_fields):
            return rows.repack(schema, omit)
        return Rows.from_arrays(self.to_arrays(omit), schema, self.merged_gamma)

    def to_arrays(self, omit: Collection[str] = ()) -> Arrays:
        """Each leaf's NumPy array and dtype name, by path, less the fields `omit`. Memory is shared where it can be."""
        unpacked = ops.for_packing({name: column for name, column in self.unpacked_fields.items() if name not in omit})
        return column_arrays(unpacked) if self.packed_rows is None else self.packed_rows.arrays(unpacked, omit)

    def list_leaves(self) -> tuple[Leaf, ...]:
        """The path, dtype and shape of every array in a row. Nothing is unpacked or moved for it."""
        rows = self.packed_rows
        leaves: list[Leaf] = []
        for name in self.fields:
            if rows is None or name in self.unpacked_fields:
                leaves += [ops.leaf_of(column, path) for path, column in flatten(self.unpacked_fields[name], (name,))]
            else:
                sequence_axis = rows.records.shape[1:-1]
                for position in rows.schema.fields[name]:
                    leaf = rows.schema.leaves[position]
                    leaves.append(leaf._replace(shape=sequence_axis + leaf.shape) if sequence_axis else leaf)
        return tuple(leaves)

    def _check_has(self, names: Iterable[str]) -> None:
        for name in names:
            if not isinstance(name, str):
                raise TypeError(f"give each field's name as an argument of its own, not {name!r}")
            if name not in self:
                raise _no_such_field(self, name)

    def _with(self, columns: dict[str, Tree]) -> "StepBatch":
        self = _traceable(self)
        unpacked = replaced(self.unpacked_fields, columns)
        gamma = self.merged_gamma
        if "step_n" in columns or NEXT_STEP_N in columns:
            gamma = settle_span(self, columns, unpacked)
        if self.packed_rows is None:
            return StepBatch.from_tensors(unpacked, self._length, gamma)
        return StepBatch.from_rows(self.packed_rows.with_gamma(gamma), unpacked)

    def _title(self) -> str:
        return f"StepBatch of {display.counted(self._length, 'row')}"

    def _step(self, position: int) -> SimpleStep:
        if not -self._length <= position < self._length:
            raise IndexError(f"row {position} is outside a batch of {self._length}")
        start = position % self._length
        return next(iter(self[start : start + 1]))


# These two are not methods, since `__getattr__` makes those slow to look up, and sampling is timed by them.


def _fill(batch: StepBatch, rows: Rows | None, unpacked: dict[str, Tree], length: int, gamma: float | None) -> None:
    _set_slot(batch, "merged_gamma", gamma)
    _set_slot(batch, "packed_rows", rows)
    _set_slot(batch, "unpacked_fields", unpacked)
    _set_slot(batch, "_length", length)


def _column(batch: StepBatch, name: str) -> Tree:
    unpacked = (_traceable(batch) if is_dynamo_compiling() else batch).unpacked_fields
    if name in unpacked:
        return unpacked[name]
    rows = batch.packed_rows
    if rows is None or name not in rows.schema.fields:
        raise _no_such_field(batch, name)
    column = unpacked[name] = rows.schema.column(rows.records, name, rows.cells)
    return column


def _traceable(batch: StepBatch) -> StepBatch:
    """Under `torch.compile`, a batch of the same tensors with nothing packed. Otherwise the batch itself."""
    if not is_dynamo_compiling() or batch.packed_rows is None:
        return batch
    return StepBatch.from_tensors(batch._traced_fields, len(batch), batch.merged_gamma)  # noqa: SLF001


def _can_trace_index(batch: StepBatch, index: object) -> bool:
    """Whether `batch[index]` is a batch that plain tensor indexing gives."""
    if isinstance(index, slice):
        gives_rows = (index.step or 1) > 0
    else:
        gives_rows = isinstance(index, tuple) or (isinstance(index, torch.Tensor) and index.ndim > 0)
    return gives_rows and all(isinstance(column, torch.Tensor) for _, column in flatten(dict(batch.items())))


def _merged_with(gamma: float | None, columns: dict[str, Tree]) -> StepBatch:
    return StepBatch.from_tensors(*_checked(columns), gamma)


def _checked(columns: Mapping[str, Any]) -> tuple[dict[str, Tree], int]:
    """The columns as a batch holds them, and their length."""
    leaves = {path: ops.as_column(value, path) for path, value in flatten(columns)}
    length = row_count({path: ops.shape_of(column) for path, column in leaves.items()}) if leaves else 0
    return unflatten(leaves.items()), length


def _no_such_field(batch: StepBatch, name: str) -> KeyError:
    return KeyError(f"this batch has no field {name!r}; it has {', '.join(batch.fields) or 'none'}")


def _index_array(index: torch.Tensor | np.ndarray | list[int] | range) -> np.ndarray:
    array = np.array(index.numpy(force=True) if isinstance(index, torch.Tensor) else index, order="C")
    return array if array.size or array.dtype == bool else array.astype(np.int64)  # NumPy reads [] as floats


def _can_be_packed(values: dict[str, Tree]) -> bool:
    """Whether packing would lose neither a device nor a gradient."""
    return all(tensor.is_cpu and not tensor.requires_grad for tensor in ops.tensors_in(values))


def _unpickle(packed: tuple[Schema, np.ndarray] | tuple[Schema, np.ndarray, np.ndarray], device: str) -> StepBatch:
    # Batches that users have saved with `torch.save` name this function.
    batch = StepBatch.from_rows(Rows(*packed))
    device = ops.loaded_device(device)
    return batch if device == "cpu" else batch.to(device)
