"""Each layout, in each container."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from dataset_samples import CONTAINERS, NAMES, columns_of, d4rl, episodes_of, naive, read, save, steps
from toy_envs import assert_same_rows, collect, table

from fastrl_lite import DatasetReader, ReplayBuffer, StepBatch, VectorStepper, open_store

ROWS = steps([3, 4, 1, 1, 2])
X = columns_of(ROWS)


@pytest.mark.parametrize("kind", CONTAINERS)
def test_the_worked_case_without_next_states(kind, tmp_path):
    with pytest.warns(UserWarning, match="left out 1 row of 6") as caught:
        rows = StepBatch.cat(DatasetReader(save(d4rl(), kind, tmp_path)))
    assert table(rows) == [(0, 1, 1, 1), (1, 2, 2, 1), (2, 3, 2, 0), (100, 4, 101, 1), (101, 5, 102, 1)]
    assert rows.truncated.tolist() == [False] * 4 + [True] and rows.terminated.tolist() == [0, 0, 1, 0, 0]
    assert rows.step_n.tolist() == [1, 2, 3, 1, 2] and rows.episode_n.tolist() == [1, 1, 1, 2, 2]
    assert rows.total_reward.tolist() == [1, 3, 6, 4, 9] and len(caught) == 1


@pytest.mark.parametrize("kind", ["h5", "csv", "jsonl", "parquet"])
@pytest.mark.filterwarnings("error")
def test_d4rl_with_next_observations_loses_nothing(kind, tmp_path):
    columns = {"observations": X["x"], "next_observations": X["next x"], "actions": X["a"], "rewards": X["r"]}
    columns |= {"terminals": X["over"].astype(np.float32)}
    for timeouts in ({"timeouts": X["late"].astype(float)}, {}):  # without them, the states show each end
        rows = StepBatch.cat(DatasetReader(save(columns | timeouts, kind, tmp_path)))
        assert episodes_of(rows) == naive(ROWS, has_next=True)


def test_d4rl_infos_are_extras_and_its_metadata_is_not(tmp_path):
    extras = {"infos/qpos": np.ones((6, 2)), "metadata/policy/bias": np.ones(6), "metadata/iteration": np.array(3)}
    with pytest.warns(UserWarning, match="left out 2 columns: 'metadata/"):
        rows = StepBatch.cat(DatasetReader(save(d4rl(**extras), "h5", tmp_path)))
    assert rows.infos["qpos"].shape == (5, 2) and "metadata" not in rows


def test_stable_baselines_says_nothing_of_how_episodes_end(tmp_path):
    columns = {"obs": X["x"], "actions": X["a"][:, None], "rewards": X["r"][:, None], "episode_starts": X["t"] == 0}
    rows = read(save(columns | {"episode_returns": np.zeros(5)}, "npz", tmp_path), time_limit="all")
    assert episodes_of(rows) == naive([row | {"over": False} for row in ROWS])
    assert rows.action.shape == rows.reward.shape == (6,)
    assert read(columns | {"actions": X["a"][:, None] / 2}, time_limit="all").action.shape == (6, 1)  # as of a Box


@pytest.mark.parametrize("kind", ["npz", "h5", "mapping"])
def test_imitation_has_one_more_observation_for_each_episode(kind, tmp_path):
    observations = [x for row in ROWS for x in [row["x"], row["next x"]][: 1 + (row["over"] or row["late"])]]
    columns = {"obs": np.array(observations), "acts": X["a"], "rews": X["r"], "indices": np.array([3, 7, 8, 9])}
    columns["terminal"] = np.arange(5) % 2 == 0
    assert episodes_of(read(save(columns, kind, tmp_path), 2)) == naive(ROWS, has_next=True)
    with pytest.raises(ValueError, match="row 15: column 'obs' has 15 rows where 16 are needed"):
        DatasetReader(save(columns | {"obs": columns["obs"][:-1]}, kind, tmp_path))
    with pytest.raises(ValueError, match="row 1: column 'indices' must rise"):
        DatasetReader(save(columns | {"indices": np.array([7, 3, 8, 9])}, kind, tmp_path))


@pytest.mark.parametrize("flags", ["dones", "time limit", "both"])
@pytest.mark.filterwarnings("error")
def test_rllib_batches_may_cut_an_episode(flags, tmp_path):
    lines = []
    for part in (ROWS[:5], ROWS[5:6], ROWS[6:]):
        c = {name: values.tolist() for name, values in columns_of(part).items()}
        batch = {"type": "SampleBatch", "obs": c["x"], "new_obs": c["next x"], "actions": c["a"], "rewards": c["r"]}
        batch |= {"eps_id": c["run"], "t": c["t"], "infos": [{} for _ in part], "action_prob": [0.5] * len(part)}
        if flags == "time limit":
            batch["dones"] = [row["over"] or row["late"] for row in part]
            batch["infos"] = [{"TimeLimit.truncated": True} if row["late"] else {} for row in part]
        else:
            batch |= {"dones": c["over"]} if flags == "dones" else {"terminateds": c["over"], "truncateds": c["late"]}
        lines.append(json.dumps(batch))
    (tmp_path / "output.json").write_text("\n".join(lines))
    rows = StepBatch.cat(DatasetReader(tmp_path / "output.json"))
    assert episodes_of(rows) == naive(ROWS, has_next=True) and rows.fields[14:] == ("action_prob",)


def test_rllib_agents_that_share_an_id_are_apart():
    columns = {"obs": [0, 10, 1, 11], "new_obs": [1, 11, 2, 12], "actions": [0] * 4, "rewards": [1] * 4}
    columns |= {"eps_id": [7] * 4, "t": [0, 0, 1, 1], "agent_index": [0, 1, 0, 1], "dones": [0, 0, 1, 1]}
    rows = read(columns, time_limit=9)
    assert rows.state.tolist() == [0, 1, 10, 11] and rows.episode_n.tolist() == [1, 1, 2, 2]


def test_names_correct_what_a_layout_takes_for_terminal():
    columns = {
        "obs": [0, 1],
        "new_obs": [1, 2],
        "actions": [0, 0],
        "rewards": [1, 1],
        "eps_id": [7, 7],
        "dones": [0, 1],
    }
    rows = read(columns, names={"truncated": "dones"})
    assert table(rows, "discount", "terminated", "truncated") == [(1, 0, 0), (1, 0, 1)]


def test_a_lerobot_folder_without_rewards_keeps_every_row(tmp_path):
    (tmp_path / "meta").mkdir(), (tmp_path / "data" / "chunk-000").mkdir(parents=True)
    (tmp_path / "meta" / "info.json").write_text('{"fps": 30}')
    for episode in (10, 2):
        columns = {"observation.state": [[episode, k] for k in range(3)], "action": [[0.5]] * 3}
        columns |= {"episode_index": [episode] * 3, "frame_index": [0, 1, 2], "timestamp": [0, 0.1, 0.2]}
        pq.write_table(pa.table(columns), tmp_path / "data" / "chunk-000" / f"episode_{episode}.parquet")
    rows = StepBatch.cat(DatasetReader(tmp_path))
    assert rows.state["state"].tolist() == [[episode, k] for episode in (2, 10) for k in range(3)]
    assert not {"reward", "total_reward", "discount", "next_state"} & set(rows.fields)
    assert rows.truncated.tolist() == [0, 0, 1] * 2 and rows.step_n.tolist() == [1, 2, 3] * 2 and "timestamp" in rows


def test_lerobot_with_rewards():
    columns = {"observation.state": X["x"], "action": X["a"], "next.reward": X["r"], "next.done": X["over"]}
    rows = read(columns | {"episode_index": X["run"], "frame_index": X["t"], "next.success": X["over"]})
    flat = rows.replace(state=rows.state["state"], next_state=rows.next_state["state"])
    assert episodes_of(flat) == naive(ROWS) and torch.equal(rows.next_success, rows.terminated)


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "frame", "batch"])
@pytest.mark.parametrize("env", ["CartPole-v1", "Blackjack-v1"])
@pytest.mark.filterwarnings("error")
def test_our_own_rows_come_back_episode_by_episode_with_fresh_ids(env, kind, tmp_path):
    source = ours = collect(VectorStepper(env, num_envs=3, seed=0, n=200).nstep(3).firstlast(0.9))
    if kind == "frame":
        source = ours.to_pandas()
    elif kind != "batch":
        with open_store(source := tmp_path / f"rows.{kind}") as store:
            store.write(ours)
    rows = StepBatch.cat(DatasetReader(source))
    assert not set(rows.episode_id.tolist()) & set(ours.episode_id.tolist())
    assert len(rows.episode_id.unique_consecutive()) == len(ours.episode_id.unique())
    got, expected = (batch[np.lexsort([batch.step_n, batch.episode_n, batch.env_id])] for batch in (rows, ours))
    assert_same_rows(got.drop("episode_id"), expected.drop("episode_id"))


@pytest.mark.parametrize("kind", ["csv", "jsonl", "npz"])
def test_rows_mix_with_collected_ones(kind, tmp_path):
    ours = collect(VectorStepper("CartPole-v1", seed=0, n=60))
    columns = {f"obs_{axis}": ours.state[:, axis].numpy() for axis in (2, 0, 1, 3)}
    columns |= {
        "actions": ours.action.numpy(),
        "rewards": np.ones(60, int),
        "episode_starts": (ours.step_n == 1).numpy(),
    }
    rows = read(save(columns, kind, tmp_path), time_limit=500)
    assert rows.list_leaves() == ours.list_leaves() and torch.equal(rows.state[:5], ours.state[:5])
    buffer = ReplayBuffer(200)
    buffer.extend(ours), buffer.extend(rows)
    assert len(buffer) == 60 + len(rows)


@pytest.mark.parametrize("kind", ["csv", "parquet", "frame"])
def test_names_stack_in_the_files_order_and_other_columns_are_extras(kind, tmp_path):
    columns = {"feature_b": X["x"], "note": X["run"], "feature_a": X["t"], "action": X["a"], "pay": X["r"]}
    source = save(columns | {"run": X["run"], "lp": -X["r"], "clock": X["t"] + 1.7e9 + 0.25}, kind, tmp_path)
    names = {"state": "feature_*", "reward": "pay", "episode_id": "run", "log_prob": "lp"}
    with pytest.warns(UserWarning, match="5 rows of 11, for want of a next state$"):
        rows = StepBatch.cat(DatasetReader(source, names=names, time_limit="all"))
    assert rows.state[:3].tolist() == [[0, 0], [1, 1], [1000, 0]] and rows.next_state[2].tolist() == [1001, 1]
    assert (
        rows.fields[14:] == ("log_prob", "note", "clock")
        and rows.note[0] == "run 0"
        and rows.clock[1].item() == 1.7e9 + 1.25
    )
    listed = read(source, names=names | {"state": ["feature_a", "feature_b"]}, drop=["cl*", "note"], time_limit="all")
    assert torch.equal(listed.state, rows.state) and "clock" not in listed


@pytest.mark.parametrize("kind", ["h5", "jsonl", "parquet", "mapping", "frame"])
def test_nested_observations(kind, tmp_path):
    nested = {"goal": np.zeros((6, 2, 2), int), "arm": {"angle": d4rl()["observations"]}}
    cells = np.array([{"goal": [[0, 0], [0, 0]], "arm": {"angle": x}} for x in nested["arm"]["angle"].tolist()])
    columns = d4rl(observations=nested if kind == "mapping" else cells)
    if kind == "h5":
        columns = d4rl(observations=None, **{"observations/goal": nested["goal"]})
        columns["observations/arm/angle"] = nested["arm"]["angle"]
    rows = read(save(columns, kind, tmp_path))
    assert rows.next_state["arm"]["angle"].tolist() == [1, 2, 2, 101, 102] and rows.state["goal"].shape == (5, 2, 2)


def test_names_complete_a_known_layout():
    rows = read(d4rl(terminals=None, timeouts=None, run=[5, 5, 5, 9, 9, 9]), names={"episode_id": "run"})
    assert table(rows) == [(0, 1, 1, 1), (1, 2, 2, 1), (100, 4, 101, 1), (101, 5, 102, 1)]


def test_json_as_pandas_and_people_write_it(tmp_path):
    path, expected = tmp_path / "a.json", table(read(d4rl()))
    sparse = [
        {name: value for name, value in row.items() if name != "timeouts"}
        for row in pd.DataFrame(d4rl()).T.to_dict().values()
    ]
    for text in (pd.DataFrame(d4rl()).to_json(), json.dumps(pd.DataFrame(d4rl()).to_dict("list"), indent=1)):
        path.write_text(text)
        assert table(read(path)) == expected
    path.write_text(json.dumps([*sparse[:5], sparse[5] | {"timeouts": True}]))
    with pytest.raises(ValueError, match=r"row 0 \(line 1\): column 'timeouts' has no value"):
        read(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", ", "),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "\n,,,,\n\n"),
        lambda text: text.upper(),
        lambda text: text.replace("\n", ",\n"),
        lambda text: text.replace("False", "0").replace("True", '"1"').rstrip(),
    ],
)
def test_csv_as_spreadsheets_save_it(change, tmp_path):
    path = save(d4rl(), "csv", tmp_path)
    expected = read(path)
    path.write_text(change(path.read_text()), newline="")
    assert_same_rows(read(path).drop("episode_id"), expected.drop("episode_id"))


def test_a_column_of_text_takes_its_dtype_from_all_rows(tmp_path):
    rows = steps([15_000])
    rows[-1] |= {"x": 0.5, "run": "007"}
    columns = {name: [row[name] for row in rows] for name in NAMES.values()} | {"late": [1] * 14_999 + [""]}
    columns["x"] = [int(x) for x in columns["x"][:-1]] + [0.5]
    columns["run"] = ["7"] * 14_999 + ["007"]
    pd.DataFrame(columns, dtype=object).to_csv(tmp_path / "a.csv", index=False)
    got = read(tmp_path / "a.csv", names=NAMES)
    assert got.state.dtype == torch.float32 and got.state[-1] == 0.5 and got.episode_n[-1] == 2
    assert got.late[0] == 1 and got.late[-1].isnan()
