"""Logs in which a last row has only a state, which is its episode's final observation."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from fastrl_lite.datasets.columns import Parts, columns_of
from fastrl_lite.datasets.episode_tables import FINAL
from fastrl_lite.tables.arrays import ArrayTable, MemoryTable
from fastrl_lite.tables.base import Chunk, DerivedTable, Table, Unreadable, Values


def flag_final_rows(table: Table, fields: dict[str, Parts]) -> Table:
    """The table with `FINAL` set where action and reward are missing, and with something in those rows' gaps."""
    signs = [names[0] for field in ("reward", "action") if (names := columns_of(fields, field))]
    kept = set(columns_of(fields, "state", "episode_id", "episode_n", "env_id"))
    if "next_state" in fields or (isinstance(table, ArrayTable) and not isinstance(table, MemoryTable)):
        return table
    if isinstance(table, MemoryTable):
        masks = [_find_missing(table.columns[name]) for name in signs]
        if len({len(mask) for mask in masks}) > 1 or not (is_final := np.all(masks, axis=0)).any():
            return table
        columns = {name: part if name in kept else _filled(part, is_final) for name, part in table.columns.items()}
        filled = MemoryTable(table.label, columns | {FINAL: is_final})
        filled.lead, filled.declared, filled.gamma = table.lead, table.declared, table.gamma
        return filled
    return _WithFinalRows(table, signs, kept)


class _WithFinalRows(DerivedTable):
    def __init__(self, table: Table, signs: list[str], kept: set[str]) -> None:
        super().__init__(table, [*table.names, FINAL])
        self._signs = signs
        self._kept = kept

    def read(self, names: Sequence[str], start: int = 0, texts: Collection[str] = ()) -> Iterator[Chunk]:
        stored = [name for name in dict.fromkeys([*names, *self._signs]) if name != FINAL]
        before: dict[str, Values] = {}
        for chunk in self.table.read(stored, max(0, start - 1), texts):
            is_final = np.ones(chunk.size, bool)
            for name in self._signs:
                missing = _find_missing(chunk.columns[name])
                is_final &= missing if len(missing) == chunk.size else False
            columns = dict(chunk.columns)
            for name in columns.keys() - self._kept if is_final.any() else ():
                columns[name] = _filled(columns[name], is_final, before.get(name))
            before = columns
            yield chunk._replace(columns=columns | {FINAL: is_final})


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
