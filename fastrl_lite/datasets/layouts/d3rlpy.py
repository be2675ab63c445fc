"""d3rlpy's HDF5 files. An end that is not terminal is a time limit."""

import re

from fastrl_lite.datasets.episode_tables import join_episodes
from fastrl_lite.datasets.layouts.base import Candidate, Layout, known_by
from fastrl_lite.tables.arrays import ArrayTable
from fastrl_lite.tables.base import DatasetError, Table

_OF_AN_EPISODE = re.compile(r"(?P<name>[a-z_]+)_(?P<episode>\d+)(_(?P<part>\d+))?")  # a part of a Tuple observation


def _open_episodes(candidate: Candidate) -> Table | None:
    table = candidate.table
    if not isinstance(table, ArrayTable) or not {"actions_0", "terminated_0"} <= table.headers.keys():
        return None
    episodes: dict[int, dict[str, str]] = {}
    for name in table.names:
        if match := _OF_AN_EPISODE.fullmatch(name):
            column = match["name"] if match["part"] is None else f"{match['name']}/{match['part']}"
            episodes.setdefault(int(match["episode"]), {})[column] = name
    if "num_episodes" in table.headers and table.load_values(["num_episodes"]).item() != len(episodes):
        raise DatasetError(f"{table.label} has {len(episodes):,} episodes, and its 'num_episodes' says otherwise")
    in_order = [episodes[number] for number in sorted(episodes)]
    return join_episodes(table, in_order, candidate.names, flags=["terminated"])


D3RLPY_1 = Layout(
    "d3rlpy 1",
    known_by("observations", "actions", "episode_terminals"),
    {"done": "episode_terminals"},
    markers=("discrete_action", "version", "create_mask", "mask_size"),
    records_ends=True,
)
D3RLPY_2 = Layout("d3rlpy 2", _open_episodes, records_ends=True, has_whole_episodes=True)
