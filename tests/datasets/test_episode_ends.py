"""Where episodes end and how, from flags, ids and `time_limit`: right, or refused."""

import math

import numpy as np
import pandas as pd
import pytest
from dataset_samples import d4rl, read, save
from toy_envs import collect, table

from fastrl_lite import DatasetReader
from fastrl_lite.tables import arrays, csv


@pytest.fixture(autouse=True, params=[1, 4, 999])
def chunk_rows(request, monkeypatch):
    monkeypatch.setattr(arrays, "_MAX_CHUNK_ROWS", request.param)
    monkeypatch.setattr(csv, "_CHUNK_CELLS", 1)
    monkeypatch.setattr(csv, "_CHUNK_ROWS", request.param)


def log(lengths, flag=None, ids=None):
    """Episode e is at 100e + k in step k."""
    episodes = np.repeat(np.arange(len(lengths)), lengths)
    states = 100.0 * episodes + np.concatenate([np.arange(length) for length in lengths])
    columns = {"obs": states, "action": np.zeros(len(states), int), "rewards": np.ones(len(states))}
    marks = {flag: np.diff(episodes, append=-1) != 0, ids: episodes}
    return columns | {"next_obs": states + 1} | {name: values for name, values in marks.items() if name}


def without_next(columns):
    return {name: values for name, values in columns.items() if name != "next_obs"}


def ends(rows):
    """Each episode's length and its kind of end, with no flag before its last row."""
    lengths = rows.episode_id.unique_consecutive(return_counts=True)[1]
    last = lengths.cumsum(0) - 1
    assert (rows.terminated | rows.truncated).nonzero().ravel().tolist() == last.tolist()
    assert rows.discount[last].tolist() == (~rows.terminated[last]).tolist()
    return " ".join(f"{length}{'T' if flag else 'x'}" for length, flag in zip(lengths, rows.terminated[last]))


@pytest.mark.parametrize("ids", [None, "episode_id", "episode"])
@pytest.mark.parametrize("flag", ["done", "dones", "terminal", "terminals"])
def test_one_flag_needs_a_time_limit_if_several_episodes_are_the_longest(flag, ids):
    source = log([2, 3, 3], flag, ids)
    with pytest.raises(ValueError, match="time_limit=3"):
        DatasetReader(source)
    for limit, expected in [(3, "2T 3x 3x"), (4, "2T 3T 3T"), (math.inf, "2T 3T 3T"), ("all", "2x 3x 3x")]:
        assert ends(read(source, time_limit=limit)) == expected
    assert ends(read(log([2, 3, 1], flag, ids))) == "2T 3T 1T"
    assert ends(read(source, names={"terminated": flag})) == ends(read(log([2, 3, 3], "terminated"))) == "2T 3T 3T"
    assert len(read(source | {"episode_id": source["obs"] // 100}, drop=["rewards"])) == 8


@pytest.mark.parametrize("ids", [None, "episode_id"])
def test_no_flag_needs_a_time_limit_if_lengths_differ_or_only_the_last_row_pays(ids):
    source = log([2, 3, 1, 2], ids=ids)
    paid_last = log([3, 3], ids=ids) | {"rewards": [0, 0, 1, 0, 0, 0]}
    for unclear in (source, paid_last):
        with pytest.raises(ValueError, match="time_limit="):
            DatasetReader(unclear)
    assert ends(read(source, time_limit=3)) == "2T 3x 1T 2x"
    assert ends(read(paid_last, time_limit=math.inf)) == "3T 3x"
    assert ends(read(log([3, 3], ids=ids))) == "3x 3x"


@pytest.mark.parametrize("kind", ["npz", "csv"])
def test_next_states_show_the_ends_also_with_no_reward_or_as_text(kind, tmp_path):
    assert read(save(log([2, 1, 3]), kind, tmp_path), drop=["rewards"]).step_n.tolist() == [1, 2, 1, 1, 2, 3]
    texts = {"state": np.array(list("abx")), "next_state": np.array(list("bcy")), "action": np.zeros(3)}
    assert read(save(texts, kind, tmp_path)).step_n.tolist() == [1, 2, 1]


def test_a_flag_that_is_never_set_is_split_at_the_time_limit():
    source = without_next(log([3, 3, 2])) | {"terminals": np.zeros(8)}
    with pytest.raises(ValueError, match="time_limit="):
        DatasetReader(source)
    rows = read(source, time_limit=3)
    assert table(rows, "state", "next_state") == [(0, 1), (1, 2), (100, 101), (101, 102), (200, 201)]
    mixed = without_next(log([3, 2, 3, 3, 1])) | {"terminals": np.isin(np.arange(12), [4, 11])}
    assert ends(read(mixed, time_limit=3)) == "2x 2T 2x 2x 1T"


@pytest.mark.parametrize("limit", [0, 2, 2.5, "never", True])
def test_a_time_limit_that_cannot_be_right(limit):
    with pytest.raises((TypeError, ValueError), match="time_limit"):
        DatasetReader(log([2, 3], "done", "episode_id"), time_limit=limit)


def test_two_flags_say_all_unless_every_timeout_is_terminal_too():
    source, timeouts = log([2, 3, 1, 3], "done"), np.isin(np.arange(9), [4, 8])
    for other in ({"timeouts": timeouts}, {"terminated": source["done"] & ~timeouts}):
        assert ends(read(source | other)) == ends(read(source | other, time_limit=1)) == "2T 3x 1T 3x"
    source = log([2, 3, 1, 3], "terminals") | {"timeouts": timeouts}
    with pytest.raises(ValueError, match="time_limit=3"):
        DatasetReader(source)
    assert ends(read(source, time_limit=3)) == "2T 3x 1T 3x"


@pytest.mark.parametrize("steps", [{}, {"step_n": [1, 2, 3, 1, 2, 3, 4]}])
def test_with_ids_a_flag_that_stays_set_starts_no_episode(steps):
    rows = read(without_next(log([3, 4], ids="episode_id")) | steps | {"next.done": [0, 1, 1, 0, 0, 1, 1]})
    assert ends(rows) == "3T 4T" and rows.discount.tolist() == [1, 1, 0, 1, 1, 1, 0]


def test_antmaze_goes_on_at_the_goal():
    source = log([4, 4, 4], "timeouts") | {"terminals": np.isin(np.arange(12), [1, 2, 6, 7])}
    rows = read(source)
    assert ends(rows) == "4x 4T 4x" and rows.discount.tolist() == (~source["terminals"]).tolist()
    assert collect(DatasetReader(source).nstep(3).firstlast(1)).reward[:4].tolist() == [2, 1, 1, 1]
    assert ends(read(source | {"timeouts": np.isin(np.arange(12), [3, 11])})) == "2T 1T 1x 3T 1T 4x"


@pytest.mark.parametrize("name", ["env", "env_idx", "agent_id", "worker", "Env ID"])
def test_interleaved_envs_are_kept_apart(name):
    columns = {"state": [0, 10, 1, 11, 2, 12], "action": [0] * 6, "reward": [1] * 6, name: [0, 1] * 3}
    rows = read(columns | {"terminated": [0, 0, 0, 0, 1, 1], "truncated": [0] * 6})
    assert rows.next_state.tolist() == [1, 2, 2, 11, 12, 12]
    assert ends(read(columns | {"next_state": [1, 11, 2, 12, 3, 13]})) == "3x 3x"


def test_a_position_named_agent_is_no_id():
    assert table(read(d4rl(agent=np.arange(6) + 0.5))) == table(read(d4rl(agent=np.eye(6)))) == table(read(d4rl()))


def test_spellings_mix():
    rows = read(d4rl(next_obs=np.arange(6.0) + 50))
    assert rows.next_state.tolist() == list(range(50, 56))
    assert table(read(d4rl(observations=None, state=d4rl()["observations"]))) == table(read(d4rl()))


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "frame", "mapping"])
@pytest.mark.filterwarnings("error")
def test_a_last_row_with_only_a_state_is_the_final_observation(kind, tmp_path):
    def source(actions):
        columns = {"state": [0, 1, 2, 100, 101, 200, 201, 202], "episode_id": [0, 0, 0, 1, 1, 2, 2, 2]}
        columns |= {"action": actions, "reward": actions, "odds": [None if a is None else [a, a] for a in actions]}
        if kind == "csv":
            pd.DataFrame(columns, dtype=object).to_csv(tmp_path / "a.csv", index=False)
            return tmp_path / "a.csv"
        return save({name: np.fromiter(cells, object) for name, cells in columns.items()}, kind, tmp_path)

    rows = collect(DatasetReader(source([5, 6, None, 7, None, 8, 9, None]), 2, time_limit=2))
    assert table(rows) == [(0, 5, 1, 1), (1, 6, 2, 1), (100, 7, 101, 0), (200, 8, 201, 1), (201, 9, 202, 1)]
    assert rows.action.tolist() == rows.odds[:, 0].tolist() == [5, 6, 7, 8, 9]
    with pytest.raises(ValueError, match="row 1 has only a state"):
        DatasetReader(source([5, None, 6, 7, None, 8, 9, None]), time_limit=9)
