"""Diffusion Policy's replay buffer: `data/*` has a row a step, and `meta/episode_ends` the row after each episode."""

import re

from fastrl_lite.datasets.episode_tables import Episodes, Renamed, lengths_from_ends
from fastrl_lite.datasets.layouts.base import Candidate, Layout
from fastrl_lite.tables.arrays import ArrayTable
from fastrl_lite.tables.base import DatasetError, Table

_ENDS = re.compile(r"(?P<root>.*/)?meta[/.]episode_ends")  # an archive may hold the store's own folder


def _open(candidate: Candidate) -> Table | None:
    table = candidate.table
    ends = next(filter(None, map(_ENDS.fullmatch, table.names)), None)
    if ends is None or not isinstance(table, ArrayTable):
        return None
    data = f"{ends['root'] or ''}data"
    steps = Renamed(
        table, {name[len(data) + 1 :]: name for name in table.names if name.startswith((f"{data}/", f"{data}."))}
    )
    if not steps.names:
        raise DatasetError(f"{table.label} has no array in 'data'")
    return Episodes(steps, lengths_from_ends(table, ends[0], table.load(ends[0])))


DIFFUSION_POLICY = Layout("Diffusion Policy", _open, not_observed=(), has_whole_episodes=True)
