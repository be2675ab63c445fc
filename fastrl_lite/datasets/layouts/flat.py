"""Layouts that have one row a step as they are."""

import re

import numpy as np

from fastrl_lite.datasets.columns import looks_like_an_end, looks_like_an_id
from fastrl_lite.datasets.episode_tables import Episodes
from fastrl_lite.datasets.layouts.base import Candidate, Layout, known_by
from fastrl_lite.tables.arrays import ArrayTable
from fastrl_lite.tables.base import DatasetError, Table
from fastrl_lite.tables.hdf5 import Hdf5Table
from fastrl_lite.tables.npz import NpzTable

MARKS = ("episode_id", "episode_n", "step_n", "episode_start", "terminated", "truncated", "done")
_FLAG = re.compile(r"((is|not|non|ep|episode|traj)_?)?(first|last|mask|reset|start|end|new|finished|terminal|done)s?")
_ID = re.compile(r"(ep|episode|traj|trajectory|demo|rollout|run|path)s?(_?(ids?|idx|index|num|number))?")
_STEP = re.compile(r"t|(time_?)?steps?|(step|frame)_(id|idx|index)")
LENGTHS = re.compile(r"(.*_)?(len|length)s?", re.IGNORECASE)


def has_marks(candidate: Candidate) -> bool:
    """Whether anything tells episodes apart, or seems to."""
    names = candidate.columns.names
    return candidate.has_any(*MARKS) or any(looks_like_an_id(name) or looks_like_an_end(name) for name in names)


def _is_unmarked_file(candidate: Candidate) -> bool:
    is_file = isinstance(candidate.table, NpzTable | Hdf5Table)
    return is_file and candidate.has_any("action") and not has_marks(candidate)


def _load_others(candidate: Candidate) -> tuple[int, dict[str, np.ndarray]]:
    """The number of steps, and the arrays with one number a row that are no field."""
    table = candidate.table
    assert isinstance(table, ArrayTable)
    count = next((shape[0] for name in candidate.find("action") if (shape := candidate.shape(name))), 0)
    fields = {"state", "action", "reward", "next_state", *candidate.names}
    used = {name for field in fields for name in candidate.find(field)}
    shapes = {name: candidate.shape(name) for name in candidate.columns.names if name not in used}
    flat = [name for name, shape in shapes.items() if count and shape and set(shape[1:]) <= {1}]
    return count, {name: table.load(name).ravel() for name in flat}


def _key(name: str) -> str:
    return re.split(r"[/.]", name.lower())[-1]


def _are_lengths(values: np.ndarray, count: int) -> bool:
    return bool(1 < len(values) < count and values.min() > 0 and not (values % 1).any() and values.sum() == count)


def _open_lengths(candidate: Candidate) -> Table | None:
    if not isinstance(candidate.table, ArrayTable) or not _is_unmarked_file(candidate):
        return None
    if not any(LENGTHS.fullmatch(_key(name)) for name in candidate.columns.names):
        return None
    count, others = _load_others(candidate)
    for name, values in others.items():
        if LENGTHS.fullmatch(_key(name)) and _are_lengths(values, count):
            return Episodes(candidate.table, values.astype(np.int64))
    return None


def _shows_several_episodes(name: str, values: np.ndarray, count: int) -> bool:
    key = _key(name)
    if len(values) >= count:
        if _FLAG.fullmatch(key) and np.isin(values, (0, 1)).all():
            return len(np.unique(values[1 : count - 1])) > 1
        if _STEP.fullmatch(key):
            return bool((values[1:] < values[:-1]).any())
        return bool(_ID.fullmatch(key)) and len(np.unique(values)) > 1
    if values.dtype.kind not in "iu" or len(values) < 2:
        return False
    first, last = values[0], values[-1]
    are_bounds = last in (count - 1, count) or (first == 0 and last < count and re.search("start|offset|ind|idx", key))
    is_rising = (values[1:] > values[:-1]).all() and ((values > 0) & (values < count - 1)).any()
    # Observations may be one more in each episode.
    return _are_lengths(values, count) or _are_lengths(values, count + len(values)) or bool(are_bounds and is_rising)


def _open_episode(candidate: Candidate) -> Table | None:
    if not _is_unmarked_file(candidate):
        return None
    count, others = _load_others(candidate)
    for name, values in others.items():
        if _shows_several_episodes(name, values, count):
            raise DatasetError(
                f"{candidate.table.label}: column {name!r} seems to divide it into episodes. If the file is one "
                "episode, drop= that column. Otherwise give names= a column with a value for each row: 'episode_id', "
                "'step_n', 'episode_start' (1 on a first row) or 'done' (1 on a last row)"
            )
    return candidate.table


def _open_aloha(candidate: Candidate) -> Table | None:
    is_compressed = candidate.with_dropped().has("compress_len", "observations/images")
    return _open_episode(candidate) if is_compressed else None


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
EPISODE_A_FILE = Layout("an episode a file", _open_episode, is_one_episode=True)
# Its RGB frames are compressed by OpenCV, which takes them for BGR.
ALOHA = EPISODE_A_FILE._replace(name="ALOHA", open=_open_aloha, markers=("compress_len",), has_bgr_pictures=True)
EPISODE_LENGTHS = Layout("episode lengths", _open_lengths)
