"""HDF5 with a group for each episode: robomimic, LIBERO and Isaac Lab, and ManiSkill."""

import functools
import re

from fastrl_lite.datasets.episode_tables import join_episodes
from fastrl_lite.datasets.layouts.base import Candidate, Layout
from fastrl_lite.tables.arrays import ArrayTable
from fastrl_lite.tables.base import DatasetError, Table


def _open_groups(pattern: re.Pattern[str], candidate: Candidate) -> Table | None:
    table = candidate.table
    if not isinstance(table, ArrayTable):
        return None
    episodes: dict[int, dict[str, str]] = {}
    for name in table.names:
        if match := pattern.match(name):
            episodes.setdefault(int(match[1]), {})[name[match.end() :]] = name
    in_order = [episodes[number] for number in sorted(episodes)]
    if not in_order:
        return None
    groups = {re.split(r"[/.]", name)[0] for name in in_order[0]}
    is_named = any(field.partition(".")[0] == "state" for field in candidate.names)
    if {"initial_state", "states"} <= groups and "obs" not in groups and not is_named:
        raise DatasetError(
            f"{table.label} has no 'obs', and Isaac Lab records 'states' after each action, not before it. Record "
            "observations too, or give names={'state': 'states'} if these are from before"
        )
    return join_episodes(table, in_order, candidate.names)


# `dones` marks success, from the first row that has it, and the demonstration goes on.
ROBOMIMIC = Layout(
    "robomimic",
    functools.partial(_open_groups, re.compile(r"data[/.]demo_(\d+)[/.]")),
    {"state": "obs|states", "terminated": "dones"},
    not_steps=("initial_state",),
    has_whole_episodes=True,
)
MANISKILL = Layout(
    "ManiSkill",
    functools.partial(_open_groups, re.compile(r"traj_(\d+)[/.]")),
    {"state": "obs|env_states"},
    not_steps=("env_init_state",),
    has_whole_episodes=True,
)
