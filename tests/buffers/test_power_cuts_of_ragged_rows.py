"""A directory with text and ragged arrays, after a power cut."""

import mmap
import os
import warnings
from unittest import mock

import numpy as np
import pytest
from soak.power_cut import image_of, watching_syncs, write_after_cut

from fastrl_lite import ReplayBuffer, StorageError

CAPACITY = 60


def rows(numbers, edition=0):
    """So wide that in most slots a page ends between a value's size and its reference."""
    return {
        "n": np.array(numbers),
        "state": np.array(numbers)[:, None].repeat(4, 1),
        "text": [f"{n}é" * ((n + edition) * 37 % 11) ** 2 for n in numbers],
        "note": [f"{edition}" * ((n + edition) % 7 % 2) for n in numbers],
        "wide": np.zeros((len(numbers), mmap.PAGESIZE * 3 // 4), np.uint8),
    }


def open_quietly(place, read_only=True):
    with warnings.catch_warnings(action="ignore"):
        return ReplayBuffer.open(place, read_only=read_only)


@pytest.mark.parametrize("lose", [lambda data: b"", lambda data: bytes(len(data))], ids=["size", "bytes"])
def test_a_power_cut_costs_only_rows_since_the_last_flush(tmp_path, lose):
    buffer = ReplayBuffer(99, tmp_path)
    buffer.extend({"text": ["kept"] * 3})
    buffer.flush()
    buffer.extend({"text": ["lost"] * 2})
    (path,) = tmp_path.glob("*.cells-[0-9]*")
    path.write_bytes(b"kept" * 3 + lose(b"lost" * 2))
    with pytest.warns(UserWarning, match="power cut. It opens with 3 of its 5 rows"):
        reopened = ReplayBuffer(99, tmp_path)
    reopened.add({"text": "new"})
    assert ReplayBuffer.open(tmp_path)["text"] == ["kept"] * 3 + ["new"]


def test_a_power_cut_may_take_both_frames_and_text(tmp_path):
    buffer = ReplayBuffer(99, tmp_path, frames="dedupe")

    def add(n):
        buffer.add({"state": np.full((1, 64), n), "text": "text"})
        return {path: path.read_bytes() for path in tmp_path.glob("*s-[0-9]*")}

    with_one = add(1)
    buffer.flush()
    with_two, _ = add(2), add(3)
    for path in with_one:
        path.write_bytes((with_one if "frames" in path.name else with_two)[path])
    with pytest.warns(UserWarning, match="power cut"):
        assert ReplayBuffer(99, tmp_path)["state"][:, 0, 0].tolist() == [1]


@pytest.mark.parametrize("old_text", ["", "old"])
@pytest.mark.parametrize("new_bytes", [slice(8), slice(16, 24)], ids=["a size", "a reference"])
def test_a_torn_slot_is_not_taken_for_a_damaged_file(tmp_path, old_text, new_bytes):
    with ReplayBuffer(3, tmp_path) as buffer:
        buffer.extend({"text": [old_text, "one", "two"], "title": ["a", "b", "c"]})
        with watching_syncs(tmp_path) as synced:
            buffer.flush()
            buffer.add({"text": "longer than the whole file", "title": "d"})
        at_flush = dict(synced)
    (path,) = tmp_path.glob("*.rows.memmap")
    slots = np.frombuffer(bytearray(at_flush[path.name]), np.uint8).reshape(3, -1)
    slots[0, new_bytes] = np.fromfile(path, np.uint8).reshape(3, -1)[0, new_bytes]
    for name, data in (at_flush | {path.name: slots.tobytes()}).items():
        (tmp_path / name).write_bytes(data)
    with pytest.warns(UserWarning, match="power cut. It opens with 2 of its 3 rows"):
        assert ReplayBuffer.open(tmp_path)["text"] == ["one", "two"]


@pytest.mark.parametrize("frames", [None, "compress"])
def test_slots_torn_by_newer_rows_cost_no_other_row(tmp_path, frames):
    rng = np.random.default_rng(0)
    for trial in range(10):
        at_flush, since = int(rng.integers(CAPACITY, 200)), int(rng.choice([1, 2, 3, 30]))
        live, cut = tmp_path / f"live {trial}", tmp_path / f"cut {trial}"
        with ReplayBuffer(CAPACITY, live, frames=frames) as buffer, watching_syncs(live) as flushed:
            buffer.extend(rows(range(at_flush)))
            buffer.flush()
            buffer.extend(rows(range(at_flush, at_flush + since)))
            write_after_cut(cut, flushed, image_of(live), rng)
        due = range(at_flush + since - CAPACITY, at_flush)
        for read_only in (True, False):
            with open_quietly(cut, read_only) as opened:
                assert opened.get(np.array(due)).text == rows(due)["text"]


@pytest.mark.parametrize("seed", range(3))
def test_an_update_of_flushed_text_is_whole_or_absent_whenever_the_power_goes(tmp_path, seed):
    rng, live, cuts = np.random.default_rng(seed), tmp_path / "live", []
    keys = np.sort(rng.choice(CAPACITY, 20, replace=False))
    before, changes = rows(range(CAPACITY))["text"], rows(keys.tolist(), edition=1)["text"]
    after = [dict(zip(keys.tolist(), changes)).get(key, text) for key, text in enumerate(before)]

    def cut_power():
        cuts.append(tmp_path / f"cut {len(cuts)}")
        write_after_cut(cuts[-1], flushed, image_of(live), rng)

    with ReplayBuffer(CAPACITY, live) as buffer, watching_syncs(live) as flushed:
        buffer.extend(rows(range(CAPACITY)))
        buffer.flush()
        sync = os.fsync
        with mock.patch("os.fsync", lambda descriptor: (cut_power(), cut_power(), sync(descriptor))):
            buffer.update(keys, text=changes)
        cut_power(), cut_power()
    for cut in cuts:
        with open_quietly(cut) as opened:
            assert opened["text"] in (before, after)


@pytest.mark.parametrize("segment", [min, max])
def test_a_flushed_file_that_lacks_one_byte_is_damage(tmp_path, segment):
    with ReplayBuffer(CAPACITY, tmp_path) as buffer:
        buffer.extend({"text": ["x" * 3000] * 5})
    os.truncate(path := segment(tmp_path.glob("*.cells-[0-9]*")), path.stat().st_size - 1)
    with pytest.raises(StorageError, match=f"{path.name} is missing, damaged or cut short"):
        ReplayBuffer.open(tmp_path)


@pytest.mark.parametrize("segment", [min, max])
@pytest.mark.parametrize(
    "harm", [os.unlink, lambda path: os.truncate(path, path.stat().st_size - 1)], ids=["gone", "cut"]
)
def test_a_flush_does_not_hide_damage_done_since_the_last(tmp_path, segment, harm):
    with ReplayBuffer(CAPACITY, tmp_path) as buffer:
        buffer.extend({"text": ["x" * 3000] * 5})
        buffer.flush()
        whole = (path := segment(tmp_path.glob("*.cells-[0-9]*"))).read_bytes()
        harm(path)
    with pytest.raises(StorageError, match=f"{path.name} is missing, damaged or cut short"):
        ReplayBuffer(CAPACITY, tmp_path)
    path.write_bytes(whole)
    assert ReplayBuffer.open(tmp_path)["text"] == ["x" * 3000] * 5
