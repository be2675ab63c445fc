import itertools
import json
import os
import pty
import re
import signal
import subprocess
import sys
import termios
import weakref
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from servers import wait_until
from toy_envs import assert_same_rows, collect

from fastrl_lite import FileStorage, ParquetStorage, ReplayBuffer, StepBatch, VectorStepper, open_store
from fastrl_lite.cli import main

POLICIES = """
import torch
def left(obs): return 0, {"value": obs[:, 0]}
def misshapen(obs): return torch.zeros(len(obs), 3)
def illegal(obs): return 7
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty directory that has policies beside it, and gives its output and errors."""
    (tmp_path / "policies.py").write_text(POLICIES)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.syspath_prepend(tmp_path)

    def run(line, status=0):
        assert main(line.split()) == status, capsys.readouterr()
        return capsys.readouterr()

    return run


def files():
    return {
        os.path.join(at, name): os.path.isdir(os.path.join(at, name)) or open(os.path.join(at, name), "rb").read()
        for at, folders, names in os.walk(".")
        for name in folders + names
    }


@pytest.mark.parametrize("flags", ["", "--nsteps 3", "--nsteps 3 --nskips 4 --gamma 0.9"])
def test_inspect_counts_each_episode_once(run, flags):
    run(f"collect CartPole-v1 --steps 5000 --num-envs 16 --seed 0 --out runs/a {flags}")
    report, steps = (
        json.loads(run("inspect runs/a --json").out),
        collect(VectorStepper("CartPole-v1", num_envs=16, seed=0, n=5000)),
    )
    assert (report["capacity"], report["episodes"]) == (5000, steps.terminated.sum())
    assert report["mean_return"] == pytest.approx(steps.total_reward[steps.terminated].mean())
    assert (report["rows"] == 5000) == ("nskips" not in flags) and report["rows"] == len(ReplayBuffer.open("runs/a"))
    assert f"{report['episodes']} finished" in run("inspect runs/a").out and report["fields"]["state"]["shape"] == [4]


def test_collect_equals_the_pipeline(run):
    run("collect Pendulum-v1 --steps 500 --num-envs 2 --nsteps 3 --nskips 2 --gamma 0.5 --seed 4 --out a")
    pipe = VectorStepper("Pendulum-v1", num_envs=2, seed=4, n=500).nskip(2, True, 0.5).nstep(3).firstlast(0.5)
    assert_same_rows(ReplayBuffer.open("a")[:], collect(pipe), ignore=["episode_id"])


def test_continuing_a_buffer(run):
    line = "collect CartPole-v1 --steps 100 --out a"
    assert run(f"{line} --seed 0 --capacity 300").err == run(f"{line} --seed 1").err == ""
    assert not run(f"{line} --seed 0").err
    before = files()
    assert "--evict" in run(f"{line} --seed 2", 1).err and "capacity 300" in run(f"{line} --capacity 900", 1).err
    assert files() == before
    assert not run(f"{line} --seed 2 --evict --gamma 0.5").err  # single steps have no gamma
    assert ReplayBuffer.open("a").total_added == 400


@pytest.mark.parametrize("place", ["a", "a.jsonl", "a.parquet", "a.db", "redis"])
def test_another_gamma_is_refused_before_anything_is_written(run, place, request):
    place = request.getfixturevalue("redis_server").url() if place == "redis" else place
    line, room = "collect CartPole-v1 --steps 20", "" if place.startswith("a.") else "--capacity 200"

    def rows_and_gamma():
        report = json.loads(run(f"inspect {place} --json").out)
        return report["rows"], report["gamma"]

    run(f"{line} --out {place} {room}")
    assert rows_and_gamma() == (20, None) and "\ngamma" not in run(f"inspect {place}").out
    run(f"{line} --out {place} --nsteps 3 --gamma 0.9")
    assert rows_and_gamma() == (40, 0.9) and "gamma     0.9" in run(f"inspect {place}").out
    run("collect CartPole-v1 --steps 600 --out other.jsonl")  # single steps, which the place would take
    run(f"{line} --out other.jsonl --nsteps 3 --gamma 0.5")
    for refused in (
        f"{line} --out {place} --nsteps 3 --gamma 0.5",
        f"{line} --out {place} --nskips 2",
        f"convert other.jsonl {place} --append --evict",
    ):
        assert "--gamma 0.9" in run(refused, 1).err
    assert rows_and_gamma() == (40, 0.9)
    run(f"convert {place} copy")
    assert ReplayBuffer.open("copy").gamma == 0.9


@pytest.mark.parametrize("place", ["a", "a.jsonl", "a.parquet", "a.db"])
def test_verify_counts_the_sound_rows(run, place):
    run(f"collect CartPole-v1 --steps 700 --out {place}")
    assert "700 rows, all sound" in run(f"inspect {place} --verify").out
    assert json.loads(run(f"inspect {place} --verify --json").out)["verified"] == 700


@pytest.mark.parametrize("place", ["a", "a.db"])
def test_verify_finds_damage_in_a_field_that_statistics_do_not_read(run, place):
    pixels = np.zeros((9, 300), np.float32)
    pixels[6] = 7.25
    rows = collect(VectorStepper("CartPole-v1", n=9)).replace(pixels=pixels)
    with ReplayBuffer(9, place) if place == "a" else open_store(place) as target:
        (target.extend if place == "a" else target.write)(rows)
    for path, data in files().items():
        if data is not True:
            Path(path).write_bytes(data.replace(np.float32(7.25).tobytes(), np.float32(7.75).tobytes(), 1))
    error = run(f"inspect {place} --verify", 1).err
    if place == "a":
        assert re.search(r"\b6\b", error) and "8 of 9 rows" in error
        run(f"inspect {place}")
    else:
        assert re.search(r"\b7\b", error)  # SQL counts from 1


def test_workers_and_a_policy(run):
    run("collect CartPole-v1 --steps 999 --num-envs 5 --workers 2 --policy policies:left --out a")
    rows = ReplayBuffer.open("a")[:]
    assert (len(rows), len(rows.proc_id.unique()), rows.action.sum()) == (999, 2, 0) and rows.value.equal(
        rows.state[:, 0]
    )


def test_processes_and_a_policy(run):
    run("collect CartPole-v1 --steps 99 --num-envs 5 --processes 2 --seed 0 --policy policies:left --out a")
    expected = collect(VectorStepper(["CartPole-v1"] * 5, lambda state: 0, seed=0, n=99))
    assert ReplayBuffer.open("a")[:].value.equal(expected.state[:, 0])
    assert "--processes" in run("collect CartPole-v1 --steps 9 --processes 2 --workers 2 --out b", 1).err


def test_workers_leave_a_database_as_one_file(run):
    run("collect CartPole-v1 --steps 200 --num-envs 2 --workers 2 --out a.db")
    assert os.listdir() == ["a.db"] and json.loads(run("inspect a.db --json").out)["rows"] == 200


def test_atari_frames(run):
    run("collect ALE/Breakout-v5 --steps 200 --num-envs 2 --nsteps 3 --seed 0 --frames compress --out a")
    run("convert a b")
    report = json.loads(run("inspect b --json").out)
    assert report["frames"] == "compress" and report["fields"]["state"]["shape"] == [4, 84, 84]
    expected = collect(VectorStepper("ALE/Breakout-v5", num_envs=2, seed=0, n=200).nstep(3).firstlast())
    assert_same_rows(ReplayBuffer.open("b")[:], expected, ignore=["episode_id"])


def test_convert_goes_through_every_kind_of_place(run, redis_server, postgres_server):
    run("collect Blackjack-v1 --steps 700 --num-envs 3 --nsteps 2 --out first.jsonl")
    places = [
        "first.jsonl",
        "ring",
        "rows.parquet",
        "a?b%20.db",
        redis_server.url(),
        postgres_server.url(),
        "sqlite:///other.sqlite",
        "last",
    ]
    expected, report = collect(open_store(places[0]).scan(999)), json.loads(run("inspect first.jsonl --json").out)
    for source, target in itertools.pairwise(places):
        assert "copied 700 rows" in run(f"convert {source} {target}").out
    for place in places:
        with open_store(place) as store:
            assert_same_rows(store.read(999) if hasattr(store, "read") else store[:], expected, ignore=())
        assert json.loads(run(f"inspect {place} --json").out)["episodes"] == report["episodes"] > 100
    assert ReplayBuffer.open("last").capacity == 700 and os.path.exists("a?b%20.db")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("collect Nope-v0 --steps 9 --out new/a", "unknown env id 'Nope-v0'"),
        ("collect CartPole-v1 --steps 0 --out new/a", "--steps"),
        ("collect CartPole-v1 --steps 9 --nsteps 0 --out new/a", "--nsteps"),
        ("collect CartPole-v1 --steps 9 --gamma 2 --out new/a", "gamma"),
        ("collect CartPole-v1 --steps 9 --policy policies --out new/a", "module:callable"),
        ("collect CartPole-v1 --steps 9 --policy policies:absent --out new/a", "absent"),
        ("collect CartPole-v1 --steps 9 --policy policies:misshapen --out new/a", "action has shape"),
        ("collect CartPole-v1 --steps 9 --policy policies:misshapen --out new/a.jsonl", "action has shape"),
        ("collect CartPole-v1 --steps 9 --policy policies:misshapen --out new/a.db", "action has shape"),
        ("collect CartPole-v1 --steps 9 --policy policies:misshapen --out empty --workers 1", "action has shape"),
        ("collect CartPole-v1 --steps 9 --policy policies:misshapen --out ring --seed 5", "action has shape"),
        ("collect CartPole-v1 --steps 9 --policy policies:illegal --out new/a", "invalid"),
        ("collect CartPole-v1 --steps 9 --capacity 99999999999999 --out new/a", "disk"),
        ("collect ALE/Breakout-v5 --steps 2 --capacity 999999999 --out new/a", "disk"),
        ("collect Blackjack-v1 --steps 9 --frames dedupe --out new/a", "stack"),
        ("collect CartPole-v1 --steps 9 --frames dedupe --out a.jsonl", "for buffers"),
        ("collect CartPole-v1 --steps 9 --out other", "notes.txt"),
        ("collect Pendulum-v1 --steps 9 --out ring", "'state'"),
        ("collect CartPole-v1 --steps 9 --policy policies:misshapen --out new/a.parquet", "action has shape"),
        ("inspect absent", "absent"),
        ("inspect absent.parquet", "absent.parquet is missing"),
        ("inspect absent.npz", "absent.npz is missing"),
        ("inspect absent.db", "absent.db"),
        ("inspect other", "manifest.json"),
        ("convert absent.jsonl new/a", "absent.jsonl"),
        ("convert ring ./ring --append", "same place"),
        ("convert bad.jsonl new/a", "line 2"),
        ("convert uneven.jsonl new/a", "'x'"),
        ("convert uneven.jsonl new/a.parquet", "'x'"),
        ("convert log.csv new/a", "no known layout"),
        ("convert log.csv new/a --names state", "--names must be like"),
        ("convert log.csv new/a --names state=x,action=nope", "'nope'"),
        ("convert log.csv new/a.parquet --names state=x,action=a,episode_id=run", "row 1 (line 3): column 'x'"),
        ("convert absent.db new/a --derive", "for data files"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(run, tmp_path, line, cause):
    run("collect CartPole-v1 --steps 9 --capacity 99 --out ring")
    os.mkdir("other"), os.mkdir("empty")
    for name, text in {
        "other/notes.txt": "mine",
        "log.csv": "x,a,run\n0,0,a\n,0,a\n",
        "bad.jsonl": '{"x": 1}\n{oops}\n',
        "uneven.jsonl": '{"x": 1}\n{"x": [1, 2]}\n',
    }.items():
        (tmp_path / "work" / name).write_text(text)
    before, error = files(), run(line, 1).err.rpartition("fastrl-lite: error: ")[2]
    assert cause in error and error.count("\n") == 1
    assert files() == before


class Garbage:
    pass


class PressesCtrlC:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)


def press_in_weakref_callback():
    weakref.finalize(Garbage(), signal.raise_signal, signal.SIGINT)


@pytest.fixture(params=[PressesCtrlC, press_in_weakref_callback])
def ctrl_c_in_a_finalizer(request, run, monkeypatch, tmp_path):
    """Makes the first call of a method run a finalizer that gets a real SIGINT, and lists all calls of that method."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "work" / "minari"))
    os.makedirs(tmp_path / "work" / "minari")

    def arm(owner, name):
        calls, method = [], getattr(owner, name)

        def pressing(*args, **kwargs):
            calls.append(name)
            if len(calls) == 1:
                request.param()
            return method(*args, **kwargs)

        monkeypatch.setattr(owner, name, pressing)
        return calls

    return arm


@pytest.mark.parametrize("moment", ["create_dataset", "close"])
def test_ctrl_c_in_a_finalizer_stops_an_export_and_leaves_no_dataset(run, ctrl_c_in_a_finalizer, moment):
    run("collect CartPole-v1 --steps 2000 --seed 0 --out a")
    before, calls = files(), ctrl_c_in_a_finalizer(h5py.File if moment == "close" else h5py.Group, moment)
    shown = run("convert a minari:cartpole/random-v0", 130)
    assert (shown.out, shown.err) == ("", "fastrl-lite: interrupted\n")
    assert 1 <= len(calls) < 10 and files() == before  # an episode has six arrays


@pytest.mark.parametrize(
    ("line", "owner", "method"),
    [
        ("convert a.jsonl b.jsonl", FileStorage, "write"),
        ("convert a.jsonl b", ReplayBuffer, "extend"),
        ("convert a.jsonl minari:new-v0", ReplayBuffer, "extend"),
        ("inspect a.jsonl", StepBatch, "list_leaves"),
        ("inspect minari:old-v0", ReplayBuffer, "extend"),
    ],
)
def test_ctrl_c_in_a_finalizer_stops_a_command_at_that_batch(run, ctrl_c_in_a_finalizer, line, owner, method):
    run("collect CartPole-v1 --steps 2000 --num-envs 2 --seed 0 --out a")
    run("convert a a.jsonl"), run("convert a minari:old-v0")
    calls = ctrl_c_in_a_finalizer(owner, method)
    shown = run(line, 130)
    assert (shown.out, shown.err, len(calls)) == ("", "fastrl-lite: interrupted\n", 1)
    assert os.listdir("minari") == ["old-v0"]


def test_ctrl_c_in_a_finalizer_stops_collecting(run, ctrl_c_in_a_finalizer):
    calls = ctrl_c_in_a_finalizer(gym.wrappers.TimeLimit, "step")
    shown = run("collect Pendulum-v1 --steps 20000 --out a", 130)
    assert (shown.out, shown.err) == ("", "fastrl-lite: interrupted\n")
    assert len(ReplayBuffer.open("a")) <= len(calls) < 1000


LOG = "x,y,a,pay,run,note\n" + "".join(f"{k},{-k},1,0.5,run {k // 3},{'[1]' * (k % 2)}\n" for k in range(6))
RLLIB = {"obs": [0, 1], "new_obs": [1, 2], "actions": [0, 1], "rewards": [1, 1], "dones": [False, True]}


def test_a_dataset_is_inspected_and_converted_by_names(run):
    os.mkdir("logs")
    Path("logs/a.csv").write_text(LOG)
    names = "--names state=x,y,action=a,reward=pay,episode_id=run"
    shown = run(f"inspect logs {names}").out
    assert "layout    by names\nderived   next_state, total_reward, terminated" in shown
    assert "left out  2 rows, for want of a next state\n          column 'note', which has no value" in shown
    report = json.loads(run(f"inspect logs/a.csv {names} --drop note --json").out)
    assert (report["rows"], report["rows_left_out"], report["columns_left_out"], report["truncated"]) == (4, 2, {}, 2)
    assert "left out 2 rows" in run(f"convert logs/a.csv a.parquet {names}").err
    run('convert logs ring --names {"state":["x","y"],"action":"a","reward":"pay","episode_id":"run"}')
    for place in ("a.parquet", "ring"):
        assert collect(open_store(place).scan(9)).next_state.tolist() == [[1, -1], [2, -2], [4, -4], [5, -5]]


def test_json_that_was_read_as_it_is_still_is(run):
    batches = [RLLIB | {"eps_id": [episode] * 2, "dones": [False, episode == 5]} for episode in (5, 6)]
    Path("plain.json").write_text("\n".join(map(json.dumps, batches)))
    Path("rllib.json").write_text("\n".join(json.dumps(batch | {"type": "SampleBatch"}) for batch in batches))
    out, err = run("convert plain.json a")
    assert "copied 2 rows" in out and "Pass --derive" in err and open_store("a")[:].obs.shape == (2, 2)
    assert "copied 4 rows" in run("convert plain.json b --derive").out
    assert "layout    RLlib" in run("inspect rllib.json").out and len(open_store("rllib.json").read(9)) == 4
    assert isinstance(open_store("plain.json"), FileStorage)
    os.mkdir("runs"), run("convert a runs/a")
    assert "manifest.json" in run("inspect runs", 1).err


@pytest.mark.parametrize("extra", [[1, 2], None, "NaN", ["-Infinity"]])
def test_one_json_object_of_numbers_is_still_one_row(run, extra):
    Path("columns.json").write_text(json.dumps(RLLIB | {"eps_id": [5, 5]}))
    assert len(open_store("columns.json").read(9)) == 2
    Path("a.json").write_text(json.dumps([RLLIB | {"eps_id": [5, 5], "extra": extra}]))
    assert "copied 1 rows" in run("convert a.json a").out and isinstance(open_store("a.json"), FileStorage)
    assert "copied 2 rows" in run("convert a.json b --derive").out


@pytest.mark.parametrize("target", ["new/a", "new/a.parquet", "new/a.jsonl", "old", "old.parquet", "old.jsonl"])
def test_a_fault_late_in_a_dataset_leaves_no_half_written_target(run, target):
    columns = {"state": [0.5] * 40_000, "action": [0] * 40_000, "episode_id": [0] * 40_000}
    pq.write_table(pa.table(columns).slice(0, 9), "good.parquet")
    pq.write_table(pa.table(columns | {"state": [*columns["state"][1:], None]}), "bad.parquet", row_group_size=9000)
    if target.startswith("old"):
        run(f"convert good.parquet {target}")
    before = files()
    assert (
        "row 39999: column 'state'" in run(f"convert bad.parquet {target} --append --evict", 1).err
        and files() == before
    )


def test_ctrl_c_leaves_no_converted_parquet_file_but_keeps_what_was_collected(run, ctrl_c_in_a_finalizer):
    run("collect CartPole-v1 --steps 900 --num-envs 2 --workers 2 --out a.parquet")
    before, calls = files(), ctrl_c_in_a_finalizer(ParquetStorage, "write")
    run("convert a.parquet new/b.parquet", 130)
    assert files() == before
    calls.clear()
    run("collect CartPole-v1 --steps 99999999 --out a.parquet", 130)
    assert ParquetStorage("a.parquet").count_rows() > 900


def test_help(run):
    assert "collect" in run("--help").out and "unknown command" in run("fetch", 2).err


@pytest.mark.parametrize("workers", [0, 2])
def test_a_terminal_shows_progress_and_ctrl_c_leaves_a_buffer_that_opens(tmp_path, workers):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    line = f"collect CartPole-v1 --steps 1000000000 --capacity 99999 --num-envs 64 --workers {workers} --out {tmp_path}"
    process = subprocess.Popen(
        [sys.executable, "-m", "fastrl_lite", *line.split()], stderr=theirs, start_new_session=True
    )
    try:
        wait_until(lambda: list(tmp_path.glob("*.memmap")) and len(ReplayBuffer.open(tmp_path)) == 99999, "rows", 120)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130
    finally:
        process.kill()
    shown = os.read(ours, 1 << 16).decode()
    assert "row/s" in shown and "interrupted" in shown and "Traceback" not in shown
    assert len(ReplayBuffer.open(tmp_path).sample(9)) == 9


@pytest.mark.parametrize("name", ["a.csv", "a.npz", "a.H5", "new/a.arrow", "a.jsonl.gz", "a.jsonl.zst", "a.hdf"])
def test_a_suffix_of_another_format_is_refused_unless_it_is_a_directory(run, name):
    run("collect CartPole-v1 --steps 9 --out ring")
    before = files()
    for line in (f"convert ring {name}", f"collect CartPole-v1 --steps 9 --out {name}"):
        assert "keeps no rows" in run(line, 1).err
    assert name in run(f"inspect {name}", 1).err
    with pytest.raises(ValueError, match="keeps no rows"):
        open_store(name, capacity=9)
    assert files() == before
    run(f"convert ring {name}/"), run(f"convert ring {name} --append --evict")
    assert open_store(name).total_added == 18


def test_stored_text_cannot_steer_the_terminal(run, capsys):
    name, spelled = "a\nb\x1b[2J", r"a\nb\x1b[2J"
    FileStorage(f"{name}.jsonl").write({name: [1]})
    os.truncate(f"{name}.jsonl", os.path.getsize(f"{name}.jsonl") + 9)  # for a warning
    run("collect CartPole-v1 --steps 9 --capacity 99 --out ring")
    with ReplayBuffer.open("ring", read_only=False) as buffer:
        buffer.write_notes({"runs": [{"env": name, "gamma": 0.99}]})
    for arguments, times in [
        (["inspect", f"{name}.jsonl"], 3),
        (["inspect", name], 1),
        (["collect", "CartPole-v1", "--steps", "9", "--out", "ring"], 1),
    ]:
        main(arguments)
        shown = "".join(capsys.readouterr())
        assert shown.count(spelled) >= times and "\x1b" not in shown


def test_inspect_shows_a_return_that_is_no_number(run):
    FileStorage("a.jsonl").write({"episode_id": [1, 2], "reward": [1, float("nan")], "terminated": [True, True]})
    FileStorage("b.jsonl").write({"episode_id": [1], "terminated": [True]})
    assert "mean nan" in run("inspect a.jsonl").out and "\nreturn" not in run("inspect b.jsonl").out


@pytest.mark.parametrize("target", ["y", "y.jsonl", "y.parquet", "y.db"])
def test_a_target_with_rows_takes_more_only_with_append(run, target):
    run("collect CartPole-v1 --steps 5 --out x.db")
    run(f"convert x.db {target}")
    before = files()
    assert "--append" in run(f"convert x.db {target}", 1).err and files() == before
    run(f"convert x.db {target} --append --evict")
    assert open_store(target).total_added == 10


@pytest.mark.parametrize("out", ["x --evict", "x.jsonl", "x.parquet", "x.db"])
def test_one_seed_gives_new_rows_at_each_run_and_the_same_in_another_place(run, out):
    def collect_thrice(folder):
        runs = []
        for _ in range(3):
            assert not run(f"collect CartPole-v1 --steps 4 --seed 3 --out {folder}/{out}").err
            with open_store(f"{folder}/{out.split()[0]}", read_only=True) as place:
                runs.append(str(next(place.scan(99)).state[-4:].tolist()))
        return runs

    runs = collect_thrice("a")
    assert len(set(runs)) == 3 and collect_thrice("b") == runs
    assert runs[0] == str(collect(VectorStepper("CartPole-v1", num_envs=1, seed=3, n=4)).state.tolist())
