"""The columns that are copied into rows: their dtypes and shapes, and which cannot be kept."""

import math
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from fastrl_lite.data.cells import TEXT, checked_cells, item_of, text_cells
from fastrl_lite.data.dataframe import dataframe_columns
from fastrl_lite.data.display import counted
from fastrl_lite.data.schema import MAX_LEAVES, Leaf
from fastrl_lite.data.tree import MAX_DEPTH, FieldPath, flatten, label
from fastrl_lite.data.values import NUMPY_DTYPES, cast, common_dtype, widened_dtype
from fastrl_lite.datasets.columns import Selection
from fastrl_lite.datasets.matching import ARRAY_FIELDS, Match
from fastrl_lite.tables.base import MAX_ROW_BYTES, Chunk, DatasetError, Table, Unreadable, Values
from fastrl_lite.tables.inference import (
    Kind,
    join_kinds,
    kind_of,
    number_kind,
    numbers_in,
    picture_kind,
    why_not_numbers,
)
from fastrl_lite.tables.pictures import PictureDecoder

_NAMES_SHOWN = 8
# Marks of episodes are not copied, but derived anew.
_MARKS = ("terminated", "truncated", "step_n", "next_step_n", "episode_id", "episode_start", "done")
_FLOATS = ("reward", "total_reward", "discount")
_COUNTERS = ("env_id", "proc_id", "episode_n")  # derived, if the columns of these names hold something else
# Numbers as people and programs write them, where our parsers do not: 0,5 or [1. 2.] or {'x': np.float32(1)}.
_LABELS = re.compile(r"""\b(array|tensor|(np|torch)\.\w+|(dtype|device|shape)=[\w.:']*)|(["'])[^"']*\4:""")
_WORDS = re.compile(r"\b(true|false|nan|inf)\b|(?<=[\d.])e[+-]?\d", re.IGNORECASE)
_FIGURES = re.compile(r"[\s\d.,;+\-\N{MINUS SIGN}%$€£'\[\](){}]+")
_DATE = re.compile(r"\d-\d")
_START_LENGTH = 200  # of a cell, which is enough to tell


class Field(NamedTuple):
    leaf: Leaf
    selection: Selection
    shapes: tuple[tuple[int, ...], ...]  # of a row of each column
    is_needed: bool
    is_picture: bool = False

    def decode(self, table: Table, chunk: Chunk, decoder: PictureDecoder, may_scale: bool) -> np.ndarray:
        (name,) = self.selection.columns
        cells = table.checked(chunk, name, chunk.columns[name])
        return table.checked(chunk, name, decoder.decode(cells, self.leaf.shape, may_scale))

    def read(self, table: Table, chunk: Chunk) -> np.ndarray:
        if self.leaf.varies:
            return self._read_cells(table, chunk, self.selection.columns[0])
        parts = []
        for name, shape in zip(self.selection.columns, self.shapes):
            values = table.checked(chunk, name, numbers_in(chunk.columns[name], self.is_needed, shape))
            parts.append(self._cast(values, table, chunk, name).reshape(chunk.size, math.prod(shape)))
        joined = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        return joined.reshape(chunk.size, *self.leaf.shape)

    def _read_cells(self, table: Table, chunk: Chunk, name: str) -> np.ndarray:
        values = table.checked(chunk, name, chunk.columns[name])
        try:
            if self.leaf.dtype == TEXT:
                return text_cells(values, self.leaf.path)
            item = item_of(self.leaf.dtype)
            cells = [row.reshape(len(row), *item.shape).astype(item.dtype).tobytes() for row in values]
            return checked_cells(cells, (chunk.size,), self.leaf.path)
        except (TypeError, ValueError) as error:
            raise table.error(chunk, name, Unreadable(f"cannot be read, counting from there: {error}")) from None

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


def _fits(values: np.ndarray, leaf: Leaf) -> bool:
    try:
        cast(values, values.dtype.name, leaf.dtype, leaf.path)
    except ValueError:
        return False
    return True


def _looks_like_numbers(text: str) -> bool:
    start = text if len(text) <= _START_LENGTH else text[:_START_LENGTH].rsplit(" ", 1)[0]
    figures = _WORDS.sub("0", _LABELS.sub("", start))
    return bool(_FIGURES.fullmatch(figures) and any(map(str.isdigit, figures)) and not _DATE.search(figures))


class _NumberLikeCells:
    """Counts the cells of a whole column that look like numbers, so that misspelled ones do not pass for text."""

    def __init__(self) -> None:
        self.first_text: DatasetError | None = None  # what to raise if the column has to be numbers
        self._cells = self._like_numbers = 0

    def count(self, values: Values) -> None:
        if not isinstance(values, np.ndarray):
            return
        if values.dtype.kind not in "OUT" or not values.size or not isinstance(values.flat[0], str):
            self._cells += len(values)
            self._like_numbers += len(values)
        else:
            texts = [text for text in values.flat if text.strip()]
            self._cells += len(texts)
            self._like_numbers += sum(map(_looks_like_numbers, texts))

    @property
    def are_half(self) -> bool:
        return 0 < self._cells <= 2 * self._like_numbers


class FieldSurvey:
    """Infers each field's dtype and shape: `observe` takes the chunks of all tables, `list_fields` gives them."""

    def __init__(self, match: Match, dtype: str | None, image_size: tuple[int, int] | None) -> None:
        self._dtype, self._image_size = dtype, image_size
        self.left_out = dict(match.left_out)
        self._match = match
        self._kinds: dict[str, Kind] = {}
        self._number_like: dict[str, _NumberLikeCells] = {}
        self._has_dtypes = False
        self._selections = {
            field + suffix: part
            for field, parts in match.fields.items()
            for suffix, part in parts.items()
            if field not in _MARKS
        }
        optional = set(match.columns(*_COUNTERS))
        self._needed = {name for part in self._selections.values() for name in part.columns} - optional
        self._selections |= {field: Selection((name,)) for field, name in match.extras.items()}
        if len(self._selections) > MAX_LEAVES:
            raise ValueError(f"it is past the limit of {MAX_LEAVES:,} fields. Stack some with names=, or drop= some")
        if deep := next((name for name in self._selections if name.count(".") >= MAX_DEPTH), None):
            raise ValueError(
                f"by its dots, column {deep[:60]!r} is nested more than {MAX_DEPTH} deep. Name it in drop="
            )
        self._extras, self._of_numbers = self._sort_columns()

    def _sort_columns(self) -> tuple[set[str], set[str]]:
        """The columns of extras, which may be of any kind, and the columns that must be numbers of one shape."""
        extras: set[str] = set()
        of_numbers: set[str] = set()
        for field, selection in self._selections.items():
            top = field.partition(".")[0]
            is_encoded = top in ARRAY_FIELDS and self._match.layout.has_encoded_states
            if selection.is_stacked or top in (*_FLOATS, *_COUNTERS) or is_encoded:
                of_numbers.update(selection.columns)
            elif top not in ARRAY_FIELDS:
                extras.update(selection.columns)
        return extras, of_numbers

    def list_columns(self) -> list[str]:
        """The columns to copy that have not been left out so far."""
        names = (name for part in self._selections.values() for name in part.columns)
        return [name for name in dict.fromkeys(names) if name not in self.left_out]

    def must_see_whole(self, table: Table, name: str) -> bool:
        """Whether the survey reads all of a column: text needs it for a dtype, and a bad extra must show up front."""
        return table.is_text or not (table.is_uniform(name) or name in self._needed)

    def observe(self, table: Table, chunk: Chunk, names: Iterable[str]) -> None:
        self._has_dtypes |= not table.is_text
        for name in names:
            if name in self.left_out:
                continue
            kind = self._kind_so_far(table, chunk, name)
            if not isinstance(kind, Unreadable):
                self._kinds[name] = kind
                self._count_number_like(table, chunk, name)
            elif name in self._needed:
                raise table.error(chunk, name, kind)
            else:
                self.left_out[name] = kind.reason

    def _kind_so_far(self, table: Table, chunk: Chunk, name: str) -> Kind | Unreadable:
        """The column's kind with this chunk included. If it is `Unreadable`, an extra is left out."""
        values, is_needed = chunk.columns[name], name in self._needed
        known = self._kinds.get(name)
        if known is not None and (known.is_picture or (table.keeps_numbers_as_written and known == Kind(TEXT, ()))):
            return known  # whatever these cells look like
        if name in self._of_numbers:
            kind = number_kind(values, is_needed, not table.is_text)
        else:
            kind = picture_kind(values) or kind_of(values, is_needed, not table.is_text)
        if isinstance(kind, Unreadable):
            return kind
        if (declared := table.declared.get(name, TEXT)) != TEXT:
            return Kind(widened_dtype(item_of(declared).dtype), item_of(declared).shape, is_ragged=True)
        is_extra = name in self._extras
        if kind.is_ragged and not is_extra and isinstance(values, np.ndarray):  # never guessed of a state or an action
            return why_not_numbers(values)
        if known is None:
            return kind
        return join_kinds(known, kind, is_extra, table.keeps_numbers_as_written)

    def _count_number_like(self, table: Table, chunk: Chunk, name: str) -> None:
        """An extra's strings are meant as such, unless the file has no other way to write a number."""
        if (
            name in table.declared
            or name in self._of_numbers
            or (name in self._extras and not table.keeps_numbers_as_written)
        ):
            return
        values, cells = chunk.columns[name], self._number_like.setdefault(name, _NumberLikeCells())
        cells.count(values)
        is_text = isinstance(values, np.ndarray) and values.dtype == object and self._kinds[name].dtype == TEXT
        if is_text and table.is_text and name not in self._extras and cells.first_text is None:
            cells.first_text = table.error(chunk, name, why_not_numbers(np.asarray(values)))

    def _list_number_like_texts(self) -> list[str]:
        """The columns of text of which half looks like numbers."""
        texts = (name for name in self._number_like if self._kinds[name].dtype == TEXT and name not in self.left_out)
        return [name for name in texts if self._number_like[name].are_half]

    def list_notes(self) -> list[str]:
        """For the warning: the columns that were kept as text, though they look like numbers."""
        names = ", ".join(map(repr, self._list_number_like_texts()[:_NAMES_SHOWN]))
        return [f"kept {names} as text, though half or more looks like numbers"] if names else []

    def list_fields(self) -> list[Field]:
        for column in self._list_number_like_texts():
            if error := self._number_like[column].first_text:
                raise error
        for field in _COUNTERS:
            name = self._match.column(field)
            kind = self._kinds.get(name or "")
            if name is not None and kind is not None and ("int" not in str(kind.dtype) or math.prod(kind.shape) != 1):
                self.left_out.setdefault(name, "is not one integer a row")
        kept = {name: part for name, part in self._selections.items() if part.columns[0] not in self.left_out}
        paths = _nest(list(kept))
        fields = {paths[name]: self._field(paths[name], part) for name, part in kept.items()}
        _pair_states(fields)
        self._check_image_size(fields.values())
        row_bytes = sum(field.leaf.nbytes for field in fields.values())
        if row_bytes > MAX_ROW_BYTES:
            raise ValueError(f"a row of {counted(row_bytes, 'byte')} is past the limit of {MAX_ROW_BYTES:,}")
        return list(fields.values())

    def _check_image_size(self, fields: Collection[Field]) -> None:
        raw = [field for field in fields if len(field.leaf.shape) == 3]
        if self._image_size and raw and not any(field.is_picture for field in fields):
            raise ValueError(
                f"image_size= scales videos and encoded pictures, but column {raw[0].selection.columns[0]!r} is a "
                "plain array, which is kept as it is. Leave image_size out"
            )

    def _field(self, path: FieldPath, selection: Selection) -> Field:
        kinds = [self._kinds[name] for name in selection.columns]
        is_needed = selection.columns[0] in self._needed
        if kinds[0].varies:
            (kind,) = kinds
            leaf = Leaf(path, kind.dtype_name(label(path)), () if kind.is_ragged else kind.shape)
            return Field(leaf, selection, (), is_needed)
        if kinds[0].is_picture:
            size = self._image_size or kinds[0].shape[1:]
            return Field(Leaf(path, "uint8", (3, *size)), selection, (), is_needed, is_picture=True)
        dtype = np.result_type(*{str(kind.dtype) for kind in kinds}).name
        shape = (sum(math.prod(kind.shape) for kind in kinds),) if selection.is_stacked else kinds[0].shape
        if path[0] in (*_FLOATS, *_COUNTERS):
            if math.prod(shape) != 1:
                raise ValueError(f"column {selection.columns[0]!r} has shape {shape}, but {path[0]!r} is one number")
            shape = ()
            dtype = "float32" if path[0] in _FLOATS else "int64"
        elif path[0] in ("state", "next_state") and "float" in dtype and self._dtype is not None:
            dtype = self._dtype
        elif path[0] in ARRAY_FIELDS and dtype == "float64" and not self._has_dtypes:
            dtype = Kind(dtype, shape, is_wide=any(kind.is_wide for kind in kinds)).untyped_dtype
        elif path == ("action",) and shape == (1,) and "int" in dtype and self._is_foreign_column(selection):
            shape = ()  # as a Discrete space's
        return Field(Leaf(path, dtype, shape), selection, tuple(kind.shape for kind in kinds), is_needed)

    def _is_foreign_column(self, selection: Selection) -> bool:
        is_ours = selection.columns == ("action",) and "discount" in self._match.fields
        return not selection.is_stacked and not is_ours


def _nest(names: list[str]) -> dict[str, FieldPath]:
    """Dots nest, by the rule for a DataFrame's columns."""
    if not any("." in name for name in names):
        return {name: (name,) for name in names}
    import pandas as pd  # slow to import

    return {label(path): path for path, _ in flatten(dataframe_columns(pd.DataFrame(columns=names), None))}


def _forms(fields: dict[FieldPath, Field]) -> dict[FieldPath, tuple[tuple[int, ...], str | None]]:
    """All but the dtypes of numbers."""
    return {at: (field.leaf.shape, field.leaf.dtype if field.leaf.varies else None) for at, field in fields.items()}


def _pair_states(fields: dict[FieldPath, Field]) -> None:
    """Give `state` and a given `next_state` the same dtypes, which text leaves open."""
    states, next_states = (
        {path[1:]: field for path, field in fields.items() if path[0] == name} for name in ("state", "next_state")
    )
    if not next_states:
        return
    if _forms(states) != _forms(next_states):
        shown = [f"{field.leaf.name} is {field.leaf}" for field in (*states.values(), *next_states.values())]
        raise ValueError(f"'state' and 'next_state' must have the same parts and shapes, but {', '.join(shown)}")
    for at in states:
        twins = states[at], next_states[at]
        dtype = common_dtype({field.leaf.dtype for field in twins})
        for field in twins:
            fields[field.leaf.path] = field._replace(leaf=field.leaf._replace(dtype=dtype))
