"""Plain logs that look like a special kind: they get their own rows, or are refused."""

import json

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


@pytest.mark.parametrize("stem", ["run_with_infos", "default-config", "b_stats", "b_features", "state"])
@pytest.mark.parametrize("kind", ["rows", "lines", "batch"])
@pytest.mark.parametrize("names", [{}, {"state": "x", "action": "u"}])
def test_steps_in_a_file_named_like_a_description_are_read(tmp_path, stem, kind, names):
    columns = {names.get("state", "obs"): [0, 1, 2], names.get("action", "actions"): [0, 0, 0], "terminated": [0, 0, 1]}
    rows = [dict(zip(columns, row)) for row in zip(*columns.values())]
    texts = {"rows": json.dumps(rows), "lines": "\n".join(map(json.dumps, rows)), "batch": json.dumps(columns)}
    descriptions = {
        "stats": json.dumps({name: {"mean": [1], "std": [1]} for name in columns}),
        "features": json.dumps({name: {"dtype": "int64", "shape": [1]} for name in columns}),
        "config": json.dumps({"actions": ["left", "right"], "state_dim": 1}),
        "metadata": json.dumps([{"length": 3}, {"length": 3}]),
        "info": "no JSON",
    }
    for name, text in ({"a": texts[kind], stem: texts[kind]} | descriptions).items():
        (tmp_path / f"{name}.json").write_text(text)
    assert read(tmp_path, names=names).state.tolist() == [0, 1, 2] * 2
    (tmp_path / f"{stem}.json").write_text(texts[kind][:-3])
    with pytest.raises(ValueError, match=stem):
        read(tmp_path, names=names)


def test_steps_beside_an_archive_of_the_same_name_are_read(tmp_path):
    for kind in ("npz", "json"):
        save(log("2T 2T"), kind, tmp_path)
    assert read(tmp_path).state.tolist() == [0, 1, 100, 101] * 2


IDS, STEPS = {"episode_id": np.arange(6) // 3}, {"step_n": np.arange(6) % 3 + 1}


@pytest.mark.parametrize("kind", ["mapping", "csv"])
@pytest.mark.parametrize("name", ["actor", "agent", "worker", "actor_id"])
@pytest.mark.parametrize(("marks", "has_next"), [(IDS | STEPS, False), (IDS, False), (STEPS, False), ({}, True)])
def test_who_acted_splits_no_episode(tmp_path, kind, name, marks, has_next):
    labels = ["policy", "human", "policy"] * 2
    rows = read(save(log("3T 3T", has_next=has_next) | marks | {name: labels}, kind, tmp_path))
    assert_episodes(rows, "3T 3T", has_next)
    assert rows[name] == labels


@pytest.mark.parametrize("name", ["agent", "actor"])
@pytest.mark.parametrize(
    ("marks", "has_next"),
    [(STEPS | {"episode_id": np.zeros(6)}, False), ({"episode_id": np.zeros(6)}, False), (STEPS, False), ({}, True)],
)
def test_agents_that_take_turns_are_kept_apart(name, marks, has_next):
    columns = log("3T 3T", has_next=has_next) | marks | {name: np.arange(6) // 3}
    assert_episodes(read({key: values[[0, 3, 1, 4, 2, 5]] for key, values in columns.items()}), "3T 3T", has_next)


def test_with_only_flags_the_user_says_what_an_agent_column_is():
    source = log("3T 3T") | {"agent": np.arange(6) % 3}
    with pytest.raises(ValueError, match="env_id"):
        DatasetReader(source)
    for settled in ({"drop": ["agent"]}, {"names": {"label": "agent"}}):
        assert_episodes(read(source, **settled), "3T 3T")
    source["agent"] = np.array(list("aaabbb"))
    assert_episodes(read(source), "3T 3T")
    in_turns = {key: values[[0, 3, 1, 4, 2, 5]] for key, values in source.items()}
    assert_episodes(read(in_turns, names={"env_id": "agent"}), "3T 3T")


def test_workers_that_share_an_id_are_kept_apart_though_one_is_unfinished():
    source = log("3x 3T") | {"truncated": np.zeros(6), "episode_id": np.zeros(6), "worker": np.arange(6) // 3}
    assert_episodes(read(source), "3x 3T")


def test_a_position_that_is_whole_in_some_rows_is_no_id():
    assert_episodes(read(log("3T 3T") | {"agent": [0, 1, 2, 3.5, 4, 5]}), "3T 3T")


def test_files_of_an_episode_each_are_not_split_at_a_time_limit_that_they_exceed(tmp_path):
    for number in range(2):
        np.savez(tmp_path / f"{number}.npz", state=np.arange(6.0), action=np.ones(6), reward=np.ones(6))
    with pytest.raises(ValueError, match="time_limit=4"):
        list(DatasetReader(tmp_path, time_limit=4))


@pytest.mark.parametrize("kind", ["csv", "jsonl", "frame", "parquet"])
@pytest.mark.parametrize("ids", [{}, {"episode_id": [0, 0, 0, 1, 1, 2, 2]}])
@pytest.mark.parametrize("last_flag", [0, None])
def test_a_flag_on_a_final_observation_ends_the_step_before(tmp_path, kind, ids, last_flag):
    actions = [1, 1, None, 1, None, 1, None]
    columns = {"state": [0, 1, 2, 100, 101, 200, 201], "action": actions, "reward": actions} | ids
    columns |= {"terminated": [0, 0, 1, 0, 0, 0, last_flag], "truncated": [0, 0, 0, 0, 1, 1, last_flag]}
    rows = read(save({name: np.fromiter(cells, object) for name, cells in columns.items()}, kind, tmp_path))
    assert rows.next_state.tolist() == [1, 2, 101, 201] and rows.discount.tolist() == [1, 0, 1, 1]
    assert rows.truncated.tolist() == [0, 0, 1, 1]


def test_a_final_observation_gets_no_flag_from_another_episode(tmp_path):
    actions = np.array([1, 1, np.nan, np.nan])
    columns = {"state": [0, 100, 1, 101], "action": actions, "reward": actions, "episode_id": [0, 1, 0, 1]}
    assert read(save(columns | {"terminated": [0, 1, np.nan, np.nan]}, "csv", tmp_path)).discount.tolist() == [1, 0]
    demos = {"obs": [0, 1], "actions": [1], "rewards": [1]}
    groups = {f"traj_{at}/{name}": values for at in (0, 1) for name, values in (demos | {"terminated": [at]}).items()}
    assert read(groups).discount.tolist() == [1, 0]


def test_flags_with_a_value_for_each_observation(tmp_path):
    np.savez(tmp_path / "a.npz", obs=[0, 1, 2], actions=[1, 1], rewards=[1, 1], terminated=[0, 0, 1])
    assert read(tmp_path).discount.tolist() == [1, 0]
