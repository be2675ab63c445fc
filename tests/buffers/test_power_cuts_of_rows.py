"""After a power cut, a directory opens with one run of sound rows, each under its own key."""

import os
import warnings
from unittest import mock

import numpy as np
import pytest
from soak.ledger import count_torn, rows_of
from soak.power_cut import image_of, watching_syncs, write_after_cut

from fastrl_lite import ReplayBuffer, StorageError


def numbered(start, stop, width=20):
    serials = np.arange(start, stop)
    return rows_of(serials * 0, serials, width)


def restore(directory, image, *endings):
    for name, data in image.items():
        if name.endswith(endings):
            (directory / name).write_bytes(data)


@pytest.mark.parametrize("lost", [".memmap", ".cursor"])
def test_only_the_cursor_or_only_the_rows_reach_the_disk(tmp_path, lost):
    buffer = ReplayBuffer(4, tmp_path)
    buffer.extend({"n": [0, 1, 2, 3]})
    buffer.flush()
    flushed = image_of(tmp_path)
    buffer.extend({"n": [4, 5]})
    restore(tmp_path, flushed, lost)

    with pytest.warns(UserWarning, match="2 of its 4 rows, and leaves out 2"):
        assert ReplayBuffer.open(tmp_path)["n"].tolist() == [2, 3]
    with pytest.warns(UserWarning, match="power cut"):
        reopened = ReplayBuffer(4, tmp_path)
    reopened.add({"n": 40})
    assert reopened.get([2, 3, 4]).n.tolist() == [2, 3, 40]


def test_slots_that_a_power_cut_left_as_zeros_are_left_out(tmp_path):
    buffer = ReplayBuffer(9, tmp_path)
    buffer.add({"x": 0.0})
    buffer.flush()
    flushed = image_of(tmp_path)
    buffer.extend({"x": [0.0, 0.0]})
    restore(tmp_path, flushed, ".memmap")
    with pytest.warns(UserWarning, match="power cut"):
        assert len(ReplayBuffer.open(tmp_path)) == 1


def test_with_no_flush_the_longest_run_is_kept(tmp_path):
    buffer = ReplayBuffer(9, tmp_path)
    buffer.extend({"n": 1000 + np.arange(9)})
    (path,) = tmp_path.glob("*.memmap")
    path.write_bytes(path.read_bytes().replace(np.int64(1002).tobytes(), bytes(8)))
    with pytest.warns(UserWarning, match="leaves out 3"):
        assert ReplayBuffer.open(tmp_path)["n"].tolist() == list(range(1003, 1009))


@pytest.mark.parametrize(("key", "since"), [(0, 0), (50, 0), (99, 0), (50, 2), (99, 2)])
def test_damage_to_a_flushed_row_that_was_not_replaced_stays_an_error(tmp_path, key, since):
    buffer = ReplayBuffer(100, tmp_path)
    buffer.extend({"n": 1000 + np.arange(100)})
    buffer.flush()
    for _ in range(since):
        buffer.add({"n": 7})
    (path,) = tmp_path.glob("*.memmap")
    path.write_bytes(path.read_bytes().replace(np.int64(1000 + key).tobytes(), bytes(8)))
    with warnings.catch_warnings(action="error"):
        reopened = ReplayBuffer(100, tmp_path)
    with pytest.raises(StorageError, match=f"row {key} "):
        reopened[:]


@pytest.mark.parametrize("lost_first", [".cursor", "the first row"])
def test_a_row_that_was_left_out_does_not_come_back_after_a_second_power_cut(tmp_path, lost_first):
    buffer = ReplayBuffer(9, tmp_path)
    buffer.add({"n": 1000})
    buffer.flush()
    flushed = image_of(tmp_path)
    buffer.extend({"n": [1001, 1002, 1003]})
    restore(tmp_path, flushed, lost_first)
    (path,) = tmp_path.glob("*.memmap")
    if lost_first != ".cursor":
        path.write_bytes(path.read_bytes().replace(np.int64(1001).tobytes(), bytes(8)))

    with warnings.catch_warnings(action="ignore"):
        on_disk = image_of(tmp_path)
        with watching_syncs(tmp_path) as synced:
            reopened = ReplayBuffer(9, tmp_path)
            reopened.extend({"n": [2001, 2002, 2003]})
        restore(tmp_path, on_disk | synced, ".memmap")
        assert ReplayBuffer.open(tmp_path)["n"].tolist() == [1000]


@pytest.mark.parametrize("frames", [None, "dedupe", "compress"])
def test_it_opens_with_every_flushed_row_that_was_not_replaced(tmp_path, frames):
    rng, warned = np.random.default_rng(0), 0
    for trial in range(30):
        at_flush, since = rng.integers(1, 500), rng.choice([3, 40, 150, 450])
        live, cut = tmp_path / f"live {trial}", tmp_path / f"cut {trial}"
        buffer = ReplayBuffer(300, live, frames=frames)
        buffer.extend(numbered(0, at_flush))
        with watching_syncs(live) as flushed:
            buffer.flush()
            for first in range(at_flush, at_flush + since, 10):
                buffer.extend(numbered(first, first + 10))
        write_after_cut(cut, flushed, image_of(live), rng)

        due = range(max(0, buffer.total_added - 300), at_flush)
        before = image_of(cut)
        for read_only in (True, False):
            with warnings.catch_warnings(record=True, action="always") as caught:
                opened = ReplayBuffer.open(cut, read_only=read_only)
            rows, keys = opened[:], range(opened.total_added - len(opened), opened.total_added)
            assert rows.serial.tolist() == list(keys) and set(due) <= set(keys) and not count_torn(rows)
            assert not read_only or image_of(cut) == before
        warned += len(caught)
        with warnings.catch_warnings(action="error"):
            assert len(ReplayBuffer.open(cut)) == len(opened)
        opened.extend(numbered(1000, 1300))
        assert not count_torn(opened[:]) and len(opened) == 300
    assert warned > 7


@pytest.mark.parametrize("change", ["update", "clear"])
def test_flushed_rows_that_change_are_sound_whenever_the_power_goes(tmp_path, change):
    rng, live, cuts = np.random.default_rng(0), tmp_path / "live", []

    def cut_power():
        for _ in range(4):
            cuts.append(tmp_path / f"cut {len(cuts)}")
            write_after_cut(cuts[-1], flushed, image_of(live), rng)

    buffer = ReplayBuffer(60, live)
    buffer.extend(numbered(0, 60, width=90))
    with watching_syncs(live) as flushed:
        buffer.flush()
        sync = os.fsync
        with mock.patch("os.fsync", lambda descriptor: (cut_power(), sync(descriptor))):
            if change == "update":
                buffer.update(np.arange(0, 60, 2), stamp=7)
            else:
                buffer.clear()
                buffer.extend(numbered(60, 90, width=90))
        cut_power()
    for cut in cuts:
        with warnings.catch_warnings(action="ignore"):
            rows = ReplayBuffer.open(cut)[:]
        assert not count_torn(rows)
        assert change == "clear" or rows.stamp[:, 0].tolist() in ([0] * 60, [7, 0] * 30)
