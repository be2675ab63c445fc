"""What other libraries call our fields. A further layout is one more entry in `LAYOUTS`."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from fastrl_lite.datasets.imitation import split_trajectories
from fastrl_lite.datasets.tables.base import Table


class Layout(NamedTuple):
    """A column's name may also be that of a group of columns, and `a|b` is either."""

    name: str
    columns: Mapping[str, str]  # by our field; in any layout, a column with one of our names is that field too
    signature: tuple[str, ...]  # the columns that it is known by
    not_steps: tuple[str, ...] = ()  # columns that do not have a value for each step, whatever their length
    markers: tuple[str, ...] = ()  # columns that only name the format, and are not worth a warning
    flags_every_end: bool = False  # whether `terminated` is also set at a timeout
    time_limit: str | None = None  # if so, a column that shows such a timeout, and may be missing elsewhere
    has_optional_observations: bool = False  # whether a part of the state that cannot be read may be left out
    has_encoded_states: bool = False  # whether text in place of a state stands for something else
    reshape: Callable[[Table], Table] | None = None  # to a table with one row a step, which `columns` speaks of


OURS = Layout("ours", {}, signature=("state", "action"))

LAYOUTS = (
    OURS,
    Layout(
        "D4RL",
        {
            "state": "observations",
            "action": "actions",
            "next_state": "next_observations",
            "reward": "rewards",
            "terminated": "terminals",
            "truncated": "timeouts",
        },
        signature=("observations", "actions", "terminals"),
        not_steps=("metadata",),
    ),
    Layout(
        "Stable-Baselines",
        {"state": "obs", "action": "actions", "reward": "rewards", "episode_start": "episode_starts"},
        signature=("obs", "actions", "episode_starts"),
        not_steps=("episode_returns",),
    ),
    Layout(
        "imitation",
        {
            "state": "obs",
            "action": "acts",
            "next_state": "next obs",
            "reward": "rews",
            "terminated": "terminal",
            "episode_id": "indices",
        },
        signature=("obs", "acts", "indices", "terminal"),
        reshape=split_trajectories,
    ),
    Layout(
        "RLlib",
        {
            "state": "obs",
            "action": "actions",
            "next_state": "new_obs",
            "reward": "rewards",
            "terminated": "terminateds|dones",
            "truncated": "truncateds",
            "episode_id": "eps_id",
            "step_n": "t",
        },
        signature=("obs", "new_obs", "actions", "eps_id", "terminateds|dones"),
        markers=("type",),
        flags_every_end=True,
        has_encoded_states=True,  # compressed pickles
        time_limit="infos.TimeLimit.truncated",
    ),
    Layout(
        "LeRobot",
        {
            "state": "observation",
            "action": "action",
            "reward": "next.reward",
            "terminated": "next.done",
            "truncated": "next.truncated",
            "episode_id": "episode_index",
            "step_n": "frame_index",
            "next_success": "next.success",
        },
        signature=("observation", "action", "episode_index", "frame_index"),
        has_optional_observations=True,  # pictures are stored encoded
    ),
)
