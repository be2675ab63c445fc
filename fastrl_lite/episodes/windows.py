"""Windows over episodes, and the fold that merges a window into one row: for single steps, batches and sampled rows.

An episode holds its latest rows until they fill a window. It gives its shorter windows at its end, at a gap, when its
env starts the next episode, and at a flush. The loops are in `_core/windows.pyx`.
"""

import functools
import itertools
import struct
import warnings
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fastrl_lite._core.steps import new_step, packed
from fastrl_lite._core.windows import Cutter, Fold, StepFields, StepFolder, list_members, pick_records
from fastrl_lite.data.batch import StepBatch
from fastrl_lite.data.merged import NEXT_STEP_N, check_single_steps
from fastrl_lite.data.rows import Record, Rows
from fastrl_lite.data.schema import Leaf, Schema
from fastrl_lite.data.step import SimpleStep
from fastrl_lite.episodes.foreign import FOLDED, can_merge, foreign_episode_id, missing_fields_error, mixes_episodes
from fastrl_lite.episodes.links import STEP_FIELDS

Window = tuple[SimpleStep, ...]

_FROM_LAST = ("terminated", "truncated", "total_reward")  # and every next_*
_STEP_LEAVES = [Leaf((name,), np.dtype(dtype).name) for name, dtype in STEP_FIELDS.items()]
_STEP_SCHEMA, _STEP_RECORD = Schema.of(_STEP_LEAVES), struct.Struct("=4q2?6x")


class WindowBatch:
    """The windows that a batch released. Iterating gives each as a tuple of steps."""

    def __init__(self, parts: list[Rows], following: np.ndarray, firsts: np.ndarray, lengths: np.ndarray) -> None:
        # Windows overlap, so they are links and not copies: `following[i]` comes after row i. The rows are those
        # held from earlier batches and then the new ones, in two parts, since joining them would copy them all.
        self.parts = parts
        self.following = following
        self.firsts = firsts
        self.lengths = lengths

    def __len__(self) -> int:
        return len(self.firsts)

    def __iter__(self) -> Iterator[Window]:
        steps = iter(self.flatten())
        return (tuple(itertools.islice(steps, length)) for length in self.lengths.tolist())

    def __repr__(self) -> str:
        return f"WindowBatch of {len(self):,} windows"

    def flatten(self) -> StepBatch:
        """The steps of each window in turn."""
        return StepBatch.from_rows(_pick_rows(self.parts, self.members()))

    def members(self) -> np.ndarray:
        """The positions of each window's rows in turn."""
        return list_members(self.following, self.firsts, self.lengths)

    def env_ids(self) -> np.ndarray:
        """The `env_id` of each window."""
        return _column(self.parts, "env_id")[self.firsts]

    def select(self, mask: np.ndarray) -> "WindowBatch":
        """Only some of the windows."""
        return WindowBatch(self.parts, self.following, self.firsts[mask], self.lengths[mask])


def _pick_rows(parts: list[Rows], picks: np.ndarray) -> Rows:
    held, new = parts
    cells = np.concatenate([part.cells for part in parts])[picks] if held.schema.cell_count else None
    return Rows(held.schema, pick_records(held.records, new.records, held.schema.row_bytes, picks), cells)


def _column(parts: list[Rows], name: str) -> np.ndarray:
    return np.concatenate([part.numbers(name, np.int64) for part in parts])


def _join_steps(steps: Iterable[SimpleStep]) -> Rows:
    return Rows.join([step.to_rows() for step in steps])


# Reading where a row lies in its episode


@functools.lru_cache(maxsize=64)
def step_fields(schema: Schema) -> StepFields:
    """The reader of a schema's ids, step numbers and end flags."""
    if _has_standard_dtypes(schema):
        return StepFields(schema.row_bytes, _step_offsets(schema, schema))
    read = schema.reader(*STEP_FIELDS)

    def convert(record: Record) -> bytes:
        *numbers, terminated, truncated = read(record)
        return _STEP_RECORD.pack(*map(int, numbers), terminated, truncated)

    return StepFields(_STEP_SCHEMA.row_bytes, _step_offsets(schema, _STEP_SCHEMA), convert)


def _step_offsets(schema: Schema, layout: Schema) -> list[int | None]:
    return [layout.offsets[layout.positions[name,]] if name in schema.fields else None for name in STEP_FIELDS]


@functools.lru_cache(maxsize=64)
def _has_standard_dtypes(schema: Schema) -> bool:
    return all(leaf in schema.leaves for leaf in _STEP_LEAVES if leaf.path[0] in schema.fields)


def _step_records(rows: Rows) -> np.ndarray:
    """Records in the layout that their `step_fields` reads."""
    if _has_standard_dtypes(rows.schema):
        return rows.records
    converted = Rows.zeros(_STEP_SCHEMA, len(rows))
    for position, (name, dtype) in enumerate(STEP_FIELDS.items()):
        converted.fill_leaf(position, rows.numbers(name, dtype))
    return converted.records


# Cutting


def keeps_step(step: SimpleStep, n: int) -> bool:
    """Whether a skip by `n` keeps this step."""
    schema, record = step.to_record()
    _check_can_skip(schema)
    return step_fields(schema).keeps_step(record, n)


def keeps_rows(rows: Rows, n: int) -> np.ndarray:
    """A mask of the rows that a skip by `n` keeps."""
    _check_can_skip(rows.schema)
    return step_fields(rows.schema).keeps_rows(_step_records(rows), n)


def _check_can_skip(schema: Schema) -> None:
    if "step_n" not in schema.fields:
        raise ValueError("skipping needs the field 'step_n', which these rows lack")


class Windower:
    """Holds the rows of open windows, and gives each window when it is due.

    Args:
        n: The longest window, or the stride of a skip.
        is_sliding: Whether a window starts at every row. Otherwise each ends at a row that a skip keeps.
        envs_keep_order: Whether an env's next episode shows that no more of its last one will come.
        held: What `held` gave.
    """

    def __init__(
        self, n: int, is_sliding: bool, envs_keep_order: bool = True, held: Iterable[SimpleStep | StepBatch] = ()
    ) -> None:
        self._cutter = Cutter(n, is_sliding, envs_keep_order, step_fields)
        self._rows: Rows | None = None  # held in place of the cutter's steps, once a batch has come
        self._has_warned = False
        self.hold(held)

    def __reduce__(self) -> tuple[object, ...]:
        return Windower, (*self.settings, self.held())

    @property
    def settings(self) -> tuple[int, bool, bool]:
        return self._cutter.n, self._cutter.is_sliding, self._cutter.envs_keep_order

    def push_step(self, step: SimpleStep) -> list[Window] | list[WindowBatch]:
        cutter = self._cutter
        windows = cutter.push_step(step)
        if windows is None:
            if self._rows is not None:
                return self.push_rows(step.to_rows())
            windows = self._check_and_push(packed(step))
        if cutter.interleaves:
            self._warn_of_interleaving()
        return windows

    def push_rows(self, new: Rows, is_last: bool = False) -> list[WindowBatch]:
        if steps := self._cutter.held_steps():
            self.hold([StepBatch.from_rows(_join_steps(steps))])
        held = self._rows or Rows.empty(new.schema)
        if new.schema is not held.schema:  # as with another order of fields, or held rows that lack `next_step_n`
            joined = Rows.join([held, new])
            held, new = joined[: len(held)], joined[len(held) :]
        parts, foreign_id = [held, new], self._check_schema(new.schema)
        records = _step_records(held), _step_records(new)
        following, firsts, lengths, still_held = self._cutter.cut_rows(step_fields(new.schema), *records, is_last)
        if foreign_id:
            ids = _column(parts, foreign_id)
            if ((following >= 0) & (ids != ids[following])).any():
                raise missing_fields_error(new.schema)
        if self._cutter.interleaves:
            self._warn_of_interleaving()
        self._rows, self._cutter.schema = None if is_last else _pick_rows(parts, still_held), None
        return [WindowBatch(parts, following, firsts, lengths)] if len(firsts) else []

    def flush(self) -> list[Window] | list[WindowBatch]:
        if self._rows is None:
            return self._cutter.flush_steps()
        return self.push_rows(Rows.empty(self._rows.schema), is_last=True)

    def held(self) -> list[SimpleStep] | list[StepBatch]:
        if self._rows is None:
            return self._cutter.held_steps()
        return [StepBatch.from_rows(self._rows)] if len(self._rows) else []

    def hold(self, items: Iterable[SimpleStep | StepBatch]) -> None:
        """The inverse of `held`."""
        items = list(items)
        self._cutter.hold_steps(item for item in items if isinstance(item, SimpleStep))
        self._rows = next((item.to_rows() for item in items if isinstance(item, StepBatch)), None)
        self._cutter.schema = None

    def _check_schema(self, schema: Schema) -> str | None:
        """Returns the field that stands for a missing `episode_id`, which must not change within a window."""
        if not self._cutter.is_sliding:
            _check_can_skip(schema)
        if self._cutter.n > 1 and mixes_episodes(schema):
            raise missing_fields_error(schema)
        return foreign_episode_id(schema)

    def _check_and_push(self, step: SimpleStep) -> list[Window]:
        """The cutter then takes later steps of this schema at once, unless each needs a check of its own."""
        cutter, (schema, _) = self._cutter, step.to_record()
        foreign_id = self._check_schema(schema)
        if foreign_id and (before := cutter.find_before(step)):
            Windower(*self.settings).push_rows(_join_steps([before, step]))  # raises if it joins two ids
        cutter.schema = schema
        try:
            return cutter.push_step(step) or []
        finally:
            cutter.schema = None if foreign_id else schema

    def _warn_of_interleaving(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "an episode goes on after the next episode_id of its env_id has begun, which cuts its windows short. "
                "Keep rows in order, and give episodes that run side by side different env_ids or none.",
                stacklevel=2,
            )


# Folding. With `merges`, the result carries `gamma`. Without, every window is one row by construction.


def _convert_and_fold(window: Sequence[SimpleStep], gamma: float, merges: bool) -> SimpleStep:
    parts = [_prepare(step.to_rows(), gamma, merges) for step in window]
    try:
        rows = Rows.join(parts)
    except ValueError:  # steps that differ in their dtypes are cast to the first, or refused
        rows = Rows.join([part.repack(parts[0].schema) for part in parts])
    merged = fold_positions(rows, np.arange(len(rows))[None], gamma)
    return new_step(merged.schema.with_gamma(gamma) if merges else merged.schema, merged.to_records()[0])


def fold_windows(windows: WindowBatch, gamma: float, merges: bool) -> Rows:
    """Merge each window of a batch."""
    merges = merges or bool((windows.lengths > 1).any())
    held, new = parts = [_prepare(part, gamma, merges) for part in windows.parts]
    records = _fold_of(new.schema).linked(
        held.records, new.records, windows.following, windows.firsts, windows.lengths, gamma
    )
    cells = None
    if new.schema.cell_count:
        lasts = windows.members()[windows.lengths.cumsum() - 1]
        cells = _fold_cells(new.schema, np.concatenate([part.cells for part in parts]), windows.firsts, lasts)
    return Rows(new.schema.with_gamma(gamma) if merges else new.schema, records, cells)


def fold_positions(rows: Rows, positions: np.ndarray, gamma: float) -> Rows:
    """Merge windows that are given as `int64[windows, n]` positions in `rows`, padded with -1.

    The result has the same fields, and carries `gamma` unless `n` is 1.
    """
    merges = positions.shape[1] > 1
    schema = _folded_schema(rows.schema, gamma, merges)
    if merges and NEXT_STEP_N not in schema.fields:
        check_single_steps(schema.gamma, rows.numbers("discount", np.float64)[positions[positions >= 0]], "merging")
    rows = rows.repack(schema)
    cells = None
    if rows.cells is not None:
        lasts = positions[np.arange(len(positions)), (positions >= 0).sum(axis=1) - 1]
        cells = _fold_cells(schema, rows.cells, positions[:, 0], lasts)
    records = _fold_of(schema).padded(rows.records, positions, gamma)
    return Rows(schema.with_gamma(gamma) if merges else schema, records, cells)


def check_can_fold(schema: Schema, gamma: float) -> None:
    """Raise if the schema shows that its rows cannot be merged with this gamma."""
    _folded_schema(schema, gamma, True)


def check_gamma(merged_gamma: float | None, gamma: float) -> None:
    """Raise if rows that carry `merged_gamma` are about to be summed with another."""
    if merged_gamma is not None and merged_gamma != gamma:
        raise ValueError(
            f"gamma is {gamma} here, but these rows were merged with gamma {merged_gamma}. Use one gamma throughout"
        )


def _prepare(rows: Rows, gamma: float, merges: bool) -> Rows:
    """In the layout of their merged rows, which record their span if they have a `step_n`."""
    schema = _folded_schema(rows.schema, gamma, merges)
    if merges and NEXT_STEP_N not in schema.fields:
        check_single_steps(schema.gamma, rows.numbers("discount", np.float64), "merging")
        if "step_n" in schema.fields:
            schema = Schema.of((*schema.leaves, Leaf((NEXT_STEP_N,), "int64")))
    return rows.repack(schema)


@functools.lru_cache(maxsize=64)
def _folded_schema(given: Schema, gamma: float, merges: bool) -> Schema:
    if not all(name in given.fields for name in FOLDED) or (merges and not can_merge(given)):
        raise missing_fields_error(given)
    check_gamma(given.gamma, gamma)
    leaves = (Leaf(leaf.path, "float32", leaf.shape) if leaf.path[0] in FOLDED else leaf for leaf in given.leaves)
    schema = Schema.of(leaves, given.gamma)
    schema.reader(*FOLDED)  # which refuses a field that is not one number a row
    return schema


@functools.lru_cache(maxsize=64)
def _step_fold(given: Schema, gamma: float, merges: bool) -> tuple[Fold | None, Schema]:
    """The fold, if it can take records of this schema as they are, and the schema of its result."""
    is_ready = _folded_schema(given, gamma, merges) is given and (NEXT_STEP_N in given.fields or not merges)
    return _fold_of(given) if is_ready and not given.cell_count else None, given.with_gamma(gamma) if merges else given


fold_steps = StepFolder(step_fields, _step_fold, _convert_and_fold).fold


@functools.lru_cache(maxsize=64)
def _fold_of(schema: Schema) -> Fold:
    spans: list[tuple[int, bool]] = []
    for position in schema.record_order:
        leaf = schema.leaves[position]
        # A folded field is overwritten anyway, so it may join either kind of span.
        if spans and (leaf.path[0] in FOLDED or spans[-1][1] == _is_from_last(leaf)):
            spans[-1] = spans[-1][0] + leaf.nbytes, spans[-1][1]
        else:
            spans.append((leaf.nbytes, _is_from_last(leaf)))
    spans[-1] = schema.row_bytes - sum(size for size, _ in spans[:-1]), spans[-1][1]  # with the padding
    reward, discount = (schema.offsets[schema.positions[name,]] for name in FOLDED)
    return Fold(schema.row_bytes, reward, discount, spans)


def _fold_cells(schema: Schema, cells: np.ndarray, firsts: np.ndarray, lasts: np.ndarray) -> np.ndarray:
    merged = cells[firsts]
    for position, leaf in enumerate(schema.leaves):
        if leaf.varies and _is_from_last(leaf):
            merged[:, schema.cell_span(position)] = cells[lasts, schema.cell_span(position)]
    return merged


def _is_from_last(leaf: Leaf) -> bool:
    return leaf.path[0] in _FROM_LAST or leaf.name.startswith("next_")
