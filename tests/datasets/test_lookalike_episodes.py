"""Plain logs that look like a special kind: they get their own rows, or are refused."""

import numpy as np
import pytest
from dataset_samples import read, save

from fastrl_lite import DatasetReader
from fastrl_lite.tables import arrays, csv


@pytest.fixture(autouse=True, params=[1, 999])
def chunk_rows(request, monkeypatch):
    monkeypatch.setattr(arrays, "_MAX_CHUNK_ROWS", request.param)
    monkeypatch.setattr(csv, "_CHUNK_CELLS", 1)
    monkeypatch.setattr(csv, "_CHUNK_ROWS", request.param)


def log(episodes, flags=("terminated", "truncated"), has_next=False):
    """ "2T 3x" is an episode of two steps that terminates, and one of three that times out."""
    steps = [
        (100.0 * number + k, k == int(length) - 1 and end == "T", k == int(length) - 1 and end == "x")
        for number, (length, end) in enumerate(episodes.split())
        for k in range(int(length))
    ]
    states, *ends = map(np.array, zip(*steps))
    columns = {"observations": states, "actions": states + 0.5, "rewards": np.ones(len(states))}
    return columns | dict(zip(flags, ends)) | ({"next_observations": states + 1} if has_next else {})


def assert_episodes(rows, episodes, has_next=False):
    """Without next states, the last row before a timeout is left out."""
    expected = []
    for number, (length, end) in enumerate(episodes.split()):
        count = int(length) - (end == "x" and not has_next)
        for k in range(count):
            state, is_terminal = 100 * number + k, k == count - 1 and end == "T"
            expected.append((state, state + (has_next or not is_terminal), k + 1, is_terminal, not is_terminal))
    names = ("state", "next_state", "step_n", "terminated", "discount")
    assert list(zip(*(rows[name].tolist() for name in names))) == expected


D4RL = ("terminals", "timeouts")


@pytest.mark.parametrize("has_next", [False, True])
@pytest.mark.parametrize("flags", [D4RL, ("terminated", "truncated")])
@pytest.mark.parametrize("episodes", ["5x 5x 2T 2T", "5x 5x 2T 1T 1T", "2T 3x 3T 2x", "2T 1T 3x 2T 1T 3x"])
def test_timeouts_at_one_interval_do_not_make_a_log_antmaze(episodes, flags, has_next):
    assert_episodes(read(log(episodes, flags, has_next)), episodes, has_next)


def test_a_flags_name_or_the_next_states_show_that_it_resets_the_env():
    episodes = "2T 1T 2x 5x"
    assert_episodes(read(log(episodes)), episodes)
    assert_episodes(read(log(episodes, D4RL), names={"terminated": "terminals"}), episodes)
    assert_episodes(read(log(episodes, D4RL, has_next=True)), episodes, has_next=True)


@pytest.mark.parametrize(
    ("episodes", "has_next"), [("2T 1T 3T", False), ("2T 2T 1T", False), ("1T 1T 1T", False), ("2T 1T", True)]
)
def test_one_step_episodes_under_one_id_keep_their_flags(episodes, has_next):
    source = log(episodes, has_next=has_next)
    assert_episodes(read(source | {"episode_id": np.zeros(len(source["actions"]), int)}), episodes, has_next)


@pytest.mark.parametrize("kind", ["csv", "frame"])
@pytest.mark.parametrize("has_reward", [False, True])
@pytest.mark.parametrize(
    "marks",
    [
        {"terminated": np.arange(6) == 5},
        {"terminated": np.arange(6) == 5, "truncated": np.zeros(6, bool)},
        {"done": np.arange(6) == 5},
        {"episode_start": np.arange(6) == 0},
        {"step_n": np.arange(6)},
    ],
)
def test_a_missing_action_in_mid_episode_is_no_final_observation(tmp_path, kind, has_reward, marks):
    actions = np.array([0, 1, np.nan, 3, 4, 5])
    columns = {"state": np.arange(6.0), "action": actions} | ({"reward": actions} if has_reward else {}) | marks
    with pytest.raises(ValueError, match=r"row 2 .*names="):
        DatasetReader(save(columns, kind, tmp_path))


@pytest.mark.parametrize("timeouts", [{}, {"truncated": np.arange(6) == 1}])
def test_final_observations_without_ids(tmp_path, timeouts):
    actions = np.array([1, 1, np.nan, 1, 1, np.nan])
    columns = {"state": [0, 1, 2, 100, 101, 102], "action": actions, "reward": actions}
    rows = read(save(columns | {"terminated": np.arange(6) == 4} | timeouts, "csv", tmp_path))
    assert rows.next_state.tolist() == [1, 2, 101, 102] and rows.discount.tolist() == [1, 1, 1, 0]
