"""Finding padding that no mask marks: rows at an end that no env can have given."""

from collections.abc import Sequence

import numpy as np

from fastrl_lite.datasets.columns import Parts, columns_of
from fastrl_lite.datasets.episode_tables import Episodes
from fastrl_lite.tables.arrays import ArrayTable, Header
from fastrl_lite.tables.base import DatasetError, Table

_FILL_VALUES = (0, -1)  # and NaN
_FIRST_ROWS = 100  # enough to tell continuous states from discrete ones


def check_no_unwritten_rows(table: Table, fields: dict[str, Parts]) -> None:
    """Refuse arrays whose last rows are 0 in every column: a preallocated buffer, saved before it was full."""
    if not isinstance(table, ArrayTable) or isinstance(table, Episodes):
        return
    lead = table.headers[table.lead]
    count = lead.shape[0] if isinstance(lead, Header) else 0
    headers = {name: header for name, header in table.headers.items() if isinstance(header, Header)}
    names = [name for name, header in headers.items() if header.shape[0] == count and header.dtype.kind in "biuf"]
    states = [name for name in columns_of(fields, "state") if name in names]
    if count < 3 or table.lead not in names or not states:
        return

    def load(name: str, rows: slice) -> np.ndarray:
        with table.open_arrays([name]) as arrays:
            return arrays[name][rows]

    if any(load(name, slice(count - 2, count)).any() for name in sorted(names, key=states.__contains__)):
        return
    # A discrete state may well stay at 0, if it is a single number or if the env starts there.
    starts = [load(name, slice(0, _FIRST_ROWS)) for name in states]
    first = np.concatenate([start[0].ravel() for start in starts])
    if any(map(_is_continuous, starts)) or (len(first) > 1 and first.any()):
        raise DatasetError(
            f"{table.label} ends in rows that are 0 in every column, as a buffer does that was saved before it was "
            "full. Cut them off. If they are steps, set an end flag on the last, and give it in names="
        )


def find_padded_episode(
    table: ArrayTable, states: Sequence[str], actions: np.ndarray, rewards: np.ndarray, is_known_whole: np.ndarray
) -> int | None:
    """The first episode of `[episodes, steps, ...]` arrays that ends in fill values, or in copies of its last step."""
    actions = actions.reshape(*rewards.shape, -1)
    is_filled = _is_fill(actions[:, -1]) & _is_fill(rewards[:, -1:])
    is_copied = (_is_fill(actions[:, -1]) | (actions[:, -1] == actions[:, -2]).all(axis=1)) & (
        _is_fill(rewards[:, -1:]) | (rewards[:, -1] == rewards[:, -2])
    )
    with table.open_arrays(states) as opened:
        arrays = [opened[name] for name in states]
        for episode in np.flatnonzero(is_copied & ~is_known_whole).tolist() if states else ():
            parts = [array[episode : episode + 1][0] for array in arrays]
            first, *last = (np.concatenate([part[step].ravel() for part in parts]) for step in (0, -2, -1))
            # A discrete state may well be 0, or stay as it is.
            is_continuous = _is_continuous(np.concatenate([first, *last]))
            is_fill = is_filled[episode] and _is_fill(last[1]) and (len(first) > 1 or is_continuous)
            is_copy = is_continuous and np.array_equal(last[0], last[1])
            if (is_fill or is_copy) and not np.array_equal(first, last[1], equal_nan=True):
                return int(episode)
    return None


def _is_continuous(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and bool((values > np.floor(values)).any())


def _is_fill(values: np.ndarray) -> np.ndarray:
    """Whether each vector along the last axis is one fill value throughout."""
    return np.any([np.isnan(values).all(axis=-1), *((values == fill).all(axis=-1) for fill in _FILL_VALUES)], axis=0)
