"""Text in files that others wrote, and the files that we write as others read them."""

import json

import pandas as pd
import pytest
from ragged_rows import TEXTS, three_rows

from fastrl_lite import StepBatch, StorageError
from fastrl_lite.stores import FileStorage, SQLExperienceStorage, SQLTaskStorage

TASKS = [{"question": text, "answer": "12"} for text in TEXTS]


def test_json_lines_hold_plain_strings_and_lists(tmp_path):
    FileStorage(path := tmp_path / "rows.jsonl").write(three_rows())
    header, *rows = map(json.loads, path.read_text().splitlines())
    assert header["fastrl_lite"] == 3 and rows[1:] == [
        {"tokens": [], "text": "é\n"},
        {"tokens": [2, 3, 4], "text": "a\0b"},
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_dataset_loads_from_its_path(tmp_path, encoding):
    path, url = tmp_path / "tasks.jsonl", f"sqlite:///{tmp_path}/all.db"
    path.write_text("\r\n".join(json.dumps(task, ensure_ascii=False) for task in TASKS), encoding)
    assert SQLTaskStorage.load_from_dataset(path, url).read(99) == TASKS
    for store in (SQLExperienceStorage.load_from_dataset(str(path), url), FileStorage(path)):
        assert dict(store.read(99)) == {"question": TEXTS, "answer": ["12"] * len(TEXTS)}


def test_tasks_load_from_parquet(tmp_path):
    pd.DataFrame(TASKS).to_parquet(path := tmp_path / "tasks.parquet")
    assert SQLTaskStorage.load_from_dataset(path, "sqlite://").read(99) == TASKS


@pytest.mark.parametrize("kind", [SQLTaskStorage, SQLExperienceStorage])
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"q": "a"}\n{"q": "\xe9"}\n', "line 2.*save the file as UTF-8"),
        ("a.jsonl", b'{"q": "a"}\n{"q": \n', "line 2.*not JSON"),
        ("a.jsonl", b'{"q": "a"}\n{"q": "b', "line 2.*cut short"),
        ("a.jsonl", None, "a.jsonl"),
        ("a.parquet", b"PAR1", "a.parquet"),
        ("a.csv", b"q\na\n", "must end in .jsonl"),
    ],
)
def test_a_bad_file_loads_nothing(tmp_path, kind, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises((StorageError, ValueError), match=message):
        kind.load_from_dataset(tmp_path / name, f"sqlite:///{tmp_path}/all.db")
    assert not (tmp_path / "all.db").exists()


@pytest.mark.parametrize(("line", "message"), [('{"q": null}', "'q' is text.*null"), ('{"q": "\\ud800"}', "surrogate")])
def test_what_is_not_text_is_an_error_with_its_line(tmp_path, line, message):
    (path := tmp_path / "rows.jsonl").write_text(f'{{"q": "a"}}\n{line}\n')
    with pytest.raises(StorageError, match=f"line 2.*{message}"):
        FileStorage(path).read(9)


def test_the_messages_of_a_chat_are_sent_to_the_store_of_tasks(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"messages": [{"role": "user"}]}\n')
    with pytest.raises(StorageError, match=r"line 1.*'messages' has an object.*SQLTaskStorage"):
        FileStorage(path).read(9)
    assert SQLTaskStorage.load_from_dataset(path, "sqlite://").read(9) == [{"messages": [{"role": "user"}]}]


@pytest.mark.parametrize(
    "make", [lambda path: FileStorage(path / "a.jsonl"), lambda path: SQLExperienceStorage(path / "a.db")]
)
def test_a_scan_keeps_within_its_bytes(tmp_path, make):
    (store := make(tmp_path)).write(StepBatch({"text": ["x" * 20_000] * 5}))
    assert list(map(len, store.scan(99, max_bytes=50_000))) == [2, 2, 1]
