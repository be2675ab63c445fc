"""The columns that are copied into rows: their dtypes and shapes, and which cannot be kept."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fastrl_lite.data.dataframe import dataframe_columns
from fastrl_lite.data.display import counted
from fastrl_lite.data.schema import MAX_AXES, MAX_LEAVES, Leaf
from fastrl_lite.data.tree import FieldPath, flatten, label
from fastrl_lite.data.values import NUMPY_DTYPES, cast, common_dtype
from fastrl_lite.datasets.columns import Selection
from fastrl_lite.datasets.layouts import OURS
from fastrl_lite.datasets.matching import ARRAY_FIELDS, Match
from fastrl_lite.datasets.tables.base import MAX_ROW_BYTES, Chunk, Table, Unreadable, Values

# Marks of episodes are not copied, but derived anew.
_MARKS = ("terminated", "truncated", "step_n", "episode_id", "episode_start")
_FLOATS = ("reward", "total_reward", "discount")
_COUNTERS = ("env_id", "proc_id", "episode_n")  # derived, if the columns of these names hold something else


class _Kind(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]


class Field(NamedTuple):
    leaf: Leaf
    selection: Selection
    shapes: tuple[tuple[int, ...], ...]  # of a row of each column
    is_needed: bool

    def read(self, table: Table, chunk: Chunk) -> np.ndarray:
        parts = []
        for name, shape in zip(self.selection.columns, self.shapes):
            values = storable(chunk.columns[name], self.is_needed, shape)
            if isinstance(values, Unreadable):
                raise table.error(chunk, name, values)
            parts.append(self._cast(values, table, chunk, name).reshape(chunk.size, math.prod(shape)))
        joined = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        return joined.reshape(chunk.size, *self.leaf.shape)

    def _cast(self, values: np.ndarray, table: Table, chunk: Chunk, name: str) -> np.ndarray:
        dtype = NUMPY_DTYPES[self.leaf.dtype]
        if values.dtype.kind in "biu" and dtype.kind in "fc":  # may round, as a float does
            return values.astype(dtype)
        if values.dtype.name == self.leaf.dtype:
            return values.astype(dtype, copy=False)
        try:
            return cast(values, values.dtype.name, self.leaf.dtype, self.leaf.path)
        except ValueError:
            row = next(row for row in range(len(values)) if not _fits(values[row : row + 1], self.leaf))
            raise table.error(chunk, name, Unreadable(f"holds a value that is no {self.leaf.dtype}", row)) from None


def storable(values: Values, is_needed: bool, shape: tuple[int, ...] | None = None) -> Values:
    """The values as a field holds them, or why none can. This alone decides that a column is left out."""
    if isinstance(values, Unreadable):
        if is_needed or values.with_nans is None:
            return values
        values = values.with_nans
    if values.dtype.name not in NUMPY_DTYPES:
        return _not_numbers(values)
    if values.ndim - 1 > MAX_AXES:
        return Unreadable(f"is past the limit of {MAX_AXES} axes")
    if shape is not None and values.shape[1:] != shape:
        return Unreadable(f"has shape {values.shape[1:]} here, and {shape} in earlier rows", 0)
    return values


def _not_numbers(values: np.ndarray) -> Unreadable:
    if values.dtype != object:
        return Unreadable("holds text" if values.dtype.kind in "US" else f"holds values of type {values.dtype}")
    cells = values.reshape(len(values), -1)[:, :1].ravel().tolist()
    row = next((row for row, cell in enumerate(cells) if not _is_number(cell)), 0)
    if cells and isinstance(cells[row], str):
        return Unreadable(f"holds the text {cells[row][:30]!r}, not a number", row)
    if cells and isinstance(cells[row], bytes):
        return Unreadable("holds bytes, which are never decoded or unpickled", row)
    return Unreadable("holds other things than numbers", row)


def _is_number(cell: object) -> bool:
    """Or reads as one, as most cells do in a text column with one slip in it."""
    if not isinstance(cell, str):
        return isinstance(cell, int | float)
    try:
        float(cell)
    except ValueError:
        return cell.lower() in ("true", "false")
    return True


def _fits(values: np.ndarray, leaf: Leaf) -> bool:
    try:
        cast(values, values.dtype.name, leaf.dtype, leaf.path)
    except ValueError:
        return False
    return True


class FieldSurvey:
    """Sees the columns of all tables, and then says what the fields are."""

    def __init__(self, match: Match) -> None:
        self.left_out = dict(match.left_out)
        self._match = match
        self._kinds: dict[str, _Kind] = {}
        self._has_dtypes = False
        self._selections = {
            field + suffix: part
            for field, parts in match.fields.items()
            for suffix, part in parts.items()
            if field not in _MARKS
        }
        optional = set(match.columns(*_COUNTERS))
        if match.layout.has_optional_observations and len(match.fields["state"]) > 1:
            optional.update(match.columns("state"))
        self._needed = {name for part in self._selections.values() for name in part.columns} - optional
        self._selections |= {field: Selection((name,)) for field, name in match.extras.items()}
        if len(self._selections) > MAX_LEAVES:
            raise ValueError(f"it is past the limit of {MAX_LEAVES:,} fields. Stack some with names=, or drop= some")

    def list_columns(self) -> list[str]:
        """Those that may still be kept."""
        names = (name for part in self._selections.values() for name in part.columns)
        return [name for name in dict.fromkeys(names) if name not in self.left_out]

    def must_see_whole(self, table: Table, name: str) -> bool:
        """A column that is needed is checked as it is read. Any other has to be known as good before the first row."""
        return table.is_text or not (table.is_uniform or name in self._needed)

    def observe(self, table: Table, chunk: Chunk, names: Iterable[str]) -> None:
        self._has_dtypes |= not table.is_text
        for name in names:
            if name in self.left_out:
                continue
            known = self._kinds.get(name)
            values = storable(chunk.columns[name], name in self._needed, known.shape if known else None)
            if not isinstance(values, Unreadable):
                dtype = values.dtype if known is None else np.result_type(values.dtype, known.dtype)
                self._kinds[name] = _Kind(dtype, values.shape[1:])
            elif name in self._needed:
                raise table.error(chunk, name, values)
            else:
                self.left_out[name] = values.reason

    def list_fields(self) -> list[Field]:
        for field in _COUNTERS:
            name = self._match.column(field)
            kind = self._kinds.get(name or "")
            if name is not None and kind is not None and (kind.dtype.kind not in "iu" or math.prod(kind.shape) != 1):
                self.left_out.setdefault(name, "is not one integer a row")
        kept = {name: part for name, part in self._selections.items() if part.columns[0] not in self.left_out}
        paths = _nest(list(kept))
        fields = {paths[name]: self._field(paths[name], part) for name, part in kept.items()}
        if not any(path[0] == "state" for path in fields):
            name = self._match.columns("state")[0]
            raise ValueError(f"no part of the state can be read: column {name!r} {self.left_out[name]}")
        _pair_states(fields)
        row_bytes = sum(field.leaf.nbytes for field in fields.values())
        if row_bytes > MAX_ROW_BYTES:
            raise ValueError(f"a row of {counted(row_bytes, 'byte')} is past the limit of {MAX_ROW_BYTES:,}")
        return list(fields.values())

    def _field(self, path: FieldPath, selection: Selection) -> Field:
        kinds = [self._kinds[name] for name in selection.columns]
        dtype = np.result_type(*{kind.dtype for kind in kinds}).name
        shape = (sum(math.prod(kind.shape) for kind in kinds),) if selection.is_stacked else kinds[0].shape
        if path[0] in (*_FLOATS, *_COUNTERS):
            if math.prod(shape) != 1:
                raise ValueError(f"column {selection.columns[0]!r} has shape {shape}, but {path[0]!r} is one number")
            shape = ()
            dtype = "float32" if path[0] in _FLOATS else "int64"
        elif path[0] in ARRAY_FIELDS and dtype == "float64" and not self._has_dtypes:
            dtype = "float32"  # as a Python float is everywhere else
        elif path == ("action",) and shape == (1,) and "int" in dtype and self._is_foreign_column(selection):
            shape = ()  # as a Discrete space's
        is_needed = selection.columns[0] in self._needed
        return Field(Leaf(path, dtype, shape), selection, tuple(kind.shape for kind in kinds), is_needed)

    def _is_foreign_column(self, selection: Selection) -> bool:
        is_ours = self._match.layout is OURS and selection.columns == ("action",) and "discount" in self._match.fields
        return not selection.is_stacked and not is_ours


def _nest(names: list[str]) -> dict[str, FieldPath]:
    """Dots nest, by the rule for a DataFrame's columns."""
    if not any("." in name for name in names):
        return {name: (name,) for name in names}
    import pandas as pd  # slow to import

    return {label(path): path for path, _ in flatten(dataframe_columns(pd.DataFrame(columns=names), None))}


def _pair_states(fields: dict[FieldPath, Field]) -> None:
    """Give `state` and a given `next_state` the same dtypes, which text leaves open."""
    states, next_states = (
        {path[1:]: field for path, field in fields.items() if path[0] == name} for name in ("state", "next_state")
    )
    if not next_states:
        return
    if {at: field.leaf.shape for at, field in states.items()} != {at: f.leaf.shape for at, f in next_states.items()}:
        shown = [f"{field.leaf.name} is {field.leaf}" for field in (*states.values(), *next_states.values())]
        raise ValueError(f"'state' and 'next_state' must have the same parts and shapes, but {', '.join(shown)}")
    for at in states:
        twins = states[at], next_states[at]
        dtype = common_dtype({field.leaf.dtype for field in twins})
        for field in twins:
            fields[field.leaf.path] = field._replace(leaf=field.leaf._replace(dtype=dtype))
