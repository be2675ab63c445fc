import dataclasses
import json
import shutil
import tracemalloc
import warnings
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from pixel_envs import noise, pixels
from small_disk import on_small_disk
from toy_envs import assert_same_rows, collect, count, single_stepper, table, vector_stepper

from fastrl_lite import FileStorage, ReplayBuffer, StepBatch, StorageError, VectorStepper, open_store
from fastrl_lite.cli import main
from fastrl_lite.interop import reading
from fastrl_lite.interop.minari.export import export
from fastrl_lite.interop.minari.source import MinariSource

FIXTURES = Path(__file__).parents[1] / "fixtures" / "minari"
ID = "toy/rows-v0"
pytestmark = pytest.mark.filterwarnings("ignore:exported")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    (root := tmp_path / "minari").mkdir()
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(root))
    return root


def buffer_of(rows, capacity=None, **options):
    rows = rows if isinstance(rows, StepBatch) else collect(rows)
    buffer = ReplayBuffer(capacity or len(rows), **options)
    buffer.extend(rows)
    return buffer


def imported(dataset_id=ID):
    return StepBatch.cat(MinariSource(dataset_id).scan(7))


def assert_lossless(buffer):
    advanced = []
    assert export(buffer, ID, advanced.append) == sum(advanced) == len(buffer)
    assert_same_rows(imported(), buffer[:], ignore=())
    assert imported().fields == buffer.fields
    dataset = minari.load_dataset(ID)
    assert sum(len(episode) for episode in dataset) == dataset.total_steps == len(buffer)
    assert "total_steps" in repr(dataset[0])
    return dataset


def test_the_command_line_goes_there_and_back(tmp_path, capsys):
    run, back = str(tmp_path / "run"), str(tmp_path / "back")
    assert main(["collect", "CartPole-v1", "--steps", "150", "--num-envs", "3", "--seed", "0", "--out", run]) == 0
    warnings.simplefilter("always", UserWarning)  # pytest restores the filters
    assert main(["convert", run, "minari:cartpole/random-v0"]) == 0
    assert "3 unfinished" in capsys.readouterr().err
    assert main(["convert", "minari:cartpole/random-v0", back]) == 0
    with ReplayBuffer.open(run) as first, ReplayBuffer.open(back) as second:
        assert_same_rows(second[:], first[:], ignore=())
        assert second.read_notes() == first.read_notes()
        lengths = first.episodes().length
    dataset = minari.load_dataset("cartpole/random-v0")
    env = dataset.recover_environment()
    assert env.spec.id == "CartPole-v1"
    assert (dataset.observation_space, dataset.action_space) == (env.observation_space, env.action_space)
    assert sorted(len(episode) for episode in dataset) == sorted(lengths)
    assert list(minari.list_local_datasets()) == ["cartpole/random-v0"]
    assert minari.namespace.list_local_namespaces() == ["cartpole"]
    capsys.readouterr()
    assert main(["inspect", "minari:cartpole/random-v0", "--json", "--plot", str(tmp_path / "plot.png")]) == 0
    assert json.loads(capsys.readouterr().out)["unfinished"] == 3
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("end", ["terminated", "truncated", "both"])
def test_minari_sees_what_the_env_did(end):
    steps = single_stepper([count(2, end)], 3, lambda state: 7, terminate_on_truncation=True, info_keys=["mask"])
    dataset = assert_lossless(buffer_of(steps))
    whole, unfinished = dataset
    assert (whole.observations.tolist(), whole.rewards.tolist()) == ([0, 1, 2], [1, 2])
    assert (whole.actions.tolist(), whole.infos["mask"].tolist()) == ([7, 7], [0, 1, 2])
    assert whole.terminations.tolist() == [False, end != "truncated"]
    assert whole.truncations.tolist() == [False, end != "terminated"]
    assert (unfinished.terminations.tolist(), unfinished.truncations.tolist()) == ([False], [True])
    assert dataset.action_space == spaces.Discrete(8)


NESTED = spaces.Dict(
    pixels=pixels(32, 32, 3),
    parts=spaces.Tuple([spaces.Discrete(5, start=-2), spaces.MultiBinary(3), spaces.Box(-1, 1, (2,), np.float64)]),
)
ACTIONS = spaces.Tuple([spaces.MultiDiscrete([3, 4]), spaces.Dict(push=spaces.Box(-1, 1, (2,)))])


@pytest.mark.parametrize("piece_bytes", [1, 25_000, 1 << 24])
def test_nested_spaces_images_and_extras_survive_wherever_rows_are_cut(piece_bytes, monkeypatch):
    monkeypatch.setattr(reading, "_PIECE_BYTES", piece_bytes)
    envs = [noise(NESTED, ACTIONS, 3), noise(NESTED, ACTIONS, 5)]
    rows = collect(single_stepper(envs, 7, seed=0, include_images=True, info_keys=["lives"]))
    noisy = torch.rand(14, 2, generator=torch.Generator().manual_seed(0))
    extras = {
        "log_prob": noisy.bfloat16(),
        "big": torch.full((14,), 2**53 + 1),
        "nan": torch.full((14,), torch.nan).half(),
        "reward/forward": (noisy, noisy > 0.5),
        "memory": {"a/b": noisy.bfloat16(), "cells": (noisy.cfloat(), noisy[:, :0])},
    }
    dataset = assert_lossless(buffer_of(rows.replace(**extras)))
    first, episode = rows[rows.episode_id == rows.episode_id[0]], dataset[0]
    assert np.array_equal(episode.observations["pixels"][1:], first.next_state["pixels"])
    assert np.array_equal(episode.infos["image"][:-1], first.image)
    assert np.array_equal(episode.actions[1]["push"], first.action[1]["push"])
    for step in rows:
        assert dataset.observation_space.contains(as_numpy(step.next_state))
        assert dataset.action_space.contains(as_numpy(step.action))
    assert dataset.observation_space["pixels"] == NESTED["pixels"]
    assert isinstance(dataset.action_space[0], spaces.MultiDiscrete)


def as_numpy(value):
    if isinstance(value, dict):
        return {key: as_numpy(part) for key, part in value.items()}
    return tuple(map(as_numpy, value)) if isinstance(value, tuple) else value.numpy()


def test_bfloat16_observations_come_back_and_minari_sees_float32():
    rows = collect(vector_stepper([count(3)], 6))
    dataset = assert_lossless(
        buffer_of(rows.replace(state=rows.state.bfloat16(), next_state=rows.next_state.bfloat16()))
    )
    assert dataset[1].observations.tolist() == [100, 101, 102, 103]


def test_a_buffer_with_frames_comes_back_as_one(tmp_path):
    def stacked():
        return gym.wrappers.FrameStackObservation(noise(pixels(8, 8))(), 4)

    with buffer_of(vector_stepper([stacked] * 2, 8), location=tmp_path / "run", frames="dedupe") as buffer:
        assert main(["convert", buffer.location, f"minari:{ID}"]) == 0
        assert main(["convert", f"minari:{ID}", str(tmp_path / "back")]) == 0
        with ReplayBuffer.open(tmp_path / "back") as back:
            assert back.frames == "dedupe"
            assert_same_rows(back[:], buffer[:], ignore=())


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.db"])
def test_stores_and_datasets_export_too(name, tmp_path):
    rows = collect(vector_stepper([count(2), count(3, "terminated")], 7))
    with open_store(tmp_path / name) as store:
        store.write(rows)
    assert main(["convert", str(tmp_path / name), f"minari:{ID}"]) == 0
    assert main(["convert", f"minari:{ID}", "minari:copy-v1"]) == 0
    assert_same_rows(imported("copy-v1"), rows, ignore=())


def test_minaris_directory_may_be_relative(root, monkeypatch):
    monkeypatch.chdir(root)
    monkeypatch.setenv("MINARI_DATASETS_PATH", "not/yet/made")
    assert_lossless(buffer_of(vector_stepper([count(3)], 3)))


def test_partial_episodes_are_kept_and_counted():
    buffer = buffer_of(vector_stepper([count(4), count(5)], 8), capacity=12)
    with pytest.warns(UserWarning, match="exported 4 episodes: 1 unfinished.*; 2 whose start is missing"):
        dataset = assert_lossless(buffer)
    assert dataset[0].observations.tolist() == [2, 3, 4]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        export(buffer_of(vector_stepper([count(4)], 8)), "whole-v0")


@pytest.mark.parametrize(
    ("length", "end", "change"),
    [
        (4, "truncated", lambda pipe: pipe.nstep(2).firstlast(0.5)),
        (2, "terminated", lambda pipe: pipe.nstep(2).firstlast(0.5)),
        (99, "truncated", lambda pipe: pipe.nstep(2).firstlast(1.0)),
        (99, "truncated", lambda pipe: pipe.nstep(2).firstlast(0.0)),
        (8, "terminated", lambda pipe: pipe.nskip(4)),
        (8, "terminated", lambda pipe: pipe.nskip(4, accumulate=True, gamma=1.0)),
        (4, "terminated", lambda pipe: pipe.nstep(2).flatten_nstep()),
    ],
)
@pytest.mark.parametrize("piece_bytes", [1, 1 << 24])
def test_merged_skipped_and_repeated_steps_are_refused(length, end, change, piece_bytes, root, monkeypatch):
    monkeypatch.setattr(reading, "_PIECE_BYTES", piece_bytes)
    with pytest.raises(ValueError, match=r"needs unmerged steps, but step \d of episode"):
        export(buffer_of(change(vector_stepper([count(length, end)] * 2, 8))), ID)
    assert not list(root.iterdir())


def test_rows_that_minari_cannot_hold_are_refused_by_name(root, tmp_path):
    rows = collect(vector_stepper([count(3)], 3))
    store = FileStorage(tmp_path / "mixed.jsonl")
    store.write(rows), store.write(rows.replace(reward=rows.reward.double()))
    for source, message in [
        (ReplayBuffer(3), "no rows"),
        (FileStorage(tmp_path / "empty.jsonl"), "no rows"),
        (store, "'reward' is float64 in some rows"),
        (buffer_of(StepBatch({"state": rows.state, "reward": rows.reward})), "lack action, next_state, episode_id"),
        (buffer_of(rows.replace(next_state=rows.next_state.double())), "same shapes and dtypes"),
        (buffer_of(rows.replace(action={"a/b": rows.action})), "'action.a/b'"),
        (buffer_of(rows.replace(action=rows.action.cfloat())), "'action' is complex64"),
    ]:
        with pytest.raises(ValueError, match=message):
            export(source, ID)
    assert not list(root.iterdir())


def test_a_failure_midway_leaves_nothing(root, monkeypatch):
    monkeypatch.setattr(reading, "_PIECE_BYTES", 1)
    buffer = buffer_of(vector_stepper([count(3)], 6))

    def interrupt(rows):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export(buffer, ID, interrupt)
    with pytest.raises(StorageError, match="evicted rows"):
        export(buffer, ID, lambda rows: buffer.extend(buffer[:]))
    assert not list(root.iterdir())


@pytest.mark.parametrize("width", [1, 5000])
def test_an_export_to_a_full_disk_is_an_error_and_leaves_nothing(root, width):
    def work():
        with pytest.raises(StorageError, match="disk is full"):
            export(buffer, ID)
        assert not list(root.iterdir())

    buffer = buffer_of(collect(vector_stepper([count(2)], 1000)).replace(wide=torch.ones(1000, width)))
    on_small_disk(root, work, megabytes=2)


def test_a_dataset_is_never_overwritten_even_one_that_appears_meanwhile():
    first, second = (buffer_of(vector_stepper([count(3)], steps)) for steps in (3, 6))
    with pytest.raises(StorageError, match="rows-v0"):
        export(second, ID, lambda rows: export(first, ID))
    with pytest.raises(ValueError, match="exists already"):
        export(second, ID)
    assert_same_rows(imported(), first[:])


@pytest.mark.parametrize("name", ["../out-v0", "ab/../../out-v0", "/out-v0", "ab//c-v0", "no-version", "", "a b-v0"])
def test_an_id_is_not_a_path(name, root):
    for use in (MinariSource, lambda name: export(ReplayBuffer(1), name)):
        with pytest.raises(ValueError, match="not a Minari dataset id"):
            use(name)
    assert list(root.parent.rglob("*")) == [root]


def test_notes_do_not_choose_a_module_to_import(tmp_path, monkeypatch):
    (tmp_path / "noted_env.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    buffer = buffer_of(vector_stepper([count(3)], 3))
    buffer.write_notes({"runs": [{"env": "noted_env:CartPole-v1"}]})
    dataset = assert_lossless(buffer)
    assert (dataset.env_spec, dataset.observation_space.shape) == (None, ())  # nor are these CartPole's rows
    assert not (tmp_path / "imported").exists()


def test_one_long_episode_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_PIECE_BYTES", 1 << 18)
    rows = collect(VectorStepper([count(400)], n=400)).replace(wide=torch.ones(400, 10_000))
    with buffer_of(rows, location=tmp_path / "run") as buffer:
        export(buffer_of(rows[:1]), "warm-v0")
        tracemalloc.start()
        try:
            export(buffer, ID)
            assert sum(map(len, MinariSource(ID).scan(256))) == 400
            assert tracemalloc.get_traced_memory()[1] < rows.wide.nbytes / 4
        finally:
            tracemalloc.stop()


def test_a_dataset_from_minaris_data_collector_matches_its_env(root):
    # The fixture: DataCollector(gym.make("Taxi-v4", max_episode_steps=5), record_infos=True), episodes seeded 0 and 1.
    shutil.copytree(FIXTURES, root, dirs_exist_ok=True)
    rows, env = imported("foreign/taxi-v0"), minari.load_dataset("foreign/taxi-v0").recover_environment()
    ours = collect(VectorStepper([lambda: env], n=1, info_keys=["action_mask", "prob"]))
    assert {leaf for leaf in rows.list_leaves() if "prob" not in leaf.name} <= set(ours.list_leaves())
    assert set(rows.fields) == set(ours.fields)
    assert table(rows, "episode_n", "step_n") == [(episode, step) for episode in (1, 2) for step in range(1, 6)]
    assert rows.next_step_n.equal(rows.step_n + 1)
    assert len(rows.episode_id.unique()) == 2
    assert not torch.isin(rows.episode_id, imported("foreign/taxi-v0").episode_id).any()
    for step in rows:
        if step.step_n == 1:
            (state, info), total = env.reset(seed=step.episode_n.item() - 1), 0
        assert (step.state, step.action_mask.tolist()) == (state, info["action_mask"].tolist())
        state, reward, terminated, truncated, info = env.step(step.action.item())
        total += reward
        assert (step.next_state, step.next_action_mask.tolist()) == (state, info["action_mask"].tolist())
        assert (step.reward, step.total_reward, step.discount) == (reward, total, 1)
        assert (step.terminated, step.truncated) == (terminated, truncated)


def foreign(episodes, observation_space, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about authors and links
        return minari.create_dataset_from_buffers(
            ID, episodes, observation_space=observation_space, action_space=spaces.Box(-1, 1, (1,)), **options
        )


def two_steps(observations, action_dtype=np.float64, **infos):
    ends = {"terminations": [False, True], "truncations": [False, False]}
    actions = np.ones((2, 1), action_dtype)
    return EpisodeBuffer(observations=observations, actions=actions, rewards=[1, 0.5], **ends, infos=infos)


def test_foreign_nested_spaces_and_unsteady_infos(tmp_path):
    space = spaces.Dict(view=pixels(32, 32, 3), pair=spaces.Tuple([spaces.Discrete(3), spaces.Discrete(9)]))
    seen = {"view": np.full((3, 32, 32, 3), 128, np.uint8), "pair": (np.arange(3), np.arange(3) + 5)}
    common = {"text": ["a", "b", "c"], "reward": np.ones(3), "stats": {"late": np.array([3, 4])}}
    episodes = [
        two_steps(seen, cost=np.arange(3), once=np.ones(3), **common),
        two_steps(seen, cost=np.ones(3) / 2, **common),
    ]
    foreign(episodes, space)
    with pytest.warns(UserWarning, match="left out the infos once, reward, text"):
        rows = imported()
    assert (rows.state["view"] == 128).all()
    assert rows.next_state["pair"][1].tolist() == [6, 7, 6, 7]
    assert rows.action.dtype == rows.reward.dtype == torch.float32
    assert table(rows[:2], "reward", "total_reward", "discount") == [(1, 1, 1), (0.5, 1.5, 0)]
    assert table(rows, "cost", "next_cost") == [(0, 1), (1, 2), (0.5, 0.5), (0.5, 0.5)]
    assert (rows.stats["late"].tolist(), rows.next_stats["late"].tolist()) == ([0, 3, 0, 3], [3, 4, 3, 4])
    with pytest.warns(UserWarning, match="left out"):
        export(MinariSource(ID), "again-v0")
    assert minari.load_dataset("again-v0").observation_space == space


def test_a_text_space_is_refused_by_name():
    foreign([two_steps({"mission": ["a", "b", "c"]})], spaces.Dict(mission=spaces.Text(5)))
    with pytest.raises(TypeError, match=r"space of 'state\.mission' gives text"):
        MinariSource(ID)


def test_minari_can_combine_and_extend_what_we_wrote():
    rows = collect(vector_stepper([count(3)], 3, lambda state: 1))
    dataset = assert_lossless(buffer_of(rows))
    minari.combine_datasets([dataset, dataset], "both-v0")
    assert table(imported("both-v0")) == table(rows) * 2
    more = {
        name: getattr(dataset[0], name)
        for name in ("observations", "actions", "rewards", "terminations", "truncations")
    }
    dataset.update_dataset_from_buffer([EpisodeBuffer(**more, infos={})])
    assert table(imported()) == table(rows) * 2


def test_rows_without_next_step_n_are_exported_unless_they_were_merged():
    merged = collect(vector_stepper([count(5)], 5).nstep(2).firstlast(0.5)).drop("next_step_n")
    with pytest.raises(ValueError, match="next_step_n"):
        export(buffer_of(merged), ID, lambda rows: None)
    assert_lossless(buffer_of(collect(vector_stepper([count(3)], 3, lambda state: 1)).drop("next_step_n")))


def test_version_1_still_opens(root):
    shutil.copytree(FIXTURES, root, dirs_exist_ok=True)
    rows = imported("count-v1")
    expected = collect(vector_stepper([count(2), count(3, "terminated")], 3, lambda state: 1, info_keys=["mask"]))
    assert_same_rows(rows, expected.drop("next_step_n"), ignore=("proc_id", "episode_id"))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("metadata.json", lambda text: text.replace(b'"version": 1', b'"version": 3'), "version 3, newer"),
        ("metadata.json", lambda text: text[:-9], "damaged"),
        ("metadata.json", lambda text: text.replace(b'"total_episodes": 3', b'"total_episodes": 2'), "holds 5 steps"),
        ("metadata.json", lambda text: text.replace(b'"total_episodes": 3', b'"total_episodes": 4'), "damaged"),
        ("main_data.hdf5", lambda data: data[: len(data) // 2], "cannot be read"),
    ],
)
def test_damage_names_the_dataset(file, change, message, root):
    shutil.copytree(FIXTURES, root, dirs_exist_ok=True)
    path = root / "count-v1" / "data" / file
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(StorageError, match=f"minari:count-v1.*{message}"):
        imported("count-v1")


def test_a_missing_dataset_is_an_error_and_no_target_is_made(tmp_path, capsys):
    assert main(["convert", "minari:not/here-v0", str(tmp_path / "out")]) == 1
    assert "no Minari dataset not/here-v0" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def edit_metadata(root, *dropped, **changed):
    path = root / ID / "data" / "metadata.json"
    metadata = {key: value for key, value in json.loads(path.read_text()).items() if key not in dropped}
    path.write_text(json.dumps(metadata | changed))


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize(("version", "is_jpeg"), [("0.5.2", False), ("0.5.3", True)])
def test_images_from_before_the_metadata_said_how_they_are_stored(root, data_format, version, is_jpeg):
    frames = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    dataset = foreign(
        [two_steps(frames, np.float32)], pixels(32, 32, 3), data_format=data_format, jpeg_encoding=is_jpeg
    )
    expected = dataset[0].observations
    edit_metadata(root, "jpeg_encoding", minari_version=version)
    assert np.array_equal(imported().next_state, expected[1:]) and np.array_equal(expected, frames) != is_jpeg


@pytest.mark.parametrize("env_id", ["Named-v0", "CartPole-v1"])
def test_metadata_with_no_spaces_imports_nothing(root, tmp_path, monkeypatch, env_id):
    (tmp_path / "named_env.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    space = spaces.Dict(view=pixels(32, 32, 3), pair=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,))]))
    seen = {"view": np.full((3, 32, 32, 3), 128, np.uint8), "pair": (np.arange(3), np.ones((3, 2), np.float32))}
    foreign([two_steps(seen)], space)
    expected = imported()
    spec = dataclasses.replace(gym.spec("CartPole-v1"), id=env_id, entry_point="named_env:Env")
    edit_metadata(root, "observation_space", env_spec=spec.to_json())
    assert_same_rows(imported(), expected, ignore=["episode_id"])
    edit_metadata(root, "action_space")
    assert imported().action.tolist() == [[1], [1]] and not (tmp_path / "imported").exists()


def test_metadata_with_no_spaces_takes_those_of_a_registered_env(root):
    foreign([two_steps(np.zeros((3, 3), np.float32), np.float32)], spaces.Box(-9, 9, (3,)), data_format="arrow")
    edit_metadata(root, "observation_space", "action_space")
    with pytest.raises(StorageError, match="does not say its spaces"):
        imported()
    edit_metadata(root, env_spec=gym.spec("Pendulum-v1").to_json())
    assert MinariSource(ID).spaces.action == spaces.Box(-2, 2, (1,)) and imported().state.shape == (2, 3)


def test_a_long_foreign_episode_is_never_held_whole(monkeypatch):
    steps, ends = np.arange(201, dtype=np.float32), [False] * 199 + [True]
    wide = steps[:, None] * np.ones(20_000, np.float32)
    infos = {"wide": wide, "late": steps[1:]}
    episode = EpisodeBuffer(None, None, None, wide, np.ones((200, 1)), [1.0] * 200, ends, ends, infos)
    foreign([episode], spaces.Box(0, 200, (20_000,)))
    monkeypatch.setattr(reading, "_PIECE_BYTES", 1 << 20)
    names = ("step_n", "total_reward", "next_late", "late")
    tracemalloc.start()
    try:
        found = []
        for batch in MinariSource(ID).scan(256):
            assert batch.state.equal(batch.wide) and batch.next_state[:, 0].equal(batch.next_late)
            found += table(batch, *names)
        assert tracemalloc.get_traced_memory()[1] < wide.nbytes / 2
    finally:
        tracemalloc.stop()
    assert found == [(step, step, step, step - 1) for step in range(1, 201)]
