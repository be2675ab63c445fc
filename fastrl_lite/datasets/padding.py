"""Finding padding that no mask marks: rows at an end that no env can have given."""

from collections.abc import Sequence

import numpy as np

from fastrl_lite.datasets.columns import Parts, columns_of
from fastrl_lite.datasets.episode_tables import Episodes
from fastrl_lite.tables.arrays import ArrayTable, Header
from fastrl_lite.tables.base import DatasetError, Table

_FILL_VALUES = (0, -1)  # and NaN


def check_no_unwritten_rows(table: Table, fields: dict[str, Parts]) -> None:
    """A preallocated buffer that was saved before it was full ends in rows that are 0 in every column."""
    if not isinstance(table, ArrayTable) or isinstance(table, Episodes):
        return
    lead = table.headers[table.lead]
    count = lead.shape[0] if isinstance(lead, Header) else 0
    headers = {name: header for name, header in table.headers.items() if isinstance(header, Header)}
    names = [name for name, header in headers.items() if header.shape[0] == count and header.dtype.kind in "biuf"]
    states = [name for name in columns_of(fields, "state") if name in names]
    if count < 3 or table.lead not in names or sum(np.prod(headers[name].shape[1:]) for name in states) < 2:
        return

    def are_zero(name: str, rows: slice) -> bool:
        with table.open_arrays([name]) as arrays:
            return not arrays[name][rows].any()

    ends_in_zeros = all(are_zero(name, slice(count - 2, count)) for name in sorted(names, key=states.__contains__))
    if ends_in_zeros and not all(are_zero(name, slice(1)) for name in states):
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
            is_continuous = first.dtype.kind == "f" and bool((np.concatenate([first, *last]) % 1 > 0).any())
            is_fill = is_filled[episode] and _is_fill(last[1]) and (len(first) > 1 or is_continuous)
            is_copy = is_continuous and np.array_equal(last[0], last[1])
            if (is_fill or is_copy) and not np.array_equal(first, last[1], equal_nan=True):
                return int(episode)
    return None


def _is_fill(values: np.ndarray) -> np.ndarray:
    """Along the last axis."""
    return np.any([np.isnan(values).all(axis=-1), *((values == fill).all(axis=-1) for fill in _FILL_VALUES)], axis=0)
