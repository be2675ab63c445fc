"""Logs in which a last row has only a state, which is its episode's final observation."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from fastrl_lite.datasets.columns import TIMEOUT_INFO, Parts, columns_of
from fastrl_lite.datasets.episode_tables import FINAL
from fastrl_lite.tables.arrays import ArrayTable, MemoryTable
from fastrl_lite.tables.base import Chunk, DerivedTable, Table, Unreadable, Values


def flag_final_rows(table: Table, fields: dict[str, Parts]) -> Table:
    """The table with `FINAL` set where action and reward are missing, and with the gaps of those rows filled."""
    if "next_state" in fields or (isinstance(table, ArrayTable) and not isinstance(table, MemoryTable)):
        return table
    flagged = _WithFinalRows(table, fields)
    if not isinstance(table, MemoryTable):
        return flagged
    masks = [_find_missing(table.columns[name]) for name in flagged.signs]
    if len({len(mask) for mask in masks}) > 1 or not (is_final := np.all(masks, axis=0)).any():
        return table
    filled = MemoryTable(table.label, flagged.fill(table.columns, is_final, {}))
    filled.lead, filled.declared, filled.gamma = table.lead, table.declared, table.gamma
    return filled


class _WithFinalRows(DerivedTable):
    def __init__(self, table: Table, fields: dict[str, Parts]) -> None:
        super().__init__(table, [*table.names, FINAL])
        self.signs = [names[0] for field in ("reward", "action") if (names := columns_of(fields, field))]
        self._kept = set(columns_of(fields, "state", "episode_id", "episode_n", "env_id"))
        self._flags = set(columns_of(fields, "terminated", "truncated", "done"))
        self._flags.update(name for name in table.names if name.endswith(TIMEOUT_INFO))

    def read(self, names: Sequence[str], start: int = 0, texts: Collection[str] = ()) -> Iterator[Chunk]:
        stored = [name for name in dict.fromkeys([*names, *self.signs]) if name != FINAL]
        columns: dict[str, Values] = {}
        for chunk in self.table.read(stored, max(0, start - 1), texts):
            is_final = np.ones(chunk.size, bool)
            for name in self.signs:
                missing = _find_missing(chunk.columns[name])
                is_final &= missing if len(missing) == chunk.size else False
            columns = self.fill(chunk.columns, is_final, columns)
            yield chunk._replace(columns=columns)

    def fill(self, columns: dict[str, Values], is_final: np.ndarray, before: dict[str, Values]) -> dict[str, Values]:
        """The columns with `FINAL` added and the gaps of final rows filled. `before` is the last chunk's result."""
        filled = columns | {FINAL: is_final}
        for name in columns.keys() - self._kept if is_final.any() else ():
            if name in self._flags:
                filled[name] = _with_unset_flags(columns[name], is_final)
            else:
                filled[name] = _filled(columns[name], is_final, before.get(name))
        return filled


def _with_unset_flags(flags: Values, is_final: np.ndarray) -> Values:
    """A final row may have its episode's end flag, so it must not get that of another row."""
    is_missing = _find_missing(flags)
    if is_missing.all() and is_missing.shape == is_final.shape and is_final.all():
        return np.zeros(len(is_final), bool)
    filled = _filled(flags, is_final)
    if filled is not flags and isinstance(filled, np.ndarray):
        filled[is_missing] = 0
    return filled


def _find_missing(values: Values) -> np.ndarray:
    """pandas has NaN for a missing number, and CSV an empty text."""
    if isinstance(values, Unreadable):
        return np.zeros(0, bool) if values.gaps is None else values.gaps.is_missing
    if values.dtype.kind == "f" and values.ndim:
        return np.asarray(np.isnan(values).all(axis=tuple(range(1, values.ndim))))
    if values.dtype == object and values.ndim == 1:
        return np.array([cell is None or (isinstance(cell, str) and not cell) for cell in values], bool)
    return np.zeros(values.shape[:1] or 0, bool)


def _filled(values: Values, is_final: np.ndarray, before: Values | None = None) -> Values:
    """Final rows get the value of another row, so they have no say in the column's type."""
    if is_final.all() and isinstance(before, np.ndarray):
        return before[-1:].repeat(len(is_final), axis=0)
    is_missing = _find_missing(values)
    if is_missing.shape != is_final.shape or is_missing.all() or not (is_missing & is_final).any():
        return values
    others = np.flatnonzero(is_missing & ~is_final)
    if len(others):
        return values._replace(row=int(others[0])) if isinstance(values, Unreadable) else values
    rows = ((~is_missing).cumsum() - 1).clip(0)
    if isinstance(values, np.ndarray):
        return values[~is_missing][rows]
    return values if values.gaps is None else values.gaps.present[rows]
