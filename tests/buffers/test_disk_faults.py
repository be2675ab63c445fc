"""A full disk, a swapped directory and a cut file."""

import contextlib
import os
import shutil
import signal

import numpy as np
import pytest
from processes import start
from soak.ledger import count_torn, rows_of
from soak.power_cut import image_of

from fastrl_lite import PrioritizedSampler, ReplayBuffer, SequenceSampler, StorageError, _files

any_frames = pytest.mark.parametrize("frames", [None, "dedupe", "compress"])
with_frames = pytest.mark.parametrize("frames", ["dedupe", "compress"])


def numbered(start, stop, width=20):
    serials = np.arange(start, stop)
    return rows_of(serials * 0, serials, width)


def fill(disk):
    with contextlib.suppress(OSError), (disk / "ballast").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))


@pytest.mark.parametrize("count", [50, 900, 1500])
@pytest.mark.parametrize("can_reserve", [True, False])
def test_a_snapshot_that_is_continued_on_a_full_disk_keeps_its_rows(small_disk, monkeypatch, count, can_reserve):
    if not can_reserve:
        monkeypatch.delattr(os, "posix_fallocate")
    first = ReplayBuffer(1000)
    first.extend(numbered(0, 500, width=10))
    first.save(small_disk / "snapshot")
    buffer = ReplayBuffer(1000, small_disk / "snapshot")
    fill(small_disk)
    with pytest.raises(StorageError, match="disk is full"):
        buffer.extend(numbered(500, 500 + count, width=10))
    with pytest.raises(StorageError, match="disk is full"):
        buffer["stamp"] = buffer["stamp"] + 1
    rows = ReplayBuffer.open(small_disk / "snapshot")[:]
    assert rows.serial.tolist() == list(range(500)) and not count_torn(rows) and not rows.stamp.any()
    (small_disk / "ballast").unlink()
    buffer.extend(numbered(500, 500 + count, width=10))
    assert buffer["serial"].tolist() == list(range(500 + count))[-1000:]


@pytest.mark.parametrize("count", [1, 4, 100])
@pytest.mark.parametrize("frames", [None, "dedupe"])
def test_ctrl_c_in_an_append_takes_no_old_rows_without_adding_the_new(tmp_path, count, frames):
    def append_through_interrupts():
        buffer, rng = ReplayBuffer(150, tmp_path, frames=frames), np.random.default_rng(0)
        buffer.extend(numbered(0, 150))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(100):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 1e-3))
                for _ in range(1000):  # a finalizer may swallow the interrupt
                    buffer.extend(numbered(end := buffer.total_added, end + count))
                signal.setitimer(signal.ITIMER_REAL, 0)
            rows, end = buffer[:], buffer.total_added
            assert rows.serial.tolist() == list(range(end - 150, end)) and not count_torn(rows)

    (child := start(append_through_interrupts)).join()
    assert child.exitcode == 0


def test_large_transfers_go_in_pieces(tmp_path, monkeypatch):
    pwrite, sizes = os.pwrite, []
    monkeypatch.setattr(_files, "_LARGEST_TRANSFER", 1000)
    monkeypatch.setattr(os, "pwrite", lambda *arguments: sizes.append(pwrite(*arguments)) or sizes[-1])
    buffer = ReplayBuffer(50, tmp_path, frames="dedupe")
    buffer.extend(numbered(0, 40))
    assert max(sizes) == 1000 and len(buffer) == 40 and not count_torn(buffer[:])


@any_frames
@pytest.mark.parametrize("change", ["remove", "swap", "swap and remove"])
def test_a_directory_that_goes_under_a_writer(tmp_path, frames, change):
    place = tmp_path / "buffer"
    buffer = ReplayBuffer(50, place, frames=frames, sampler=PrioritizedSampler())
    buffer.extend(numbered(0, 30))
    place.rename(tmp_path / "old")
    if change != "remove":
        shutil.copytree(tmp_path / "old", place)
    if change != "swap":
        shutil.rmtree(tmp_path / "old")
    copy = image_of(place) if place.exists() else None

    def write_in_child():
        with pytest.raises(StorageError):
            buffer.extend(numbered(30, 90))

    (child := start(write_in_child)).join()
    assert child.exitcode == 0
    with pytest.raises(StorageError, match="removed or swapped"):
        buffer.extend(numbered(30, 90))
        buffer.flush()
    for use in (lambda: buffer.write_notes({"a": 1}), buffer.delete, lambda: buffer.save(buffer.location)):
        with pytest.raises(StorageError) if copy else contextlib.suppress(StorageError):
            use()
    assert copy is None or image_of(place) == copy


def test_a_directory_that_is_only_moved_keeps_what_is_written(tmp_path):
    with ReplayBuffer(50, tmp_path / "buffer") as buffer:
        buffer.extend(numbered(0, 5))
        (tmp_path / "buffer").rename(tmp_path / "moved")
        buffer.extend(numbered(5, 9))
    assert ReplayBuffer.open(tmp_path / "moved")["serial"].tolist() == list(range(9))


def test_a_handle_notices_that_a_backup_was_written_over_its_files(tmp_path):
    def episode(number, length):
        return {"episode_id": [number] * length, "step_n": range(1, length + 1)}

    writer = ReplayBuffer(50, tmp_path / "buffer")
    writer.extend(episode(0, 4))
    backup = image_of(tmp_path / "buffer")
    writer.extend(episode(1, 12))
    runs, weighted = (ReplayBuffer.open(writer.location, sampler=s) for s in (SequenceSampler(3), PrioritizedSampler()))
    runs.sample(1)
    weighted.update_priorities([5], [1e9])
    for name, data in backup.items():
        (tmp_path / "buffer" / name).write_bytes(data)
    assert len(runs) == len(weighted) == 4
    for number in (2, 3, 4, 5):
        writer.extend(episode(number, 3))
    ids = runs.sample(200).episode_id
    assert (ids == ids[:, :1]).all() and set(ids[:, 0].tolist()) == {0, 2, 3, 4, 5}
    assert len(weighted.sample(400).sample_key.unique()) == 16


@with_frames
@pytest.mark.parametrize("share_left", [0, 0.3, 0.97])
def test_a_segment_cut_under_an_open_handle_is_an_error(tmp_path, frames, share_left):
    stacks = np.random.default_rng(0).integers(1, 256, size=(3000, 2, 900), dtype=np.uint8)
    buffer = ReplayBuffer(3000, tmp_path, frames=frames)
    buffer.extend({"state": stacks})

    def read():
        assert np.array_equal(buffer["state"], stacks)
        (path,) = tmp_path.glob("*.frames-3")
        os.truncate(path, int(path.stat().st_size * share_left))
        for use in (lambda: buffer[:], lambda: buffer.sample(20_000), buffer.state_dict):
            with pytest.raises(StorageError, match=path.name):
                use()
        assert np.array_equal(buffer[-5:].state, stacks[-5:])

    (child := start(read)).join()
    assert child.exitcode == 0


@pytest.mark.parametrize("make_buffer", ["memmap", "redis"], indirect=True)
@pytest.mark.parametrize("other_sampler", ["given", "annealed", "stored", "sequences"])
@pytest.mark.parametrize("opens_first", [True, False])
def test_a_handle_that_only_samples_keeps_the_learners_priorities(make_buffer, other_sampler, opens_first):
    def open_other():
        samplers = {"stored": None, "sequences": SequenceSampler(1)}
        return make_buffer(2, sampler=samplers.get(other_sampler, PrioritizedSampler(alpha=1)))

    learner = make_buffer(2, sampler=PrioritizedSampler(alpha=1))
    learner.extend({"episode_id": [0, 1], "step_n": [1, 1]})
    other = open_other() if opens_first else None
    learner.update_priorities([0, 1], [1, 99])
    learner.sampler.beta = 0.9
    learner.close()
    other = other or open_other()
    other.sample(4)
    if other_sampler == "annealed":
        other.sampler.beta = 0.7
    other.close()
    reopened = ReplayBuffer.open(learner.location, seed=0)
    assert reopened.sample(2000).sample_key.float().mean() == pytest.approx(0.99, abs=0.01)
    is_newer_choice = other_sampler == "given" and not opens_first
    assert reopened.sampler.beta == (0.7 if other_sampler == "annealed" else 0.4 if is_newer_choice else 0.9)


@with_frames
def test_a_flushed_segment_that_is_missing_after_a_kill_is_damage_and_changes_nothing(tmp_path, frames):
    killed = ReplayBuffer(2000, tmp_path / "buffer", frames=frames)
    killed.extend(numbered(0, 1500))
    killed.flush()
    killed.extend(numbered(1500, 1501))
    (path,) = (tmp_path / "buffer").glob("*.frames-3")
    path.rename(tmp_path / "aside")
    with pytest.raises(StorageError, match=path.name):
        ReplayBuffer(2000, tmp_path / "buffer")
    (tmp_path / "aside").rename(path)
    assert ReplayBuffer.open(tmp_path / "buffer")["serial"].tolist() == list(range(1501))


def test_a_directory_that_goes_under_workers_is_an_error_in_their_parent(tmp_path):
    ReplayBuffer(50, tmp_path / "buffer").extend(numbered(0, 5))
    buffer = ReplayBuffer(50, tmp_path / "buffer")
    start(buffer.extend, numbered(5, 9)).join()
    shutil.rmtree(tmp_path / "buffer")
    with pytest.raises(StorageError, match="removed or swapped"):
        buffer.flush()
