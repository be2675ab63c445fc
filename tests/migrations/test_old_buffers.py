"""Directories and state dicts of both earlier releases open whole. Each fixture was written by its release."""

import contextlib
import json
import os
import pickle
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import run_together, start
from ragged_rows import three_rows
from soak.ledger import count_torn
from soak.power_cut import image_of
from toy_envs import assert_same_rows

from fastrl_lite import NStepSampler, ReplayBuffer, StepBatch, StorageError, VectorStepper

FIXTURES = Path(__file__).parents[1] / "fixtures"


def stacked(extra=None):
    i = np.arange(2, 7)
    frames = (i[:, None] + np.arange(3)).astype(np.uint8)[..., None].repeat(80, -1)
    extras = {"nest": {"pair": (i / 2, i % 2 == 0)}, "text": [f"{n}é" * n for n in i]}
    rows = {"state": frames[:, :2], "next_state": frames[:, 1:], "i": i}
    return StepBatch(rows | {extra: extras[extra]} if extra else rows)


EXPECTED = dict.fromkeys(["v1_plain", "v1_dedupe", "v1_compress", "v1.pt"], stacked("nest"))
EXPECTED |= dict.fromkeys(["v1_snapshot", "v1_snapshot.pt"], stacked())
EXPECTED |= dict.fromkeys(["v2_snapshot", "v2_snapshot.pt"], stacked("text"))
EXPECTED |= dict.fromkeys(["v2", "v2.pt"], three_rows()[1:])
DIRECTORIES = [name for name in EXPECTED if not name.endswith(".pt")]


def copied(name, tmp_path):
    return shutil.copytree(FIXTURES / f"buffer_{name}", tmp_path / name)


def opened(name, tmp_path, **options):
    if name.endswith(".pt"):
        return ReplayBuffer.from_state_dict(torch.load(FIXTURES / f"buffer_{name}", weights_only=True), **options)
    return ReplayBuffer.open(copied(name, tmp_path), read_only=False, **options)


def same(rows, expected):
    return list(rows) == list(expected)


@pytest.mark.parametrize("name", EXPECTED)
def test_it_opens_with_its_sampler_and_is_continued(tmp_path, name):
    buffer, expected = opened(name, tmp_path), EXPECTED[name]
    assert same(buffer[:], expected) and buffer.gamma is None
    assert "i" not in expected or set(buffer.sample(50).i.tolist()) == {6}
    buffer.extend(expected[:1])
    assert same(buffer[:], [*expected[1:], expected[0]])


@pytest.mark.parametrize("name", DIRECTORIES)
def test_a_read_only_open_changes_nothing(tmp_path, name):
    before, expected = image_of(place := copied(name, tmp_path)), EXPECTED[name]
    with ReplayBuffer.open(place) as buffer:
        buffer.save(tmp_path / "saved")
        copies = [pickle.loads(pickle.dumps(buffer)), ReplayBuffer.from_state_dict(buffer.state_dict())]
        for copy in (buffer, ReplayBuffer.open(tmp_path / "saved"), *copies):
            assert same(copy[:], expected) and len(copy.sample(3)) == 3
            for field in expected.fields:
                assert same(StepBatch({field: copy[field]}), expected.select(field))
        for field in expected.fields:
            drawn = buffer.sample(3, [field])
            assert same(drawn.select(field), buffer.get(drawn.sample_key).select(field))
    with pytest.raises(ValueError, match="capacity"):
        ReplayBuffer(99, place)
    assert image_of(place) == before


@pytest.mark.parametrize("name", ["v1_merged", "v1_merged.pt", "v2_merged", "v2_merged.pt"])
def test_gamma_comes_from_the_notes_and_no_span_is_made_up(tmp_path, name):
    buffer = opened(name, tmp_path, sampler=NStepSampler(3, 0.9))
    assert buffer.gamma == 0.9 and "next_step_n" not in buffer.fields
    assert name.endswith(".pt") or ReplayBuffer.open(FIXTURES / f"buffer_{name}").gamma == 0.9
    assert buffer[0].reward == pytest.approx(2.71)
    with pytest.raises(ValueError, match="next_step_n"):
        buffer.sample(4)
    with pytest.raises(ValueError, match="gamma"):
        VectorStepper(["CartPole-v1"], n=4).nstep(3).firstlast(0.8).sink(buffer).run()
    VectorStepper(["CartPole-v1"], n=4).nstep(3).firstlast(0.9).sink(buffer).run()
    assert buffer.total_added == 12


@pytest.mark.parametrize("read_only", [True, False])
@pytest.mark.parametrize("name", ["v1_journal", "v1_power_cut", "v2_power_cut"])
def test_what_a_crash_left_opens(tmp_path, name, read_only):
    with pytest.warns(UserWarning, match="power cut") if "power" in name else contextlib.nullcontext():
        rows = ReplayBuffer.open(copied(name, tmp_path), read_only=read_only)[:]
    if name == "v2_power_cut":
        assert rows.text == ["kept"] * 3
    else:
        assert rows.serial.tolist() == [0, 1, 2] and not count_torn(rows)
        assert rows.stamp.unique().tolist() == [7 if name == "v1_journal" else 0]


@pytest.mark.parametrize("name", ["v1_dedupe", "v2", "v2_power_cut"])
def test_a_flushed_log_that_is_missing_stops_the_upgrade(tmp_path, name):
    next((place := copied(name, tmp_path)).glob("*s-[0-9]*")).unlink()
    before = image_of(place)
    with pytest.raises(StorageError, match="damaged"):
        ReplayBuffer.open(place, read_only=False)
    assert image_of(place) == before


@pytest.mark.parametrize("name", ["v1_compress", "v2"])
def test_an_upgrade_that_is_killed_at_any_system_call_loses_nothing(tmp_path, name):
    def upgrade_until(calls):
        def fatal(call):
            return lambda *args, **kwargs: (
                call(*args, **kwargs) if next(left, 0) else os.kill(os.getpid(), signal.SIGKILL)
            )

        left = iter([True] * calls)
        for function in ("pwrite", "replace", "unlink", "fsync"):
            setattr(os, function, fatal(getattr(os, function)))
        ReplayBuffer.open(place, read_only=False)

    versions = set()
    for calls in range(200):
        place = copied(name, tmp_path / str(calls))
        (child := start(upgrade_until, calls)).join()
        versions.add(json.loads((place / "manifest.json").read_text())["version"])
        for read_only in (True, False):
            with ReplayBuffer.open(place, read_only=read_only) as buffer:
                assert same(buffer[:], EXPECTED[name])
        assert len({path.name.split(".")[0] for path in place.iterdir()}) == 2  # the manifest, and one id
        if child.exitcode == 0:
            break
    assert child.exitcode == 0 and versions == {int(name[1]), 3}


def test_handles_that_open_it_at_once_upgrade_it_once(tmp_path):
    reader = ReplayBuffer.open(place := copied("v1_dedupe", tmp_path))
    run_together(*[lambda: ReplayBuffer(5, place).add(stacked("nest")[0])] * 3)
    assert_same_rows(ReplayBuffer.open(place)[:], stacked("nest")[[3, 4, 0, 0, 0]])
    with pytest.raises(StorageError, match="upgraded"):
        reader.sample(1)
