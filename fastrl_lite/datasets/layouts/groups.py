"""HDF5 with a group for each episode: robomimic, LIBERO and Isaac Lab, and ManiSkill."""

import functools
import re

import numpy as np

from fastrl_lite.datasets.columns import ColumnNames
from fastrl_lite.datasets.episode_tables import Episodes, Realigned, join_episodes
from fastrl_lite.datasets.layouts.base import Candidate, Layout
from fastrl_lite.tables.arrays import ArrayTable, Header
from fastrl_lite.tables.base import DatasetError, Table

_DEMO = re.compile(r"data[/.]demo_(\d+)[/.]")
_JOINTS = "obs/joint_states"


def _open_groups(pattern: re.Pattern[str], candidate: Candidate) -> Episodes | None:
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


def _open_libero(candidate: Candidate) -> Table | None:
    """LIBERO records `obs` after each action. Copies that others replayed have the same names, and record it before."""
    has_joints = any(name.endswith(_JOINTS) for name in candidate.table.names)
    demos = _open_groups(_DEMO, candidate) if has_joints else None
    if demos is None or not _joints_follow_actions(demos):
        return None
    late = {name for name in demos.names if name.startswith(("obs/", "next_obs/")) or name == "robot_states"}
    named = [field for field in candidate.names if field.partition(".")[0] == "state"]
    columns = ColumnNames(demos.names, nests_by_slash=True)
    if named and late.isdisjoint(name for field in named for name in columns.of_field(field, candidate.names)):
        return None
    # Without its first step, a demo has one more observation than actions, and starts with the one before them.
    steps = np.arange(demos.lengths.sum())
    later = np.delete(steps, demos.lengths.cumsum() - demos.lengths)
    moved = dict.fromkeys(set(demos.names) - late, (later, len(steps)))
    return Episodes(Realigned(demos, moved, {}), demos.lengths - 1)


def _joints_follow_actions(demos: Episodes) -> bool:
    """`states` holds MuJoCo's time and positions before each action, of which the arm's joints come first."""
    shapes = [header.shape for header in map(demos.headers.get, (_JOINTS, "states")) if isinstance(header, Header)]
    if list(map(len, shapes)) != [2, 2] or shapes[0][0] != shapes[1][0] or shapes[0][1] >= shapes[1][1]:
        return False
    joints, positions = demos.load(_JOINTS), demos.load("states")[:, 1 : shapes[0][1] + 1]
    rows = np.delete(np.arange(demos.lengths.sum()), demos.lengths.cumsum() - 1)
    # A replay drifts from the recorded states, so their changes are compared, and not their values.
    rows = rows[:-1][np.diff(rows) == 1]
    change = joints[rows + 1] - joints[rows]
    same, later = (np.abs(positions[rows + at + 1] - positions[rows + at] - change).sum() for at in (0, 1))
    return bool(later < min(same, np.abs(change).sum() / 2))


# `dones` marks success, from the first row that has it, and the demonstration goes on.
ROBOMIMIC = Layout(
    "robomimic",
    functools.partial(_open_groups, _DEMO),
    {"state": "obs|states", "terminated": "dones"},
    not_steps=("initial_state",),
    has_whole_episodes=True,
)
LIBERO = ROBOMIMIC._replace(
    name="LIBERO",
    open=_open_libero,
    note="left out each demo's first action, since LIBERO records 'obs' only after an action",
)
MANISKILL = Layout(
    "ManiSkill",
    functools.partial(_open_groups, re.compile(r"traj_(\d+)[/.]")),
    {"state": "obs|env_states"},
    not_steps=("env_init_state",),
    has_whole_episodes=True,
)
