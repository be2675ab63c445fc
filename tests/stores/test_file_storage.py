import json
import os
import resource
import signal
import time
import tracemalloc
import warnings

import pandas as pd
import pytest
import torch
from servers import wait_until
from store_samples import FIXTURES, awkward, drain, forked, join, numbered, numbers, same

from fastrl_lite import StepBatch, StorageError
from fastrl_lite.stores import FileStorage
from fastrl_lite.tables.json import entries as json_entries
from fastrl_lite.tables.json import file as json_file


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows.jsonl"


def holding(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return FileStorage(path)


def test_the_file_is_strict_json_with_a_header_only_where_fields_change(path):
    FileStorage(path).write({"reward": [0.1], "done": [True]})
    FileStorage(path).write({"reward": [float("nan")], "done": [False]})
    FileStorage(path).write(awkward())
    lines = path.read_text().splitlines()
    assert lines[1:3] == ['{"reward":0.1,"done":true}', '{"reward":"NaN","done":false}']
    parsed = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    assert ["fastrl_lite" in line for line in parsed] == [True, False, False, True, False, False, False]


def test_version_1_opens():
    with pytest.warns(UserWarning, match="line 5"):
        first, second = FileStorage(FIXTURES / "rows-v1.jsonl", read_only=True).scan(10)
    assert same(first, awkward()) and same(second, numbered(0, 2))


def test_a_float32_whose_shortest_digits_round_twice(path):
    rows = StepBatch({"x": torch.tensor([0x15AE43FD, 0x15AE43FE], dtype=torch.int32).view(torch.float32)})
    FileStorage(path).write(rows)
    assert same(FileStorage(path).read(2), rows)


ROWS = [{"n": 0, "state": [0, -0.0]}, {"state": [0.5, -1], "n": 1}, {"n": 2, "state": [1, -2]}]
LINES = [json.dumps(row) for row in ROWS]
TEXTS = {
    "plain": "\n".join(LINES) + "\n",
    "windows": "\ufeff" + "\r\n".join(LINES) + "\r\n",
    "blank lines, no final newline": "\n \n" + "\n\n".join(LINES),
    "joined files": "".join(f"\ufeff{line}\n" for line in LINES),
    "array": json.dumps(ROWS),
    "array with a last comma": "[\n" + "".join(f"{line},\n" for line in LINES) + "]",
    "indented array": "\ufeff" + json.dumps(ROWS, indent=2) + "\n",
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-be"])
@pytest.mark.parametrize("form", TEXTS)
@pytest.mark.parametrize("chunk", [12, 1 << 18])
def test_files_that_people_made(path, form, encoding, chunk, monkeypatch):
    monkeypatch.setattr(json_entries, "_CHUNK_LENGTH", chunk)
    store = holding(path, TEXTS[form], encoding)
    assert same(StepBatch.cat(drain(store, 1)), numbered(0, 3))
    if "array" in form or "objects" in form:
        with pytest.raises(StorageError, match="convert"):
            store.write(numbered(3, 5))
        assert path.read_bytes() == TEXTS[form].encode(encoding)
    else:
        store.write(numbered(3, 5))
        assert same(store.read(9), numbered(3, 5)) and same(FileStorage(path).read(9), numbered(0, 5))


@pytest.mark.parametrize(
    ("first", "last", "dtype"),
    [
        (1, 0.5, torch.float32),
        (True, 2, torch.int64),
        (True, False, torch.bool),
        (2**53 + 1, -1, torch.int64),
        (1, 2**64 - 1, torch.uint64),
        (2**24 + 1, 0.5, torch.float64),
        (0.5, 1700000000.25, torch.float64),
        (1, float("inf"), torch.float32),
    ],
)
def test_a_field_has_one_dtype_wherever_reads_are_cut(path, first, last, dtype, monkeypatch):
    monkeypatch.setattr(json_entries, "_CHUNK_LENGTH", 64)
    store = holding(path, "".join(json.dumps({"x": x}) + "\n" for x in [first] * 30 + [last]))
    batch = StepBatch.cat(drain(store, 4))
    assert batch.x.dtype == dtype and batch.x.tolist() == [first] * 30 + [last]


def test_null_among_floats_is_nan(path):
    assert holding(path, '{"x": null}\n{"x": 0.5}\n').read(2).x.isnan().tolist() == [True, False]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"x": 1', "not JSON"),
        ("7", "JSON object"),
        ("{}", "fields"),
        ('{"x": "1"}', "'x' holds the text"),
        ('{"x": null}', "'x'.*null"),
        ('{"y": "NaN:0x3f800000"}', "'y' holds the text"),
        ('{"y": [[1], [2, 3]]}', "'y' is ragged"),
        ('{"y": [0.5, 9007199254740993]}', "'y'.*9007199254740993"),
        ('{"y": [-1, 18446744073709551615]}', "'y'.*-1"),
        ('{"y": ' + "[" * 5000 + "]" * 5000 + "}", "too deep"),
        ('{"fastrl_lite": 4}', "newer"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_line_is_an_error_with_its_number_and_loses_nothing(path, line, cause):
    store = holding(path, f'{{"x": 1}}\r\n\r\n{line}\r\n{{"x": 2}}\r\n')
    assert store.read(1).x.tolist() == [1]
    for _ in range(2):
        with pytest.raises(StorageError, match=f"rows.jsonl, line 3.*{cause}"):
            store.read(5)


@pytest.mark.parametrize("text", ['[{"x": 1},\n{"x": 2}\n{"x": 3}]', '[{"x": 1},\n\n', '[{"x": 1}]\n\n[', "[\n\n3]"])
def test_a_bad_array_is_an_error_with_its_line(path, text):
    with pytest.raises(StorageError, match="line 3"):
        holding(path, text).read(9)


@pytest.mark.parametrize("row", ['{"n":0.5,"state":[1,2]}', '{"n":1}', '{"n":1,"state":[1]}', '{"n":1,"state":[1,2],}'])
def test_a_row_must_fit_its_header(path, row):
    FileStorage(path).write(numbered(0, 1))
    path.write_text(path.read_text() + row)
    with pytest.raises(StorageError, match="line 3"):
        FileStorage(path).read(9)


def test_a_cut_anywhere_is_reported_and_the_next_append_is_clean(path):
    FileStorage(path).write(numbered(0, 2))
    whole = path.read_bytes()
    for length in range(1, len(whole)):
        path.write_bytes(whole[:length])
        lines = whole[: length + 1].count(b"\n")
        kept, is_cut = list(range(lines - 1)), b"\n" not in whole[length - 1 : length + 1]
        with warnings.catch_warnings(record=True) as reports:
            warnings.simplefilter("always")
            store = FileStorage(path)
            assert numbers(drain(store)) == kept
            FileStorage(path).write(numbered(5, 6))
            assert numbers(drain(store)) == [5]
            assert numbers(drain(FileStorage(path))) == [*kept, 5]
        assert [f"line {lines + 1}:" in str(report.message) for report in reports] == [True, True] * is_cut
        assert all(json.loads(line) for line in path.read_text().splitlines())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-be"])
def test_a_cut_line_after_wide_characters_is_mended_in_the_files_encoding(path, encoding):
    store = holding(path, '\ufeff{"é𝄞": 1}\n{"é𝄞', encoding)
    with pytest.warns(UserWarning, match="line 2"):
        assert store.read(9)["é𝄞"].tolist() == [1]
    store.write(numbered(0, 1))
    assert same(store.read(9), numbered(0, 1))
    first, note, _, _ = path.read_bytes().decode(encoding).splitlines()
    assert first == '\ufeff{"é𝄞": 1}' and json.loads(note)["cut"] == '{"é𝄞'


def test_json_lines_stream_in_less_memory_than_the_file(path):
    store = holding(path, f'{{"x": 1{" " * 10_000}}}\n' * 1000)
    tracemalloc.start()
    try:
        assert sum(map(len, store.scan(10))) == 1000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


def test_an_array_that_is_cut_short_gives_its_rows_before_the_error(path):
    store = holding(path, '[{"x": 1},\n{"x": 2},\n')
    assert store.read(2).x.tolist() == [1, 2]
    with pytest.raises(StorageError, match="line 3: the array has no closing bracket"):
        store.read(1)


@pytest.mark.parametrize("content", [b"a,b\n1,2\n", bytes(64), b'{"fastrl_lite": 4}\n'])
def test_a_foreign_file_is_left_alone(path, content):
    path.write_bytes(content)
    with pytest.raises(StorageError, match=r"rows\.jsonl"):
        FileStorage(path).write(numbered(0, 1))
    assert path.read_bytes() == content
    with pytest.raises(StorageError, match="regular file"):
        FileStorage(path.parent)


def test_a_line_past_the_limit_is_refused(path, monkeypatch):
    monkeypatch.setattr(json_entries, "MAX_LINE_BYTES", 1 << 18)
    with pytest.raises(StorageError, match=r"line 1.*limit"):
        holding(path, json.dumps({"x": [0] * 100_000})).read(1)


def test_a_write_that_runs_out_of_space_stores_nothing(path):
    def work():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        with pytest.raises(StorageError, match="too large"):
            store.write(numbered(1, 500, other=1))
        store.write(numbered(1, 2, other=1))

    store = FileStorage(path)
    store.write(numbered(0, 1))
    join(forked(work))
    assert numbers(drain(store)) == [0, 1]


def test_a_killed_writers_child_does_not_keep_the_lock(path):
    ready, done = path.with_name("ready"), path.with_name("done")

    def fork_and_wait(file):
        if os.fork() == 0:
            ready.touch()
            try:
                wait_until(done.exists, "the test's end", seconds=20)
            finally:
                ready.unlink()
                os._exit(0)
        time.sleep(60)

    def writer():
        json_file.as_only_writer(str(path), fork_and_wait)

    store, process = FileStorage(path), forked(writer)
    wait_until(ready.exists, "the child")
    process.kill()
    store.write(numbered(0, 1))
    assert ready.exists(), "the write had to wait for the child to end"
    done.touch()
    assert numbers(drain(store)) == [0]


TABLE = pd.DataFrame({"action": [0, 1, 0], "reward": [1, 1, 0]})


@pytest.mark.parametrize("name", ["rows.json", "rows.jsonl"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(TABLE.to_dict("list")),
        json.dumps(TABLE.to_dict("list"), indent=2),
        json.dumps({"observations": {"x": [0, 1, 2]}, "rewards": [1, 0]}),
        TABLE.to_json(),
        TABLE.to_json(orient="index"),
        TABLE.set_axis(list("abc")).to_json(),
        TABLE.set_axis(list("xy"), axis="columns")[1:].to_json(),
    ],
)
def test_an_object_of_columns_is_not_taken_for_one_row(tmp_path, name, text):
    store = holding(path := tmp_path / name, text)
    for call in (lambda: store.read(9), lambda: store.read(9), lambda: store.write(numbered(0, 1))):
        with pytest.raises(StorageError, match=r"line 1: .*columns, or a single row"):
            call()
    assert path.read_text() == text and len(holding(path, f"[{text}]").read(9)) == 1


def test_rows_of_arrays_are_not_taken_for_columns(path):
    vectors, window = '{"state": [1, 2], "action": [0, 1]}\n', '{"action": [0, 1], "reward": [1, 1]}\n'
    assert len(holding(path, vectors).read(9)) == 1 and len(holding(path, window * 2).read(9)) == 2
    assert len(holding(path.with_suffix(".json"), '{"state": [1, 2], "reward": 1}').read(9)) == 1
    with pytest.raises(StorageError, match="columns"):
        holding(path.with_suffix(".json"), vectors).read(9)
