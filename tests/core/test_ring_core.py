"""The compiled ring against a list, and the ring, cursor, mapping, packer and frames under hostile arguments."""

import contextlib
import mmap
import os
from types import SimpleNamespace

import numpy as np
import pytest

from fastrl_lite import StorageError
from fastrl_lite._core.checksum import Sections, crc32c
from fastrl_lite._core.cursor import CURSOR_BYTES, Cursor, empty_cursor
from fastrl_lite._core.frames import find_distinct
from fastrl_lite._core.mapping import Mapping, read_extents
from fastrl_lite._core.ring import Appender, Projection, Slots
from fastrl_lite._core.rows import Field, Packer
from fastrl_lite._core.steps import new_step
from fastrl_lite._files import File
from fastrl_lite.buffers.span import Span

NUMBERS = [-(2**63), -9, -1, 0, 1, 2, 3, 7, 8, 16, 24, 2**31, 2**62, 2**63 - 1, 2**64]
REFUSALS = (TypeError, ValueError, OverflowError, OSError, MemoryError, StorageError, BufferError, AttributeError)


def filled(path, data):
    path.write_bytes(data)
    return File(path, os.O_RDWR)


def make_ring(tmp_path, capacity, row_bytes, is_file):
    if not is_file:
        return Slots(capacity, row_bytes), Cursor(Span, capacity)
    sections = Sections(row_bytes, [(8, 8)])
    slots = Slots(capacity, row_bytes, sections, filled(tmp_path / "rows", bytes(capacity * sections.slot_bytes)), True)
    with filled(tmp_path / "cursor", empty_cursor()) as file:
        return slots, Cursor(Span, capacity, Mapping(2 * CURSOR_BYTES, file.descriptor, True))


@pytest.mark.parametrize("is_file", [False, True])
@pytest.mark.parametrize(("capacity", "row_bytes"), [(1, 16), (37, 24), (50, 1000), (9, 70_000)])
def test_appends_and_gathers_equal_a_list(tmp_path, capacity, row_bytes, is_file):
    rng, (slots, cursor) = np.random.default_rng(0), make_ring(tmp_path, capacity, row_bytes, is_file)
    appender, rows = Appender(slots, cursor, Packer({}, row_bytes)), []
    appender.enable()
    part = Projection(slots, 16, [(8, 0, 8), (1, 8, 3)])
    for count in rng.integers(1, 2 * capacity + 2, 40).tolist():
        records = rng.integers(256, size=(count, row_bytes), dtype=np.uint8)
        if rng.random() < 0.5 or not appender.add_records(records, None):
            slots.append(cursor, records[-capacity:] if rng.random() < 0.5 else records, count, 0, None)
        rows += list(records)
        first, end, _, _ = cursor.read()
        assert (first, end) == (max(0, len(rows) - capacity), len(rows))

        keys = np.where(rng.random(30) < 0.2, -1, rng.integers(first, end, 30))
        expected = np.array([rows[key] * (key >= 0) for key in keys])
        found, lowest, is_damaged = slots.gather(keys)
        assert np.array_equal(found, expected) and lowest == keys[keys >= 0].min() and is_damaged is None
        assert np.array_equal(
            slots.gather(keys, part)[0], np.c_[expected[:, 8:16], expected[:, 1:4], 0 * expected[:, :5]]
        )
        assert not is_file or slots.gather(np.array([end, end - 1]))[2].tolist() == [True, False]


@pytest.mark.parametrize("size", [1, 63, 64, 1027, 2048, 5000])
def test_an_array_that_is_gathered_alone_is_copied_whole_and_checked_in_every_byte(tmp_path, size):
    rng, sections = np.random.default_rng(size), Sections(size + 16, [(5, size)])
    file = filled(tmp_path / "rows", bytes(9 * sections.slot_bytes))
    slots, records = Slots(9, size + 16, sections, file, True), rng.integers(256, size=(9, size + 16), dtype=np.uint8)
    slots.overwrite(0, records)
    part = Projection(slots, size + 3, [(5, 0, size)])
    for count in range(12):
        keys = rng.integers(-1, 9, count)
        found, _, is_damaged = slots.gather(keys, part)
        assert is_damaged is None and not found[:, size:].any()
        assert np.array_equal(found[:, :size], records[keys, 5 : 5 + size] * (keys >= 0)[:, None])
    assert slots.gather(np.array([9, 0, -1]), part)[2].tolist() == [True, False, False]  # a row of another lap
    for at in {0, size - 1, *rng.integers(size, size=20).tolist()}:
        key = at % 9
        os.pwrite(file.descriptor, bytes([records[key, 5 + at] ^ 1]), key * sections.slot_bytes + 5 + at)
        assert np.flatnonzero(slots.gather(np.arange(9), part)[2]).tolist() == [key]
        slots.overwrite(0, records)


def test_every_changed_byte_of_a_cursor_is_found(tmp_path):
    _, cursor = make_ring(tmp_path, 9, 16, is_file=True)
    cursor.write(2, 7, 4, 100, flushed_end=5, overwrite_limit=12, gamma=0.9)
    whole = (tmp_path / "cursor").read_bytes()
    with File(tmp_path / "cursor", os.O_RDWR) as file:
        for position, byte in enumerate(whole):
            for other in set(range(256)) - {byte}:
                file.write(position, bytes([other]))
                with pytest.raises(StorageError, match="damaged"):
                    cursor.read()
            file.write(position, bytes([byte]))
    assert (cursor.read(), cursor.flushed_end, cursor.overwrite_limit, cursor.gamma) == ((2, 7, 4, 100), 5, 12, 0.9)


def test_extents_beyond_a_file_are_marked_and_the_others_read(tmp_path):
    data = np.random.default_rng(0).bytes(5000)
    with filled(tmp_path / "log", data) as file:
        segments = {3: Mapping(1 << 20, file.descriptor)}
    numbers, offsets = np.array([3, 3, 4, 3, 3]), np.array([10, 500_000, 0, 2000, 1 << 20])
    out, sizes = np.zeros(15_000, np.uint8), np.full(5, 3000)
    crcs = read_extents(segments, numbers, offsets, sizes, out, np.arange(5) * 3000)
    assert crcs.tolist() == [crc32c(data[10:3010]), -1, -1, crc32c(data[2000:]), -1]
    assert np.array_equal(read_extents(segments, numbers, offsets, sizes, values := []), crcs)
    assert values == [data[10:3010], b"", b"", data[2000:], b""]
    assert out[9000:12_000].tobytes() == data[2000:] and segments[3].read(500_000, 1) is None


@pytest.mark.parametrize("size", [1, 63, 64, 200, 3000])
def test_extents_of_one_size_are_read_wherever_the_file_ends_among_them(tmp_path, size):
    data = np.random.default_rng(size).bytes(2 * mmap.PAGESIZE)
    (tmp_path / "log").write_bytes(data)
    with open(tmp_path / "log", "rb") as file:
        segments = {0: Mapping(2 * len(data), file.fileno())}
    for lost in range(12):  # the last time, none is
        offsets = np.where(np.arange(11) == lost, len(data) - size + 1, np.arange(11) * 37)
        crcs = read_extents(segments, np.zeros(11, np.int64), offsets, np.full(11, size), values := [])
        assert values == [b"" if at == lost else data[start : start + size] for at, start in enumerate(offsets)]
        assert crcs.tolist() == [crc32c(value) if value else -1 for value in values]


def test_distinct_frames_are_those_of_a_set():
    rng = np.random.default_rng(0)
    records = rng.integers(2, size=(200, 16), dtype=np.uint8)
    indices, found = find_distinct(records, 16, np.array([0, 4, 9]), np.array([4, 4, 5]))
    frames = [records.reshape(-1)[start : start + size].tobytes() for start, size, _ in found]
    expected = [[row[:4].tobytes(), row[4:8].tobytes(), row[9:14].tobytes()] for row in records]
    assert [[frames[index] for index in row] for row in indices] == expected and len(set(frames)) == len(frames)


@pytest.mark.parametrize("is_file", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_no_argument_crashes_the_process(tmp_path, is_file, seed):
    rng, (slots, cursor) = np.random.default_rng(seed), make_ring(tmp_path, 7, 24, is_file)
    field = Field(np.dtype("f4"), (2,), 8, 24)
    packer, memory = Packer({"a": field, "b": (Field(np.dtype("i2"), (), 0, 24), None)}, 24), Mapping(16)
    appender = Appender(slots, cursor, Packer({"a": field}, 24))
    appender.enable()

    def pick(choices):
        return choices[rng.integers(len(choices))]

    def number():
        return pick(NUMBERS)

    def numbers(count=3):
        array = rng.choice(np.array(NUMBERS[:-1]), pick([count, count, count, 0, 9]))
        return pick([array, array, array, array[::-1], array.astype("i4"), array[None], None, array.view("u1")[1:]])

    def records():
        array = np.ones((pick([0, 1, 3, 7, 20]), pick([24, 24, 24, 23, 0])), np.uint8)
        return pick([array, array, array, array[::-1], array.T, array[None], array.astype("f4"), None, np.uint8(1)])

    def value():
        return pick([number(), 0.5, np.ones(2, "f4"), np.ones(4, "f4")[::2], np.ones(3, "f4"), None, "x", (1, 2), {}])

    calls = [
        lambda: slots.gather(numbers()),
        lambda: slots.gather(numbers(), Projection(slots, pick([8, 24, 0, -1]), [(number(), 0, number())])),
        lambda: slots.gather(numbers(), Projection(Slots(2, 99), 99, [(0, 0, 99)])),
        lambda: slots.overwrite(number(), records()),
        lambda: slots.append(pick([cursor, cursor, Cursor(Span, 3), None]), records(), number(), number(), value()),
        lambda: slots.append(cursor, records(), pick([1, 3, 7, 20]), 0, None),
        lambda: Slots(pick([-1, 0, 3, 2**62]), pick([-1, 0, 8, 2**62]), pick([None, Sections(8)])).gather(numbers()),
        lambda: appender.add({"a": value()}),
        lambda: appender.add(
            new_step(
                pick([None, "schema", SimpleNamespace(plain=None, gamma=pick([None, 0.5, 2, "x"]))]),
                pick([bytes(24), bytearray(24), b"", "x" * 24, None]),
            )
        ),
        lambda: appender.add_records(records(), None),
        lambda: Appender(slots, Cursor(Span, pick([3, 7])), Packer({}, number())),
        lambda: cursor.write(*(pick([None, number()]) for _ in range(4)), overwrite_limit=pick([None, number()])),
        lambda: Cursor(pick([Span, int, None]), number(), pick([None, memory])).read(),
        lambda: memory.read(number(), number()),
        lambda: memory.write(number(), pick([b"", b"12345678", None, numbers()])),
        lambda: read_extents({pick([0, 1]): pick([memory, memory, None, 5])}, numbers() * 0, numbers(), numbers()),
        lambda: read_extents({0: memory}, np.zeros(3, int), numbers(), numbers(), pick([[], (), 5])),
        lambda: read_extents({0: memory}, np.zeros(3, int), *np.ones((2, 3), int), records(), numbers()),
        lambda: find_distinct(records(), pick([24, 24, 0, -1]), numbers(1), numbers(1)),
        lambda: Field(np.dtype(pick(["f4", "O", "U3", ">i4"])), (number(),), number(), 24).column(records()),
        lambda: (field.column(records()), field.value(pick([bytes(24), bytes(9), None, "x" * 24]))),
        lambda: packer.pack({"a": value(), "b": (value(), value())}),
        lambda: Packer({"a": pick([field, 5, [("a",)], {"b": field}])}, pick([24, 8, 0])).pack({"a": value()}),
    ]
    outcomes = set()
    for trial in range(400 * len(calls)):
        with contextlib.suppress(*REFUSALS):
            calls[trial % len(calls)]()
            outcomes.add(trial % len(calls))
    assert len(outcomes) >= len(calls) - 3  # nearly all also get past their checks
