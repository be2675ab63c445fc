"""One suite over every back end."""

import io
import pickle
import threading

import numpy as np
import pytest
import torch
from processes import run_together, running
from servers import wait_until
from toy_envs import assert_same_rows, collect

from fastrl_lite import NothingToSample, ReplayBuffer, SimpleStep, StepBatch, StorageError, VectorStepper

everywhere_shared = pytest.mark.parametrize("make_buffer", ["shared", "memmap", "redis"], indirect=True)
stored = pytest.mark.parametrize("make_buffer", ["memmap", "redis"], indirect=True)


def numbered(start, stop):
    return {"i": np.arange(start, stop), "wide": np.arange(start, stop, dtype=np.float64)[:, None].repeat(300, 1)}


def test_every_way_of_writing(make_buffer):
    buffer = make_buffer(10)
    assert (len(buffer), buffer.fields, buffer.capacity, len(buffer[:])) == (0, (), 10, 0)
    buffer.extend([])
    buffer.add({"x": 0.0, "nest": {"pair": (0, [0, 0])}})
    buffer.add(SimpleStep(nest={"pair": (1, [1, 1])}, x=1))
    buffer.extend(
        [{"x": torch.tensor(k, dtype=torch.float64), "nest": {"pair": (k, np.array([k, k]))}} for k in (2, 3)]
    )
    buffer.extend({"x": [4.0], "nest": {"pair": ([4], [[4, 4]])}})
    buffer.extend(buffer[:2])
    assert buffer["x"].dtype == torch.float32
    assert buffer["x"].tolist() == buffer["nest"]["pair"][1][:, 1].tolist() == [0, 1, 2, 3, 4, 0, 1]
    assert [int(row.x) for row in buffer] == buffer["x"].tolist()


def test_dtypes_come_back_bit_for_bit(make_buffer):
    rows = StepBatch(
        {
            "byte": np.array([255], np.uint8),
            "flag": [True],
            "large": [2**53 + 1],
            "unsigned": np.array([2**64 - 1], np.uint64),
            "nan": np.array([0x7FC00123], np.uint32).view(np.float32),
            "brain": torch.tensor([[1.5, -3e38]], dtype=torch.bfloat16),
            "half": np.array([0.1], np.float16),
            "double": np.array([0.1]),
            "nothing": np.zeros((1, 0)),
        }
    )
    buffer = make_buffer(2)
    buffer.extend(rows)
    buffer.add(dict(rows[0]) | {"double": 0.1})
    assert_same_rows(buffer[:], StepBatch.cat([rows, rows]))
    assert_same_rows(buffer.sample(1), rows, ignore=["sample_key"])


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"count": 0.5}, "count"),
        ({"count": float("nan")}, "count"),
        ({"byte": 256}, "byte"),
        ({"byte": -1}, "byte"),
        ({"flag": 2}, "flag"),
        ({"value": 2**24 + 1}, "value"),
        ({"value": 1e39}, "value"),
        ({"value": 1j}, "value"),
        ({"value": [1.0]}, "value"),
        ({"value": "1"}, "value"),
        ({"value": None}, "value"),
        ({"other": 1}, "other"),
    ],
)
def test_a_lossy_write_names_the_field_and_writes_nothing(make_buffer, change, field):
    good = {"count": 1, "byte": np.uint8(1), "flag": True, "value": 1.0}
    bad = {name: value for name, value in (good | change).items() if value is not None}
    buffer = make_buffer(1)
    buffer.add(good)
    for write in (lambda: buffer.add(bad), lambda: buffer.extend([good, bad]), lambda: buffer.__setitem__(0, bad)):
        with pytest.raises((ValueError, TypeError), match=f"'{field}'"):
            write()
    assert buffer.total_added == 1 and buffer[0] == SimpleStep(good)


@pytest.mark.parametrize("seed", range(3))
def test_the_ring_agrees_with_a_list(make_buffer, seed):
    rng = np.random.default_rng(seed)
    buffer, added = make_buffer(capacity := int(rng.integers(2, 12))), 0
    for size in rng.integers(1, 2 * capacity, 20):
        buffer.extend(numbered(added, added := added + size))
        expected = list(range(added))[-capacity:]
        assert (buffer["i"].tolist(), buffer[:].wide[:, -1].tolist(), buffer.total_added) == (expected, expected, added)
        assert buffer[-1].i == expected[-1] and buffer[::-2].i.tolist() == expected[::-2]
        assert collect(buffer.scan(3)).i.tolist() == expected
        sample = buffer.sample(20)
        assert sample.sample_key.tolist() == sample.i.tolist() and set(sample.i.tolist()) <= set(expected)


def test_assignment(make_buffer):
    buffer = make_buffer(4)
    buffer.extend({"i": np.arange(6), "j": np.arange(6)})
    buffer[0] = {"i": 20, "j": 0}
    buffer[1:3] = {"i": [30, 40], "j": [0, 0]}
    buffer[torch.tensor([-1, 0])] = [{"i": 50, "j": 0}, {"i": 21, "j": 0}]
    buffer["j"] = torch.tensor([1, 2, 3, 4])
    assert (buffer["i"].tolist(), buffer["j"].tolist(), buffer.total_added) == ([21, 30, 40, 50], [1, 2, 3, 4], 6)
    assert buffer[buffer["i"] > 35].j.tolist() == [3, 4]
    with pytest.raises(IndexError, match="row 4"):
        buffer[4] = {"i": 0, "j": 0}
    with pytest.raises(ValueError, match="1 rows to 2"):
        buffer[:2] = {"i": [0], "j": [0]}
    with pytest.raises(KeyError, match="'k'"):
        buffer["k"]


def test_samples_are_uniform_seeded_and_private(make_buffer):
    buffer = make_buffer(4, seed=1)
    with pytest.raises(NothingToSample, match="empty"):
        buffer.sample(1)
    buffer.extend(numbered(0, 7))
    sample = buffer.sample(8000)
    assert (sample.i.bincount()[3:] / 8000).tolist() == pytest.approx([0.25] * 4, abs=0.02)
    twin = ReplayBuffer(4, seed=1)
    twin.extend(numbered(0, 7))
    assert twin.sample(8000).i.tolist() == sample.i.tolist()
    for rows in (buffer.sample(1), buffer[:], buffer[0]):
        rows.wide.view(-1).zero_()
    buffer["wide"].zero_()
    assert buffer["wide"][:, 0].tolist() == [3, 4, 5, 6]
    buffer.extend(sample[:1].replace(sample_weight=[1.0]))
    buffer.add(sample[0])
    assert buffer.fields == ("i", "wide")


def test_reads_go_to_the_device(make_buffer):
    buffer = make_buffer(4, device="meta")
    buffer.extend(numbered(0, 3))
    assert buffer.sample(2).sample_key.is_meta and buffer[0].i.is_meta and buffer["i"].is_meta and buffer[:].i.is_meta


@stored
@pytest.mark.parametrize(("rows", "length"), [(0, 0), (3, 3), (4, 4), (5, 4), (8, 4)])
def test_reopening_full_or_empty(make_buffer, rows, length):
    with make_buffer(4) as buffer:
        buffer.extend(numbered(0, rows))
    assert len(ReplayBuffer.open(buffer.location)) == length
    with make_buffer(4) as buffer:
        buffer.extend(numbered(rows, rows + 1))
        assert buffer["i"].tolist() == list(range(rows + 1))[-4:]
    with pytest.raises(StorageError, match="closed"):
        buffer.sample(1)
    with pytest.raises(ValueError, match=r"capacity is 5, but .* has capacity 4"):
        make_buffer(5)


@stored
def test_a_read_only_handle_follows_the_writer_and_refuses_writes(make_buffer):
    writer = make_buffer(4)
    reader = ReplayBuffer.open(writer.location)
    writer.add({"i": 1})
    assert reader.sample(1).i.tolist() == [1]
    for write in (lambda: reader.add({"i": 2}), lambda: reader.__setitem__(0, {"i": 2}), reader.delete):
        with pytest.raises(StorageError, match="read-only"):
            write()
    writer.delete()
    with pytest.raises(StorageError):
        ReplayBuffer.open(writer.location)


def test_a_pickle_is_a_copy_of_memory_and_a_handle_to_anything_else(make_buffer, request):
    buffer = make_buffer(4)
    buffer.add({"i": 1})
    other = pickle.loads(pickle.dumps(buffer))
    other.add({"i": 2})
    other.close()
    assert buffer["i"].tolist() == ([1] if "memory" in request.node.name.split("[")[1] else [1, 2])


@pytest.mark.parametrize("rows", [0, 50, 130])
def test_snapshots_and_state_dicts_hold_the_rows_and_the_random_state(make_buffer, tmp_path, rows):
    buffer = make_buffer(100, seed=0)
    VectorStepper("Blackjack-v1", num_envs=3, n=rows).sink(buffer).run()
    buffer.save(tmp_path / "snapshot")
    torch.save(buffer.state_dict(), file := io.BytesIO())
    file.seek(0)
    copies = [
        ReplayBuffer.open(tmp_path / "snapshot", read_only=False),
        ReplayBuffer.from_state_dict(torch.load(file, weights_only=True)),
    ]
    draws = buffer.sample(9) if rows else None
    for copy in copies:
        assert (copy.capacity, copy.total_added) == (100, rows)
        assert_same_rows(copy[:], buffer[:], ignore=())
        if rows:
            assert_same_rows(copy.sample(9), draws)


@everywhere_shared
def test_many_first_writers_lose_nothing(make_buffer):
    buffer = make_buffer(400)

    def writer(start, order):
        rows = ({name: numbered(at, at + 5)[name] for name in order} for at in range(start, start + 100, 5))
        return lambda: [buffer.extend(columns) for columns in rows]

    run_together(*(writer(100 * k, ["i", "wide"][:: (-1) ** k]) for k in range(4)))
    assert sorted(buffer["i"].tolist()) == list(range(400)) and (buffer["i"] == buffer["wide"].T).all()


@stored
def test_many_processes_create_one_buffer(make_buffer):
    run_together(*(lambda k=k: make_buffer(9).add({"i": k}) for k in range(4)))
    assert sorted(make_buffer(9)["i"].tolist()) == [0, 1, 2, 3]


def test_threads_share_a_handle(make_buffer):
    buffer, whole = make_buffer(300), []

    def work(start):
        for at in range(start, start + 100):
            buffer.extend(numbered(at, at + 1))
            sample = buffer.sample(4)
            whole.append(bool((sample.i == sample.wide.T).all()))

    threads = [threading.Thread(target=work, args=(start,)) for start in (0, 100, 200)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert sorted(buffer["i"].tolist()) == list(range(300)) and whole == [True] * 300


@everywhere_shared
def test_no_torn_rows_in_samples_or_snapshots(make_buffer, tmp_path):
    buffer = make_buffer(8)

    def write():
        for at in range(0, 10**9, 3):
            buffer.extend(numbered(at, at + 3))

    with running(write):
        wait_until(lambda: buffer.total_added > 8, "the writer")
        before = buffer.total_added
        for _ in range(300):
            sample = buffer.sample(16)
            assert (sample.i == sample.wide.T).all() and (sample.sample_key == sample.i).all()
        for _ in range(3):
            buffer.save(tmp_path / "snapshot")
            saved = ReplayBuffer.open(tmp_path / "snapshot")
            assert saved["wide"][:, -1].tolist() == list(range(saved.total_added - 8, saved.total_added))
        wait_until(lambda: buffer.total_added > before + 8, "the writer to go on")


def test_the_repr_shows_size_and_fields(make_buffer):
    buffer = make_buffer(9)
    buffer.extend(numbered(0, 2))
    assert "2 of 9 rows" in repr(buffer) and "float64[300]" in repr(buffer)
    buffer.close()
    assert "closed" in repr(buffer)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"capacity": 0}, "capacity"),
        ({"capacity": 1e6}, "capacity"),
        ({"sampler": "prioritized"}, "sampler"),
        ({"seed": -1}, "seed"),
        ({"device": "toaster"}, "device"),
        ({"frames": "zip"}, "frames"),
        ({"shared": True}, "shared"),
        ({"location": "redis:/:password@host"}, "location"),
        ({"location": 5}, "location"),
        ({"location": "s3://bucket/x"}, "location"),
    ],
)
def test_bad_arguments_make_nothing(tmp_path, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ReplayBuffer(**{"capacity": 4, "location": tmp_path / "buffer"} | arguments)
    assert not list(tmp_path.iterdir())


@stored
def test_python_numbers_reach_wide_fields_unrounded(make_buffer):
    first, second = make_buffer(4), make_buffer(4)
    first.add({"x": np.float64(0), "i": 0})
    second.extend({"x": [0.1, 0.2], "i": [2**53 + 1, 1.0]})
    assert (first["x"].tolist(), first["i"].tolist()) == ([0, 0.1, 0.2], [0, 2**53 + 1, 1])
    first["x"] = [0.3] * 3
    assert first["x"].tolist() == [0.3] * 3
