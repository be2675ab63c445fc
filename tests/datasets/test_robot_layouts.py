"""The robot and goal layouts against a plain loop: directly, as stores, in workers and across a resume."""

import functools
import json
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
import robot_samples as samples
import torch
from dataset_samples import d4rl, quiet_reader, read, save
from robot_samples import EPISODES, LENGTHS, write_hdf5
from toy_envs import collect, table

from fastrl_lite import DatasetReader, StepBatch, StorageError, data_loader, open_store
from fastrl_lite.tables import arrays

pytest.importorskip("av")
pytest.importorskip("zarr")

# Each with what it holds beside states and actions: r for rewards, f for final observations.
LAYOUTS = {
    "robomimic": (samples.robomimic, "rf"),
    "ManiSkill": (samples.maniskill, "rf"),
    "d3rlpy 1": (samples.d3rlpy_1, "r"),
    "d3rlpy 2": (samples.d3rlpy_2, "r"),
    "episode files": (samples.episode_files, "rf"),
    "Dreamer": (samples.dreamer, "rf"),
    "ExORL": (functools.partial(samples.dreamer, exorl=True), "rf"),
    "zarr 2": (functools.partial(samples.diffusion_policy, zarr_format=2), ""),
    "zarr 3": (samples.diffusion_policy, ""),
    "zarr zip": (functools.partial(samples.diffusion_policy, name="a.zarr.zip", zarr_format=2), ""),
    "OGBench": (samples.ogbench, "f"),
    "imitation": (samples.imitation, "rf"),
    "LeRobot 2": (functools.partial(samples.lerobot, version=2), ""),
    "LeRobot 3": (samples.lerobot, ""),
}


def naive(holds):
    rows = []
    for each in EPISODES:
        is_terminal = "r" in holds and each["terminated"][-1]
        count = len(each["actions"]) - (holds == "r" and not is_terminal)
        for k in range(count):
            is_last = k == count - 1
            row = {"state": each["obs"][k], "action": k + 1, "step_n": k + 1}
            row |= {"terminated": is_last and is_terminal, "truncated": is_last and not is_terminal}
            if holds:
                keeps_own = holds == "r" and row["terminated"]
                row |= {"next_state": each["obs"][k + (not keeps_own)], "discount": 1 - row["terminated"]}
            rows.append(row | ({"reward": k + 1, "total_reward": (k + 1) * (k + 2) / 2} if "r" in holds else {}))
    return rows


def plain(rows):
    def column(name):
        values = rows[name]
        return (values.get("x", values.get("state")) if isinstance(values, dict) else values).tolist()

    names = [name for name in naive("rf")[0] if name in rows]
    return [dict(zip(names, row)) for row in zip(*map(column, names))]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.filterwarnings("ignore:.*left out")
def test_each_layout_gives_the_rows_of_a_plain_loop(layout, tmp_path, monkeypatch):
    make, holds = LAYOUTS[layout]
    source = make(tmp_path)
    assert plain(read(source)) == naive(holds)
    monkeypatch.setattr(arrays, "_MAX_CHUNK_ROWS", 3)
    with open_store(source) as store:
        assert plain(StepBatch.cat(store.scan(5))) == naive(holds)
    loader = data_loader(quiet_reader(source, 5))
    items, states = zip(*((item, loader.state_dict()) for item in loader))
    for given in (1, 3):
        resumed = data_loader(quiet_reader(source, 5))
        resumed.load_state_dict(states[given - 1])
        assert list(collect(resumed)) == list(collect(items[given:]))


@pytest.mark.parametrize("layout", ["ManiSkill", "Dreamer", "zarr zip", "imitation", "LeRobot 3"])
def test_workers_share_the_episodes_and_resume(layout, tmp_path):
    make, holds = LAYOUTS[layout]
    source = make(tmp_path)
    reader = quiet_reader(source, 2)
    first = list(islice(reader, 1))  # so workers are forked with files and decoders open
    with closing(data_loader(reader, 2)) as loader, closing(data_loader(quiet_reader(source, 2), 2)) as resumed:
        first += islice(loader, 3)
        resumed.load_state_dict(loader.state_dict())
        rows = collect([*first, *resumed])
    assert sorted(plain(rows), key=lambda row: row["state"]) == naive(holds)
    assert len(rows.episode_id.unique()) == len(LENGTHS)


def test_names_and_drop_work_inside_a_layout(tmp_path):
    source = samples.robomimic(tmp_path)
    rows = read(source, names={"state": "obs/x", "action": "states"}, drop=["*obs/y", "actions"])
    assert table(rows[:2], "state", "action", "next_state") == [(0, 0, 1), (1, -1, 2)] and "obs" not in rows
    (folder := tmp_path / "dreamer").mkdir()
    names = {"state": "x", "episode_start": "is_first", "terminated": "is_terminal"}
    assert plain(read(samples.dreamer(folder), names=names)) == naive("rf")


def test_dreamers_action_and_reward_lead_to_their_observation():
    columns = {"observation": [0, 1, 2], "action": [9, 5, 6], "reward": [0, 1, 2]}
    columns |= {"is_first": [1, 0, 0], "is_terminal": [0, 0, 1]}
    rows = read(columns)
    assert table(rows) == [(0, 1, 1, 1), (1, 2, 2, 0)] and rows.action.tolist() == [5, 6]
    with pytest.raises(ValueError, match="DreamerV3"):
        DatasetReader(columns | {"stepid": [0, 1, 2]})


def test_demonstrations_with_only_states_and_groups_that_disagree(tmp_path):
    demos = {f"data/demo_{at}/{name}": np.ones((2 + at, 2)) for at in (0, 1) for name in ("states", "actions")}
    rows = read(write_hdf5(tmp_path / "a.h5", demos | {"data/demo_1/torque": np.ones(3)}))
    assert rows.state.shape == (5, 2) and rows.step_n.tolist() == [1, 2, 1, 2, 3] and "torque" not in rows
    for states, cause in ((np.ones((2, 2)), "2 rows in 'data/demo_1/states'"), (np.ones((3, 4)), "shape")):
        with pytest.raises(ValueError, match=f"column 'states' .*{cause}"):
            DatasetReader(write_hdf5(tmp_path / "a.h5", demos | {"data/demo_1/states": states}))


def test_isaac_labs_states_are_not_taken_for_those_before_the_actions(tmp_path):
    demo = {"actions": np.ones((2, 1)), "states/robot/x": np.ones((2, 1)), "initial_state/robot/x": np.zeros((1, 1))}
    source = write_hdf5(tmp_path / "a.h5", {f"data/demo_0/{name}": values for name, values in demo.items()})
    with pytest.raises(ValueError, match="names="):
        DatasetReader(source)
    assert len(read(source, names={"state": "states"})) == 2


def test_two_files_of_demonstrations_share_no_episode(tmp_path):
    for name in ("a.h5", "b.h5"):
        write_hdf5(tmp_path / name, {f"data/demo_0/{column}": np.ones(2) for column in ("states", "actions")})
    assert read(tmp_path).step_n.tolist() == [1, 2, 1, 2]


def test_d3rlpy_tuples_and_a_missing_episode(tmp_path):
    columns = {"observations_0_0": [1, 2], "observations_0_1": [3, 4], "actions_0": [0, 0], "terminated_0": True}
    assert [part.tolist() for part in read(write_hdf5(tmp_path / "a.h5", columns)).state] == [[1, 2], [3, 4]]
    with pytest.raises(ValueError, match="num_episodes"):
        DatasetReader(write_hdf5(tmp_path / "a.h5", columns | {"num_episodes": 2}))


@pytest.mark.parametrize("longer", [0, 1])
def test_an_episode_a_file_with_no_marks(tmp_path, longer):
    for at, length in enumerate([2, 3, 2]):
        columns = {"observations/qpos": 100 * at + np.arange(length + longer), "action": np.ones(length)}
        write_hdf5(tmp_path / f"episode_{at}.hdf5", columns | {"reward": np.ones(length)})
    assert read(tmp_path, drop=["reward"]).state["qpos"].tolist() == [0, 1, 100, 101, 102, 200, 201]
    with pytest.raises(ValueError, match="time_limit="):
        DatasetReader(tmp_path)
    rows = read(tmp_path, time_limit=3)
    assert rows.next_state["qpos"].tolist() == ([1, 2, 101, 102, 103, 201, 202] if longer else [1, 1, 101, 102, 201])
    assert rows.terminated.nonzero().tolist() == [[1]]


@pytest.mark.parametrize("kind", ["npz", "h5", "mapping"])
@pytest.mark.parametrize("longer", [0, 1])
def test_arrays_of_episodes_by_steps(kind, longer, tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "_MAX_CHUNK_ROWS", 4)
    states = (100 * np.arange(3)[:, None] + np.arange(3 + longer))[..., None]
    columns = {"observations": states, "actions": np.ones((3, 3, 2)), "rewards": np.arange(9).reshape(3, 3)}
    rows, kept = read(save(columns, kind, tmp_path)), 2 + longer
    assert rows.state.tolist() == states[:, :kept].reshape(-1, 1).tolist() == (rows.next_state - 1).tolist()
    assert rows.reward.tolist() == columns["rewards"][:, :kept].ravel().tolist() and rows.truncated.sum() == 3


def test_ogbench_as_its_loader_gives_it():
    columns = {"observations": [0, 1, 2, 100, 101, 102], "actions": [0] * 6}
    compact = read(columns | {"terminals": [0, 1, 1, 0, 1, 1], "valids": [1, 1, 0, 1, 1, 0]})
    assert table(compact, "state", "next_state", "discount") == [(0, 1, 1), (1, 2, 1), (100, 101, 1), (101, 102, 1)]
    columns |= {"terminals": [0, 0, 1, 0, 0, 1], "rewards": [-1] * 6, "masks": [1, 0, 1, 1, 1, 1]}
    assert table(read(columns)) == [(0, -1, 1, 1), (1, -1, 2, 0), (100, -1, 101, 1), (101, -1, 102, 1)]
    rows = read(columns | {"next_observations": np.add(columns["observations"], 1)})
    assert rows.discount.tolist() == columns["masks"] and rows.truncated.tolist() == columns["terminals"]
    assert not rows.terminated.any() and rows.step_n.tolist() == [1, 2, 3] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_dtype_is_that_of_floating_observations(dtype):
    rows = read(d4rl(observations={"x": np.arange(6) / 2, "n": np.arange(6)}, actions=np.ones(6)), dtype=dtype)
    assert rows.state["x"].dtype == rows.next_state["x"].dtype == dtype and rows.state["x"][1] == 0.5
    assert (rows.state["n"].dtype, rows.action.dtype) == (torch.int64, torch.float64)
    with pytest.raises(TypeError, match="dtype"):
        DatasetReader(d4rl(), dtype=torch.int32)


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("a.hdf5", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a-train.tfrecord-00000-of-00002", "x", "RLDS.*tensorflow_datasets"),
        ("episodes.pkl", "x", "pickles.*savez"),
    ],
)
def test_what_is_never_read_is_named(tmp_path, name, content, advice):
    (tmp_path / name).write_text(content)
    (tmp_path / "dataset_info.json").write_text("{}")
    for source in (tmp_path, tmp_path / name):
        for opener in (DatasetReader, open_store):
            with pytest.raises(StorageError, match=advice):
                opener(source)


def test_a_zarr_array_is_never_unpickled_and_a_damaged_one_is_named(tmp_path):
    source = samples.diffusion_policy(tmp_path, zarr_format=2)
    (source / "data" / "state" / "1").write_bytes(b"x" * 40)
    with pytest.raises(ValueError, match=r"a\.zarr cannot be read"):
        read(source)
    header = source / "data" / "state" / ".zarray"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"compressor": {"id": "pickle"}}))
    with pytest.raises(ValueError, match=r"column 'state' .*pickle"):
        DatasetReader(source)


def libero(path, is_late):
    """Each action is added to the joints. A replay, which records `obs`, has drifted from `states`."""
    rng, arrays = np.random.default_rng(0), {}
    for number, length in enumerate((9, 1, 6)):
        joints = rng.normal(size=(length + 1, 2)).cumsum(axis=0)
        seen = (joints[1:] if is_late else joints[:-1]) + 3
        is_last = np.uint8(np.arange(length) == length - 1)
        demo = {"actions": np.diff(joints, axis=0), "states": np.pad(joints[:-1], ((0, 0), (1, 3)))}
        demo |= {"obs/joint_states": seen, "robot_states": seen, "rewards": is_last, "dones": is_last}
        arrays |= {f"data/demo_{number}/{name}": values for name, values in demo.items()}
    return write_hdf5(path, arrays)


@pytest.mark.parametrize("names", [{}, {"state.joint_states": "obs/joint_states"}])
def test_liberos_observations_come_before_their_actions(names, tmp_path):
    source = libero(tmp_path / "a.hdf5", is_late=True)
    with pytest.warns(UserWarning, match="first action"):
        rows = StepBatch.cat(DatasetReader(source, names=names))
    joints = rows.state["joint_states"]
    torch.testing.assert_close(joints + rows.action, rows.next_state["joint_states"])
    torch.testing.assert_close(rows["states"][:, 1:3] + 3, joints)
    assert torch.equal(rows["robot_states"], joints)
    assert rows.step_n.tolist() == [*range(1, 9), *range(1, 6)]
    assert rows.terminated.tolist() == rows.reward.tolist() == [0] * 7 + [1] + [0] * 4 + [1]
    assert len(read(source, names={"state": "states"})) == 16


def test_a_replayed_copy_of_libero_is_read_as_it_is(tmp_path):
    rows = read(libero(tmp_path / "a.hdf5", is_late=False))
    moved = rows.next_state["joint_states"] - rows.state["joint_states"]
    torch.testing.assert_close(moved[~rows.terminated], rows.action[~rows.terminated])
    assert len(rows) == 16
    libero(tmp_path / "b.hdf5", is_late=True)
    with pytest.raises(ValueError, match="LIBERO"):
        DatasetReader(tmp_path)
