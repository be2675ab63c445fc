import json
import os
import pickle
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import FORK, kill, running, start
from servers import wait_until
from toy_envs import assert_same_rows

from fastrl_lite import PrioritizedSampler, ReplayBuffer, StepBatch, StorageError

FIXTURES = Path(__file__).parents[1] / "fixtures"


def known_rows(start=0, stop=7):
    i = np.arange(start, stop)
    frames = (i[:, None] + np.arange(3)).astype(np.uint8)[..., None].repeat(80, -1)
    return StepBatch(
        {"state": frames[:, :2], "next_state": frames[:, 1:], "i": i, "nest": {"pair": (i / 2, i % 2 == 0)}}
    )


@pytest.fixture
def directory(tmp_path):
    with ReplayBuffer(5, tmp_path / "buffer", sampler=PrioritizedSampler()) as buffer:
        buffer.extend(known_rows())
    return tmp_path / "buffer"


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("name", ["plain", "dedupe", "compress", "state_dict"])
def test_version_1_opens(name, tmp_path):
    if name == "state_dict":
        buffer = ReplayBuffer.from_state_dict(torch.load(FIXTURES / "buffer_v1.pt", weights_only=True))
    else:
        buffer = ReplayBuffer(5, shutil.copytree(FIXTURES / f"buffer_v1_{name}", tmp_path / name))
    assert_same_rows(buffer[:], known_rows(2, 7))
    assert set(buffer.sample(50).i.tolist()) == {6}
    buffer.extend(known_rows(7, 9))
    assert_same_rows(buffer[:], known_rows(4, 9))


def test_plain_numpy_reads_the_format(directory):
    manifest = json.loads((directory / "manifest.json").read_text())
    first, end = np.fromfile(directory / manifest["files"]["cursor"], "<i8")[:2]
    fields = {".".join(map(str, f["path"])): ((f["dtype"], tuple(f["shape"])), f["offset"]) for f in manifest["fields"]}
    record = np.dtype(
        {
            "names": list(fields),
            "formats": [f[0] for f in fields.values()],
            "offsets": [f[1] for f in fields.values()],
            "itemsize": manifest["row_bytes"],
        }
    )
    rows = np.memmap(directory / manifest["files"]["rows"], record, "r")[np.arange(first, end) % manifest["capacity"]]
    assert rows["i"].tolist() == [2, 3, 4, 5, 6] and rows["nest.pair.0"].tolist() == [1, 1.5, 2, 2.5, 3]


@pytest.mark.parametrize("damage", ["remove", "cut", "empty"])
@pytest.mark.parametrize("pattern", ["manifest.json", "*.cursor", "*.rows.memmap", "*.sampler"])
def test_a_cut_or_missing_file_is_named_and_nothing_is_changed(directory, pattern, damage):
    (path,) = directory.glob(pattern)
    path.unlink() if damage == "remove" else os.truncate(path, path.stat().st_size // 2 if damage == "cut" else 0)
    before = contents(directory)
    for reopen in (lambda: ReplayBuffer.open(directory), lambda: ReplayBuffer(5, directory)):
        with pytest.raises(StorageError, match=path.name):
            reopen()
    assert contents(directory) == before


def test_a_file_cut_while_open_is_no_bus_error(directory):
    buffer = ReplayBuffer.open(directory)
    os.truncate(next(directory.glob("*.memmap")), 0)
    with pytest.raises(StorageError, match="cut short"):
        buffer.sample(4)


def test_a_newer_version_is_refused_and_an_editors_save_is_not(directory):
    path = directory / "manifest.json"
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest, indent=4, sort_keys=True), encoding="utf-8-sig", newline="\r\n")
    assert len(ReplayBuffer.open(directory)) == 5
    path.write_text(json.dumps(manifest | {"version": 3}))
    with pytest.raises(StorageError, match=r"manifest\.json has format version 3, newer"):
        ReplayBuffer.open(directory)


def mutated(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        key = list(value)[rng.integers(len(value))] if isinstance(value, dict) else rng.integers(len(value))
        value = value.copy()
        value.pop(key) if rng.random() < 0.1 else value.__setitem__(key, mutated(value[key], rng))
        return value
    odd = [None, -1, 0, 3, 2**40, 2**70, 1.5, True, "", "../x", "object", [], {}, [[]], [2**31] * 3]
    return odd[rng.integers(len(odd))]


@pytest.mark.parametrize("name", ["plain", "compress"])
def test_any_damage_gives_rows_or_a_storage_error(tmp_path, name):
    directory, rng = shutil.copytree(FIXTURES / f"buffer_v1_{name}", tmp_path / name), np.random.default_rng(0)
    files, refused = sorted(contents(directory).items()), 0
    for trial in range(600):
        file, original = files[-1] if trial % 2 else files[rng.integers(len(files))]
        if trial % 2:
            data = json.dumps(mutated(json.loads(original), rng)).encode() if trial > 1 else b"[" * 100_000
        else:
            data = bytearray(original)
            for at in rng.integers(len(data), size=3):
                data[at] = rng.integers(256)
        (directory / file).write_bytes(data)
        try:
            with ReplayBuffer.open(directory) as buffer:
                assert len(dict(buffer[:])) >= 1 and len(buffer.sample(3)) == 3
        except StorageError:
            refused += 1
        (directory / file).write_bytes(original)
    assert refused > 300


def test_a_directory_that_holds_something_else(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    for use in (lambda place: ReplayBuffer(4, place), ReplayBuffer(4).save, ReplayBuffer.open):
        for place in (tmp_path, tmp_path / "thesis.tex"):
            with pytest.raises(StorageError, match=str(place)):
                use(place)
    assert contents(tmp_path) == {"thesis.tex": b"mine"}


def test_save_replaces_only_snapshots(directory, tmp_path):
    before, other = contents(directory), ReplayBuffer(2)
    with pytest.raises(StorageError, match="not a snapshot"):
        other.save(directory)
    assert contents(directory) == before
    ReplayBuffer.open(directory).save(tmp_path / "snapshot")
    continued = ReplayBuffer.open(tmp_path / "snapshot", read_only=False)
    continued.extend(known_rows(7, 8))
    continued.save(tmp_path / "snapshot")
    assert ReplayBuffer.open(tmp_path / "snapshot").total_added == 8
    other.save(tmp_path / "snapshot")
    with pytest.raises(StorageError, match="replaced"):
        continued.extend(known_rows())
    assert_same_rows(continued[:], known_rows(3, 8))


@pytest.mark.parametrize("place", ["memory", "disk"])
def test_a_capacity_beyond_the_machine(tmp_path, place):
    location = tmp_path / "buffer" if place == "disk" else None
    with pytest.raises(StorageError, match=place):
        ReplayBuffer(10**14, location)
    assert not list(tmp_path.iterdir())
    buffer = ReplayBuffer(10**7, location)
    with pytest.raises(StorageError, match=place):
        buffer.add({"x": np.zeros(10**7)})
    buffer.add({"x": 1})
    assert len(buffer) == 1


def test_a_moved_or_copied_directory_opens(directory, tmp_path):
    for place in (shutil.copytree(directory, tmp_path / "a copy"), directory.rename(tmp_path / "moved")):
        assert_same_rows(ReplayBuffer.open(place)[:], known_rows(2, 7))


def test_a_read_only_mount(directory, small_disk):
    shutil.copytree(directory, small_disk / "buffer")
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    with ReplayBuffer.open(small_disk / "buffer") as buffer:
        assert len(buffer.sample(3)) == 3
    with pytest.raises(StorageError, match="Read-only"):
        ReplayBuffer(5, small_disk / "buffer")


def test_a_full_disk_is_an_error_that_loses_nothing(small_disk):
    rng = np.random.default_rng(0)
    reserved, framed = ReplayBuffer(50, small_disk / "plain"), ReplayBuffer(500, small_disk / "frames", frames="dedupe")
    reserved.add({"x": np.zeros(500)})
    reserved.save(small_disk / "snapshot")
    written = []
    with pytest.raises(StorageError, match="disk is full"):
        while True:
            framed.add({"state": (state := rng.random((2, 500)))})
            written.append(state)
    assert np.array_equal(framed["state"], written)
    reserved.extend({"x": np.ones((50, 500))})
    with pytest.raises(StorageError, match="disk is full"):
        reserved.save(small_disk / "snapshot")
    assert len(ReplayBuffer.open(small_disk / "snapshot")) == 1 and reserved["x"].all()


@pytest.mark.parametrize("first_save", [False, True])
def test_a_save_killed_at_any_system_call_leaves_the_old_snapshot_or_the_new(tmp_path, first_save):
    def save_until(calls):
        def fatal(call):
            return lambda *args, **kwargs: (
                call(*args, **kwargs) if next(left, 0) else os.kill(os.getpid(), signal.SIGKILL)
            )

        left = iter([True] * calls)
        for name in ("pwrite", "replace", "unlink", "open"):
            setattr(os, name, fatal(getattr(os, name)))
        buffer.save(place)

    seen = set()
    for calls in range(200):
        buffer, place = ReplayBuffer(30, frames="dedupe"), tmp_path / str(calls)
        buffer.extend(known_rows(0, 10))
        if not first_save:
            buffer.save(place)
        buffer.extend(known_rows(10, 20))
        (child := start(save_until, calls)).join()
        if (place / "manifest.json").exists():
            saved = ReplayBuffer.open(place)
            assert_same_rows(saved[:], known_rows(0, len(saved)))
            seen.add(len(saved))
        buffer.save(place)
        assert len({path.name.split(".")[0] for path in place.iterdir()}) == 2  # the manifest, and one id
        if child.exitcode == 0:
            break
    assert child.exitcode == 0 and seen == ({20} if first_save else {10, 20})


def test_nobody_waits_for_a_dead_writer_whose_child_lives(directory):
    grandchild, locked = FORK.Value("i"), FORK.Event()

    def fork_and_stall(span):
        grandchild.value = start(signal.pause).pid
        locked.set()
        signal.pause()

    with running(lambda: ReplayBuffer(5, directory)._ring.hold(fork_and_stall, write=True)) as holder:
        assert locked.wait(60)
        holder.kill()
        try:
            ReplayBuffer(5, directory).extend(known_rows())
        finally:
            os.kill(grandchild.value, signal.SIGKILL)
    assert ReplayBuffer.open(directory).total_added == 14


@pytest.mark.parametrize("ending", ["close", "drop", "kill"])
def test_shared_memory_is_freed_when_its_owner_ends(ending):
    ours, theirs = FORK.Pipe()

    def own():
        buffer = ReplayBuffer(5, shared=True)
        buffer.extend(known_rows())
        theirs.send_bytes(pickle.dumps(buffer))
        theirs.recv()
        buffer = buffer.close() if ending == "close" else None
        signal.pause()

    with running(own) as owner:
        handle = pickle.loads(ours.recv_bytes())
        assert len(handle) == 5
        handle.close()
        assert handle._ring.directory.exists()
        kill(owner) if ending == "kill" else ours.send(None)
        wait_until(lambda: not handle._ring.directory.exists(), "the memory to be freed")
