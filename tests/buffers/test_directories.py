import faulthandler
import json
import os
import pickle
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
from processes import FORK, kill, running, start
from servers import wait_until
from toy_envs import assert_same_rows

from fastrl_lite import PrioritizedSampler, ReplayBuffer, Sampler, StepBatch, StorageError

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


@pytest.mark.parametrize("pattern", ["*.memmap", "*.cursor"])
@pytest.mark.parametrize("handler", [None, signal.SIG_DFL, signal.SIG_IGN])
def test_a_file_cut_while_open_is_no_bus_error(directory, pattern, handler):
    def use():
        buffer = ReplayBuffer(5, directory)
        buffer.add(known_rows()[0])
        if handler is not None:  # as a DataLoader's worker replaces it
            signal.signal(signal.SIGBUS, handler)
        os.truncate(path := next(directory.glob(pattern)), 0)
        for call in (lambda: buffer.sample(4), lambda: buffer["i"], lambda: buffer.add(known_rows()[0]), buffer.flush):
            with pytest.raises(StorageError, match=f"{path.name} is .*cut short"):
                call()

    (child := start(use)).join()
    assert child.exitcode == 0


def test_a_file_that_is_cut_during_reads_and_appends_is_no_bus_error(tmp_path):
    buffer, row = ReplayBuffer(500, tmp_path), {"x": np.ones(1000, np.float32)}
    buffer.add(row)
    (path,) = tmp_path.glob("*.memmap")
    size = path.stat().st_size

    def use():
        errors = 0
        while errors < 2000:
            try:
                buffer.add(row)
                assert buffer.get([buffer.total_added - 1] * 200).x.all()
            except StorageError:
                errors += 1

    with running(use) as child:
        while child.is_alive():
            os.truncate(path, 0)
            os.truncate(path, size)
        assert child.exitcode == 0


def test_a_bus_error_elsewhere_still_ends_the_process(directory, tmp_path):
    def touch_cut_file():
        faulthandler.disable()
        assert len(ReplayBuffer.open(directory).sample(1)) == 1
        mapped = np.memmap(tmp_path / "other", mode="w+", shape=9)
        os.truncate(tmp_path / "other", 0)
        mapped[0] = 1

    (child := start(touch_cut_file)).join(60)
    assert child.exitcode == -signal.SIGBUS


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 9)], ids=["missing", "cut"])
def test_the_rows_open_without_their_stored_sampler_if_one_is_given(directory, harm):
    harm(next(directory.glob("*.sampler")))
    with pytest.raises(StorageError, match="sampler="):
        ReplayBuffer.open(directory)
    assert_same_rows(ReplayBuffer.open(directory, sampler=PrioritizedSampler())[:], known_rows(2, 7))
    with ReplayBuffer(5, directory, sampler=PrioritizedSampler(alpha=1)) as buffer:
        assert len(buffer.sample(3)) == 3
    assert ReplayBuffer.open(directory).sampler.alpha == 1


def test_a_fork_while_another_thread_holds_the_generator_does_not_hang(directory):
    class Waiting(Sampler):
        def draw(self, rows, batch_size, rng):
            if threading.current_thread().name == "holder":
                with rng.bit_generator.lock:
                    is_holding.set()
                    has_forked.wait(60)
            return rng.integers(rows.first, rows.end, batch_size)

    buffer = ReplayBuffer.open(directory, sampler=Waiting(), seed=0)
    is_holding, has_forked = threading.Event(), threading.Event()
    threading.Thread(target=buffer.sample, args=[1], name="holder").start()
    assert is_holding.wait(60)
    with running(buffer.sample, 4) as child:
        has_forked.set()
        child.join(20)
        assert child.exitcode == 0


def test_a_newer_version_is_refused_and_an_editors_save_is_not(directory):
    path = directory / "manifest.json"
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest, indent=4, sort_keys=True), encoding="utf-8-sig", newline="\r\n")
    assert len(ReplayBuffer.open(directory)) == 5
    path.write_text(json.dumps(manifest | {"version": 4}))
    with pytest.raises(StorageError, match=r"manifest\.json has format version 4, newer"):
        ReplayBuffer.open(directory)


def mutated(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        key = list(value)[rng.integers(len(value))] if isinstance(value, dict) else rng.integers(len(value))
        value = value.copy()
        value.pop(key) if rng.random() < 0.1 else value.__setitem__(key, mutated(value[key], rng))
        return value
    odd = [None, -1, 0, 3, 2**40, 2**70, 1.5, True, "", "../x", "object", [], {}, [[]], [2**31] * 3]
    return odd[rng.integers(len(odd))]


@pytest.mark.parametrize("name", ["v1_plain", "v1_compress", "v2_snapshot"])
@pytest.mark.parametrize("is_upgraded", [False, True])
def test_any_damage_gives_rows_or_a_storage_error(tmp_path, name, is_upgraded):
    directory, rng = shutil.copytree(FIXTURES / f"buffer_{name}", tmp_path / name), np.random.default_rng(0)
    ReplayBuffer.open(directory, read_only=not is_upgraded).close()
    files, refused = sorted(contents(directory).items()), 0
    for trial in range(400):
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
    assert refused > 200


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
