"""Picture k is row k's, on videos and encoded pictures that show their number."""

import json
import tracemalloc
from contextlib import closing

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from dataset_samples import read
from robot_samples import encoded, lerobot, numbers_shown, write_hdf5, write_video
from toy_envs import collect

from fastrl_lite import DatasetReader, ReplayBuffer, data_loader

pytest.importorskip("av")
LENGTHS = [45, 3, 70, 1, 38]


def assert_pictures_fit(rows, count=157):
    assert numbers_shown(rows.state["images"]["top"]) == rows.state["state"].tolist() and len(rows) == count


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.filterwarnings("error::UserWarning")
def test_each_row_has_its_own_frame_and_task(tmp_path, version):
    (folder := tmp_path / "robot").mkdir()
    lerobot(folder, version, LENGTHS, state="state" if version == 2 else "observation.state")
    with ReplayBuffer(200, tmp_path / "buffer") as buffer:
        DatasetReader(folder, 16).sink(buffer).run()
        rows = buffer[:]
    assert_pictures_fit(rows)
    assert rows.task[:3] == ["push", "pull", "push"]
    scaled = read(folder, image_size=(16, 48))
    assert_pictures_fit(scaled)
    for pictures, shape in ((rows, (3, 32, 96)), (scaled, (3, 16, 48))):
        top = pictures.state["images"]["top"]
        assert top.shape[1:] == shape and top.dtype == torch.uint8
    with closing(data_loader(DatasetReader(folder, 16), 2)) as loader:
        assert_pictures_fit(collect(loader))
    min((folder / "data").rglob("*.parquet")).unlink()  # a folder may hold only some of its episodes
    assert_pictures_fit(read(folder), 112 if version == 2 else 109)


def test_memory_does_not_grow_with_an_episodes_length(tmp_path):
    reader = DatasetReader(lerobot(tmp_path, 2, [600]), 8, image_size=(128, 192))
    tracemalloc.start()
    try:
        assert sum(map(len, reader)) == 600
        assert tracemalloc.get_traced_memory()[1] < 600 * 3 * 128 * 192 / 2
    finally:
        tracemalloc.stop()


def test_a_resume_in_mid_video(tmp_path):
    lerobot(tmp_path, 3, LENGTHS)
    loader, resumed = (data_loader(DatasetReader(tmp_path, 100)) for _ in range(2))
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert_pictures_fit(collect(resumed), 57)


def test_a_seek_to_just_before_a_keyframe_of_an_open_gop(tmp_path):
    (video,) = lerobot(tmp_path, 3, [90] + [1] * 13).rglob("*.mp4")
    options = {"x265-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0:pools=none:log-level=none"}
    write_video(video, [*range(90), *range(100, 1400, 100)], "libx265", options)
    reader = DatasetReader(tmp_path, 1)
    for given, _ in enumerate(reader, 1):
        if 90 <= given < 103:
            resumed = DatasetReader(tmp_path, 1)
            resumed.load_state_dict(reader.state_dict())
            assert_pictures_fit(collect(resumed), 103 - given)
    steps = max((tmp_path / "data").rglob("*.parquet"))
    rows = pq.read_table(steps)
    pq.write_table(rows.take(np.arange(len(rows))[::-1]), steps)  # so each frame needs a seek back
    assert_pictures_fit(read(tmp_path), 103)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("fault", ["missing", "cut", "empty", "short", "pointer"])
def test_a_bad_video_is_named(tmp_path, version, fault):
    video = max(lerobot(tmp_path, version, [9, 9, 30]).rglob("*.mp4"))
    if fault == "missing":
        video.unlink()
    elif fault == "short":
        write_video(video, range(29 if version == 2 else 47))
    else:
        cut = video.read_bytes()[:-200]
        video.write_bytes({"cut": cut, "empty": b"", "pointer": b"version https://git-lfs.github.com/spec/v1"}[fault])
    with pytest.raises(ValueError, match=video.name):
        read(tmp_path)
    assert len(read(tmp_path, drop=["observation.images.top"])) == 48


def test_a_video_outside_the_folder_is_not_opened(tmp_path):
    info = lerobot(tmp_path, 2, [2]) / "meta" / "info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"video_path": "../a.mp4"}))
    with pytest.raises(ValueError, match="outside its folder"):
        DatasetReader(tmp_path)


def with_pictures(files, container, folder):
    count = len(files)
    columns = {"action": np.ones(count), "reward": np.ones(count), "terminated": np.arange(count) == count - 1}
    if container == "arrow":
        return pa.table(columns | {"state": [{"bytes": file, "path": "a"} for file in files]})
    if container == "padded":
        width = max(map(len, files)) + 9
        state = np.array([np.frombuffer(file.ljust(width, b"\0"), np.uint8) for file in files])
    elif container == "strings":
        state = np.array(files)
    else:
        state = np.empty(count, h5py.vlen_dtype(np.uint8))
        state[:] = [np.frombuffer(file, np.uint8) for file in files]
    return write_hdf5(folder / "a.hdf5", columns | {"state": state})


@pytest.mark.parametrize("container", ["arrow", "padded", "strings", "lists"])
@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_encoded_pictures(tmp_path, container, kind):
    files = [encoded(number, kind) for number in range(40)]
    rows = read(with_pictures(files, container, tmp_path), image_size=(16, 48))
    assert numbers_shown(rows.state) == list(range(40)) and numbers_shown(rows.next_state) == [*range(1, 40), 39]
    files[35] = files[35][: len(files[35]) // 2]
    with pytest.raises(ValueError, match="row 35: column 'state'"):
        read(with_pictures(files, container, tmp_path))


def test_image_size_is_a_pair_and_scales_no_plain_array():
    source = {"state": np.zeros((2, 8, 8, 3), np.uint8), "action": [0, 0], "terminated": [0, 1]}
    for size in ((4, 4), 4, (0, 4)):
        with pytest.raises((TypeError, ValueError), match="image_size"):
            DatasetReader(source, image_size=size)


def test_aloha_frames_come_back_as_the_rgb_that_opencv_was_given(tmp_path):
    files = [np.frombuffer(encoded(number, "JPEG", as_bgr=True), np.uint8) for number in range(3)]
    padded = np.stack([np.pad(file, (0, 4000 - len(file))) for file in files])
    columns = {"observations/images/top": padded, "observations/qpos": np.ones((3, 2)), "action": np.ones((3, 2))}
    source = write_hdf5(tmp_path / "episode_0.hdf5", columns | {"compress_len": np.float32([list(map(len, files))])})
    for drop in ([], ["compress_len"]):
        assert numbers_shown(read(source, drop=drop).state["images"]["top"]) == [0, 1, 2]


def test_a_video_of_depths_is_not_given_as_rgb(tmp_path):
    info, camera = lerobot(tmp_path, 2, [2]) / "meta" / "info.json", "observation.images.top"
    features = {camera: {"dtype": "video", "info": {"video.is_depth_map": True}}}
    info.write_text(json.dumps(json.loads(info.read_text()) | {"features": features}))
    with pytest.raises(ValueError, match="drop="):
        DatasetReader(tmp_path)
    assert len(read(tmp_path, drop=[camera])) == 2
