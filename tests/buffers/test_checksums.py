"""A changed byte in a directory or a snapshot is an error that names its row."""

import numpy as np
import pytest
from toy_envs import assert_same_rows

from fastrl_lite import ReplayBuffer, StepBatch, StorageError

WIDE = np.arange(3 * 256, dtype=np.float32).reshape(3, 256) + 1000


def change(directory, old, new):
    (path,) = [path for path in directory.iterdir() if old in path.read_bytes()]
    path.write_bytes(path.read_bytes().replace(old, new, 1))


@pytest.mark.parametrize("is_snapshot", [False, True])
def test_a_changed_number_is_never_served(tmp_path, is_snapshot):
    with ReplayBuffer(3, None if is_snapshot else tmp_path / "buffer") as buffer:
        buffer.extend({"x": [0, 1, 2, 7.25, 4], "episode_id": [5] * 5})
        buffer.save(tmp_path / "buffer")
    change(tmp_path / "buffer", np.float32(7.25).tobytes(), np.float32(7.75).tobytes())

    buffer = ReplayBuffer(3, tmp_path / "buffer")
    reads = [lambda: buffer[:], lambda: buffer["x"], lambda: buffer.sample(99), lambda: list(buffer), buffer.state_dict]
    reads += [lambda: buffer.save(tmp_path / "copy"), lambda: buffer.view([5])[:], lambda: buffer.update([3], x=1)]
    for read in reads:
        with pytest.raises(StorageError, match="row 3 "):
            read()
    assert buffer.get([2, 4]).x.tolist() == [2, 4]
    buffer[1] = {"x": 3, "episode_id": 5}
    assert buffer["x"].tolist() == [2, 3, 4]


def test_a_read_checks_only_the_wide_arrays_that_it_touches(tmp_path):
    with ReplayBuffer(3, tmp_path) as buffer:
        buffer.extend({"n": [0, 1, 2], "a": WIDE, "flag": [True] * 3, "b": -WIDE})
    change(tmp_path, WIDE[1, 9].tobytes(), bytes(4))
    buffer = ReplayBuffer.open(tmp_path)
    assert_same_rows(buffer.get([0, 1], ["b", "flag"]), StepBatch({"b": -WIDE[:2], "flag": [True] * 2}))
    assert buffer["n"].tolist() == [0, 1, 2] and buffer.get([0, 2]).a.tolist() == WIDE[::2].tolist()
    for read in (lambda: buffer["a"], lambda: buffer.get([1])):
        with pytest.raises(StorageError, match="row 1 "):
            read()


@pytest.mark.parametrize("frames", [None, "dedupe", "compress"])
def test_every_changed_byte_is_an_error_or_changes_no_row(tmp_path, frames):
    stacks = np.random.default_rng(0).integers(256, size=(2, 2, 64), dtype=np.uint8)
    rows = StepBatch({"state": stacks, "n": [1, 2], "text": ["one", "twö"]})
    with ReplayBuffer(2, tmp_path, frames=frames) as buffer:
        buffer.extend(rows)
    opened, unnoticed = ReplayBuffer.open(tmp_path), 0
    for path in set(tmp_path.iterdir()) - {tmp_path / "manifest.json"}:
        with path.open("r+b", buffering=0) as file:
            for position, byte in enumerate(path.read_bytes()):
                file.seek(position), file.write(bytes([byte ^ 0x10]))
                try:
                    assert list(opened[:]) == list(rows)
                    unnoticed += 1
                except StorageError:
                    pass
                file.seek(position), file.write(bytes([byte]))
    assert unnoticed == (4 * 4 if frames == "dedupe" else 0)  # the length before each frame, which a read knows
