"""The primitives that check no bounds, against NumPy."""

import mmap

import numpy as np
import pytest

from fastrl_lite.data.raw_memory import NO_KEY, can_be_read, gather


@pytest.mark.parametrize("count", [0, 1, 255, 256, 257, 700])
@pytest.mark.parametrize("row_bytes", [8, 72, 1000])
def test_gather_copies_the_row_of_each_key(count, row_bytes):
    rng = np.random.default_rng(0)
    ring = rng.integers(1, 256, (37, row_bytes), np.uint8)
    keys = rng.integers(-10, 100, count)
    out = np.full((count, row_bytes), 255, np.uint8)
    assert gather(ring, keys, out) == keys[keys >= 0].min(initial=NO_KEY)
    assert np.array_equal(out, ring[keys % 37] * (keys >= 0)[:, None])


def test_a_cut_is_found_however_often_a_file_was_probed(tmp_path):
    with (tmp_path / "file").open("w+b") as file:
        file.truncate(2 * mmap.PAGESIZE)
        mapped = memoryview(mmap.mmap(file.fileno(), 0))
        single_bytes = [mapped[:1]] * 700 + [mapped[-1:]]
        assert all(can_be_read(single_bytes) for _ in range(300))  # which fills the pipe several times
        file.truncate(mmap.PAGESIZE)
        for _ in range(300):
            assert not can_be_read(single_bytes) and can_be_read(single_bytes[:-1])
