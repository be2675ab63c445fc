"""Layouts that have one row a step as they are."""

from fastrl_lite.datasets.columns import looks_like_an_end, looks_like_an_id
from fastrl_lite.datasets.layouts.base import Candidate, Layout, known_by
from fastrl_lite.tables.base import Table
from fastrl_lite.tables.hdf5 import Hdf5Table
from fastrl_lite.tables.npz import NpzTable

MARKS = ("episode_id", "episode_n", "step_n", "episode_start", "terminated", "truncated", "done")


def has_marks(candidate: Candidate) -> bool:
    """Whether anything tells episodes apart, or seems to."""
    names = candidate.columns.names
    return candidate.has_any(*MARKS) or any(looks_like_an_id(name) or looks_like_an_end(name) for name in names)


def _open_episode(candidate: Candidate) -> Table | None:
    is_episode = isinstance(candidate.table, NpzTable | Hdf5Table) and candidate.has_any("action")
    return candidate.table if is_episode and not has_marks(candidate) else None


OURS = Layout("ours", known_by("state", "action"))
BY_NAMES = Layout("by names", known_by())
D4RL = Layout("D4RL", known_by("observations", "actions", "terminals"), not_steps=("metadata",))
STABLE_BASELINES = Layout(
    "Stable-Baselines", known_by("obs", "actions", "episode_starts"), not_steps=("episode_returns",)
)
RLLIB = Layout(
    "RLlib",
    known_by("obs", "new_obs", "actions", "eps_id"),
    {"step_n": "t"},
    markers=("type",),
    has_encoded_states=True,  # compressed pickles
)
EPISODE_A_FILE = Layout("an episode a file", _open_episode, not_steps=("compress_len",))  # which ALOHA has
