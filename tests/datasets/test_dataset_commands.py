"""`inspect` and `convert` on robot datasets, and their flags for datasets."""

import json

import numpy as np
import pytest
import robot_samples as samples

from fastrl_lite import open_store
from fastrl_lite.cli import main


def test_time_limit(tmp_path, capsys):
    np.savez(path := tmp_path / "a.npz", obs=range(8), actions=[0] * 8, rewards=[1] * 8, dones=[0, 1, 0, 0, 1, 0, 0, 1])
    assert main(["inspect", str(path)]) == 1 and "--time-limit=3" in capsys.readouterr().err
    for limit, truncated in (("3", 2), ("inf", 0), ("all", 3)):
        assert main(["inspect", str(path), "--json", "--time-limit", limit]) == 0
        assert json.loads(capsys.readouterr().out)["truncated"] == truncated
    for flag in ("--time-limit", "--image-size"):
        assert main(["inspect", str(path), flag, "x"]) == 1 and flag in capsys.readouterr().err


def test_videos_are_inspected_and_converted(tmp_path, capsys):
    pytest.importorskip("av")
    (source := tmp_path / "robot").mkdir()
    assert main(["inspect", str(samples.lerobot(source)), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["layout"], report["rows"]) == ("LeRobot", sum(samples.LENGTHS))
    assert main(["convert", str(source), str(tmp_path / "buffer"), "--image-size", "16x48"]) == 0
    with open_store(tmp_path / "buffer") as buffer:
        state = buffer[:].state
    assert samples.numbers_shown(state["images"]["top"]) == state["state"].tolist()
    assert state["images"]["top"].shape[1:] == (3, 16, 48)


@pytest.mark.parametrize("url", ["redis://me:hunter2@127.0.0.1:1/0", "me:hunter2@host", "host=a password=hunter2"])
def test_a_password_after_minari_is_not_quoted(url, tmp_path, capsys):
    pytest.importorskip("minari")
    np.savez(source := tmp_path / "a.npz", state=[0, 1], action=[0, 0])
    name = f"minari:{url}"
    for command in (["inspect", name], ["convert", name, str(tmp_path / "b")], ["convert", str(source), name]):
        assert main(command) == 1 and "hunter2" not in "".join(capsys.readouterr())


def test_convert_does_not_drop_a_column_named_sample_key(tmp_path, capsys):
    (source := tmp_path / "a.jsonl").write_text('{"x": 1, "sample_key": 7}\n')
    assert main(["convert", str(source), str(tmp_path / "b")]) == 1 and "sample_key" in capsys.readouterr().err
    assert not (tmp_path / "b").exists()


def test_an_export_to_minari_does_not_drop_a_column_named_sample_key(tmp_path, monkeypatch, capsys):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    row = {"state": [0.5], "action": 0, "next_state": [1.5], "reward": 1.0, "discount": 0.0, "terminated": True}
    row |= {"truncated": False, "env_id": 0, "episode_id": 1, "step_n": 1}
    (source := tmp_path / "a.jsonl").write_text(json.dumps(row | {"sample_key": 7}) + "\n")
    assert main(["convert", str(source), "minari:mine/a-v0"]) == 1 and "sample_key" in capsys.readouterr().err
    source.write_text(json.dumps(row) + "\n")
    assert main(["convert", str(source), "minari:mine/a-v0"]) == 0
